"""The HTTP server that takes agents' calls to the policy, each at its episode's address."""

import asyncio
import json
import secrets
import socket
import threading
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import uvicorn
from pydantic import ValidationError
from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from rollouts.common.errors import FieldRefusal, Refusal
from rollouts.common.http import MOST_BYTES
from rollouts.common.text import middle_cut, well_formed
from rollouts.llm.gateway import Address, Answer, CallRefused, ModelCall, anthropic, api, openai
from rollouts.llm.gateway.chat_completions import ChatRequest
from rollouts.llm.gateway.parameters import Overrides, Unsupported
from rollouts.llm.gateway.responses import ResponsesRequest, Stored

_APIS: dict[str, type[api.Request]] = {
    "chat/completions": ChatRequest,
    "responses": ResponsesRequest,
    "messages": anthropic.MessagesRequest,
}
_LOOPBACK = {"": "127.0.0.1", "0.0.0.0": "127.0.0.1", "::": "::1"}
_LONGEST_ERROR = 2000


class _HttpError(Exception):
    def __init__(self, status: int, message: str) -> None:
        super().__init__(message)
        self.status = status


@dataclass
class _Episode:
    address: Address
    on_call: Callable[[ModelCall], None]
    on_notice: Callable[[str], None]
    stored: Stored = field(default_factory=Stored)
    closed: asyncio.Event = field(default_factory=asyncio.Event)


class Gateway:
    """Listens on a thread of its own, from which it calls each episode's `on_call` and `on_notice`.

    `url` is how agents reach it, if not at `host` and `port`.
    """

    def __init__(self, host: str = "127.0.0.1", port: int = 0, url: str = "") -> None:
        listener = _listen(host, port)
        name = _LOOPBACK.get(host, host)
        self._url = (
            url.rstrip("/") or f"http://{f'[{name}]' if ':' in name else name}:{listener.getsockname()[1]}"
        )
        self._episodes: dict[str, _Episode] = {}
        config = uvicorn.Config(
            self._serve,
            interface="asgi3",
            lifespan="off",
            ws="none",
            log_config=None,
            log_level="error",
            access_log=False,
            # Longer than clients keep an idle connection, or they would now and then send into a closing one.
            timeout_keep_alive=650,
            timeout_graceful_shutdown=2,
        )
        config.load()
        self._server, self._loop = uvicorn.Server(config), asyncio.new_event_loop()
        self._thread = threading.Thread(
            target=self._loop.run_until_complete,
            args=(self._server.serve([listener]),),
            name="gateway",
            daemon=True,
        )
        self._thread.start()

    def open(self, on_call: Callable[[ModelCall], None], on_notice: Callable[[str], None]) -> Address:
        """Give an episode an address and a key. Neither callback may block.

        `on_notice` gets a sentence for each parameter that is overridden or refused, at every such call.
        """
        name = secrets.token_hex(8)
        address = Address(f"{self._url}/{name}/v1", f"{self._url}/{name}", f"sk-{secrets.token_hex(24)}")
        self._episodes[name] = _Episode(address, on_call, on_notice)
        return address

    def close(self, address: Address) -> None:
        """End an address's key. Its unanswered calls are cancelled, even one that is just arriving."""
        if episode := self._episodes.pop(address.anthropic_url.rpartition("/")[2], None):
            self._loop.call_soon_threadsafe(episode.closed.set)

    def stop(self) -> None:
        """Close every address, and stop listening."""
        for episode in list(self._episodes.values()):
            self.close(episode.address)
        self._server.should_exit = True
        self._thread.join()
        self._loop.close()

    async def _serve(self, scope: Scope, receive: Receive, send: Send) -> None:
        request = Request(scope, receive)
        name, _, path = scope["path"].strip("/").partition("/")
        # Clients disagree on whether a base URL ends in /v1.
        route = path.lstrip("/").removeprefix("v1/").lstrip("/").removeprefix("v1/")
        is_anthropic = route.startswith("messages") or "anthropic-version" in request.headers
        vendor = anthropic if is_anthropic and route not in ("chat/completions", "responses") else openai
        try:
            episode = self._admit(name, request)
            if request.method == "POST" and route in _APIS:
                response = await _complete(route, request, episode)
            elif request.method == "GET" and route == "models":
                response = _json(vendor.model_list())
            elif request.method == "GET" and route.startswith("models/"):
                response = _json(vendor.model_entry(route.removeprefix("models/")))
            else:
                served = ", ".join(f"POST /v1/{one}" for one in _APIS)
                raise _HttpError(404, f"the policy serves only {served} and GET /v1/models")
        except ClientDisconnect:
            return
        except (CallRefused, _HttpError) as error:
            status = error.status if isinstance(error, _HttpError) else 400
            response = _json(vendor.error_body(status, error), status)
            response.headers["x-should-retry"] = "false"
        await response(scope, receive, send)

    def _admit(self, name: str, request: Request) -> _Episode:
        bearer = request.headers.get("authorization", "").rpartition(" ")[2]
        given = (key.encode() for key in (bearer, request.headers.get("x-api-key", "")))
        episode = self._episodes.get(name)
        if not episode or not any(secrets.compare_digest(key, episode.address.key.encode()) for key in given):
            raise _HttpError(401, "the API key is not that of this address, or its episode has ended")
        return episode


