"""The output folder of `turnlens train`: its checkpoints, groups and journal, and how to go on from them."""

import contextlib
import fcntl
import os
import shutil
import socket
import time
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace
from hashlib import sha256
from pathlib import Path
from typing import IO, Any
from uuid import UUID, uuid4

from rollouts.common.errors import Refusal
from rollouts.common.masking import mask_settings
from rollouts.episode import Record
from rollouts.files import Problem
from rollouts.formats.groups import GROUPS, JOURNAL, SUPERSEDED
from trainer.config import RunConfig
from trainer.config.controls import ControlRecord
from trainer.process import events
from trainer.process.journal import Attempt, ControlReceived, Entry, GroupsWritten, Header, read_journal
from trainer.process.manifest import read_manifest

MAY_CHANGE = (
    "steps",
    "checkpoints",
    "judging",
    "parallel",
    "vllm",
    "model.device",
    "optimizer.micro_batch_tokens",
    "sampling.parallel_episodes",
)
"""The settings that may differ when a training goes on in its folder. Any other change makes a new run."""


@dataclass
class _History:
    """What a journal says of the attempts so far."""

    header: Header | None = None
    checkpoint: events.CheckpointSaved | None = None
    """The newest that is recorded. One that is only on disk may be ahead of its step's episodes."""
    saved: set[str] = field(default_factory=set)
    groups_end: int = 0
    """The length that the file of groups had at the newest checkpoint."""
    controls: dict[int, ControlRecord] = field(default_factory=dict)
    last_control: int = 0
    spent: float = 0
    has_trained: bool = False
    has_finished: bool = False
    damaged: list[Problem] = field(default_factory=list)
    """The lines that could not be read. Any of them may have recorded a checkpoint."""

    @classmethod
    def read(cls, path: Path) -> "_History":
        history, written = cls(), 0
        for line in read_journal(path):
            if isinstance(line, Header):
                history.header, history.has_finished, written = line, False, history.groups_end
            if isinstance(line, Problem):
                history.damaged.append(line)
            match event := line.event if isinstance(line, Entry) else None:
                case GroupsWritten():
                    written = event.end
                case events.CheckpointSaved():
                    history.checkpoint, history.groups_end, history.has_trained = event, written, True
                    history.saved.add(event.path.name)
                case ControlReceived(control=control):
                    history.controls[control.number], history.last_control = control, control.number
                case events.ControlApplied() if event.number in history.controls:
                    history.controls[event.number].step = event.step
                case events.ControlRefused():
                    history.controls.pop(event.number, None)
                case events.Judged():
                    history.spent += sum(one.cost for one in event.tallies)
                case events.StepDone():
                    history.has_trained = True
                case events.Finished():
                    history.has_finished = True
        return history


