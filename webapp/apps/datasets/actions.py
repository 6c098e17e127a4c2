"""Stores and reads a project's datasets."""

import hashlib
from collections.abc import Iterable
from pathlib import Path, PurePath

from django.core.files.uploadedfile import UploadedFile
from django.db import transaction

from rollouts import plugins
from rollouts.common.errors import Refusal
from rollouts.common.home import home
from rollouts.datasets import hub
from rollouts.files.limits import TABLE_BYTES
from rollouts.files.table import Table
from rollouts.files.table_reader import read_table
from webapp.apps.accounts.access import lock_project
from webapp.apps.accounts.models import Project, User
from webapp.apps.audit.models import record
from webapp.apps.datasets.models import Chunk, Dataset
from webapp.apps.datasets.preview import sample_of
from webapp.common.cleaning import clean_json, clean_text
from webapp.common.storage import Storage

_CHUNK_BYTES = 4 * 2**20


def upload(project: Project, author: User, file: "UploadedFile[bytes]") -> Dataset:
    """Store an uploaded file as a dataset of the project."""
    name = clean_text(file.name or "upload").encode()[-150:].decode(errors="ignore")
    return _store(project, author, name.replace(":", "-"), file.read(TABLE_BYTES + 1))


def import_from_hub(project: Project, author: User, name: str) -> Dataset:
    """Store a copy of a hub dataset, so that runs train on the same rows when the hub's changes."""
    return _store(project, author, name, hub.download(name).read_bytes())


def import_missing(project: Project, author: User, names: Iterable[str]) -> None:
    """Import those of the named hub datasets that the project does not have yet."""
    for name in filter(hub.is_on_hub, names):
        if not project.datasets.filter(name=name).exists():
            import_from_hub(project, author, name)


def _store(project: Project, author: User, name: str, data: bytes) -> Dataset:
    """Store a file, unless it is there. Other content under a taken name gets its hash in the name."""
    table, digest = read_table(name, data), hashlib.sha256(data).hexdigest()
    fields = {"size": len(data), "rows": len(table.rows), "author": author}
    fields |= {"columns": clean_json(table.columns), "sample": sample_of(table)}
    fields["left_out"] = clean_json(table.left_out)
    with transaction.atomic():
        lock_project(project.id)
        taken = project.datasets.filter(name=name).exclude(sha256=digest).exists()
        if taken or name in plugins.names("dataset"):
            stem = name.removesuffix(suffix := PurePath(name).suffix)
            name = f"{stem}-{digest[:8]}{suffix}"
        dataset, created = project.datasets.get_or_create(name=name, sha256=digest, defaults=fields)
        if created:
            record(project.id, author, "added", f"dataset {name}", detail=f"{len(table.rows):,} rows")
            for index, start in enumerate(range(0, len(data), _CHUNK_BYTES)):
                Chunk.objects.create(dataset=dataset, index=index, data=data[start : start + _CHUNK_BYTES])
    return dataset


def dataset_names(project: Project) -> list[str]:
    return [*project.datasets.values_list("name", flat=True), *plugins.names("dataset")]


def read_dataset(project: Project, name: str) -> Table:
    """Read an uploaded or built-in dataset. A name is never taken for a path."""
    if dataset := project.datasets.filter(name=clean_text(name)).first():
        return read_table(dataset.name, dataset.content())
    if name not in plugins.names("dataset"):
        raise Refusal(
            f"unknown dataset {name!r}; upload it, or choose from {', '.join(dataset_names(project))}"
        )
    table: Table = plugins.load("dataset", name)()
    return table


def local_copy(dataset: Dataset) -> Path:
    """Return the path of the dataset's file on this worker, writing it on first use."""
    path = home() / "datasets" / dataset.sha256
    if not path.exists():
        Storage(str(path.parent)).write(path.name, [dataset.content()])
    return path
