"""Finds environments, rewards and built-in datasets by name, through entry points."""

from functools import cache
from importlib.metadata import EntryPoint, entry_points
from typing import Any, Literal

from rollouts.errors import Refusal

Kind = Literal["environment", "reward", "dataset"]
KINDS: tuple[Kind, ...] = ("environment", "reward", "dataset")


@cache
def _entry_points(kind: Kind) -> dict[str, EntryPoint]:
    return {point.name: point for point in entry_points(group=f"turnlens.{kind}s")}


def names(kind: Kind) -> list[str]:
    return sorted(_entry_points(kind))


def load(kind: Kind, name: object) -> Any:
    if not isinstance(name, str) or name not in _entry_points(kind):
        raise Refusal(f"unknown {kind} {name!r}; choose from {', '.join(names(kind))}")
    return _entry_points(kind)[name].load()
