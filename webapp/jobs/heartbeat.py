"""This process's row in the table of workers."""

import os
import socket
from uuid import uuid4

from django.db.models.functions import Now

from webapp.gpus import local_gpus
from webapp.jobs.models import Worker

_ID = uuid4()
queues: list[str] = []


def beat() -> Worker:
    gpus = local_gpus() if "gpu" in queues else {}
    fields = {"host": socket.gethostname(), "pid": os.getpid(), "queues": queues, "gpus": gpus}
    return Worker.objects.update_or_create(id=_ID, defaults={**fields, "seen_at": Now()})[0]


def retire() -> None:
    Worker.objects.filter(id=_ID).delete()
