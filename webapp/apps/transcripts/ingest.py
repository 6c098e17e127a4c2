"""Stores episodes, from any source. It adds only what is new, so any batch can be sent again.

Most episodes arrive whole. Their turns and scores are copied in first, under ids taken beforehand, so that
the episode's own row is written once, with its summary. Foreign keys are checked when the transaction ends.
"""

import hashlib
import json
import math
from collections.abc import Collection, Iterable, Sequence
from functools import cache
from itertools import chain
from typing import Any, NamedTuple, TypeVar
from uuid import UUID, uuid4

from django.db import connection, transaction
from django.db.models import F, Model
from django.dispatch import Signal

from rollouts import episode as records
from rollouts.analysis.activity import Activity, activity_of
from rollouts.common.errors import Refusal
from rollouts.credit import IMPORTED
from rollouts.episode import mask_episode, mask_group
from webapp.apps.live.actions import announce
from webapp.apps.runs.models import Run
from webapp.apps.transcripts import models
from webapp.apps.transcripts.bulk import copy_rows, execute_on, insert_missing
from webapp.apps.transcripts.records import pack_tokens
from webapp.common.cleaning import clean_text
from webapp.common.secrets import masker

Shared = TypeVar("Shared", models.Task, models.Opening)
Member = tuple[records.Episode, models.Group | None]

MAX_NAME = 200
_SUMMARY_COLUMNS = "turn_count, call_count, error_count, tools_called, advantage, reward, score_totals"
# As in `rollouts.credit.rewards_of`, one failed reward leaves the episode with none, and so does having
# only another trainer's rewards that do not apply.
# The reward is rounded because Postgres refuses a product too small for a float, where Python gives 0.
_SUMMARY = f"""
SELECT * FROM (SELECT count(*) FROM transcripts_turn WHERE episode_id = e.id) turns (turn_count),
(
    SELECT count(*), count(*) FILTER (WHERE error), coalesce(array_agg(DISTINCT left(name, 200)), '{{}}')
    FROM transcripts_toolcall WHERE episode_id = e.id
) calls (call_count, error_count, tools_called),
(
    SELECT (SELECT value FROM transcripts_advantage WHERE episode_id = e.id ORDER BY turn LIMIT 1)
) first_turn (advantage),
(
    SELECT
        CASE WHEN NOT bool_or(failed) FILTER (WHERE is_reward)
            THEN round(coalesce(sum(paid) FILTER (WHERE is_reward), 0), 300) END,
        coalesce(jsonb_object_agg(name, total) FILTER (WHERE total IS NOT NULL), '{{}}')
    FROM (
        SELECT DISTINCT ON (name)
            name,
            bool_or(role = 'reward' AND (status, source) <> ('not_applicable', '{IMPORTED}')) AS is_reward,
            bool_or(status = 'failed') AS failed,
            sum(value::numeric) FILTER (WHERE status = 'ok') AS total,
            sum(value::numeric * weight::numeric) FILTER (WHERE status = 'ok') AS paid
        FROM transcripts_score WHERE episode_id = e.id
        GROUP BY name, version ORDER BY name, version DESC
    ) newest
) scores (reward, score_totals)
"""
_REFRESH = f"UPDATE transcripts_episode e SET ({_SUMMARY_COLUMNS}) = ({_SUMMARY}) WHERE e.id = ANY(%s)"
_INSERT_EPISODES = f"""
INSERT INTO transcripts_episode (
    id, uuid, project_id, run_id, group_id, task_id, opening_id, parent, step, split, stop_reason, metadata,
    superseded, {_SUMMARY_COLUMNS}
)
SELECT
    id, uuid, project_id, run_id, group_id, task_id, opening_id, parent, step, split, stop_reason, metadata,
    false, summary.*
FROM json_populate_recordset(NULL::transcripts_episode, %s::json) e, LATERAL ({_SUMMARY}) summary
ON CONFLICT (uuid) DO NOTHING
"""
_NEXT_IDS = """
SELECT nextval((SELECT pg_get_serial_sequence('transcripts_episode', 'id')::regclass))
FROM generate_series(1, %s) ORDER BY 1
"""
_ADD_REPLIES = """
(episode_id, index) DO UPDATE SET replies = excluded.replies
WHERE jsonb_array_length(stored.replies) < jsonb_array_length(excluded.replies)
"""
_ADD_RESULT = """
(episode_id, turn, position) DO UPDATE SET result = excluded.result, error = excluded.error
WHERE stored.result IS NULL AND excluded.result IS NOT NULL
"""
_TURN = "episode_id index reasoning text sampled branch replies"
_CALL = "episode_id turn position name arguments command phase result error"
_SCORE = "episode_id name version turn source role status value weight reason judgement"
_ADVANTAGE = "episode_id turn value estimator origin"


