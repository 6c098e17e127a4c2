"""The measurements behind `benchmarks.pages`."""

import html
import json
import math
import random
import re
import time
from collections.abc import Iterable, Sequence
from statistics import median, quantiles

import httpx
from django.db import connection
from django.test import Client
from django.test.utils import CaptureQueriesContext

from benchmarks.common.prose import Prose
from benchmarks.common.report import Report
from benchmarks.common.stack import chromium_page, origin_of
from benchmarks.pages import seeding, viewers
from webapp.apps.accounts.credentials import create_token
from webapp.apps.accounts.members import local_admin
from webapp.apps.runs.actions import delete
from webapp.apps.runs.models import Run
from webapp.apps.transcripts.ingest import ingest

REQUESTS = 60
REPEATS = 3
SORTS = [
    "",
    "step",
    "task",
    "reward",
    "advantage",
    "turns",
    "calls",
    "tool",
    "errors",
    "stop_reason",
    "label",
]
SORTED = [f"sort={sort}&order={order}" for sort in [*SORTS, "score&score=retrieval"] for order in ("", "asc")]
FILTERED = [
    *(
        "step_from=100&step_to=120",
        "task=task-7",
        "reward_min=3",
        "advantage_min=1&sort=reward",
        "tool=python",
    ),
    *("tool_errors=yes", "stop_reason=turn_limit", "label=any", "score=success&score_max=0", "finding=any"),
    *("metadata.level=3&sort=advantage", "tool=absent"),
]
BREAKDOWNS = [
    *(
        "tool",
        "command",
        "task",
        "stop_reason",
        "finding",
        "label",
        "step",
        "reward",
        "score",
        "metadata.level",
    ),
    *("tool&score=success&score_max=0", "stop_reason&finding=any"),
]
SEARCHES = {
    "a rare phrase of common words": (seeding.RARE_PHRASE, 500),
    "another, which comes by chance": ("value is the function", 500),
    "a rare substring": (seeding.RARE[:-2].lower(), 300),
    "a common substring": ("the", 1000),
    "a common pair of letters": ("zu", 1000),
}


