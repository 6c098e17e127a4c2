"""Questions in plain words and scorings of a stored run, which ask a slow stand-in for a paid API."""

import json
import re
import threading
import time
from collections.abc import Sequence
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from uuid import uuid4

from django.db.models import QuerySet, Sum

from benchmarks.common.deployment import until
from benchmarks.common.report import Report
from benchmarks.drill import audit
from benchmarks.drill.faults import Fault
from benchmarks.drill.lab import Lab
from benchmarks.drill.works import PATIENCE, JobWork
from benchmarks.drill.works.imports import stored_run
from rollouts.judges import JudgingSettings
from rollouts.judges.question import QuestionJudge
from rollouts.llm.endpoints import Endpoint
from webapp.apps.behaviours.models import Finding
from webapp.apps.jobs.models import ACTIVE, Job, Status
from webapp.apps.judges import actions as judges
from webapp.apps.judges import questions, scoring
from webapp.apps.judges.models import Scoring, Usage
from webapp.apps.servers import actions as servers
from webapp.apps.transcripts.models import Score, Turn

_EPISODES = 24
_BATCH = 4
"""The calls whose answers are stored together, and so the most that one lost attempt can waste."""
_MARK = re.compile(r"\b[0-9a-f]{32}\b")
_KINDS = ["Even", "Odd"]


def _is_hit(mark: str) -> bool:
    return int(mark[0], 16) < 10


def _kind_of(mark: str) -> int:
    return int(mark[-1], 16) % 2


class _Provider(ThreadingHTTPServer):
    """Answers by an episode's mark alone, and keeps each prompt that it was paid for."""

    def __init__(self) -> None:
        super().__init__(("127.0.0.1", 0), _Handler)
        self.seconds, self.prompts = 1.5, list[str]()
        self.is_sorting = False
        threading.Thread(target=self.serve_forever, daemon=True).start()

    def reply_to(self, prompt: str) -> str:
        self.prompts.append(prompt)
        self.is_sorting = "Of which kind" in prompt
        time.sleep(self.seconds)
        if "numbered list" in prompt:
            return "\n".join(f"{number}. {kind}" for number, kind in enumerate(_KINDS, 1))
        mark = _MARK.findall(prompt)[0]
        # The reason has the question, so that no two jobs sort the same answer.
        reason = prompt.rpartition("Question: ")[2].partition("\n")[0]
        found = [{"turn": 1, "quote": mark, "reason": reason, "confidence": 1}] * _is_hit(mark)
        verdict = "yes" if _is_hit(mark) else "no"
        return json.dumps({"verdict": verdict, "findings": found, "choice": str(1 + _kind_of(mark))})

    def handle_error(self, *_: object) -> None:
        """Ignore broken connections, since the drill kills the callers."""


class _Handler(BaseHTTPRequestHandler):
    server: _Provider

    def do_POST(self) -> None:
        prompt = json.loads(self.rfile.read(int(self.headers["Content-Length"])))["messages"][-1]["content"]
        message = {"role": "assistant", "content": self.server.reply_to(prompt)}
        reply = {"model": "slow", "choices": [{"message": message, "finish_reason": "stop"}]}
        body = json.dumps(reply | {"usage": {"prompt_tokens": 1, "completion_tokens": 1}}).encode()
        self.send_response(200)
        self.send_header("Content-Type", "application/json")
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body)

    def log_message(self, *_: object) -> None:
        pass


