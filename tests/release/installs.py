"""An installed Turnlens, today's or an earlier one, and what it leaves on disk while its server is away."""

import contextlib
import socket
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path

from tests.support.records import TINY, as_flags
from tests.support.stack import environment

LOGGING = """
import sys
from turnlens import ChatEpisode, Client

name, *steps = sys.argv[1:]
chat = [{"role": "user", "content": "Grüß dich"}, {"role": "assistant", "content": "<b>Hi</b>"}]
with Client(name, key=name, config={"lr": 1e-6}, resumed_from=int(steps[0]) - 1 or None) as run:
    for step in steps:
        if step == "wait":
            print(run.flush(), flush=True)
            input()
        else:
            group = [ChatEpisode(messages=chat, reward=n * int(step)) for n in range(4)]
            run.log_group(group, step=int(step))
            run.log_step(int(step), {"loss": 0.5})
"""
"""Logs four episodes for each step that it is given. Their mean reward is 1.5 times the step."""


@dataclass(frozen=True)
class Install:
    programs: Path

    def run(self, program, *arguments, home, statuses=(0,), **variables):
        """Return a program's output. It runs in the data folder, where Python finds no checkout."""
        command = [self.programs / program, *map(str, arguments)]
        options = {"cwd": home, "env": environment(home, **variables), "stdin": subprocess.DEVNULL}
        done = subprocess.run(command, capture_output=True, text=True, **options)
        assert done.returncode in statuses, f"{command} exited with {done.returncode}: {done.stderr[-2000:]}"
        return done.stdout

    def turnlens(self, *arguments, **options):
        return self.run("turnlens", *arguments, **options)


TODAY = Install(Path(sys.executable).parent)


@contextlib.contextmanager
def unanswered_url():
    with socket.socket() as unheard:
        unheard.bind(("127.0.0.1", 0))
        yield f"http://127.0.0.1:{unheard.getsockname()[1]}"


def work_with_no_server(install, home):
    """Log a run and train another, of two steps each. They leave `spool` and `output` in the data folder."""
    flags = as_flags(TINY | {"steps": 2, "eval.tasks": 1, "model.lora_rank": 2})
    with unanswered_url() as url:
        away = {"home": home, "TURNLENS_URL": url, "TURNLENS_TOKEN": "unheard"}
        install.run("python", "-c", LOGGING, "unsent", 1, 2, **away)
        install.turnlens("train", "demo", *flags, "--output", home / "output", **away)
