"""Measures how soon the demo's training continues after a fault, with nothing else at work."""

import signal
import time
from collections.abc import Callable

import psutil

from benchmarks.common.deployment import until
from benchmarks.common.report import Report
from benchmarks.drill.faults import end_postgres, trainer_of
from benchmarks.drill.lab import Lab
from webapp.apps.jobs.models import Job
from webapp.apps.runs.models import Checkpoint, Step

_TRAINING = {
    "steps": 100_000,
    "checkpoints": {"every": 2, "keep": 3},
    "eval": {"tasks": 2, "every": 100_000},
    "sampling": {"tasks_per_step": 1, "group_size": 4},
}


def time_recoveries(lab: Lab, report: Report) -> None:
    def worker() -> psutil.Process:
        return lab.process_of(Job.objects.values_list("worker__pid", flat=True).get())

    lab.add_workers("gpu", 2)
    lab.api.post("runs", json={"preset": "demo", "overrides": _TRAINING}).raise_for_status()
    faults = {
        "kill -9 of the trainer": lambda: trainer_of(worker()).kill(),
        "kill -9 of the gpu worker": lambda: worker().kill(),
        "a restart of Postgres": lambda: end_postgres(lab, signal.SIGINT),
        "kill -9 of Postgres": lambda: end_postgres(lab, signal.SIGKILL),
    }
    for name, fault in faults.items():
        seconds = _seconds_to_next_step(fault)
        report.figure(f"the next step after {name}", f"{seconds:.0f} s", "within 60 s", seconds < 60)


def _seconds_to_next_step(fault: Callable[[], object]) -> float:
    """Time from a fault, just after a checkpoint, until a new trainer has finished a step."""
    saved = Checkpoint.objects.all()
    until(saved.exclude(id__in=list(saved.values_list("id", flat=True))).exists, 600, "a checkpoint")
    later = Step.objects.filter(attempt__gt=Job.objects.get().attempt)
    began = time.monotonic()
    fault()
    until(later.exists, 600, "the next step")
    return time.monotonic() - began
