"""The kinds of work that faults interrupt. Each starts its own workers, and keeps its own record."""

import contextlib
import time
from collections.abc import Iterator, Sequence

import psutil
from django.db.models import QuerySet

from benchmarks.common.deployment import until
from benchmarks.common.report import Report
from benchmarks.drill.faults import Fault, Missed
from benchmarks.drill.lab import Lab
from benchmarks.drill.users import User
from webapp.apps.jobs import actions
from webapp.apps.jobs.models import ACTIVE, Job, Status

PATIENCE = 300
"""The seconds within which work must go on."""


class Stuck(Exception):
    """A job has stopped, though its fault should not have needed a person."""


class Work:
    trainers = 0
    """How many trainer processes it may have at once."""

    def __init__(self, lab: Lab) -> None:
        self.lab = lab
        self.users: list[User] = []

    def faults(self) -> dict[str, Fault]:
        """Return the faults that bear on this work alone."""
        return {}

    def get_busy(self) -> None:
        """Return once the work is under way, so that a fault has something to hurt."""

    def tend(self) -> None:
        """Do what a person would, such as starting the next job. Called often while all processes are up."""

    def progress(self) -> Sequence[float]:
        """Return numbers that rise as long as the work goes on."""
        return [user.acts for user in self.users]

    def has_moved_on(self, before: Sequence[float]) -> bool:
        return all(now > then for now, then in zip(self.progress(), before, strict=True))

    def wind_down(self) -> None:
        """Bring the work to an end. Its users have left."""

    def audit(self, report: Report) -> None:
        raise NotImplementedError


class JobWork(Work):
    """Work that is done by jobs, one at a time."""

    def jobs(self) -> QuerySet[Job]:
        raise NotImplementedError

    def faults(self) -> dict[str, Fault]:
        return {
            "kill-worker": lambda: self.interrupt(lambda: self.worker().kill()),
            "stop-worker": lambda: self.interrupt(lambda: self.worker().terminate()),
            "freeze-worker": lambda: self.freeze(self.worker()),
        }

    def tend(self) -> None:
        for job in self.jobs().filter(status__in=(Status.FAILED, Status.PAUSED)):
            if "The disk is full." not in job.error:
                raise Stuck(f"a job to {job.kind} is {job.status}: {job.error}")
            self.go_on_with(job)

    def go_on_with(self, job: Job) -> None:
        """Do what the job's error asks for, now that its disk has room."""
        actions.resume(job, self.lab.admin)

    def running(self) -> Job:
        if job := self.jobs().filter(status=Status.RUNNING).select_related("worker").first():
            return job
        raise Missed

    def worker(self) -> psutil.Process:
        worker = self.running().worker
        assert worker is not None
        return self.lab.process_of(worker.pid)

    def interrupt(self, fault: Fault) -> None:
        with self.ending_the_attempt():
            fault()

    def freeze(self, worker: psutil.Process) -> None:
        """Freeze a worker until its job has been taken from it. Once it wakes, it must write nothing."""
        try:
            self.interrupt(worker.suspend)
            time.sleep(3)
        finally:
            worker.resume()

    @contextlib.contextmanager
    def ending_the_attempt(self) -> Iterator[None]:
        """Wait after the block until the attempt that was running before it is over."""
        job = self.running()
        same = Job.objects.filter(id=job.id, attempt=job.attempt, status=Status.RUNNING)
        yield
        until(lambda: not same.exists(), PATIENCE, "the attempt to end")

    def until_idle(self) -> None:
        until(lambda: not self.jobs().filter(status__in=ACTIVE).exists(), PATIENCE, "the jobs to end")
