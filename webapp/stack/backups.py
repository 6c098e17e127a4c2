"""Backing up a running site, and restoring a backup."""

import contextlib
import os
import shutil
import tempfile
from collections.abc import Iterator
from datetime import UTC, datetime
from pathlib import Path

from django.conf import settings
from django.db import connection, transaction
from django.db.migrations.loader import MigrationLoader
from django.db.migrations.recorder import MigrationRecorder
from django.db.models import Q
from pydantic import BaseModel, ValidationError

import turnlens
from rollouts.common.errors import Refusal
from rollouts.common.home import home
from webapp.apps.accounts.models import User
from webapp.apps.jobs.models import ENDED, Status
from webapp.apps.operations import site
from webapp.apps.runs.checkpoints import key_of, origin_of
from webapp.apps.runs.models import Checkpoint, Run
from webapp.apps.transfers.models import Upload
from webapp.common.storage import Storage, StorageError, storage
from webapp.stack import archive, eprint, schema


def back_up(folder: Path, *, with_storage: bool) -> archive.Manifest:
    """Write a backup to a new folder, which gets its name only once it is complete."""
    if folder.exists():
        raise Refusal(f"{folder} exists already; name a new folder")
    try:
        folder.parent.mkdir(parents=True, exist_ok=True)
        # Private, since it holds every transcript and perhaps the secret key.
        with tempfile.TemporaryDirectory(prefix=f"{folder.name}.partial-", dir=folder.parent) as draft:
            manifest = _write(Path(draft).resolve(), with_storage)
            Path(draft).rename(folder)
    except OSError as error:
        raise Refusal(f"cannot write {folder}: {error.strerror or error}") from error
    return manifest


class _Upgrade(BaseModel):
    """The last upgrade that was begun. It is a comment on the table of migrations, which no backup holds."""

    backup: Path
    migrations: set[tuple[str, str]]


def back_up_before_upgrade() -> None:
    """Back up the database, unless it is half-way through an upgrade that has its backup.

    No release can restore or use a database in that state, so nothing has been stored since.
    """
    pending = set(schema.pending())
    with connection.cursor() as cursor:
        cursor.execute("SELECT obj_description('django_migrations'::regclass, 'pg_class')")
        with contextlib.suppress(ValidationError):
            begun = _Upgrade.model_validate_json(cursor.fetchone()[0] or "")
            if begun.migrations & pending and begun.migrations - pending and begun.backup.is_dir():
                eprint(f"Going on with an upgrade that was stopped. Its backup is {begun.backup}.")
                return
        upgrade = _Upgrade(backup=_back_up_before("upgrade"), migrations=pending)
        cursor.execute("COMMENT ON TABLE django_migrations IS %s", [upgrade.model_dump_json()])


def _back_up_before(change: str) -> Path:
    """Back up the database alone, since neither an upgrade nor a restore deletes anything in storage."""
    (backups := home() / "backups").mkdir(mode=0o700, exist_ok=True)
    # The caller holds the schema's lock, so these were left by a command that was killed.
    for draft in backups.glob("before-*.partial-*"):
        shutil.rmtree(draft, ignore_errors=True)
    folder = backups / f"before-{change}-{datetime.now(UTC):%Y%m%d-%H%M%S}"
    eprint(f"Backing up the database to {folder} ...")
    back_up(folder, with_storage=False)
    return folder


def _write(folder: Path, with_storage: bool) -> archive.Manifest:
    with transaction.atomic(), connection.cursor() as cursor:
        cursor.execute("SET TRANSACTION ISOLATION LEVEL REPEATABLE READ READ ONLY")
        cursor.execute("SELECT pg_export_snapshot()")
        snapshot, migrations = cursor.fetchone()[0], list(MigrationRecorder(connection).applied_migrations())
        # The files first: a run that keeps only its newest checkpoints may soon delete these.
        for key in _keys_in_use() if with_storage else ():
            _copy_out(key, Storage(str(folder / archive.STORAGE)))
        archive.dump(folder / archive.DUMP, snapshot)
    _copy_settings(folder)
    manifest = archive.Manifest(
        turnlens=turnlens.__version__,
        postgres=archive.server_major(),
        made_at=datetime.now(UTC),
        migrations=sorted(migrations),
        files=archive.digests(folder),
    )
    Storage(str(folder)).write(archive.MANIFEST, [manifest.model_dump_json(indent=1).encode()])
    return manifest


