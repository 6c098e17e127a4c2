from collections.abc import Iterator
from typing import Any

from rollouts.answers import contained_answer, right_answers
from rollouts.episode import Episode, Task, ToolCall
from rollouts.rewards import Grade, Reward


class RetrievalReward(Reward):
    """Pays once for each supporting passage that a call brings back."""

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
    if call.result is None or call.error:
        return set()
    pieces: Any = task.grading.get("supporting")
    if not pieces:
        return {0} if contained_answer(call.result, right_answers(task)) else set()
    starts = tuple(f"{line} " for line in call.result.split("\n"))
    return {n for n, passages in enumerate(pieces) if any(f"{one} ".startswith(starts) for one in passages)}
