"""Runs detectors in a child process, which can be killed when one of them does not answer."""

import contextlib
import os
import signal
import socket
import subprocess
import sys
import time
from collections.abc import Mapping
from dataclasses import dataclass, field
from multiprocessing.connection import Connection
from typing import Any

from rollouts import registry
from rollouts.episode import Episode, Finding
from rollouts.errors import Refusal
from rollouts.scanning import made, scan

Settings = Mapping[str, Mapping[str, Any]]
"""By the name of each detector that is to run."""

MOST_SECONDS = 60
"""What one detector may take over one episode, before the allowance for its size."""
_SECONDS_PER_BYTE = 2e-6
_START_SECONDS = 120
_STDERR = 2


@dataclass
class Scanned:
    findings: list[Finding] = field(default_factory=list)
    failures: dict[str, str] = field(default_factory=dict)
    """The cause, by detector."""
    stopped: list[str] = field(default_factory=list)
    """Those among the failures that ran out of time, or took the process down."""


def time_limit(size: int, seconds: float = MOST_SECONDS) -> float:
    """For one detector on an episode of this many bytes."""
    return seconds + size * _SECONDS_PER_BYTE


class DetectorProcess:
    """The child starts when it is first needed, and again after it was killed."""

    def __init__(self) -> None:
        self._child: tuple[subprocess.Popen[bytes], Connection] | None = None
        self.used_at = time.monotonic()

    def scan(self, episode: Episode, detectors: Settings, seconds: float) -> Scanned:
        """Each detector has `seconds`. One that hangs or crashes fails alone, and the others still run."""
        scanned, rest = Scanned(), dict(detectors)
        while rest:
            pipe = self.start()
            try:
                pipe.send((episode, rest, seconds))
                for name in list(rest):
                    if not pipe.poll(seconds):
                        raise TimeoutError
                    findings, failures = pipe.recv()
                    scanned.findings += findings
                    scanned.failures |= failures
                    del rest[name]
            except (OSError, EOFError) as error:
                status, name = self.close(), next(iter(rest))
                del rest[name]
                scanned.stopped.append(name)
                scanned.failures[name] = f"it ended its process, with status {status}"
                if isinstance(error, TimeoutError) or status == -signal.SIGALRM:
                    scanned.failures[name] = f"it did not answer within {seconds:.0f} s"
        self.used_at = time.monotonic()
        return scanned

    def start(self) -> Connection:
        if self._child and self._child[0].poll() is None:
            return self._child[1]
        self.close()
        ours, theirs = socket.socketpair()
        with theirs:
            process = subprocess.Popen(
                [sys.executable, "-P", "-m", __name__, str(theirs.fileno())],
                stdin=subprocess.DEVNULL,
                stdout=_STDERR,  # what a detector prints must not land in a command's JSON
                pass_fds=[theirs.fileno()],
                start_new_session=True,
            )
        pipe = Connection(ours.detach())
        self._child, self.used_at = (process, pipe), time.monotonic()
        with contextlib.suppress(OSError, EOFError):
            if pipe.poll(_START_SECONDS) and pipe.recv():
                return pipe
        raise Refusal(f"the detectors' process did not start, and ended with status {self.close()}")

    def kill(self) -> None:
        """Kill the child, with any process that a detector started. Any thread may call this."""
        if (child := self._child) and child[0].returncode is None:
            with contextlib.suppress(ProcessLookupError, PermissionError):
                os.killpg(child[0].pid, signal.SIGKILL)

    def close(self) -> int | None:
        """Returns the child's exit status, if there was one."""
        if not self._child:
            return None
        self.kill()
        (process, pipe), self._child = self._child, None
        pipe.close()
        return process.wait()


def _serve(pipe: Connection) -> None:
    registry.available("detector")
    pipe.send(True)
    while True:
        episode, detectors, seconds = pipe.recv()
        for name, settings in detectors.items():
            # The signal ends a stuck child whose parent was killed.
            signal.alarm(int(seconds) + 5)
            usable, unusable = made({name: settings})
            pipe.send(scan(episode, usable) if usable else ([], unusable))
        signal.alarm(0)
        del episode


if __name__ == "__main__":
    os.set_inheritable(int(sys.argv[1]), False)
    with contextlib.suppress(EOFError, ConnectionError):
        _serve(Connection(int(sys.argv[1])))
