from datetime import timedelta
from uuid import uuid4

from django.db import models
from django.db.models.functions import Now

from webapp.accounts.models import Project, User

WORKER_SILENCE = timedelta(seconds=20)
"""A worker that has been silent this long counts as gone."""
APPLE_GPU = "Apple silicon"


class Status(models.TextChoices):
    QUEUED = "queued"
    RUNNING = "running"
    PAUSED = "paused"
    FINISHED = "finished"
    FAILED = "failed"
    CANCELLED = "cancelled"


ENDED = (Status.FINISHED, Status.FAILED, Status.CANCELLED)


class WorkerQuerySet(models.QuerySet["Worker"]):
    def alive(self) -> "WorkerQuerySet":
        return self.filter(seen_at__gt=Now() - WORKER_SILENCE)

    def serving(self, queue: str) -> "WorkerQuerySet":
        return self.alive().filter(queues__contains=[queue])

    def idle(self) -> "WorkerQuerySet":
        return self.exclude(jobs__status=Status.RUNNING)


class Worker(models.Model):
    """A heartbeat, since the Postgres broker cannot ping."""

    id = models.UUIDField(primary_key=True, default=uuid4)
    host = models.CharField(max_length=255)
    pid = models.IntegerField()
    queues = models.JSONField(default=list)
    gpus = models.JSONField(default=list, help_text="Their names.")
    started_at = models.DateTimeField(db_default=Now())
    seen_at = models.DateTimeField(db_default=Now())

    objects = WorkerQuerySet.as_manager()

    @property
    def devices(self) -> set[str]:
        return {"cpu", *("mps" if name == APPLE_GPU else "cuda" for name in self.gpus)}


class Job(models.Model):
    class Kind(models.TextChoices):
        TRAIN = "train"

    id = models.UUIDField(primary_key=True, default=uuid4)
    project = models.ForeignKey(Project, models.CASCADE, related_name="jobs")
    run = models.ForeignKey("runs.Run", models.CASCADE, null=True, related_name="jobs")
    kind = models.CharField(max_length=16, choices=Kind)
    queue = models.CharField(max_length=32)
    status = models.CharField(max_length=16, choices=Status, default=Status.QUEUED, db_index=True)
    error = models.TextField(blank=True)

    worker = models.ForeignKey(Worker, models.SET_NULL, null=True, related_name="jobs")
    attempt = models.IntegerField(default=0, help_text="Rises with each claim. Only the latest may write.")
    lease_expires_at = models.DateTimeField(null=True)
    losses = models.IntegerField(default=0, help_text="Leases that ran out with no progress in between.")
    sent_at = models.DateTimeField(db_default=Now())
    resends = models.IntegerField(default=0, help_text="Messages that an idle worker did not take.")

    activity = models.TextField(blank=True)
    done = models.FloatField(default=0)
    total = models.FloatField(default=0)
    seconds_left = models.FloatField(null=True)

    created_at = models.DateTimeField(db_default=Now())
    started_at = models.DateTimeField(null=True)
    ended_at = models.DateTimeField(null=True)

    @property
    def seconds(self) -> float | None:
        return (
            (self.ended_at - self.started_at).total_seconds() if self.started_at and self.ended_at else None
        )


class Control(models.Model):
    """An instruction for a running job. It is a row because the Postgres broker cannot revoke."""

    class Kind(models.TextChoices):
        CANCEL = "cancel"

    job = models.ForeignKey(Job, models.CASCADE, related_name="controls")
    kind = models.CharField(max_length=16, choices=Kind)
    author = models.ForeignKey(User, models.SET_NULL, null=True, related_name="+")
    created_at = models.DateTimeField(db_default=Now())


class LogLine(models.Model):
    job = models.ForeignKey(Job, models.CASCADE, related_name="log")
    text = models.TextField()
    created_at = models.DateTimeField(db_default=Now())
