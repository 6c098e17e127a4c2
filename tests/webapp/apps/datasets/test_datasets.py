"""What an upload reports, and what becomes of the datasets that the first release stored."""

import errno
import gzip
import hashlib
import importlib
import os

import pytest
from django.apps import apps
from django.core.files.uploadedfile import SimpleUploadedFile

from rollouts.files.table_reader import read_file
from webapp.apps.datasets.actions import local_copy, read_dataset
from webapp.apps.datasets.models import Dataset
from webapp.common.storage import StorageError

MIGRATION = importlib.import_module("webapp.apps.datasets.migrations.0002_read_as_stored")
TEXT = "question;answer\r\nOù est Zoé?;5 €\r\n"
ZOE = [{"question": "Où est Zoé?", "answer": "5 €"}]
SUMS = [{"question": "2 + 3?", "answer": "5"}, {"question": "4, and 4?", "answer": "8"}]
SUMS_CSV = b'question,answer\n2 + 3?,5\n"4, and 4?",8\n'

# Each file, with the rows that the first release read from it.
STORED = {
    "windows-1252": (TEXT.encode("cp1252"), ZOE),
    "windows-1252, gzipped": (gzip.compress(TEXT.encode("cp1252")), ZOE),
    "windows-1252 json": ('{"question": "Où est Zoé?", "answer": "5 €"}'.encode("cp1252"), ZOE),
    "utf-16 with no mark": (TEXT.encode("utf-16-le"), ZOE),
    "a total": (SUMS_CSV + b"Total,13\n", [*SUMS, {"question": "Total", "answer": "13"}]),
    "a wrong total": (SUMS_CSV + b"Total,99\n", [*SUMS, {"question": "Total", "answer": "99"}]),
    "a title for a header": (
        b"Quiz,May 2026\nquestion,answer\nWho?,Bo\n",
        [{"quiz": "question", "may_2026": "answer"}, {"quiz": "Who?", "may_2026": "Bo"}],
    ),
    "a repeated key": (b'// mine\n{"a": 1, "a": 2}\n{"a": 3}\n', [{"a": 2}, {"a": 3}]),
}


def store(project, data, rows):
    fields = {"size": len(data), "rows": len(rows), "columns": list(rows[0]), "sample": []}
    dataset = project.datasets.create(name="q.csv", sha256=hashlib.sha256(data).hexdigest(), **fields)
    dataset.chunks.create(index=0, data=data)
    return dataset


@pytest.mark.parametrize(("data", "rows"), STORED.values(), ids=STORED)
def test_a_stored_dataset_keeps_its_rows(project, monkeypatch, tmp_path, data, rows):
    monkeypatch.setenv("TURNLENS_HOME", str(tmp_path))
    local_copy(store(project, data, rows))
    MIGRATION.rewrite_changed(apps, None)
    assert [row.cells for row in read_dataset(project, "q.csv").rows] == rows
    assert [row.cells for row in read_file(local_copy(Dataset.objects.get())).rows] == rows


def test_a_dataset_that_reads_the_same_is_left_as_it_is(project):
    before = store(project, SUMS_CSV, SUMS)
    MIGRATION.rewrite_changed(apps, None)
    assert Dataset.objects.get().sha256 == before.sha256
    assert Dataset.objects.get().content() == SUMS_CSV


def test_an_upload_says_what_it_left_out(api):
    file = SimpleUploadedFile("q.csv", b"Sums,May 2026\n" + SUMS_CSV + b"Total,13\n")
    answer = api.post("/api/v1/datasets", {"file": file}).json()
    assert answer["rows"] == 2
    assert answer["left_out"] == [
        "q.csv, line 1: left out as a title: Sums, May 2026",
        "q.csv, line 5: left out as a total: Total, 13",
    ]


def test_a_copy_that_the_disk_does_not_keep_leaves_no_file(project, tmp_path, monkeypatch):
    def full(descriptor):
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setenv("TURNLENS_HOME", str(tmp_path))
    dataset = store(project, SUMS_CSV, SUMS)
    with monkeypatch.context() as disk:
        disk.setattr(os, "fsync", full)
        with pytest.raises(StorageError, match="No space left"):
            local_copy(dataset)
    assert list((tmp_path / "datasets").iterdir()) == []
    assert local_copy(dataset).read_bytes() == SUMS_CSV
