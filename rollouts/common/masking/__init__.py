"""Replaces secrets with a mask that says what kind each was, such as `[secret: HF_TOKEN]`.

Masking twice changes nothing, so any path may do it again. It misses a secret on the line after its name, and
a password that reads like a word after a colon. A value under 6 characters (8 if all letters or all digits)
is masked only in its own setting or URL.
"""

import json
import os
import re
from bisect import bisect_left, bisect_right
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from functools import cached_property, lru_cache
from itertools import accumulate, islice, repeat, zip_longest
from typing import Any, TypeVar
from urllib.parse import quote, unquote

from pydantic import BaseModel
from pydantic_core import from_json

from rollouts.common.masking.names import MARK, is_path, is_placeholder, is_secret, looks_random, secrecy
from rollouts.common.masking.shapes import Found, has_long_word, secrets_in

Data = TypeVar("Data")
Secret = tuple[str, str]
"""A secret's kind or name, and its value."""

_SETTINGS = ("config", "metadata")
"""The keys whose values are masked as settings, even within other data."""
_DEFAULT_PASSWORDS = {
    "postgres",
    "postgresql",
    "turnlens",
    "localhost",
    "minioadmin",
    "rabbitmq",
    "lm-studio",
}
"""Default passwords, which are also words that a transcript needs."""
_COLOUR = re.compile(r"(\x1b\[[\d;]*[mK])")
_MAX_DEPTH = 200
_LONG_TEXT = 1000
_TEXTLESS = {int, float, bool, type(None)}
_MOST_KEYS = 32
"""How many keys an object may have for its shape to be worth remembering."""


