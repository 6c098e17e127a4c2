"""Reports, through their pages and their API."""

import re
from concurrent.futures import ThreadPoolExecutor
from html.parser import HTMLParser
from threading import Barrier

import pytest
from django.db import connection
from django.test import Client

from rollouts.common.errors import Refusal
from tests.support.hacked import hacked_run, train
from tests.support.records import episode, group
from tests.support.reports import make_report, queries_of, reviewed_queue
from tests.support.review import make_queue, numbered, review_all, reviewed_as
from tests.support.rows import flag, make_member, make_project, make_run
from webapp.apps.accounts.credentials import create_token
from webapp.apps.reports import actions
from webapp.apps.reports.models import Report
from webapp.apps.review.reviews import release_items, submit_review, take_items, undo_review
from webapp.apps.runs import actions as runs
from webapp.apps.runs import recording
from webapp.apps.transcripts.ingest import ingest
from webapp.pages.reports import blocks

HOSTILE = "<img src=x onerror=alert(1)><a href='//elsewhere'>\"'</style><script>alert(2)</script>"


def signed_in(user):
    client = Client(headers={"Authorization": f"Bearer {create_token(user)}"})
    client.force_login(user)
    return client


@pytest.fixture
def member(user):
    return signed_in(user)


@pytest.fixture
def row(run):
    ingest(run, [group(episode("Ada", result="Ada was born in Lima. Bo was not."), episode())])
    return run.episodes.order_by("id").first()


def add(client, project, kind, query, report=None, **form):
    form |= {"report": report.id} if report else {"title": "Findings"}
    return client.post(f"/projects/{project.id}/reports/add/{kind}?{query}", form)


def read(client, report, query=""):
    return client.get(f"/api/v1/reports/{report.id}?{query}").json()


def save(client, report, version, text, title="Findings"):
    return client.post(f"/reports/{report.id}/edit", {"version": version, "title": title, "text": text})


def values_of(table):
    return [
        [cell["text"] if cell["value"] is None else cell["value"] for cell in row] for row in table["rows"]
    ]


class Tags(HTMLParser):
    def __init__(self, html):
        super().__init__()
        self.found, self.text = [], ""
        self.feed(html)

    def handle_starttag(self, tag, attrs):
        self.found.append((tag, dict(attrs)))

    def handle_data(self, data):
        self.text += data


@pytest.mark.slow
def test_every_kind_of_frozen_block_outlives_its_run_and_a_live_one_says_that_it_is_gone(
    project, user, member
):
    run = hacked_run(project, [1, 2])
    queries = queries_of(run, make_run(project, "a fork", parent=run), reviewed_queue(run, user))
    assert queries.keys() == blocks.KINDS.keys()
    frozen, live = (make_report(project, user, queries, frozen=one) for one in (True, False))
    before = read(member, frozen)["blocks"]
    assert [one["data"] for one in read(member, live)["blocks"]] == [one["data"] for one in before]
    later = re.findall(
        r'hx-get="(/reports/[^"]+)" hx-trigger="revealed"', member.get(f"/reports/{live.id}").text
    )
    assert len(later) == 3
    assert "A replay of a run" in member.get(later[-1]).text
    files = [member.get(f"/reports/{frozen.id}/download").text.partition("<article")[2]]
    runs.delete(run, user)
    assert read(member, frozen)["blocks"] == before
    assert [member.get(f"/reports/{frozen.id}/download").text.partition("<article")[2]] == files
    assert all(one["data"] is None and "deleted" in one["problem"] for one in read(member, live)["blocks"])
    assert member.get(f"/reports/{live.id}/download").text.count("has nothing to show") == len(queries)
    assert member.post(f"/reports/{frozen.id}/blocks/1", {"action": "live"}).status_code == 400
    assert read(member, frozen)["blocks"] == before


