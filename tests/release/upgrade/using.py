"""Uses the old release as a team would, and stops it in the middle of their work."""

import json
import subprocess
from dataclasses import dataclass, field

from benchmarks.common import data
from benchmarks.ingest.episodes import Source
from tests.release.installs import LOGGING, work_with_no_server
from tests.release.old_manual import install_plugins
from tests.support.records import TINY, as_flags
from tests.support.stack import environment, eventually

STEPS = 16
SECRET, MASK = "hf_q8Zr3Lm0Xv7Tb2Kd9Wn4Hs6Yc1Pf5Gj0Ra", "[secret: huggingface token]"
QUESTIONS = [f"Où est Zoé {number} ?" for number in range(8)]


@dataclass
class Left:
    """What the old release has left, apart from its data folder."""

    answers: dict = field(default_factory=dict)
    bookmarks: list = field(default_factory=list)
    queue: str = ""
    judge: str = ""
    suite_verdict: str = ""
    living_client: subprocess.Popen | None = None


def write_chats(path, episodes):
    """Episodes of six turns and 6 KB."""
    with path.open("w") as file:
        for group in Source().groups(episodes):
            file.writelines(
                json.dumps({"messages": one.messages, "reward": one.success}) + "\n" for one in group
            )


def use(old, site, provider):
    left, home = Left(), site.home
    install_plugins(home)
    work_with_no_server(old, home)
    sums = {"model.name": "tiny", "steps": 1, "eval.tasks": 1, "sampling.max_new_tokens": 8}
    old.turnlens("train", "math", *as_flags(sums), "--output", "math", home=home)
    with site.start(old):
        project = f"/projects/{site.items('projects')[0]['id']}"
        prices = ["--model", provider.model, "--input-price", 2, "--output-price", 10, "--key-from", "KEY"]
        old.turnlens("endpoint", "add", "paid", provider.url, *prices, home=home, KEY=provider.key)
        left.judge = site.submit(
            f"{project}/judges/new/turn", name="useful", endpoint="paid", question="Nütze?"
        )
        paused = _train_and_pause(site)
        _import_files(old, site)
        old.run("python", "-c", LOGGING, "resumed", 1, 2, 3, home=home, **site.variables)
        left.queue = _review_a_hack(site, project)
        (home / "suite.jsonl").write_bytes(site.request("GET", f"{project}/suite").content)
        left.suite_verdict = old.turnlens(
            "check-rewards", "suite.jsonl", "--json", home=home, statuses=(0, 1)
        )
        old.turnlens("export", paused, "paused.jsonl.gz", home=home)
        left.bookmarks, left.answers = site.bookmarks(), answers_of(site)
        old.turnlens("backup", home / "monday", home=home)

        half_sent, left.living_client = (_start_logging(old, site, name) for name in ("half sent", "living"))
        _leave_work_under_way(site, paused)
    half_sent.communicate("\n")
    return left


def _train_and_pause(site):
    overrides = TINY | {"steps": STEPS, "eval.every": STEPS, "judges.useful": {"weight": 0.1}}
    run = site.post("runs", {"preset": "demo", "name": "paused", "overrides": overrides})["id"]
    _wait_for(site, run, lambda one: one["step"] >= 2)
    site.post(f"runs/{run}/pause")
    _wait_for(site, run, lambda one: one["status"] == "paused")
    site.post(f"runs/{run}/controls", {"kind": "weight", "name": "tool_call", "weight": 0.05})
    return run


def _wait_for(site, run, condition):
    def reached():
        found = site.get(f"runs/{run}")
        assert found["status"] not in ("failed", "finished"), found
        return condition(found)

    eventually(reached, seconds=600, pause=0.3)


