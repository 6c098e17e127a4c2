"""Groups a list's episodes by a key, such as the tool or the task, with their counts, success and reward.

Counts are of stored episodes, so that they equal the list that a row opens. Means weigh each episode by
those that it stands for, so that thinning does not bias them.
"""

import heapq
import math
from collections import defaultdict
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any, NamedTuple

import numpy as np
from django.db.models import QuerySet

from rollouts.analysis.stats import Estimate
from rollouts.analysis.stats.means import ClusterSums, clustered_mean
from rollouts.common.errors import FieldRefusal
from webapp.apps.behaviours.models import Finding
from webapp.apps.behaviours.sums import COLUMNS, Keyed, Sums, sum_by
from webapp.apps.review.consensus import counted_reviews
from webapp.apps.review.filters import EpisodeFilter
from webapp.apps.review.models import Annotation
from webapp.apps.transcripts.blocks import Blocks, between, fetch_binary, unpack_ids
from webapp.apps.transcripts.columns import SCORE, is_metadata_key, masked_values
from webapp.apps.transcripts.frames import Array, Column, Frame
from webapp.apps.transcripts.models import Episode
from webapp.common.cleaning import clean_text

KEYS = ("tool", "command", "task", "stop_reason", "finding", "label", "step", "split", "reward")
MAX_ROWS = 10_000
BINS = 10
"""How many ranges a number is cut into, if it has more values than that."""
ORDERS = ("episodes", "success", "reward", "errors")

_ATTACHED = ("finding", "label")
"""The keys that lie in tables of their own."""
_BY_KEY = """
SELECT key, string_agg(int8send(episode), '') FROM ({pairs}) pairs (episode, key)
WHERE episode BETWEEN %s AND %s GROUP BY key
"""
_LABELS = """
({annotated}) UNION ALL SELECT episode, key FROM ({reviewed}) reviews (episode, labels)
JOIN review_label label ON label.id = ANY(labels)
"""

Frames = Sequence[tuple[Frame, Array]]
"""Frames, each with whether its episodes are in the list."""


@dataclass(frozen=True)
class Row:
    group: str | None
    """The key as episodes are grouped by it, before masking."""
    key: str | None
    episodes: int
    calls: int
    errors: int
    success: Estimate | float | None
    reward: Estimate | float | None
    terms: dict[str, Any]
    """The filter's terms that choose these episodes."""
    query: str


class Point(NamedTuple):
    """A key's episodes in one span of steps."""

    episodes: float
    success: float | None
    reward: float | None