class Timer:
    """Times a running stack. `runs` has the seeded runs by the name of their shape."""

    def __init__(self, report: Report, link: str, runs: dict[str, Run]) -> None:
        self._report, self._link = report, link
        self._runs, self._largest = runs, max(runs.values(), key=lambda run: run.episode_count)
        self._browser = httpx.Client(base_url=origin_of(link), timeout=120, trust_env=False)
        self._browser.get(link)

    def lists(self) -> None:
        largest = f"/runs/{self._largest.id}/episodes"
        for run in self._runs.values():
            self._pages(f"{_name(run)} list, any sort", [f"/runs/{run.id}/episodes?{one}" for one in SORTED])
        self._pages(f"{_name(self._largest)} list, filtered", [f"{largest}?{one}" for one in FILTERED])
        # An episode from the middle of the run lies deep in every order.
        middle = self._largest.episodes.filter(step=self._largest.step // 2)[0].uuid
        self._pages(
            f"{_name(self._largest)} list, a deep page", [f"{largest}?{q}&after={middle}" for q in SORTED]
        )
        self._pages("the project's list, any sort", [f"/episodes?{one}" for one in SORTED])

    def breakdowns(self) -> None:
        self._browser.headers["Authorization"] = f"Bearer {create_token(local_admin())}"
        for run in self._runs.values():
            routes = {"page": f"/runs/{run.id}/episodes?", "API": f"/api/v1/breakdown?run={run.id}&"}
            for route, start in routes.items():
                self._times([f"{start}by=split"])
                keys = [*BREAKDOWNS, "grid"] if route == "page" else BREAKDOWNS
                times = {key: median(self._times([f"{start}by={key}"] * REPEATS)) for key in keys}
                slowest = max(times, key=times.__getitem__)
                self._timing(f"{_name(run)} breakdown, {route}, slowest ({slowest})", times[slowest], 1000)
                if run == self._largest:
                    self._report.note("", ", ".join(f"{key} {one * 1000:.0f}" for key, one in times.items()))

    def search(self) -> None:
        for shape, run in self._runs.items():
            for name, (text, target) in SEARCHES.items():
                text = seeding.REAL_PHRASE if shape == "real" and text == seeding.RARE_PHRASE else text
                path = f"/runs/{run.id}/episodes?q={text}"
                count = re.findall(r'id="count">(\S+)', self._browser.get(path).text)[0]
                self._timing(f"{_name(run)} {name} ({count})", median(self._times([path] * REPEATS)), target)

    def pages(self) -> None:
        counts: dict[str, int] = {}
        for run in (self._runs["prose"], self._runs["short"]):
            steps = random.Random(0).choices(range(1, run.step + 1), k=REQUESTS)
            sample = [run.episodes.filter(step=step).select_related("group")[0] for step in steps]
            for name, paths in {
                "group": [one.group.get_absolute_url() for one in sample if one.group],
                "episode": [one.get_absolute_url() for one in sample],
                "run": [run.get_absolute_url()],
                "run's charts": [f"/runs/{run.id}/charts"],
            }.items():
                self._pages(f"{_name(run)} {name} page", paths)
                count = _count_queries(paths[0])
                same = counts.setdefault(name, count) == count
                self._report.figure(
                    f"{_name(run)} {name} page, queries", str(count), "the same for each", same
                )

    def charts(self) -> None:
        run = seeding.make_run("many steps")
        seeding.add_steps(run, 100_000)
        path = f"/runs/{run.id}/charts"
        data = re.findall(r'id="run-charts" hidden>(.*?)</div>', self._browser.get(path).text)[0]
        values = json.loads(html.unescape(data))["charts"][0]["series"][0]["values"]
        name = f"100,000 steps: a one-step spike among {len(values)} points"
        self._report.figure(name, f"{max(values):g}", f"{seeding.SPIKE:g}", max(values) == seeding.SPIKE)
        self._pages("100,000 steps: run's charts page", [path])

    def viewers(self) -> None:
        cookie = "; ".join(f"{name}={value}" for name, value in self._browser.cookies.items())
        run = seeding.make_run(f"watched {time.time():.0f}")
        self._times([run.get_absolute_url()])  # as each viewer does, before the page opens its socket
        delays = viewers.delivery_times(run, str(self._browser.base_url), cookie)
        load = f"{viewers.VIEWERS} viewers, {viewers.EVENTS_PER_SECOND} events/s: commit to viewer"
        self._report.note(f"{load}, p50", f"{median(delays) * 1000:,.0f} ms")
        self._timing(f"{load}, p99", _percentile(delays, 99), 50)
        delete(run, local_admin())

    def long_episode(self) -> None:
        group = seeding.make_group(0, Prose(), size=2, turns=500, turn_size=20_000)
        ingest(run := seeding.make_run("long episodes"), [group])
        address = f"{origin_of(self._link)}/episodes/{group.episodes[0].id}"
        with chromium_page() as page:
            for number in (1, 437):
                times = []
                for _ in range(5):
                    page.goto(self._link)
                    began = time.perf_counter()
                    page.goto(f"{address}#turn-{number}")
                    page.locator(f"#turn-{number} [data-field='result.0']").wait_for()
                    times.append(time.perf_counter() - began)
                self._timing(f"500 turns, 10 MB: turn {number} readable in Chromium", median(times), 1000)
        delete(run, local_admin())

    def _pages(self, name: str, paths: list[str]) -> None:
        """Report the 95th percentile of these pages, and name the slowest if it misses."""
        self._times(paths[:1])
        paths = paths * math.ceil(REQUESTS / len(paths))
        times = self._times(paths)
        if not self._timing(f"{name}, p95", _percentile(times, 95), 150):
            slowest = paths[times.index(max(times))].partition("?")[2]
            self._report.note(f"median {median(times) * 1000:.0f} ms; slowest {slowest}", "")

    def _times(self, paths: Iterable[str]) -> list[float]:
        return [self._browser.get(path).raise_for_status().elapsed.total_seconds() for path in paths]

    def _timing(self, name: str, seconds: float, target_ms: int) -> bool:
        met = seconds * 1000 < target_ms
        self._report.figure(name, f"{seconds * 1000:,.0f} ms", f"under {target_ms:,} ms", met)
        return met


def _name(run: Run) -> str:
    return f"{run.episode_count:,} {run.name}:"


def _percentile(values: Sequence[float], percent: int) -> float:
    return quantiles(values, n=100, method="inclusive")[percent - 1]


def _count_queries(path: str) -> int:
    client = Client(headers={"Host": "127.0.0.1"})
    client.force_login(local_admin())
    with CaptureQueriesContext(connection) as captured:
        assert client.get(path).status_code == 200
    return len(captured)
