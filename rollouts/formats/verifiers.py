"""`results.jsonl` of verifiers before v1, and prime-rl's `train_rollouts.jsonl` in the same form."""

import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from rollouts.episode import Episode, StopReason
from rollouts.formats import Entry, Format, Json, Source, fields, paths
from rollouts.formats.chat import episode_of
from rollouts.formats.common import plain_numbers
from rollouts.formats.fields import first_of, object_at
from rollouts.formats.messages import messages_of, numbered
from rollouts.formats.unread import Unread, keep, keep_bookkeeping

_NOT_METRICS = ("id", "example_id", "task", "answer", "is_completed", "is_truncated")
_HELD = ("prompt", "completion", "tool_defs", "oai_tools", "trajectory")
TOOL_FAILED = re.compile(r"error( executing tool \S+| calling tool \S+)?:", re.IGNORECASE).match
"""A tool's message has no mark of failure, and verifiers' harnesses begin it so."""


class Verifiers(Format):
    generality = 10

    def recognises(self, record: Json) -> bool:
        return {"prompt", "completion"} <= record.keys() and ("reward" in record or "example_id" in record)

    def entries(self, record: Json, source: Source) -> Iterator[Entry]:
        info = object_at(record, "info")
        numbers = plain_numbers(fields.without(record, *_NOT_METRICS))
        metrics = {name: value for name, value in numbers.items() if not name.endswith("_ms")}
        metrics |= fields.numbers_in(object_at(record, "metrics"))
        others = record | {"info": fields.without(info, "oai_tools") if info else record.get("info")}
        episode = episode_of(
            numbered("completion message", messages_of(record["completion"], "assistant")),
            numbered("prompt message", messages_of(record["prompt"], "user")),
            failed=TOOL_FAILED,
            offered=first_of(record, "tool_defs", "oai_tools") or info.get("oai_tools"),
            scores=list(fields.metrics_of(metrics)),
            stop_reason=_stop_reason(record),
            metadata=fields.without(others, *_HELD, *numbers.keys() & metrics.keys()),
        )
        _keep_steps(episode, fields.listed_of(record.get("trajectory")))
        entry = Entry(episode, fields.id_of(record, "id", "example_id"))
        entry.task = fields.task_of(
            episode, first_of(record, "example_id", "id"), answer=record.get("answer")
        )
        entry.group = fields.as_text(first_of(record, "env_name", "task"))
        if folder := paths.step_folder(source):
            entry.step = fields.step_of(folder.name.removeprefix("step_"))
            entry.split = paths.split_named(str(paths.path_of(source).relative_to(folder)))
        yield entry

    def about(self, record: Json, source: Source) -> Json:
        return paths.sidecar_json(source.path.with_name("metadata.json"))

    def run_of(self, source: Source) -> str:
        folder = paths.step_folder(source)
        return str(folder.parent if folder else source.path)

    def sidecar(self, path: Path) -> str:
        beside = path.name == "metadata.json" and path.with_name("results.jsonl").exists()
        return "is only metadata, and is read with the results.jsonl beside it" if beside else ""


def _keep_steps(episode: Episode, steps: list[Any]) -> None:
    """Each model call, with its whole prompt. The completion has only those that are still in the context."""
    steps = [fields.without(one, "prompt", "response", "tokens") for one in steps if isinstance(one, dict)]
    if len(steps) > len(episode.turns):
        keep(episode, Unread("trajectory", "more model calls than the completion has turns", steps))
    else:
        rest = {f"trajectory step {n}": fields.without(one, "completion") for n, one in enumerate(steps, 1)}
        keep_bookkeeping(episode, rest)


def _stop_reason(record: Json) -> StopReason | None:
    if record.get("error"):
        return StopReason.ERROR
    named = {"max_turns_reached": StopReason.TURN_LIMIT, "prompt_too_long": StopReason.CONTEXT_LIMIT}
    truncated = StopReason.TOKEN_LIMIT if record.get("is_truncated") else None
    return named.get(fields.as_text(record.get("stop_condition")), truncated)
