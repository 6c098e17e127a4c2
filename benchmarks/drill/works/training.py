"""Trainings of a tiny model, which mostly wait for their reward: on one worker, or shared by two."""

import time
from collections import Counter, defaultdict
from collections.abc import Sequence
from pathlib import Path
from typing import Any
from uuid import UUID, uuid4

import psutil
from django.db.models import F, QuerySet, Sum
from safetensors.numpy import load_file

from benchmarks.common.deployment import until
from benchmarks.common.report import Report
from benchmarks.drill import audit, users
from benchmarks.drill.faults import Fault, Missed, trainer_of
from benchmarks.drill.lab import Lab
from benchmarks.drill.programs import plugin
from benchmarks.drill.programs.model import write_model
from benchmarks.drill.works import PATIENCE, JobWork
from trainer.process.manifest import OPTIMIZER
from webapp.apps.jobs.models import Job, Status
from webapp.apps.runs.checkpoints import attempt_folder, key_of, run_key
from webapp.apps.runs.models import Run
from webapp.apps.transcripts.models import Episode, Score

GROUP_SIZE = 2


class Trainings(JobWork):
    """Runs that train one after another."""

    trainers = 1

    def __init__(self, lab: Lab) -> None:
        super().__init__(lab)
        if not (installed := lab.root / "plugins/drill.py").exists():
            write_model(lab.root / "models/letters")
            installed.touch(0o600)
            installed.write_bytes(Path(plugin.__file__).read_bytes())
        self.name = f"{type(self).__name__}-{uuid4().hex[:4]}"
        self.ledger = lab.root / f"{self.name}.marks"
        self.ledger.touch()

    def settings(self) -> dict[str, Any]:
        return {
            "steps": 100_000,
            "model.name": "letters",
            "model.lora_rank": 2,
            "environment.name": "anything",
            "rewards.marked.ledger": str(self.ledger),
            "rewards.marked.seconds": 1.5,
            "sampling.tasks_per_step": self.trainers,
            "sampling.group_size": GROUP_SIZE,
            "sampling.max_new_tokens": 3,
            "optimizer.track_kl": False,
            "eval.tasks": 1,
            "eval.every": 100_000,
            "checkpoints.every": 2,
            "checkpoints.keep": 2,
        }

    def runs(self) -> QuerySet[Run]:
        return self.lab.project.runs.filter(experiment__name=self.name)

    def jobs(self) -> QuerySet[Job]:
        return Job.objects.filter(run__in=self.runs())

    def faults(self) -> dict[str, Fault]:
        faults = super().faults() | {
            "kill-trainer": lambda: self.interrupt(lambda: trainer_of(self.worker()).kill()),
            "kill-trainer-saving": self.kill_trainer_while_it_saves,
        }
        return faults | ({"full-storage": self._fill_the_storage} if self.lab.disks else {})

    def get_busy(self) -> None:
        def is_busy() -> bool:
            self.tend()
            stepping = self.jobs().filter(status=Status.RUNNING, run__steps__attempt=F("attempt"))
            return stepping.filter(run__step__lt=F("total") - 2).exists()

        until(is_busy, PATIENCE, "a step")

    def progress(self) -> Sequence[float]:
        return [self.jobs().aggregate(all=Sum("furthest", default=0))["all"]]

    def audit(self, report: Report) -> None:
        runs = list(self.runs())
        report.note("runs, attempts", f"{len(runs)}, {sum(self.jobs().values_list('attempt', flat=True))}")
        steps = [(run.id, number) for run in runs for number in range(1, run.step + 1)]
        audit.exactly(
            report, "steps", steps, self.runs().exclude(steps=None).values_list("id", "steps__number")
        )
        # A cancel leaves a step half played.
        counting = Episode.objects.filter(run__in=runs, split="train", superseded=False)
        counting = counting.exclude(run__status=Status.CANCELLED, step__gt=F("run__step"))
        places = steps * GROUP_SIZE * self.trainers
        audit.exactly(report, "episodes that count", places, counting.values_list("run", "step"))
        draws = Counter((run, task) for run, task, _ in set(counting.values_list("run", "task", "group")))
        audit.none(report, "tasks that were drawn twice in one pass", draws.total() - len(draws))
        wrong = sum(not self._has_each_update_once(run) for run in runs)
        audit.none(report, "runs whose optimiser has not had each step once", wrong)
        self._check_ledger(report)

    def last_checkpoint(self, run: Run) -> Path | None:
        saved = run.checkpoints.order_by("step").last()
        return self.lab.root / "storage" / key_of(saved) if saved else None

    def kill_trainer_while_it_saves(self) -> None:
        trainer, deadline = trainer_of(self.worker()), time.monotonic() + 30
        folder = self.output_of(self.running())
        while not any(folder.glob("*.partial")):
            if time.monotonic() > deadline:
                raise Missed
            time.sleep(0.005)
        trainer.suspend()
        self.interrupt(trainer.kill)

    def output_of(self, job: Job) -> Path:
        assert job.run_id
        return self.lab.root / "storage" / run_key(job.run_id) / attempt_folder(job.attempt)

    def _fill_the_storage(self) -> None:
        with self.lab.disks["storage"].full(), self.ending_the_attempt():
            pass

    def _has_each_update_once(self, run: Run) -> bool:
        """Compare AdamW's own count in the last checkpoint with the steps that are shown as trained."""
        if not (folder := self.last_checkpoint(run)):
            return run.status == Status.CANCELLED
        step = int(folder.name.removeprefix("step-"))
        trained = set(run.groups.filter(trained=True, superseded=False, step__lte=step).values_list("step"))
        counts = {int(one) for name, one in load_file(folder / OPTIMIZER).items() if name.endswith("/step")}
        return counts == {len(trained)}

    def _check_ledger(self, report: Report) -> None:
        """Check that all that a trainer graded is stored, but for the last of one that died.

        A trainer goes on for a while when its worker is frozen, and nothing of that counts or is stored.
        """
        graded = defaultdict(list)
        for pid, mark in map(str.split, self.ledger.read_text().splitlines()):
            graded[pid].append(mark)
        scores = Score.objects.filter(episode__run__in=self.runs(), name="marked", status="ok")
        stored = list(scores.values_list("reason", flat=True))
        known = set(stored)
        for marks in graded.values():
            while marks and marks[-1] not in known:
                marks.pop()
        audit.exactly(report, "graded episodes", [mark for one in graded.values() for mark in one], stored)


