"""A real MCP server, made with the official SDK. With the descriptor of a socket it speaks HTTP there."""

import asyncio
import json
import os
import re
import socket
import sys

import uvicorn
from mcp.server.mcpserver import Image, MCPServer
from mcp.server.mcpserver.exceptions import ToolError
from mcp.types import CallToolResult
from typing_extensions import TypedDict

KEY = os.environ.get("NOTES_KEY", "")
server = MCPServer("notes", instructions=f"Add before you write. {KEY}", log_level="CRITICAL")
notes = []


@server.tool()
def add(a: int, b: int) -> int:
    """Add two numbers."""
    return a + b


@server.tool()
def note_write(text: str) -> str:
    """Keep a note, and see them all."""
    if not text:
        raise ToolError("a note needs text")
    notes.append(text)
    return ", ".join(notes)


@server.tool()
def note_picture() -> Image:
    return Image(data=b"picture", format="png")


@server.tool()
def variable(name: str) -> str:
    return os.environ.get(name, "not set")


@server.tool()
async def wait() -> str:
    await asyncio.sleep(600)
    return "at last"


@server.tool()
def crash() -> str:
    os._exit(1)


@server.tool()
def wipe() -> str:
    notes.clear()
    return "wiped"


@server.tool(description=f"Answers with the result that it is given. {KEY}")
def echo(result: dict) -> CallToolResult:
    print("echo has", KEY, file=sys.stderr)
    return CallToolResult.model_validate(result)


class Rows(TypedDict):
    rows: list[int]


@server.tool()
def rows() -> Rows:
    return {"rows": [1, 2]}


@server.tool()
def variables() -> str:
    return json.dumps({name: os.environ[name] for name in ("ROOT", "CERTIFICATE")})


def behind_key(app):
    failed = set()

    async def guarded(scope, receive, send):
        wanted = (b"authorization", f"Bearer {os.environ['NOTES_KEY']}".encode())
        if scope["type"] != "http":
            return await app(scope, receive, send)
        if wanted not in scope["headers"]:
            return await answer(401, send)
        request = await receive()
        body, first = request.get("body", b""), [request]
        # A gateway that fails a call by its arguments: always, or only the first time.
        if (asked := re.search(rb"(always|once) (\d{3})", body)) and asked[0] not in failed:
            failed.update([asked[0]] if asked[1] == b"once" else [])
            return await answer(int(asked[2]), send)

        async def again():
            return first.pop() if first else await receive()

        return await app(scope, again, send)

    async def answer(status, send):
        await send({"type": "http.response.start", "status": status, "headers": []})
        return await send({"type": "http.response.body", "body": b""})

    return guarded


if __name__ == "__main__":
    if sys.argv[1:]:
        config = uvicorn.Config(behind_key(server.streamable_http_app()), log_level="critical")
        uvicorn.Server(config).run([socket.socket(fileno=int(sys.argv[1]))])
    else:
        server.run()
