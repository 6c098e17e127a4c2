"""A `turnlens train` that is live on the server, and is started again whenever it ends, as Slurm would."""

import json
from collections.abc import Callable
from pathlib import Path
from uuid import UUID

import psutil

from benchmarks.common.deployment import until
from benchmarks.common.report import Report
from benchmarks.drill import audit
from benchmarks.drill.faults import Fault
from benchmarks.drill.works import PATIENCE, Stuck
from benchmarks.drill.works.training import GROUP_SIZE, Training
from rollouts.formats.groups import GROUPS, SUPERSEDED
from trainer.process.reporter import SPOOL
from webapp.apps.jobs.models import Job, Status
from webapp.apps.runs.models import Run
from webapp.apps.transcripts.models import Episode
from webapp.apps.transfers.imports.importer import import_file


class TerminalTraining(Training):
    def launch(self) -> UUID:
        lab, config = self.lab, self.ledger.with_suffix(".toml")
        config.write_text("".join(f"{key} = {json.dumps(value)}\n" for key, value in self.settings().items()))
        self._folder = lab.root / "output/run"
        arguments = ["train", str(config), "--output", str(self._folder), "--experiment", self.name]
        self._command = lab.start("terminal", *arguments, TURNLENS_URL=lab.url, TURNLENS_TOKEN=lab.token)
        until(self.runs().exists, PATIENCE, "the run to reach the server")
        return self.runs().get().id

    def faults(self) -> dict[str, Fault]:
        inherited = super().faults()
        faults = {name: inherited[name] for name in ("kill-trainer", "kill-trainer-saving")}
        faults |= {"kill-command": inherited["kill-worker"], "stop-command": inherited["stop-worker"]}
        faults["kill-command-unheard"] = lambda: self._unheard(lambda: self.worker().kill())
        if self.lab.disks:
            faults["full-output"] = lambda: self.interrupt(self._fill_the_output)
            faults["full-output-unheard"] = lambda: self._unheard(self._fill_the_output)
        return faults

    def worker(self) -> psutil.Process:
        return self._command.process

    def tend(self) -> None:
        """Do nothing: the run is shown as failed between two starts of the command."""

    def wind_down(self) -> None:
        super().wind_down()
        until(self.jobs().filter(status=Status.PAUSED).exists, PATIENCE, "the pause")
        self._command.stop()

    def output_of(self, job: Job) -> Path:
        return self._folder

    def last_checkpoint(self, run: Run) -> Path | None:
        return max(self._folder.glob("step-*"), default=None)

    def audit(self, report: Report) -> None:
        super().audit(report)
        episodes = Episode.objects.filter(run=self.run_id)
        current = map(str, episodes.filter(superseded=False).values_list("uuid", flat=True))
        audit.exactly(report, "the folder's episodes, on the server", self._episodes_in(GROUPS), current)
        superseded = self._episodes_in(SUPERSEDED)
        audit.none(report, "superseded episodes that it has twice", len(superseded) - len(set(superseded)))
        left = [*self._folder.glob(f"{SPOOL}/*"), *self._folder.glob("*.partial")]
        audit.none(report, "spools and half checkpoints left in it", len(left))
        counting = episodes.filter(superseded=False).count()
        import_file(self.lab.project, self.lab.admin, self._folder)
        added = episodes.filter(superseded=False).count() - counting
        audit.none(report, "episodes that count, and that only its import adds", added)

    def _episodes_in(self, name: str) -> list[str]:
        lines = path.read_bytes().splitlines() if (path := self._folder / name).exists() else []
        return [episode["id"] for line in lines for episode in json.loads(line)["episodes"]]

    def _unheard(self, fault: Callable[[], object]) -> None:
        """Inject the fault while the server is away, with a checkpoint's worth of steps on either side."""
        with self.ending_the_attempt(), self.lab.away(self.lab.web):
            self._train_on()
            fault()
            self._train_on()

    def _train_on(self) -> None:
        def graded() -> int:
            return self.ledger.read_bytes().count(b"\n")

        enough = graded() + 3 * GROUP_SIZE
        until(lambda: graded() >= enough, PATIENCE, "the training to go on without the server")

    def _fill_the_output(self) -> None:
        """Keep the disk full until the command has ended, and has been started again in vain."""
        with self.lab.disks["output"].full():
            for said in (self._last_words(), self._last_words()):
                if b"make room" not in said:
                    raise Stuck(f"on a full disk, the command said {said[-300:]!r}")

    def _last_words(self) -> bytes:
        """Wait until the command has ended and been started again, and return what it printed meanwhile."""
        process, log = self._command.process, self._command.log
        printed = log.stat().st_size
        until(lambda: self._command.process != process, PATIENCE, "the command to end")
        return log.read_bytes()[printed:]