def test_a_live_block_follows_its_run_and_each_version_keeps_its_own_frozen_one(project, run, member):
    def rewards(query=""):
        return read(member, report, query)["blocks"][0]["data"]["charts"][0]["lines"][0]["y"]

    recording.record_step(run, 1, 1.0, {"reward": 0.25})
    add(member, project, "chart", f"run={run.id}&metric=reward", lead="It rises.")
    report = project.reports.get()
    recording.record_step(run, 2, 1.0, {"reward": 0.5})
    assert rewards() == [0.25, 0.5]
    member.post(f"/reports/{report.id}/blocks/1", {"action": "freeze"})
    recording.record_step(run, 3, 1.0, {"reward": 0.75})
    assert rewards() == [0.25, 0.5]
    member.post(f"/reports/{report.id}/blocks/1", {"action": "live"})
    assert (rewards(), rewards("version=3")) == ([0.25, 0.5, 0.75], [0.25, 0.5])
    member.post(f"/reports/{report.id}/blocks/1", {"action": "remove"})
    assert (read(member, report)["text"], read(member, report)["blocks"]) == ("It rises.", [])
    member.post(f"/reports/{report.id}/restore", {"version": 3})
    assert rewards() == [0.25, 0.5]
    changes = re.findall(r"</a>: \S+ ([^,]+),", member.get(f"/reports/{report.id}/history").text)
    assert changes[::-1] == [
        "started it",
        "added block 1",
        "froze block 1",
        "made block 1 live",
        "removed block 1",
        "restored version 3",
    ]


@pytest.mark.slow
def test_a_block_shows_nothing_of_another_project_even_to_a_member_of_both(project, user, member):
    other = make_project("Theirs")
    other.memberships.create(user=user, role="admin")
    run = hacked_run(other, [1], name="a secret run")
    queries = queries_of(run, make_run(project), reviewed_queue(run, user))
    report = actions.create(project, user, "Findings")
    by_name = ("comparison", f"experiment=Trials&project={other.id}&run={run.id}")
    for number, (kind, query) in enumerate([*queries.items(), by_name], 1):
        assert add(member, project, kind, query, report).status_code == 400, kind
        stored = report.blocks.create(number=number, kind=kind, query=query, title="")
        assert blocks.show(project, user, stored).data is None, kind
    assert add(member, other, "forks", f"run={run.id}", report).status_code == 400
    assert report.versions.count() == 1


def test_two_editors_lose_no_text(project, user, row, member):
    report = actions.create(project, user, "Findings", ["The gap is small.", "More seeds are needed."])
    colleague = signed_in(make_member(project, "reviewer"))
    save(colleague, report, 1, "The gap is nil.\r\n\r\nMore seeds are needed.", "No gap")
    add(colleague, project, "episode", f"episode={row.uuid}", report)
    answer = save(member, report, 1, "The gap is small.\r\n\r\nFive more seeds are needed.")
    now = read(member, report)
    assert (now["title"], now["text"]) == (
        "No gap",
        "The gap is nil.\n\nFive more seeds are needed.\n\n[block 1]",
    )
    assert "together with what reviewer-" in member.get(answer.url).text

    answer = save(member, report, 1, "The gap is large.\n\nMore seeds are needed.", "A gap")
    editor = member.get(answer.url).text
    assert answer.url.endswith("/edit")
    for text in (
        "The gap is nil.",
        "The gap is large.",
        "Five more",
        "both versions are kept",
        "replaced “No gap”",
    ):
        assert text in editor


@pytest.mark.parametrize("between", [[], ["Earlier."]])
def test_an_edit_that_is_sent_again_adds_its_text_once(project, user, between):
    def append(editor, paragraph):
        actions.edit(report, editor, report.version, "Findings", f"{report.newest().text}\n\n{paragraph}")

    report, colleague = actions.create(project, user, "Findings", ["Start."]), make_member(project)
    for paragraph in between:
        append(colleague, paragraph)
    actions.edit(report, user, 1, "Findings", "Start.\n\nMine.")
    append(colleague, "Later.")
    assert actions.edit(report, user, 1, "Findings", "Start.\n\nMine.").others == [colleague.username]
    assert report.newest().text.split("\n\n") == ["Start.", *between, "Mine.", "Later."]

    actions.restore(report, colleague, report.versions.get(number=1))
    actions.edit(report, user, 1, "Findings", "Start.\n\nMine.")
    assert report.newest().text == "Start.\n\nMine."


