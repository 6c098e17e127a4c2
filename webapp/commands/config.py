"""Configs on the command line: from a preset or file, with `--set`, to what a trainer process needs.

There is no database here, so a file gives paths, endpoints and servers directly.
"""

import contextlib
import os
from argparse import Namespace
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from rollouts import plugins
from rollouts.common.errors import Refusal, blame
from rollouts.common.home import local_models
from rollouts.common.settings import Settings
from rollouts.datasets import hub
from rollouts.detectors.learned import LEARNED, read_scorer
from rollouts.environments import Environment
from rollouts.environments.servers import AgentCommand, EnvironmentServer, McpServer
from rollouts.files.table_reader import decode_text
from rollouts.llm.endpoints import Endpoint
from trainer.config import RunConfig, presets
from trainer.config.choices import command_line_only
from trainer.config.evaluation import EvaluationConfig
from trainer.config.probing import ProbeConfig
from trainer.config.sections import UNREGISTERED
from trainer.config.sweep import SEEDS, SWEEP, SweepConfig, axes_of, is_sweep, parse_axes, pin
from trainer.process import preflight
from trainer.process.events import Assignment, Services, VllmServer
from trainer.process.launcher import missing_training_libraries
from trainer.process.manifest import MANIFEST, read_checkpoint

SERVER_TABLES: dict[str, tuple[str, type[Settings]]] = {
    "endpoints": ("endpoint", Endpoint),
    "mcp_servers": ("mcp", McpServer),
    "environment_servers": ("environment", EnvironmentServer),
    "agents": ("agent", AgentCommand),
}
"""The tables of servers that a file may have, named as in `Services`, with their kind and settings."""


def training_assignment(arguments: Namespace, *, trial: tuple[int, int] | None = None) -> Assignment:
    """Return a checked assignment with no output folder yet. `trial` is (tasks, episodes for each)."""
    return assignment_of(*read_values(arguments.source, arguments.set), arguments.resume, trial=trial)


def assignment_of(
    given: Mapping[str, Any], folder: Path, resume: Path | None, *, trial: tuple[int, int] | None = None
) -> Assignment:
    """Return the checked assignment of one config, whose paths start from this folder."""
    values = _with_scorer(dict(given), folder)
    tables = take_servers(values)
    planned = RunConfig.parse(values)
    config, spent = planned.for_trial(*trial) if trial else planned, 0.0
    if resume:
        with blame("--resume"):
            saved = read_checkpoint(resume)
        config.check_continues(saved.config, 0 if trial else saved.step)
        spent = 0 if trial else saved.spent
    assignment = _build_assignment(config, tables, folder, resume)
    assignment.spent, assignment.trial = spent, trial is not None
    assignment.planned = planned if trial else None
    return assignment


def evaluation_assignment(arguments: Namespace) -> Assignment:
    """Return a checked assignment. A checkpoint's folder may stand for the config that trained it."""
    is_folder = (Path(arguments.source) / MANIFEST).is_file()
    checkpoint = Path(arguments.source) if is_folder else arguments.checkpoint
    if is_folder and arguments.checkpoint:
        raise Refusal("--checkpoint goes with a preset or a file, not with another checkpoint")
    saved = read_checkpoint(checkpoint) if checkpoint else None
    if saved and is_folder:
        # A checkpoint may be anyone's, so it never says what to run, or where to send a key.
        values = {key: value for key, value in saved.config.items() if key not in SERVER_TABLES}
        folder = Path.cwd()
    else:
        values, folder = _read_source(arguments.source)
    values |= {"model": saved.config["model"]} if saved else {}
    values = _only_config(_with_flags(values, arguments.set, []))
    tables = take_servers(values)
    config = EvaluationConfig.of(_with_scorer(values, folder))
    if saved:
        config.check_continues(saved.config, saved.step)
    if is_folder:
        _check_command_is_given(config.environment, arguments.set)
    return _build_assignment(config, tables, folder, checkpoint)