class _Row(NamedTuple):
    id: int
    ended: bool
    """Whether the episode had ended before this ingest."""
    run_id: UUID
    uuid: UUID
    group_id: int | None


_Parts = Sequence[tuple[_Row, records.Episode]]

episodes_ended = Signal()
"""Sent with `run` and `episode_ids`, inside the transaction that stored their stop reasons."""


class Prepared(NamedTuple):
    """Masked groups and episodes, with the command and phase of each distinct call."""

    groups: list[records.Group]
    episodes: list[records.Episode]
    activities: dict[tuple[str, str], Activity]


def ingest(run: Run, groups: Sequence[records.Group] = (), episodes: Sequence[records.Episode] = ()) -> None:
    """Store groups, and episodes that belong to none. An episode may come in parts, its opening first."""
    prepared = prepare(groups, episodes)
    with transaction.atomic():
        store_prepared(run, prepared)


def prepare(groups: Sequence[records.Group] = (), episodes: Sequence[records.Episode] = ()) -> Prepared:
    """Do the part of `ingest` that needs no lock."""
    masking = masker()
    groups = [mask_group(group, masking) for group in groups]
    episodes = [mask_episode(episode, masking) for episode in episodes]
    every = chain(episodes, *(group.episodes for group in groups))
    calls = {(call.name, call.arguments) for episode in every for call in episode.tool_calls}
    return Prepared(groups, episodes, {call: activity_of(*call) for call in calls})


def store_prepared(run: Run, prepared: Prepared) -> None:
    """Do the rest of `ingest`, in the caller's transaction.

    A row that is locked outside a savepoint and updated inside it leaves a multixact. Each episode's foreign
    key would then look up one for every old version of the run's row.
    """
    groups, episodes, activities = prepared
    # One ingest at a time for each run, so that what was found missing is still missing when it is added.
    Run.objects.select_for_update(no_key=True).values("id").get(id=run.id)
    stored = _store_groups(run, groups)
    members: list[Member] = [(episode, stored[group.id]) for group in groups for episode in group.episodes]
    members += [(episode, None) for episode in episodes]
    known = _rows_of(run, [episode.id for episode, _ in members])
    new = _new_rows(run, [one for one in members if one[0].id not in known])
    rows, new_ids = known | {row.uuid: row for row in new}, {row.id for row in new}
    parts = [(rows[episode.id], episode) for episode, _ in members]
    open_parts = [(row, episode) for row, episode in parts if not row.ended]
    _store_turns(open_parts, new_ids, activities)
    _store_scores(parts, new_ids)
    _store_episodes(run, new)
    _regroup(run, members, rows)
    _store_endings(run, open_parts, {row.id for row, (episode, _) in new.items() if episode.stop_reason})
    refresh_summaries([row.id for row in known.values()])
    announce(run.id, "episodes", *(row.id for row in rows.values()))


def store_tasks(run: Run, tasks: Iterable[records.Task]) -> list[int]:
    """Store masked tasks, and return the id of each."""
    contents = [{"key": one.id, "prompt": one.prompt, "grading": one.grading} for one in tasks]
    return _store_shared(models.Task, run, contents)


def store_openings(run: Run, episodes: Iterable[records.Episode]) -> list[int]:
    """Store the openings of masked episodes, and return the id of each."""
    contents: list[dict[str, Any]] = []
    places, last = [], None
    for episode in episodes:
        if last != (episode.messages, episode.tools):  # siblings mostly open alike
            last = episode.messages, episode.tools
            request = next((one.content for one in reversed(episode.messages) if one.role == "user"), "")
            contents.append({**episode.model_dump(include={"messages", "tools"}), "request": request})
        places.append(len(contents) - 1)
    ids = _store_shared(models.Opening, run, contents)
    return [ids[place] for place in places]


def _store_shared(model: type[Shared], run: Run, contents: Sequence[dict[str, Any]]) -> list[int]:
    """Store tasks or openings, which all of a project's runs share. Returns the id of each."""
    digests = [hashlib.sha256(json.dumps(one, sort_keys=True).encode()).hexdigest() for one in contents]
    by_digest = dict(zip(digests, contents, strict=True))
    # Sorted, so that two runs adding the same rows cannot deadlock.
    rows = [{"project_id": run.project_id, "digest": key, **by_digest[key]} for key in sorted(by_digest)]
    insert_missing(model, [row | {"uuid": uuid4()} for row in rows] if model is models.Task else rows)
    ids = dict(model.objects.filter(project=run.project_id, digest__in=by_digest).values_list("digest", "id"))
    return [ids[digest] for digest in digests]


