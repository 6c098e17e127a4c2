"""Tasks that are a question with right answers."""

from abc import abstractmethod
from collections.abc import Iterable, Mapping

from rollouts.answers import right_answers
from rollouts.datasets.table import Table
from rollouts.environments import Environment
from rollouts.environments.splits import digest
from rollouts.episode import Task
from rollouts.errors import Refusal


class QuestionEnvironment(Environment):
    """For those with the dataset fields `questions` and `eval_questions`."""

    def load(self, tables: Mapping[str, Table]) -> None:
        self.split_tasks(tables, "questions", self._read_tasks)

    @abstractmethod
    def _read_tasks(self, table: Table) -> list[Task]: ...


def question_task(key: str, prompt: str, answers: Iterable[str]) -> Task:
    right = list(answers)
    return Task(id=key or digest(prompt), prompt=prompt, grading={"answers": [*right]} if right else {})


def add_question(tasks: dict[str, Task], task: Task, place: str) -> None:
    """A question that stands twice is one task, which accepts the answers of both rows."""
    first = tasks.setdefault(task.id, task)
    if first.prompt != task.prompt:
        raise Refusal(f"{place}: the id {task.id!r} already belongs to another question")
    if answers := [
        answer for one in (first, task) if "answers" in one.grading for answer in right_answers(one)
    ]:
        first.grading["answers"] = list(dict.fromkeys(answers))