class Scorings(JobWork):
    """One judge after another scores a stored run."""

    def __init__(self, lab: Lab) -> None:
        super().__init__(lab)
        lab.add_workers("judge", 1 if "judge" in lab.workers else 2)  # one stands by
        self.run, self.provider, self.endpoint = stored_run(lab, _EPISODES), _Provider(), _name("endpoint")
        self.marks = list(Turn.objects.filter(episode__run=self.run).values_list("text", flat=True))
        url = f"http://127.0.0.1:{self.provider.server_port}"
        endpoint = Endpoint(url=url, model="slow", input_price=0, output_price=0, concurrency=1)
        servers.register("endpoint", self.endpoint, endpoint.model_dump())
        self.labels: list[str] = []
        """The name of each job's scores."""

    def start(self) -> Scoring:
        # Each asks in other words, or it would be answered from the cache.
        values = {"kind": "turn", "turns": "all", "endpoint": self.endpoint, "question": _name("Is it new")}
        version = judges.create(self.lab.project, self.lab.admin, _name("judge"), judges.parse(values))
        return scoring.start(self.run, version, self.lab.admin, {})

    def jobs(self) -> QuerySet[Job]:
        return self.run.jobs.all()

    def tend(self) -> None:
        super().tend()
        if not self.jobs().filter(status__in=ACTIVE).exists():
            self.labels.append(self.start().version.label)

    def get_busy(self) -> None:
        def is_busy() -> bool:
            self.tend()
            return self.jobs().filter(status=Status.RUNNING, total__gt=0).exists()

        until(is_busy, PATIENCE, "a judge to begin")

    def progress(self) -> Sequence[float]:
        return [Score.objects.filter(episode__run=self.run).count()]

    def wind_down(self) -> None:
        self.provider.seconds = 0
        self.until_idle()

    def audit(self, report: Report) -> None:
        stored = Score.objects.filter(episode__run=self.run)
        scores = stored.values_list("name", "episode__turns__text", "value")
        audit.exactly(report, f"scores of {len(self.labels)} jobs", self.expected_scores(), scores)
        counted = Usage.objects.filter(job__run=self.run).values_list("judge", "verdicts")
        audit.exactly(report, "jobs' counts of verdicts", [(one, _EPISODES) for one in self.labels], counted)
        lost = self.jobs().aggregate(all=Sum("attempt"))["all"] - len(self.labels)
        repeated, most = len(self.provider.prompts) - len(set(self.provider.prompts)), self.most_wasted(lost)
        report.figure(
            f"calls paid twice, in {lost} lost attempts", str(repeated), f"at most {most}", repeated <= most
        )

    def expected_scores(self) -> list[tuple[str, str, float]]:
        return [(label, mark, float(_is_hit(mark))) for label in self.labels for mark in self.marks]

    def most_wasted(self, attempts: int) -> int:
        return _BATCH * attempts


class Questions(Scorings):
    """One question after another is asked of a stored run, and its answers are sorted into kinds."""

    def start(self) -> Scoring:
        judge = QuestionJudge.model_validate(
            {"kind": "question", "question": _name("Where is it"), "endpoint": self.endpoint}
        )
        ids = questions.sample(self.run.episodes.all(), _EPISODES)
        return questions.ask(self.lab.project, self.run, self.lab.admin, judge, ids, JudgingSettings())

    def faults(self) -> dict[str, Fault]:
        return super().faults() | {"kill-worker-sorting": self._kill_while_sorting}

    def audit(self, report: Report) -> None:
        super().audit(report)
        quotes = [(label, mark) for label in self.labels for mark in self._hits()]
        found = Finding.objects.filter(episode__run=self.run, kind="answer")
        audit.exactly(report, "quotes", quotes, found.values_list("detector", "evidence"))

    def expected_scores(self) -> list[tuple[str, str, float]]:
        hits = self._hits()
        kinds = [(f"{label}/{_KINDS[_kind_of(mark)]}", mark, 1.0) for label in self.labels for mark in hits]
        return [*super().expected_scores(), *kinds]

    def most_wasted(self, attempts: int) -> int:
        """All the kinds are stored together, and a reply is cached only on the machine that asked for it."""
        return max(_BATCH, 1 + len(self._hits())) * attempts

    def _hits(self) -> list[str]:
        return list(filter(_is_hit, self.marks))

    def _kill_while_sorting(self) -> None:
        def is_sorting() -> bool:
            self.tend()
            return self.provider.is_sorting

        self.provider.is_sorting = False
        until(is_sorting, PATIENCE, "the answers to be sorted")
        self.interrupt(lambda: self.worker().kill())


def _name(stem: str) -> str:
    return f"{stem}-{uuid4().hex[:8]}"