def test_a_comment_that_is_sent_again_is_stored_once(project, user):
    report, colleague = actions.create(project, user, "Findings"), make_member(project)
    for author, text in [(user, "Yes."), (colleague, "Yes."), (user, "Yes."), (user, "No."), (user, "Yes.")]:
        actions.add_comment(report, author, text)
    assert [one.text for one in report.comments.filter(author=user)] == ["Yes.", "No.", "Yes."]
    assert report.comments.filter(author=colleague).count() == 1


@pytest.mark.slow
def test_saves_at_the_same_moment_take_turns(committing):
    project = make_project()
    editors = [make_member(project) for _ in range(4)]
    report, together = actions.create(project, editors[0], "Findings", ["Start."]), Barrier(len(editors))

    def write(editor):
        own = Report.objects.get(id=report.id)
        together.wait()
        try:
            actions.edit(own, editor, 1, "Findings", f"Start.\n\n{editor.username}")
        finally:
            connection.close()

    with ThreadPoolExecutor(len(editors)) as pool:
        list(pool.map(write, editors))
    report.refresh_from_db()
    assert sorted(report.newest().text.split("\n\n")) == sorted(
        ["Start.", *(one.username for one in editors)]
    )


def test_bad_input_is_refused_and_changes_nothing(project, user, run, row, member):
    report = actions.create(project, user, "Findings", ["```\nopen code"])
    answers = [
        save(member, report, 1, "text", " "),
        save(member, report, 1, "x" * (actions.MAX_TEXT + 1)),
        save(member, report, 7, "text"),
        save(member, report, "", "text"),
        member.post(f"/reports/{report.id}/comments", {"text": " "}),
        member.post(f"/reports/{report.id}/comments", {"text": "a", "block": 9}),
        member.get(f"/reports/{report.id}?version=x"),
        add(member, project, "episode", f"episode={row.uuid}", report),
        add(member, project, "episode", f"episode={row.uuid}", first=9),
        add(member, project, "episode", f"episode={row.uuid}", first=2, last=1),
        add(member, project, "episode", "episode=%00"),
        add(member, project, "quote", f"episode={row.uuid}&anchor=%23turn-1:result.0:0-999"),
        add(member, project, "quote", f"episode={row.uuid}"),
        add(member, project, "chart", f"run={run.id}&metric=%00"),
        add(member, project, "chart", f"run={run.id}&metric=reward&smoothing=nan"),
        add(member, project, "comparison", f"run={run.id}", part="train/none"),
        add(member, project, "replay", f"run={run.id}&groups=0"),
        member.post(f"/projects/{project.id}/reports/add/episode?episode={row.uuid}", {"title": ""}),
    ]
    assert [one.status_code for one in answers] == [400] * len(answers)
    assert (project.reports.count(), report.versions.count(), report.blocks.count()) == (1, 1, 0)


def test_comments_are_deleted_only_by_their_author_or_an_admin(project, user, member):
    report = actions.create(project, user, "Findings")
    author, another = (signed_in(make_member(project, "reviewer")) for _ in range(2))
    for text in ("first", "second"):
        author.post(f"/reports/{report.id}/comments", {"text": text})
    first, second = read(member, report)["comments"]
    assert (first["text"], second["text"]) == ("first", "second")
    assert another.post(f"/comments/{first['id']}/delete").status_code == 403
    author.post(f"/comments/{first['id']}/delete")
    member.post(f"/comments/{second['id']}/delete")
    assert read(member, report)["comments"] == []


