"""Keeps what this version stores, for later versions to open: `python -m tests.release.make`.

The backup's secret key is that of a throwaway site. With it, the test decrypts a made-up API key.
"""

import gzip
import json
import os
import shutil
import socket
import sys
import tempfile
from pathlib import Path

import turnlens as package
from tests.release.installs import TODAY, work_with_no_server
from tests.support.provider import Provider
from tests.support.records import TINY
from tests.support.stack import Stack, eventually, scratch_home, turnlens

STORED = Path(__file__).with_name("stored")
QUESTIONS = b"question,answer\nWhat is 2 + 2?,4\nWhat is 3 + 4?,7\n"
CHAT = {"messages": [{"role": "user", "content": "Grüß dich"}, {"role": "assistant", "content": "<b>Hi</b>"}]}


def command(*arguments, home, **variables):
    done = turnlens(*arguments, home=home, cwd=Path(__file__).parents[2], **variables)
    assert done.returncode == 0, done.stderr
    return done.stdout


def in_site(call, home, module="inside"):
    """A function of that module, in a process that has the home's database open."""
    code = f"from tests.release import {module}; {module}.{call}"
    return command("django", "shell", "--no-imports", "-c", code, home=home)


def post(stack, route, body=None, **more):
    answer = stack.api.post(route, json=body, **more)
    assert answer.is_success, answer.text
    return answer.json()


def finished(stack, run):
    ended = stack.wait_for(run, lambda one: one["status"] not in ("queued", "running"))
    assert ended["status"] == "finished", ended["error"]
    return run


def use(stack, provider):
    """One run of each kind. The trained one is returned."""
    prices = ["--model", provider.model, "--input-price", 2, "--output-price", 10, "--key-from", "KEY"]
    command("endpoint", "add", "paid", provider.url, *prices, home=stack.home, KEY=provider.key)
    judged = {"judges.useful": {"kind": "turn", "endpoint": "paid", "weight": 0.1}}
    trained = finished(stack, stack.launch(TINY | judged | {"steps": 2, "eval.tasks": 2}))
    finished(stack, post(stack, f"runs/{trained}/fork", {"step": 2, "overrides": {"steps": 3}})["id"])
    few = {"evaluation": {"tasks": 2, "samples": 2, "turn_limits": [1]}, "strategies.vote.paths": 2}
    finished(stack, post(stack, "evaluations", {"run": trained, "overrides": few})["id"])
    post(stack, "datasets", files={"file": ("sums.csv", QUESTIONS)})
    upload = post(stack, "imports", files={"files": ("chat.jsonl", json.dumps(CHAT).encode())})["id"]
    eventually(lambda: stack.api.get(f"imports/{upload}").json()["status"] == "finished")
    with package.Client("logged", url=stack.url, token=command("token", home=stack.home).strip()) as client:
        client.log_group([package.ChatEpisode(**CHAT, reward=pay) for pay in (0, 1)], step=1)
    episode = stack.api.get("episodes", params={"run": trained}).json()["items"][0]["id"]
    post(stack, f"episodes/{episode}/annotations", {"label": "reward-hacking", "comment": "Läuft", "turn": 0})
    post(stack, f"episodes/{episode}/scores", {"name": "audited", "values": [{"value": 0.5}]})
    post(stack, "behaviours", {"name": "Searches", "filter": {"tool": "search"}})
    return trained


def keep_unsent_work(install, folder, home):
    """Keep a terminal training's folder and the spools, without this machine's name and paths."""
    work_with_no_server(install, home)
    shutil.copytree(home / "spool", folder / "spool")
    shutil.copytree(home / "output", folder / "output", ignore=shutil.ignore_patterns(".spool", "README.md"))
    for path in (*folder.glob("spool/*/*.json"), *folder.glob("output/**/*.json*")):
        text = path.read_text().replace(f"{socket.gethostname()}:{home}", f"host:{home}")
        path.write_text(text.replace(str(home), "~/.turnlens"))


def make(folder, home):
    from tests.support.tiny import build_tiny_model

    in_site("extend_listing()", home, "surface")
    build_tiny_model(home / "models" / "tiny")
    with Provider() as provider, Stack(home) as stack:
        trained = use(stack, provider)
    in_site(f"work_as_a_team({trained!r})", home)
    in_site(f"keep_files({trained!r}, {str(folder)!r})", home)
    answers = in_site("print_answers()", home)
    (folder / "answers.json.gz").write_bytes(gzip.compress(answers.encode()))
    command("backup", folder / "backup", "--no-checkpoints", home=home)
    keep_unsent_work(TODAY, folder, home)


def main():
    if (folder := STORED / package.__version__).exists():
        sys.exit(f"{folder} exists, and what a release stored is never made again. Raise the version first.")
    os.environ["OMP_NUM_THREADS"] = "1"
    with scratch_home() as home, tempfile.TemporaryDirectory() as draft:
        make(Path(draft), home)
        shutil.copytree(draft, folder)


if __name__ == "__main__":
    main()
