"""Reads a user's JSONL, JSON, CSV, TSV or Parquet file as a table. The content decides the format."""

import gzip
import io
import json
import re
import zlib
from pathlib import Path
from typing import Any

from rollouts.datasets.delimited import read_delimited
from rollouts.datasets.table import Row, Table, check_rows
from rollouts.errors import Refusal

MAX_BYTES = 256 * 2**20
"""Tables are held in memory, so this bounds a file both as stored and once decompressed."""

_FENCED = re.compile(r"(\s*)```\w*(\n.*)```", re.DOTALL)
_JSON_START = re.compile(r'\s*+(?>(?:(?://|#).*\n\s*+)*)(?=\{|\[\s*[{\]\["])')
_BETWEEN_RECORDS = re.compile(r"[\s\ufeff\x1a]*")


def read_file(path: Path) -> Table:
    try:
        with path.open("rb") as file:
            return read_table(path.name, file.read(MAX_BYTES + 1))
    except OSError as error:
        raise Refusal(f"cannot read {path}: {error.strerror}") from error


def read_table(name: str, data: bytes) -> Table:
    if data.startswith(b"\x1f\x8b") and len(data) <= MAX_BYTES:
        data = _gunzip(name, data)
    _check_size(name, len(data))
    if data.startswith(b"PK\x03\x04"):
        raise Refusal(f"{name} is a workbook or a zip archive; save it as CSV or JSONL")
    if data.startswith(b"version https://git-lfs"):
        raise Refusal(f"{name} is a Git LFS pointer, not the data; run `git lfs pull` first")
    table = (
        _read_parquet(name, data) if data.startswith(b"PAR1") else _read_text(name, decode_text(name, data))
    )
    if not table.rows:
        raise Refusal(f"{name} has no rows")
    return table


def _check_size(name: str, size: int) -> None:
    if size > MAX_BYTES:
        raise Refusal(f"{name} holds more than {MAX_BYTES // 2**20} MB")


def _gunzip(name: str, data: bytes) -> bytes:
    try:
        return gzip.GzipFile(fileobj=io.BytesIO(data)).read(MAX_BYTES + 1)
    except (OSError, EOFError, zlib.error) as error:
        raise Refusal(f"{name} is a damaged gzip file: {error}") from error


def decode_text(name: str, data: bytes) -> str:
    """A text file as editors really save it, with plain line ends and no byte order mark."""
    return _decode(name, data).replace("\r\n", "\n").replace("\r", "\n").lstrip("\ufeff")


def _decode(name: str, data: bytes) -> str:
    encoding = json.detect_encoding(data)  # by a byte order mark, or by the zero bytes of a first letter
    try:
        return data.decode(encoding)
    except UnicodeDecodeError as error:
        if encoding == "utf-8" and (western := _as_windows_1252(data)) is not None:
            return western
        line = data.count(b"\n", 0, error.start) + 1
        raise Refusal(f"{name}, line {line}: cannot tell the encoding; save the file as UTF-8") from error


def _as_windows_1252(data: bytes) -> str | None:
    """What Excel saves in Western Europe and the Americas, where accents stand among ASCII letters.

    Other code pages would decode too, as nonsense, but their high bytes come in runs. So do UTF-8's,
    which rules out a UTF-8 file with one damaged byte.
    """
    if re.search(rb"\x00|[\x80-\xff]{4}|[\xc2-\xc5][\x80-\xbf]|\xe2\x80", data):
        return None
    try:
        return data.decode("cp1252")
    except UnicodeDecodeError:
        return None


def _read_text(name: str, text: str) -> Table:
    if fenced := _FENCED.fullmatch(text.rstrip()):
        text = fenced[1] + fenced[2]
    if start := _JSON_START.match(text):
        # Line ends stay, so that errors count lines as an editor does.
        return _read_json(name, "\n" * start[0].count("\n") + text[start.end() :])
    return read_delimited(name, text)


def _read_json(name: str, text: str) -> Table:
    """One array of objects, or objects one after another, each on one line or on several."""
    decoder = json.JSONDecoder(strict=False)
    values: list[tuple[int, Any]] = []
    line, start = 1, 0
    end = 0
    while (gap := _BETWEEN_RECORDS.match(text, end)) and gap.end() < len(text):
        line, start = line + text.count("\n", start, gap.end()), gap.end()
        try:
            value, end = decoder.raw_decode(text, start)
        except json.JSONDecodeError as error:
            where = f"line {line}" if values else f"line {error.lineno}"
            raise Refusal(f"{name}, {where}: not valid JSON ({error.msg})") from error
        except (ValueError, RecursionError) as error:
            raise Refusal(f"{name}, line {line}: the JSON is nested too deeply or too large") from error
        values.append((line, value))
        check_rows(name, len(values))
    if len(values) == 1 and (records := _records_in(values[0][1])) is not None:
        check_rows(name, len(records))
        return Table(name, [_row(f"{name}, item {n}", record) for n, record in enumerate(records, 1)])
    return Table(name, [_row(f"{name}, line {line}", value) for line, value in values])


def _records_in(value: Any) -> list[Any] | None:
    """The rows of a JSON document: an array, or the one array of objects under a key such as `data`."""
    if isinstance(value, list):
        return value
    if any(key.casefold() == "messages" for key in value):
        return None  # a conversation, in a JSONL file of one line
    if {"task", "episodes"} <= value.keys():
        return None  # likewise a group
    if (rows := _rows_of_frame(value)) is not None:
        return rows
    arrays = [
        item for item in value.values() if isinstance(item, list) and item and isinstance(item[0], dict)
    ]
    return arrays[0] if len(arrays) == 1 else None


def _rows_of_frame(value: dict[str, Any]) -> list[Any] | None:
    """Unless told otherwise, pandas writes each column as an object keyed by row number."""
    first = next(iter(value.values()), None)
    if not (isinstance(first, dict) and first and all(key.isdigit() for key in first)):
        return None
    if not all(isinstance(cells, dict) and cells.keys() == first.keys() for cells in value.values()):
        return None
    return [{column: cells[key] for column, cells in value.items()} for key in first]


def _row(place: str, record: Any) -> Row:
    if not isinstance(record, dict):
        raise Refusal(f"{place}: expected a JSON object, found {json.dumps(record)[:40]}")
    return Row.of(place, record.items())


def _read_parquet(name: str, data: bytes) -> Table:
    # Imported here because it takes a noticeable time, and most files are not Parquet.
    import pyarrow
    import pyarrow.parquet

    records: list[dict[str, Any]] = []
    size = 0
    try:
        for batch in pyarrow.parquet.ParquetFile(io.BytesIO(data)).iter_batches(batch_size=256):
            size += batch.nbytes
            _check_size(name, size)
            check_rows(name, len(records) + batch.num_rows)
            records += batch.to_pylist()
    except (pyarrow.ArrowException, OSError, ValueError, OverflowError) as error:
        raise Refusal(f"{name} is a damaged Parquet file: {error}") from error
    return Table.of(name, records)