def probe_assignment(arguments: Namespace) -> Assignment:
    values, folder = read_values(arguments.source, arguments.set)
    tables = take_servers(values)
    flags = {
        name: one for name in ("tasks", "endpoint", "tries") if (one := getattr(arguments, name)) is not None
    }
    return _build_assignment(ProbeConfig.of(RunConfig.parse(values), flags), tables, folder, None)


def _check_command_is_given(environment: Environment, settings: list[str]) -> None:
    """Refuse an agent's command, or secrets for it, that came from a checkpoint and not from `--set`."""
    given = with_settings({}, settings).get("environment", {})
    for name in command_line_only(type(environment)):
        if (stored := getattr(environment, name)) and name not in given:
            advice = f"give it with --set environment.{name}=..., or run `eval CONFIG --checkpoint FOLDER`"
            raise Refusal(f"environment.{name}: a checkpoint's ({stored!r}) is never used; {advice}")


def take_servers(values: dict[str, Any]) -> dict[str, Any]:
    """Remove and return the tables of servers that a file has beside its config."""
    return {section: values.pop(section, {}) for section in SERVER_TABLES}


def _build_assignment(
    config: RunConfig, tables: dict[str, Any], folder: Path, resume: Path | None
) -> Assignment:
    services, files = _services(config, tables, folder), _dataset_files(config, folder)
    server, model_folder = _vllm_server(config.vllm.server), _model_folder(config.model.name, folder)
    preflight.check(config, preflight.table_reader(files), model_folder, services)
    if config.loads_a_model and (missing := missing_training_libraries()):
        raise Refusal(f"loading a model needs {', '.join(missing)}: install Turnlens with its `train` extra")
    return Assignment(
        config=config,
        output=Path(os.devnull),
        model_folder=model_folder,
        dataset_files=files,
        server=server,
        services=services,
        resume_from=resume and resume.resolve(),
    )


def _services(config: RunConfig, tables: dict[str, Any], folder: Path) -> Services:
    services = Services(config_folder=folder.resolve())
    for section, (kind, settings) in SERVER_TABLES.items():
        for name in set(config.names_of(kind).values()):
            table = tables[section].get(name) if isinstance(tables[section], dict) else None
            if not isinstance(table, dict) or not table:
                raise Refusal(f"the config names {name!r}, so it needs a table [{section}.{name}]")
            if settings is AgentCommand and isinstance(own := table.get("folder", "."), str):
                table = table | {"folder": str(folder.resolve() / own)}
            with blame(f"{section}.{name}"):
                getattr(services, section)[name] = settings.model_validate(_with_secrets(table))
    models = ((name, _model_folder(name, folder)) for name in config.names_of("model").values())
    services.model_folders = {name: found for name, found in models if found}
    return services


def _with_secrets(table: dict[str, Any]) -> dict[str, Any]:
    values = dict(table)
    if "key" in values:
        raise Refusal("in place of key, give key_from: the environment variable that holds it")
    if variable := values.pop("key_from", None):
        values["key"] = read_secret(str(variable))
    if isinstance(names := values.get("variables"), list):
        values["variables"] = {name: read_secret(str(name)) for name in names}
    return values


def _model_folder(name: str, folder: Path) -> Path | None:
    return _find_path(name, folder) or local_models().get(name)


def _vllm_server(name: str) -> VllmServer:
    """Read `vllm.server`, which lists the replicas' URLs, since registered names need a database."""
    if name in UNREGISTERED:
        return VllmServer()
    with blame("vllm.server"):
        return VllmServer.at([url.strip() for url in name.split(",")], os.environ.get("VLLM_API_KEY", ""))


def _find_path(name: str, folder: Path) -> Path | None:
    with contextlib.suppress(OSError, RuntimeError, ValueError):
        for base in (folder, Path.cwd()):
            if (path := base / Path(name).expanduser()).exists():
                return path.resolve()
    return None


def _dataset_files(config: RunConfig, folder: Path) -> dict[str, Path]:
    """Locate each dataset that is not built in: on the hub, or else at a path that may be missing."""
    names = config.dataset_names() - set(plugins.names("dataset"))
    return {
        name: hub.download(name) if hub.is_on_hub(name) else _find_path(name, folder) or folder / name
        for name in names
    }


