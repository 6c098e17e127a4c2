"""`turnlens train`: the same trainer process that a worker runs, reporting to a terminal."""

import contextlib
import tempfile
import time
import tomllib
from argparse import Namespace
from pathlib import Path
from typing import Any

from rollouts import registry
from rollouts.datasets.files import decode_text
from rollouts.errors import Refusal
from trainer import preflight, presets
from trainer.config import RunConfig
from trainer.events import Assignment, Event, Failed, GroupsScored, Log, Progress, TurnsPlayed, log_line
from trainer.process import TrainerProcess, missing_training_libraries
from webapp.home import local_models
from webapp.stack import say


def train(arguments: Namespace) -> int:
    values, folder = _read_source(arguments.source)
    for assignment in arguments.set:
        values = presets.override(values, _parse_setting(assignment))
    config = RunConfig.parse(values)
    files = _dataset_files(config, folder)
    model_folder = _find(config.model.name, folder) or local_models().get(config.model.name)
    preflight.check(config, preflight.table_reader(files), model_folder)
    if missing := missing_training_libraries():
        raise Refusal(f"training needs {', '.join(missing)}: install Turnlens with its `train` extra")
    output = _make_output(arguments.output, Path(arguments.source).stem)
    say(f"Writing checkpoints and episodes to {output}")
    work = Assignment(config=config, output=output, model_folder=model_folder, dataset_files=files)
    with contextlib.closing(TrainerProcess(work)) as process, (output / "groups.jsonl").open("wb") as groups:
        for event in filter(None, process.events()):
            if isinstance(event, GroupsScored):
                groups.writelines(group.model_dump_json().encode() + b"\n" for group in event.groups)
                groups.flush()
            _show(event, as_json=arguments.json)
    return 1 if isinstance(event, Failed) else 0


def _read_source(source: str) -> tuple[dict[str, Any], Path]:
    """The settings, and the folder that paths in them are relative to."""
    path = Path(source)
    if source in presets.names() or (path.suffix.lower() != ".toml" and not path.is_file()):
        return presets.load(source), Path.cwd()
    try:
        return presets.expand(tomllib.loads(decode_text(path.name, path.read_bytes()))), path.parent
    except OSError as error:
        raise Refusal(f"cannot read {source}: {error.strerror}") from error
    except tomllib.TOMLDecodeError as error:
        raise Refusal(f"{source} is not valid TOML: {error}") from error


def _parse_setting(assignment: str) -> dict[str, Any]:
    key, equals, text = (part.strip() for part in assignment.partition("="))
    if not key or not equals:
        raise Refusal(f"--set {assignment}: expected key=value, such as steps=10")
    try:
        return {key: tomllib.loads(f"value = {text}")["value"]}
    except tomllib.TOMLDecodeError:
        # Text needs no quotes, which a shell would take off anyway, and `.5` is a number here too.
        with contextlib.suppress(ValueError):
            return {key: float(text)}
        return {key: text}


def _find(name: str, folder: Path) -> Path | None:
    with contextlib.suppress(OSError, RuntimeError, ValueError):
        for base in (folder, Path.cwd()):
            if (path := base / Path(name).expanduser()).exists():
                return path.resolve()
    return None


def _dataset_files(config: RunConfig, folder: Path) -> dict[str, Path]:
    """A name that is not a built-in dataset is a path. If it is missing, reading it says so."""
    names = set(config.environment.datasets().values()) - set(registry.names("dataset"))
    return {name: _find(name, folder) or folder / name for name in names}


def _make_output(chosen: Path | None, name: str) -> Path:
    try:
        if chosen is None:
            Path("turnlens-runs").mkdir(exist_ok=True)
            chosen = Path(
                tempfile.mkdtemp(prefix=f"{name}-{time.strftime('%Y%m%d-%H%M')}-", dir="turnlens-runs")
            )
        chosen.mkdir(parents=True, exist_ok=True)
        if any(chosen.iterdir()):
            raise Refusal(f"--output: {chosen} is not empty")
    except OSError as error:
        raise Refusal(
            f"cannot write to {error.filename}: {error.strerror}; choose another --output"
        ) from error
    return chosen.resolve()


def _show(event: Event, *, as_json: bool) -> None:
    if as_json and not isinstance(event, Log | TurnsPlayed | GroupsScored):
        print(event.model_dump_json(), flush=True)
    if isinstance(event, Failed) and event.refused:
        raise Refusal(event.cause)
    if isinstance(event, Progress) and event.activity.startswith(("Downloading", "Loading")):
        say(event.activity)
    elif line := log_line(event):
        say(line)
