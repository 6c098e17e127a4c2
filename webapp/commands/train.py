"""`turnlens train`: the same trainer process that a worker runs, reporting to a terminal."""

import contextlib
import errno
import os
import shutil
import tempfile
import time
import tomllib
from argparse import Namespace
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from rollouts import registry
from rollouts.datasets.files import decode_text
from rollouts.errors import Refusal, blame
from trainer import preflight, presets
from trainer.config import RunConfig
from trainer.events import (
    Assignment,
    CheckpointSaved,
    Event,
    Failed,
    GroupsScored,
    Log,
    Progress,
    Server,
    TurnsPlayed,
    log_line,
)
from trainer.failures import DISK_FULL
from trainer.manifest import read_manifest
from trainer.process import TrainerProcess, is_main_rank, missing_training_libraries
from trainer.settings import OWN_SERVER
from webapp.home import local_models
from webapp.stack import say


def train(arguments: Namespace) -> int:
    assignment = _assignment(arguments)
    with contextlib.closing(TrainerProcess(assignment)) as process:
        events = filter(None, process.events())
        try:
            for event in _kept(events, assignment) if is_main_rank() else events:
                _show(event, as_json=arguments.json and is_main_rank())
        except OSError as error:
            if error.errno != errno.ENOSPC:
                raise
            _show(event := Failed(cause=DISK_FULL), as_json=arguments.json)
    return 1 if isinstance(event, Failed) else 0


def _assignment(arguments: Namespace) -> Assignment:
    values, folder = _read_source(arguments.source)
    for setting in arguments.set:
        values = presets.override(values, _parse_setting(setting))
    config = RunConfig.parse(values)
    if arguments.resume:
        with blame("--resume"):
            saved = read_manifest(arguments.resume)
        config.check_continues(saved.config, saved.step)
    files, server = _dataset_files(config, folder), _server(config.vllm.server)
    model_folder = _find(config.model.name, folder) or local_models().get(config.model.name)
    preflight.check(config, preflight.table_reader(files), model_folder)
    if missing := missing_training_libraries():
        raise Refusal(f"training needs {', '.join(missing)}: install Turnlens with its `train` extra")
    return Assignment(
        config=config,
        # Only the main rank writes.
        output=_make_output(arguments.output, Path(arguments.source).stem)
        if is_main_rank()
        else Path(os.devnull),
        model_folder=model_folder,
        dataset_files=files,
        server=server,
        resume_from=arguments.resume and arguments.resume.resolve(),
    )


def _kept(events: Iterable[Event], assignment: Assignment) -> Iterator[Event]:
    """The same events, once their episodes are written and the checkpoints that they outdate are deleted."""
    say(f"Writing checkpoints and episodes to {assignment.output}")
    checkpoints: dict[int, Path] = {}
    with (assignment.output / "groups.jsonl").open("wb") as groups:
        for event in events:
            if isinstance(event, GroupsScored):
                groups.writelines(group.model_dump_json().encode() + b"\n" for group in event.groups)
                groups.flush()
            elif isinstance(event, CheckpointSaved):
                checkpoints[event.step] = event.path
                for step in assignment.config.checkpoints.expired(list(checkpoints)):
                    shutil.rmtree(checkpoints.pop(step), ignore_errors=True)
            yield event


def _server(name: str) -> Server:
    """With no database there are no registered names, so the replicas' URLs stand in their place."""
    if name in ("", OWN_SERVER):
        return Server()
    with blame("vllm.server"):
        return Server.at([url.strip() for url in name.split(",")], os.environ.get("VLLM_API_KEY", ""))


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
    names = config.dataset_names() - set(registry.names("dataset"))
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
    if isinstance(event, Progress) and event.activity.startswith(("Downloading", "Loading", "Starting")):
        say(event.activity)
    elif line := log_line(event):
        say(line)
