"""Small disks in memory that the drill can fill. Only its own processes see them, and they end with those."""

import contextlib
import os
import shutil
import subprocess
import sys
import tempfile
import threading
from collections.abc import Iterator
from pathlib import Path

_ENTERED = "DRILL_HAS_PRIVATE_MOUNTS"
_MARGIN_MEGABYTES = 20
"""More than is written between measuring a disk and shrinking it. Postgres adds to its log by 16."""


def enter_private_mounts() -> bool:
    """Start this program again in a mount namespace of its own. Returns whether it is in one."""
    if os.environ.get(_ENTERED):
        return True
    # Not as that namespace's root, since Postgres refuses to run as root.
    unshare = ["unshare", "--mount", *(["--map-current-user", "--keep-caps"] if os.geteuid() else [])]
    with tempfile.TemporaryDirectory() as folder:
        probe = [*unshare, *_mount(Path(folder), 1)]
        may_mount = shutil.which("unshare") and not subprocess.run(probe, capture_output=True).returncode
    if may_mount:
        os.execvpe("unshare", [*unshare, sys.executable, *sys.orig_argv[1:]], os.environ | {_ENTERED: "1"})
    return False


class Disk:
    def __init__(self, folder: Path, megabytes: int) -> None:
        folder.mkdir()
        subprocess.run(_mount(folder, megabytes), check=True)
        self.folder, self._megabytes = folder, megabytes

    def close(self) -> None:
        subprocess.run(["umount", "--lazy", self.folder], check=True)

    @contextlib.contextmanager
    def full(self) -> Iterator[None]:
        """Keep the disk full inside the block, by taking whatever room comes free."""
        done = threading.Event()
        # It is shrunk first, so that filling it takes little memory.
        self._resize(shutil.disk_usage(self.folder).used // 2**20 + _MARGIN_MEGABYTES)
        with tempfile.TemporaryFile(dir=self.folder) as filler:

            def fill() -> None:
                with contextlib.suppress(OSError):  # there is no room, or another process has just taken some
                    size = os.fstat(filler.fileno()).st_size
                    os.posix_fallocate(filler.fileno(), size, shutil.disk_usage(self.folder).free)

            def keep_full() -> None:
                while not done.wait(0.02):
                    fill()

            fill()
            (thread := threading.Thread(target=keep_full)).start()
            try:
                yield
            finally:
                done.set()
                thread.join()
                self._resize(self._megabytes)

    def _resize(self, megabytes: int) -> None:
        subprocess.run(["mount", "-o", f"remount,size={megabytes}m", self.folder], check=True)


def _mount(folder: Path, megabytes: int) -> list[str]:
    return ["mount", "-t", "tmpfs", "-o", f"size={megabytes}m,mode=711", "drill", str(folder)]
