"""Injects one fault at a time in the middle of some kinds of work, and then has each audit itself."""

import random
import time
from collections import defaultdict
from collections.abc import Iterator, Sequence
from fnmatch import fnmatch

import psutil
from django.db import connection

from benchmarks.common.deployment import is_alive, until
from benchmarks.common.report import Report
from benchmarks.drill import audit, users
from benchmarks.drill.faults import Fault, Missed, is_trainer, shared_faults
from benchmarks.drill.lab import Lab
from benchmarks.drill.works import PATIENCE, Stuck, Work
from benchmarks.drill.works.agent import AgentTraining
from benchmarks.drill.works.imports import Imports
from benchmarks.drill.works.judging import Questions, Scorings
from benchmarks.drill.works.logged import Discovery, Logging
from benchmarks.drill.works.people import Reports, Reviews
from benchmarks.drill.works.sweep import SweepOfTrainings
from benchmarks.drill.works.terminal import TerminalTraining
from benchmarks.drill.works.training import SharedTraining, Training
from webapp.stack import eprint

WORKS: dict[str, type[Work]] = {
    "review": Reviews,
    "reports": Reports,
    "logging": Logging,
    "discovery": Discovery,
    "training": Training,
    "agent": AgentTraining,
    "workers": SharedTraining,
    "terminal": TerminalTraining,
    "sweep": SweepOfTrainings,
    "questions": Questions,
    "scoring": Scorings,
    "imports": Imports,
}
"""The briefest last, since they get busy in this order before each fault."""


class Breaking:
    def __init__(self, lab: Lab, report: Report, works: Sequence[str], patterns: Sequence[str]) -> None:
        self._lab, self._report = lab, report
        self._works = {name: kind(lab) for name, kind in WORKS.items() if name in works}
        self._users = [user for work in self._works.values() for user in work.users]
        faults = shared_faults(lab, self._users)
        for name, work in self._works.items():
            faults |= {f"{name}:{own}": fault for own, fault in work.faults().items()}
        for pattern in patterns:
            if not any(fnmatch(name, pattern) for name in faults):
                raise SystemExit(f"--faults: {pattern} matches none of {', '.join(faults)}")
        self._faults = {name: one for name, one in faults.items() if any(fnmatch(name, p) for p in patterns)}
        self._trainers: set[psutil.Process] = set()
        self._most_trainers = 0

    def run(self, count: int | None, seed: int, minutes: float) -> None:
        count, chance, seconds = count or len(self._faults), random.Random(seed), defaultdict(list)
        began, done, name = time.monotonic(), 0, "the start"
        try:
            with users.at_work(*self._users):
                self._until_all_move_on()
                for name in self._rounds(chance):
                    if done == count or time.monotonic() - began > 60 * minutes:
                        break
                    time.sleep(chance.uniform(0, 2))
                    if taken := self._seconds_to_recover(self._faults[name]):
                        done += 1
                        seconds[name].append(taken)
                    eprint(f"{done:>3}. {name}: {taken:.0f} s" if taken else f"     {name} hit nothing")
            name = "the end"
            self._wind_down()
        except (TimeoutError, Stuck) as error:
            self._report.figure(f"work went on after {name}", "no", f"yes ({error})", False)
        self._report.figure("faults", str(done), str(count), done == count)
        for name, each in sorted(seconds.items()):
            spread = f"{min(each):.0f} to {max(each):.0f} s"
            self._report.note(f"all moving again after {name}, of {len(each)}", spread)
        self._audit()

    def _rounds(self, chance: random.Random) -> Iterator[str]:
        while True:
            yield from chance.sample(list(self._faults), len(self._faults))

    def _seconds_to_recover(self, fault: Fault) -> float | None:
        for work in self._works.values():
            work.get_busy()
        began = time.monotonic()
        try:
            fault()
        except Missed:
            self._until_all_move_on()
            return None
        self._until_all_move_on()
        seconds = time.monotonic() - began
        with connection.cursor() as cursor:
            cursor.execute("CHECKPOINT")  # or the log of Postgres would fill its small disk
        return seconds

    def _until_all_move_on(self) -> None:
        """Wait until every process is up, and each kind of work has got further than ever before."""
        time.sleep(1)  # what was on its way before the fault does not count
        before = {work: work.progress() for work in self._works.values()}

        def moved_on() -> bool:
            time.sleep(0.75)  # looking is not free
            self._live_trainers()
            if not self._lab.is_healthy():
                return False
            for work in before:
                work.tend()
            return all(work.has_moved_on(progress) for work, progress in before.items())

        until(moved_on, PATIENCE, "all work to go on")

    def _live_trainers(self) -> int:
        """Count the trainers. One whose parent has died is no longer a descendant, so all are remembered."""
        if any(work.trainers for work in self._works.values()):
            self._trainers.update(filter(is_trainer, psutil.Process().children(recursive=True)))
        self._trainers = set(filter(is_alive, self._trainers))
        self._most_trainers = max(self._most_trainers, len(self._trainers))
        return len(self._trainers)

    def _wind_down(self) -> None:
        for work in self._works.values():
            work.wind_down()
        until(lambda: not audit.backlog(self._lab), PATIENCE, "the episodes to be indexed and scanned")

    def _audit(self) -> None:
        for name, work in self._works.items():
            print(f"{name}:", flush=True)
            work.audit(self._report)
        print("the whole deployment:", flush=True)
        if allowed := sum(work.trainers for work in self._works.values()):
            audit.none(self._report, "trainers left behind", self._live_trainers())
            most = self._most_trainers
            self._report.figure("most trainers at one time", str(most), f"at most {allowed}", most <= allowed)
        audit.check_deployment(self._report, self._lab)
