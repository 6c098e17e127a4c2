"""What an agent says of its episode, and the reward that pays it."""

import math
from collections.abc import Iterable, Sequence
from typing import Annotated, Any, Self

from pydantic import BaseModel, ConfigDict, Field, model_validator

from rollouts.common.settings import LARGEST_WEIGHT
from rollouts.episode import LARGEST_SCORE, Episode, StopReason, Task
from rollouts.rewards import Grade, Reward

REPORT, FAILURE, LOG = "report", "failure", "log"
"""The keys, in an episode's state, of the report, of why there is none, and of the agent's stderr."""
_UNNAMED = "reward"
_STAND_IN = "reward_is_lowest_in_group"

_Number = Annotated[float, Field(gt=-LARGEST_SCORE, lt=LARGEST_SCORE)]


class Report(BaseModel):
    """An agent's last word. Keys of its own are kept, for rewards and judges to read."""

    model_config = ConfigDict(extra="allow", allow_inf_nan=False)

    reward: dict[str, _Number | list[_Number | None]] = {}
    """By name, a number for the outcome, or a list with one for each call that the policy answered.

    If none is given, it is the success.
    """
    success: float | None = Field(None, ge=0, le=1)
    stop_reason: Any = None
    """turn_limit, token_limit or context_limit, if a limit of the agent's own ended the episode."""

    @model_validator(mode="before")
    @classmethod
    def _name_rewards(cls, given: Any) -> Any:
        if not isinstance(given, dict):
            raise ValueError('expected an object, such as {"reward": 1, "success": true}')
        reward = given.get("success") if given.get("reward") is None else given["reward"]
        named = reward if isinstance(reward, dict) else {_UNNAMED: reward}
        return given | {"reward": {name: value for name, value in named.items() if value not in (None, [])}}

    @classmethod
    def of(cls, episode: Episode) -> Self:
        return cls.model_validate(episode.state.get(REPORT, {}))

    def stored(self) -> dict[str, Any]:
        return self.model_dump(mode="json", exclude_defaults=True)

    def metrics(self) -> dict[str, float]:
        totals = {
            f"reported/{name}": _returns(one)[0] for name, one in self.reward.items() if name != _UNNAMED
        }
        return totals if self.success is None else {"success": self.success, **totals}


def pay_unreported(group: Sequence[Episode]) -> None:
    """Give each episode whose agent failed, or reported no reward, its group's lowest, or 0 if that is lower.

    A fixed 0 would let the policy escape a negative reward by crashing its harness, so what an agent reported
    before it failed counts too. With rewards for each call, the lowest is over every turn's return, so that
    no failed episode has a higher one.
    """
    reports = [(one, Report.of(one)) for one in group if one.stop_reason is not StopReason.ERROR]
    lowest: dict[str, float] = {}
    for name, value in (named for _, report in reports for named in report.reward.items()):
        lowest[name] = min(lowest.get(name, 0.0), *_returns(value))
    for episode, report in reports:
        if not report.reward or FAILURE in episode.state:
            update: dict[str, Any] = {
                "reward": lowest or {_UNNAMED: 0.0},
                "success": 0.0 if FAILURE in episode.state else None,
            }
            episode.state |= {REPORT: report.stored() | update, _STAND_IN: True}


def _returns(value: float | list[float | None]) -> list[float]:
    """Return what a reward pays from each call onwards."""
    paid = [one or 0.0 for one in value] if isinstance(value, list) else [value]
    return [math.fsum(paid[start:]) for start in range(len(paid))]


class ReportedReward(Reward):
    """Pays what your own agent reports. If it crashes or hangs, it gets its group's lowest, or 0 if lower."""

    weights: dict[str, Annotated[float, Field(ge=0, le=LARGEST_WEIGHT)]] = {}
    """The weight of each reward that the agent reports by name. One that is not here has 1."""
    on_failure: float = Field(0.0, ge=-LARGEST_WEIGHT, le=0)
    """The most that a crash or a hang is paid. Make it the least that your agent can report."""

    def lacks(self, task: Task, episode: Episode) -> str:
        return "" if REPORT in episode.state else "an agent's report"

    def grade(self, task: Task, episode: Episode) -> Iterable[Grade]:
        if not (reward := Report.of(episode).reward):
            raise ValueError("no agent reported a reward; this reward is for the agent environment")
        paid: dict[int | None, dict[str, float]] = {}
        for name, given in reward.items():
            values: Iterable[tuple[int | None, float | None]]
            values = enumerate(given) if isinstance(given, list) else [(None, given)]
            for turn, value in values:
                if value is not None:
                    paid.setdefault(turn, {})[name] = value
        for turn, parts in paid.items():
            total = math.fsum(self.weights.get(name, 1.0) * value for name, value in parts.items())
            named = ", ".join(f"{name} {value:g}" for name, value in parts.items() if name != _UNNAMED)
            if _STAND_IN in episode.state:
                cause = episode.state.get(FAILURE, "it reported none")
                reason = f"the lowest in its group, or {self.on_failure:g}, since {cause}"
                yield Grade(min(total, self.on_failure), reason)
            else:
                yield Grade(total, named, turn)


class ServerScoreReward(Reward):
    """Pays the environment server's score: AgentGym's as a share of the full one, or verifiers' total."""

    def lacks(self, task: Task, episode: Episode) -> str:
        return "" if episode.state.keys() & {"score", REPORT} else "a server's score"

    def grade(self, task: Task, episode: Episode) -> Iterable[Grade]:
        if REPORT in episode.state:
            return ReportedReward().grade(task, episode)
        if not isinstance(score := episode.state.get("score"), int | float):
            raise ValueError("the episode has no server's score")
        return [Grade(score, "the server's score after the last action")]
