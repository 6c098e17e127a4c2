"""Files that are uploaded and imported."""

import json
import time
from collections.abc import Sequence
from uuid import UUID, uuid4

import httpx
from django.db import transaction
from django.db.models import QuerySet

from benchmarks.common.report import Report
from benchmarks.drill import audit
from benchmarks.drill.faults import Fault, Missed
from benchmarks.drill.lab import Lab
from benchmarks.drill.works import PATIENCE, JobWork, Stuck
from webapp.apps.jobs.models import ACTIVE, Job
from webapp.apps.runs.models import Run
from webapp.apps.transcripts.models import Turn
from webapp.apps.transfers.imports.importer import import_file

_EPISODES = 1000
"""Enough for several transactions."""


class Imports(JobWork):
    """Uploads a file before each fault. An episode's one turn is its mark."""

    def __init__(self, lab: Lab) -> None:
        super().__init__(lab)
        lab.add_workers("files")
        self._files: dict[UUID, list[str]] = {}
        """The marks in each file that the server has accepted, by the last job that it was sent to."""

    def jobs(self) -> QuerySet[Job]:
        return Job.objects.filter(id__in=self._files)

    def faults(self) -> dict[str, Fault]:
        faults = super().faults() | {"freeze-worker": self._freeze_in_a_transaction}
        return faults | ({"full-storage": self._upload_to_a_full_disk} if self.lab.disks else {})

    def get_busy(self) -> None:
        marks, deadline = _new_marks(_EPISODES), time.monotonic() + PATIENCE
        self._send(marks).raise_for_status()
        begun = self.lab.project.runs.filter(provenance__complete=False, episode_count__gt=0)
        while not begun.exists() and not self.has_moved_on(()) and time.monotonic() < deadline:
            time.sleep(0.05)

    def go_on_with(self, job: Job) -> None:
        self._send(self._files.pop(job.id)).raise_for_status()

    def has_moved_on(self, before: Sequence[float]) -> bool:
        return not self.jobs().filter(status__in=ACTIVE).exists()

    def audit(self, report: Report) -> None:
        sent = [mark for marks in self._files.values() for mark in marks]
        turns = Turn.objects.filter(episode__run__kind=Run.Kind.IMPORT)
        audit.exactly_once(report, "imported episodes", sent, turns.values_list("text", flat=True))
        unfinished = self.lab.project.runs.filter(provenance__complete=False)
        audit.none(report, "imports left half done", unfinished.count())

    def _send(self, marks: list[str]) -> httpx.Response:
        answer = self.lab.api.post("imports", files={"files": (f"{marks[0]}.jsonl", _file_of(marks))})
        if answer.is_success:
            self._files[UUID(answer.json()["id"])] = marks
        return answer

    def _upload_to_a_full_disk(self) -> None:
        marks = _new_marks(_EPISODES // 10)
        self.until_idle()
        with self.lab.disks["storage"].full():
            time.sleep(1)  # in which the last upload's files are deleted
            answer = self._send(marks)
        if "No space left on device" not in answer.text:
            raise Stuck(f"an upload to a full disk got {answer.status_code}: {answer.text[:200]}")
        self._send(marks).raise_for_status()

    def _freeze_in_a_transaction(self) -> None:
        """Freeze the worker while it locks its job's row, which none can take until Postgres ends that."""
        worker, row = self.worker(), Job.objects.filter(id=self.running().id, status__in=ACTIVE)
        while row.exists():
            worker.suspend()
            with transaction.atomic():
                is_locked = row.exists() and not row.select_for_update(no_key=True, skip_locked=True)
            if is_locked:
                return self.freeze(worker)
            worker.resume()
            time.sleep(0.02)
        raise Missed


def stored_run(lab: Lab, episodes: int) -> Run:
    """Import a run with no worker, for other work to read."""
    marks = _new_marks(episodes)
    (path := lab.root / f"{marks[0]}.jsonl").write_bytes(_file_of(marks))
    return import_file(lab.project, lab.admin, path)[0]


def _new_marks(count: int) -> list[str]:
    return [uuid4().hex for _ in range(count)]


def _file_of(marks: Sequence[str]) -> bytes:
    asked = {"role": "user", "content": "Say something new."}
    lines = (json.dumps({"messages": [asked, {"role": "assistant", "content": mark}]}) for mark in marks)
    return "\n".join(lines).encode()
