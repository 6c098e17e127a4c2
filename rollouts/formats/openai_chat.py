"""A `messages` list in each record, as in OpenAI's chat API, fine-tuning files and many trainers' logs."""

from collections.abc import Iterator
from typing import Any

from rollouts.episode import Episode, Score
from rollouts.errors import Refusal
from rollouts.formats import Entry, Format, Json, Source, fields
from rollouts.formats.chat import episode_of, is_conversation
from rollouts.formats.fields import decoded, first_of, object_at

_MESSAGES = ("messages", "rollouts", "conversation", "conversations", "trajectory")
_REQUESTS = ("request", "body", "params")
_TASK_IDS = ("task_id", "example_id", "problem_id", "prompt_id", "instance_id")


class OpenAiChat(Format):
    generality = 100

    def recognises(self, record: Json) -> bool:
        return _messages_key(with_request(record)) is not None

    def entries(self, record: Json, source: Source) -> Iterator[Entry]:
        record = with_request(record)
        if (key := _messages_key(record)) is None:
            raise Refusal("it has no 'messages' list whose first message has a role")
        system = [{"role": "system", "content": record["system"]}] if record.get("system") else []
        messages = [*system, *decoded(record[key]), *_answers(record)]
        first = _first_turn(messages)
        episode = episode_of(
            messages[first:],
            opening=messages[:first],
            tools=fields.tools_of(first_of(record, "tools", "functions")),
            scores=_scores(record),
            metadata=fields.without(record, key, "system", "tools", "functions", "reward", "advantage"),
        )
        episode.advantages = fields.advantages_of(episode, record.get("advantage"))
        yield _placed(episode, record)


def _messages_key(record: Json) -> str | None:
    return next((key for key in _MESSAGES if is_conversation(decoded(record.get(key)))), None)


def _first_turn(messages: list[Any]) -> int:
    """The assistant's messages before it have a `weight` of 0, as those of a worked example do."""
    for place, one in enumerate(map(decoded, messages)):
        if isinstance(one, dict) and one.get("role") == "assistant" and one.get("weight") != 0:
            return place
    return 0


def with_request(record: Json) -> Json:
    """A logged call keeps what was sent under a key of its own."""
    key = next((key for key in _REQUESTS if "messages" in object_at(record, key)), None)
    return object_at(record, key) | fields.without(record, key) if key else record


def _answers(record: Json) -> list[Json]:
    """A logged call has its answer beside the messages."""
    response = object_at(record, "response", "body") or object_at(record, "response")
    if choices := record.get("choices") or response.get("choices"):
        return [choices[0]["message"]] if isinstance(choices[0], dict) else []
    return [response] if "role" in response else []


def _scores(record: Json) -> list[Score]:
    """There is no standard field for a reward."""
    evaluation = object_at(record, "evaluation_result") or object_at(record, "evaluation")
    total = first_of(record, "reward", "total_reward", "score")
    reason = fields.as_text(evaluation.get("reason"))
    scores = fields.score_of("reward", evaluation.get("score") if total is None else total, reason=reason)
    if total is None and evaluation.get("is_score_valid") is False:
        scores = [score.failed(reason) for score in scores]
    graded = object_at(evaluation, "metrics")
    metrics = {name: object_at(graded, name).get("score") for name in graded}
    for key in ("metrics", "scores", "rewards", "reward_components"):
        metrics |= object_at(record, key)
    return [*scores, *fields.metrics_of(metrics | {"success": record.get("success", metrics.get("success"))})]


def _placed(episode: Episode, record: Json) -> Entry:
    entry = Entry(episode, fields.id_of(record, "id", "episode_id", "rollout_id"))
    entry.step = fields.step_of(first_of(record, "step", "global_step"))
    entry.group = fields.as_text(first_of(record, "group_id", "group"))
    entry.whole_group = record.get("group_id") is not None
    key = first_of(
        record | {"row_id": object_at(record, "input_metadata").get("row_id")}, *_TASK_IDS, "row_id"
    )
    if key is not None or entry.group or entry.step is not None:
        answer = first_of(record, "ground_truth", "answer")
        entry.task = fields.task_of(episode, entry.group or None if key is None else key, answer=answer)
    sampled_for_training = entry.step is not None or entry.group or episode.advantages
    split = record.get("split") or ("train" if sampled_for_training else "eval")
    entry.split = "train" if split == "train" else "eval"
    return entry
