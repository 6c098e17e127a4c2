"""Builds an episode from chat messages: it finds the turns, and gives each result to its call."""

import re
from collections.abc import Callable, Iterable
from itertools import chain
from typing import Any

from rollouts.episode import Episode, Message, Score, StopReason, Turn
from rollouts.formats import Json
from rollouts.formats.content import Call, Result
from rollouts.formats.fields import as_text, importable, listed_of, tool_options, tools_of
from rollouts.formats.messages import Said, numbered, read_message
from rollouts.formats.rewards import turn_rewards
from rollouts.formats.text_calls import read_text_calls
from rollouts.formats.unread import TURN_FIELDS, Unread, keep, keep_bookkeeping

_THOUGHT = re.compile(r"\s*<think>(.*?)</think>\s*", re.DOTALL)

Failed = Callable[[str], object]
"""Whether a result's text is how that tool's harness reports a failure."""


def episode_of(
    messages: Iterable[Any],
    opening: Iterable[Any] = (),
    *,
    offered: Any = None,
    failed: Failed | None = None,
    text_calls: bool = True,
    **fields: Any,
) -> Episode:
    """An assistant's messages in `opening` are part of the prompt, and are not turns.

    `offered` is the file's tool definitions. Without `text_calls`, calls in markup stay text.
    A file holds only episodes that are over, so one that names no other end has completed.
    """
    opening = list(opening)
    placed = numbered("message", chain(opening, messages))
    conversation = [said for n, one in enumerate(placed) for said in read_message(one, n < len(opening))]
    read_text_calls(conversation, as_calls=text_calls)
    transcript = _Transcript(failed)
    for said in conversation:
        transcript.add(said)
    fields.setdefault("tools", tools_of(offered))
    fields["stop_reason"] = fields.get("stop_reason") or StopReason.COMPLETED
    others = {TURN_FIELDS: transcript.turn_fields} if transcript.turn_fields else {}
    fields["metadata"] = importable(fields.get("metadata", {}) | others)
    episode = Episode(messages=transcript.opening, turns=transcript.turns, **fields)
    episode.scores += transcript.scores
    keep(episode, *(one for said in conversation for one in said.content.unread))
    kept = {f"tool {number}": tool_options(one) for number, one in enumerate(listed_of(offered), 1)}
    for said in conversation:
        for place, found in said.content.bookkeeping.items():
            kept[place] = kept.get(place, {}) | found
    keep_bookkeeping(episode, kept)
    return episode


class _Transcript:
    """Takes messages in order. Every assistant message after the opening begins a turn."""

    def __init__(self, failed: Failed | None) -> None:
        self.opening: list[Message] = []
        self.turns: list[Turn] = []
        self.turn_fields: Json = {}
        self.scores: list[Score] = []
        self._failed = failed
        self._awaited: list[Call] = []
        """The unanswered calls of the latest message that made any."""
        self._overdue: list[Call] = []

    def add(self, said: Said) -> None:
        content = said.content
        if said.role == "environment" and self._awaited and not content.results:
            content.results, content.texts = [Result("", "", content.text)], []
        if said.role == "assistant":
            self._act(said)
        for result in content.results:
            self._answer(result, said)
        if said.role != "assistant" and (content.text or content.calls or not content.results):
            calls = [call.record for call in content.calls]
            self._say(Message(role=said.role, content=content.text, tool_calls=calls))
            if calls:
                self._await(content.calls)
        if content.reasoning and (said.role != "assistant" or said.opening):
            content.bookkeeping.setdefault(content.place, {})["reasoning"] = content.reasoning
        if said.reward is not None:
            self._pay(said)
        for part in content.server_parts:
            self._say(Message(role="server_tool", content=as_text(part)))

    def _act(self, said: Said) -> None:
        content = said.content
        self._await(content.calls)
        calls = [call.record for call in content.calls]
        if said.opening:
            self.opening.append(Message(role="assistant", content=content.text, tool_calls=calls))
            return
        index, reasoning, text = len(self.turns), content.reasoning, content.text
        if not reasoning and (thought := _THOUGHT.match(text)):
            reasoning, text = thought[1].strip(), text[thought.end() :]
        turn = Turn(index=index, reasoning=reasoning, text=text, tool_calls=calls, sampled=said.sampled)
        self.turns.append(turn)
        if said.fields:
            self.turn_fields[str(index + 1)] = said.fields

    def _pay(self, said: Said) -> None:
        """A reward on a reply is for the turn that it answers."""
        content, turn = said.content, len(self.turns) - 1
        if turn < 0 or (self.scores and self.scores[-1].turn == turn):
            content.unread.append(Unread(content.place, "a reward with no turn of its own", said.reward))
            return
        scores, unread = turn_rewards(said.reward, turn, content.place)
        self.scores += scores
        content.unread += unread
        if said.role != "assistant":
            content.bookkeeping.setdefault(content.place, {})["reward"] = said.reward

    def _say(self, message: Message) -> None:
        (self.turns[-1].replies if self.turns else self.opening).append(message)

    def _await(self, calls: list[Call]) -> None:
        self._overdue += self._awaited
        self._awaited = [call for call in calls if call.record.result is None]

    def _answer(self, result: Result, said: Said) -> None:
        place, unread = said.content.place, said.content.unread
        if (call := self._take_call(result)) is None:
            self._say(Message(role="tool", content=result.text))
            about = {"call_id": result.call_id, "name": result.name, "is_error": result.failed}
            unread.append(Unread(place, "a result that answers no call, which is shown as a reply", about))
            return
        if call.id and result.call_id and call.id != result.call_id:
            what = "a result whose id no call has, which is paired by name or order"
            unread.append(Unread(place, what, result.call_id))
        call.record.result = result.text
        judged = result.failed is None and self._failed is not None and self._failed(result.text)
        call.record.error = bool(result.failed or judged)

    def _take_call(self, result: Result) -> Call | None:
        """Ids repeat or are missing, so the latest message's calls come first. Then the name, then order."""

        def same_id(call: Call) -> bool:
            return bool(result.call_id) and call.id == result.call_id

        def same_name(call: Call) -> bool:
            return bool(result.name) and call.record.name == result.name

        overdue = self._overdue if result.call_id or result.name else []
        tries: list[tuple[list[Call], Callable[[Call], bool]]] = [
            (self._awaited, lambda call: same_id(call) and same_name(call)),
            (self._awaited, same_id),
            (overdue, same_id),
            (self._awaited, same_name),
            (overdue, same_name),
            (self._awaited, lambda call: True),
        ]
        for calls, fits in tries:
            if (position := next((n for n, call in enumerate(calls) if fits(call)), None)) is not None:
                return calls.pop(position)
        return None
