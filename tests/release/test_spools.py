"""What each release's client and trainer left on disk, with their server away, reaches today's server."""

import json
import shutil
from argparse import Namespace

import pytest

from tests.release.make import STORED
from tests.turnlens.conftest import project, server, token  # noqa: F401
from turnlens.sync import sync
from webapp.apps.runs.models import Run


@pytest.mark.parametrize("folder", sorted(STORED.iterdir()), ids=lambda folder: folder.name)
def test_its_spools_are_sent(folder, server, token, project, monkeypatch, tmp_path):  # noqa: F811
    Run.objects.filter(name="unsent").delete()  # every release logged under this key
    monkeypatch.setenv("TURNLENS_HOME", str(tmp_path))
    shutil.copytree(folder / "spool", tmp_path / "spool")
    sync(Namespace(url=server))
    assert list((tmp_path / "spool").iterdir()) == []
    logged = project.runs.get(name="unsent")
    assert (logged.status, logged.episode_count, logged.provenance.about) == ("finished", 8, {"lr": 1e-6})
    assert [step.metrics["reward"] for step in logged.steps.order_by("number")] == [1.5, 3]
    if (folder / "output" / "events.jsonl").exists():
        lines = (folder / "output" / "groups.jsonl").read_text().splitlines()
        played = sum(len(json.loads(line)["episodes"]) for line in lines)
        trained = project.runs.exclude(id=logged.id).get()
        assert (trained.status, trained.step, trained.episode_count) == ("finished", 2, played)
