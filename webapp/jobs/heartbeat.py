"""This process's row in the table of workers."""

import os
import platform
import shutil
import socket
import subprocess
from functools import cache
from uuid import uuid4

from django.db.models.functions import Now

from webapp.jobs.models import APPLE_GPU, Worker

_ID = uuid4()
queues: list[str] = []


def beat() -> Worker:
    fields = {"host": socket.gethostname(), "pid": os.getpid(), "queues": queues, "gpus": _gpus()}
    return Worker.objects.update_or_create(id=_ID, defaults={**fields, "seen_at": Now()})[0]


def retire() -> None:
    Worker.objects.filter(id=_ID).delete()


@cache
def _gpus() -> list[str]:
    """Found without torch, which a worker never imports."""
    if "gpu" in queues and (platform.system(), platform.machine()) == ("Darwin", "arm64"):
        return [APPLE_GPU]
    if "gpu" not in queues or not shutil.which("nvidia-smi"):
        return []
    result = subprocess.run(
        ["nvidia-smi", "--query-gpu=name", "--format=csv,noheader"], capture_output=True, text=True
    )
    return result.stdout.splitlines() if result.returncode == 0 else []