def _keys_in_use() -> Iterator[str]:
    """Yield the storage keys that rows refer to. Read single columns, which an earlier version has too."""
    for job_id in Upload.objects.exclude(job__status__in=ENDED).values_list("job", flat=True):
        yield Upload(job_id=job_id).key
    for run_id, path in Checkpoint.objects.order_by("-created_at").values_list("run", "path"):
        yield key_of(Checkpoint(run_id=run_id, path=path))
    unfinished = Q(kind=Run.Kind.EVALUATION) & ~Q(status=Status.FINISHED)
    forks = Run.objects.filter(
        Q(kind=Run.Kind.TRAINING) | unfinished, fork_step__isnull=False, provenance=None
    )
    for run_id in forks.values_list("id", flat=True):
        yield origin_of(Run(id=run_id))


def _copy_out(key: str, copy: Storage) -> None:
    files = storage()
    try:
        count = files.copy_to(copy, key)
    except StorageError as error:
        if not isinstance(error.__cause__, FileNotFoundError):
            raise
        count = 0
    if not count or not files.exists(key):
        copy.discard(key)
        eprint(f"Left out {files.address(key)}, which has been deleted.")


def _copy_settings(folder: Path) -> None:
    """Copy the plug-ins and a generated secret key. A key from the environment is its owner's to keep."""
    generated = home() / archive.SECRET_KEY
    if generated.exists() and generated.read_text().strip() == settings.SECRET_KEY:
        shutil.copy(generated, folder)
    if (home() / archive.PLUGINS).is_dir():
        ignored = shutil.ignore_patterns("__pycache__", ".*")
        shutil.copytree(home() / archive.PLUGINS, folder / archive.PLUGINS, ignore=ignored)


@schema.locked()
def restore(folder: Path, manifest: archive.Manifest, *, replace: bool, with_key: bool) -> None:
    """Put a verified backup back. With `with_key`, its secret key becomes this machine's."""
    _check_restorable(manifest)
    if _holds_data():
        if not replace:
            raise Refusal("the database is not empty. With --replace it is backed up, and then replaced")
        _back_up_before("restore")
    backup, own = Storage(str(folder.resolve())), Storage(str(home()))
    for name in manifest.files:
        part, _, rest = name.partition("/")
        if part == archive.STORAGE:
            storage().write(rest, backup.chunks(name))
        elif part == archive.PLUGINS and not own.exists(name):
            own.write(name, backup.chunks(name))
    archive.restore(folder.resolve() / archive.DUMP)
    if with_key and archive.SECRET_KEY in manifest.files:
        own.write(archive.SECRET_KEY, backup.chunks(archive.SECRET_KEY))
        key = (home() / archive.SECRET_KEY).read_text().strip()
        settings.SECRET_KEY = os.environ["TURNLENS_SECRET_KEY"] = key
    eprint(f"Restored the backup of {manifest.made_at:%Y-%m-%d %H:%M} UTC.")
    site.mark_storage()
    if site.has_another_key():
        eprint(f"The backup was made under another secret key. {site.WRONG_KEY}.")


def _check_restorable(manifest: archive.Manifest) -> None:
    if schema.has_later_migrations(manifest.migrations, MigrationLoader(None)):
        raise Refusal(f"the backup is from a later version of Turnlens, {manifest.turnlens}; upgrade first")
    if manifest.postgres > (major := archive.server_major()):
        raise Refusal(f"the backup is from Postgres {manifest.postgres}, and this server is only {major}")
    with connection.cursor() as cursor:
        cursor.execute(
            "SELECT FROM pg_stat_activity WHERE datname = current_database() AND pid <> pg_backend_pid() "
            "AND backend_type = 'client backend'"
        )
        if cursor.rowcount:
            raise Refusal("something else is using the database; stop the web server and every worker first")


def _holds_data() -> bool:
    """Check for a user, without whom nothing can be stored, or for another program's tables."""
    tables = connection.introspection.table_names()
    return User.objects.exists() if User._meta.db_table in tables else bool(tables)