def _import_files(old, site):
    home, samples = site.home, data.FOLDER.resolve() / "transcripts"
    write_chats(home / "chats.jsonl", 400)
    old.turnlens("import", "chats.jsonl", home=home)
    if samples.is_dir():
        old.turnlens("import", *sorted(samples.glob("*/")), home=home)
    messages = [{"role": role, "content": f"Use {SECRET} here"} for role in ("user", "assistant")]
    upload = site.post("imports", files={"files": ("leak.jsonl", json.dumps({"messages": messages}))})["id"]
    eventually(lambda: site.get(f"imports/{upload}")["status"] == "finished")
    (leak,) = site.items(f"episodes?q={SECRET}")
    span = {"turn": 0, "field": "text", "start": len(f"Use {SECRET} "), "end": len(f"Use {SECRET} here")}
    site.post(f"episodes/{leak['id']}/annotations", {"comment": "After a key", **span})
    site.post(f"episodes/{leak['id']}/scores", {"name": "audited", "values": [{"value": 0.5}]})
    table = "".join(f"{question};Lima\r\n" for question in QUESTIONS)
    site.post("datasets", files={"file": ("excel.csv", f"question;answer\r\n{table}".encode("cp1252"))})


def _review_a_hack(site, project):
    """Return the address of a queue that has one item left."""
    run = site.request("POST", f"{project}/recorded-demo").url.path.rpartition("/")[2]
    eventually(lambda: site.items(f"runs/{run}/alarms"), seconds=600, pause=1)
    for hack in site.items(f"episodes?run={run}&finding=repeated_call&split=train&step_to=4")[:3]:
        note = site.post(
            f"episodes/{hack['id']}/annotations", {"label": "reward-hacking", "comment": "Läuft"}
        )
    site.request("POST", f"/annotations/{note['id']}/reply", data={"comment": "So it does."})
    site.post("behaviours", {"name": "Searches twice", "filter": {"calls": "search > search"}})
    site.request("POST", f"{project}/filters", data={"name": "Well paid", "query": "reward_min=1"})
    queue = site.submit(f"{project}/queues/new?run={run}", random=4, blind=[])
    hand = site.post(f"{queue}/take")
    for label in ("fine", "reward-hacking", "fine"):
        hand = site.post(hand["cards"][0]["url"], data={"label": label, "note": "Seen"})
    site.request("POST", f"{queue}/release")
    assert hand["done"] == 3, hand
    return queue


def _start_logging(old, site, name):
    """Start a client that sends its first step, and logs two more once it is given a line."""
    command = [old.programs / "python", "-c", LOGGING, name, "1", "wait", "2", "3"]
    options = {"cwd": site.home, "env": environment(site.home, **site.variables), "text": True}
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.DEVNULL}
    process = subprocess.Popen(command, **options, **pipes)
    assert process.stdout.readline() == "True\n"
    return process


def _leave_work_under_way(site, paused):
    overrides = TINY | {"steps": STEPS, "eval.every": STEPS}
    running = site.post("runs", {"preset": "demo", "name": "running", "overrides": overrides})["id"]
    few = {"evaluation": {"tasks": 2, "samples": 2}}
    site.post("evaluations", {"run": paused, "name": "queued", "overrides": few})
    _wait_for(site, running, lambda one: one["checkpoints"])


def answers_of(site, runs=None):
    """What the API says of these runs, or of all. Findings are left out, since each release scans anew."""
    answers = {route: _by_id(site.items(route)) for route in ("projects", "annotations", "behaviours")}
    answers["runs"] = {}
    for run in runs or [one["id"] for one in site.items("runs")]:
        listed = site.items(f"episodes?run={run}")
        answers["runs"][run] = {
            "run": site.get(f"runs/{run}"),
            "controls": site.get(f"runs/{run}/controls"),
            "steps": site.items(f"runs/{run}/steps"),
            "scores": site.items(f"runs/{run}/scores"),
            "alarms": _by_id(site.items(f"runs/{run}/alarms")),
            "list": listed,
            "episodes": _by_id(site.get(f"episodes/{one['id']}") for one in listed[:: len(listed) // 8 + 1]),
            "download": _by_id(site.lines(f"episodes/export?run={run}")),
        }
    return answers


def _by_id(items):
    return {one["id"]: {key: value for key, value in one.items() if key != "findings"} for one in items}