def _store_groups(run: Run, groups: Sequence[records.Group]) -> dict[UUID, models.Group]:
    rows = models.Group.objects.in_bulk([group.id for group in groups], field_name="uuid")
    _check_ownership(run, rows.values())
    new = list({group.id: group for group in groups if group.id not in rows}.values())
    for group, task_id in zip(new, store_tasks(run, [one.task for one in new]), strict=True):
        fields = group.model_dump(include={"step", "split", "policy_version"})
        rows[group.id] = models.Group(
            uuid=group.id, project_id=run.project_id, run=run, task_id=task_id, **fields
        )
    decided = []
    for group in groups:
        row = rows[group.id]
        if row.trained is None and group.trained is not None:
            row.trained, row.skip_reason = group.trained, clean_text(group.skip_reason)
            decided += [row] if row.pk else []
    models.Group.objects.bulk_update(decided, ["trained", "skip_reason"])
    models.Group.objects.bulk_create(rows[group.id] for group in new)
    return rows


def _rows_of(run: Run, uuids: Sequence[UUID]) -> dict[UUID, _Row]:
    """Return the rows of those of these episodes that are stored, and refuse any of another run."""
    with connection.cursor() as cursor:
        columns = "id, stop_reason <> '', run_id, uuid, group_id"
        cursor.execute(f"SELECT {columns} FROM transcripts_episode WHERE uuid = ANY(%s)", [list(uuids)])
        rows = sorted(_Row(*one) for one in cursor.fetchall())
    _check_ownership(run, rows)
    return {row.uuid: row for row in rows}


def _check_ownership(run: Run, rows: Iterable[models.Group | _Row]) -> None:
    for row in rows:
        if row.run_id != run.id:
            raise Refusal(f"the id {row.uuid} is already used in another run")


def _new_rows(run: Run, members: Sequence[Member]) -> dict[_Row, Member]:
    """Give episodes their ids. Returns the row that each will have, with its first part."""
    first: dict[UUID, Member] = {}
    for member in members:
        first.setdefault(member[0].id, member)
    if not first:
        return {}
    with connection.cursor() as cursor:
        cursor.execute("SET CONSTRAINTS ALL DEFERRED")  # as they are, unless the transaction has migrated
        cursor.execute(_NEXT_IDS, [len(first)])
        ids = cursor.fetchall()
    return {
        _Row(key, False, run.id, episode.id, group.id if group else None): (episode, group)
        for (key,), (episode, group) in zip(ids, first.values(), strict=True)
    }


def _store_episodes(run: Run, new: dict[_Row, Member]) -> None:
    if not new:
        return
    openings = store_openings(run, [episode for episode, _ in new.values()])
    rows = [
        {
            "id": row.id,
            "uuid": row.uuid,
            "project_id": run.project_id,
            "run_id": run.id,
            "group_id": row.group_id,
            "task_id": group and group.task_id,
            "opening_id": opening,
            "parent": episode.parent,
            "step": group and group.step,
            "split": group.split if group else "",
            "stop_reason": episode.stop_reason or "",
            "metadata": episode.metadata,
        }
        for (row, (episode, group)), opening in zip(new.items(), openings, strict=True)
    ]
    if execute_on(rows, _INSERT_EPISODES) < len(rows):
        raise Refusal("the id of one of these episodes is already used in another run")
    copy_rows(models.Unindexed, ["episode_id"], [[row.id] for row in new])
    Run.objects.filter(id=run.id).update(episode_count=F("episode_count") + len(new))


def _regroup(run: Run, members: Sequence[Member], rows: dict[UUID, _Row]) -> None:
    """Move episodes that have come again in another group, as a rewritten file's unchanged ones do."""
    moves = {
        row.id: (row.group_id, group)
        for episode, group in members
        if group and (row := rows[episode.id]).group_id not in (None, group.id)
    }
    if not moves:
        return
    moved = [models.Episode(id=key, group=group, task_id=group.task_id) for key, (_, group) in moves.items()]
    models.Episode.objects.bulk_update(moved, ["group", "task"])
    left = run.groups.filter(id__in={before for before, _ in moves.values()})
    left.filter(episodes=None).delete()
    left.exclude(episodes__superseded=False).update(superseded=True)


