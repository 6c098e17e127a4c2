"""Runs a trainer as a child process and reads what it reports. Needs no torch."""

import contextlib
import importlib.util
import os
import queue
import signal
import subprocess
import sys
import threading
from collections.abc import Callable, Iterator
from typing import IO

from trainer.events import Assignment, Event, Failed, Finished, Log, parse_event

_BACKLOG = 256
"""Events read ahead. Past this the trainer waits for its reader, so memory stays bounded."""
_LONGEST_LOG_LINE = 10_000


def missing_training_libraries() -> list[str]:
    return [name for name in ("torch", "transformers", "peft") if not importlib.util.find_spec(name)]


class TrainerProcess:
    """The child, and all that it starts, dies when its stdin closes: so also when this process is killed."""

    def __init__(self, assignment: Assignment) -> None:
        # Events get a pipe of their own, since libraries print to stdout.
        reading, writing = os.pipe()
        self._child = subprocess.Popen(
            [sys.executable, "-P", "-u", "-m", "trainer", str(writing)],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            pass_fds=[writing],
            start_new_session=True,
        )
        os.close(writing)
        self._inbox: queue.Queue[Event | None] = queue.Queue(_BACKLOG)
        self._open_pipes = 2
        for pipe, parse in ((os.fdopen(reading, "rb"), _event), (self._child.stdout, _log)):
            threading.Thread(target=self._read, args=(pipe, parse), daemon=True).start()
        assert self._child.stdin is not None
        self._stdin = self._child.stdin
        # A child that is already dead is reported by `events`, with its exit status.
        with contextlib.suppress(BrokenPipeError):
            self._stdin.write(assignment.model_dump_json().encode() + b"\n")
            self._stdin.flush()

    def events(self, patience: float = 0.5) -> Iterator[Event | None]:
        """Events until the child ends, and None whenever it is silent for `patience` seconds.

        The last is always `Finished` or `Failed`.
        """
        ending: Finished | Failed | None = None
        while self._open_pipes:
            try:
                event = self._inbox.get(timeout=patience)
            except queue.Empty:
                if self._child.poll() is not None:
                    self._kill_group()  # whatever it left behind holds the pipes open
                yield None
                continue
            if event is None:
                self._open_pipes -= 1
            elif isinstance(event, Finished | Failed):
                ending = event
            else:
                yield event
        yield ending or Failed(cause=_cause_of_death(self._child.wait()))

    def close(self) -> None:
        with contextlib.suppress(BrokenPipeError):
            self._stdin.close()
        self._kill_group()
        self._child.wait()
        with contextlib.suppress(queue.Empty):
            while self._open_pipes:
                self._open_pipes -= self._inbox.get(timeout=2) is None

    def _kill_group(self) -> None:
        with contextlib.suppress(ProcessLookupError, PermissionError):
            os.killpg(self._child.pid, signal.SIGKILL)

    def _read(self, pipe: IO[bytes], parse: Callable[[bytes], Event | None]) -> None:
        try:
            with pipe:
                for line in pipe:
                    if event := parse(line):
                        self._inbox.put(event)
        finally:
            self._inbox.put(None)


def _event(line: bytes) -> Event | None:
    # A child killed while writing leaves half a line.
    return parse_event(line) if line.endswith(b"\n") else None


def _log(line: bytes) -> Event | None:
    # A progress bar redraws itself after each carriage return; only its last state is worth keeping.
    text = line.decode(errors="replace").rstrip().rpartition("\r")[2]
    return Log(text=text[:_LONGEST_LOG_LINE]) if text else None


def _cause_of_death(status: int) -> str:
    if status == -signal.SIGKILL:
        return (
            "The trainer was killed (SIGKILL), which usually means that the machine ran out of memory. "
            "Lower optimizer.micro_batch_tokens or sampling.parallel_episodes, or use a smaller model."
        )
    if status < 0:
        return f"The trainer was ended by signal {-status} ({signal.strsignal(-status)})."
    return f"The trainer exited with status {status} before it finished; see the log."
