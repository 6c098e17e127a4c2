"""What a list can filter, sort and group by: the columns of an episode, its metadata and its scores."""

from collections.abc import Iterator, Sequence
from typing import Any

from django.contrib.postgres.fields import ArrayField
from django.db.models import F, FloatField, Func, IntegerField, JSONField, TextField, Value
from django.db.models.functions import Cast, Coalesce, Collate, Left, NullIf

from webapp.apps.transcripts.models import Episode
from webapp.common.cleaning import clean_text
from webapp.common.secrets import masker

METADATA = "metadata."
SCORE = "score."
MAX_VALUE = 1000
"""How many characters of a value count."""
_OFFERED = 60
_DEEPEST = 4
_LONGEST_OFFERED = 100
_BOOKKEEPING = ("turn_fields", "other_fields", "not_understood")
"""Where importers keep what belongs to single messages."""

_TOOLS = Func("tools_called", Value(","), function="array_to_string", output_field=TextField())
# Text sorts by code point, as in Python, whatever the database's own collation is.
PLAIN_COLUMNS: dict[str, Any] = {
    **{name: F(name) for name in ("step", "reward", "advantage", "stands_for", "task_id")},
    "turns": F("turn_count"),
    "calls": F("call_count"),
    "errors": F("error_count"),
    "superseded": Cast("superseded", IntegerField()),
    "task": Collate("task__key", "C"),
    **{
        name: Collate(NullIf(text, Value(""), output_field=TextField()), "C")
        for name, text in {"tools": _TOOLS, "stop_reason": "stop_reason", "split": "split"}.items()
    },
}


def column_value(name: str) -> Any:
    """Return the expression for one of the `PLAIN_COLUMNS`, `score.NAME` or `metadata.NAME`."""
    if name.startswith(SCORE):
        return score_total(name.removeprefix(SCORE))
    return metadata_value(name) if name.startswith(METADATA) else PLAIN_COLUMNS[name]


def is_metadata_key(key: str) -> bool:
    return key.startswith(METADATA) and len(METADATA) < len(key) <= 500 and clean_text(key) == key


def _operator(operator: str, column: str, operand: Any) -> Func:
    # A key transform would take a name made of digits for an array index.
    return Func(
        F(column), operand, template="(%(expressions)s)", arg_joiner=operator, output_field=TextField()
    )


def score_total(name: str) -> Cast:
    return Cast(_operator(" ->> ", "score_totals", Value(name)), FloatField())


def metadata_value(key: str) -> Func:
    """Return the text under `metadata.NAME`, or null. Unless NAME is a key, its dots lead into objects."""
    name = key.removeprefix(METADATA)
    path = Cast(Value(name.split(".")), ArrayField(TextField()))
    value = Coalesce(_operator(" ->> ", "metadata", Value(name)), _operator(" #>> ", "metadata", path))
    return NullIf(Left(value, MAX_VALUE), Value(""), output_field=TextField())


def masked_values(keys: Sequence[str], values: Sequence[str | None]) -> list[str | None]:
    """Mask each key's value as reading the whole metadata would, since SQL has cut them out."""
    named = [{key.rpartition(".")[2]: value} for key, value in zip(keys, values, strict=True)]
    return [value for one in masker().settings(named) for value in one.values()]


def metadata_columns(ids: Sequence[int], keys: Sequence[str]) -> dict[int, list[str | None]]:
    """Return these episodes' values for the keys."""
    rows = Episode.objects.filter(id__in=ids).values_list("id", *map(metadata_value, keys)) if keys else ()
    return {key: masked_values(keys, values) for key, *values in rows}


def metadata_keys(ids: Sequence[int]) -> list[str]:
    """Return the keys under which these episodes have short values, first those whose values differ."""
    kept = Func("metadata", Value(list(_BOOKKEEPING)), template="(%(expressions)s::text[])", arg_joiner=" - ")
    kept.output_field = JSONField()  # masking the values would take most of the time, and none is returned
    values: dict[str, set[object]] = {}
    for metadata in Episode.objects.filter(id__in=ids).values_list(kept, flat=True):
        for key, value in _leaves(metadata, METADATA):
            values.setdefault(key, set()).add(value)
    keys = sorted(
        filter(is_metadata_key, values), key=lambda key: (len(values[key]) == 1, key.count("."), key)
    )
    return masker().data(keys[:_OFFERED])


def _leaves(values: dict[str, Any], prefix: str) -> Iterator[tuple[str, object]]:
    for name, value in values.items():
        if isinstance(value, dict) and prefix.count(".") < _DEEPEST:
            yield from _leaves(value, f"{prefix}{name}.")
        elif isinstance(value, int | float) or (
            isinstance(value, str) and 0 < len(value) <= _LONGEST_OFFERED
        ):
            yield prefix + name, value
