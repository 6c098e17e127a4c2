"""Problems with a checkable answer, solved in one turn."""

from collections.abc import Mapping, Sequence

from rollouts.datasets.table import Table
from rollouts.environments import EnvironmentSettings
from rollouts.environments.questions import add_question, question_task, read_splits
from rollouts.episode import Episode, Message, Split, Task
from rollouts.errors import Refusal
from rollouts.rewards import Grade
from rollouts.rewards.math_answer import math_answer
from rollouts.settings import DatasetName, OptionalDatasetName, Prose
from rollouts.tools import Tool

_AFTER_SOLUTION = "####"


class MathSettings(EnvironmentSettings):
    """Solve a problem, and put the answer in a box."""

    questions: DatasetName = "sums"
    """Columns question and answer; optionally id. An answer may be a solution that ends in #### and it."""
    eval_questions: OptionalDatasetName = ""
    """Held-out questions, with the same columns. Without them, a tenth of the questions is held out."""
    instructions: Prose = r"Work through the problem, then give the final answer as \boxed{answer}."
    """The system message."""

    def build(self, tables: Mapping[str, Table]) -> "MathEnvironment":
        return MathEnvironment(self.instructions, read_splits(tables, _read_tasks))


class MathEnvironment:
    final_tags: Sequence[str] = ()

    def __init__(self, instructions: str, tasks: Mapping[Split, list[Task]]) -> None:
        self._instructions = instructions
        self._tasks = tasks

    def tasks(self, split: Split) -> Sequence[Task]:
        return self._tasks[split]

    def opening(self, task: Task) -> list[Message]:
        return [Message(role="system", content=self._instructions), Message(role="user", content=task.prompt)]

    def tools(self, task: Task) -> Sequence[Tool]:
        return ()

    def metrics(self, task: Task, episode: Episode) -> Mapping[str, Grade]:
        return {"success": math_answer(task, episode)}


def _read_tasks(table: Table) -> list[Task]:
    question, answer = table.column("question", "problem"), table.column("answer")
    key = table.optional_column("id")
    tasks: dict[str, Task] = {}
    for row in table.rows:
        # Never read as a list of answers: [0, 1] is an interval.
        final = row.text(answer).rpartition(_AFTER_SOLUTION)[2].strip()
        if not final:
            raise Refusal(f"{row.place}: nothing follows {_AFTER_SOLUTION} in {answer}")
        add_question(tasks, question_task(row.optional_text(key), row.text(question), [final]), row.place)
    return list(tasks.values())
