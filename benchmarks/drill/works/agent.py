"""A training of someone's own agent, which is a process for each episode."""

import contextlib
import json
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any
from uuid import UUID

import psutil

from benchmarks.common.deployment import is_alive, until
from benchmarks.common.report import Report
from benchmarks.drill import audit
from benchmarks.drill.faults import Fault
from benchmarks.drill.programs import agent
from benchmarks.drill.works import PATIENCE
from benchmarks.drill.works.training import Training
from rollouts.environments.agent.report import FAILURE
from webapp.apps.servers import actions as servers
from webapp.apps.transcripts.models import Episode

_TASKS = 1000


class AgentTraining(Training):
    def launch(self) -> UUID:
        self._notes, self._hit = self.ledger.with_suffix(".notes"), list[str]()
        self._notes.touch()
        command = [sys.executable, "-I", "-S", agent.__file__, str(self._notes)]
        servers.register("agent", "drill", {"command": command, "folder": str(self.lab.root)})
        rows = "\n".join(json.dumps({"question": f"Say {number}."}) for number in range(_TASKS))
        self.lab.api.post("datasets", files={"file": ("tasks.jsonl", rows.encode())}).raise_for_status()
        return super().launch()

    def settings(self) -> dict[str, Any]:
        return super().settings() | {
            "environment.name": "agent",
            "environment.agent": "drill",
            "environment.tasks": "tasks.jsonl",
            "environment.timeout_seconds": 20,
            "rewards.reported": {},
            "rewards.marked.seconds": 0.5,
        }

    def faults(self) -> dict[str, Fault]:
        return super().faults() | {
            "kill-agent": lambda: self._hurt(psutil.Process.kill),
            "freeze-agent": lambda: self._hurt(psutil.Process.suspend),
            "kill-reaper": lambda: self._hurt(lambda process: process.parents()[0].kill()),
        }

    def audit(self, report: Report) -> None:
        super().audit(report)
        ended = {one["mark"]: one for one in self._read_notes() if "replies" in one}
        failed, expected, stored = [], [], []
        # Whether or not they are superseded, which a later fault may have done.
        for episode in Episode.objects.filter(run=self.run_id).exclude(score_totals={}):
            if FAILURE in episode.state:
                failed.append(episode.opening.request)
            else:
                noted = ended.get(episode.opening.request, {})
                expected.append((noted.get("reward"), *noted.get("replies", ())))
                texts = episode.turns.order_by("index").values_list("text", flat=True)
                stored.append((episode.score_totals.get("reported"), *texts))
        audit.exactly(report, "replies and rewards, as the agents noted them", expected, stored)
        wrong = set(failed) ^ set(self._hit)
        audit.none(report, f"episodes that failed unhurt, or of {len(self._hit)} hurt did not", len(wrong))
        left = _processes_with(self._notes)
        audit.none(report, "agents and their children left behind", len(left))
        for process in left:
            process.kill()

    def _hurt(self, how: Callable[[psutil.Process], object]) -> None:
        """Hurt an agent between its two calls, and wait until its episode has been scored."""

        def pausing() -> dict[str, Any] | None:
            notes = self._read_notes()
            return next(
                (one for one in notes if one.get("at", 0) > time.time() - agent.PAUSE_SECONDS / 3), None
            )

        note = until(pausing, PATIENCE, "an agent")
        assert note
        how(psutil.Process(note["pid"]))
        self._hit.append(note["mark"])
        hurt = Episode.objects.filter(run=self.run_id, opening__request=note["mark"])
        until(hurt.exclude(score_totals={}).exists, PATIENCE, "the agent's episode to end")

    def _read_notes(self) -> list[dict[str, Any]]:
        return [json.loads(line) for line in self._notes.read_text().split("\n")[:-1]]


def _processes_with(ledger: Path) -> list[psutil.Process]:
    """Find the processes that have this drill's ledger as an argument, whoever their parent is by now."""
    found = []
    for process in psutil.process_iter():
        with contextlib.suppress(psutil.Error):
            found += [process] if str(ledger) in process.cmdline() and is_alive(process) else []
    return found
