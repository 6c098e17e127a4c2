"""Each page's main path."""

import re
from pathlib import Path

import pytest
from playwright.sync_api import expect

from rollouts.episode import Message, Score, Tokens, TokenSpan, ToolCall, Turn
from tests.support.branched import branched
from tests.support.compared import two_estimators
from tests.support.records import episode, group
from tests.support.reports import make_report, queries_of
from tests.support.review import make_queue, review_all
from tests.support.rows import flag, make_member, make_run
from tests.support.stack import eventually
from tests.support.sweeps import make_sweep
from webapp.apps.accounts import invites
from webapp.apps.reports.actions import add_comment
from webapp.apps.runs import recording
from webapp.apps.transcripts.ingest import ingest

AXE = Path(__file__).with_name("vendor") / "axe-core" / "axe.min.js"
# Axe is far slower when it also describes what passed, and so is sending that here.
SERIOUS_VIOLATIONS = """async () => (await axe.run({ preload: false, resultTypes: ["violations"] }))
  .violations
  .filter(({ impact }) => ["serious", "critical"].includes(impact))
  .map(({ id, nodes }) => [id, nodes[0].html])"""
HOSTILE = "<img src=x onerror=alert(1)><script>alert(2)</script>\"'><b id=injected>"


def train_briefly(run, held_out_success=1):
    for step in range(1, 11):
        tokens = Tokens(ids=[5, 6], pieces=["Q", "A"], spans=[TokenSpan(turn=0, start=1, logprobs=[-0.5])])
        siblings = [
            episode(f"Ada {step}", tokens=tokens),
            episode("junk", "junk", success=0),
            episode(success=0),
        ]
        ingest(run, [group(*siblings, step=step)])
        recording.record_step(run, step, 1.0, {"reward": step % 2, "success": step / 10, "entropy": 0.5})
    ingest(run, [group(episode("Bo", success=held_out_success), key="bo", step=10, split="eval")])
    recording.record_eval(run, 10, 1.0, 1, {"success": held_out_success})
    recording.record_checkpoint(run, 10, "attempt-1/step-000010")
    return run


def main_pages(run, other):
    row = run.episodes.order_by("id").first()
    paths = ["/", "/launch", "/episodes?q=a", f"/compare?run={run.id}&run={other.id}"]
    tasks = f"/compare/tasks?run={run.id}&run={other.id}"
    paths += [
        tasks,
        f"{tasks}&task={run.project.tasks.get(key='bo').digest}",
        "/?column=seed&sort=seed&where=seed>=0",
    ]
    paths += ["/servers", "/judges", f"/projects/{run.project_id}/judges/new/rubric"]
    paths += [f"/runs/{run.id}{tab}" for tab in ("", "/charts", "/episodes", "/details")]
    paths += [f"/runs/{run.id}/episodes?by={key}" for key in ("tool", "grid")]
    paths += [f"/runs/{run.id}/{tab}" for tab in ("behaviour?q=junk", "changed", "replay?weight.tool_call=9")]
    paths += [f"/episodes/{row.uuid}?view={view}" for view in ("", "markdown", "tokens")]
    queue = make_queue(run, make_member(run.project), name=run.name, blind=False, instructions=run.name)
    review_all(queue, queue.author, lambda n: "overreach")
    paths += ["/queues", queue.get_absolute_url(), queue.items.first().get_absolute_url()]
    paths += [f"/queues/{queue.id}/{page}" for page in ("review", "results?scorer=detector:repeated_call")]
    blocks = queries_of(run, other, queue)
    if run.steps.count() < 2:
        del blocks["change"]
    report = make_report(run.project, queue.author, blocks, frozen=True, title=run.name, text=run.name)
    add_comment(report, queue.author, run.name, 1)
    paths += [f"/projects/{run.project_id}/reports"]
    paths += [f"/reports/{report.id}{page}" for page in ("", "/edit", "/history")]
    return [*paths, row.group.get_absolute_url(), row.task.get_absolute_url()]


def team_pages(project, reader):
    queue = make_queue(project.runs.first(), reader, random=2)
    paths = [
        f"/projects/{project.id}/{name}" for name in ("labels", "queues/new", "members", "audit", "import")
    ]
    return [*paths, f"/queues/{queue.id}/review", "/inbox", "/account", "/password/set"]


