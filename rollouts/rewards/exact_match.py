from collections.abc import Iterator
from typing import ClassVar

from rollouts.answers import final_answer, matches, right_answers
from rollouts.episode import Episode, Task
from rollouts.rewards import Grade, Reward


class ExactMatchReward(Reward):
    """Pays when the final answer is a right one, whatever its case, articles or way of writing a number."""

    version: ClassVar[int] = 2

    def grade(self, task: Task, episode: Episode) -> Iterator[Grade]:
        yield exact_match(task, episode)


def exact_match(task: Task, episode: Episode) -> Grade:
    answer, right = final_answer(episode), right_answers(task)
    if answer is None:
        return Grade(0, "no final answer")
    return Grade(1, "a right answer") if matches(answer, right) else Grade(0, f"expected “{right[0]}”")
