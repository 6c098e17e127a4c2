"""An environment supplies tasks, the prompt and tools for each, and the ground truth of how it went."""

from abc import abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import ClassVar, Self

from pydantic import JsonValue, PrivateAttr

from rollouts.datasets.table import Table
from rollouts.dialects import Request
from rollouts.environment_servers import Connection, EnvironmentServer
from rollouts.episode import Episode, Message, Split, StopReason, Task, ToolDefinition, Turn
from rollouts.errors import FieldRefusal, Refusal, blame
from rollouts.mcp_servers import McpServer
from rollouts.rewards import Grade
from rollouts.settings import Plugin, columns_of
from rollouts.tools import Tool, ToolLike, Toolset, by_name


@dataclass(frozen=True)
class Observation:
    text: str
    """Shown to the policy as a user's message."""
    done: bool = False


class Scene:
    """What belongs to one episode. Subclass it where something must be recorded or freed at the end.

    One may be made only to list its tools, so it should take nothing costly before `start` or a call.
    """

    def tools(self) -> Sequence[ToolLike]:
        return ()

    def start(self) -> str | None:
        """Called before the first turn. Any text takes the place of the task's prompt in the opening."""
        return None

    def reply(self, text: str) -> Observation | None:
        """Answers a turn that called no tool. With None, that turn was the last.

        An exception here or in `start` ends the episode with no score, so answer a bad action in words.
        """
        return None

    def finish(self) -> Mapping[str, JsonValue]:
        """Called once the episode is over. The result is stored as its `state`, for rewards to read."""
        return {}


class OutsideLoop(Scene):
    """A scene whose other side runs the tools and decides when the episode ends, so it takes whole turns."""

    @abstractmethod
    def begin(self) -> tuple[list[Message], list[ToolDefinition]]:
        """The opening and the tools, in place of the environment's."""

    @abstractmethod
    def step(self, turn: Turn, requests: Sequence[Request], cut_off: bool) -> StopReason | None:
        """Gives the turn its results and replies, and says why it was the last, if it was."""


@dataclass(frozen=True)
class Extras:
    """What a run adds to its environment."""

    toolsets: Mapping[str, Toolset] = field(default_factory=dict)
    mcp_servers: Mapping[str, McpServer] = field(default_factory=dict)
    environment_servers: Mapping[str, EnvironmentServer] = field(default_factory=dict)


class Environment(Plugin):
    plugin_kind: ClassVar[str] = "environment"
    final_tags: ClassVar[Sequence[str]] = ()
    """Tags that wrap a final answer. Closing one ends the turn, and none is taken for a tool."""
    usual_rewards: ClassVar[Mapping[str, float]] = {}
    """With their weights: those that the launch form switches on when this environment is chosen."""
    concurrent: ClassVar[bool] = False
    """Whether the tools of different episodes should run at once, on threads. With vLLM they always do."""

    name: str = ""
    columns: dict[str, dict[str, str]] = {}
    """For a dataset field, which of the file's columns to read as each of the environment's."""

    _extras: Extras = PrivateAttr(default_factory=Extras)

    def load(self, tables: Mapping[str, Table]) -> None:
        """Read the table of each dataset field that is set, into attributes that begin with `_`.

        This also runs in the web server to check a launch, so leave slow work to `open`.
        """

    def open(self) -> None:
        """Called once where episodes are played, before the model is loaded."""

    @abstractmethod
    def tasks(self, split: Split) -> Sequence[Task]:
        """Those to train on, or the held-out ones. Always the same, in the same order."""

    def opening(self, task: Task) -> list[Message]:
        return [Message(role="user", content=task.prompt)]

    def tools(self, task: Task) -> Sequence[ToolLike]:
        """Asked for once per episode, so tools may keep that episode's state."""
        return ()

    def scene(self, task: Task) -> Scene:
        return Scene()

    def metrics(self, task: Task, episode: Episode) -> Mapping[str, Grade | float]:
        """Ground truth that no reward weight affects. It should include `success`."""
        return {}

    def connect(self, name: str, timeout_seconds: float = 60) -> Connection:
        """To the registered server that a field marked `Names("environment")` names. Not for `load`."""
        if not (server := self._extras.environment_servers.get(name)):
            raise Refusal(f"no environment server is registered as {name!r}")
        return Connection(server.url, server.key, timeout_seconds)

    def build(self, tables: Mapping[str, Table], extras: Extras | None = None) -> Self:
        """A copy that has read its data. The one in the config stays plain settings."""
        built = self.model_copy()
        for name, info in type(self).model_fields.items():
            if columns_of(info) and info.default != "" and name not in tables:
                raise FieldRefusal({name: "name a dataset"})
        built._extras = extras or Extras()
        built.load(self._mapped(tables))
        return built

    def all_tools(self, task: Task, scene: Scene) -> dict[str, Tool]:
        added = [tool for toolset in self._extras.toolsets.values() for tool in toolset.tools(task)]
        return by_name([*self.tools(task), *scene.tools(), *added])

    def definitions_for(self, task: Task) -> list[ToolDefinition]:
        return [tool.definition for tool in self.all_tools(task, self.scene(task)).values()]

    def open_all(self) -> None:
        self.open()
        for toolset in self._extras.toolsets.values():
            toolset.open()

    @property
    def plays_at_once(self) -> bool:
        return self.concurrent or any(toolset.concurrent for toolset in self._extras.toolsets.values())

    def _mapped(self, tables: Mapping[str, Table]) -> dict[str, Table]:
        fields = {
            name: found for name, info in type(self).model_fields.items() if (found := columns_of(info))
        }
        if unknown := self.columns.keys() - fields.keys():
            raise FieldRefusal({f"columns.{min(unknown)}": f"choose from {', '.join(fields) or 'none'}"})
        mapped = {}
        for name, table in tables.items():
            with blame(f"columns.{name}"):
                mapped[name] = table.mapped(fields[name].headers, self.columns.get(name, {}))
        return mapped
