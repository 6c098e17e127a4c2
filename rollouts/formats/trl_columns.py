"""Tells the rewards among the columns of TRL's completions from the extras that reward functions logged.

TRL writes the rewards first. Within a group, its advantages are a multiple of the centred sum of rewards.
"""

import math
import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from itertools import groupby, takewhile
from typing import Any, NamedTuple

import numpy as np

from rollouts.formats import Json, fields
from rollouts.formats.unread import Unread, quoted

OWN = ("step", "prompt", "completion", "advantage")

_LIKE_REWARD = re.compile("reward|penalt|bonus|format|correct|accura|score|match|verif|judge")
_LIKE_MEASURE = re.compile(
    "latency|time|second|duration|elapsed|_ms$|token|len|count|^n_|^num|entropy|cost|temp"
)
_TOLERANCE = 1e-3
"""TRL works in float32, and adds 1e-4 to a standard deviation."""
_MOST_COLUMNS = 64

Array = np.ndarray[Any, np.dtype[np.float64]]


class Row(NamedTuple):
    position: int
    step: int
    prompt: int
    """A hash."""
    advantage: float
    numbers: dict[str, float]

    @classmethod
    def of(cls, position: int, record: Json) -> "Row":
        others = {name: value for name, value in record.items() if name not in OWN and value is not None}
        return cls(
            position,
            fields.step_of(record.get("step")) or 0,
            hash(fields.as_text(record.get("prompt"))),
            fields.number_of(record.get("advantage")) or 0,
            {name: value for name, value in others.items() if isinstance(value, float)},
        )


@dataclass(frozen=True)
class Columns:
    names: list[str]
    """All that hold floats."""
    rewards: set[str]
    doubts: list[Unread]


class _Fit(NamedTuple):
    least: int
    most: int
    """Bounds on how many of the first columns are rewards."""
    weighted: bool = False


def columns_of(rows: Sequence[Row], known: frozenset[str], other_files: Iterable[Sequence[Row]]) -> Columns:
    """`known` are the rewards that the trainer's state names. Other files are read only if need be."""
    names = _names(rows)
    fit = _fit(rows, names)
    doubts = [Unread("", "the rewards' weights, which the advantages show to differ and which count as 1")]
    doubts = doubts if fit.weighted else []
    if known & set(names):
        return Columns(names, set(known), doubts)
    least, most = fit.least, fit.most
    for others in other_files if least < most else ():
        if _names(others) == names and (theirs := _fit(others, names)).least <= most and theirs.most >= least:
            least, most = max(least, theirs.least), min(most, theirs.most)
        if least == most:
            break
    rewards = set(names[:least])
    for name in names[least:most]:
        values = [row.numbers.get(name, 0) for row in rows]
        paid = _seems_a_reward(name, values)
        rewards |= {name} if paid else set()
        if any(values) and "reward" not in name.lower():
            what = f"the column {quoted(name)}, which may be a reward or a logged extra, and is taken for"
            doubts.append(Unread("", f"{what} {'a reward' if paid else 'a metric'}"))
    return Columns(names, rewards, doubts)


def _names(rows: Sequence[Row]) -> list[str]:
    return list(dict.fromkeys(name for row in rows for name in row.numbers))


def _seems_a_reward(name: str, values: list[float]) -> bool:
    name = fields.snake_case(name)
    if "reward" in name or any(map(math.isnan, values)):
        return True
    if _LIKE_MEASURE.search(name) and not re.search("penalt|bonus", name):
        return False
    return bool(_LIKE_REWARD.search(name)) or all(abs(value) <= 1 for value in values)


def _fit(rows: Sequence[Row], names: list[str]) -> _Fit:
    """The numbers of first columns that explain the advantages: as a plain sum, or else with any weights."""
    counts = range(1, min(len(names), _MOST_COLUMNS) + 1)
    groups = [_centred(list(one), names) for _, one in groupby(rows, lambda row: (row.step, row.prompt))]
    if not any(advantages.any() for _, advantages in groups):
        return _Fit(min(1, len(names)), len(names))
    if unscaled := [count for count in counts if all(_is_sum(*group, count) for group in groups)]:
        return _Fit(unscaled[0], unscaled[-1])
    # With `normalize_then_sum`, each reward is divided by its own deviation first.
    scaled = [(values / (values.std(axis=0) + 1e-4), advantages) for values, advantages in groups]
    for tried in (groups, scaled):
        if fitting := [count for count in counts if _is_explained(tried, np.ones(count))]:
            return _Fit(fitting[0], fitting[-1])
    for count in counts:
        if _is_explained(groups, weights := _best_weights(groups, count)):
            varies = np.asarray(np.concatenate([values for values, _ in groups]).any(axis=0))
            idle = len(list(takewhile(lambda moves: not moves, varies[count:])))
            return _Fit(count, count + idle, weighted=bool(np.ptp(weights[varies[:count]]) > _TOLERANCE))
    return _Fit(min(1, len(names)), len(names))


def _centred(group: list[Row], names: list[str]) -> tuple[Array, Array]:
    """A row for which no reward applied is no part of its group's mean."""
    table = np.array([[*(row.numbers.get(name, 0) for name in names), row.advantage] for row in group])
    table = table[~np.isnan(table[:, :-1]).all(axis=1)]
    table = np.clip(np.nan_to_num(table), -1e30, 1e30)
    table = table - table[:1]  # so that a constant column comes out as exactly 0
    table = table - table.mean(axis=0) if len(table) else np.zeros((1, len(names) + 1))
    return table[:, :-1], np.where(abs(table[:, -1]) < 1e-6, 0, table[:, -1])


def _is_sum(values: Array, advantages: Array, count: int) -> bool:
    return np.allclose(values[:, :count].sum(axis=1), advantages, rtol=1e-5, atol=1e-6)


def _is_explained(groups: Sequence[tuple[Array, Array]], weights: Array) -> bool:
    for values, advantages in groups:
        totals = values[:, : len(weights)] @ weights
        size, wanted = float(np.linalg.norm(totals)), float(np.linalg.norm(advantages))
        if not wanted or not size:
            if max(size, wanted) > _TOLERANCE:
                return False
        elif np.linalg.norm(totals / size - advantages / wanted) > _TOLERANCE:
            return False
    return True


def _best_weights(groups: Sequence[tuple[Array, Array]], count: int) -> Array:
    """Those of length 1 that leave the least of each group's totals unexplained by its advantages."""
    residuals, agreement = [], np.zeros(count)
    for values, advantages in groups:
        direction = advantages / (np.linalg.norm(advantages) or 1)
        residuals.append(values[:, :count] - np.outer(direction, direction @ values[:, :count]))
        agreement += direction @ values[:, :count]
    varies = np.concatenate([values[:, :count] for values, _ in groups]).any(axis=0)
    weights = np.zeros(count)
    if varies.any():
        stacked = np.concatenate(residuals)[:, varies]
        weights[varies] = np.linalg.eigh(stacked.T @ stacked)[1][:, 0]
    return weights if weights @ agreement > 0 else -weights