class Training(Trainings):
    """One run in the queue, with a worker that stands by. Someone annotates its newest episodes."""

    def __init__(self, lab: Lab) -> None:
        super().__init__(lab)
        self.run_id = self.launch()
        self._annotator = users.Annotator(lab, str(self.run_id), 5)
        self.users = [self._annotator]

    def launch(self) -> UUID:
        self.lab.add_workers("gpu", self.trainers + 1)
        answer = self.lab.api.post("runs", json={"experiment": self.name, "overrides": self.settings()})
        assert answer.is_success, answer.text
        return UUID(answer.json()["id"])

    def wind_down(self) -> None:
        self.lab.api.post(f"runs/{self.run_id}/pause").raise_for_status()
        self.until_idle()

    def audit(self, report: Report) -> None:
        super().audit(report)
        stored = map(str, Episode.objects.filter(run=self.run_id).values_list("uuid", flat=True))
        audit.exactly_once(report, "episodes that were shown", self._annotator.seen, stored)
        audit.check_annotations(report, [self._annotator])


class SharedTraining(Training):
    """One run on two workers. The faults that it inherits hit the one that leads."""

    trainers = 2

    def settings(self) -> dict[str, Any]:
        return super().settings() | {"parallel.ranks": 2, "parallel.workers": 2}

    def faults(self) -> dict[str, Fault]:
        return super().faults() | {
            "kill-member": lambda: self.interrupt(lambda: self._member().kill()),
            "stop-member": lambda: self.interrupt(lambda: self._member().terminate()),
            "freeze-member": lambda: self.freeze(self._member()),
            "kill-members-trainer": lambda: self.interrupt(lambda: trainer_of(self._member()).kill()),
        }

    def _member(self) -> psutil.Process:
        return self.lab.process_of(self.running().seats.values_list("worker__pid", flat=True).get())