def evaluation_pages(project):
    run = make_run(project, "an evaluation", kind="evaluation")
    for step, (variant, setting) in enumerate([("plain", ""), ("strategy", "vote")], 1):
        metadata = {"policy": "base", "variant": variant, "setting": setting}
        played = group(*(episode(success=success, metadata=metadata) for success in (0, 1)), step=step)
        played.task.grading["slices"] = {"topic": "cities"}
        for one in played.episodes:
            one.scores.append(Score(name="tokens_written", value=20 * step, role="metric"))
        ingest(run, [played])
    return [run.get_absolute_url(), f"/projects/{project.id}/evaluate"]


def test_runs_are_renamed_tagged_filtered_archived_and_deleted(page, project):
    first = train_briefly(make_run(project, "first"))
    make_run(project, "second")
    page.goto("/")
    row = page.locator("tr", has_text="first")
    expect(row.locator(".sparkline")).to_have_count(2)
    expect(page.locator("#workers li")).to_have_count(4)
    row.get_by_role("button", name="Edit").click()
    page.get_by_label("Name", exact=True).fill("first, renamed")
    page.get_by_label("Tags").fill("baseline, lr sweep")
    page.locator("dialog").get_by_role("button", name="Save").click()
    page.get_by_role("link", name="lr sweep").click()
    expect(page.locator("[data-row]")).to_have_text(["first, renamed"])
    page.get_by_role("button", name="Edit").click()
    page.get_by_role("button", name="Archive").click()
    expect(page.locator("[data-row]")).to_have_count(0)
    page.wait_for_load_state()
    page.get_by_label("Archived").check()
    page.get_by_role("button", name="Edit").click()
    page.get_by_role("button", name="Delete").click()
    expect(page.locator("[data-row]")).to_have_text(["second"])
    assert not project.runs.filter(id=first.id).exists()


def test_the_list_of_runs_follows_a_run_without_a_reload(page, project):
    run = make_run(project, status="running")
    page.goto("/")
    page.get_by_role("checkbox", name="Compare a run").check()
    recording.record_step(run, 1, 1.0, {"reward": 0.25})
    expect(page.locator("tr", has_text="a run")).to_contain_text(re.compile(r"1 / 3.*0\.25", re.DOTALL))
    expect(page.get_by_role("checkbox", name="Compare a run")).to_be_checked()


def test_charts_share_a_cursor_smooth_and_lead_to_episodes(page, run):
    page.goto(f"/runs/{train_briefly(run).id}/charts")
    reward, success = page.locator(".chart").nth(0), page.locator(".chart").nth(1)
    box = reward.locator(".u-over").bounding_box()

    def point_at(step):
        page.mouse.move(box["x"] + box["width"] * step / 10, box["y"] + 40, steps=3)

    point_at(3)
    expect(success.locator(".u-legend")).to_contain_text(re.compile(r"step\s*3\s*training\s*0.3"))
    expect(success.locator(".u-legend")).to_contain_text(re.compile(r"held-out\s*1 at 10"))
    page.get_by_label("Smoothing").fill("0.5")
    point_at(2)
    # Rewards 1 then 0, with weights 0.5 and 1.
    expect(reward.locator(".u-legend")).to_contain_text("0 (smoothed 0.333)")
    page.mouse.down()
    point_at(5)
    page.mouse.up()
    changed = page.get_by_role("link", name="What changed?")
    expect(changed).to_have_attribute("href", re.compile(r"/changed\?step_from=2&step_to=5&metric=reward$"))
    page.get_by_role("link", name="List episodes").click()
    expect(page).to_have_url(re.compile(r"/episodes\?step_from=2&step_to=5$"))
    expect(page.locator("#count")).to_have_text("12 episodes")


