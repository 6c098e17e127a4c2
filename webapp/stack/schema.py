"""Checking and migrating the database's tables for this version of Turnlens."""

import contextlib
from collections.abc import Callable, Iterable, Iterator
from typing import Any, Literal

from django.core.management import call_command
from django.core.management.commands.migrate import Command
from django.db import connection, transaction
from django.db.migrations.executor import MigrationExecutor
from django.db.migrations.loader import MigrationLoader

import turnlens
from rollouts.common.errors import Refusal
from webapp.stack import eprint

_LOCK = 0x7475726E

State = Literal["empty", "older", "current", "newer"]


def state() -> State:
    """Compare the applied migrations with this version's."""
    executor = MigrationExecutor(connection)
    loader = executor.loader
    if not loader.applied_migrations:
        return "empty"
    if has_later_migrations(loader.applied_migrations, loader):
        return "newer"
    return "older" if executor.migration_plan(loader.graph.leaf_nodes()) else "current"


def pending() -> list[tuple[str, str]]:
    """List the migrations of this version that have not been applied."""
    loader = MigrationLoader(connection)
    return sorted(loader.graph.nodes.keys() - loader.applied_migrations.keys())


def has_later_migrations(migrations: Iterable[tuple[str, str]], loader: MigrationLoader) -> bool:
    """Check whether any of these migrations is from a later version."""
    replaced = {key for one in loader.disk_migrations.values() for key in one.replaces}
    return bool(set(migrations) - loader.disk_migrations.keys() - replaced)


def check(found: State) -> None:
    """Refuse any state but the current one, and say what to do."""
    if found == "newer":
        raise Refusal(
            f"the database is from a later version of Turnlens than this, {turnlens.__version__}. "
            "Upgrade this machine, or restore the backup that was made before the upgrade"
        )
    if found != "current":
        how = "has not been set up" if found == "empty" else "is from an earlier version of Turnlens"
        raise Refusal(f"the database {how}; run `turnlens migrate`")


def migrate(before_upgrade: Callable[[], None]) -> None:
    """Apply the missing migrations. The caller must hold `locked`."""
    from webapp.apps.jobs.models import Worker

    if (found := state()) in ("current", "newer"):
        check(found)
        return
    # A first start that was cut short left some tables, and nothing in them to lose.
    if found == "older" and Worker._meta.db_table in connection.introspection.table_names():
        if hosts := sorted(set(Worker.objects.alive().values_list("host", flat=True))):
            raise Refusal(f"stop the workers on {', '.join(hosts)} first: the database has to be upgraded")
        before_upgrade()
    eprint("Migrating the database ...")
    with contextlib.ExitStack() as current:
        call_command(_Migrate(current), verbosity=0, skip_checks=True)


class _Migrate(Command):
    """Django's `migrate`, with each migration recorded in its own transaction.

    Django records one that adds an index only after its commit. Killed between the two, it would fail at
    every later start, on tables that exist already.
    """

    def __init__(self, current: contextlib.ExitStack) -> None:
        super().__init__()
        self._current = current

    def migration_progress_callback(self, action: str, migration: Any = None, fake: bool = False) -> None:
        if action == "apply_start" and migration.atomic:
            self._current.enter_context(transaction.atomic())
        elif action == "apply_success":
            self._current.close()


@contextlib.contextmanager
def locked() -> Iterator[None]:
    """Keep out any other command that would migrate or restore at the same time."""
    with connection.cursor() as cursor:
        cursor.execute("SELECT pg_advisory_lock(%s)", [_LOCK])
        yield
        cursor.execute("SELECT pg_advisory_unlock(%s)", [_LOCK])
