"""One supervised process of the stack, and the entry point that runs inside it."""

import contextlib
import os
import signal
import socket
import subprocess
import sys
import threading
import time
from pathlib import Path

import django

from rollouts.common.startup import paused_gc
from webapp.stack import eprint, services

_STEADY_SECONDS = 30
"""A child that lived this long is restarted at once; one that keeps dying waits longer each time."""
_MAX_LOG_BYTES = 20 * 2**20
_WORKER_NICENESS = 10
"""Pages come first, on a machine that also trains and scans."""


class Child:
    """A web server or worker that `turnlens up` runs, with its log file."""

    def __init__(self, name: str, arguments: list[str], logs: Path, pass_fds: tuple[int, ...] = ()) -> None:
        self.name = name
        self.log = logs / f"{name.replace(' ', '-')}.log"
        self._arguments, self._pass_fds = arguments, pass_fds
        self._delay = 0.0
        self._restart_at: float | None = None
        self._start()

    @property
    def alive(self) -> bool:
        return self.process.poll() is None

    def keep_alive(self) -> None:
        """Restart the process if it has ended and its delay is over. This never waits."""
        if self.alive:
            return
        now = time.monotonic()
        if self._restart_at is None:
            self._delay = 0 if now - self._started_at > _STEADY_SECONDS else min(2 * self._delay + 0.5, 15)
            self._restart_at = now + self._delay
            status = self.process.returncode
            eprint(f"The {self.name} ended with status {status}; restarting it. See {self.log}")
            self.wait_or_kill(0)
        if now >= self._restart_at:
            self._restart_at = None
            self._start()

    def wait_or_kill(self, seconds: float) -> None:
        with contextlib.suppress(subprocess.TimeoutExpired):
            self.process.wait(seconds)
        self.process.kill()
        self.process.communicate()

    def _start(self) -> None:
        if self.log.exists() and self.log.stat().st_size > _MAX_LOG_BYTES:
            self.log.replace(self.log.with_suffix(".log.1"))
        self._started_at = time.monotonic()
        with self.log.open("ab") as log:
            # In a group of its own, so Ctrl-C reaches only the supervisor, which stops things in order.
            self.process = subprocess.Popen(
                [sys.executable, "-P", "-u", "-m", "webapp.stack.child", *self._arguments],
                stdin=subprocess.PIPE,
                stdout=log,
                stderr=log,
                pass_fds=self._pass_fds,
                # In a session of its own, Linux would give a worker an equal share whatever its niceness.
                process_group=0,
            )


def _stop_when_supervisor_dies() -> None:
    """Wait until stdin closes, and then end this process."""
    while os.read(sys.stdin.fileno(), 4096):
        pass
    os.kill(os.getpid(), signal.SIGTERM)
    time.sleep(10)
    os.kill(os.getpid(), signal.SIGKILL)


if __name__ == "__main__":
    role, argument = sys.argv[1:]
    if role == "worker":
        os.nice(_WORKER_NICENESS)  # before any thread starts, since each has its own
    threading.Thread(target=_stop_when_supervisor_dies, daemon=True).start()
    with paused_gc():
        django.setup()
    if role == "web":
        services.run_web_server(socket.socket(fileno=int(argument)))
    else:
        # On one machine the scheduler shares a process, which saves its memory and its time to start.
        services.run_worker(argument, with_scheduler=argument == "cpu")