def test_a_search_is_saved_and_read_through_from_the_keyboard(page, run):
    page.goto(f"/runs/{train_briefly(run).id}")
    page.keyboard.press("?")
    expect(page.get_by_role("dialog", name="Keys")).to_be_visible()
    page.keyboard.press("Escape")
    page.keyboard.press("/")
    expect(page.get_by_label("Search episodes")).to_be_focused()
    page.keyboard.type("ada 1\n")
    expect(page).to_have_url(re.compile(r"/episodes\?q=ada\+1$"))
    expect(page.locator(".snippet mark")).to_have_text(["Ada 1"] * 2)
    page.get_by_label("Name of this filter").fill("Ones")
    page.get_by_role("button", name="Save filter").click()
    expect(page.get_by_role("link", name="Ones")).to_have_attribute("href", "?q=ada+1")

    def press(*keys, then):
        page.wait_for_load_state()
        for key in keys:
            page.keyboard.press(key)
        expect(page.locator("body")).to_contain_text(then)

    press("j", "j", "k", "Enter", then="group at step 10")
    press("n", then=re.compile(r"group at step 1\b"))
    assert page.evaluate("[...CSS.highlights.get('found')].map(String)") == ["Ada 1"]
    press("n", then="This is the last episode")
    press("j", "j", "f", then="Annotate turn 2")
    press("x", "Control+Enter", then="Retract")
    assert list(run.project.annotations.values_list("turn", "comment")) == [(1, "x")]
    press("p", then="group at step 10")
    press("t", then="2 tokens")
    page.locator(".tokens .sampled").hover()
    expect(page.locator("#token-readout")).to_contain_text("logprob −0.5000")
    press("g", then="From scores to advantages")
    press("j", "f", then="Annotate this episode")


def test_a_group_explains_itself_and_leads_to_its_task(page, run):
    page.set_viewport_size({"width": 800, "height": 800})  # too narrow for three cells of the full width
    page.goto(train_briefly(run).groups.get(step=1).get_absolute_url())
    expect(page.locator(".working tbody").first).to_contain_text("1.2 − 0.2 (mean G of 2 others)")
    lefts = page.locator(".cell:nth-child(2)").evaluate_all("cells => cells.map(cell => cell.offsetLeft)")
    assert len(lefts) == 2
    assert lefts[0] == lefts[1]
    page.locator("#episode-2").get_by_label("right").check()
    expect(page.locator(".diff mark").nth(1)).to_have_text("junk")
    page.get_by_role("link", name="task ada").click()
    expect(page.locator(".history")).to_have_count(10)
    expect(page.locator(".history").last).to_contain_text(
        re.compile(r"step 10.*success 0.33.*Ada 10", re.DOTALL)
    )


def test_ticked_runs_are_compared(page, project):
    train_briefly(make_run(project, "worse"), held_out_success=0)
    train_briefly(make_run(project, "better", overrides={"seed": 7}))
    page.goto("/")
    for name in ("worse", "better"):
        page.get_by_label(f"Compare {name}").check()
    page.get_by_role("button", name="Compare ticked runs").click()
    expect(page.locator("#verdict")).to_contain_text("higher on 1 task, lower on 0, and equal on 0")
    expect(page.locator(".comparison .settings")).to_have_text(re.compile(r"seed\s*0\s*7"))
    expect(page.locator(".chart").first).to_contain_text(re.compile(r"worse: 0\s*better: 1"))


def test_seeds_are_filtered_saved_as_a_view_compared_and_read_side_by_side(page, project):
    two_estimators(project)
    make_run(project, "unevaluated")

    def navigate(action, *arguments):
        with page.expect_navigation():
            action(*arguments)

    page.goto("/")
    navigate(page.get_by_label("Add a column").select_option, "credit.estimator")
    page.get_by_label("Only where").select_option("eval/success")
    page.get_by_label("Comparison").select_option(">")
    page.get_by_label("Value", exact=True).fill("0")
    navigate(page.get_by_role("button", name="Add filter").click)
    navigate(page.get_by_role("link", name="Held-out success").click)
    expect(page.locator(".chosen")).to_have_text(["turn"] * 3 + ["merged"] * 3)
    page.get_by_label("Name of this view").fill("Estimators")
    navigate(page.get_by_role("button", name="Save view").click)
    page.goto("/")
    navigate(page.get_by_role("link", name="Estimators").click)
    navigate(page.get_by_role("link", name="Compare all 6 listed").click)
    navigate(page.get_by_label("Against").select_option, "tokens")
    with page.expect_download() as download:
        page.get_by_role("link", name="Training reward as CSV").click()
    assert '"estimator = turn","mean",3,"",3000,' in download.value.path().read_text()
    navigate(page.get_by_role("link", name="+0.583").click)
    navigate(page.get_by_role("link", name="Side by side").first.click)
    expect(page.locator(".diff mark")).to_have_text(["Oslo", "Lima"])
    navigate(page.get_by_label("turn-2").check)
    expect(page.locator(".diff thead")).to_contain_text("turn-2")


