"""Turnlens trains tool-using agents with multi-turn GRPO and shows what the rewards are really teaching.

This package is its only public Python API: `Api`, the logging client, and what plug-ins are made from.
docs/3-reference/interfaces.md lists the members that are promised.
"""

from importlib.util import find_spec as _find_spec

from rollouts.common.errors import Refusal
from turnlens.api import Api, Rows, StoredEpisode
from turnlens.client import ChatEpisode, Client, Controls, LiveGroup

__version__ = "0.2.0"
__all__ = [
    "AgentEnvironment",
    "Api",
    "Ask",
    "Bench",
    "Case",
    "ChatEpisode",
    "Client",
    "Columns",
    "Connection",
    "Controls",
    "Detector",
    "Environment",
    "Episode",
    "EpisodeJudge",
    "Finding",
    "Grade",
    "Hearing",
    "Judge",
    "LiveGroup",
    "Message",
    "Names",
    "Observation",
    "PolicyEndpoint",
    "Prose",
    "Refusal",
    "Reward",
    "Row",
    "Rows",
    "Sandbox",
    "Scene",
    "StoredEpisode",
    "Strategy",
    "Table",
    "Task",
    "ToolCall",
    "ToolError",
    "ToolUnavailable",
    "Toolset",
    "Turn",
    "Verdict",
    "exact_match",
    "math_answer",
    "register",
]

if _find_spec("rollouts.environments"):
    from rollouts.common.settings import Columns, Names, Prose
    from rollouts.detectors import Detector
    from rollouts.environments import Environment, Observation, Scene
    from rollouts.environments.agent import AgentEnvironment, PolicyEndpoint
    from rollouts.environments.servers import Connection
    from rollouts.episode import Episode, Finding, Message, Task, ToolCall, Turn
    from rollouts.evaluation.strategies import Ask, Bench, Strategy
    from rollouts.files.table import Row, Table
    from rollouts.judges import Case, EpisodeJudge, Judge, Verdict
    from rollouts.judges.hearing import Hearing
    from rollouts.plugins import register
    from rollouts.rewards import Grade, Reward
    from rollouts.rewards.answer import exact_match, math_answer
    from rollouts.tools import ToolError, Toolset, ToolUnavailable
    from rollouts.tools.sandbox import Sandbox
else:  # turnlens-client, which has no plug-ins
    _FULL_NAMES = __all__
    __all__ = ["Api", "ChatEpisode", "Client", "Controls", "LiveGroup", "Refusal", "Rows", "StoredEpisode"]

    def _refuse_missing(name: str) -> None:
        if name in _FULL_NAMES:
            raise ImportError(
                f"turnlens.{name} needs the full `turnlens` package; only turnlens-client is installed"
            )
        raise AttributeError(f"module 'turnlens' has no attribute {name!r}")

    # Assigned this way, type checkers still report a misspelt name.
    globals()["__getattr__"] = _refuse_missing
