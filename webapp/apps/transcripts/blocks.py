"""Keeps a packed copy of what lists sort and group by, so that they need not read millions of rows.

A block holds a range of a run's ids. Triggers note every write to an episode as a `Change`, in the writer's
transaction. Readers pass over a block that has one and read those episodes' own rows, so they never lag. A
worker builds the block again later.
"""

import json
import threading
from collections import Counter
from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass
from datetime import timedelta
from functools import cached_property, lru_cache
from typing import Any, NamedTuple
from uuid import UUID

import numpy as np
import psycopg
from cachetools import LRUCache
from django.core.exceptions import EmptyResultSet
from django.db import connection, transaction
from django.db.models import Func, Lookup, Q, QuerySet, TextField
from django.db.models.expressions import Col
from django.db.models.functions import Now

from webapp.apps.runs.models import Run
from webapp.apps.transcripts.columns import PLAIN_COLUMNS, SCORE, metadata_keys
from webapp.apps.transcripts.frames import OF_CALLS, Array, Bounds, Column, Frame, Term, read_frames
from webapp.apps.transcripts.models import Block, BlockColumn, Change, Episode

SIZE = 4096
MOST_SCORES = 50
MOST_METADATA_KEYS = 24
"""How many a block holds. Any other is read from the episodes' rows."""
_SETTLING = timedelta(seconds=5)
"""How long changes gather before a block is built, since more tend to follow."""
_END = 2**62
_LOCK = 0x626C6F63
_LOADED_AT_ONCE = 32
_NO_VALUES = Bounds(None, None, True)
_RUN_FIELDS = {"run": "id", "project": "project"}

_TAKE_CHANGES = """
WITH taken AS (DELETE FROM transcripts_change WHERE run_id = %(run)s RETURNING ids),
changed AS (SELECT range_agg(ids) AS ids FROM taken WHERE ids IS NOT NULL)
SELECT ids IS NOT NULL, ARRAY(
    SELECT id FROM transcripts_block WHERE run_id = %(run)s AND ids && int8range(after, last, '(]')
) FROM changed
"""
_FRESH = """
SELECT listed.id, coalesce((
    SELECT json_agg(json_build_array(block.id, after, last, {bounds}) ORDER BY after)::text
    FROM transcripts_block block
    WHERE run_id = listed.id AND NOT coalesce(changed.ids && int8range(after, last, '(]'), false)
), '[]')
FROM ({runs}) listed (id)
LEFT JOIN (SELECT run_id, range_agg(ids) AS ids FROM transcripts_change GROUP BY 1) changed
ON run_id = listed.id
"""
_COLUMNS = """
SELECT block_id, name, types, parts FROM transcripts_blockcolumn WHERE block_id = ANY(%s) AND name = ANY(%s)
"""

_cache: LRUCache[object, tuple[str, list[bytes]]] = LRUCache(
    128 * 2**20, lambda packed: 1000 + sum(map(len, packed[1]))
)
"""The packed columns that were read last. A block is replaced and never edited, so none goes stale."""
_cache_lock = threading.Lock()


class Range(NamedTuple):
    """The episodes of a run whose ids lie past `after`, up to `last`."""

    run: UUID
    after: int
    last: int

    @property
    def condition(self) -> Q:
        return Q(run=self.run, id__gt=self.after, id__lte=self.last)


@dataclass(frozen=True)
class Stored:
    """A block that no change has touched."""

    id: int
    range: Range
    bounds: dict[str, Bounds]

    def open_terms(self, terms: Iterable[Term]) -> list[Term]:
        """Return the terms that its bounds do not settle."""
        return [term for term in terms if not term.must_hold(self.bounds[term.column])]


@dataclass(frozen=True)
class Selection:
    """The episodes that pass a filter."""

    scope: QuerySet[Episode]
    episodes: QuerySet[Episode]
    """Those of the scope that pass."""
    terms: Sequence[Term]
    """Conditions that all of them meet."""
    complete: bool = False
    """Whether every episode of the scope passes that meets the terms, and is in all of `among`."""
    among: Sequence[QuerySet[Any, Any]] = ()
    """Queries of other tables for episodes' ids, which are quicker than a join."""


