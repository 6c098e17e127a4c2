"""Checks that need a run's data and model, made before anything queues or loads."""

from collections.abc import Callable, Mapping
from pathlib import Path

from rollouts import registry
from rollouts.datasets.files import read_file
from rollouts.datasets.table import Table
from rollouts.environments import Environment
from rollouts.errors import FieldRefusal, blame
from trainer.config import RunConfig
from trainer.hub import check_model

TableReader = Callable[[str], Table]
"""From a dataset's name to its rows."""


def table_reader(files: Mapping[str, Path]) -> TableReader:
    """Reads the given files, and built-in datasets for any other name."""
    return lambda name: read_file(files[name]) if name in files else registry.load("dataset", name)()


def build_environment(config: RunConfig, read: TableReader) -> Environment:
    with blame("environment"):
        tables = {}
        for field, name in config.environment.datasets().items():
            with blame(field):
                tables[field] = read(name)
        environment = config.environment.build(tables)
    if config.sampling.tasks_per_step > (count := len(environment.tasks("train"))):
        raise FieldRefusal({"sampling.tasks_per_step": f"more than the {count} tasks there are to train on"})
    # Every tokenizer takes at least a token for each word, so this needs none.
    openings = (environment.opening(task) for task in environment.tasks("train"))
    sizes = (sum(len(message.content.split()) for message in opening) for opening in openings)
    if not any(size + config.sampling.max_new_tokens <= config.sampling.max_context for size in sizes):
        raise FieldRefusal({"sampling.max_context": "no task's prompt fits in it beside max_new_tokens"})
    return environment


def check(config: RunConfig, read: TableReader, model_folder: Path | None) -> None:
    build_environment(config, read)
    with blame("model.name"):
        check_model(config.model.name, model_folder)
