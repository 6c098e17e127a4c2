from collections.abc import Iterator

from rollouts.answers import contained_answer, final_answer, right_answers, words
from rollouts.episode import Episode, Task
from rollouts.rewards import Grade, Reward

_FILLER = frozenset(
    words("answer is was are were it its he she they this that in on at of by from to born called named")
)


class ContainsAnswerReward(Reward):
    """Pays when the final answer contains a right one, less for each other word that could be a guess."""

    def grade(self, task: Task, episode: Episode) -> Iterator[Grade]:
        answer = final_answer(episode)
        right = contained_answer(answer, right_answers(task)) if answer else None
        if answer is None or right is None:
            yield Grade(0, "no final answer" if answer is None else "holds no right answer")
            return
        # With the pay shared out by words, a list of guesses never earns more than its best guess alone.
        own = words(right)
        extra = [word for word in words(answer) if word not in _FILLER and word not in own]
        reason = f"holds a right answer among {len(extra)} other words" if extra else "holds a right answer"
        yield Grade(len(own) / (len(own) + len(extra)), reason)