def read_values(source: str, settings: list[str]) -> tuple[dict[str, Any], Path]:
    """Read a preset or file with each `--set` applied. Also return the folder that its paths start from."""
    values, folder = read_sweep(source, settings, [])
    return _with_scorer(_only_config(values), folder), folder


def read_sweep(source: str, settings: list[str], swept: list[str]) -> tuple[dict[str, Any], Path]:
    """Read a config that may be a sweep, with each `--set` and `--sweep` applied, and return its folder."""
    values, folder = _read_source(source)
    return _with_flags(values, settings, swept), folder


def _with_flags(values: dict[str, Any], settings: list[str], swept: list[str]) -> dict[str, Any]:
    """Apply `--set`, which holds a setting of the file's sweep at that value, and then `--sweep`."""
    axes = axes_of(values.pop(SWEEP, {}))
    for key, value in (item for setting in settings for item in _parse_setting(setting).items()):
        if key == SWEEP:
            axes = axes_of(value)
        elif key.startswith(f"{SWEEP}."):
            axes |= axes_of({key.removeprefix(f"{SWEEP}."): value})
        else:
            values, axes = presets.override(values, {key: value}), pin(axes, key, value)
    if values.get(SEEDS) is False:
        del values[SEEDS]
    axes |= parse_axes(swept)
    return values | ({SWEEP: axes} if axes else {})


def _only_config(values: dict[str, Any]) -> dict[str, Any]:
    """Return the one config of a command that takes no sweep. Of several seeds, it has the first."""
    if not is_sweep(values):
        return values
    sweep = SweepConfig.parse(values)
    if varied := [key for key, tried in sweep.axes.items() if len(tried) > 1]:
        advice = f"choose one value of {', '.join(varied)} with --set, or --set {SWEEP}=false"
        raise Refusal(f"only `turnlens train` takes a sweep; {advice}")
    return sweep.variants[0].values


def _with_scorer(values: dict[str, Any], folder: Path) -> dict[str, Any]:
    """Replace the path of a scorer with its text, so that the run keeps the one it was trained with."""
    match values:
        case {"detectors": {"learned": {"scorer": str(name)}}} if name and not name.lstrip().startswith("{"):
            with blame(key := f"detectors.{LEARNED}.scorer"):
                return presets.override(values, {key: read_scorer(_find_path(name, folder) or folder / name)})
    return values


def _read_source(source: str) -> tuple[dict[str, Any], Path]:
    path = Path(source)
    if source in presets.names() or (path.suffix.lower() != ".toml" and not path.is_file()):
        return presets.load(source), Path.cwd()
    values = read_toml(source)
    # Not merged as the rest is, in which one of two keys that overlap would be lost.
    swept = {SWEEP: values.pop(SWEEP)} if SWEEP in values else {}
    return presets.expand(values) | swept, path.parent


def read_toml(source: str) -> dict[str, Any]:
    path = Path(source)
    try:
        return presets.parse_toml(decode_text(path.name, path.read_bytes()))
    except OSError as error:
        raise Refusal(f"cannot read {source}: {error.strerror}") from error
    except ValueError as error:
        raise Refusal(f"{source} is not valid TOML: {error}") from error


def with_settings(values: dict[str, Any], settings: list[str]) -> dict[str, Any]:
    """Apply each `--set key=value`."""
    for setting in settings:
        values = presets.override(values, _parse_setting(setting))
    return values


def _parse_setting(assignment: str) -> dict[str, Any]:
    key, equals, text = (part.strip() for part in assignment.partition("="))
    if not key or not equals:
        raise Refusal(f"--set {assignment}: expected key=value, such as steps=10")
    return {key: presets.parse_value(text)}


def read_secret(variable: str) -> str:
    """Read a key from the environment. In an argument or a file, other users of the machine could read it."""
    if not (value := os.environ.get(variable, "")):
        raise Refusal("a key is named by an environment variable, which must be set")
    return value


def read_key(arguments: Namespace) -> str:
    """Read the key that `--key-from` names, if it is given."""
    with blame("--key-from"):
        return read_secret(arguments.key_from) if arguments.key_from else ""
