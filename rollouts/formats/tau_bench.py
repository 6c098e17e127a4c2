"""Results of tau-bench: a list of trials."""

import re
from collections.abc import Iterator

from rollouts.episode import StopReason
from rollouts.formats import Entry, Format, Json, Source, fields
from rollouts.formats.chat import episode_of
from rollouts.formats.fields import object_at


class TauBench(Format):
    def recognises(self, record: Json) -> bool:
        return {"task_id", "traj"} <= record.keys()

    def entries(self, record: Json, source: Source) -> Iterator[Entry]:
        info = object_at(record, "info")
        parts = fields.metrics_of(object_at(info, "reward_info", "info"))
        episode = episode_of(
            fields.list_at(record, "traj"),
            failed=re.compile("Error:").match,
            scores=list(parts),
            stop_reason=StopReason.ERROR if info.get("error") else None,
            metadata=fields.without(record, "traj") | {"info": fields.without(info, "task")},
        )
        task = fields.task_of(episode, record["task_id"], task=info.get("task"))
        yield Entry(episode, fields.id_of(record, "task_id"), task)