class Breakdown:
    """The episodes that pass a filter, grouped by a key."""

    def __init__(self, scope: QuerySet[Episode], form: EpisodeFilter, by: str) -> None:
        by = f"{SCORE}{form.chosen.get('score', 'success')}" if by == "score" else by
        self.score = by.removeprefix(SCORE) if by.startswith(SCORE) else ""
        if not (by in KEYS or is_metadata_key(by) or 0 < len(self.score) <= 200) or clean_text(by) != by:
            raise FieldRefusal({"by": f"must be one of {', '.join(KEYS)}, score.NAME or metadata.NAME"})
        self.form, self.by, self._selection = form, by, form.selection(scope)
        self.episodes = self._selection.episodes
        self._numbers: dict[str | None, int] = {None: 0}
        """The number of each group."""
        self._ranges: dict[str | None, tuple[float, float]] = {}
        """The lowest and highest value of each group, if the key is a score or the reward."""

    def rows(self, limit: int = MAX_ROWS, order: str = "episodes") -> tuple[list[Row], int]:
        """Return the first rows in one of the `ORDERS`, and how many there are in all."""
        keys, counts, means = self._sums.by_key()
        groups, rank = list(self._numbers), {"episodes": -counts[:, 0], "errors": -counts[:, 2]}.get(order)
        if rank is None:
            size, total = means[order == "reward"][:, 2:4].T
            rank = np.divide(total, size, out=np.full(len(keys), math.inf), where=size > 0)
        # Only those that tie with the last are left for Python to sort, since there may be a million.
        places = np.lexsort((-counts[:, 0], rank))[:limit]
        if len(keys) > limit:
            tied = (rank == rank[places[-1]]) & (counts[:, 0] == counts[places[-1], 0])
            places = np.union1d(places, tied.nonzero()[0])
        ties = map(self._tie_breaker, map(groups.__getitem__, keys[places].tolist()))
        ranked = zip(rank[places].tolist(), (-counts[places, 0]).tolist(), ties, places.tolist(), strict=True)
        places = np.array([one[-1] for one in heapq.nsmallest(limit, ranked)], int)
        shown = list(map(groups.__getitem__, keys[places].tolist()))
        sums = (one[places].tolist() for one in (counts.astype(int), *means))
        return list(map(self._row, shown, masked_values([self.by] * len(shown), shown), *sums)), len(keys)

    def step_width(self, spans: int) -> int:
        """Return the steps in a span, for there to be about this many spans. 0 if there are no steps."""
        steps, _ = self._sums.all_steps()
        return int(steps[-1] - steps[0]) // spans + 1 if len(steps) else 0

    def episodes_by_step(self, width: int) -> dict[int, float]:
        """Return how many episodes the list stands for, by the first step of each span."""
        steps, weights = self._sums.all_steps()
        steps, weights = sum_by(steps - steps % width, weights)
        return dict(zip(steps.tolist(), weights[:, 0].tolist(), strict=True))

    def by_step(self, width: int, keys: Sequence[str | None]) -> dict[str | None, dict[int, Point]]:
        """Return the points of these keys, by the first step of each span."""
        sums, groups = self._sums, list(self._numbers)
        found = sums.by_step(width, [self._numbers[key] for key in keys])
        points: dict[str | None, dict[int, Point]] = defaultdict(dict)
        for key, step, own in zip(*(one.tolist() for one in found), strict=True):
            success, reward = own[2] / own[1] if own[1] else None, own[4] / own[3] if own[3] else None
            points[groups[key]][step] = Point(own[0], success, reward)
        return points

    def courses(self, width: int, measure: str) -> tuple[dict[str | None, list[float]], list[int]]:
        """Return each key's first, highest and last mean `success` or `reward` by span, and the spans."""
        keys, steps, sums = self._sums.by_step(width, None)
        size, total = sums[:, 1:3].T if measure == "success" else sums[:, 3:5].T
        known = (size > 0) & (keys > 0)
        if not known.any():
            return {}, []
        keys, means, groups = keys[known], total[known] / size[known], list(self._numbers)
        starts = np.diff(keys, prepend=0).nonzero()[0]
        found = np.column_stack(
            [means[starts], np.maximum.reduceat(means, starts), means[np.roll(starts, -1) - 1]]
        )
        named = map(groups.__getitem__, keys[starts].tolist())
        return dict(zip(named, found.tolist(), strict=True)), np.unique(steps[known]).tolist()

    def _tie_breaker(self, group: str | None) -> tuple[float, str]:
        if group is None:
            return math.inf, ""
        return int(group) if self.by == "step" else self._ranges.get(group, (0, 0))[0], group

    def _row(self, group: str | None, key: str | None, counts: list[int], *means: list[Any]) -> Row:
        terms: dict[str, Any] = {"lacks": self.by} if group is None else {self.by: key}
        if group in self._ranges:
            low, high = self._ranges[group]
            key = f"{low:.10g}" if low == high else f"{low:.4g} to {high:.4g}"
            terms = {"score": self.score, "score_min": low, "score_max": high}
            terms = terms if self.score else {"reward_min": low, "reward_max": high}
        elif self.by == "step" and group is not None:
            terms = {"step_from": key, "step_to": key}
        success, reward = (
            clustered_mean(ClusterSums._make([*sums, are_shares])) if sums[0] else None
            for sums, are_shares in zip(means, self._sums.are_shares, strict=True)
        )
        episodes, calls, errors = counts
        return Row(group, key, episodes, calls, errors, success, reward, terms, self.form.narrowed(terms))

    @cached_property
    def _sums(self) -> Sums:
        blocks = Blocks(self._selection, {*COLUMNS, self.by}.difference(_ATTACHED))
        frames = [(frame, selected) for frame, selected in blocks.frames() if selected.any()]
        sums = Sums(within_tasks=self.by == "task")
        if frames:
            keyed = self._keying(frames)
            for frame, selected in frames:
                sums.add(frame, selected, keyed(frame, selected))
        return sums

    def _keying(self, frames: Frames) -> Callable[[Frame, Array], Keyed]:
        """Return the function that pairs a frame's selected episodes with their keys."""
        if self.by in _ATTACHED:
            ids = _attached(self.by, frames)
            return partial(_keyed_by_ids, dict(zip(self._number(ids), ids.values(), strict=False)))
        if self.score or self.by == "reward":
            lows = self._cut_ranges(frames)
            return partial(self._keyed_by_range, lows)
        return self._keyed_by_value

    def _number(self, groups: Collection[str | None]) -> list[int]:
        try:
            return list(map(self._numbers.__getitem__, groups))
        except KeyError:
            return [self._numbers.setdefault(group, len(self._numbers)) for group in groups]

    def _keyed_by_value(self, frame: Frame, selected: Array) -> Keyed:
        column = frame.columns[self.by]
        groups: list[str | None] = list(column.values if isinstance(column.values, list) else ())
        if self.by == "step":
            groups = list(map(str, np.asarray(column.values, int).tolist()))
        elif self.by == "task" and groups[:1] == [""]:
            groups[0] = None
        numbers = np.array([*self._number(groups), 0])
        if column.rows is None or column.calls is None or column.errors is None:
            return _keyed_by_code(column.codes, selected, numbers)
        kept = slice(None) if selected.all() else selected.take(column.rows)
        return Keyed(
            column.rows[kept], numbers.take(column.codes[kept]), column.calls[kept], column.errors[kept]
        )

    def _cut_ranges(self, frames: Frames) -> Array:
        """Find the ranges of a number that has been asked for as the key. Returns their lowest values."""
        used = [found for frame, selected in frames if len(found := _used(frame.columns[self.by], selected))]
        distinct = np.unique(np.concatenate([np.empty(0), *(one[: BINS + 1] for one in used)]))
        lows, highs = distinct, distinct
        if len(distinct) > BINS:
            edges = np.linspace(distinct[0], max(one[-1] for one in used), BINS + 1)[1:-1]
            lows, highs = np.full(BINS, math.inf), np.full(BINS, -math.inf)
            for values in used:
                cuts = np.concatenate([[0], values.searchsorted(edges), [len(values)]])
                filled = (cuts[:-1] < cuts[1:]).nonzero()[0]
                lows[filled] = np.minimum(lows[filled], values[cuts[filled]])
                highs[filled] = np.maximum(highs[filled], values[cuts[filled + 1] - 1])
            lows, highs = lows[lows <= highs], highs[lows <= highs]
        # Adding 0 takes the sign from a negative zero.
        self._ranges = {
            repr(low): (low + 0, high + 0) for low, high in np.column_stack([lows, highs]).tolist()
        }
        self._number(self._ranges)
        return lows

    def _keyed_by_range(self, lows: Array, frame: Frame, selected: Array) -> Keyed:
        column = frame.columns[self.by]
        ranges = np.append(lows.searchsorted(column.values, "right"), 0).astype(np.uint8)
        return _keyed_by_code(ranges.take(column.codes), selected, np.arange(len(lows) + 1))


