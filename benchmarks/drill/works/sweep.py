"""A sweep whose runs take turns on one worker. It gets another seed whenever no run is waiting."""

from typing import Any

from benchmarks.common.deployment import until
from benchmarks.common.report import Report
from benchmarks.drill import audit
from benchmarks.drill.faults import Fault
from benchmarks.drill.lab import Lab
from benchmarks.drill.works import PATIENCE
from benchmarks.drill.works.training import Trainings
from webapp.apps.jobs.models import Status

_RATES = [1e-4, 2e-4]
_STEPS = 6


class SweepOfTrainings(Trainings):
    def __init__(self, lab: Lab) -> None:
        super().__init__(lab)
        lab.add_workers("gpu")
        sweep = {"optimizer.learning_rate": _RATES}
        body = {"experiment": self.name, "overrides": self.settings(), "sweep": sweep}
        self._path, self._seeds = f"sweeps/{self._post('sweeps', **body)['id']}", 1
        self._cancelled: list[str] = []

    def settings(self) -> dict[str, Any]:
        return super().settings() | {"steps": _STEPS}

    def faults(self) -> dict[str, Fault]:
        return super().faults() | {
            "kill-worker-pausing": lambda: self._kill_after("pause"),
            "kill-worker-cancelling": lambda: self._kill_after("cancel"),
        }

    def tend(self) -> None:
        super().tend()
        if not self.jobs().filter(status=Status.QUEUED, attempt=0).exists():
            self._add_a_seed()

    def wind_down(self) -> None:
        until(self.runs().filter(status=Status.FINISHED).exists, PATIENCE, "a run to finish")
        self._cancelled = [
            one["id"] for one in self._post(f"{self._path}/cancel")["runs"] if one["status"] != "finished"
        ]
        self.until_idle()

    def audit(self, report: Report) -> None:
        super().audit(report)
        asked = [(rate, seed) for rate in _RATES for seed in range(self._seeds)]
        runs = self.runs().values_list("config__optimizer__learning_rate", "config__seed")
        audit.exactly(report, "runs of each config and seed", asked, runs)
        ended = self.runs().exclude(id__in=self._cancelled)
        unfinished = ended.exclude(status=Status.FINISHED, step=_STEPS).count()
        audit.none(report, f"runs, of {ended.count()} not cancelled, that lack a step", unfinished)

    def _add_a_seed(self) -> None:
        """Ask twice, as after an answer that was lost. The second time is refused."""
        self._seeds += 1
        self._post(f"{self._path}/seeds", seeds=self._seeds)
        self.lab.api.post(f"{self._path}/seeds", json={"seeds": self._seeds})

    def _kill_after(self, action: str) -> None:
        """Kill the worker before it can obey. Every run must stop all the same, and then be resumed."""
        worker = self.worker()
        worker.suspend()
        try:
            self._post(f"{self._path}/{action}")
        finally:
            worker.kill()
        self.until_idle()
        self._post(f"{self._path}/resume")

    def _post(self, path: str, **body: Any) -> Any:
        answer = self.lab.api.post(path, json=body)
        assert answer.is_success, answer.text
        return answer.json()
