"""A checkpoint's manifest, which can be read without torch."""

import codecs
from pathlib import Path
from typing import Any, TypeVar

from pydantic import BaseModel, ValidationError

from rollouts.common.errors import Refusal
from rollouts.common.text import printable
from rollouts.episode import Record
from trainer.curriculum import Position

MANIFEST = "turnlens.json"
OPTIMIZER = "optimizer.safetensors"
REFERENCE = "reference.safetensors"
FORMAT_VERSION = 2
_FIRST_DIALECTS = ("hermes", "qwen-xml", "mistral", "llama-json", "tags")

M = TypeVar("M", bound=BaseModel)


class Manifest(Record):
    """A checkpoint's state, other than tensors. Every random draw follows from the seed and the step."""

    version: int = FORMAT_VERSION
    """The format's version. A reader refuses a key that it does not know, so any new key raises this."""
    turnlens: str = ""
    """The release that wrote it."""
    step: int
    config: dict[str, Any]
    positions: dict[str, Position]
    spent: float = 0
    """The dollars spent on judges so far."""
    model_revision: str | None = None
    """The base model's commit on the hub. A run keeps to it, even if the model's owner has changed it."""
    dialect: str = ""
    """How the weights were trained to call tools. Version 1 does not say."""

    @property
    def dialects(self) -> tuple[str, ...]:
        """The dialects that the weights may have been trained on. A run keeps to its own."""
        return (self.dialect,) if self.dialect else _FIRST_DIALECTS


class _Header(BaseModel):
    """The fields that every version of a manifest has."""

    version: int = 1
    turnlens: str = ""


def read_manifest(folder: Path) -> Manifest:
    return read_versioned(folder / MANIFEST, Manifest, "checkpoint", FORMAT_VERSION)


def read_checkpoint(folder: Path) -> Manifest:
    """Read the manifest of a folder that a user has named, and check the settings that a run must keep."""
    saved = read_manifest(folder)
    match {"detectors": {}} | saved.config:
        case {"model": {"name": str(), "lora_rank": int()}, "detectors": dict(detectors)} if all(
            isinstance(one, dict) for one in detectors.values()
        ):
            return saved
    raise Refusal(f"{folder / MANIFEST} is damaged: its config has no readable model or detectors")


def read_versioned(path: Path, model: type[M], what: str, newest: int) -> M:
    """Read a folder's manifest. Its version is checked first, since a later one may not fit the model."""
    try:
        text = path.read_bytes().removeprefix(codecs.BOM_UTF8)
        if (header := _Header.model_validate_json(text)).version > newest:
            writer = f" ({printable(header.turnlens[:50])})" if header.turnlens else ""
            raise Refusal(
                f"{path.parent} is from a later version of Turnlens{writer}: its format is version "
                f"{header.version}, and this one reads up to {newest}. Upgrade Turnlens"
            )
        return model.model_validate_json(text)
    except OSError as error:
        cause = f"{path.name} cannot be read ({error.strerror})"
        raise Refusal(f"{path.parent} is not a {what}: {cause}") from error
    except ValidationError as error:
        raise Refusal(f"{path} is damaged") from error
