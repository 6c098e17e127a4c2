"""People and scripts at work. Each remembers what the server has acknowledged to it."""

import contextlib
import random
import threading
import time
from collections.abc import Iterator
from typing import Any
from uuid import UUID, uuid4

import httpx

import turnlens
from benchmarks.drill.lab import Lab
from benchmarks.ingest.episodes import GROUP_SIZE, Source
from webapp.apps.reports.actions import MAX_BLOCKS
from webapp.apps.reports.models import Report
from webapp.apps.review.models import Queue
from webapp.apps.review.queues import create_queue
from webapp.apps.runs.models import Run

_MOST_ERRORS = 5000


class User(threading.Thread):
    """Acts again and again, with pauses between."""

    writes_by_request = False
    """Whether it sends its changes with `insist`, and so can be made to miss the answers."""

    def __init__(self, pause: float) -> None:
        super().__init__(daemon=True)
        self.errors: list[str] = []
        self.seconds: list[float] = []
        self.acts = self.answers_to_lose = 0
        self._pause, self.leaving = pause, threading.Event()

    def act(self) -> None:
        raise NotImplementedError

    def run(self) -> None:
        while not self.leaving.wait(random.uniform(0.5, 1.5) * self._pause):
            self.act()
            self.acts += 1

    def leave(self) -> None:
        self.join(120)

    def insist(self, client: httpx.Client, method: str, url: str, **options: Any) -> httpx.Response:
        """Repeat a request until it is accepted, so what was stored but not acknowledged arrives twice."""
        is_repeat = False
        while True:
            began = time.monotonic()
            try:
                answer = client.request(method, url, **options).raise_for_status()
            except httpx.HTTPError as error:
                self.errors.append(f"{method} {url}: {error!r}")
                if len(self.errors) > _MOST_ERRORS:
                    raise
                time.sleep(1)
            else:
                self.seconds.append(time.monotonic() - began)
                if not self.answers_to_lose or method == "GET" or is_repeat:
                    return answer
                self.answers_to_lose, is_repeat = self.answers_to_lose - 1, True
                time.sleep(3)  # in which others go on


class Annotator(User):
    """Comments on a run's newest episodes, which are the ones that a fault supersedes."""

    writes_by_request = True

    def __init__(self, lab: Lab, run_id: str, pause: float) -> None:
        super().__init__(pause)
        self._api, self._run_id = lab.api, run_id
        self.seen: set[str] = set()
        self.comments: list[str] = []

    def act(self) -> None:
        listed = self.insist(self._api, "GET", "episodes", params={"run": self._run_id, "limit": 8})
        if ids := [item["id"] for item in listed.json()["items"]]:
            self.seen.update(ids)
            body = {"comment": uuid4().hex}
            self.insist(self._api, "POST", f"episodes/{random.choice(ids)}/annotations", json=body)
            self.comments.append(body["comment"])


class Reviewer(User):
    """Works through a queue by the requests that the review page makes."""

    writes_by_request = True

    def __init__(self, lab: Lab, name: str, queue: Queue, pause: float) -> None:
        super().__init__(pause)
        self._browser, self._queue = lab.browser(name), queue
        self._cards: list[dict[str, Any]] = []
        self.notes: list[str] = []

    def act(self) -> None:
        if not self._cards:
            self._cards = self.insist(self._browser, "POST", f"/queues/{self._queue.id}/take").json()["cards"]
            return
        form = {"label": random.choice(["fine", "reward-hacking"]), "note": uuid4().hex}
        hand = self.insist(self._browser, "POST", self._cards[0]["url"], data=form).json()
        self._cards = hand["cards"]
        if "refused" in hand:
            self.errors.append(hand["refused"])
        else:
            self.notes.append(form["note"])


class Writer(User):
    """Adds paragraphs, comments and frozen blocks to a report that others are writing too."""

    writes_by_request = True

    def __init__(self, lab: Lab, name: str, report: Report, episode: UUID, pause: float) -> None:
        super().__init__(pause)
        self._api, self._browser, self._id = lab.api, lab.browser(name), report.id
        self._browser.headers["HX-Request"] = "true"
        self._adding = f"/projects/{report.project_id}/reports/add/episode?episode={episode}"
        self.paragraphs: list[str] = []
        self.comments: list[str] = []
        self.blocks: list[str] = []
        """The paragraph that leads to each."""

    def act(self) -> None:
        mark, seen = uuid4().hex, self._read()
        if self.acts % 8 == 1 and len(seen["blocks"]) < MAX_BLOCKS // 2:
            self._add_block(mark)
        elif self.acts % 3 == 2:
            self.insist(self._browser, "POST", f"/reports/{self._id}/comments", data={"text": mark})
            self.comments.append(mark)
        else:
            time.sleep(random.uniform(0, 2))  # in which another may save
            form = {"version": seen["version"], "title": seen["title"], "text": f"{seen['text']}\n\n{mark}"}
            self.insist(self._browser, "POST", f"/reports/{self._id}/edit", data=form)
            self.paragraphs.append(mark)

    def _add_block(self, mark: str) -> None:
        """Add a block. A report may show one twice on purpose, so look before trying again."""
        form = {"report": str(self._id), "lead": mark, "frozen": "on"}
        while mark not in self._read()["text"]:
            with contextlib.suppress(httpx.HTTPError):
                if self._browser.post(self._adding, data=form).is_success:
                    break
            time.sleep(1)
        self.blocks.append(mark)

    def _read(self) -> Any:
        return self.insist(self._api, "GET", f"reports/{self._id}").json()


class Logger(User):
    """Another trainer, which logs a group at a time."""

    def __init__(self, lab: Lab, name: str, source: Source, pause: float) -> None:
        super().__init__(pause)
        self.client = turnlens.Client(name, url=lab.url, token=lab.token)
        self._groups = source.groups(10**9)
        self.marks: list[str] = []
        self.must_log_much = False
        """Makes the next group so large that the web server has to keep its request on disk."""

    def act(self) -> None:
        marks, step = [uuid4().hex for _ in range(GROUP_SIZE)], 1 + self.acts // 4
        padding = {"padding": "." * 400_000} if self.must_log_much else {}
        self.must_log_much &= not padding
        episodes = [
            turnlens.ChatEpisode(messages=one.messages, reward=one.success, metadata={"mark": mark} | padding)
            for one, mark in zip(next(self._groups), marks, strict=True)
        ]
        self.client.log_group(episodes, step=step, task=self.acts)
        self.marks += marks
        if self.acts % 4 == 3:
            self.client.log_step(step)

    def leave(self) -> None:
        super().leave()
        if not self.client.close():
            self.errors.append("the client could not send all that it had")


def open_queue(lab: Lab, run: Run, items: int, reviews_each: int) -> Queue:
    queue = Queue(project=lab.project, run=run, author=lab.admin, name="Drill", blind=True)
    queue.random, queue.top, queue.reviews_each = items, 0, reviews_each
    create_queue(queue, lab.project.labels.filter(kind="hack"))
    return queue


@contextlib.contextmanager
def at_work(*users: User) -> Iterator[None]:
    with contextlib.ExitStack() as stack:
        for user in users:
            user.start()
            stack.callback(user.leave)
        for user in users:
            stack.callback(user.leaving.set)
        yield
