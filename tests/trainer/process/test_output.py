"""How a training goes on in its output folder."""

import json

import pytest

from rollouts.common.errors import Refusal
from tests.support.external import attempt_in
from trainer.config.controls import ControlRecord
from trainer.process import events
from trainer.process.journal import ControlReceived, Header, read_journal
from trainer.process.output import holds_a_training


def steps_in(path):
    return [json.loads(line)["step"] for line in path.read_text().splitlines()]


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def test_it_goes_on_from_the_last_recorded_checkpoint_and_sets_the_rest_aside(tmp_path):
    controls = [ControlRecord(number=n, kind="weight", name="tool_call", weight=n) for n in (1, 2, 3)]
    with attempt_in(tmp_path) as first:
        first.steps(1, 2)
        first.record(*(ControlReceived(control=one) for one in controls))
        first.record(events.ControlApplied(number=1, step=3), events.ControlRefused(number=2, cause="no"))
        first.steps(3)
        first.save(4)  # as if killed before it had read that step's events
    for name in ("events.jsonl", "groups.jsonl"):
        with (tmp_path / name).open("a") as file:
            file.write('{"half a li')
    with attempt_in(tmp_path, {"optimizer.micro_batch_tokens": 256, "steps": 8}) as second:
        assert second.header.run == first.header.run
        assert second.assignment.resume_from == tmp_path / "step-000002"
        assert [(one.number, one.step) for one in second.assignment.controls] == [(1, 3), (3, None)]
        assert second.folder.last_control == 3
        assert second.assignment.spent == 3 * 0.25
        second.steps(3, 4, 5)
    with attempt_in(tmp_path) as third:
        assert [one.resumed_from for one in third.header.attempts] == [None, 2, 4]
    assert steps_in(tmp_path / "groups.jsonl") == [1, 2, 3, 4]
    assert steps_in(tmp_path / "superseded.jsonl") == [3, 5]
    assert {type(line).__name__ for line in read_journal(tmp_path / "events.jsonl")} == {"Header", "Entry"}


def test_a_start_that_was_stopped_while_it_set_groups_aside_doubles_none(tmp_path):
    with attempt_in(tmp_path) as first:
        first.steps(1, 2, 3)
        first.end_step(first.start_step(4))
    third, fourth = (tmp_path / "groups.jsonl").read_bytes().splitlines(keepends=True)[2:]
    (tmp_path / "superseded.jsonl").write_bytes(third + fourth[:50])
    with attempt_in(tmp_path):
        assert steps_in(tmp_path / "groups.jsonl") == [1, 2]
        assert steps_in(tmp_path / "superseded.jsonl") == [3, 4]


def test_retention_counts_the_checkpoints_of_earlier_attempts(tmp_path):
    for steps in ((1, 2), (3, 4)):
        with attempt_in(tmp_path, {"checkpoints.keep": 1}) as played:
            played.steps(*steps)
    assert [one.name for one in tmp_path.glob("step-*")] == ["step-000004"]


@pytest.mark.parametrize(
    ("overrides", "resume", "cause"),
    [
        ({"seed": 7, "rewards.format": {}}, None, "another (seed, rewards.format|rewards.format, seed)"),
        ({}, None, "has done 6 steps"),
        ({"steps": 8}, "run/step-000002", "an earlier checkpoint"),
        ({"steps": 8}, "other/step-000002", "began with no checkpoint"),
    ],
)
def test_what_would_be_another_training_is_refused_and_changes_nothing(tmp_path, overrides, resume, cause):
    for name in ("run", "other"):
        with attempt_in(tmp_path / name) as played:
            played.steps(*range(1, 7))
            played.record(events.Finished(peak_memory_mb=1))
    before = contents(tmp_path)
    with (
        pytest.raises(Refusal, match=cause),
        attempt_in(tmp_path / "run", overrides, resume_from=resume and tmp_path / resume),
    ):
        pass
    assert contents(tmp_path) == before


def test_a_missing_checkpoint_is_refused_before_later_work_is_set_aside(tmp_path):
    with attempt_in(tmp_path) as played:
        played.steps(1, 2, 3)
    (tmp_path / "step-000002").rename(tmp_path / "moved")
    with pytest.raises(Refusal, match="step-000002 is not a checkpoint"), attempt_in(tmp_path):
        pass
    assert steps_in(tmp_path / "groups.jsonl") == [1, 2, 3]


def test_a_checkpoint_whose_line_is_damaged_is_not_deleted(tmp_path):
    with attempt_in(tmp_path) as played:
        played.steps(1, 2, 3, 4)
    journal = tmp_path / "events.jsonl"
    journal.write_bytes(journal.read_bytes().replace(b"step-000004", b"step-\0\0\0\0\0\0"))
    before = contents(tmp_path)
    with (
        pytest.raises(Refusal, match="not valid JSON, and no line records step-000004"),
        attempt_in(tmp_path),
    ):
        pass
    assert contents(tmp_path) == before


def test_a_start_that_trained_nothing_may_be_repeated_with_any_config(tmp_path):
    with attempt_in(tmp_path) as played:
        played.record(events.Failed(cause="no such model", refused=True))
    with attempt_in(tmp_path, {"seed": 7}) as played:
        assert played.header.config["seed"] == 7


def test_a_fork_names_its_parent_and_then_resumes_from_its_own_checkpoints(tmp_path):
    with attempt_in(tmp_path / "parent") as parent:
        parent.steps(1, 2)
    origin = tmp_path / "parent/step-000002"
    for steps, start in (((3,), origin), ((3, 4), origin), ((5,), tmp_path / "fork/step-000004")):
        with attempt_in(tmp_path / "fork", resume_from=origin) as fork:
            assert (fork.header.parent, fork.header.fork_step) == (parent.header.run, 2)
            assert fork.assignment.resume_from == start
            fork.steps(*steps)


def test_a_resume_from_its_own_last_checkpoint_still_goes_on_after_a_pause(tmp_path):
    with attempt_in(tmp_path) as played:
        played.steps(1, 2)
    with attempt_in(tmp_path, resume_from=tmp_path / "step-000002") as played:
        played.steps(3, 4)
        assignment, header = played.folder.begin()
    assert (assignment.resume_from, header.fork_step) == (tmp_path / "step-000004", None)


def test_one_process_at_a_time_writes_and_only_to_a_folder_of_its_own(tmp_path):
    with (
        attempt_in(tmp_path / "run"),
        pytest.raises(Refusal, match="is writing"),
        attempt_in(tmp_path / "run"),
    ):
        pass
    assert holds_a_training(tmp_path / "run")
    (tmp_path / "events.jsonl").write_text('{"someone": "else"}\n')
    assert not holds_a_training(tmp_path)


def test_a_journal_of_a_later_version_is_refused(tmp_path):
    version = Header.model_fields["version"].default + 1
    (tmp_path / "events.jsonl").write_text(json.dumps({"type": "attempt", "version": version}) + "\n")
    with pytest.raises(Refusal, match="upgrade Turnlens"):
        holds_a_training(tmp_path)
