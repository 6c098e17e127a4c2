"""The fuzzer's mutations, for parsers whose last step is the database, which `make fuzz` does without."""

import json
import random
import shutil
from contextlib import contextmanager, suppress

import pytest
from django.db import transaction

from rollouts.common.errors import Refusal
from tests.fuzz import seeds
from tests.fuzz.mutations import mutated
from tests.support.external import attempt_in
from tests.support.seeded import examples
from trainer.config.controls import ControlRecord
from trainer.process import events
from trainer.process.journal import ControlReceived
from webapp.apps.transfers.imports.importer import import_file

pytestmark = pytest.mark.slow


@contextmanager
def undone():
    with transaction.atomic():
        yield
        transaction.set_rollback(True)


def post_mutations(api, path, good):
    def post(body):
        with undone():
            return api.post(f"/api/v1/{path}", body, content_type="application/json")

    assert post(good).status_code == 200
    rng = random.Random(0)
    for _ in range(examples(10)):
        answer = post(body := mutated(good, [good], rng))
        assert answer.status_code < 500, body[:3000]


@pytest.fixture
def played(tmp_path):
    with attempt_in(tmp_path / "run") as attempt:
        attempt.record(
            events.Started(system={"device": "cpu"}),
            events.Progress(activity="Loading", done=1, total=2, seconds_left=3),
            ControlReceived(control=ControlRecord(number=1, kind="weight", name="tool_call", weight=2)),
            events.ControlApplied(number=1, step=2),
            events.ControlRefused(number=2, cause="no"),
        )
        attempt.steps(2)
        attempt.record(events.EvalDone(step=2, seconds=1, episodes=4, metrics={"success": 1}))
        attempt.record(events.Log(text="a"), events.Paused(cause="b"))
    return attempt


def test_a_terminal_runs_events_are_stored_or_refused(api, played):
    first, *rest = played.batches
    body = first | {"events": [one for batch in rest for one in batch.get("events", ())]}
    post_mutations(api, f"runs/{played.header.run}/events", json.dumps(body).encode())


def test_a_terminal_runs_folder_is_imported_or_refused(project, user, played):
    shutil.rmtree(played.folder.path / "step-000002")
    journal, rng = played.folder.path / "events.jsonl", random.Random(0)
    good = journal.read_bytes()
    for _ in range(examples(10)):
        journal.write_bytes(mutated(good, [good], rng))
        with undone(), suppress(Refusal):
            (run,) = import_file(project, user, played.folder.path)
            assert run.episodes.count() == 2


def test_logged_turns_are_stored_or_refused(api):
    body = json.loads(seeds.BATCHES[1]) | {"number": 1, "run": {"name": "a"}}
    post_mutations(api, f"runs/{seeds.ID}/batches", json.dumps(body).encode())
