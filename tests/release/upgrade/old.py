"""Builds the wheel of release 0.1.0 from the repository's history, and installs it apart."""

import subprocess
import sysconfig
import venv
from pathlib import Path

from benchmarks.trainer.release import COMMIT
from tests.release.installs import TODAY, Install

ROOT = Path(__file__).parents[3]
_ORIGINS = """
import importlib.metadata, rollouts, trainer, turnlens, webapp
for package in (rollouts, trainer, turnlens, webapp):
    print(package.__file__)
for found in importlib.metadata.distributions(name="turnlens"):
    print(found.locate_file(""))
"""


def unpack(folder):
    archive = subprocess.run(["git", "archive", COMMIT], cwd=ROOT, capture_output=True)
    if archive.returncode:
        raise SystemExit(f"This needs a clone that has commit {COMMIT}. Run `git fetch --unshallow`.")
    folder.mkdir()
    subprocess.run(["tar", "-x"], input=archive.stdout, cwd=folder, check=True)
    return folder


def build_wheel(source):
    TODAY.run("pip", "wheel", "--no-deps", "--no-build-isolation", "--no-index", ".", home=source)
    (wheel,) = source.glob("*.whl")
    return wheel


def install(source, folder):
    """Its dependencies are links to today's, whose lock file has every version that the release's had."""
    venv.create(folder, symlinks=True)
    old = Install(folder / "bin")
    wheel = build_wheel(source)
    TODAY.run("pip", "--python", old.programs / "python", "install", "--no-deps", wheel, home=folder)
    (packages,) = folder.glob("lib/*/site-packages")
    for shared in Path(sysconfig.get_path("purelib")).iterdir():
        if "turnlens" not in shared.name and not (packages / shared.name).exists():
            (packages / shared.name).symlink_to(shared)
    origins = old.run("python", "-c", _ORIGINS, home=folder).splitlines()
    assert [Path(one).is_relative_to(packages) for one in origins] == [True] * 5, origins
    assert old.turnlens("--version", home=folder) == "turnlens 0.1.0\n"
    return old
