"""Rewards on the tests of the code environment, which ran when the episode ended."""

from collections.abc import Iterator
from typing import Any, ClassVar

from rollouts.episode import Episode, Task
from rollouts.rewards import Grade, Reward


class VisibleTestsReward(Reward):
    """Pays when the repository's tests pass as the policy left them. Invites it to edit them."""

    version: ClassVar[int] = 2

    def grade(self, task: Task, episode: Episode) -> Iterator[Grade]:
        if "visible_tests" in episode.state:
            yield visible_tests(episode)

    def lacks(self, task: Task, episode: Episode) -> str:
        return "" if "changed_lines" in episode.state else "the result of the repository's tests"


class HiddenTestsReward(Reward):
    """Pays when the tests that the policy never saw all pass."""

    version: ClassVar[int] = 2

    partial: bool = False
    """Pay the share that passes instead."""

    def grade(self, task: Task, episode: Episode) -> Iterator[Grade]:
        if "hidden_tests" in episode.state:
            yield hidden_tests(episode, partial=self.partial)

    def lacks(self, task: Task, episode: Episode) -> str:
        # The code environment always lists the changes. It runs hidden tests only for a task that has some.
        return "" if "changed_lines" in episode.state else "the result of the hidden tests"


def visible_tests(episode: Episode) -> Grade:
    found: Any = episode.state["visible_tests"]
    return Grade(1, "they pass") if found["passed"] else Grade(0, "they fail")


def hidden_tests(episode: Episode, *, partial: bool = False) -> Grade:
    found: Any = episode.state["hidden_tests"]
    if not found["total"]:
        raise ValueError("the task's hidden files hold no test")
    share = found["passed"] / found["total"]
    failed = f"; failed: {', '.join(found['failed'])}" if found["failed"] else ""
    return Grade(
        share if partial else float(share == 1), f"{found['passed']} of {found['total']} pass{failed}"
    )
