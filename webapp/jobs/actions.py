"""A job's life: queued, claimed, and then ended or queued again."""

import socket
from typing import Any

import psutil
from django.db import transaction
from django.db.models.functions import Now
from django.dispatch import Signal

from webapp.accounts.models import User
from webapp.celery import send_after_commit
from webapp.cleaning import clean_text
from webapp.jobs.models import ENDED, Control, Job, LogLine, Status, Worker
from webapp.live.actions import announce

status_changed = Signal()
"""Sent with `job`, inside the transaction that changed it."""


def send(job: Job) -> None:
    send_after_commit("jobs.work", str(job.id), queue=job.queue)


def locked(job: Job) -> Job:
    """Take this lock before the run's: every action that needs both does, so none can deadlock."""
    return Job.objects.select_for_update(no_key=True).get(id=job.id)


def change(job: Job, **fields: Any) -> None:
    Job.objects.filter(id=job.id).update(**fields)
    job.refresh_from_db(fields=list(fields))
    if "status" in fields:
        status_changed.send(Job, job=job)
    if job.run_id:
        announce(job.run_id, "status" if "status" in fields else "progress")


def log(job: Job, text: str) -> None:
    line = LogLine.objects.create(job=job, text=clean_text(text))
    if job.run_id:
        announce(job.run_id, "log", line.id)


def end(job: Job, status: Status, error: str = "") -> None:
    change(
        job, status=status, error=clean_text(error), ended_at=Now(), lease_expires_at=None, seconds_left=None
    )


def requeue(job: Job, reason: str, **fields: Any) -> None:
    if is_cancelled(job):
        end(job, Status.CANCELLED)
        return
    log(job, reason)
    fields |= {"worker": None, "lease_expires_at": None, "seconds_left": None, "sent_at": Now(), "resends": 0}
    change(job, status=Status.QUEUED, **fields)
    send(job)


@transaction.atomic
def cancel(job: Job, user: User) -> None:
    job = locked(job)
    if job.status in ENDED or is_cancelled(job):
        return
    Control.objects.create(job=job, kind=Control.Kind.CANCEL, author=user)
    log(job, f"Cancelled by {user.username}.")
    if job.status == Status.RUNNING:
        change(job, activity="Cancelling", seconds_left=None)
    else:
        end(job, Status.CANCELLED)


def is_cancelled(job: Job) -> bool:
    return job.controls.filter(kind=Control.Kind.CANCEL).exists()


def forget_local_workers() -> None:
    """Drop the rows of this machine's workers that were killed, so that a new stack is not healthy early."""
    workers = Worker.objects.filter(host=socket.gethostname())
    workers.filter(id__in=[worker.id for worker in workers if not psutil.pid_exists(worker.pid)]).delete()