def test_a_runs_charts_download_as_they_are_smoothed(page, run):
    train_briefly(run)
    # Rewards 1 then 0, with weights 0.5 and 1. One episode in three searches for junk.
    for tab, role in (("charts", "link"), ("behaviour?q=junk", "button")):
        page.goto(f"/runs/{run.id}/{tab}")
        page.locator(".u-over").first.wait_for()
        page.get_by_label("Smoothing").fill("0.5")
        with page.expect_download() as download:
            page.locator(".chart").first.get_by_role(role, name="CSV").click()
        assert '"training","line",1,"",2,0.333' in download.value.path().read_text()


def test_a_link_to_a_span_loads_its_turn_and_unfolds_its_text(page, open_browser, run):
    output = "😀\r\n\x1b[31mred\x1b[0m\n" + "filler\n" * 2000 + "the needle here"
    long = episode(*map(str, range(150)), result=output)
    ingest(run, episodes=[long])
    page.goto(f"/episodes/{long.id}")
    expect(page.locator("#turn-120")).to_have_class(re.compile("pending"))
    page.locator("#outline a").nth(119).click()
    result = page.locator('#turn-120 [data-field="result.0"]')
    expect(result.locator(".ansi-1")).to_have_text("red")
    expect(result).not_to_contain_text("needle")
    page.locator("#turn-120").get_by_role("button", name="more characters").click()
    expect(result).to_contain_text("needle")
    result.evaluate("""({ lastChild: node }) => {
        const at = node.data.indexOf("needle");
        getSelection().setBaseAndExtent(node, at, node, at + 6);
    }""")
    page.keyboard.press("y")
    start = output.index("needle")
    expect(page).to_have_url(re.compile(f"#turn-120:result.0:{start}-{start + 6}$"))

    other = open_browser()
    other.goto(page.url)
    eventually(lambda: other.evaluate("CSS.highlights.has('linked')"))
    found = other.evaluate(
        "[...CSS.highlights.get('linked')].map((r) => [String(r), r.getBoundingClientRect().top])"
    )
    assert found[0][0] == "needle"
    assert 0 < found[0][1] < other.viewport_size["height"]


def test_a_long_episode_is_crossed_by_keys_and_keeps_its_place(page, run):
    long = episode(
        *map(str, range(140)), result="line\n" * 30, stop_reason="error", state={"error": "no route"}
    )
    long.turns[59].tool_calls[0].error = long.turns[99].tool_calls[0].error = True
    long.turns[79].tool_calls[0] = ToolCall(name="bash", arguments='{"command": "sed -i s/a/b/ x.py"}')
    long.turns[119].tool_calls[0].result = "filler\n" * 2000 + "the Needle"
    ingest(run, episodes=[long])
    page.goto(f"/episodes/{long.id}")

    def is_at(number):
        expect(page.locator("#outline [aria-current] small")).to_have_text(str(number))
        expect(page.locator("#outline [aria-current]")).to_be_in_viewport()
        expect(page.locator(f"#turn-{number}:not(.pending)")).to_be_in_viewport()

    for key, number in (("e", 60), ("e", 100), ("Shift+E", 60), ("d", 80)):
        page.keyboard.press(key)
        is_at(number)
    expect(page.locator('#turn-80 [data-field="diff.0"]')).to_have_text("@@ x.py -a +b")
    page.keyboard.press("s")
    page.keyboard.type("needle\n")
    expect(page.locator("#find output")).to_contain_text("1 of 1")
    expect(page.locator("#turn-120")).to_contain_text("the Needle")
    page.keyboard.press("End")
    expect(page.locator("#turn-139:not(.pending), #turn-140:not(.pending)")).to_have_count(2)
    expect(page.locator("#ending").get_by_text("no route").first).to_be_in_viewport()
    expect(page.locator("#views a").first).to_have_attribute("href", re.compile("#ending$"))

    page.locator("#outline a").nth(33).click()
    is_at(34)
    page.mouse.move(700, 400)
    page.mouse.wheel(0, page.locator("#turn-34").bounding_box()["height"] + 100)
    expect(page).to_have_url(re.compile("#turn-35$"))
    top = page.locator("#turn-35").bounding_box()["y"]
    page.reload(wait_until="networkidle")
    is_at(35)
    assert page.locator("#turn-35").bounding_box()["y"] == pytest.approx(top, abs=3)
    page.keyboard.press("m")
    expect(page).to_have_url(re.compile("markdown#turn-35$"))
    is_at(35)
    page.go_back(wait_until="networkidle")
    is_at(35)


