"""Which tasks a step uses, what else happens after it, and how long the rest should take."""

import math
import random
from collections import deque
from collections.abc import Sequence
from statistics import fmean

from rollouts.episode import Task
from trainer.config import RunConfig


def tasks_for_step(tasks: Sequence[Task], step: int, count: int, seed: int) -> list[Task]:
    """A function of the step alone, so a resumed run needs no stored position. Steps count from 1.

    Each epoch is a new shuffle. Tasks that do not fill its last step wait for another epoch.
    """
    epoch, index = divmod(step - 1, len(tasks) // count)
    order = list(tasks)
    random.Random(f"{seed}/order/{epoch}").shuffle(order)
    return order[index * count : (index + 1) * count]


def held_out_tasks(tasks: Sequence[Task], count: int) -> list[Task]:
    """The same whatever the run's seed, so that runs can be compared task by task."""
    return random.Random("held out").sample(list(tasks), min(count, len(tasks)))


def is_due(step: int, every: int, last: int) -> bool:
    return step % every == 0 or step == last


class Forecast:
    def __init__(self, config: RunConfig) -> None:
        self._config = config
        self.step_seconds: deque[float] = deque(maxlen=10)
        self.eval_seconds: deque[float] = deque(maxlen=2)

    def seconds_left(self, steps_done: int, evaluating: float = 0) -> float | None:
        """`evaluating` is the share that is left of an evaluation now under way."""
        if not self.step_seconds:
            return None
        last, every = self._config.steps, self._config.eval.every
        evaluations = math.ceil(last / every) - steps_done // every if steps_done < last else 0
        return (last - steps_done) * fmean(self.step_seconds) + (evaluations + evaluating) * fmean(
            self.eval_seconds or [0]
        )
