"""Breaks a real stack in several ways under a run of the demo, and times how soon the run goes on."""

import contextlib
import signal
import subprocess
import sys
import time
from collections import Counter
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar

import httpx
import psutil

from benchmarks.report import Report
from benchmarks.runs import TURNLENS
from benchmarks.stack import running_stack, use_home

T = TypeVar("T")

STEPS, EPISODES = 14, 4
SETTINGS = {
    "steps": STEPS,
    "checkpoints.every": 2,
    "eval": {"tasks": 2, "every": STEPS},
    "sampling": {"tasks_per_step": 1, "group_size": EPISODES},
}


def ours(*words: str) -> list[psutil.Process]:
    """Among this process's descendants."""
    found = []
    for process in psutil.Process().children(recursive=True):
        with contextlib.suppress(psutil.Error):
            found += [process] * (set(words) <= set(process.cmdline()))
    return found


def is_alive(process: psutil.Process) -> bool:
    with contextlib.suppress(psutil.NoSuchProcess):
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    return False


class Drill:
    def __init__(self, link: str, home: Path) -> None:
        token = subprocess.check_output([TURNLENS, "token"], text=True).strip()
        url, headers = f"{link.partition('/sign-in')[0]}/api/v1/", {"Authorization": f"Bearer {token}"}
        self.api = httpx.Client(base_url=url, headers=headers, timeout=60, trust_env=False)
        self.id = self.api.post("runs", json={"preset": "demo", "overrides": SETTINGS}).json()["id"]
        self._home = home
        self.trainers: set[psutil.Process] = set()
        self.most_at_once = 0

    def postgres(self) -> psutil.Process:
        return psutil.Process(int((self._home / "postgres/data/postmaster.pid").read_text().split()[0]))

    def until(self, condition: Callable[[dict[str, Any]], T]) -> T:
        deadline = time.monotonic() + 600
        while time.monotonic() < deadline:
            self.trainers.update(ours("-m", "trainer"))
            self.most_at_once = max(self.most_at_once, sum(map(is_alive, self.trainers)))
            with contextlib.suppress(httpx.HTTPError):
                run = self.api.get(f"runs/{self.id}").raise_for_status().json()
                if run["status"] == "failed":
                    sys.exit(f"The run failed: {run['error']}")
                if found := condition(run):
                    return found
            time.sleep(0.2)
        sys.exit("The run did not go on.")

    def seconds_to_recover(self, fault: Callable[[], object]) -> float:
        """From the fault, just after a checkpoint, until a new trainer has finished a step."""
        known = self.until(lambda run: [run["checkpoints"]])[0]
        step = self.until(lambda run: run["checkpoints"] != known and run["checkpoints"][-1])
        before, began = set(self.trainers), time.monotonic()
        fault()
        self.until(lambda run: self.trainers - before and run["step"] == step)
        self.until(lambda run: run["step"] > step)
        return time.monotonic() - began


def main() -> int:
    report = Report()
    with use_home() as home, running_stack() as link:
        drill = Drill(link, home)
        faults: dict[str, Callable[[], object]] = {
            "kill -9 of the trainer": lambda: ours("-m", "trainer")[0].kill(),
            "kill -9 of the worker": lambda: ours("worker", "gpu")[0].kill(),
            "a restart of Postgres": lambda: drill.postgres().send_signal(signal.SIGINT),
            "kill -9 of Postgres": lambda: drill.postgres().kill(),
        }
        for name, fault in faults.items():
            seconds = drill.seconds_to_recover(fault)
            report.figure(f"the next step after {name}", f"{seconds:.0f} s", "within 60 s", seconds < 60)
        drill.until(lambda run: run["status"] == "finished")
        items = drill.api.get("episodes", params={"run": drill.id, "split": "train", "limit": 1000}).json()[
            "items"
        ]
        counts, left = Counter(item["step"] for item in items), sum(map(is_alive, drill.trainers))
    once = sum(counts[step] == EPISODES for step in range(1, STEPS + 1))
    report.figure("steps that count exactly once", f"{once} of {STEPS}", "all", once == STEPS)
    report.figure("most trainers at one time", str(drill.most_at_once), "1", drill.most_at_once == 1)
    report.figure("trainers left behind", str(left), "0", not left)
    return report.finish()


if __name__ == "__main__":
    sys.exit(main())
