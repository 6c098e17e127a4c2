"""What every request passes through."""

import asyncio
import dataclasses
import json
import tempfile
from pathlib import Path

from django.core.handlers.asgi import ASGIHandler
from django.db import OperationalError, connection

from webapp.middleware import limit_concurrency, name_a_full_disk, use_public_host


def test_a_proxy_that_is_not_trusted_is_named(settings):
    settings.DEPLOYMENT = dataclasses.replace(settings.DEPLOYMENT, public_url="https://lab.example.org")
    scope = {"scheme": "http", "client": ("10.0.0.7", 1), "headers": [(b"x-forwarded-proto", b"https")]}
    sent = asyncio.Queue()
    asyncio.run(use_public_host(None)(scope, None, sent.put))
    assert sent.get_nowait()["status"] == 400
    assert b"10.0.0.7. Add it to TURNLENS_PROXIES" in sent.get_nowait()["body"]


def test_a_database_that_is_away_is_a_503_that_says_so(page, api):
    def away(*_):
        raise OperationalError

    page.raise_request_exception = False
    with connection.execute_wrapper(away):
        shown, answered = page.get("/"), api.get("/api/v1/runs")
    assert shown.status_code == 503
    assert "database is not answering" in shown.text
    assert (answered.status_code, answered["Retry-After"], answered.json()["fields"]) == (503, "2", {})


def test_a_body_that_the_disk_has_no_room_for_is_a_503_that_says_so(monkeypatch):
    async def receive():
        return {"type": "http.request", "body": b" " * 3_000_000}

    monkeypatch.setattr(tempfile, "TemporaryFile", lambda **_: Path("/dev/full").open("w+b"))  # noqa: SIM115
    sent = asyncio.Queue()
    asyncio.run(name_a_full_disk(ASGIHandler())({"type": "http"}, receive, sent.put))
    assert sent.get_nowait()["status"] == 503
    assert "No space left on device" in json.loads(sent.get_nowait()["body"])["error"]


def test_requests_go_in_a_few_at_a_time_and_waiting_ones_block_nobody():
    async def crowd():
        entered, release = [], asyncio.Event()

        async def wait(scope, *_):
            entered.append(scope)
            await release.wait()

        admitted = limit_concurrency(wait)
        requests = asyncio.gather(*(admitted(number, None, None) for number in range(5)))
        await asyncio.sleep(0)
        at_first = list(entered)
        while len(entered) < 5:
            await asyncio.sleep(0.05)
        release.set()
        await requests
        return at_first, entered

    assert asyncio.run(crowd()) == ([0, 1, 2], [0, 1, 2, 3, 4])
