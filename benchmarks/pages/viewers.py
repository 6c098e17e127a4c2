"""How long a committed event takes to reach each of many viewers of a run's overview."""

import asyncio
import re
import time
from bisect import bisect_left
from concurrent.futures import Executor, ProcessPoolExecutor
from multiprocessing import get_context

from django.db import connection, connections, transaction
from websockets.asyncio.client import ClientConnection, connect

from benchmarks.common.prose import Prose
from benchmarks.pages.seeding import make_group
from webapp.apps.jobs import actions as jobs
from webapp.apps.jobs.models import Job
from webapp.apps.runs.models import Run
from webapp.apps.runs.recording import record_step
from webapp.apps.transcripts.ingest import ingest

VIEWERS = 100
EVENTS_PER_SECOND = 20
SECONDS = 20

Moment = tuple[int, float]
"""An event's number, and a time."""


def delivery_times(run: Run, base_url: str, cookie: str) -> list[float]:
    """Seconds from commit to arrival, for every event and viewer."""
    address = f"ws{base_url.removeprefix('http')}/live/runs/{run.id}/overview?after={run.last_event}"
    connections.close_all()
    # In this process, making an episode would hold up the viewers, which their own machines never do.
    with ProcessPoolExecutor(1, get_context("fork")) as producer:
        producer.submit(int).result()  # forks now, before there are sockets to inherit
        return asyncio.run(asyncio.wait_for(_measure(run, address, cookie, producer), 10 * SECONDS))


async def _measure(run: Run, address: str, cookie: str, producer: Executor) -> list[float]:
    sockets = [
        await connect(address, additional_headers={"Cookie": cookie}, proxy=None) for _ in range(VIEWERS)
    ]
    arrivals: list[list[Moment]] = [[] for _ in sockets]
    async with asyncio.TaskGroup() as group:
        watching = [group.create_task(_watch(*one)) for one in zip(sockets, arrivals, strict=True)]
        committed = await asyncio.wrap_future(producer.submit(_produce, run))
        while not all(seen and seen[-1][0] >= committed[-1][0] for seen in arrivals):
            await asyncio.sleep(0.05)
        for task in watching:
            task.cancel()
    return [
        seen[bisect_left(seen, (number, 0.0))][1] - moment
        for seen in arrivals
        for number, moment in committed
    ]


async def _watch(socket: ClientConnection, seen: list[Moment]) -> None:
    """Notes the last event that each message covers, and when it came."""
    async with socket:
        while True:
            number = re.search(rb"\d+", await socket.recv(decode=False))
            assert number
            seen.append((int(number[0]), time.monotonic()))


def _produce(run: Run) -> list[Moment]:
    """Each second: a group of episodes, a step, and the rest progress and log lines."""
    job = Job.objects.create(
        project_id=run.project_id, run=run, kind="train", queue="none", status="finished"
    )
    prose = Prose()
    groups = [make_group(number, prose) for number in range(SECONDS)]
    began, committed = time.monotonic(), []
    for count in range(EVENTS_PER_SECOND * SECONDS):
        time.sleep(max(began + count / EVENTS_PER_SECOND - time.monotonic(), 0))
        second, place = divmod(count, EVENTS_PER_SECOND)
        with transaction.atomic():
            if place == 0:
                ingest(run, [groups[second]])
            elif place == EVENTS_PER_SECOND // 2:
                record_step(run, run.step + second + 1, 1.0, {"reward": second, "success": 0.5})
            elif place % 2:
                jobs.log(job, f"line {count}")
            else:
                jobs.change(job, done=count)
            # Read, not counted: the workers' scans are events of the run too.
            number = Run.objects.values_list("last_event", flat=True).get(id=run.id)
            committed.append((number, time.monotonic()))
    connection.close()
    return committed