class Blocks:
    """The blocks that hold a selection's episodes with these columns, and the gaps between them."""

    def __init__(self, selection: Selection, names: Collection[str]) -> None:
        self.selection, self.names = selection, names
        runs, self._has_whole_runs = _runs_of(selection.scope)
        self.stored: list[Stored] = []
        self._gaps: list[Range] = []
        for run, blocks in _fresh(runs, {"id", *names, *(term.column for term in selection.terms)}):
            self._gaps += _gaps_between(run, [(one.range.after, one.range.last) for one in blocks])
            self.stored += [one for one in blocks if one.bounds["id"].low is not None]

    @cached_property
    def gaps(self) -> Q | None:
        """The condition that an episode is in no block."""
        whole = [gap.run for gap in self._gaps if (gap.after, gap.last) == (0, _END)]
        parts = [gap.condition for gap in self._gaps if (gap.after, gap.last) != (0, _END)]
        return Q(Q(run__in=whole), *parts, _connector=Q.OR) if self._gaps else None

    def matching(self, terms: Sequence[Term]) -> list[Stored]:
        """Return the blocks in which an episode may meet the terms."""
        return [one for one in self.stored if all(term.may_hold(one.bounds[term.column]) for term in terms)]

    def frames(self) -> Iterator[tuple[Frame, Array]]:
        """Yield frames that hold all the selected episodes, each with whether its episodes are selected."""
        selection = self.selection
        stored, terms, among = self.matching(selection.terms), selection.terms, selection.among
        if not (selection.complete and self._has_whole_runs):
            terms, among = (), [selection.episodes.values("id")]
        required = list(map(_sorted_ids, among)) if stored else []
        stored = [one for one in stored if all(len(between(ids, *one.bounds["id"][:2])) for ids in required)]
        for frame, passing in load(stored, self.names, terms):
            for ids in required:
                passing &= np.isin(frame.ids, between(ids, *frame.ids[[0, -1]]))
            yield frame, passing
        if self.gaps:
            for frame in read_frames(selection.episodes.filter(self.gaps), self.names, SIZE):
                yield frame, frame.passing(())


def load(
    blocks: Sequence[Stored], names: Collection[str], terms: Sequence[Term]
) -> Iterator[tuple[Frame, Array]]:
    """Yield the blocks' frames with these columns, each with whether its episodes meet the terms."""
    for start in range(0, len(blocks), _LOADED_AT_ONCE):
        some = [(one, one.open_terms(terms)) for one in blocks[start : start + _LOADED_AT_ONCE]]
        wanted = {*names, *(term.column for _, own in some for term in own)}
        found = _read_columns([one for one, _ in some], {"id", *wanted})
        for block, own in some:
            if columns := found.get(block.id):
                ids = columns.pop("id").codes.astype(np.int64) + int(block.bounds["id"].low)
                for name in wanted - columns.keys():
                    columns[name] = Column(np.empty(0), np.zeros(len(ids), np.uint8))
                frame = Frame(ids, columns)
                yield frame, frame.passing(own)
            else:  # a worker has replaced it meanwhile
                episodes = Episode.objects.filter(block.range.condition)
                for frame in read_frames(episodes, {*names, *(term.column for term in terms)}, SIZE):
                    yield frame, frame.passing(terms)


def _read_columns(blocks: Sequence[Stored], names: set[str]) -> dict[int, dict[str, Column]]:
    """Return by block id those of the columns that it has. A block that is gone may be left out."""
    keys = {one.id: (one.id, one.range.run.int) for one in blocks}
    with _cache_lock:
        packed = {
            block: {name: own for name in names if (own := _cache.get((key, name)))}
            for block, key in keys.items()
        }
    if lacking := {block: missing for block, own in packed.items() if (missing := names - own.keys())}:
        # Every block has ids, so they show whether it is still there.
        rows = fetch_binary(_COLUMNS, [list(lacking), list({"id"}.union(*lacking.values()))])
        for block in lacking.keys() - {row[0] for row in rows}:
            del packed[block]
        with _cache_lock:
            for block, name, types, parts in rows:
                packed[block][name] = _cache[keys[block], name] = types, parts
    return {block: {name: Column.unpack(*one) for name, one in own.items()} for block, own in packed.items()}


def fetch_binary(sql: str, parameters: Sequence[Any]) -> list[tuple[Any, ...]]:
    """Return a query's rows. Django's own cursor would have bytes sent as hexadecimal text."""
    connection.ensure_connection()
    with connection.wrap_database_errors, psycopg.Cursor(connection.connection) as cursor:
        statement = psycopg.ClientCursor(connection.connection).mogrify(sql, parameters)
        return cursor.execute(statement.encode(), binary=True, prepare=False).fetchall()


def unpack_ids(packed: bytes | None) -> Array:
    """Return in order the ids that SQL has joined with `string_agg(int8send(id), '')`."""
    return np.sort(np.frombuffer(packed or b"", ">i8").astype(np.int64))


def between(ids: Array, low: float, high: float) -> Array:
    """Return those of these sorted ids that lie within the ends."""
    return ids[ids.searchsorted(int(low)) : ids.searchsorted(int(high), "right")]


def _sorted_ids(ids: QuerySet[Any, Any]) -> Array:
    try:
        sql, parameters = ids.order_by().query.sql_with_params()
    except EmptyResultSet:
        return unpack_ids(None)
    ((packed,),) = fetch_binary(f"SELECT string_agg(int8send(id), '') FROM ({sql}) ids (id)", parameters)
    return unpack_ids(packed)


