"""The official MCP client, for callers that are not asynchronous. It connects when it is first used."""

import contextlib
import json
import re
import threading
from collections.abc import AsyncIterator, Callable, Mapping
from importlib import metadata
from typing import Any

from rollouts.episode import ToolDefinition
from rollouts.http_clients import is_local
from rollouts.mcp_servers import McpServer
from rollouts.text import well_formed
from rollouts.tools import ToolError, ToolUnavailable

_START_SECONDS = 60
_MOST_PAGES = 100
_OLDEST_LIBRARY = (2, 4)
"""The package allows older ones only so that it can be installed beside verifiers, which pins 2.0."""


class McpClient:
    def __init__(self, server: McpServer, timeout: float) -> None:
        self._server, self._timeout = server, timeout
        self._lock = threading.Lock()
        self._resources = contextlib.ExitStack()
        self._connection: tuple[Any, Any] | None = None
        self._last_status = 0
        self._refused = 0
        """HTTP answers that blame us or the server, and not a call's arguments."""

    def list_tools(self) -> list[ToolDefinition]:
        tools, cursor = [], None
        for _ in range(_MOST_PAGES):
            page = self._request(lambda client, after=cursor: client.list_tools(cursor=after))
            tools += [
                ToolDefinition(name=one.name, description=one.description or "", parameters=one.input_schema)
                for one in page.tools
            ]
            if not (cursor := page.next_cursor):
                break
        return tools

    def call(self, name: str, arguments: Mapping[str, Any]) -> str:
        sendable = json.loads(well_formed(json.dumps(dict(arguments), ensure_ascii=False)))
        result = self._request(lambda client: client.call_tool(name, sendable, self._timeout))
        text = "\n".join(map(_as_text, result.content))
        if not text and result.structured_content is not None:
            text = json.dumps(result.structured_content, ensure_ascii=False)
        if result.is_error:
            raise ToolError(self._without_secrets(text))
        return self._without_secrets(text)

    def close(self, only: object = None) -> None:
        with self._lock, contextlib.suppress(Exception):
            if only in (None, self._connection):
                self._connection = None
                self._resources.close()

    def _request(self, send: Callable[..., Any]) -> Any:
        from mcp import MCPError  # takes a second, which listing the environments should not
        from mcp.types import CONNECTION_CLOSED, REQUEST_TIMEOUT

        portal, client = connection = self._connected()
        refused = self._refused
        try:
            return portal.call(send, client)
        except MCPError as error:
            if error.code == REQUEST_TIMEOUT:
                raise ToolError(f"the call took more than {self._timeout:g} s") from error
            if error.code != CONNECTION_CLOSED and refused == self._refused:
                raise ToolError(self._without_secrets(error.message)) from error
            self.close(only=connection)
            raise self._unavailable(error) from error
        except Exception as error:
            self.close(only=connection)
            raise self._unavailable(error) from error

    def _connected(self) -> tuple[Any, Any]:
        from anyio.from_thread import start_blocking_portal

        with self._lock:
            if self._connection is None:
                _check_library()
                try:
                    with contextlib.ExitStack() as stack:
                        portal = stack.enter_context(start_blocking_portal())
                        client = stack.enter_context(portal.wrap_async_context_manager(self._open()))
                        self._connection, self._resources = (portal, client), stack.pop_all()
                except Exception as error:
                    raise self._unavailable(error) from error
            return self._connection

    @contextlib.asynccontextmanager
    async def _open(self) -> AsyncIterator[Any]:
        from mcp import Client, StdioServerParameters

        server = self._server
        async with contextlib.AsyncExitStack() as stack:
            if server.command:
                program, *arguments = server.command
                way: Any = StdioServerParameters(command=program, args=arguments, env=server.variables)
            else:
                way = await self._over_http(stack)
            yield await stack.enter_async_context(Client(way, read_timeout_seconds=_START_SECONDS))

    async def _over_http(self, stack: contextlib.AsyncExitStack) -> Any:
        import httpx2
        from mcp.client.streamable_http import streamable_http_client

        async def note(answer: httpx2.Response) -> None:
            status = answer.status_code
            self._refused += answer.request.method == "POST" and (
                status in (401, 403, 404, 429) or status > 501
            )
            self._last_status = status

        url, key = self._server.url, self._server.key
        http = httpx2.AsyncClient(
            headers={"Authorization": f"Bearer {key}"} if key else {},
            timeout=httpx2.Timeout(10, read=None, pool=None),
            limits=httpx2.Limits(max_connections=None),
            event_hooks={"response": [note]},
            trust_env=not is_local(url),
        )
        await stack.enter_async_context(http)
        return streamable_http_client(url, http_client=http, keep_open_on_network_error=True)

    def _unavailable(self, error: BaseException) -> ToolUnavailable:
        while isinstance(error, BaseExceptionGroup):
            error = error.exceptions[0]
        status = self._last_status
        cause = f"it answered {status}" if status >= 400 else str(error) or type(error).__name__
        return ToolUnavailable(self._without_secrets(f"the MCP server cannot be used: {cause}"))

    def _without_secrets(self, text: str) -> str:
        """A tool may print its own environment, and results are stored."""
        for secret in (self._server.key, *self._server.variables.values()):
            text = text.replace(secret, "[secret]") if len(secret) >= 8 else text
        return text


def _check_library() -> None:
    installed = metadata.version("mcp")
    if tuple(map(int, re.findall(r"\d+", installed)[:2])) < _OLDEST_LIBRARY:
        raise ToolUnavailable(f"MCP servers need the library mcp 2.4 or later, and {installed} is installed")


def _as_text(block: Any) -> str:
    text = getattr(block, "text", None) or getattr(getattr(block, "resource", None), "text", None)
    if block.type == "text" or text:
        return str(text or "")
    return f"[a link to {block.uri}]" if block.type == "resource_link" else f"[{block.type}, not shown]"