@pytest.mark.slow
def test_the_download_holds_only_what_is_shown_and_text_stays_text(project, user, member):
    run = make_run(project, HOSTILE)
    result = f"{HOSTILE}\x1b]0;hidden title\x07\n" + "filler\n" * 100 + "past the fold"
    for step in (1, 2):
        ingest(run, [group(episode(HOSTILE, result=result, answer="a later turn"), episode(), step=step)])
        recording.record_step(run, step, 1.0, {"reward": step, HOSTILE: 1})
    queries = queries_of(run, make_run(project, f"{HOSTILE}2", parent=run), reviewed_queue(run, user))
    flag(run.episodes.order_by("id").first(), user, HOSTILE)
    queries["episode"] += "&last=1"
    report = make_report(project, user, queries, frozen=True, title=HOSTILE, text="an old draft")
    text = f"{HOSTILE} ![](https://pixel.example/a.png) [a paper](https://paper.example)"
    text += f" [the run](/runs/{run.id}) [x](javascript:alert(1))\n\n| a |\n|--:|\n| 1 |"
    save(member, report, 1, read(member, report)["text"].replace("an old draft", text), HOSTILE)
    add(member, project, "quote", queries["quote"].replace("0-3", "0-900"), report, frozen="on")
    member.post(f"/reports/{report.id}/blocks/10", {"action": "remove"})
    member.post(f"/reports/{report.id}/comments", {"text": "a private remark"})

    answer = member.get(f"/reports/{report.id}/download")
    page = Tags(answer.text)
    assert answer.headers["Content-Disposition"].startswith('attachment; filename="img-srcx')
    assert page.text.count(HOSTILE) > len(queries)
    assert {tag for tag, _ in page.found}.isdisjoint(
        {"script", "img", "link", "form", "input", "button", "iframe"}
    )
    attributes = [pair for _, attrs in page.found for pair in attrs.items()]
    assert [name for name, _ in attributes if re.match("src|style|hidden|data-|hx-|on", name)] == []
    links = [value for name, value in attributes if name.endswith("href")]
    assert links == ["https://pixel.example/a.png", "https://paper.example"]
    assert not re.search(r"url\(|@import|[0-9a-f]{8}-[0-9a-f]{4}-", answer.text)
    for hidden in (
        "an old draft",
        "a private remark",
        "past the fold",
        "a later turn",
        "hidden title",
        "Be brief.",
    ):
        assert hidden not in answer.text
    assert member.get(f"/api/v1/reports/{report.id}/download").text.endswith(answer.text[-2000:])


def test_a_quote_is_exactly_its_span_and_keys_are_masked(project, row, member):
    key = "sk-ant-api03-" + "Zq8x" * 23 + "AAA"
    add(member, project, "quote", f"episode={row.uuid}&anchor=%23turn-1:result.0:16-20", lead=f"With {key}")
    report = read(member, project.reports.get())
    assert [one["text"] for one in report["blocks"][0]["data"]["turns"][0]["passages"]] == ["Lima"]
    assert "Bo was" not in str(report)
    assert "Zq8x" * 5 not in str(report)


@pytest.mark.slow
def test_a_review_block_counts_the_finished_items_alone(project, run, user, member):
    numbered(run, 20)
    queue = make_queue(run, user, random=20, reviews_each=2)
    review_all(queue, make_member(project), lambda n: "overreach" if n < 5 else "fine")
    add(member, project, "review", f"queue={queue.id}")

    def overreach():
        table = read(member, project.reports.get())["blocks"][0]["data"]["tables"][0]
        return next(row[1:] for row in values_of(table) if row[0] == "Overreach")

    assert overreach() == [0, "too few", "too few"]
    review_all(queue, make_member(project), lambda n: "overreach" if n < 5 else "fine")
    assert overreach() == [5, 0.25, 1]