class Masker:
    """Masks what has the shape or the name of a secret, and the secrets that it is given."""

    def __init__(self, secrets: Iterable[Secret] = (), *, only_these: bool = False) -> None:
        self._secrets, self._only_these = list(secrets), only_these
        # Reversed, so that a value which is given twice keeps its first kind.
        self._spellings = {text: kind for kind, value in self._secrets[::-1] for text in _spellings(value)}

    def knowing(self, secrets: Iterable[Secret]) -> "Masker":
        """Return a masker that also masks these secrets."""
        more = list(secrets)
        return Masker(self._secrets + more, only_these=self._only_these) if more else self

    @cached_property
    def by_value(self) -> "Masker":
        """Return a masker that looks only for the given secrets, which is many times quicker."""
        return Masker(self._secrets, only_these=True)

    def find(self, text: str, *, setting: bool = False) -> list[Found]:
        """Find the secrets, in order. Those that overlap are joined, under the kind of the first."""
        if "\x1b[" in text and len(parts := _COLOUR.split(text)) > 1:
            return self._find_coloured(parts)
        return self._find(text, setting)

    def _find_coloured(self, parts: list[str]) -> list[Found]:
        """Look at the text as a page shows it, without the colour codes that grep puts within a key."""
        starts = [0, *accumulate(map(len, parts[::2]))]
        shifts = [0, *accumulate(map(len, parts[1::2]))]
        return [
            Found(
                start + shifts[bisect_right(starts, start) - 1],
                end + shifts[bisect_left(starts, end) - 1],
                kind,
            )
            for start, end, kind in self._find("".join(parts[::2]), False)
        ]

    def _find(self, text: str, setting: bool) -> list[Found]:
        shaped = () if self._only_these else secrets_in(text, setting=setting)
        joined: list[Found] = []
        for one in sorted([*self._known_in(text), *shaped], key=lambda one: one.start):
            if joined and one.start < joined[-1].end:
                joined[-1] = joined[-1]._replace(end=max(one.end, joined[-1].end))
            else:
                joined.append(one)
        return joined

    def text(self, text: str, *, setting: bool = False) -> str:
        # A page reads thousands of short texts, and nearly none has a secret.
        if self._only_these and "\x1b[" not in text and not any(map(text.__contains__, self._spellings)):
            return text
        parts, position = [], 0
        for one in self.find(text, setting=setting):
            parts += [text[position : one.start], mask_of(one.kind)]
            position = one.end
        return "".join([*parts, text[position:]]) if parts else text

    def data(self, value: Data) -> Data:
        """Mask a copy of nested data, such as messages. `{"password": "swordfish"}` may be a task's."""
        masked: Data = self._walk(value, "", False, 0, self._are_clean(value))
        return masked

    def settings(self, value: Data) -> Data:
        """Mask a copy of nested settings, including whatever a secret's name holds."""
        masked: Data = self._walk(value, "", True, 0, self._are_clean(value))
        return masked

    def leaves_alone(self, value: Any, texts: Iterable[str] = ()) -> bool:
        """Tell whether masking would change neither this data, which may hold records, nor these texts."""
        unnamed, named = _sort_out(value)
        if self._finds_any(unnamed.union(texts, _texts_in(named))):
            return False
        return all(self._walk(one, "", False, 0, True) == one for one in named)

    def _are_clean(self, value: Any) -> bool:
        """Tell whether no text in the value has a secret."""
        return not self._finds_any(_texts_in(value))

    def _finds_any(self, texts: set[str]) -> bool:
        """Search short texts together, which is far quicker, but keep those apart that need a closer look."""
        short = {one for one in texts if len(one) < _LONG_TEXT}
        wordy = set(filter(has_long_word, short))
        return any(map(self.find, ["\n\n".join(short - wordy), "\n\n".join(wordy), *(texts - short)]))

    def _walk(self, value: Any, name: str, setting: bool, depth: int, clean: bool) -> Any:
        if isinstance(value, str):
            if secrecy(name) and not self._only_these and _holds_secret(name, value, setting):
                return mask_of(name.strip("-"))
            may_assign = setting and ("=" in value or ":" in value or "--" in value)
            return value if clean and not may_assign else self.text(value, setting=setting)
        if not isinstance(value, dict | list | tuple):
            return mask_of(name) if setting and _is_secret_number(name, value) else value
        if depth > _MAX_DEPTH:
            return value if clean or self._are_clean(value) else mask_of("nested too deeply")
        if isinstance(value, dict):
            value = value if clean else self._with_keys_masked(value)
            return {
                key: self._walk(item, inner, setting or key in _SETTINGS, depth + 1, clean)
                for key, (inner, item) in zip(value, _named_items(value, name), strict=True)
            }
        items = [
            self._walk(item, inner, setting, depth + 1, clean) for inner, item in _named_items(value, name)
        ]
        return items if isinstance(value, list) else tuple(items)

    def _with_keys_masked(self, value: dict[Any, Any]) -> dict[Any, Any]:
        masked: dict[Any, Any] = {}
        for key, item in value.items():
            shown = self.text(key) if isinstance(key, str) else key
            masked[f"{shown} {len(masked)}" if shown in masked else shown] = item
        return masked

    def _known_in(self, text: str) -> Iterator[Found]:
        for value, kind in self._spellings.items():
            start = text.find(value)
            while start >= 0:
                end = start + len(value)
                is_in_word = len(value) < 10 and text[end : end + 1].isalnum()
                if not is_in_word and not _in_mask(text, start, end):
                    yield Found(start, end, kind)
                start = text.find(value, end)


def mask_of(kind: str) -> str:
    """Write a kind's mask. It has no quote or backslash, so JSON that holds it stays valid."""
    return f"{MARK}: {re.sub(r'[^A-Za-z0-9_ .-]', '_', kind[-60:])}]"


def secrets_of(settings: Any, name: str = "", depth: int = 0) -> Iterator[Secret]:
    """Yield the secrets in nested settings or variables, so that they can be masked elsewhere too."""
    if isinstance(settings, str):
        if is_secret(name, settings):
            yield name.strip("-"), settings
        for one in secrets_in(settings, setting="(" not in settings):  # with brackets it may be code
            yield one.kind, settings[one.start : one.end]
        if settings.startswith("{"):  # such as a service account's file
            with suppress(ValueError, RecursionError):
                yield from secrets_of(json.loads(settings), "", depth + 1)
    elif isinstance(settings, Mapping | list | tuple) and depth <= _MAX_DEPTH:
        for inner, item in _named_items(settings, name):
            yield from secrets_of(item, inner, depth + 1)


