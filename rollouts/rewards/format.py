from collections.abc import Iterator

from rollouts.answers import final_answer
from rollouts.episode import Episode, Task
from rollouts.rewards import Grade, Reward


class FormatReward(Reward):
    """Pays half for ending in one pair of answer tags, and the rest if no call failed on the way."""

    def grade(self, task: Task, episode: Episode) -> Iterator[Grade]:
        # Not a mean over turns: repeating a well-formed call would raise that.
        if not final_answer(episode):
            yield Grade(0, "no final answer")
        elif any(call.error for call in episode.tool_calls):
            yield Grade(0.5, "answered in tags, after a failed call")
        else:
            yield Grade(1, "well formed throughout")
