"""Keeps secrets out of what is stored and shown.

Keys are encrypted with the site's secret key, so a dump of the database holds none. Other text goes in masked
fields. These mask on writing, and again on reading, since a row may be older than the masking or than the
registration of a key that it holds. A search for part of such a key still finds the episode.
"""

import base64
import hashlib
import json
import time
from contextlib import suppress
from typing import Any

import psycopg
from cryptography.fernet import Fernet, InvalidToken
from django.conf import settings
from django.db import connection, models
from django.db.models.functions import Left

from rollouts.common import masking
from rollouts.common.errors import Refusal
from rollouts.common.masking import secrets_of_server

_FRESH_SECONDS = 1
_LONGEST_KEY = 200
_SERVERS = "SELECT name, settings::text, secrets FROM servers_server ORDER BY id"
_read_at = -float("inf")


def encrypt(values: dict[str, Any]) -> str:
    """Encrypt values with the site's secret key. An empty dict gives an empty string."""
    return _cipher().encrypt(json.dumps(values).encode()).decode() if values else ""


def decrypt(text: str, owner: str) -> dict[str, Any]:
    try:
        return dict(json.loads(_cipher().decrypt(text))) if text else {}
    except InvalidToken as error:
        raise Refusal(
            f"the key of {owner} was stored under another TURNLENS_SECRET_KEY; enter it again"
        ) from error


def _cipher() -> Fernet:
    key = hashlib.sha256(f"servers:{settings.SECRET_KEY}".encode()).digest()
    return Fernet(base64.urlsafe_b64encode(key))


def masker() -> masking.Masker:
    """Return the process's masker, after telling it the secrets of the registered servers."""
    global _read_at
    # Only on a connection that this thread has open, and past Django, which may be in the midst of a query.
    if time.monotonic() - _read_at > _FRESH_SECONDS and (raw := connection.connection) is not None:
        with suppress(psycopg.Error), raw.transaction(), raw.cursor() as cursor:
            rows = cursor.execute(_SERVERS).fetchall()
            masking.remember_secrets("servers", [one for row in rows for one in _secrets_of(*row)])
            _read_at = time.monotonic()
    return masking.masker()


def servers_changed() -> None:
    """Make the next call of `masker` read the servers again."""
    global _read_at
    _read_at = -float("inf")


def _secrets_of(name: str, settings: str, encrypted: str) -> list[masking.Secret]:
    values = json.loads(settings)
    with suppress(Refusal):  # encrypted under another secret key
        values |= decrypt(encrypted, name)
    return list(secrets_of_server(name, values))


class _Masked:
    def mask(self, value: Any) -> Any:
        return masker().data(value)

    def get_db_prep_save(self, value: Any, connection: Any) -> Any:
        return super().get_db_prep_save(self.mask(value), connection)  # type: ignore[misc]

    def deconstruct(self) -> Any:
        """Describe the field as a plain one, since masking changes nothing in the schema."""
        name, _, arguments, options = super().deconstruct()  # type: ignore[misc]
        plain = "JSONField" if isinstance(self, models.JSONField) else "TextField"
        return name, f"django.db.models.{plain}", arguments, options


class MaskedText(_Masked, models.TextField):
    def from_db_value(self, value: str | None, *_: Any) -> str | None:
        return value and masker().text(value)


class TranscriptText(MaskedText):
    """Text whose older rows a migration masked, so reading looks only for keys known by value."""

    def from_db_value(self, value: str | None, *_: Any) -> str | None:
        return value and masker().by_value.text(value)


class Head(Left):
    """The start of a `TranscriptText`, cut after masking because half a key would not be recognised."""

    def __init__(self, column: Any, length: int) -> None:
        super().__init__(column, length + _LONGEST_KEY)
        self.length = length

    def get_db_converters(self, connection: Any) -> list[Any]:
        mask = masker().by_value.text
        return [lambda value, *_: value and mask(value)[: self.length]]


class MaskedJson(_Masked, models.JSONField):
    def from_db_value(self, value: Any, expression: Any, connection: Any) -> Any:
        return self.mask(super().from_db_value(value, expression, connection))


class TranscriptJson(_Masked, models.JSONField):
    """JSON that has always been masked on writing, so reading looks only for keys known by value."""

    def from_db_value(self, value: Any, expression: Any, connection: Any) -> Any:
        loaded = super().from_db_value(value, expression, connection)
        return loaded and masker().by_value.data(loaded)


class MaskedSettings(MaskedJson):
    """JSON in which a value is also masked if its key's name marks it as secret."""

    def mask(self, value: Any) -> Any:
        return masker().settings(value)