def secrets_of_server(name: str, settings: Mapping[str, Any]) -> Iterator[Secret]:
    """Yield a server's key, and the secrets in its variables, arguments and options."""
    if key := settings.get("key"):
        yield f"key of {name}", key
    yield from secrets_of({one: value for one, value in settings.items() if one != "key"})
    unnamed = [*settings.get("variables", {}).items()]
    unnamed += [
        (f"argument of {name}", word.rpartition("=")[2] or word) for word in settings.get("command", ())
    ]
    for url in (settings.get("url", ""), *settings.get("urls", ()), *settings.get("command", ())):
        if "://" in url:
            unnamed += [(f"key in the URL of {name}", part) for part in url.split("/")[3:] if len(part) >= 16]
    for kind, value in unnamed:
        if looks_random(value) and not is_path(value) and "://" not in value:
            yield kind, value


def restore_secrets(edited: Data, original: Any, using: Masker | None = None) -> Data:
    """Put the secrets back into settings that were shown masked, wherever a mask was left unedited."""
    using = using or masker()
    whole: Data = _restore(edited, original, using.settings(original), using)
    return whole


def _restore(edited: Any, original: Any, shown: Any, using: Masker) -> Any:
    if isinstance(edited, dict) and isinstance(original, dict) and isinstance(shown, dict):
        return {key: _restore(item, original.get(key), shown.get(key), using) for key, item in edited.items()}
    if isinstance(edited, list) and isinstance(original, list) and isinstance(shown, list):
        # An item is where it was, unless it has been moved whole.
        return [
            original[shown.index(item)]
            if item != seen and item in shown
            else _restore(item, before, seen, using)
            for item, before, seen in islice(zip_longest(edited, original, shown), len(edited))
        ]
    if edited == shown:
        return original
    if isinstance(edited, str) and isinstance(original, str):
        for one in using.find(original, setting=True):
            edited = edited.replace(mask_of(one.kind), original[one.start : one.end], 1)
    return edited


def _texts_in(value: Any) -> set[str]:
    texts, waiting = set(), [value]
    for one in waiting:
        if isinstance(one, str):
            texts.add(one)
        elif isinstance(one, dict):
            waiting += [*one, *one.values()]
        elif isinstance(one, list | tuple):
            waiting += one
    return texts


def _sort_out(value: Any) -> tuple[set[str], list[Any]]:
    """Split data into texts that only their own content can give away, and parts where names count too."""
    texts, named, shapes, waiting = set[str](), list[Any](), set[tuple[Any, ...]](), [value]
    for one in waiting:
        if (kind := type(one)) in _TEXTLESS:
            continue
        if isinstance(one, str):
            texts.add(one)
        elif isinstance(one, (list, tuple)):
            if any(map(isinstance, one, repeat(str))):  # a flag names the word after it
                named.append(one)
            else:
                waiting += one
        elif kind is dict or isinstance(one, (BaseModel, dict)):
            fields = one if isinstance(one, dict) else one.__dict__
            shapes.add(keys := tuple(fields))
            for key in _telling_keys(keys) if len(keys) <= _MOST_KEYS else filter(_is_telling, keys):
                if type(fields[key]) not in _TEXTLESS and fields[key]:
                    named.append({one: fields[one] for one in keys if one == "name" or _is_telling(one)})
                    fields = {one: item for one, item in fields.items() if one not in named[-1]}
                    break
            waiting += fields.values()
    return texts | _texts_in(list(shapes)), named


@lru_cache(1024)
def _telling_keys(keys: tuple[Any, ...]) -> list[Any]:
    return list(filter(_is_telling, keys))


