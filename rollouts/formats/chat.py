"""Builds an episode from chat messages: it finds the turns, and gives each result to its call."""

import re
from collections import defaultdict, deque
from collections.abc import Callable, Iterable
from itertools import chain, product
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
_Key = tuple[str | None, str | None]
"""A call's id and name. None stands for any."""
_Index = dict[_Key, deque[Call]]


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
        self._unanswered = _Unanswered()

    def add(self, said: Said) -> None:
        content = said.content
        if said.role == "environment" and not content.results and self._unanswered.find(Result("", "", "")):
            content.results, content.texts = [Result("", "", content.text)], []
        if said.role == "assistant":
            self._act(said)
        for result in content.results:
            self._answer(result, said)
        if said.role != "assistant" and (content.text or content.calls or not content.results):
            calls = [call.record for call in content.calls]
            self._say(Message(role=said.role, content=content.text, tool_calls=calls))
            if calls:
                self._unanswered.add(content.calls)
        if content.reasoning and (said.role != "assistant" or said.opening):
            content.bookkeeping.setdefault(content.place, {})["reasoning"] = content.reasoning
        if said.reward is not None:
            self._pay(said)
        for part in content.server_parts:
            self._say(Message(role="server_tool", content=as_text(part)))

    def _act(self, said: Said) -> None:
        content = said.content
        self._unanswered.add(content.calls)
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

    def _answer(self, result: Result, said: Said) -> None:
        place, unread = said.content.place, said.content.unread
        if (call := self._unanswered.find(result)) is None:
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


class _Unanswered:
    """Ids repeat or are missing, so the latest message's calls come first. Then the name, then order."""

    def __init__(self) -> None:
        self._latest: _Index = defaultdict(deque)
        self._earlier: _Index = defaultdict(deque)

    def add(self, calls: list[Call]) -> None:
        """Take the calls of a new message."""
        for key, waiting in self._latest.items():
            self._earlier[key] += waiting
        self._latest.clear()
        for call in calls:
            for key in product((call.id, None), (call.record.name, None)):
                self._latest[key].append(call)

    def find(self, result: Result) -> Call | None:
        tries: list[tuple[_Index, _Key]] = []
        if result.call_id:
            tries += [(self._latest, (result.call_id, name)) for name in (result.name, None)]
            tries += [(self._earlier, (result.call_id, None))]
        if result.name:
            tries += [(index, (None, result.name)) for index in (self._latest, self._earlier)]
        for index, key in [*tries, (self._latest, (None, None))]:
            waiting = index.get(key, deque())
            while waiting and waiting[0].record.result is not None:
                waiting.popleft()
            if waiting:
                return waiting[0]
        return None