def test_markup_in_any_field_stays_text(page, project):
    run, other = make_run(project, HOSTILE, tags=[HOSTILE[:50]]), make_run(project)
    call = ToolCall(name=HOSTILE, arguments=HOSTILE, result=HOSTILE)
    said = Message(role=HOSTILE, content=HOSTILE, tool_calls=[call])
    turn = Turn(index=0, reasoning=HOSTILE, text=f"**{HOSTILE}x**", tool_calls=[call], replies=[said])
    tokens = Tokens(ids=[1], pieces=[HOSTILE])
    hostile = episode(
        turns=[turn], messages=[said], tokens=tokens, scores=[Score(name=HOSTILE, value=1, reason=HOSTILE)]
    )
    ingest(run, [group(hostile, episode(), key=HOSTILE)])
    recording.record_step(run, 1, 1.0, {HOSTILE: 1, f"reward/{HOSTILE}": 1})
    for one in (run, other):
        ingest(one, [group(episode(HOSTILE), key="bo", split="eval")])
        recording.record_eval(one, 1, 1.0, 1, {"success": 1})
    flag(run.episodes.get(uuid=hostile.id), make_member(project), HOSTILE)
    for path in main_pages(run, other):
        page.goto(path)
        assert page.locator("main :is(img, #injected, script:not([src]))").count() == 0, path
        assert (
            path.endswith(("/launch", "/servers", "/judges", "/rubric"))
            or "<img src=x" in page.locator("main").inner_text()
        ), path


@pytest.mark.parametrize(("scheme", "width"), [("light", 1440), ("dark", 390)])
def test_no_page_has_a_serious_accessibility_violation_or_scrolls_sideways(
    open_browser, project, scheme, width
):
    page = open_browser(color_scheme=scheme, viewport={"width": width, "height": 900})
    run, other = (
        train_briefly(make_run(project, tags=["tag"])),
        train_briefly(make_run(project, overrides={"seed": 1})),
    )
    reader = project.members.get()
    flag(run.episodes.order_by("id").first(), make_member(project), f"@{reader.username}", turn=0)
    for path in (*main_pages(run, other), *team_pages(project, reader), *evaluation_pages(project)):
        check_accessible(page, path, width)
    for path in (make_sweep(project, reader).get_absolute_url(), f"/projects/{project.id}/sweeps"):
        check_accessible(page, path, width)
    page.context.clear_cookies()
    for path in ("/sign-in", invites.create(project, reader, "viewer")):
        check_accessible(page, path, width)


def check_accessible(page, path, width):
    page.goto(path)
    if path.endswith("/review"):
        page.locator("#card article, #finished:visible").wait_for()
    page.evaluate(AXE.read_text())
    assert page.evaluate(SERIOUS_VIOLATIONS) == [], path
    assert page.evaluate("document.documentElement.scrollWidth") <= width, path


def test_an_agents_branches_and_late_results_appear_live(page, run):
    whole = branched(stop_reason="crashed", state={"failure": "it ended with exit status 1"})
    early = whole.model_copy(update={"stop_reason": None, "tokens": None, "state": {}}, deep=True)
    early.turns[3:], early.turns[2].tool_calls[0].result = [], None
    ingest(run, episodes=[early])
    page.goto(f"/episodes/{whole.id}")
    expect(page.locator("#turn-3")).to_contain_text("No result yet.")
    ingest(run, episodes=[whole])
    expect(page.locator('#turn-3 [data-field="result.0"]')).to_have_text("It is.")
    expect(page.locator("#failure")).to_contain_text("exit status 1")
    page.locator("#tree").get_by_text("History rewritten").click()
    expect(page.locator("#turn-6 .branch")).to_contain_text("a helper confirmed Lima")
    page.locator("#turn-6").get_by_role("button", name="Show all that it saw").click()
    expect(page.locator("#turn-6 .shown")).to_contain_text("Be brief.")
    page.evaluate(AXE.read_text())
    assert page.evaluate(SERIOUS_VIOLATIONS) == []
    page.get_by_role("link", name="Tokens").click()
    expect(page.locator(".tokens span").first).to_be_visible()
    page.wait_for_load_state()
    page.locator("#tree").get_by_text("New conversation").click()
    expect(page.locator(".tokens span")).to_have_text(["helper", "t3"])
