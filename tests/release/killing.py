"""Kills a real upgrade at a chosen statement, which a lock on its table keeps waiting."""

import os
import signal
import subprocess
import tempfile
from dataclasses import dataclass

import psycopg

from tests.support.stack import TURNLENS, environment, eventually

_BLOCKED = """
SELECT pid FROM pg_stat_activity WHERE backend_type = 'client backend' AND %s = ANY(pg_blocking_pids(pid))
"""


@dataclass(frozen=True)
class Point:
    table: str
    statement: str
    """Part of its text."""
    passes: int = 0
    """How many such statements run first."""
    lock: str = "SHARE"


IN_THE_BACKUP = Point("transcripts_turn", "LOCK TABLE", lock="ACCESS EXCLUSIVE")


def before_recording(app, migration):
    """The point at which a migration has done all of its work."""
    return Point("django_migrations", f"VALUES ('{app}', '{migration}'")


def kill_at(point, home, url, *arguments):
    """Run `turnlens` up to that point, and kill it with SIGKILL. Its statement never runs."""
    lock = f"BEGIN; LOCK TABLE {point.table} IN {point.lock} MODE"
    with (
        psycopg.connect(url, autocommit=True) as holder,
        psycopg.connect(url, autocommit=True) as watcher,
        tempfile.TemporaryFile() as log,
    ):
        holder.execute(lock)
        options = {"env": environment(home), "stdout": log, "stderr": log, "start_new_session": True}
        process, left = subprocess.Popen([TURNLENS, *arguments], **options), point.passes

        def blocked():
            assert process.poll() is None, f"it ended before {point}: {os.pread(log.fileno(), 9999, 0)}"
            return watcher.execute(_BLOCKED, [holder.info.backend_pid]).fetchone()

        try:
            while True:
                backend = eventually(blocked)
                (text,) = watcher.execute("SELECT query FROM pg_stat_activity WHERE pid = %s", backend)
                if (left := left - (point.statement in text[0])) < 0:
                    break
                # Locks are granted in turn, so this lets one transaction through.
                holder.execute(f"COMMIT; {lock}")
        finally:
            if process.poll() is None:
                os.killpg(process.pid, signal.SIGKILL)
            process.wait()
        watcher.execute("SELECT pg_terminate_backend(%s, 60000)", backend)
