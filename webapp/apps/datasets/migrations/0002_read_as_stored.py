"""Keeps every stored dataset's rows as they were, now that code pages are refused and totals left out."""

import csv
import gzip
import hashlib
import io
import itertools
import json
import re
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

from django.db import migrations, models

from webapp.common.migrating import rows_and_columns

CHUNK_BYTES = 4 * 2**20
TABLE_BYTES = 256 * 2**20


def rewrite_changed(apps: Any, schema_editor: Any) -> None:
    for dataset in apps.get_model("datasets", "Dataset").objects.iterator():
        stored = b"".join(dataset.chunks.order_by("index").values_list("data", flat=True))
        data = next((one for one in spellings(stored, dataset) if reads_as_recorded(one, dataset)), stored)
        if data is stored:
            continue
        dataset.chunks.all().delete()
        for index, start in enumerate(range(0, len(data), CHUNK_BYTES)):
            dataset.chunks.create(index=index, data=data[start : start + CHUNK_BYTES])
        # Workers keep their copies under the hash, so it has to change too.
        dataset.sha256, dataset.size = hashlib.sha256(data).hexdigest(), len(data)
        dataset.save(update_fields=["sha256", "size"])


def reads_as_recorded(data: bytes, dataset: Any) -> bool:
    if not (read := rows_and_columns(dataset.name, data)):
        return False
    rows, columns = read
    return (rows, len(columns)) == (dataset.rows, len(dataset.columns)) and all(
        now == then or not now.isprintable() for now, then in zip(columns, dataset.columns, strict=True)
    )


def column_key(header: str) -> str:
    """Return the name by which release 0.1.0 knew a column."""
    return re.sub(r"[\s_-]+", "_", header.strip().casefold())


def spellings(stored: bytes, dataset: Any) -> Iterator[bytes]:
    """Yield the file as it is, in UTF-8, then as JSON, where no row can be taken for a title or a total."""
    yield stored
    data = gzip.decompress(stored) if stored.startswith(b"\x1f\x8b") else stored
    try:
        text = data.decode(json.detect_encoding(data))
    except UnicodeDecodeError:
        text = data.decode("cp1252", "replace")
    yield text.encode(errors="replace")
    text = re.sub("\r\n?", "\n", text).lstrip("\ufeff")
    text = fenced[1] if (fenced := re.fullmatch(r"\s*```\w*(\n.*)```\s*", text, re.DOTALL)) else text
    for values in itertools.chain(json_values(text), tables(text.rstrip("\x1a"), dataset.rows)):
        lines = "\n".join(json.dumps(value, ensure_ascii=False) for value in values)
        if len(data := lines.encode(errors="replace")) <= TABLE_BYTES:
            yield data


def json_values(text: str) -> Iterator[list[Any]]:
    """Yield the values of a text that is JSON. Of a repeated key the last one counts."""
    decoder, start = json.JSONDecoder(strict=False), re.compile(r"(?>(?:[\s\ufeff\x1a]|(?://|#).*)*)(?=.)")
    values, end = [], 0
    with suppress(ValueError):
        while found := start.match(text, end):
            value, end = decoder.raw_decode(text, found.end())
            values.append(value)
        yield values


def tables(text: str, rows: int) -> Iterator[list[Any]]:
    """Yield each way of reading the text as delimited text that gives this many rows."""
    hint = re.match(r'"?sep=([^"\n])', text, re.IGNORECASE)
    styles: Any = itertools.product(hint[1] if hint else ",;\t|", (csv.QUOTE_MINIMAL, csv.QUOTE_NONE))
    for delimiter, quoting in styles:
        reader = csv.reader(
            io.StringIO(text), delimiter=delimiter, quoting=quoting, skipinitialspace=True, strict=True
        )
        with suppress(csv.Error):
            stripped = ([cell.strip().lstrip("\ufeff") for cell in cells] for cells in reader)
            lines = list(filter(any, stripped))
            for start, header in enumerate(lines[:51]):
                if len(body := [cells for cells in lines[start + 1 :] if cells != header]) == rows:
                    pairs = (zip(header, cells, strict=False) for cells in body)
                    yield [[{column_key(label): cell for label, cell in row if label} for row in pairs]]


class Migration(migrations.Migration):
    dependencies = [("datasets", "0001_initial")]

    operations = [
        migrations.AddField(
            model_name="dataset",
            name="left_out",
            field=models.JSONField(
                default=list, help_text="What the file has besides its rows, with places."
            ),
        ),
        migrations.RunPython(rewrite_changed, migrations.RunPython.noop),
    ]
