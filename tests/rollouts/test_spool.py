"""What a client leaves on disk."""

import errno
import json
from argparse import Namespace
from pathlib import Path
from uuid import uuid4

import pytest

from rollouts.errors import Refusal
from rollouts.sending.spool import Address, Spool, Waiting
from webapp.commands.sync import sync


@pytest.fixture
def spool(monkeypatch, tmp_path):
    monkeypatch.setenv("TURNLENS_HOME", str(tmp_path))
    monkeypatch.delenv("TURNLENS_TOKEN", raising=False)
    return Spool.of_sender(uuid4(), Address(url="", run=uuid4()))


def files_of(spool):
    return {path.name: path.read_bytes() for path in spool.folder.glob("*.json")}


def test_its_layout_on_disk(spool):
    spool.add(Waiting(1, 8), b"{}")
    spool.release()
    files = files_of(spool)
    assert json.loads(files.pop("address.json")) == {"version": 1, "url": "", "run": str(spool.address.run)}
    assert files == {"000000000001-8.json": b"{}"}


def test_one_of_a_later_version_is_named_and_left_alone(spool):
    spool.add(Waiting(1, 0), b"{}")
    spool.release()
    spool.address.version = 2
    (spool.folder / "address.json").write_text(spool.address.model_dump_json())
    before = files_of(spool)
    assert list(Spool.abandoned()) == []
    with pytest.raises(Refusal, match=f"a newer Turnlens wrote .*{spool.folder.name}"):
        sync(Namespace(url=None))
    assert files_of(spool) == before


def test_a_disk_that_was_full_at_first_does_not_hide_later_batches(spool, monkeypatch):
    def full(path, data):
        path.touch()
        raise OSError(errno.ENOSPC, "No space left on device")

    with monkeypatch.context() as disk:
        disk.setattr(Path, "write_bytes", full)
        disk.setattr(Path, "write_text", full)
        assert spool.add(Waiting(1, 0), b"{}").errno == errno.ENOSPC
    assert spool.add(Waiting(2, 4), b"{}") is None
    spool.release()
    (found,) = Spool.abandoned()
    found.release()
    assert (found.address, list(found.waiting)) == (spool.address, [Waiting(2, 4)])
