from collections.abc import Iterator
from typing import Literal

from rollouts.episode import Episode, Task
from rollouts.rewards import Grade, Reward


class ToolCallReward(Reward):
    """Pays for a tool call that ran without error."""

    pay: Literal["once", "every_call"] = "once"
    """Paying for every call teaches the policy to repeat useless ones."""

    def grade(self, task: Task, episode: Episode) -> Iterator[Grade]:
        paid = False
        for turn in episode.turns:
            if not turn.tool_calls:
                continue
            ran = sum(call.succeeded for call in turn.tool_calls)
            if not ran:
                yield Grade(0, "the call failed", turn.index)
            elif self.pay == "every_call":
                yield Grade(ran, "every call that runs is paid", turn.index)
            elif paid:
                yield Grade(0, "an earlier call was already paid", turn.index)
            else:
                paid = True
                yield Grade(1, "the first call that ran", turn.index)
