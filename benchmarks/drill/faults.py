"""The faults that bear on every kind of work. The drill touches only processes that it has started."""

import contextlib
import signal
import time
from collections.abc import Callable, Sequence
from functools import partial

import psutil
import psycopg
from django.db import connection

from benchmarks.common.deployment import is_alive, until
from benchmarks.drill.lab import Lab
from benchmarks.drill.users import User
from rollouts.common.errors import Refusal
from webapp.apps.jobs.models import Job
from webapp.celery import app

Fault = Callable[[], object]
_NO_ROOM = b"No space left on device"


class Missed(Exception):
    """The work was not where the fault would have hurt it, so the fault does not count."""


def shared_faults(lab: Lab, users: Sequence[User]) -> dict[str, Fault]:
    faults: dict[str, Fault] = {
        "kill-web": lambda: lab.web.process.kill(),
        "kill-scheduler": lambda: lab.scheduler.process.kill(),
        "restart-postgres": partial(end_postgres, lab, signal.SIGINT),
        "kill-postgres": partial(end_postgres, lab, signal.SIGKILL),
        "deliver-again": _deliver_again,
    }
    if "cpu" in lab.workers:
        faults["kill-cpu-worker"] = lambda: lab.workers["cpu"][0].process.kill()
    if "redis" in lab.deployment.services:
        faults["restart-redis"] = partial(_restart_redis, lab)
    if writers := [one for one in users if one.writes_by_request]:
        faults["lose-answers"] = partial(_lose_answers, writers)
    if lab.disks:
        faults["full-postgres"] = partial(_fill_the_databases_disk, lab)
    return faults


def end_postgres(lab: Lab, how: signal.Signals) -> None:
    pid = int((lab.root / "postgres/data/postmaster.pid").read_text().split()[0])
    processes = [server := psutil.Process(pid), *server.children()]
    server.send_signal(how)
    connection.close()
    until(lambda: not any(map(is_alive, processes)), 120, "Postgres to end")
    time.sleep(3)
    lab.deployment.postgres.start()


def _restart_redis(lab: Lab) -> None:
    """Keep Redis away for 10 s. It forgets every message."""
    with lab.away(lab.deployment.services["redis"]):
        time.sleep(10)


def _deliver_again() -> None:
    for job in Job.objects.all():
        for _ in range(0 if job.is_external else 2):
            app.send_task("jobs.work", [str(job.id)], queue=job.queue)
    app.send_task("behaviours.backfill", queue="cpu")


def _lose_answers(users: Sequence[User]) -> None:
    """Have each user miss the answers to three changes that were stored, and send those again."""
    for user in users:
        user.answers_to_lose = 3
    until(lambda: not any(user.answers_to_lose for user in users), 180, "the users to send again")


def _fill_the_databases_disk(lab: Lab) -> None:
    """Fill Postgres's disk until some process has been refused a write, and for 10 s more."""
    logs = [one.log for one in lab.deployment.services.values()]

    def refusals() -> int:
        return sum(log.read_bytes().count(_NO_ROOM) for log in logs)

    def has_started() -> bool:
        with contextlib.suppress(Refusal, psycopg.Error):  # it is still recovering
            lab.deployment.postgres.start()
            return True
        return False

    before, was_refused = refusals(), False
    connection.close()
    with lab.disks["postgres"].full(), contextlib.suppress(TimeoutError):
        # With no room for its log, Postgres ends itself.
        was_refused = until(lambda: refusals() > before or not lab.deployment.postgres.is_running(), 60, "")
        time.sleep(10)
    until(has_started, 120, "Postgres to start")
    if not was_refused:
        raise Missed


def is_trainer(process: psutil.Process) -> bool:
    with contextlib.suppress(psutil.Error):
        parent = process.parent()
        # A trainer's child looks like one until it has begun its own program.
        return {"-m", "trainer"} <= set(process.cmdline()) and not (parent and is_trainer(parent))
    return False


def trainer_of(parent: psutil.Process) -> psutil.Process:
    if trainer := next(filter(is_trainer, parent.children()), None):
        return trainer
    raise Missed
