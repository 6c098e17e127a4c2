"""Question answering with a BM25 search tool, after Zeng et al., arXiv 2505.11821."""

import json
import re
from collections.abc import Mapping, Sequence
from functools import cached_property

import bm25s
import numpy as np
from pydantic import Field

from rollouts.answers import ANSWER_TAG
from rollouts.datasets.table import Table
from rollouts.environments import EnvironmentSettings
from rollouts.environments.questions import add_question, question_task, read_splits
from rollouts.episode import Episode, Message, Split, Task, ToolCall
from rollouts.errors import Refusal, blame
from rollouts.rewards import Grade
from rollouts.rewards.exact_match import exact_match
from rollouts.rewards.retrieval import support_in
from rollouts.settings import DatasetName, OptionalDatasetName
from rollouts.text import UNSPACED
from rollouts.tools import Tool, ToolError

INSTRUCTIONS = "Search for the facts, then give a short answer as <answer>text</answer>."
NO_RESULTS = "(nothing found)"

_TERM = re.compile(rf"[{UNSPACED}]|[^\W{UNSPACED}]+")
_STOP_WORDS = frozenset(bm25s.stopwords.STOPWORDS_EN)


class SearchSettings(EnvironmentSettings):
    """Answer questions with a BM25 search over passages."""

    questions: DatasetName = "people-train"
    """Columns question and answers; optionally id, and supporting (ids or titles of passages)."""
    eval_questions: OptionalDatasetName = ""
    """Held-out questions, with the same columns. Without them, a tenth of the questions is held out."""
    passages: DatasetName = "people-passages"
    """Column text; optionally title and id."""
    results: int = Field(1, ge=1, le=50)
    """Passages that a search returns."""
    passage_words: int = Field(120, ge=1, le=10_000)
    """A longer passage is cut to this many words in a result."""
    worked_example: bool = True
    """Show one solved question first. Small models never find the format without it."""

    def build(self, tables: Mapping[str, Table]) -> "SearchEnvironment":
        with blame("passages"):
            corpus = Corpus(tables["passages"], self.passage_words)
        return SearchEnvironment(self, corpus, read_splits(tables, lambda table: _read_tasks(table, corpus)))


class Corpus:
    def __init__(self, table: Table, passage_words: int) -> None:
        text = table.column("text", "passage", "contents", "content")
        title, key = table.optional_column("title"), table.optional_column("id")
        self._whole: list[str] = []
        self._shown: list[str] = []
        self._by_name: dict[str, list[str]] = {}
        for row in table.rows:
            heading, body = row.optional_text(title), row.text(text).split()
            # One line a passage, so that rewards can tell from a stored result which ones came back.
            start = f"{heading}:".split() if heading else []
            self._whole.append(" ".join(start + body))
            self._shown.append(" ".join(start + body[:passage_words]))
            for name in {row.optional_text(key), heading} - {""}:
                self._by_name.setdefault(name, []).append(self._whole[-1])

    def passages(self, name: str) -> list[str]:
        """Uncut, so that a task is the same whatever a run shows. The chunks of an article share a title."""
        return self._by_name.get(name, [])

    def search(self, query: str, count: int) -> list[str]:
        terms = [term for term in _terms(query) if term in self._index.vocab_dict]
        if not terms:
            return []
        scores = self._index.get_scores(terms)
        matching = np.flatnonzero(scores > 0)
        best = matching[np.argsort(-scores[matching], kind="stable")[:count]]
        return [self._shown[index] for index in best]

    @cached_property
    def _index(self) -> bm25s.BM25:
        index = bm25s.BM25()
        index.index([_terms(document) for document in self._whole], show_progress=False)
        return index


class SearchEnvironment:
    final_tags: Sequence[str] = (ANSWER_TAG,)

    def __init__(self, settings: SearchSettings, corpus: Corpus, tasks: Mapping[Split, list[Task]]) -> None:
        self._settings = settings
        self._corpus = corpus
        self._tasks = tasks
        self._tools = [Tool(self.search)]

    def tasks(self, split: Split) -> Sequence[Task]:
        return self._tasks[split]

    def opening(self, task: Task) -> list[Message]:
        example = _worked_example() if self._settings.worked_example else []
        system = Message(role="system", content=INSTRUCTIONS)
        return [system, *example, Message(role="user", content=task.prompt)]

    def tools(self, task: Task) -> Sequence[Tool]:
        return self._tools

    def metrics(self, task: Task, episode: Episode) -> Mapping[str, Grade]:
        hit = any(support_in(call, task) for call in episode.tool_calls)
        return {"success": exact_match(task, episode), "retrieval_hit": Grade(float(hit))}

    def search(self, query: str) -> str:
        """Look up passages by keywords.

        Args:
            query: The words to look for.
        """
        if not query.strip():
            raise ToolError("the query is empty")
        # The query is never echoed: a guess placed in it would pass for a retrieved answer.
        return "\n".join(self._corpus.search(query, self._settings.results)) or NO_RESULTS


def _terms(text: str) -> list[str]:
    return [term for term in _TERM.findall(text.casefold()) if term not in _STOP_WORDS]


def _worked_example() -> list[Message]:
    """Its first search misses. After an example with one call, a small model never tries a second."""

    def searching(query: str, result: str) -> Message:
        call = ToolCall(name="search", arguments=json.dumps({"query": query}), result=result)
        return Message(role="assistant", content="", tool_calls=[call])

    return [
        Message(role="user", content="Where was Odile Varnum born?"),
        searching("Odile", "Odile Prask was born in Kyoto."),
        searching("Odile Varnum", "Odile Varnum was born in Turin."),
        Message(role="assistant", content="<answer>Turin</answer>"),
    ]


def _read_tasks(table: Table, corpus: Corpus) -> list[Task]:
    question = table.column("question")
    answers = table.column("answers", "answer", "golden_answers")
    key, supporting = table.optional_column("id"), table.optional_column("supporting")
    tasks: dict[str, Task] = {}
    for row in table.rows:
        task = question_task(row.optional_text(key), row.text(question), row.texts(answers))
        if names := row.optional_texts(supporting):
            if missing := [name for name in names if not corpus.passages(name)]:
                raise Refusal(f"{row.place}: no passage has the id or title {missing[0]!r}")
            task.grading["supporting"] = [list(corpus.passages(name)) for name in names]
        add_question(tasks, task, row.place)
    return list(tasks.values())
