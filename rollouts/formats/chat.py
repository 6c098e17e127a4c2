"""Builds an episode from chat messages, in the shapes of OpenAI, Anthropic and those who follow them."""

import re
from collections.abc import Iterable
from itertools import chain
from typing import Any

from rollouts.episode import Episode, Message, StopReason, ToolCall, Turn
from rollouts.errors import Refusal
from rollouts.formats import Json
from rollouts.formats.content import Content, call_of, content_of, text_of
from rollouts.formats.fields import as_text, decoded, first_of, importable, object_at, without

_THOUGHT = re.compile(r"\s*<think>(.*?)</think>\s*", re.DOTALL)
_REASONING = ("reasoning_content", "reasoning", "thinking")
_TOKEN_ARRAYS = ("logprobs", "token_ids", "prompt_token_ids", "generation_token_ids", "generation_log_probs")
_READ = ("role", "content", "tool_calls", "function_call", "sampled", *_REASONING, *_TOKEN_ARRAYS)
_CALL_IDS = ("tool_call_id", "call_id", "id")


class Transcript:
    """Takes messages in order. Every assistant message after the opening begins a turn."""

    def __init__(self) -> None:
        self._opening: list[Message] = []
        self._turns: list[Turn] = []
        self._unanswered: list[tuple[Any, ToolCall]] = []
        self._awaited = 0
        """How many of the unanswered, at their end, are the latest message's."""
        self._turn_fields: Json = {}

    def add(self, message: Any, *, opening: bool = False) -> None:
        message = decoded(message)
        if not isinstance(message, dict) or not isinstance(role := message.get("role"), str):
            raise Refusal(f"a message has no role: {as_text(message)[:60]!r}")
        if role in ("tool", "function", "ipython"):
            text = text_of(message.get("content")) or as_text(object_at(message, "error").get("message"))
            self._answer(first_of(message, *_CALL_IDS), text, bool(first_of(message, "is_error", "error")))
            return
        content = content_of(message.get("content"))
        if role == "assistant":
            self._act(message, content, opening)
        else:
            self._hear(role, message, content)

    def episode(self, **fields: Any) -> Episode:
        """A file holds only episodes that are over, so one that names no other end has completed."""
        fields["stop_reason"] = fields.get("stop_reason") or StopReason.COMPLETED
        others = {"turn_fields": self._turn_fields} if self._turn_fields else {}
        fields["metadata"] = importable(fields.get("metadata", {}) | others)
        return Episode(messages=self._opening, turns=self._turns, **fields)

    def _act(self, message: Json, content: Content, opening: bool) -> None:
        calls = self._await(message, content)
        self._awaited = len(calls)
        if opening:
            self._opening.append(Message(role="assistant", content=content.text, tool_calls=calls))
            return
        reasoning, text = text_of(first_of(message, *_REASONING)) or content.reasoning, content.text
        if not reasoning and (thought := _THOUGHT.match(text)):
            reasoning, text = thought[1].strip(), text[thought.end() :]
        index, sampled = len(self._turns), message.get("sampled") is not False
        replies = [Message(role="server_tool", content=as_text(part)) for part in content.server_parts]
        self._turns.append(
            Turn(
                index=index,
                reasoning=reasoning,
                text=text,
                tool_calls=calls,
                replies=replies,
                sampled=sampled,
            )
        )
        if others := {key: value for key, value in without(message, *_READ).items() if value not in ([], {})}:
            self._turn_fields[str(index + 1)] = others

    def _hear(self, role: str, message: Json, content: Content) -> None:
        for result in content.results:
            self._answer(
                result.get("tool_use_id"), text_of(result.get("content")), bool(result.get("is_error"))
            )
        if content.text or not content.results:
            self._say(Message(role=role, content=content.text, tool_calls=self._await(message, content)))

    def _say(self, message: Message) -> None:
        (self._turns[-1].replies if self._turns else self._opening).append(message)

    def _await(self, message: Json, content: Content) -> list[ToolCall]:
        """Some tools write each call twice, as a part of the content too."""
        listed = decoded(message.get("tool_calls")) or content.calls
        legacy = object_at(message, "function_call")
        listed = [listed] if isinstance(listed, dict | str) else listed
        calls = [call_of(one) for one in listed or ([legacy] if legacy else [])]
        self._unanswered += calls
        self._awaited = len(calls) or self._awaited
        return [call for _, call in calls]

    def _answer(self, call_id: Any, text: str, failed: bool) -> None:
        if (position := self._answered_by(call_id)) is None:
            self._say(Message(role="tool", content=text))
        else:
            self._awaited -= position >= len(self._unanswered) - self._awaited
            _, call = self._unanswered.pop(position)
            call.result, call.error = text, failed

    def _answered_by(self, call_id: Any) -> int | None:
        """Ids repeat or are missing, so the latest message's calls come first, and order decides."""
        latest = len(self._unanswered) - self._awaited
        recent = range(latest, len(self._unanswered))
        same = (n for n in chain(recent, range(latest)) if self._unanswered[n][0] == call_id)
        first = next(iter(recent), None)
        return next(same, first) if call_id else first


def episode_of(messages: Iterable[Any], opening: Iterable[Any] = (), **fields: Any) -> Episode:
    """An assistant's messages in `opening` are part of the prompt, and are not turns."""
    transcript = Transcript()
    for message in opening:
        transcript.add(message, opening=True)
    for message in messages:
        transcript.add(message)
    return transcript.episode(**fields)


def messages_of(value: Any, role: str) -> list[Any]:
    """A prompt or a completion is either messages or plain text."""
    if is_conversation(listed := decoded(value)) or value == []:
        return list(listed)
    if isinstance(value, dict) and "role" in value:
        return [value]
    return [] if value is None else [{"role": role, "content": value}]


def is_conversation(value: Any) -> bool:
    first = decoded(value[0]) if isinstance(value, list) and value else None
    return isinstance(first, dict) and "role" in first
