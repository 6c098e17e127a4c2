"""What every request passes through: Django's middleware, and then the ASGI wrappers around Django."""

import asyncio
import json
import logging
import sys
import time
from collections.abc import Awaitable, Callable, Mapping
from contextlib import suppress
from typing import Any
from urllib.parse import urlsplit

from channels.db import database_sync_to_async
from django.conf import settings
from django.contrib.auth import SESSION_KEY
from django.contrib.auth.middleware import LoginRequiredMiddleware
from django.contrib.auth.views import redirect_to_login
from django.contrib.sessions.backends.db import SessionStore
from django.core.exceptions import PermissionDenied
from django.db import InterfaceError, OperationalError
from django.http import (
    HttpRequest,
    HttpResponse,
    HttpResponseBase,
    HttpResponseRedirect,
    JsonResponse,
    parse_cookie,
)
from django.shortcuts import render
from django.template.loader import render_to_string
from django.utils.deprecation import MiddlewareMixin
from django_htmx.middleware import HtmxDetails
from prometheus_client import Counter, Histogram

from rollouts.common.errors import Refusal
from webapp.apps.accounts.credentials import user_of_token

# Transcripts are hostile text. Should escaping ever slip, nothing in one can run, load or send anything.
CONTENT_SECURITY_POLICY = (
    "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self'; connect-src 'self'; "
    "form-action 'self'; base-uri 'none'; frame-ancestors 'none'"
)


def is_htmx(request: HttpRequest) -> bool:
    return bool(HtmxDetails(request))


def _as_api_error(response: HttpResponse) -> HttpResponse:
    """Put an error that no route answered in the API's shape: an unknown path, a broken upload, a crash."""
    if response.get("Content-Type", "").startswith("application/json"):
        return response
    kept = {name: response[name] for name in ("Allow", "Retry-After") if name in response}
    body = {"error": response.reason_phrase.lower(), "fields": {}}
    return JsonResponse(body, status=response.status_code, headers=kept)


def server_error(request: HttpRequest) -> HttpResponse:
    """Render the error page without the request, whose user and session may need the database."""
    away = isinstance(sys.exception(), OperationalError | InterfaceError)
    page = render_to_string("500.html", {"away": away})
    return HttpResponse(page, status=503 if away else 500, headers={"Retry-After": "2"} if away else {})


class PageMiddleware(MiddlewareMixin):
    """What applies to every page: the security policy, and how refusals and lost sessions are shown."""

    def process_response(self, request: HttpRequest, response: HttpResponse) -> HttpResponse:
        if request.path.startswith("/api/v1/") and response.status_code >= 400:
            response = _as_api_error(response)
        response.headers.setdefault("Content-Security-Policy", CONTENT_SECURITY_POLICY)
        if is_htmx(request) and response.status_code == 302:
            # htmx would follow the redirect and put a whole page where it expects a fragment.
            response.status_code = 204
            response.headers["HX-Redirect"] = response.headers["Location"]
        return response

    def process_exception(self, request: HttpRequest, exception: Exception) -> HttpResponse | None:
        if not isinstance(exception, Refusal):
            return None
        if is_htmx(request):
            return HttpResponse(str(exception), content_type="text/plain; charset=utf-8", status=400)
        return render(request, "400.html", {"exception": exception}, status=400)


class SignInRequired(LoginRequiredMiddleware):
    def handle_no_permission(
        self, request: HttpRequest, view_func: Callable[..., HttpResponseBase]
    ) -> HttpResponseRedirect:
        """Redirect to sign-in, and then back to the page. For a fragment or a form, that is the referrer."""
        if request.method == "GET" and not is_htmx(request):
            return redirect_to_login(request.get_full_path())
        try:
            page = urlsplit(request.headers.get("Referer", "/"))
        except ValueError:
            return redirect_to_login("/")
        return redirect_to_login(page._replace(scheme="", netloc="").geturl())


logger = logging.getLogger(__name__)

_REQUESTS = Counter("turnlens_requests", "Requests answered.", ["route", "method", "status"])
_SECONDS = Histogram(
    "turnlens_request_seconds",
    "Time until the answer began.",
    ["route"],
    buckets=(0.025, 0.1, 0.25, 1, 2.5, 10),
)
_METHODS = ("GET", "HEAD", "POST", "PUT", "PATCH", "DELETE")
_UNLOGGED_ROUTES = ("/healthz", "/livez", "/metrics", "/statuses", "/inbox/count", "other")
"""Routes that are polled all day, or static."""

View = Callable[[HttpRequest], HttpResponse]


