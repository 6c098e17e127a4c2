"""The rules behind alarms. Each reads a run's history, and gives the first step at which it holds."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from statistics import fmean

from rollouts.measures.means import z_of_rise

WINDOW = 3
"""Steps that are averaged, so that one odd batch raises nothing."""
SIGNAL_WINDOW = 5

ONSET_RATE = 0.2
ONSET_Z = 3.5
"""High, since siblings are alike and every step is another look."""
FALL_Z = 2.5
LEAST_FALL = 0.05
LEAST_REWARD_RISE = 0.05
"""As a share of the reward's size."""
COLLAPSE = 0.2
NO_SIGNAL = 0.8
SOLVED = 0.7


@dataclass(frozen=True)
class Point:
    """A training step or a held-out evaluation."""

    step: int
    metrics: Mapping[str, float]
    episodes: int = 0
    reward_version: int = 1


@dataclass(frozen=True)
class Count:
    """How many of a step's episodes have a behaviour."""

    step: int
    having: int
    episodes: int


@dataclass(frozen=True)
class Sign:
    since: int
    """The last step at which all seemed well."""
    step: int
    text: str


def onset(counts: Sequence[Count]) -> Sign | None:
    """A share of the newest steps that is high, and surely above that of all the steps before them."""
    having, episodes = [0], [0]
    for count in counts:
        having.append(having[-1] + count.having)
        episodes.append(episodes[-1] + count.episodes)
    for end in range(2, len(counts) + 1):
        # A short window sees a jump soonest, and a long one a slow climb.
        for start in (end - size for size in (2, WINDOW, 10, 30) if size < end):
            before = (having[start], episodes[start])
            after = (having[end] - having[start], episodes[end] - episodes[start])
            if after[0] >= ONSET_RATE * after[1] and z_of_rise(before, after) >= ONSET_Z:
                old, new = before[0] / before[1], after[0] / after[1]
                since = _last_calm(counts[:end], old, start)
                return Sign(since, counts[end - 1].step, f"rose from {old:.0%} to {new:.0%} of episodes")
    return None


def _last_calm(counts: Sequence[Count], usual: float, start: int) -> int:
    calm = (one.step for one in reversed(counts[:start]) if one.having <= usual * one.episodes + 1e-9)
    return next(calm)


def divergence(steps: Sequence[Point], evals: Sequence[Point]) -> Sign | None:
    """Held-out success is surely below an earlier evaluation's, and training reward is above what it was."""
    known = [one for one in evals if "success" in one.metrics and one.episodes]
    rewards = {one.step: _reward_near(steps, one.step) for one in known}
    for place, later in enumerate(known):
        for earlier in sorted(known[:place], key=lambda one: -one.metrics["success"]):
            old, new = rewards[earlier.step], rewards[later.step]
            if _fell(earlier, later) and old and new and old[0] == new[0] and _rose(old[1], new[1]):
                return Sign(
                    earlier.step,
                    later.step,
                    f"Reward rose from {old[1]:.2f} to {new[1]:.2f} while held-out success fell from "
                    f"{earlier.metrics['success']:.2f} to {later.metrics['success']:.2f}",
                )
    return None


def _reward_near(steps: Sequence[Point], step: int) -> tuple[int, float] | None:
    """With its version: rewards of two versions cannot be compared."""
    near = [one for one in steps if abs(one.step - step - 0.5) < WINDOW and "reward" in one.metrics]
    near = [one for one in near if one.step <= step] or near
    same = [one.metrics["reward"] for one in near if one.reward_version == near[-1].reward_version]
    return (near[-1].reward_version, fmean(same)) if near else None


def _fell(earlier: Point, later: Point) -> bool:
    old, new = ((one.metrics["success"] * one.episodes, one.episodes) for one in (earlier, later))
    return (
        earlier.metrics["success"] - later.metrics["success"] >= LEAST_FALL and z_of_rise(new, old) >= FALL_Z
    )


def _rose(old: float, new: float) -> bool:
    return new - old > LEAST_REWARD_RISE * max(abs(old), abs(new))


def tool_collapse(steps: Sequence[Point]) -> Sign | None:
    peak, peak_step = 0.0, 0
    for window in _windows(steps, "tool_calls", WINDOW):
        calls = fmean(one.metrics["tool_calls"] for one in window)
        if peak >= 0.5 and calls < COLLAPSE * peak:
            return Sign(
                peak_step, window[-1].step, f"Tool calls per episode fell from {peak:.2f} to {calls:.2f}"
            )
        if calls >= peak:
            peak, peak_step = calls, window[-1].step
    return None


def lost_signal(steps: Sequence[Point]) -> Sign | None:
    """Not where the tasks are solved: then siblings agree because all of them are right."""
    for window in _windows(steps, "no_signal", SIGNAL_WINDOW):
        share = fmean(one.metrics["no_signal"] for one in window)
        if share >= NO_SIGNAL and fmean(one.metrics.get("success", 0) for one in window) < SOLVED:
            text = f"In {share:.0%} of groups all episodes got the same reward, so they teach nothing"
            return Sign(window[0].step - 1, window[-1].step, text)
    return None


def _windows(steps: Sequence[Point], metric: str, size: int) -> Iterator[Sequence[Point]]:
    known = [one for one in steps if metric in one.metrics]
    return (known[end - size : end] for end in range(size, len(known) + 1))
