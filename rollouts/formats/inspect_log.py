"""Inspect's logs. A `.eval` archive arrives here as JSON logs of one sample each."""

from collections.abc import Iterator
from typing import Any

from rollouts.episode import Score, ScoreRole, StopReason
from rollouts.errors import Refusal
from rollouts.formats import Entry, Format, Item, Json, Problem, Source, fields
from rollouts.formats.chat import episode_of, messages_of
from rollouts.formats.fields import object_at
from rollouts.importing import limits

_GRADES = {"C": 1, "P": 0.5, "I": 0, "N": 0, "yes": 1, "true": 1, "no": 0, "false": 0}
_LIMITS = {
    "message": StopReason.TURN_LIMIT,
    "turn": StopReason.TURN_LIMIT,
    "token": StopReason.TOKEN_LIMIT,
    "context": StopReason.CONTEXT_LIMIT,
}
_REPEATS = ("events", "events_data", "timelines", "attachments", "output", "transcript")
"""These tell the conversation again, among the scorers' own model calls."""


class InspectLog(Format):
    def recognises(self, record: Json) -> bool:
        return {"task", "model"} <= object_at(record, "eval").keys()

    def records(self, items: Iterator[Item | Problem]) -> Iterator[Item | Problem]:
        return fields.split(items, "samples")

    def entries(self, record: Json, source: Source) -> Iterator[Entry]:
        attachments = _Attachments(object_at(record, "sample", "attachments"))
        sample = attachments.put_into(fields.without(record["sample"], *_REPEATS))
        messages = [one | {"sampled": one.get("source") != "input"} for one in sample.get("messages") or ()]
        episode = episode_of(
            messages,
            [] if messages else messages_of(sample.get("input"), "user"),
            tools=fields.tools_of(attachments.put_into(_offered_tools(record["sample"]))),
            scores=list(_scores(object_at(sample, "scores"))),
            stop_reason=_stop_reason(sample),
            metadata=fields.without(sample, "messages", "input", "target"),
        )
        task = fields.task_of(episode, sample["id"], target=sample.get("target") or None)
        yield Entry(episode, fields.id_of(sample, "id"), task)

    def about(self, record: Json, source: Source) -> Json:
        return fields.without(record, "samples", "reductions")


class _Attachments:
    """A sample's long texts. Each is saved once, however often it is used, so they can unfold hugely."""

    def __init__(self, texts: Json) -> None:
        self._texts = texts
        self._sizes = {key: len(fields.as_text(text)) for key, text in texts.items()}
        self._limit = min(max(limits.EXPANSION * sum(self._sizes.values()), limits.MB), limits.RECORD_BYTES)
        self._used = 0

    def put_into(self, value: Any) -> Any:
        if isinstance(value, str) and value.startswith(("attachment://", "tc://")):
            return self._text(value)
        if isinstance(value, dict):
            return {key: self.put_into(item) for key, item in value.items()}
        return [self.put_into(item) for item in value] if isinstance(value, list) else value

    def _text(self, reference: str) -> Any:
        key = reference.partition("://")[2]
        self._used += self._sizes.get(key, 0)
        if self._used > self._limit:
            raise Refusal(f"its attachments expand to more than the limit of {self._limit:,} characters")
        return self._texts.get(key, reference)


def _offered_tools(sample: Json) -> Any:
    return next(
        (event.get("tools") for event in sample.get("events") or () if event["event"] == "model"), None
    )


def _scores(scorers: Json) -> Iterator[Score]:
    """The first scorer is the headline one, so its value is the reward. Every other value is a metric."""
    for position, (name, score) in enumerate(scorers.items()):
        value, reason = score.get("value"), fields.as_text(score.get("explanation"))
        if isinstance(value, dict | list):
            parts = value.items() if isinstance(value, dict) else enumerate(value)
            for key, part in parts:
                yield from _score(f"{name}/{key}", part, "metric", reason)
        else:
            yield from _score(name, value, "metric" if position else "reward", reason)


def _score(name: str, value: Any, role: ScoreRole, reason: str) -> list[Score]:
    if isinstance(value, str):
        value = _GRADES.get(value if len(value) == 1 else value.lower(), value)
    return fields.score_of(name, value, role, reason=reason)


def _stop_reason(sample: Json) -> StopReason | None:
    if limit := object_at(sample, "limit"):
        return _LIMITS.get(fields.as_text(limit.get("type")), StopReason.INTERRUPTED)
    return StopReason.ERROR if sample.get("error") else None
