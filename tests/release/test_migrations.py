"""What migrations may import, and when an upgrade backs up. `test_stored.py` runs them on real data."""

import ast
import sys
from pathlib import Path

import pytest

from webapp.stack import backups

MIGRATIONS = sorted(Path(__file__).parents[2].glob("webapp/apps/*/migrations/0*.py"))
LASTING = {*sys.stdlib_module_names, "django", "cryptography"}


def imports_of(path):
    for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
        if isinstance(node, ast.Import):
            yield from (one.name for one in node.names)
        elif isinstance(node, ast.ImportFrom):
            yield "." * node.level + (node.module or "")


def test_migrations_reach_todays_code_through_one_module():
    """A released migration is never edited, so what it imports can never move."""
    ours = {one for path in MIGRATIONS for one in imports_of(path) if one.partition(".")[0] not in LASTING}
    assert ours == {"webapp.common.migrating"}


@pytest.mark.parametrize(
    ("pending", "is_deleted", "backs_up_again"),
    [
        pytest.param("b", False, False, id="it was stopped half-way"),
        pytest.param("bc", False, False, id="a later release goes on with it"),
        pytest.param("b", True, True, id="its backup was deleted"),
        pytest.param("ab", False, True, id="nothing was migrated, so the old release may have run since"),
        pytest.param("c", False, True, id="it ended, and this is the next"),
    ],
)
def test_an_upgrade_keeps_to_its_first_backup(db, monkeypatch, tmp_path, pending, is_deleted, backs_up_again):
    made = []

    def back_up(change):
        made.append(tmp_path / str(len(made)))
        made[-1].mkdir()
        return made[-1]

    def start(names):
        monkeypatch.setattr("webapp.stack.schema.pending", lambda: [("runs", name) for name in names])
        backups.back_up_before_upgrade()

    monkeypatch.setattr(backups, "_back_up_before", back_up)
    start("ab")
    if is_deleted:
        made[0].rmdir()
    start(pending)
    assert len(made) == 1 + backs_up_again