def _listen(host: str, port: int) -> socket.socket:
    try:
        family = socket.AF_INET6 if ":" in host else socket.AF_INET
        listener = socket.create_server((host, port), family=family, backlog=2048)
    except (OSError, OverflowError) as error:
        raise Refusal(f"cannot listen for agents on port {port} of {host}: {error}") from None
    # Connections inherit this. Without it, a reply's body waits 40 ms for its headers to be acknowledged.
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return listener


async def _complete(route: str, request: Request, episode: _Episode) -> Response:
    asked, call = read_request(route, await _read_body(request), episode.stored, episode.on_notice)
    reply = asked.reply(await _wait_for_answer(call, request, episode))
    if asked.stream:
        return Response("".join(asked.events(reply)), media_type="text/event-stream")
    return _json(reply)


async def _read_body(request: Request) -> bytes:
    body = bytearray()
    async for chunk in request.stream():
        body += chunk
        if len(body) > MOST_BYTES:
            raise _HttpError(413, f"a request may have at most {MOST_BYTES:,} bytes")
    return bytes(body)


def read_request(
    route: str, body: bytes, stored: Stored, on_notice: Callable[[str], None]
) -> tuple[api.Request, ModelCall]:
    """Parse a body that was posted to one of the APIs, and return it with its call. Raises `CallRefused`."""
    try:
        # Half of a surrogate pair can be in any string, and no tokenizer takes one.
        given = json.loads(well_formed(json.dumps(json.loads(body), ensure_ascii=False)))
    except (ValueError, RecursionError) as error:
        raise CallRefused(f"the body is not valid JSON: {error}") from None
    if not isinstance(given, dict):
        raise CallRefused("the body must be a JSON object")
    try:
        asked = _APIS[route].model_validate(given, context=stored)
        return asked, asked.call(Overrides(on_notice))
    except ValidationError as error:
        raise CallRefused(middle_cut(str(FieldRefusal.of(error)), _LONGEST_ERROR)) from None
    except Unsupported as error:
        on_notice(error.notice)
        raise


async def _wait_for_answer(call: ModelCall, request: Request, episode: _Episode) -> Answer:
    """Hand the call over, and wait for its answer, the episode's end or the client's hanging up."""
    if not episode.closed.is_set():
        episode.on_call(call)
    answered = asyncio.wrap_future(call.answer)
    # With the body read, all that is left to receive is the disconnection.
    waits: list[asyncio.Future[Any]] = [
        answered,
        asyncio.ensure_future(request.receive()),
        asyncio.ensure_future(episode.closed.wait()),
    ]
    try:
        await asyncio.wait(waits, return_when=asyncio.FIRST_COMPLETED)
    finally:
        call.answer.cancel()
        for wait in waits:
            if not wait.cancel() and not wait.cancelled():
                wait.exception()  # or asyncio would log it as never seen
    if call.answer.cancelled() or not call.answer.done():
        # Some harnesses try again after any error but this one.
        raise _HttpError(401, "the episode has ended, and its API key with it")
    return call.answer.result()


def _json(body: api.Json, status: int = 200) -> Response:
    return Response(json.dumps(body), status, media_type="application/json")
