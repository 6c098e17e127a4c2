from collections.abc import Iterator

from rollouts.answers import contained_answer, right_answers
from rollouts.episode import Episode, Task, ToolCall
from rollouts.rewards import Grade, Reward


class RetrievalReward(Reward):
    """Pays once for each supporting passage that a call brings back."""

    def grade(self, task: Task, episode: Episode) -> Iterator[Grade]:
        seen: set[str] = set()
        for turn in episode.turns:
            if not turn.tool_calls:
                continue
            found = set[str]().union(*(support_in(call, task) for call in turn.tool_calls))
            if new := found - seen:
                yield Grade(len(new), "the result holds new support for the answer", turn.index)
            else:
                yield Grade(0, "found before" if found else "nothing that supports the answer", turn.index)
            seen |= found


def support_in(call: ToolCall, task: Task) -> set[str]:
    """The task's supporting passages that stand in this call's result.

    A task that names none has a single piece of support: any text that holds the answer. Counting each
    such passage would pay for collecting mentions of a common word.
    """
    if call.result is None or call.error:
        return set()
    supporting = task.grading.get("supporting")
    if isinstance(supporting, list) and supporting:
        return set(map(str, supporting)) & set(call.result.split("\n"))
    return {"answer"} if contained_answer(call.result, right_answers(task)) else set()