class OutputFolder:
    """A training's folder, which one process at a time may write."""

    def __init__(self, path: Path, given: events.Assignment, naming: Mapping[str, str]) -> None:
        """Lock the folder. `naming` has the header's name, experiment and project, which may be empty."""
        self.path, self._given, self._naming = path, given, naming
        self.last_control = 0
        """The number of the last control that an earlier attempt received."""
        self._checkpoints: dict[int, Path] = {}
        self._journal = (path / JOURNAL).open("a+b")
        try:
            fcntl.flock(self._journal, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            self._journal.close()
            raise Refusal(f"--output: another `turnlens train` is writing to {path}") from None
        except OSError:
            pass  # some clusters' file systems have no locks
        self._groups = (path / GROUPS).open("a+b")

    def begin(self) -> tuple[events.Assignment, Header]:
        """Begin an attempt, from the newest checkpoint if there is one."""
        history = _History.read(self.path / JOURNAL)
        before, saved = history.header, history.checkpoint
        checkpoint = self.path / saved.path.name if saved else None
        self._drop_own_resume(checkpoint)
        given, origin = self._given, self._origin(history)
        self._check_continues(given.config, history)
        # This also refuses a checkpoint that is missing, before any later work is set aside.
        spent = read_manifest(checkpoint).spent if checkpoint else 0
        self._check_recorded(history)
        self._set_aside(history)
        naming = before.model_dump(include=set(self._naming)) if before else {"name": self.path.name}
        attempt = Attempt(id=uuid4(), resumed_from=saved and saved.step)
        header = Header(
            run=before.run if before else uuid4(),
            config=mask_settings(given.config.stored()),
            attempts=[*(before.attempts if before else ()), attempt],
            place=f"{socket.gethostname()}:{self.path}",
            at=time.time(),
            **origin | naming | {key: value for key, value in self._naming.items() if value},
        )
        self._append(header)
        os.fsync(self._journal.fileno())
        self.last_control = history.last_control
        self._checkpoints = {int(one.name.removeprefix("step-")): one for one in self._saved(history)}
        changes = {
            "output": self.path,
            "resume_from": checkpoint or given.resume_from,
            "controls": list(history.controls.values()),
            # The journal also counts what the judges cost in steps that were lost.
            "spent": max(spent, given.spent + history.spent),
        }
        return given.model_copy(update=changes), header

    def steps_done(self) -> int | None:
        """Return the step that `begin` would go on from, or None if all is done. Refuses what that would."""
        history, config = _History.read(self.path / JOURNAL), self._given.config
        self._origin(history)
        self._check_continues(config, replace(history, has_finished=False))
        step = history.checkpoint.step if history.checkpoint else 0
        return None if history.has_finished and step == config.steps else step

    def write(self, entry: Entry) -> None:
        """Keep an entry, and delete the checkpoints that it outdates. Turns and progress are not kept."""
        match event := entry.event:
            case events.TurnsPlayed() | events.Progress():
                pass
            case events.GroupsScored():
                lines = b"".join(map(_line, event.groups))
                end = self._groups.seek(0, os.SEEK_END) + len(lines)
                written = GroupsWritten(ids=[group.id for group in event.groups], end=end)
                self._append(entry.model_copy(update={"event": written}))
                self._groups.write(lines)
                self._groups.flush()
            case events.CheckpointSaved():
                os.fsync(self._groups.fileno())
                self._append(entry)
                os.fsync(self._journal.fileno())
                self._checkpoints[event.step] = event.path
                for step in self._given.config.checkpoints.expired(list(self._checkpoints)):
                    shutil.rmtree(self._checkpoints.pop(step), ignore_errors=True)
            case _:
                self._append(entry)

    def close(self) -> None:
        for file in (self._groups, self._journal):
            with contextlib.suppress(OSError):  # a full disk has been reported already
                file.close()

    def _append(self, record: Record) -> None:
        self._journal.write(_line(record))
        self._journal.flush()

    def _saved(self, history: _History) -> list[Path]:
        return [one for one in self.path.glob("step-*") if one.name in history.saved]

    def _drop_own_resume(self, newest: Path | None) -> None:
        """Take a --resume that names this folder's last checkpoint as not given: that is the default."""
        if (resume := self._given.resume_from) and resume.parent == self.path:
            if newest and resume.name < newest.name:
                raise Refusal("--resume: to go back to an earlier checkpoint, give a new folder as --output")
            self._given = self._given.model_copy(update={"resume_from": None, "spent": 0})

    def _origin(self, history: _History) -> dict[str, Any]:
        """Return the header's fields that say which other run's checkpoint this run began with."""
        resume = self._given.resume_from
        step = read_manifest(resume).step if resume else None
        if not ((before := history.header) and history.has_trained):
            return {"parent": resume and _run_in(resume.parent), "fork_step": step}
        if step != before.fork_step and (resume or not history.checkpoint):
            start = "no checkpoint" if before.fork_step is None else f"one of step {before.fork_step}"
            raise Refusal(f"--resume: the training in {self.path} began with {start}; change --output")
        return {"parent": before.parent, "fork_step": before.fork_step}

    def _check_continues(self, config: RunConfig, history: _History) -> None:
        if not (history.header and history.has_trained):
            return
        occupied, step = f"--output: {self.path} is not empty", history.checkpoint and history.checkpoint.step
        # Parsed again, so that a setting which a later release has added does not count as a change.
        before, now = (
            mask_settings(one.stored()) for one in (RunConfig.parse(history.header.config), config)
        )
        if changed := list(_changes(before, now)):
            advice = "To go on with that change, give its checkpoint as --resume, and a new folder"
            raise Refusal(f"{occupied}: it holds a training with another {', '.join(changed)}. {advice}")
        if config.steps < (step or 0) + history.has_finished:
            raise Refusal(f"{occupied}: its training has done {step} steps. Raise steps, or choose another")

    def _check_recorded(self, history: _History) -> None:
        """Refuse to clear away a whole checkpoint that the journal may lack only because it is damaged."""
        whole = (one.name for one in self.path.glob("step-[0-9]*") if not one.suffix)
        if history.damaged and (unrecorded := set(whole) - history.saved):
            advice = "Mend that line, or give the checkpoint as --resume with a new --output, or move it away"
            raise Refusal(f"--output: {history.damaged[-1]}, and no line records {max(unrecorded)}. {advice}")

    def _set_aside(self, history: _History) -> None:
        """Clear away what came after the newest checkpoint. Its groups move to a file of their own."""
        for folder in set(self.path.glob("step-[0-9]*")).difference(self._saved(history)):
            shutil.rmtree(folder, ignore_errors=True)
        for file in (self._journal, self._groups):
            _drop_unfinished_line(file)
        if self._groups.seek(0, os.SEEK_END) > history.groups_end:
            self._groups.seek(history.groups_end)
            with (self.path / SUPERSEDED).open("a+b") as superseded:
                _drop_unfinished_line(superseded)
                # A start that was killed here, or found the disk full, has moved some of them already.
                superseded.seek(0)
                moved = {sha256(line).digest() for line in superseded}
                superseded.writelines(line for line in self._groups if sha256(line).digest() not in moved)
                superseded.flush()
                os.fsync(superseded.fileno())
            self._groups.truncate(history.groups_end)


def holds_a_training(folder: Path) -> bool:
    """Tell whether `turnlens train` has begun in a folder, even if it was killed before its first line."""
    journal = folder / JOURNAL
    is_blank = journal.is_file() and not any(one.stat().st_size for one in folder.iterdir())
    return is_blank or _run_in(folder) is not None


def _run_in(folder: Path) -> UUID | None:
    with contextlib.suppress(OSError):
        if isinstance(first := next(read_journal(folder / JOURNAL), None), Header):
            return first.run
    return None


def _changes(before: Any, now: Any, key: str = "") -> Iterator[str]:
    if key in MAY_CHANGE or before == now:
        return
    if not (isinstance(before, dict) and isinstance(now, dict)):
        yield key
        return
    for name in before | now:
        yield from _changes(before.get(name), now.get(name), f"{key}.{name}".lstrip("."))


def _line(record: Record) -> bytes:
    return record.model_dump_json().encode() + b"\n"


def _drop_unfinished_line(file: IO[bytes]) -> None:
    end = file.seek(0, os.SEEK_END)
    while end:
        start = file.seek(max(end - 2**16, 0))
        if (newline := file.read(end - start).rfind(b"\n")) >= 0:
            file.truncate(start + newline + 1)
            return
        end = start
    file.truncate(0)
