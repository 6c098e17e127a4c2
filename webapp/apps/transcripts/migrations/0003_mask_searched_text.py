"""Masks the columns that the database searches and cuts itself. All others are masked as they are read."""

import base64
import hashlib
import json
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import suppress
from typing import Any

from cryptography.fernet import Fernet, InvalidToken
from django.conf import settings
from django.db import migrations

from webapp.common.migrating import Masker

_REPORT_SECONDS = 60
_FIRST_REPORT_SECONDS = 10

Texts = dict[str, str]
"""By the key of their field on an episode's page, as release 0.1.0 had it."""


def _of_turn(row: dict[str, Any]) -> Texts:
    replies = {f"reply.{n}": reply["content"] for n, reply in enumerate(row["replies"])}
    return {"reasoning": row["reasoning"], "text": row["text"], **replies}


def _of_call(row: dict[str, Any]) -> Texts:
    at, code = row["position"], enumerate(_code_in(row["arguments"]))
    texts = {f"arguments.{at}": row["arguments"], f"result.{at}": row["result"] or ""}
    return texts | {f"code.{at}.{n}": text for n, text in code}


def _code_in(arguments: str) -> list[str]:
    """Return the arguments that had a field of their own."""
    try:
        values = json.loads(arguments)
    except (ValueError, RecursionError):
        return []
    return [
        text.encode("utf-16", "surrogatepass").decode("utf-16", "replace")
        for key, text in (values.items() if isinstance(values, dict) else ())
        if isinstance(text, str)
        and ("\n" in text or key == "code" or (key in ("command", "cmd", "script") and " " in text))
    ]


def _of_opening(row: dict[str, Any]) -> Texts:
    return {f"message.{n}": message["content"] for n, message in enumerate(row["messages"])}


def _servers(apps: Any) -> Iterator[tuple[str, dict[str, Any]]]:
    """Yield each registered server's name, and its settings with the encrypted ones."""
    key = hashlib.sha256(f"servers:{settings.SECRET_KEY}".encode()).digest()
    cipher = Fernet(base64.urlsafe_b64encode(key))
    for server in apps.get_model("servers.Server").objects.order_by("id"):
        values = dict(server.settings)
        with suppress(InvalidToken):  # it has none, or they are under another secret key
            values |= json.loads(cipher.decrypt(server.secrets))
        yield server.name, values


def _progress(total: int) -> Iterator[None]:
    """Count a row for each item that is taken, and say now and then how long the rest will take."""
    began = time.monotonic()
    report_at = began + _FIRST_REPORT_SECONDS
    for done in range(1, total + 1):
        if (now := time.monotonic()) >= report_at:
            minutes, report_at = (now - began) * (total - done) / done / 60, now + _REPORT_SECONDS
            print(f"Masking secrets in stored transcripts: about {minutes:.0f} min left.", file=sys.stderr)
        yield


def _masked_rows(
    model: Any, columns: list[str], using: Masker, progress: Iterator[None]
) -> Iterator[dict[str, Any]]:
    """Mask a table, and yield each row that held a secret, as it was."""
    for row in model.objects.values().iterator(chunk_size=20):
        next(progress, None)
        texts = {name: row[name] for name in columns}
        if (masked := using.data(texts)) != texts:
            model.objects.filter(id=row["id"]).update(**masked)
            yield row


def _moved(text: str, start: int, end: int, using: Masker) -> tuple[int, str]:
    """Return the start and the text of a span once the text is masked. It takes in a mask that it touches."""
    new_start, new_end = start, end
    for first, after, mask in using.replacements(text):
        longer = len(mask) - (after - first)
        if after <= start:
            new_start += longer
        elif first < start:
            new_start -= start - first
        if first < end:
            new_end += longer + max(after - end, 0)
    return new_start, using.data(text)[new_start:new_end]


def mask_stored(apps: Any, editor: Any) -> None:
    using = Masker(_servers(apps))
    spans = {apps.get_model("review.Annotation"): "quote", apps.get_model("behaviours.Finding"): "evidence"}
    tables = {name: apps.get_model("transcripts", name) for name in ("Turn", "ToolCall", "Opening", "Task")}
    progress = _progress(sum(model.objects.count() for model in tables.values()))

    def mask(
        name: str, columns: list[str], texts_of: Callable[..., Texts], place: Callable[..., Any]
    ) -> None:
        for row in _masked_rows(tables[name], columns, using, progress):
            texts = texts_of(row)
            for model, column in spans.items():
                found = model.objects.filter(field__in=texts, start__isnull=False, **place(row))
                for key, field, start, quote in found.values_list("pk", "field", "start", column):
                    start, quote = _moved(texts[field], start, start + len(quote), using)
                    model.objects.filter(pk=key).update(start=start, **{column: quote})

    mask(
        "Turn",
        ["reasoning", "text", "replies"],
        _of_turn,
        lambda row: {"episode": row["episode_id"], "turn": row["index"]},
    )
    mask(
        "ToolCall",
        ["name", "arguments", "result"],
        _of_call,
        lambda row: {"episode": row["episode_id"], "turn": row["turn"]},
    )
    mask("Opening", ["messages", "request"], _of_opening, lambda row: {"episode__opening": row["id"]})
    mask("Task", ["prompt"], lambda row: {}, lambda row: {})


class Migration(migrations.Migration):
    dependencies = [
        ("transcripts", "0002_search_as_shown_and_weights"),
        ("behaviours", "0001_initial"),
        ("servers", "0001_initial"),
    ]

    operations = [migrations.RunPython(mask_stored)]