def _runs_of(scope: QuerySet[Episode]) -> tuple[QuerySet[Run], bool]:
    """Return runs that hold all of a scope's episodes, and whether it has all of theirs."""
    runs, where, used = Run.objects.all(), scope.query.where, 0
    for one in where.children if where.connector == Q.AND and not where.negated else ():
        if isinstance(one, Lookup) and isinstance(column := one.lhs, Col):
            field = _RUN_FIELDS.get(column.target.name)
            if field and column.alias == Episode._meta.db_table and one.lookup_name in ("exact", "in"):
                runs, used = runs.filter(**{f"{field}__{one.lookup_name}": one.rhs}), used + 1
    return runs, used == len(where.children)


def _fresh(runs: QuerySet[Run], names: Collection[str]) -> Iterator[tuple[UUID, Sequence[Stored]]]:
    """Yield each run with its unchanged blocks that have all these columns, in order."""
    try:
        sql, parameters = runs.values("id").query.sql_with_params()
    except EmptyResultSet:
        return
    bounds = ", ".join(["coalesce(bounds -> %s, bounds -> %s)"] * len(names))
    keys = [key for name in names for key in (name, SCORE if name.startswith(SCORE) else name)]
    with connection.cursor() as cursor:
        cursor.execute(_FRESH.format(runs=sql, bounds=bounds), [*keys, *parameters])
        rows = cursor.fetchall()
    yield from ((run, _parse_blocks(run, tuple(names), text)) for run, text in rows)


@lru_cache(16)
def _parse_blocks(run: UUID, names: tuple[str, ...], text: str) -> Sequence[Stored]:
    # Postgres writes a large float as a whole number, which would not equal it.
    blocks = (one for one in json.loads(text, parse_int=float) if None not in one)
    return [
        Stored(
            int(key), Range(run, int(after), int(last)), dict(zip(names, map(Bounds._make, own), strict=True))
        )
        for key, after, last, *own in blocks
    ]


def _gaps_between(run: UUID, covered: Iterable[tuple[int, int]]) -> Iterator[Range]:
    reached = 0
    for after, last in (*covered, (_END, _END)):
        if after > reached:
            yield Range(run, reached, after)
        reached = last


@transaction.atomic
def build_next() -> bool:
    """Drop the changed blocks of the run that has waited longest, and build one. Returns whether one had."""
    due = Change.objects.filter(created_at__lte=Now() - _SETTLING).order_by("created_at")
    if not (run := due.values_list("run_id", flat=True).first()):
        return False
    with connection.cursor() as cursor:
        # Otherwise one worker could take a change that another, which is building, has not seen.
        cursor.execute("SELECT pg_try_advisory_xact_lock(%s)", [_LOCK])
        if not cursor.fetchone()[0]:
            return False
        cursor.execute(_TAKE_CHANGES, {"run": run})
        changed, stale = cursor.fetchone()
    Block.objects.filter(id__in=stale).only("id").delete()
    gaps = list(
        _gaps_between(run, Block.objects.filter(run=run).order_by("after").values_list("after", "last"))
    )
    if not gaps or not Run.objects.filter(id=run).exists():
        return True
    ids = list(
        Episode.objects.filter(gaps[0].condition).order_by("id").values_list("id", flat=True)[: SIZE + 1]
    )
    if changed and len(ids) <= SIZE and gaps[0].last == _END:
        Change.objects.create(run_id=run)  # the run is probably still growing, so its end can wait
        return True
    _build(gaps[0]._replace(last=ids[SIZE - 1]) if len(ids) > SIZE else gaps[0], ids[:SIZE])
    if len(ids) > SIZE or len(gaps) > 1:
        Change.objects.create(run_id=run, created_at=Now() - _SETTLING)
    return True


def _build(covered: Range, ids: Sequence[int]) -> None:
    # An episode that has come since its ids were read has a change, so this block will not be used.
    episodes = Episode.objects.filter(covered.condition, id__lte=max(ids, default=0))
    keys = Func("score_totals", function="jsonb_object_keys", output_field=TextField())
    scores = Counter(episodes.values_list(keys, flat=True))
    names = [
        *PLAIN_COLUMNS,
        *OF_CALLS,
        *(SCORE + name for name, _ in scores.most_common(MOST_SCORES) if name),
    ]
    names += metadata_keys(ids[:: len(ids) // 10 + 1])[:MOST_METADATA_KEYS]
    bounds, columns = dict.fromkeys(["id", *names], _NO_VALUES), {}
    for frame in list(read_frames(episodes, names, SIZE))[:1]:
        first, last = frame.ids[[0, -1]].tolist()
        offsets = (frame.ids - first).astype(np.min_scalar_type(last - first))
        columns = frame.columns | {"id": Column(np.empty(0), offsets)}
        bounds = {name: one.bounds for name, one in frame.columns.items()} | {
            "id": Bounds(first, last, False)
        }
    if len(scores) <= MOST_SCORES:
        bounds[SCORE] = _NO_VALUES  # stands for every other score
    block = Block.objects.create(run_id=covered.run, after=covered.after, last=covered.last, bounds=bounds)
    packed = ((name, *column.pack()) for name, column in columns.items())
    BlockColumn.objects.bulk_create(
        BlockColumn(block=block, name=name, types=types, parts=parts) for name, types, parts in packed
    )
