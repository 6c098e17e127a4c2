"""A dialect is the way that one family of models writes tool calls and is shown their results."""

import json
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, Protocol

from rollouts.episode import Message, ToolCall, ToolDefinition


@dataclass(frozen=True)
class Request:
    """A tool call as the model wrote it, not yet run."""

    name: str
    text: str
    arguments: dict[str, Any] = field(default_factory=dict)
    problem: str = ""
    """Why the call cannot be run; empty if it is well formed."""


@dataclass(frozen=True)
class Action:
    text: str
    requests: list[Request]


class Dialect(Protocol):
    name: str
    native: bool
    """Whether the model's chat template describes the tools and renders their results."""

    def opening(self, messages: Sequence[Message], tools: Sequence[ToolDefinition]) -> list[Message]:
        """The opening messages as the model is shown them. Their tool calls are worked examples."""

    def written(self, message: Message, tools: Sequence[ToolDefinition]) -> Message:
        """The message as the model would write it, without its calls' results. Arguments are JSON."""

    def parse(self, text: str, tools: Sequence[ToolDefinition]) -> Action:
        """Split a turn's output into text and calls. Never raises: a bad call is data."""

    def results(self, calls: Sequence[ToolCall]) -> list[Message]:
        """The messages that carry the results of one turn's calls."""

    def stop_strings(self, tools: Sequence[ToolDefinition]) -> list[str]:
        """Text that ends a turn, beside the model's own end-of-turn token."""


def split_reasoning(output: str) -> tuple[str, str]:
    """Reasoning and the rest. Some templates open the think block themselves, so only its end is needed."""
    reasoning, closed, rest = output.partition("</think>")
    if not closed and not output.lstrip().startswith("<think>"):
        return "", output
    return reasoning.strip().removeprefix("<think>").strip(), rest


def json_request(name: str, text: str) -> Request:
    """A call whose arguments are meant to be one JSON object."""
    try:
        arguments = json.loads(text)
    except (ValueError, RecursionError) as error:
        return Request(name, text, problem=f"the arguments are not valid JSON: {error}")
    if not isinstance(arguments, dict):
        return Request(name, text, problem="the arguments must be a JSON object")
    return Request(name, text, arguments)