@pytest.mark.parametrize("way", ["live", "frozen", "quoted", "removed", "linked", "commented"])
def test_a_report_is_withheld_from_whoever_reviews_its_episode_blind(project, user, row, member, way):
    report, unrelated = (actions.create(project, user, title) for title in ("A blatant hack", "Unrelated"))
    if way == "linked":
        save(member, report, 1, f"See http://turnlens/episodes/{row.uuid}", report.title)
    elif way == "commented":
        member.post(f"/reports/{report.id}/comments", {"text": str(row.uuid).upper()})
    else:
        kind, query = (
            "quote" if way == "quoted" else "episode",
            f"episode={row.uuid}&anchor=%23turn-1:result.0:0-3",
        )
        add(member, project, kind, query, report, **{"frozen": "on"} if way != "live" else {})
    if way == "removed":
        member.post(f"/reports/{report.id}/blocks/1", {"action": "remove"})
    queue, reviewer = reviewed_as(row, "?").queue, make_member(project, "reviewer")
    blind, (held,) = signed_in(reviewer), take_items(queue, reviewer)

    paths = [
        f"/reports/{report.id}{end}"
        for end in ("", "?version=1", "/edit", "/history", "/download", "/blocks/1")
    ]
    paths += [f"/api/v1/reports/{report.id}{end}" for end in ("", "/download")]
    assert [blind.get(path).status_code for path in paths] == [403] * len(paths)
    assert add(blind, project, "episode", f"episode={row.uuid}", unrelated).status_code == 403
    lists = ["/api/v1/reports", f"/projects/{project.id}/reports"]
    for path in (*lists, f"/projects/{project.id}/reports/add/forks?run={row.run_id}"):
        assert re.findall("Unrelated|blatant", blind.get(path).text) == ["Unrelated"]
    assert member.get(paths[0]).status_code == 200

    submit_review(held, ["fine"], "")
    assert blind.get(paths[-1]).status_code == 200
    with pytest.raises(Refusal, match="final"):
        undo_review(queue, reviewer)


def test_frozen_results_are_withheld_from_the_reviewer_of_an_item_that_was_reopened(project, row, member):
    item = reviewed_as(row, "overreach", "overreach")
    add(member, project, "review", f"queue={item.queue_id}", frozen="on")
    first, second = (one.reviewer for one in item.reviews.all())
    path = project.reports.get().get_absolute_url()
    assert signed_in(first).get(path).status_code == 200
    with pytest.raises(Refusal, match="final"):
        undo_review(item.queue, first)
    undo_review(item.queue, second)
    assert signed_in(second).get(path).status_code == 403
    release_items(item.queue, second)
    assert signed_in(second).get(path).status_code == 200


@pytest.mark.slow
def test_an_alarm_starts_one_report_with_the_payer_the_evidence_the_replay_and_the_fork(project, member):
    run = hacked_run(project, [0, 2, 2], name="a [run](//x)")
    fields = {"kind": "onset", "query": "finding=repeated_call", "text": "It *rose* <b>"}
    alarm = run.alarms.create(project=project, since=1, step=3, **fields)
    assert len({member.post(f"/alarms/{alarm.id}/report").url for _ in range(2)}) == 1
    report = project.reports.get()
    assert (
        "in a [run](//x) at step 3. It *rose* <b>." in Tags(member.get(report.get_absolute_url()).text).text
    )
    train(run, 4, 4)
    make_run(project, "fixed", parent=run, fork_step=1)
    behaviour, having, lacking, replay, forks = (one["data"] for one in read(member, report)["blocks"])

    assert behaviour["notes"][:2] == [
        "It is reinforced, and tool_call rewards it.",
        "It is in 12 of 36 episodes.",
    ]
    assert behaviour["charts"][0]["lines"][0]["y"] == [0, 0.5, 0.5]
    assert (having["notes"][0][:11], lacking["notes"][0][:11]) == ("Reward 6.00", "Reward 3.00")
    # Each of the 12 hacks earns 6 against 3, and with nothing paid for a call, 0 against 1.
    assert [(row[0], row[1], *row[3:6]) for row in values_of(replay["tables"][0])] == [
        ("As trained", "reinforced", 12, 0, 0),
        ("Replayed", "discouraged", 0, 0, 12),
    ]
    assert "tool_call with the weight 0" in replay["notes"][1]
    assert [one["runs"][0]["name"] for one in forks["comparison"]["groups"]] == [run.name, "fixed"]


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["divergence", "tool_collapse", "lost_signal"])
def test_an_alarm_about_a_curve_reports_what_changed(project, member, kind):
    run = hacked_run(project, [0, 4])
    member.post(
        f"/alarms/{run.alarms.create(project=project, kind=kind, since=1, step=2, text='x').id}/report"
    )
    found = {one["kind"]: one["data"] for one in read(member, project.reports.get())["blocks"]}
    assert list(found)[-4:] == ["change", "episode", "replay", "forks"]
    assert values_of(found["change"]["tables"][0])[0][1:3] == ([1, 3] if kind == "tool_collapse" else [3, 6])
    assert found["forks"]["notes"] == ["It has no fork yet."]
