"""Migrates the old release's data folder, killing every migration, and a copy of it in one go."""

import subprocess
import time

import psutil
import psycopg

from tests.release.comparing import REBUILT, changed_columns, column_digests
from tests.release.installs import TODAY
from tests.release.killing import IN_THE_BACKUP, Point, before_recording, kill_at
from tests.release.upgrade.using import write_chats
from tests.support.stack import scratch_home
from webapp.stack.archive import verify
from webapp.stack.postgres import Postgres

MEANT_TO_CHANGE = (
    # The secret is masked, and the annotation after it moves.
    *("transcripts_turn.text", "transcripts_opening.messages", "transcripts_opening.request"),
    *("transcripts_task.prompt", "review_annotation.start"),
    # The dataset is stored again, as UTF-8.
    *("datasets_dataset.sha256", "datasets_dataset.size", "datasets_chunk.*"),
    # An evaluation has its own kind of job.
    "jobs_job.kind",
)
DIFFER_EACH_TIME = (
    "django_migrations.*",
    "auth_permission.*",
    "django_content_type.*",
    "kombu_*",
    "datasets_chunk.*",
    "transcripts_change.*",
    "transfers_sender.behind_until",
)
"""The columns that hold the time of the upgrade, or whose rows get new ids after a rollback."""
HALF_WAY = {
    "0003_mask_searched_text": [Point("transcripts_opening", 'UPDATE "transcripts_opening"')],
    "0006_name_stored_calls": [Point("transcripts_toolcall", "SET command = named", passes=1)],
}
"""By migration, the points at which it has changed some of its rows."""


def applied(url):
    """Each migration's app and name, in order, with the seconds since the one before it."""
    seconds = "extract(epoch FROM applied - lag(applied) OVER (ORDER BY id))"
    with psycopg.connect(url) as database:
        return database.execute(f"SELECT app, name, {seconds} FROM django_migrations ORDER BY id").fetchall()


def upgrade_with_kills(old, home, report):
    with scratch_home() as copy:
        subprocess.run(["cp", "-a", f"{home}/.", copy], check=True)
        with Postgres(home).in_use() as server, Postgres(copy).in_use() as other:
            before, known = column_digests(server.url), len(applied(server.url))
            TODAY.turnlens("migrate", home=copy)
            in_one_go, points = column_digests(other.url), [IN_THE_BACKUP]
            for app, name, _ in applied(other.url)[known:]:
                points += [*HALF_WAY.get(name, ()), before_recording(app, name)]
            for point in points:
                kill_at(point, home, server.url, "up", "--port", "0")
            TODAY.turnlens("migrate", home=home)
            after, backups = column_digests(server.url), sorted((home / "backups").iterdir())
            old.turnlens("restore", "--replace", backups[-1], home=copy)
            gone_back = column_digests(other.url)
            old.turnlens("token", home=copy)
    changed = changed_columns(before, after, REBUILT + MEANT_TO_CHANGE)
    report.nothing(f"of {len(before)} stored columns, changed by accident", changed)
    differing = changed_columns(in_one_go, after, DIFFER_EACH_TIME)
    report.nothing(f"after {len(points)} kills, columns unlike an upgrade in one go", differing)
    half_way = [one.name for one in backups if ".partial" in one.name or len(verify(one).migrations) != known]
    report.nothing("backups that are unfinished, or of a half-migrated database", half_way)
    report.nothing(
        "columns that going back does not restore", changed_columns(before, gone_back, ["kombu_*"])
    )


def time_the_upgrade(old, episodes, report):
    with scratch_home() as home, Postgres(home).in_use() as server:
        write_chats(home / "chats.jsonl", episodes)
        old.turnlens("import", "chats.jsonl", home=home)
        known, began, used = len(applied(server.url)), time.monotonic(), _processor_seconds(home)
        TODAY.turnlens("migrate", home=home)
        whole, seconds = time.monotonic() - began, applied(server.url)[known + 1 :]
        used = _processor_seconds(home) - used
    report.note(f"`turnlens migrate` on {episodes:,} episodes of six turns and 6 KB", f"{whole:.0f} s")
    report.note("  processor time, with Postgres's", f"{used:.0f} s")
    report.note("  its start and its backup", f"{whole - float(sum(one[2] for one in seconds)):.1f} s")
    for app, name, taken in sorted(seconds, key=lambda one: -one[2])[:4]:
        report.note(f"  {app}.{name}", f"{taken:.1f} s")


def _processor_seconds(home):
    """Of the commands and of the database's sessions that have ended."""
    postgres = psutil.Process(int((home / "postgres/data/postmaster.pid").read_text().split()[0]))
    return sum(sum(one.cpu_times()[2:4]) for one in (psutil.Process(), postgres))
