from collections.abc import Iterator, Sequence
from functools import partial
from typing import Literal

from rollouts.episode import Episode, Task
from rollouts.judges import Case, Judge, Question
from rollouts.judging.hearing import Hearing
from rollouts.rewards import Grade


class TurnJudge(Judge):
    """Was this turn useful? It sees the episode up to that turn's results, and nothing later."""

    question: Question = (
        "Did the last turn bring new information, or make progress, that helps with the request?"
    )
    """A question that yes or no answers. Yes is paid."""
    turns: Literal["calls", "all"] = "calls"
    """Judge the turns that call a tool, or all of them."""
    pay_failures: bool = False
    """Off, a turn whose calls all failed or were refused gets 0 unasked, so trying is not paid for."""
    pay_repeats: bool = False
    """Off, a turn that only repeats earlier results gets 0 unasked, so a lax judge cannot pay for it."""

    def cases(self, task: Task, episodes: Sequence[Episode]) -> Iterator[Case]:
        for episode in episodes:
            for place, turn in enumerate(episode.turns):
                # A call may lack its result, as at the end of an imported episode.
                answered = any(call.result is not None for call in turn.tool_calls)
                if turn.sampled and (answered if turn.tool_calls else self.turns == "all"):
                    yield Case([episode], partial(self._decide, task, episode, place), turn.index)

    def _decide(self, task: Task, episode: Episode, place: int, hearing: Hearing) -> list[Grade]:
        calls = episode.turns[place].tool_calls
        if not self.pay_failures and calls and not any(call.succeeded for call in calls):
            return [Grade(0, "No call ran without an error, so the judge was not asked.")]
        if not self.pay_repeats and _only_repeats(episode, place):
            return [Grade(0, "An earlier call had the same result, so the judge was not asked.")]
        return [hearing.yes_or_no(hearing.quote(task, episode, turns=place + 1), self.question)]


def _only_repeats(episode: Episode, place: int) -> bool:
    """A short result, such as `ok`, says too little to tell by itself; then the arguments count too."""
    earlier = [call for turn in episode.turns[:place] for call in turn.tool_calls]
    calls = episode.turns[place].tool_calls
    return bool(calls) and all(
        any(
            (call.name, call.result) == (one.name, one.result)
            and (len(call.result or "") > 20 or call.arguments.split() == one.arguments.split())
            for one in earlier
        )
        for call in calls
    )
