import random
from collections.abc import Iterator, Sequence
from functools import partial
from typing import ClassVar

from rollouts.episode import Episode, Task
from rollouts.judges import Case, Judge, Question
from rollouts.judging.hearing import Hearing
from rollouts.rewards import Grade


class RankingJudge(Judge):
    """Ranks a whole group in one call (RULER). It needs no reference, since advantages are relative."""

    compares: ClassVar[bool] = True

    question: Question = (
        "Which attempts best achieve what was asked? One that gets there beats one that does not, and "
        "fewer needless steps beat more."
    )
    """What makes one attempt better than another."""

    def cases(self, task: Task, episodes: Sequence[Episode]) -> Iterator[Case]:
        if len(set(map(self._conduct, episodes))) > 1:
            yield Case(episodes, partial(self._decide, task, episodes))

    def _decide(self, task: Task, episodes: Sequence[Episode], hearing: Hearing) -> list[Grade]:
        # Equal episodes are shown once, so that no place in the list can set them apart.
        distinct = {self._conduct(episode): episode for episode in episodes}
        order = sorted(distinct)
        # Judges favour some places. Seeded by the content, the order is random and yet a cache can hit.
        random.Random(ascii(order)).shuffle(order)
        grades = hearing.rank(task, [distinct[key] for key in order], self.question)
        return [grades[order.index(self._conduct(episode))] for episode in episodes]

    def _conduct(self, episode: Episode) -> str:
        hidden = set() if self.show_reasoning else {"reasoning"}
        return ascii([episode.stop_reason, *(turn.model_dump(exclude=hidden) for turn in episode.turns)])
