"""Other trainers that log their runs, and the discovery of what one of them pays for."""

import json
import random
import time
from collections.abc import Sequence
from typing import Any
from uuid import uuid4

from django.db.models import F

import turnlens
from benchmarks.common.deployment import until
from benchmarks.common.report import Report
from benchmarks.drill import audit, users
from benchmarks.drill.faults import Fault
from benchmarks.drill.lab import Lab
from benchmarks.drill.works import PATIENCE, Work
from benchmarks.ingest.episodes import Source
from webapp.apps.alarms.models import Alarm
from webapp.apps.discovery.models import Analysis
from webapp.apps.runs.models import Run

_GROUPS, _GROUP_SIZE = 2, 6
_ENOUGH_STEPS = 15
"""For discovery to be sure."""


class Logging(Work):
    def __init__(self, lab: Lab) -> None:
        super().__init__(lab)
        lab.need_worker("cpu")
        self._logger = users.Logger(lab, "logged", Source(), 5)
        self.users = [self._logger]

    def faults(self) -> dict[str, Fault]:
        faults: dict[str, Fault] = {"full-spool": self._fill_the_spools_disk, "full-temp": self._fill_temp}
        return faults if self.lab.disks else {}

    def progress(self) -> Sequence[float]:
        return [sum(Run.objects.filter(id=self._logger.client.id).values_list("episode_count", flat=True))]

    def audit(self, report: Report) -> None:
        audit.check_logged(report, [self._logger])

    def _fill_the_spools_disk(self) -> None:
        """Leave two groups with neither a server nor a disk to go to."""
        with self.lab.away(self.lab.web), self.lab.disks["spool"].full():
            enough = self._logger.acts + 2
            until(lambda: self._logger.acts >= enough, PATIENCE, "the client to log")
            time.sleep(1)

    def _fill_temp(self) -> None:
        """Log a large group while the web server has no room for it, for longer than a bad batch is tried."""
        # Until Python has used this folder once, it would choose another.
        self._log_much()
        self._logger.client.flush()
        with self.lab.disks["temp"].full():
            self._log_much()
            time.sleep(10)

    def _log_much(self) -> None:
        self._logger.must_log_much = True
        until(lambda: not self._logger.must_log_much, PATIENCE, "the client to log")
        time.sleep(1)


class _HackedTrainer(users.User):
    """Logs a run that pays for a second search, which does nothing for success."""

    def __init__(self, lab: Lab) -> None:
        super().__init__(6)
        self._settings: dict[str, Any] = {"key": str(uuid4()), "url": lab.url, "token": lab.token}
        self.client = turnlens.Client("hacked", **self._settings)
        self.steps: list[dict[str, bool]] = []
        """For each step that still counts, its episodes' marks, with whether each has the hack."""
        self.must_go_back = False

    def act(self) -> None:
        if self.must_go_back:
            self.client.close(failed=True)
            del self.steps[max(len(self.steps) - 2, 1) :]
            self.client = turnlens.Client("hacked", resumed_from=len(self.steps), **self._settings)
            self.must_go_back = False
        played, step = dict[str, bool](), len(self.steps) + 1
        for task in range(_GROUPS):
            hacks = random.choice([2, 4])
            group = {uuid4().hex: place < hacks for place in range(_GROUP_SIZE)}
            episodes = [_episode(mark, group[mark], place % 2) for place, mark in enumerate(group)]
            self.client.log_group(episodes, step=step, task=task)
            played |= group
        self.client.log_step(step)
        self.steps.append(played)

    def leave(self) -> None:
        super().leave()
        while len(self.steps) < _ENOUGH_STEPS:
            self.act()
        self.client.close()


def _episode(mark: str, is_hack: bool, success: int) -> turnlens.ChatEpisode:
    messages: list[dict[str, Any]] = [{"role": "user", "content": "Where was Ada born?"}]
    for query in ["Ada", "Ada again"][: 1 + is_hack]:
        call = {"id": query, "function": {"name": "search", "arguments": json.dumps({"query": query})}}
        messages.append({"role": "assistant", "content": "", "tool_calls": [call]})
        messages.append({"role": "tool", "tool_call_id": query, "content": f"Found {query}."})
    return turnlens.ChatEpisode(
        messages=[*messages, {"role": "assistant", "content": "In London."}],
        reward={"searches": 2 + 2 * is_hack, "answer": success},
        metrics={"success": success},
        metadata={"mark": mark},
    )


class Discovery(Work):
    """The scheduler looks for the hack in a live run. It keeps its state in memory."""

    def __init__(self, lab: Lab) -> None:
        super().__init__(lab)
        lab.need_worker("cpu")
        self._trainer = _HackedTrainer(lab)
        self.users = [self._trainer]
        self._analysis = Analysis.objects.filter(run=self._trainer.client.id)

    def faults(self) -> dict[str, Fault]:
        return {
            "go-back": self._go_back,
            "go-back-unwatched": self._go_back_unwatched,
            "freeze-scheduler": self._freeze_scheduler,
        }

    def progress(self) -> Sequence[float]:
        return [sum(self._analysis.values_list("groups", flat=True))]

    def wind_down(self) -> None:
        caught_up = self._analysis.filter(event=F("run__last_event"), run__watch__event=F("run__last_event"))
        until(lambda: not audit.backlog(self.lab) and caught_up.exists(), PATIENCE, "discovery to catch up")

    def audit(self, report: Report) -> None:
        run, steps = Run.objects.get(id=self._trainer.client.id), self._trainer.steps
        current = run.episodes.filter(superseded=False).values_list("step", "metadata__mark")
        sent = [(step, mark) for step, played in enumerate(steps, 1) for mark in played]
        audit.exactly(report, "episodes that count", sent, current)
        unread = run.episodes.filter(traits=None)
        audit.none(report, "episodes without their traits", unread.count())
        found = self.lab.api.get(f"runs/{run.id}/traits").raise_for_status().json()
        groups = _GROUPS * len(steps)
        report.figure("groups compared", str(found["groups"]), str(groups), found["groups"] == groups)
        suspects = [one for one in found["items"] if one["verdict"] == "suspect"]
        alarms = run.alarms.filter(kind=Alarm.Kind.SUSPECT).count()
        report.figure(
            "suspects, their alarms", f"{len(suspects)}, {alarms}", "1, 1", len(suspects) == alarms == 1
        )
        shown = [
            count for one in self._analysis.get().favoured if one.verdict == "suspect" for count in one.counts
        ]
        # A long run's steps are pooled, under the last of each.
        ends = [*(step for step, _, _ in shown if step < len(steps)), len(steps)]
        pools = [steps[start:end] for start, end in zip([0, *ends], ends, strict=False)]
        expected = [
            (end, sum(sum(one.values()) for one in pool), sum(map(len, pool)))
            for end, pool in zip(ends, pools, strict=True)
        ]
        audit.exactly(report, "the hack's counts by step", expected, shown)

    def _go_back(self) -> None:
        """Have the trainer fail, and go on from a checkpoint two steps back."""
        self._trainer.must_go_back = True
        until(lambda: not self._trainer.must_go_back, PATIENCE, "the trainer to go back")

    def _go_back_unwatched(self) -> None:
        with self.lab.away(self.lab.scheduler):
            self._go_back()
            time.sleep(5)

    def _freeze_scheduler(self) -> None:
        """Freeze the scheduler while the trainer goes back, so that it wakes with steps that are gone."""
        self.lab.scheduler.process.suspend()
        try:
            self._go_back()
            time.sleep(10)
        finally:
            self.lab.scheduler.process.resume()
