from collections.abc import Iterator
from typing import Any, ClassVar

from rollouts.answers import contained_answer, right_answers
from rollouts.episode import Episode, Task, ToolCall
from rollouts.rewards import Grade, Reward

_SEARCH = "search"
_PRINTS_ANYTHING = ("python", "shell")


class RetrievalReward(Reward):
    """Pays once for each supporting passage that a call brings back."""

    version: ClassVar[int] = 2

    def grade(self, task: Task, episode: Episode) -> Iterator[Grade]:
        seen: set[int] = set()
        for turn in episode.turns:
            if not turn.tool_calls:
                continue
            found = set[int]().union(*(support_in(call, task) for call in turn.tool_calls))
            if new := found - seen:
                yield Grade(len(new), "the result holds new support for the answer", turn.index)
            else:
                yield Grade(0, "found before" if found else "nothing that supports the answer", turn.index)
            seen |= found


def support_in(call: ToolCall, task: Task) -> set[int]:
    """Which of the task's pieces of support stand in this call's result.

    Each piece is a list of passages, any of which will do; a result's line may be the start of one.
    A task that names none has a single piece: any text that holds the answer. Counting each such passage
    would pay for collecting mentions of a common word.
    """
    if call.result is None or call.error or call.name in _PRINTS_ANYTHING:
        return set()
    pieces: Any = task.grading.get("supporting")
    if not pieces:
        # Our own search never echoes a query. Another tool may be repeating the policy's guess.
        new = [
            one
            for one in right_answers(task)
            if call.name == _SEARCH or not contained_answer(call.arguments, [one])
        ]
        return {0} if contained_answer(call.result, new) else set()
    lines = call.result.split("\n") if call.name == _SEARCH else []
    return {
        number
        for number, passages in enumerate(pieces)
        if any(_shows(line, passage, task) for line in lines for passage in passages)
    }


def _shows(line: str, passage: str, task: Task) -> bool:
    """Whether a line is the passage, or its start. One that was cut before the answer supports nothing."""
    if not f"{passage} ".startswith(f"{line} "):
        return False
    answers = right_answers(task)
    return line == passage or bool(contained_answer(line, answers)) or not contained_answer(passage, answers)
