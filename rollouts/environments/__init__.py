"""An environment supplies tasks, the prompt and tools for each, and the ground truth of how it went."""

from abc import abstractmethod
from collections.abc import Mapping, Sequence
from typing import Protocol

from rollouts.datasets.table import Table
from rollouts.episode import Episode, Message, Split, Task
from rollouts.rewards import Grade
from rollouts.settings import Settings
from rollouts.tools import Tool


class Environment(Protocol):
    final_tags: Sequence[str]
    """Tags that wrap a final answer. Closing one ends the turn, and none is taken for a tool."""

    def tasks(self, split: Split) -> Sequence[Task]: ...

    def opening(self, task: Task) -> list[Message]: ...

    def tools(self, task: Task) -> Sequence[Tool]:
        """Asked for once per episode, so tools may keep that episode's state."""

    def metrics(self, task: Task, episode: Episode) -> Mapping[str, Grade]:
        """Ground truth that no reward weight affects. It should include `success`."""


class EnvironmentSettings(Settings):
    """What an entry point names. Its fields appear in the launch form."""

    name: str

    @abstractmethod
    def build(self, tables: Mapping[str, Table]) -> Environment:
        """Make the environment from the table of each dataset field, or raise `FieldRefusal`.

        This also runs in the web server to check a launch, so leave slow work until it is needed.
        """
