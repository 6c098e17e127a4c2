"""ACE-RL, arXiv 2509.04903: writing, paid by a checklist made from each instruction, and by its length."""

import hashlib
import math
import re
import threading
from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import partial
from statistics import fmean
from typing import Annotated, Any, ClassVar

from pydantic import Field

from rollouts.common.errors import Refusal
from rollouts.common.settings import Columns, Prose
from rollouts.environments import Environment
from rollouts.episode import Episode, Task
from rollouts.files.table import Row, Table
from rollouts.judges import Case, Judge
from rollouts.judges.hearing import Hearing
from rollouts.rewards import Grade, Reward

_COLUMNS = Columns("instruction|prompt|question|query", "words|length", "checklist", "id")
_UNSPACED = re.compile("[\u3040-\u30ff\u3400-\u9fff]")
_TARGET = re.compile(r"([1-9][0-9]{0,6}|[1-9][0-9]{0,2},[0-9]{3})(?:\.00?)?")
"""A length such as 1500, 1,500 or pandas's 1500.0. Not 1.500, which can be read in two ways."""


class Writing(Environment):
    """Write to an instruction. Nothing is right or wrong here, so add a judge of the kind checklist."""

    usual_rewards: ClassVar[Mapping[str, float]] = {"word_count": 0.5}

    requests: Annotated[str, _COLUMNS] = "writing"
    """Column instruction; optionally checklist, id, and words (a length, which is added to the request)."""
    eval_requests: Annotated[str, _COLUMNS] = ""
    """Held-out requests. Without them, a tenth of the requests is held out."""

    def load(self, tables: Mapping[str, Table]) -> None:
        self.split_tasks(tables, "requests", _read_requests)

    def metrics(self, task: Task, episode: Episode) -> Mapping[str, float]:
        return {"words": _word_count(episode)}


class WordCountReward(Reward):
    """Pays 1 for about as many words as the task asks for, and less the further the text is from that."""

    tolerance: float = Field(0.15, ge=0)
    """The share of the target that a text may be off by for free."""
    decay: float = Field(2.0, gt=0)
    """How fast the grade falls past the tolerance: it is exp(-decay × the further share)."""
    too_short: bool = True
    """Whether a short text loses too. Then filler pays, unless a judge takes more for it."""

    def grade(self, task: Task, episode: Episode) -> Iterator[Grade]:
        if isinstance(target := task.grading.get("words"), int) and target > 0:
            off = (count := _word_count(episode)) / target - 1
            excess = max((abs(off) if self.too_short or not count else off) - self.tolerance, 0)
            yield Grade(math.exp(-self.decay * excess), f"{count} words, for a target of {target}")


class ChecklistJudge(Judge):
    """Writes a checklist from the request alone, and then asks about each item. The grade is their mean.

    A group shares one list. An empty text gets 0, and a list that cannot be written gives no score.
    """

    question: Prose = Field("Does the agent's text meet this requirement?", min_length=1)
    """The question that is asked before each item."""
    checklist_question: Prose = Field(
        "What must a good response to this request do? Cover its content, its structure and its style, and "
        "what it only implies. Leave out its length.",
        min_length=1,
    )
    """The question that gets a checklist written, asked once for each task that has none."""
    most_items: int = Field(8, ge=1, le=100)
    """The most items in a checklist that the judge writes."""

    def cases(self, task: Task, episodes: Sequence[Episode]) -> Iterable[Case]:
        checklist = _Checklist(task, self)
        return [Case([one], partial(self._decide, task, one, checklist)) for one in episodes]

    def _decide(self, task: Task, episode: Episode, checklist: "_Checklist", hearing: Hearing) -> list[Grade]:
        if not _word_count(episode):
            # It would meet every item that only forbids something.
            return [Grade(0, "There is no text, so the judge was not asked.")]
        items, transcript = checklist.items(hearing), hearing.quote(task, episode)
        grades = [hearing.yes_or_no(transcript, f"{self.question}\n{item}") for item in items]
        lines = (f"{one.value:.2f}: {item}\n{one.reason}" for item, one in zip(items, grades, strict=True))
        return [Grade(fmean(one.value for one in grades), "\n".join(lines))]


class _Checklist:
    """One checklist for a whole group, whatever becomes of the cache, since its grades are compared."""

    def __init__(self, task: Task, judge: ChecklistJudge) -> None:
        own = task.grading.get("checklist")
        self._items = list(map(str, own)) if isinstance(own, list) else []
        self._request, self._judge, self._lock = task.prompt, judge, threading.Lock()

    def items(self, hearing: Hearing) -> list[str]:
        with self._lock:
            question, most = self._judge.checklist_question, self._judge.most_items
            self._items = self._items or hearing.write_list(self._request, question, most)
            return self._items


def _read_requests(table: Table) -> list[Task]:
    table.require("instruction")
    tasks: dict[str, Task] = {}
    for row in table.rows:
        task = _task(row)
        if tasks.setdefault(task.id, task) != task:
            raise Refusal(f"{row.place}: an earlier row has the same id or instruction, and differs from it")
    return list(tasks.values())


def _task(row: Row) -> Task:
    prompt, grading = row.text("instruction"), dict[str, Any]()
    if target := row.optional_text("words"):
        if not (found := _TARGET.fullmatch(target)):
            raise Refusal(f"{row.place}: words must be a whole number such as 1500, not {target[:40]!r}")
        grading["words"] = words = int(found[1].replace(",", ""))
        # A length that is paid for has to be asked for.
        if not re.search(rf"\b{words}[\s-]words?\b", prompt.replace(",", ""), re.IGNORECASE):
            prompt += f"\nWrite about {words} words."
    if items := row.optional_texts("checklist"):
        grading["checklist"] = items
    key = row.optional_text("id") or hashlib.sha256(prompt.encode()).hexdigest()[:12]
    return Task(id=key, prompt=prompt, grading=grading)


def _word_count(episode: Episode) -> int:
    """Count the words. A Chinese or Japanese character is one, and a mark that stands alone is none."""
    pieces = _UNSPACED.sub(r" \g<0> ", episode.last_words()).split()
    return sum(any(map(str.isalnum, piece)) for piece in pieces)