def _store_turns(
    parts: _Parts, new_ids: Collection[int], activities: dict[tuple[str, str], Activity]
) -> None:
    """Store new turns, and give stored ones the results and replies that they lacked."""
    # A statement may write a row only once, so a turn that is twice in the batch is merged here.
    turns: dict[tuple[int, int], list[Any]] = {}
    calls: dict[tuple[int, int, int], list[Any]] = {}
    for (key, *_), episode in parts:
        for turn in episode.turns:
            index, branch = turn.index, turn.branch and turn.branch.model_dump()
            for position, call in enumerate(turn.tool_calls):
                command, _, phase = activities[call.name, call.arguments]
                row = [key, index, position, call.name, call.arguments, command, phase.value]
                first = calls.setdefault((key, index, position), [*row, call.result, call.error])
                if first[-2] is None and call.result is not None:
                    first[-2:] = call.result, call.error
            row = [key, index, turn.reasoning, turn.text, turn.sampled, branch, []]
            first = turns.setdefault((key, index), row)
            if len(turn.replies) > len(first[-1]):
                first[-1] = [one.model_dump() for one in turn.replies]
    if turns:
        _compress_quickly()
    _write(models.Turn, _TURN, turns.values(), new_ids, _ADD_REPLIES)
    _write(models.ToolCall, _CALL, calls.values(), new_ids, _ADD_RESULT)


def _compress_quickly() -> None:
    """Have this transaction's long texts compressed with LZ4, which is several times faster than pglz."""
    if _has_lz4():
        with connection.cursor() as cursor:
            cursor.execute("SET LOCAL default_toast_compression = lz4")


@cache
def _has_lz4() -> bool:
    with connection.cursor() as cursor:
        cursor.execute(
            "SELECT FROM pg_settings WHERE name = 'default_toast_compression' AND 'lz4' = ANY(enumvals)"
        )
        return bool(cursor.rowcount)


def _store_scores(parts: _Parts, new_ids: Collection[int]) -> None:
    """Store scores, advantages, tokens and final states. These may arrive after the episode has ended."""
    scores: dict[tuple[Any, ...], tuple[Any, ...]] = {}
    advantages: dict[tuple[int, int], tuple[Any, ...]] = {}
    for (key, *_), episode in parts:
        for score in episode.scores:
            place = key, _stored_name(score.name), score.version, score.turn, _stored_name(score.source)
            scores.setdefault(place, place + _outcome(score))
        for one in episode.advantages:
            if math.isfinite(one.value):
                row = key, one.turn, one.value, one.estimator[:MAX_NAME], one.origin
                advantages.setdefault(row[:2], row)
    states = [{"episode_id": row.id, "values": episode.state} for row, episode in parts if episode.state]
    tokens = (pack_tokens(row.id, episode.tokens) for row, episode in parts if episode.tokens)
    insert_missing(models.FinalState, states)
    _write(models.Score, _SCORE, scores.values(), new_ids)
    _write(models.Advantage, _ADVANTAGE, advantages.values(), new_ids)
    models.TokenArrays.objects.bulk_create(tokens, ignore_conflicts=True)


def _stored_name(name: str) -> str:
    """Return a name as it is stored, since two that differ only in what is cut or mended are one."""
    return clean_text(name[:MAX_NAME])


def _outcome(score: records.Score) -> tuple[Any, ...]:
    judgement = score.judgement and score.judgement.model_dump()
    if score.is_usable:
        value = score.value if score.value is None or math.isfinite(score.value) else None
        return score.role, score.status, value, score.weight, score.reason, judgement
    reason = f"not a usable number: value {score.value}, weight {score.weight}"
    return score.role, "failed", None, score.weight if math.isfinite(score.weight) else 0, reason, judgement


def _write(
    model: type[Model],
    columns: str,
    rows: Collection[Sequence[Any]],
    new_ids: Collection[int],
    on_conflict: str = "DO NOTHING",
) -> None:
    """Write rows that begin with an episode's id. Only those of stored episodes can meet another."""
    names = columns.split()
    copy_rows(model, names, [row for row in rows if row[0] in new_ids])
    others = [dict(zip(names, row, strict=True)) for row in rows if row[0] not in new_ids]
    insert_missing(model, others, on_conflict)


def _store_endings(run: Run, parts: _Parts, stored_with_reason: Collection[int]) -> None:
    reasons: dict[int, str] = {}
    for row, episode in parts:
        if episode.stop_reason:
            reasons.setdefault(row.id, episode.stop_reason)
    later = {key: reason for key, reason in reasons.items() if key not in stored_with_reason}
    for reason in set(later.values()):
        ids = [key for key in later if later[key] == reason]
        models.Episode.objects.filter(id__in=ids, stop_reason="").update(stop_reason=reason)
    if reasons:
        episodes_ended.send(models.Episode, run=run, episode_ids=list(reasons))


def refresh_summaries(episode_ids: Sequence[int]) -> None:
    """Derive the columns that lists sort and filter by from the episodes' turns, calls and scores."""
    if episode_ids:
        with connection.cursor() as cursor:
            cursor.execute(_REFRESH, [list(episode_ids)])
