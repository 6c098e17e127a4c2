"""Reads a run's data, with the checks that are made before anything queues or loads."""

from collections.abc import Callable, Mapping
from pathlib import Path

from rollouts import registry
from rollouts.datasets.files import read_file
from rollouts.datasets.table import Table
from rollouts.demonstrations import Demonstration, read_demonstrations
from rollouts.environments import Environment
from rollouts.errors import FieldRefusal, Refusal, blame
from trainer.config import RunConfig
from trainer.curriculum import Source
from trainer.hub import check_model

TableReader = Callable[[str], Table]
"""From a dataset's name to its rows."""


def table_reader(files: Mapping[str, Path]) -> TableReader:
    """Reads the given files, and built-in datasets for any other name."""
    return lambda name: read_file(files[name]) if name in files else registry.load("dataset", name)()


def build_sources(config: RunConfig, read: TableReader) -> list[Source]:
    """The run's own environment, and then those of its mix."""
    sources = []
    for label, entry in config.entries.items():
        with blame(f"mix.{label}.environment" if label in config.mix else "environment"):
            tables = {}
            for field, name in entry.environment.datasets().items():
                with blame(field):
                    tables[field] = read(name)
            environment = entry.environment.build(tables)
        _check_tasks(config, environment)
        sources.append(Source(label, environment, entry.rewards, entry.weight))
    return sources


def build_demonstrations(
    config: RunConfig, environment: Environment, read: TableReader
) -> list[Demonstration]:
    """Without those that show a held-out task, which would leak its answer."""
    if not config.warm_up.demonstrations:
        return []
    tools = [tool.definition for tool in environment.tools(environment.tasks("train")[0])]
    held_out = {task.prompt.casefold() for task in environment.tasks("eval")}
    with blame("warm_up.demonstrations"):
        found = read_demonstrations(read(config.warm_up.demonstrations), tools)
        if not (kept := [one for one in found if one.prompt.casefold() not in held_out]):
            raise Refusal("every demonstration shows a held-out task")
    return kept


def check(config: RunConfig, read: TableReader, model_folder: Path | None) -> None:
    build_demonstrations(config, build_sources(config, read)[0].environment, read)
    with blame("model.name"):
        check_model(config.model.name, model_folder)


def _check_tasks(config: RunConfig, environment: Environment) -> None:
    if config.sampling.tasks_per_step > (count := len(environment.tasks("train"))):
        raise FieldRefusal({"sampling.tasks_per_step": f"more than the {count} tasks there are to train on"})
    # Every tokenizer takes at least a token for each word, so this needs none.
    openings = (environment.opening(task) for task in environment.tasks("train"))
    sizes = (sum(len(message.content.split()) for message in opening) for opening in openings)
    if not any(size + config.sampling.max_new_tokens <= config.sampling.max_context for size in sizes):
        raise FieldRefusal({"sampling.max_context": "no task's prompt fits in it beside max_new_tokens"})
