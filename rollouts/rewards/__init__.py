"""A reward grades a finished episode from its transcript and its task's grading data alone."""

from abc import abstractmethod
from collections.abc import Iterable
from dataclasses import dataclass
from typing import ClassVar

from pydantic import Field

from rollouts.episode import Episode, Task
from rollouts.settings import Settings


@dataclass(frozen=True)
class Grade:
    value: float
    reason: str = ""
    turn: int | None = None
    """The turn that earned it; None for the episode's outcome."""


class Reward(Settings):
    version: ClassVar[int] = 1
    """Raised whenever the same episode would get another grade."""

    weight: float = Field(1.0, ge=-1e6, le=1e6)
    """What a grade of 1 pays."""

    @abstractmethod
    def grade(self, task: Task, episode: Episode) -> Iterable[Grade]:
        """Any number of grades, at most one per turn and one for the outcome."""
