"""What trainers say only through where they put a file."""

import json
import re
from pathlib import Path

from rollouts.episode import Split
from rollouts.formats import Json, Source
from rollouts.importing.json_items import too_deep

_SIDECAR_BYTES = 10 * 2**20
_HELD_OUT = re.compile(r"(?<![a-z])(val|valid|validation|eval)(?![a-z])", re.IGNORECASE)


def path_of(source: Source) -> Path:
    return source.path.absolute()


def split_named(name: str) -> Split:
    return "eval" if _HELD_OUT.search(name) else "train"


def step_folder(source: Source) -> Path | None:
    """prime-rl writes under `rollouts/step_N`."""
    return next((one for one in path_of(source).parents[:4] if re.fullmatch(r"step_\d+", one.name)), None)


def sidecar_text(path: Path) -> str:
    """Empty if there is none."""
    try:
        small = path.is_file() and path.stat().st_size < _SIDECAR_BYTES
        return path.read_text("utf-8-sig", "replace") if small else ""
    except OSError:
        return ""


def sidecar_json(path: Path) -> Json:
    try:
        found = json.loads(sidecar_text(path))
    except (ValueError, RecursionError):
        return {}
    return found if isinstance(found, dict) and not too_deep(found) else {}