def record_requests(get_response: View) -> View:
    """Count, time and log requests by their route. A path may hold a secret, so none is logged."""

    def middleware(request: HttpRequest) -> HttpResponse:
        began = time.monotonic()
        response = get_response(request)
        seconds, status = time.monotonic() - began, response.status_code
        # A label that a stranger could choose would grow without bound.
        route = f"/{request.resolver_match.route}" if request.resolver_match else "other"
        method = request.method if request.method in _METHODS else "other"
        _REQUESTS.labels(route, method, status).inc()
        _SECONDS.labels(route).observe(seconds)
        if route not in _UNLOGGED_ROUTES:
            fields = {"route": route, "method": method, "status": status, "ms": round(1000 * seconds)}
            fields["client"] = request.META.get("REMOTE_ADDR")
            logger.info("%(method)s %(route)s %(status)d in %(ms)d ms", fields, extra=fields)
        return response

    return middleware


Application = Callable[[Any, Any, Any], Awaitable[None]]


def use_public_host(application: Application) -> Application:
    """Treat every request as made to the public address, whatever host a proxy names.

    So no link is built from a header, and origins are checked against the address that people use.
    """
    if not settings.DEPLOYMENT.public_url:
        return application
    host = settings.DEPLOYMENT.public_host.encode()

    async def addressed(scope: dict[str, Any], receive: Any, send: Any) -> None:
        headers = [(name, value) for name, value in scope["headers"] if name != b"host"]
        if scope["scheme"] == "http" and (b"x-forwarded-proto", b"https") in headers:
            # Otherwise the browser would be sent to https for ever, with no word of why.
            text = f"Turnlens does not trust the proxy at {scope['client'][0]}. Add it to TURNLENS_PROXIES.\n"
            await _respond(send, 400, "text/plain", text)
        else:
            await application(scope | {"headers": [(b"host", host), *headers]}, receive, send)

    return addressed


async def _respond(send: Any, status: int, content_type: str, text: str) -> None:
    headers = [(b"content-type", content_type.encode())]
    await send({"type": "http.response.start", "status": status, "headers": headers})
    await send({"type": "http.response.body", "body": text.encode()})


MAX_CONCURRENT_REQUESTS = 3
SLOT_SECONDS = 1
"""A request that takes longer is probably waiting for something, and gives up its slot."""


def limit_concurrency(application: Application) -> Application:
    """Admit requests a few at a time, in the order that they came.

    Python runs one thread at once, so a hundred that begin together all finish late, and meanwhile hold every
    database connection and starve the thread that serves sockets.
    """
    slots = asyncio.Semaphore(MAX_CONCURRENT_REQUESTS)

    async def admitted(scope: dict[str, Any], receive: Any, send: Any) -> None:
        await slots.acquire()
        held = True

        def release() -> None:
            nonlocal held
            if held:
                held = False
                slots.release()

        timer = asyncio.get_running_loop().call_later(SLOT_SECONDS, release)
        try:
            await application(scope, receive, send)
        finally:
            timer.cancel()
            release()

    return admitted


def name_a_full_disk(application: Application) -> Application:
    """Answer 503 if a large body finds no room on the disk. After a 500, a client would give up its batch."""

    async def guarded(scope: dict[str, Any], receive: Any, send: Any) -> None:
        answered = False

        async def noting(message: Any) -> None:
            nonlocal answered
            answered = True
            await send(message)

        try:
            await application(scope, receive, noting)
        except OSError as error:  # Django catches those of views, and has only the body to write before them
            if answered:
                raise
            text = f"the server has no room for a request of this size ({error.strerror}); try again later"
            logger.error("%s", text)
            await _respond(send, 503, "application/json", json.dumps({"error": text, "fields": {}}))

    return guarded


MAX_ANONYMOUS_BYTES = 4 * 2**20
_SIGN_IN_ERROR = json.dumps(
    {"error": "sign in, or send a valid token that may write, to send this much", "fields": {}}
)


def limit_anonymous_bodies(application: Application) -> Application:
    """Refuse a large body from a stranger. Django writes a body to disk before it asks who sent it."""

    async def guarded(scope: dict[str, Any], receive: Any, send: Any) -> None:
        received = 0

        async def counted() -> Any:
            nonlocal received
            message, before = await receive(), received
            received += len(message.get("body", b""))
            if before <= MAX_ANONYMOUS_BYTES < received and not await _is_user(dict(scope["headers"])):
                await _respond(send, 401, "application/json", _SIGN_IN_ERROR)
                return {"type": "http.disconnect"}
            return message

        await application(scope, counted, send)

    return guarded


@database_sync_to_async  # type: ignore[untyped-decorator]
def _is_user(headers: Mapping[bytes, bytes]) -> bool:
    """Check for a valid token or session. What the user may do is still for the view to decide."""
    token = headers.get(b"authorization", b"").decode("latin-1").partition(" ")[2]
    cookies = parse_cookie(headers.get(b"cookie", b"").decode("latin-1"))
    session = SessionStore(cookies.get(settings.SESSION_COOKIE_NAME))
    with suppress(PermissionDenied):
        if token and user_of_token(token, writing=True):
            return True
    return SESSION_KEY in session