def _used(column: Column, selected: Array) -> Array:
    """Return the distinct numbers that the selected episodes have, in order."""
    values = np.asarray(column.values)
    if selected.all():
        return values
    return values[np.bincount(column.codes[selected], minlength=len(values))[: len(values)] > 0]


def _keyed_by_code(codes: Array, selected: Array, numbers: Array) -> Keyed:
    rows = selected.nonzero()[0]
    rows = rows.take(codes.take(rows).argsort(kind="stable"))
    return Keyed(rows, numbers.take(codes.take(rows)))


def _keyed_by_ids(ids: dict[int, Array], frame: Frame, selected: Array) -> Keyed:
    """Pair episodes with their keys, given the ids of the episodes that have each."""
    rows, left = {}, selected.copy()
    for key, own in ids.items():
        places = frame.ids.searchsorted(own := between(own, frame.ids[0], frame.ids[-1]))
        rows[key] = places[(frame.ids[places] == own) & selected[places]]
        left[rows[key]] = False
    rows[0] = left.nonzero()[0]
    return Keyed(np.concatenate(list(rows.values())), np.repeat(list(rows), list(map(len, rows.values()))))


def _attached(by: str, frames: Frames) -> dict[str | None, Array]:
    """Return the ids of the episodes that have each finding or label, in order."""
    if by == "finding":
        pairs, values = _sql(Finding.objects.flags().values_list("episode", "detector"))
    else:
        annotated, first = _sql(Annotation.objects.labelled().values_list("episode", "label__key"))
        reviewed, second = _sql(counted_reviews().values_list("item__episode", "labels"))
        pairs, values = _LABELS.format(annotated=annotated, reviewed=reviewed), first + second
    ends = [int(min(one.ids[0] for one, _ in frames)), int(max(one.ids[-1] for one, _ in frames))]
    found = {key: unpack_ids(ids) for key, ids in fetch_binary(_BY_KEY.format(pairs=pairs), values + ends)}
    return {key: ids[np.diff(ids, prepend=0) > 0] for key, ids in found.items()}


def _sql(rows: QuerySet[Any, Any]) -> tuple[str, list[Any]]:
    sql, parameters = rows.order_by().query.sql_with_params()
    return sql, list(parameters)
