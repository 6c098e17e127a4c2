"""SWE-agent's `.traj`. Its `history` and its `trajectory` tell the same run."""

import re
from collections.abc import Iterator

from rollouts.episode import Episode, StopReason
from rollouts.formats import Entry, Format, Json, Source, fields
from rollouts.formats.chat import episode_of
from rollouts.formats.fields import object_at
from rollouts.formats.messages import Placed, role_of
from rollouts.formats.unread import Unread, keep

_REPEATS = ("action", "observation", "response", "thought", "messages", "query", "message_type")
_REJECTIONS = (
    "Your proposed edit has introduced new syntax error",
    "Your edit was not applied",
    "No replacement was performed",
    "Your bash command contained syntax errors",
    "Your output was not formatted correctly",
    "Your action could not be parsed",
    "Operation '.{0,200}' is not supported by this environment",
    "The command '.{0,5000}' was cancelled because it took more than",
    "EXECUTION TIMED OUT",
    "COMMAND FAILED TO EXECUTE",
    r"No file open\.",
    r"(File|Directory) \S+ not found",
    r"The path \S+ does not exist",
    r"Invalid `\w+` parameter",
    "Usage: (open|goto|create|edit|search_|find_file)",
    r"(/bin/)?bash: [^\n]{0,200}: command not found",
    "Error: ",
)
"""How it and its tools say that they rejected a command. It saves no exit status."""
_FAILED = re.compile(rf"(OBSERVATION:)?\s*+({'|'.join(_REJECTIONS)})", re.DOTALL).match


class SweAgent(Format):
    def recognises(self, record: Json) -> bool:
        steps = record.get("trajectory")
        return isinstance(steps, list) and (
            "history" in record or {"action", "observation"} <= steps[0].keys()
        )

    def entries(self, record: Json, source: Source) -> Iterator[Entry]:
        steps = fields.list_at(record, "trajectory")
        history = record.get("history") or list(_history_of(steps))
        messages = list(_messages(history))
        shown = max((n for n, one in enumerate(history, 1) if one.get("is_demo")), default=0)
        others = {"trajectory": [fields.without(step, *_REPEATS) for step in steps]}
        episode = episode_of(
            messages[shown:],
            messages[:shown],
            failed=_FAILED,
            stop_reason=_stop_reason(fields.as_text(object_at(record, "info").get("exit_status"))),
            metadata=fields.without(record, "history") | others,
        )
        _answer_the_last(episode, steps)
        name = object_at(record, "replay_config", "problem_statement").get("id")
        yield Entry(episode, name or source.path.name.partition(".traj")[0], fields.task_of(episode, name))

    def run_of(self, source: Source) -> str:
        return ""


def _history_of(steps: list[Json]) -> Iterator[Json]:
    for step in steps:
        yield {"role": "assistant", "content": step.get("response"), "action": step.get("action")}
        yield {"role": "user", "content": step.get("observation")}


def _messages(history: list[Json]) -> Iterator[Placed]:
    """Without function calling an action is a command line, and its result comes from the user."""
    acted = False
    for number, message in enumerate(history, 1):
        shown = fields.without(message, *_REPEATS, "tool_call_ids")
        action = fields.as_text(message.get("action")).strip()
        if role_of(message) == "assistant":
            if action and not message.get("tool_calls"):
                shown["tool_calls"] = [{"name": action.split()[0], "arguments": action}]
        elif acted:
            shown |= {"role": "tool", "tool_call_id": next(iter(message.get("tool_call_ids") or ()), None)}
        acted = bool(shown.get("tool_calls"))
        yield Placed(f"history message {number}", shown)


def _answer_the_last(episode: Episode, steps: list[Json]) -> None:
    """The history ends before the last action's result."""
    calls = episode.tool_calls
    acted = [step for step in steps if fields.as_text(step.get("action")).strip()]
    if calls and len(calls) == len(acted) and calls[-1].result is None:
        calls[-1].result = fields.as_text(acted[-1].get("observation"))
        calls[-1].error = bool(_FAILED(calls[-1].result))
    elif len(calls) < len(acted):
        keep(episode, Unread("trajectory", "more actions than the history has calls", acted))


def _stop_reason(status: str) -> StopReason | None:
    stops = {"exit_context": StopReason.CONTEXT_LIMIT, "exit_cost": StopReason.TOKEN_LIMIT}
    stops |= dict.fromkeys(("exit_error", "exit_api", "exit_environment_error"), StopReason.ERROR)
    return next((reason for word, reason in stops.items() if word in status), None)
