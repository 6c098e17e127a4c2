"""Runs an agent's command for one episode."""

import asyncio
import codecs
import contextlib
import json
import os
import shutil
import signal
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

from rollouts.common.errors import Refusal
from rollouts.common.masking import secrets_of
from rollouts.common.text import middle_cut
from rollouts.environments.agent import reaper
from rollouts.environments.servers import AgentCommand
from rollouts.llm.gateway import Address
from rollouts.tools import ToolUnavailable

LONGEST_REPORT = 2**20
"""The most bytes in an agent's last line."""
CLEAN_UP_SECONDS = reaper.GRACE_SECONDS + 10
_STDOUT = 1
# torch would take an agent that uses it for one of the trainer's ranks.
_WITHHELD = ("TURNLENS_", "DATABASE_URL", "RANK", "LOCAL_RANK", "WORLD_SIZE", "MASTER_ADDR", "MASTER_PORT")


class AgentFailed(Exception):
    """The command failed. `report` is the one that it printed all the same, if it did."""

    def __init__(self, cause: str, report: dict[str, Any] | None = None) -> None:
        super().__init__(cause)
        self.report = report


def check_command(program: AgentCommand) -> None:
    """Refuse a command that cannot be started."""
    name, folder = program.command[0], Path(program.folder)
    if not folder.is_dir():
        raise Refusal(f"its folder {folder} does not exist on this machine")
    if not shutil.which(folder / name if "/" in name else name, path=_variables(program)["PATH"]):
        raise Refusal(f"there is no program {name!r} that can be run from {folder}")


async def run_command(
    program: AgentCommand, stdin: bytes, address: Address, log: Callable[[str], None]
) -> dict[str, Any]:
    """Run the command and return its last line. However this ends, so do all of the command's processes."""
    watched, held = os.pipe()
    with os.fdopen(held, "wb") as lifeline:
        with os.fdopen(watched, "rb"):
            transport, output = await asyncio.get_running_loop().subprocess_exec(
                lambda: _Output(log),
                *(sys.executable, "-I", reaper.__file__, str(watched), *program.command),
                cwd=program.folder,
                env=_with_address(_variables(program), address),
                pass_fds=[watched],
                start_new_session=True,
            )
        try:
            pipe = transport.get_pipe_transport(0)
            assert isinstance(pipe, asyncio.WriteTransport)
            pipe.write(stdin + b"\n")
            pipe.write_eof()
            await output.exited.wait()
        finally:
            lifeline.close()
            await output.drain()
            # In case the reaper itself was killed.
            with contextlib.suppress(ProcessLookupError, PermissionError):
                os.killpg(transport.get_pid(), signal.SIGKILL)
            transport.close()
    return read_report(bytes(output.tail), transport.get_returncode() or 0)


def read_report(output: bytes, status: int = 0) -> dict[str, Any]:
    """Return the report that ends a command's output, or raise how the command failed."""
    # A progress bar ends its line with a carriage return alone.
    line, report = output.rstrip().rpartition(b"\n")[2].rpartition(b"\r")[2], None
    text = line.decode("utf-8-sig", "replace")
    with contextlib.suppress(ValueError, RecursionError):
        if len(line) <= LONGEST_REPORT and isinstance(found := json.loads(text), dict):
            report = found
    if status:
        raise AgentFailed(f"it ended with exit status {status}", report)
    if len(line) > LONGEST_REPORT:
        raise AgentFailed(f"its last line of output has more than {LONGEST_REPORT:,} bytes")
    if report is None:
        problem = f"is not a JSON object: {middle_cut(text, 200)}" if text else "is missing"
        raise AgentFailed(f'its last line of output, such as {{"reward": 1, "success": true}}, {problem}')
    if cause := report.get("unavailable"):
        raise ToolUnavailable(str(cause))
    return report


class _Output(asyncio.SubprocessProtocol):
    """Keeps the end of stdout, and logs stderr."""

    def __init__(self, log: Callable[[str], None]) -> None:
        self._log, self.tail = log, bytearray()
        self.exited, self._closed = asyncio.Event(), asyncio.Event()
        self._decoder = codecs.getincrementaldecoder("utf-8")("replace")

    def pipe_data_received(self, fd: int, data: bytes) -> None:
        if fd == _STDOUT:
            self.tail += data
            del self.tail[: -2 * LONGEST_REPORT]  # more than a report, so that a longer one shows as such
        else:
            self._log(self._decoder.decode(data))

    def process_exited(self) -> None:
        self.exited.set()

    def connection_lost(self, exc: Exception | None) -> None:
        self._closed.set()

    async def drain(self) -> None:
        """Wait for the reaper's end and the last output, but not for a process that has escaped it."""
        with contextlib.suppress(TimeoutError):
            await asyncio.wait_for(self._closed.wait(), CLEAN_UP_SECONDS)


def _variables(program: AgentCommand) -> dict[str, str]:
    """Return this process's variables without any that holds a secret, and with the agent's own."""
    plain = {
        name: value
        for name, value in os.environ.items()
        if not name.startswith(_WITHHELD) and not any(secrets_of({name: value}))
    }
    # `python` is that of the environment which the user has activated, or else our own.
    folders = [str(Path(sys.executable).parent), plain.get("PATH", os.defpath)]
    is_activated = "VIRTUAL_ENV" in plain or "CONDA_PREFIX" in plain
    plain["PATH"] = os.pathsep.join(reversed(folders) if is_activated else folders)
    return plain | program.variables


def _with_address(variables: dict[str, str], address: Address) -> dict[str, str]:
    unproxied = [
        variables.get("no_proxy") or variables.get("NO_PROXY"),
        urlsplit(address.openai_url).hostname,
    ]
    return variables | {
        # LiteLLM and LangChain read the second of each pair, and some versions prefer it.
        **dict.fromkeys(["OPENAI_BASE_URL", "OPENAI_API_BASE"], address.openai_url),
        **dict.fromkeys(["ANTHROPIC_BASE_URL", "ANTHROPIC_API_BASE"], address.anthropic_url),
        **dict.fromkeys(["OPENAI_API_KEY", "ANTHROPIC_API_KEY"], address.key),
        **dict.fromkeys(["NO_PROXY", "no_proxy"], ",".join(filter(None, unproxied))),
    }
