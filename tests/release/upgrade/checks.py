"""What must hold once today's release runs on the old one's data folder. They are run in this order."""

import json

from tests.release.comparing import lost
from tests.release.installs import LOGGING, TODAY
from tests.release.upgrade.site import Site
from tests.release.upgrade.using import MASK, QUESTIONS, SECRET, STEPS, answers_of
from tests.support.records import TINY
from tests.support.stack import eventually, scratch_home


def same_answers(site, left, **_):
    """the API gives the old token the same answers"""
    expected = json.loads(json.dumps(left.answers).replace(SECRET, MASK))
    (moved,) = (one for one in expected["annotations"].values() if one["comment"] == "After a key")
    start, end = len(f"Use {MASK} "), len(f"Use {MASK} here")
    url = moved["url"].replace(f":{moved['start']}-{moved['end']}", f":{start}-{end}")
    moved |= {"start": start, "end": end, "url": url}
    differences = lost(expected, answers_of(site, list(expected["runs"])))
    assert not differences, f"{len(differences)} differ, such as {differences[:20]}"
    assert not site.items(f"episodes?q={SECRET[3:15]}")


def bookmarks_open(site, left, **_):
    """the old session opens every kind of page that it could"""
    assert len(left.bookmarks) > 30, left.bookmarks
    for address in left.bookmarks:
        site.request("GET", address)
    assert "Nütze?" in site.request("GET", left.judge).text


def review_goes_on(site, left, **_):
    """the queue's last item is reviewed"""
    (card,) = site.post(f"{left.queue}/take")["cards"]
    hand = site.post(card["url"], data={"label": "fine"})
    assert (hand["done"], hand["left"]) == (4, 0), hand


def work_under_way_finishes(site, **_):
    """the run that was training, and the queued evaluation, finish"""
    assert _steps(site, _finished(site, "running")) == list(range(1, STEPS + 1))
    results = site.get(f"runs/{_finished(site, 'queued')['id']}/results")["items"]
    assert {(one["tasks"], one["attempts"]) for one in results} == {(2, 4)}, results


def paused_run_resumes(site, left, provider, **_):
    """the paused run resumes, with its saved judge and its control"""
    run, asked = site.run_named("paused")["id"], len(provider.requests)
    then = left.answers["runs"][run]
    site.post(f"runs/{run}/resume")
    assert _steps(site, _finished(site, "paused")) == list(range(1, STEPS + 1))
    assert not lost(then["steps"], site.items(f"runs/{run}/steps")[: len(then["steps"])])
    assert len(site.items(f"episodes?run={run}&split=train&superseded=true")) == STEPS * 8
    (control,) = site.get(f"runs/{run}/controls")["items"]
    assert (control["status"], control["step"]) == ("applied", len(then["steps"]) + 1), control
    judged = site.items(f"episodes?run={run}&score=useful&step_from={len(then['steps']) + 1}")
    assert judged
    assert not site.items(f"episodes?run={run}&no_score=any")
    assert any("Nütze?" in request.text for request in provider.requests[asked:])


def dataset_trains(site, **_):
    """the dataset in Windows-1252 trains with the same letters"""
    overrides = TINY | {"steps": 1, "environment.questions": "excel.csv"}
    site.post("runs", {"preset": "demo", "name": "excel", "overrides": overrides})
    rows = site.lines(f"episodes/export?run={_finished(site, 'excel')['id']}&split=train")
    assert [any(one in row["messages"][1]["content"] for one in QUESTIONS) for row in rows] == [True] * 8


def spools_are_sent(site, **_):
    """`turnlens sync` sends the old spools"""
    TODAY.turnlens("sync", "--url", site.url, home=site.home, **site.variables)
    _check_logged(site, "unsent", 2)
    _check_logged(site, "half sent", 3)


def old_clients_log(old, site, left, **_):
    """old clients log: new, resumed, and running all along"""
    old.run("python", "-c", LOGGING, "new", 1, 2, home=site.home, **site.variables)
    _check_logged(site, "new", 2)
    old.run("python", "-c", LOGGING, "resumed", 3, 4, home=site.home, **site.variables)
    _check_logged(site, "resumed", 4)
    left.living_client.communicate("\n")
    _check_logged(site, "living", 3)
    assert not list(site.home.glob("spool/*"))


def files_are_known(site, **_):
    """importing an old file or export again adds nothing"""
    before = {one["id"]: one["episodes"] for one in site.items("runs")}
    for name in ("chats.jsonl", "paused.jsonl.gz"):
        TODAY.turnlens("import", name, home=site.home)
    assert {one["id"]: one["episodes"] for one in site.items("runs")} == before


def suite_says_the_same(site, left, **_):
    """the suite gives the same verdicts"""
    now = TODAY.turnlens("check-rewards", "suite.jsonl", "--json", home=site.home, statuses=(0, 1))
    then = [json.loads(line) for line in left.suite_verdict.splitlines()]
    assert then
    assert not lost(then, [json.loads(line) for line in now.splitlines()]), (then, now)


def backup_restores(site, left, provider, **_):
    """the old backup restores elsewhere, and its paused run resumes"""
    with scratch_home() as home:
        TODAY.turnlens("restore", site.home / "monday", home=home)
        (home / "models" / "tiny").symlink_to(site.home / "models" / "tiny")
        with (restored := Site(home)).start(TODAY):
            same_answers(restored, left)
            paused_run_resumes(restored, left, provider)


def logs_are_clean(site, **_):
    """no process has logged a traceback"""
    for log in site.home.glob("logs/*.log"):
        _, found, rest = log.read_text().partition("Traceback")
        assert not found, f"{log.name}: {rest[:2000]}"


def _finished(site, name):
    eventually(lambda: site.run_named(name)["status"] not in ("queued", "running"), seconds=600, pause=1)
    run = site.run_named(name)
    assert run["status"] == "finished", (name, run["status"], run["error"])
    return run


def _steps(site, run):
    return [one["step"] for one in site.items(f"runs/{run['id']}/steps")]


def _check_logged(site, name, count):
    run = site.run_named(name)
    rewards = [one["metrics"]["reward"] for one in site.items(f"runs/{run['id']}/steps")]
    found = (run["status"], len(site.items(f"episodes?run={run['id']}")), rewards, run["config"])
    assert found == ("finished", 4 * count, [1.5 * (n + 1) for n in range(count)], {"lr": 1e-6}), (
        name,
        found,
    )


CHECKS = [
    same_answers,
    bookmarks_open,
    review_goes_on,
    work_under_way_finishes,
    paused_run_resumes,
    dataset_trains,
    spools_are_sent,
    old_clients_log,
    files_are_known,
    suite_says_the_same,
    backup_restores,
    logs_are_clean,
]
