"""A steady load of viewers, reviewers and logging clients, under which memory must stay flat."""

import logging
import random
import re
import time
from collections import Counter, defaultdict
from statistics import median, quantiles

import httpx
from websockets.exceptions import WebSocketException
from websockets.sync.client import connect

from benchmarks.common.deployment import until
from benchmarks.common.report import Report
from benchmarks.drill import audit, users
from benchmarks.drill.lab import Lab
from benchmarks.drill.works.imports import stored_run
from benchmarks.ingest.episodes import Source
from webapp.apps.runs.models import Run
from webapp.common.configuration import QUEUES
from webapp.stack import eprint

VIEWERS, REVIEWERS, LOGGERS = 100, 10, 3
_FLAT = 0.05
_STAY_SECONDS = (30, 90)


class Viewer(users.User):
    """Opens a run's page, follows it live for a while, and goes on to another."""

    def __init__(self, lab: Lab, browser: httpx.Client, run_ids: list[str]) -> None:
        super().__init__(0.1)
        self._url, self._browser, self._run_ids = lab.url, browser, run_ids
        self._cookie = "; ".join(f"{name}={value}" for name, value in browser.cookies.items())
        self.updates = 0

    def act(self) -> None:
        path = f"/runs/{random.choice(self._run_ids)}{random.choice(['', '', '/charts', '/episodes'])}"
        page = dict(re.findall(r'data-(live|event)="([^"]+)"', self.insist(self._browser, "GET", path).text))
        address = f"ws{self._url.removeprefix('http')}{page['live']}?after={page['event']}"
        try:
            self._follow(address, time.monotonic() + random.uniform(*_STAY_SECONDS))
        except (OSError, WebSocketException) as error:
            self.errors.append(f"{path}: {error!r}")

    def _follow(self, address: str, end: float) -> None:
        with connect(
            address, additional_headers={"Cookie": self._cookie}, proxy=None, max_size=None
        ) as socket:
            while time.monotonic() < end and not self.leaving.is_set():
                try:
                    socket.recv(timeout=1, decode=False)
                    self.updates += 1
                except TimeoutError:
                    pass


class _Warnings(logging.Handler):
    def __init__(self) -> None:
        super().__init__(logging.WARNING)
        self.heard: list[str] = []

    def emit(self, record: logging.LogRecord) -> None:
        self.heard.append(record.getMessage())


def hold(lab: Lab, report: Report, minutes: float) -> None:
    for name in QUEUES:
        lab.add_workers(name)
    until(lab.is_healthy, 180, "the workers to start")
    logged_before = _complaints(lab)
    logging.getLogger("turnlens").addHandler(warnings := _Warnings())
    logging.getLogger("turnlens").setLevel(logging.WARNING)
    queue = users.open_queue(lab, stored_run(lab, 1500), 1500, 2)
    reviewers = [users.Reviewer(lab, f"reviewer-{number}", queue, 3) for number in range(REVIEWERS)]
    source = Source()
    loggers = [users.Logger(lab, f"trainer {number}", source, 1) for number in range(LOGGERS)]
    run_ids = [str(one.client.id) for one in loggers]
    annotators = [users.Annotator(lab, run_id, 5) for run_id in run_ids]
    viewers = [Viewer(lab, lab.browser(f"viewer-{number}"), run_ids) for number in range(VIEWERS)]
    with users.at_work(*loggers):
        until(lambda: Run.objects.filter(id__in=run_ids, step__gt=0).count() == LOGGERS, 120, "the runs")
        with users.at_work(*reviewers, *annotators, *viewers):
            memory = _watch_memory(lab, minutes)

    people: list[users.User] = [*viewers, *reviewers, *annotators, *loggers]
    errors = [error for one in people for error in one.errors] + warnings.heard
    errors += sorted((_complaints(lab) - logged_before).elements())
    for error in errors[:10]:
        eprint(error[:300])
    report.figure("minutes under load", f"{minutes:g}", "10", minutes >= 10)
    audit.none(report, "errors seen by anyone, and warnings in any log", len(errors))
    report.note("live updates received", f"{sum(one.updates for one in viewers):,}")
    timed: dict[str, list[users.User]] = {"pages": [*viewers], "verdicts": [*reviewers]}
    for name, some in timed.items():
        cuts = quantiles([seconds for one in some for seconds in one.seconds], n=20)
        report.note(f"{name}: median, 95th percentile", f"{1000 * cuts[9]:.0f}, {1000 * cuts[18]:.0f} ms")
    audit.check_annotations(report, annotators)
    audit.check_verdicts(report, reviewers)
    audit.check_logged(report, loggers)
    _report_memory(report, memory)


def _complaints(lab: Lab) -> Counter[str]:
    return Counter(line["message"] for line in lab.log_lines() if line["level"] != "INFO")


def _watch_memory(lab: Lab, minutes: float) -> dict[str, list[float]]:
    """Sample each process's memory in MB. A process that has died raises here."""
    processes = {name: service.process for name, service in lab.deployment.services.items()}
    memory, end = defaultdict(list), time.monotonic() + 60 * minutes
    while time.monotonic() < end:
        for name, process in processes.items():
            memory[name].append(process.memory_info().rss / 1e6)
        time.sleep(2)
    return memory


def _report_memory(report: Report, memory: dict[str, list[float]]) -> None:
    """Report the growth of memory, leaving out the first fifth, in which caches fill."""
    for name, samples in memory.items():
        fifth = len(samples) // 5
        early, late = median(samples[fifth : 2 * fifth]), median(samples[-fifth:])
        figure = f"{early:.0f}, {late:.0f} MB"
        report.figure(
            f"memory of {name}: second fifth, last fifth", figure, "within 5%", late <= early * (1 + _FLAT)
        )
