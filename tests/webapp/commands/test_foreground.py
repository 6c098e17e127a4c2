import errno

import pytest

from rollouts.common.errors import Refusal
from tests.support.records import tiny_config
from trainer.process.events import Assignment
from trainer.process.reporter import Server
from webapp.commands.foreground import train_in


def test_a_start_on_a_full_disk_is_not_sent_away_from_its_checkpoints(tmp_path, monkeypatch):
    def full(descriptor):
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr("os.fsync", full)
    assignment = Assignment(config=tiny_config(), output=tmp_path)
    with pytest.raises(Refusal, match="make room, and start it again with this --output"):
        train_in(tmp_path, assignment, {}, Server("", ""), as_json=False)
