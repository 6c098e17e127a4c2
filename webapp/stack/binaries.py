"""Finds Postgres's programs on this machine, or installs conda-forge's build."""

import asyncio
import os
import re
import shutil
import subprocess
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path

from rollouts.errors import Refusal
from webapp.stack import say

OLDEST_MAJOR = 15
"""For unique constraints that treat nulls as equal."""
INSTALLED_MAJOR = 17

_USUAL_PLACES = (
    "usr/lib/postgresql/*/bin/initdb",
    "usr/pgsql-*/bin/initdb",
    "opt/homebrew/opt/postgresql*/bin/initdb",
    "usr/local/opt/postgresql*/bin/initdb",
)


def system_folders() -> Iterator[Path]:
    if on_path := shutil.which("initdb"):
        yield Path(on_path).resolve().parent
    for pattern in _USUAL_PLACES:
        yield from sorted((initdb.parent for initdb in Path("/").glob(pattern)), reverse=True)


def find_binaries(prefix: Path, major: int | None, runnable: Callable[[Path], bool]) -> Path:
    """A folder with initdb and pg_ctl. Existing data opens only with the major version that made it."""
    for folder in (prefix / "bin", *system_folders()):
        found = _major_version(folder)
        suits = found == major if major else found >= OLDEST_MAJOR
        if suits and _has_trigrams(folder) and runnable(folder / "postgres"):
            return folder
    _install(prefix, major or INSTALLED_MAJOR)
    return prefix / "bin"


def _major_version(folder: Path) -> int:
    try:
        output = subprocess.run([folder / "postgres", "--version"], capture_output=True, text=True).stdout
    except OSError:
        return 0
    found = re.search(r"\) (\d+)", output)
    return int(found[1]) if found else 0


def _has_trigrams(folder: Path) -> bool:
    """Some distributions put pg_trgm in a separate package."""
    debian = Path("/usr/share/postgresql", folder.parent.name)
    shares = [debian, folder.parent / "share", *folder.parent.glob("share/p*sql*")]
    return any((share / "extension/pg_trgm.control").exists() for share in shares)


def _install(prefix: Path, major: int) -> None:
    say(f"No suitable Postgres is installed. Fetching version {major} from conda-forge into {prefix} ...")
    # Under root, the server runs as another user, who has to be able to read these files.
    umask = os.umask(0o022)
    try:
        with tempfile.TemporaryDirectory(dir=prefix.parent) as cache:
            asyncio.run(_solve_and_link(prefix, major, Path(cache)))
    except Exception as error:  # rattler's errors share no base class
        shutil.rmtree(prefix, ignore_errors=True)
        raise Refusal(
            f"could not install Postgres {major} from conda-forge ({str(error).strip()}). "
            "Install it with your system's package manager, or set DATABASE_URL"
        ) from error
    finally:
        os.umask(umask)


async def _solve_and_link(prefix: Path, major: int, cache: Path) -> None:
    import rattler  # large, and needed once at most

    records = await rattler.solve(
        ["conda-forge"],
        [f"postgresql {major}.*"],
        gateway=rattler.Gateway(cache_dir=cache),
        virtual_packages=rattler.VirtualPackage.detect(),
    )
    await rattler.install(records, prefix, cache_dir=cache, show_progress=False)
