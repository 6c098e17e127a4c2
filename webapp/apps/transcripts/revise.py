"""Changes what `ingest` never does, for episodes that a client logs turn by turn.

What such an episode shows is a draft until it comes whole. Call these under the run's lock.
"""

from collections.abc import Collection, Sequence
from uuid import UUID

from rollouts import episode as records
from rollouts.episode import StopReason, mask_episode, mask_task
from webapp.apps.runs.models import Run
from webapp.apps.transcripts.bulk import insert_missing
from webapp.apps.transcripts.ingest import store_openings, store_tasks
from webapp.apps.transcripts.models import Episode, SearchText, ToolCall, Turn, Unindexed
from webapp.common.cleaning import clean_json
from webapp.common.secrets import masker


def reopen(run: Run, uuids: Collection[UUID]) -> list[int]:
    """Let interrupted episodes grow again, and return their ids. They are indexed anew when they end."""
    interrupted = run.episodes.filter(uuid__in=uuids, stop_reason=StopReason.INTERRUPTED)
    if ids := list(interrupted.values_list("id", flat=True)):
        Episode.objects.filter(id__in=ids).update(stop_reason="")
        # This waits for a worker that is indexing them, so that its text is deleted too.
        Unindexed.objects.filter(episode__in=ids).delete()
        SearchText.objects.filter(episode__in=ids).delete()
        insert_missing(Unindexed, [{"episode_id": one} for one in ids])
    return ids


def replace_openings(run: Run, episodes: Sequence[records.Episode]) -> None:
    """Give open episodes these openings and metadata. One with no turns is older than one that has some."""
    by_uuid = {one.id: one for one in sorted(episodes, key=lambda one: bool(one.turns))}
    rows = [
        row
        for row in run.episodes.filter(uuid__in=by_uuid, stop_reason="")
        if (given := by_uuid[row.uuid]).turns or given.stop_reason or not row.turn_count
    ]
    masked = [mask_episode(by_uuid[row.uuid].model_copy(update={"turns": []}), masker()) for row in rows]
    for row, episode, opening in zip(rows, masked, store_openings(run, masked), strict=True):
        if (row.opening_id, row.metadata) != (opening, episode.metadata):
            Episode.objects.filter(id=row.id).update(opening=opening, metadata=clean_json(episode.metadata))


def replace_tasks(run: Run, groups: Sequence[records.Group]) -> None:
    """Give stored groups, and their episodes, the tasks of these."""
    by_uuid = {one.id: one for one in groups}
    rows = list(run.groups.filter(uuid__in=by_uuid))
    tasks = [mask_task(one.task, one.episodes, masker()) for one in (by_uuid[row.uuid] for row in rows)]
    for row, task in zip(rows, store_tasks(run, tasks), strict=True):
        if row.task_id != task:
            run.groups.filter(id=row.id).update(task=task)
            row.episodes.update(task=task)


def drop_turns(run: Run, uuids: Collection[UUID]) -> None:
    """Delete the turns of open episodes, to make way for those of the same ingest."""
    ids = list(run.episodes.filter(uuid__in=uuids, stop_reason="").values_list("id", flat=True))
    ToolCall.objects.filter(episode__in=ids).delete()
    Turn.objects.filter(episode__in=ids).delete()
