"""Runs an agent for one episode, on a thread of its own, with its own address and key."""

import asyncio
import contextlib
import os
import queue
import resource
import threading
import time
import traceback
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache
from typing import TYPE_CHECKING, Any

from rollouts.common.text import middle_cut, well_formed
from rollouts.environments.agent import AgentEnvironment, PolicyEndpoint
from rollouts.environments.agent.command import CLEAN_UP_SECONDS, AgentFailed
from rollouts.episode import Task
from rollouts.llm.gateway import Address, ModelCall
from rollouts.tools import ToolUnavailable

if TYPE_CHECKING:
    from rollouts.llm.gateway.server import Gateway

HOST = "TURNLENS_POLICY_HOST"
"""The variable that names this machine, for agents that call the policy from another."""
LONGEST_LOG = 20_000
"""The characters that are kept from the end of an agent's log."""
_OPEN_FILES = 65_536
"""Enough for the most episodes at once, each of which holds about seven."""
_gateway_lock = threading.Lock()


@dataclass(frozen=True)
class Ending:
    """How an agent ended: with a report, with a failure, or with both."""

    report: Any = None
    failure: str = ""
    timed_out: bool = False
    outside: bool = False
    """Whether the policy cannot have caused the failure."""


class AgentSession:
    def __init__(self, environment: AgentEnvironment, task: Task, on_notice: Callable[[str], None]) -> None:
        self._environment, self._task, self._on_notice = environment, task, on_notice
        self._events: queue.SimpleQueue[ModelCall | Ending] = queue.SimpleQueue()
        self._seconds_left = environment.timeout_seconds
        self._address: Address | None = None
        self._thread = threading.Thread(target=self._run, daemon=True)
        self._running = threading.Event()
        self._cancel: Callable[[], object] = lambda: None
        self._log = ""

    def next_event(self) -> ModelCall | Ending:
        """Wait for the agent's next call or its end, starting it the first time. Only this time counts."""
        if self._address is None:
            _allow_open_files()
            self._address = _gateway().open(self._events.put, self._on_notice)
            self._thread.start()
        while True:
            began = time.monotonic()
            try:
                event = self._events.get(timeout=max(self._seconds_left, 0))
            except queue.Empty:
                seconds = self._environment.timeout_seconds
                return Ending(failure=f"it ran for more than {seconds:g} s (timeout_seconds)", timed_out=True)
            self._seconds_left -= time.monotonic() - began
            if isinstance(event, Ending) or event.answer.set_running_or_notify_cancel():
                return event

    def revoke_key(self) -> None:
        """Answer every waiting and later call with a 401."""
        if self._address:
            _gateway().close(self._address)

    def close(self) -> str:
        """End the agent and its key, and return the end of its log."""
        self.revoke_key()
        if self._address:
            self._running.wait()
            with contextlib.suppress(RuntimeError):  # its loop has closed
                self._cancel()
            # A plug-in that blocks cannot be cancelled. It is left behind, with a key that opens nothing.
            self._thread.join(CLEAN_UP_SECONDS + 1)
        return well_formed(self._log)

    def _run(self) -> None:
        try:
            ending = Ending(report=asyncio.run(self._play()))
        except asyncio.CancelledError:
            ending = Ending(failure="it was cancelled")
        except AgentFailed as error:
            ending = Ending(error.report, _brief(str(error)))
        except ToolUnavailable as error:
            ending = Ending(failure=_brief(str(error)), outside=True)
        except BaseException as error:
            self._write_log(traceback.format_exc())
            ending = Ending(failure=_brief(f"{type(error).__name__}: {error}"))
        finally:
            self._running.set()
        self._events.put(ending)

    async def _play(self) -> Any:
        loop, playing, address = asyncio.get_running_loop(), asyncio.current_task(), self._address
        assert playing
        assert address
        self._cancel = lambda: loop.call_soon_threadsafe(playing.cancel)
        self._running.set()
        policy = PolicyEndpoint(address.openai_url, address.anthropic_url, address.key, self._write_log)
        return await self._environment.run(self._task.model_copy(deep=True), policy)

    def _write_log(self, text: str) -> None:
        self._log += text
        if len(self._log) > LONGEST_LOG:
            # From the start of a word, since masking would not know the end of a secret.
            self._log = "…" + "".join(self._log[-LONGEST_LOG:].split(maxsplit=1)[1:])


def _brief(failure: str) -> str:
    return well_formed(middle_cut(failure, 1000)) or "it gave no cause"


def _allow_open_files() -> None:
    """Raise this process's limit on open files, which a shell commonly sets to 1,024 or 256."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    wanted = _OPEN_FILES if hard == resource.RLIM_INFINITY else min(_OPEN_FILES, hard)
    if 0 <= soft < wanted:
        with contextlib.suppress(ValueError):  # macOS may have a lower ceiling than it says
            resource.setrlimit(resource.RLIMIT_NOFILE, (wanted, hard))


def _gateway() -> "Gateway":
    with _gateway_lock:
        return _start_gateway()


@cache
def _start_gateway() -> "Gateway":
    # Imported late, since most processes that load this module never serve an agent.
    from rollouts.llm.gateway.server import Gateway

    return Gateway(os.environ.get(HOST) or "127.0.0.1")
