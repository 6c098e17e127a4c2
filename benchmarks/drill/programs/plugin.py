"""An environment whose tasks are all alike, and a reward that paces the trainer and keeps a ledger."""

import os
import time
from collections.abc import Iterator
from pathlib import Path
from uuid import uuid4

from turnlens import Environment, Episode, Grade, Reward, Task, register


@register("anything")
class Anything(Environment):
    def tasks(self, split: str) -> list[Task]:
        count = 3000 if split == "train" else 1
        return [Task(id=f"{split}-{number}", prompt=f"Say {split} {number}.") for number in range(count)]


@register("marked")
class Marked(Reward):
    """Pays at random, so that every group is trained on. Its reason is a mark that the ledger has too."""

    ledger: str
    seconds: float

    def grade(self, task: Task, episode: Episode) -> Iterator[Grade]:
        time.sleep(self.seconds)
        mark = uuid4().hex
        with Path(self.ledger).open("a") as ledger:
            ledger.write(f"{os.getpid()} {mark}\n")
        yield Grade(int(mark[:6], 16) / 16**6, mark)
