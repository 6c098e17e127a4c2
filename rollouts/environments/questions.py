"""Tasks that are a question with right answers, and their split into training and held-out ones."""

import hashlib
from collections.abc import Callable, Iterable, Mapping

from rollouts.answers import right_answers
from rollouts.datasets.table import Table
from rollouts.episode import Split, Task
from rollouts.errors import FieldRefusal, Refusal, blame

HELD_OUT_ONE_IN = 10


def question_task(key: str, prompt: str, answers: Iterable[str]) -> Task:
    return Task(id=key or _digest(prompt), prompt=prompt, grading={"answers": list(answers)})


def add_question(tasks: dict[str, Task], task: Task, place: str) -> None:
    """A question that stands twice is one task, which accepts the answers of both rows."""
    first = tasks.setdefault(task.id, task)
    if first.prompt != task.prompt:
        raise Refusal(f"{place}: the id {task.id!r} already belongs to another question")
    first.grading["answers"] = list(dict.fromkeys([*right_answers(first), *right_answers(task)]))


def read_splits(tables: Mapping[str, Table], read: Callable[[Table], list[Task]]) -> dict[Split, list[Task]]:
    """From the tables `questions` and, if there is one, `eval_questions`."""
    with blame("questions"):
        questions = read(tables["questions"])
    with blame("eval_questions"):
        held_out = read(tables["eval_questions"]) if "eval_questions" in tables else _hold_out(questions)
    asked = {task.prompt.casefold() for task in held_out}
    training = [task for task in questions if task.prompt.casefold() not in asked]
    if not training:
        raise FieldRefusal({"questions": "every question is held out, which leaves none to train on"})
    return {"train": training, "eval": held_out}


def _hold_out(tasks: list[Task]) -> list[Task]:
    """Chosen by hash, so that every seed and every order of the file holds out the same questions."""
    return sorted(tasks, key=lambda task: _digest(task.prompt))[: max(1, len(tasks) // HELD_OUT_ONE_IN)]


def _digest(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()[:12]
