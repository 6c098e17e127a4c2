"""Rows and columns, whatever file they came from, with errors that say where the problem is."""

import ast
import json
import math
import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from rollouts.errors import Refusal
from rollouts.text import well_formed

_LIST = re.compile(r"""\[\s*(["'].*["']\s*,?\s*|[-\d][-\d.,\s]*)?\]""", re.DOTALL)


def column_key(header: object) -> str:
    """Headers match whatever their case and spacing."""
    return re.sub(r"[\s_-]+", "_", str(header).strip().casefold())


@dataclass(frozen=True)
class Row:
    place: str
    """Where the row stands, such as `train.csv, line 12`."""
    cells: Mapping[str, Any]

    @classmethod
    def of(cls, place: str, cells: Iterable[tuple[object, Any]]) -> "Row":
        keyed: dict[str, Any] = {}
        for header, value in cells:
            if column_key(header) in keyed:
                raise Refusal(f"{place}: two columns are named {str(header).strip()!r}")
            keyed[column_key(header)] = value
        return cls(place, keyed)

    def optional_text(self, column: str | None) -> str:
        return self._as_text(self.cells.get(column), column) if column else ""

    def text(self, column: str) -> str:
        if text := self.optional_text(column):
            return text
        raise Refusal(f"{self.place}: {column} is empty")

    def optional_texts(self, column: str | None) -> list[str]:
        """A cell that holds one value or a list; in a CSV file, a list written as JSON or by Python."""
        value = self.cells.get(column) if column else None
        if isinstance(value, str) and _LIST.fullmatch(value.strip()):
            value = self._parse_list(value.strip(), column)
        items = value if isinstance(value, list) else [value]
        return [text for item in items if (text := self._as_text(item, column))]

    def texts(self, column: str) -> list[str]:
        if texts := self.optional_texts(column):
            return texts
        raise Refusal(f"{self.place}: {column} is empty")

    def _parse_list(self, text: str, column: str | None) -> Any:
        try:
            return json.loads(text)
        except (ValueError, RecursionError):
            pass
        # numpy prints a list without commas, which Python would silently join into one string.
        if not re.search(r"""["']\s+["']""", text):
            try:
                return ast.literal_eval(text)
            except (ValueError, SyntaxError, RecursionError):
                pass
        raise Refusal(f'{self.place}: {column} looks like a list but cannot be read; write ["a", "b"]')

    def _as_text(self, value: Any, column: str | None) -> str:
        if value is None or (isinstance(value, float) and math.isnan(value)):
            return ""
        if isinstance(value, list | dict | bytes):
            raise Refusal(f"{self.place}: {column} must be text, not {type(value).__name__}")
        if isinstance(value, float) and value.is_integer():
            value = int(value)
        return well_formed(str(value)).strip("\0").strip()


@dataclass(frozen=True)
class Table:
    name: str
    rows: list[Row]

    @classmethod
    def of(cls, name: str, records: Iterable[Mapping[str, Any]]) -> "Table":
        return cls(name, [Row.of(f"{name}, row {n}", record.items()) for n, record in enumerate(records, 1)])

    @cached_property
    def columns(self) -> list[str]:
        return list(dict.fromkeys(column for row in self.rows for column in row.cells))

    def optional_column(self, *names: str) -> str | None:
        """The first of these names that the table has."""
        return next((name for name in names if name in self.columns), None)

    def column(self, *names: str) -> str:
        if found := self.optional_column(*names):
            return found
        present = ", ".join(self.columns[:20])[:300]
        raise Refusal(f"{self.name} has no column {names[0]!r}; its columns are {present}")
