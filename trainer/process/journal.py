"""The record of a training that runs outside any queue. Its folder keeps it, and a server may be sent it.

Each start of the trainer is an attempt. In the folder's file, an attempt's header is followed by its entries.
"""

import codecs
from collections.abc import Iterator
from pathlib import Path
from typing import Annotated, Any, Literal, Self
from uuid import UUID

from pydantic import Field, JsonValue, ValidationError, model_validator
from pydantic_core import from_json

from rollouts.common.errors import FieldRefusal, Refusal
from rollouts.episode import Record
from rollouts.files import Problem
from rollouts.formats.batch import Moment, StepNumber
from rollouts.formats.groups import check_storable
from trainer.config.controls import ControlRecord
from trainer.process import events

VERSION = 1


class Attempt(Record):
    id: UUID
    resumed_from: StepNumber | None = None
    """The step of the run's own checkpoint that it went on from. None if it began at the run's start."""


class Header(Record):
    """The start of an attempt, with all that a server needs to know of the run."""

    type: Literal["attempt"] = "attempt"
    version: int = VERSION
    run: UUID
    name: str
    experiment: str = ""
    project: str = Field("", description="Its name or id.")
    config: dict[str, JsonValue]
    attempts: list[Attempt] = Field(min_length=1)
    """All so far, and this one last. A server that has missed some can still tell what was superseded."""
    parent: UUID | None = None
    fork_step: StepNumber | None = None
    """The step of the parent's checkpoint that the run began with."""
    place: str
    """The host and the output folder."""
    at: Moment


class GroupsWritten(Record):
    """Stands in the file for `GroupsScored`, whose groups are in a file of their own."""

    type: Literal["groups_written"] = "groups_written"
    ids: list[UUID]
    end: int
    """That file's length, with these groups."""


class ControlReceived(Record):
    """A control came from the server. It is kept so that a run can resume while the server is away."""

    type: Literal["control_received"] = "control_received"
    control: ControlRecord


class Cancelled(Record):
    type: Literal["cancelled"] = "cancelled"


Ending = events.Finished | events.Paused | events.Failed | Cancelled
Event = events.Event | GroupsWritten | ControlReceived | Cancelled


class Entry(Record):
    number: int = Field(ge=1, lt=2**62)
    """Rises within an attempt, with gaps. It is the same in the file and in what a server is sent."""
    at: Moment
    event: Annotated[Event, Field(discriminator="type")]

    @model_validator(mode="after")
    def _can_be_stored(self) -> Self:
        for name, value in self.event:
            if isinstance(value, int | float) and not 0 <= value < 2**63:
                raise ValueError(f"its {name} is negative, too large, or not a number")
        if isinstance(self.event, events.TurnsPlayed | events.GroupsScored):
            for group in self.event.groups:
                check_storable(group)
        return self


def check_version(version: Any, what: str) -> None:
    if isinstance(version, int) and version > VERSION:
        raise Refusal(f"{what} is in version {version}, and this Turnlens reads {VERSION}; upgrade Turnlens")


def read_journal(path: Path) -> Iterator[Header | Entry | Problem]:
    """Yield a journal's lines. A last line that a killed process left unfinished is passed over."""
    with path.open("rb") as file:
        for number, line in enumerate(file, 1):
            try:
                if text := line.removeprefix(codecs.BOM_UTF8).strip():
                    yield _parse(from_json(text), path)
            except ValidationError as error:
                yield Problem(f"{path.name}, line {number}", str(FieldRefusal.of(error))[:200])
            except ValueError:
                if line.endswith(b"\n"):
                    yield Problem(f"{path.name}, line {number}", "not valid JSON")


def _parse(record: Any, path: Path) -> Header | Entry:
    if isinstance(record, dict) and record.get("type") == "attempt":
        check_version(record.get("version"), path.name)
        return Header.model_validate(record)
    return Entry.model_validate(record)
