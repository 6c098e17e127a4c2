"""A real stack on loopback, with data of its own."""

import contextlib
import os
import re
import signal
import subprocess
import tempfile
from collections.abc import Iterator
from pathlib import Path

from benchmarks.runs import TURNLENS

_OF_THIS_MACHINE = {"TURNLENS_DATA", "TURNLENS_FUZZ_EXAMPLES", "TURNLENS_SANDBOX_PYTHON", "TURNLENS_VLLM"}


def leave_own_site() -> None:
    """A developer's own database, broker, storage and mail server must never be touched."""
    for name in os.environ.keys() - _OF_THIS_MACHINE:
        if name in ("DATABASE_URL", "CELERY_BROKER_URL") or name.startswith("TURNLENS_"):
            del os.environ[name]


@contextlib.contextmanager
def use_home(kept: Path | None = None) -> Iterator[Path]:
    leave_own_site()
    with tempfile.TemporaryDirectory(prefix="turnlens-bench-") as scratch:
        Path(scratch).chmod(0o711)
        os.environ["TURNLENS_HOME"] = str(kept or scratch)
        yield kept or Path(scratch)


@contextlib.contextmanager
def running_stack() -> Iterator[str]:
    """Yields its sign-in link."""
    command = [TURNLENS, "up", "--port", "0"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL, text=True) as stack:
        try:
            assert stack.stdout
            yield next(found[0] for line in stack.stdout if (found := re.search(r"http://\S+", line)))
        finally:
            stack.send_signal(signal.SIGINT)


def origin_of(link: str) -> str:
    """The address of the stack that a sign-in link is for."""
    return link.partition("/sign-in")[0]