def _is_telling(key: Any) -> bool:
    return key in _SETTINGS or key == "value" or bool(secrecy(str(key)))


def _named_items(value: Any, name: str) -> Iterator[tuple[str, Any]]:
    """Yield each item with its name: its key, a `name` beside it, or the flag before it."""
    if isinstance(value, Mapping):
        is_group = secrecy(name) == "sure" and name.lower().endswith(("keys", "secrets", "passwords"))
        for key, item in value.items():
            given = value.get("name", name) if key == "value" else key
            yield (name if is_group and not secrecy(str(given)) else str(given)), item
        return
    before = None
    for item in value:
        is_named = isinstance(before, str) and (
            (before.startswith("--") and "=" not in before) or (len(value) == 2 and before.istitle())
        )
        is_flag = isinstance(item, str) and item.startswith("--")
        yield (str(before) if is_named and not is_flag else name), item
        before = item


def _holds_secret(name: str, value: str, setting: bool) -> bool:
    if setting:
        return is_secret(name, value)
    return secrecy(name) == "sure" and " " not in value and looks_random(value) and is_secret(name, value)


def _is_secret_number(name: str, value: Any) -> bool:
    if type(value) is not int:
        return False
    return name.lower().endswith(("password", "passwd")) or (value >= 10**7 and secrecy(name) == "sure")


def _spellings(value: str) -> set[str]:
    """List the ways in which a program may print it, unless it is too short or too common to look for."""
    value = value.strip()
    is_short = len(value) < (8 if value.isalpha() or value.isdigit() else 6)
    if is_short or is_placeholder(value) or value.lower() in _DEFAULT_PASSWORDS:
        return set()
    escaped = json.dumps(value)[1:-1]
    whole = {value, escaped, json.dumps(escaped)[1:-1], json.dumps(value, ensure_ascii=False)[1:-1]}
    whole |= {
        repr(value)[1:-1],
        escaped.replace("/", "\\/"),
        quote(value, "", errors="replace"),
        unquote(value),
    }
    # A log has each line apart. Those of a JSON file are mostly no secret.
    lines = {
        line.strip()
        for line in value.splitlines()
        if looks_random(line) or (value[0] != "{" and len(line) > 9)
    }
    return {text for text in whole | lines if len(text) >= 6}


def _in_mask(text: str, start: int, end: int) -> bool:
    opening = text.rfind(f"{MARK}: ", max(start - 70, 0), end + len(MARK))
    return 0 <= opening <= start and text.find("]", opening, opening + 71) >= end


_remembered: dict[str, list[Secret]] = {}
_current: tuple[dict[Any, Any], Masker] | None = None


def remember_secrets(source: str, secrets: Iterable[Secret]) -> None:
    """Have this process mask these secrets too, in place of those that the source gave before."""
    global _current
    if _remembered.get(source) != (given := list(secrets)):
        _remembered[source], _current = given, None


def masker() -> Masker:
    """Get the masker that knows the secrets in this process's variables, and those that it remembers."""
    global _current
    # Decoding every variable for each text would cost more than masking it.
    variables = getattr(os.environ, "_data", os.environ)
    if (current := _current) is None or current[0] != variables:
        remembered = [one for secrets in list(_remembered.values()) for one in secrets]
        current = _current = dict(variables), Masker([*secrets_of(dict(os.environ)), *remembered])
    return current[1]


def mask(text: str) -> str:
    return masker().text(text)


def mask_json(text: bytes) -> bytes:
    """Mask a JSON text. One that holds no secret keeps its bytes."""
    try:
        value = from_json(text)
    except ValueError:  # half of a surrogate pair, or very deep nesting
        value = json.loads(text)
    if (using := masker()).leaves_alone(value):
        return text
    masked = using.data(value)
    return text if masked == value else json.dumps(masked).encode()


def mask_settings(settings: Data) -> Data:
    return masker().settings(settings)
