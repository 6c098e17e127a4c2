"""The spool keeps a process's batches on disk, in order, until they are sent. A file is a request body."""

import re
import shutil
import threading
from collections import deque
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from uuid import UUID

from filelock import FileLock
from pydantic import BaseModel, ValidationError

from rollouts.common.home import fsync, home
from rollouts.formats.batch import Lifetime

VERSION = 2
"""The newest version of a spool folder's layout. Each batch has a version of its own, for the server."""

_EVENTS_VERSION = 2
_ADDRESS = "address.json"
_LIFETIME = "lifetime"
_CREDENTIALS = re.compile(r"^((?>(?:\w+://)?))(?:[^/]*@|[^/:\[]*:(?!\d*/)[^@]*@)")
"""A URL's user and password. A password may have an unescaped slash, and a path may have an @."""
_EVENTS = re.compile(rb'(\{"version":1,"sender":"[\w-]+","number":\d+,"events":\[)(.+)\]\}', re.DOTALL)
_JOINED_BATCHES, _JOINED_BYTES = 200, 2_000_000
_WRITE_DELAY_SECONDS = 1
MAX_BYTES_IN_MEMORY = 256_000_000


class _Versioned(BaseModel):
    version: int = 1


class Address(_Versioned):
    """The server and the run that a spool's batches go to."""

    url: str
    run: UUID

    @classmethod
    def of_events(cls, url: str, run: UUID) -> "Address":
        """Return an address for `turnlens train`. A reader of version 1 would take it for a client's."""
        return cls(version=_EVENTS_VERSION, url=url, run=run)

    @property
    def route(self) -> str:
        return "events" if self.version == _EVENTS_VERSION else "batches"


@dataclass
class PendingBatch:
    """A batch that the server has not taken yet."""

    number: int
    logged: int
    """Episodes that the process had logged by then."""
    body: bytes | None = None
    """The batch itself, held only if the disk could not take it."""

    @property
    def file_name(self) -> str:
        return f"{self.number:012}-{self.logged}.json"


class Spool:
    """One sender's folder of batches, locked for as long as its process lives."""

    def __init__(self, folder: Path, address: Address) -> None:
        self.folder, self.address = folder, address
        self.pending: deque[PendingBatch] = deque()
        self.lifetime = Lifetime()
        self._lock = FileLock(folder / "lock", timeout=0, thread_local=False)
        self._in_memory = 0
        self._memory_lock = threading.Lock()

    @classmethod
    def for_sender(cls, sender: UUID, address: Address, parent: Path | None = None) -> "Spool":
        """Return a new spool, in any `parent`. Those there get links, by which `turnlens sync` finds them."""
        if parent is None:
            return cls(home() / "spool" / str(sender), address)
        for folder in (*parent.glob("*/"), parent / str(sender)):
            with suppress(OSError):
                (home() / "spool").mkdir(parents=True, exist_ok=True)
                (home() / "spool" / folder.name).symlink_to(folder)
        return cls(parent / str(sender), address)

    @classmethod
    def abandoned(cls, run: UUID | None = None, parent: Path | None = None) -> Iterator["Spool"]:
        """Lock and yield the spools whose process is gone, oldest first. The caller must `release` each."""
        found = []
        for path in _address_files(parent, newer=False):
            with suppress(OSError, ValidationError):
                address = Address.model_validate_json(path.read_bytes())
                found.append((path.stat().st_mtime_ns, path.parent, address))
        for _, folder, address in sorted(found, key=lambda one: one[0]):
            if run in (None, address.run) and (spool := cls(folder.resolve(), address))._take_over():
                yield spool

    def add(self, batch: PendingBatch, body: bytes) -> OSError | None:
        """Store a batch on disk, or else in memory and return the disk's error. Raise if memory is full."""
        failure = None
        try:
            self._write(batch.file_name, body)
        except OSError as error:
            with self._memory_lock:
                if self._in_memory + len(body) > MAX_BYTES_IN_MEMORY and batch.number > 1:
                    raise MemoryError from error
                self._in_memory += len(body)
            batch.body, failure = body, error
        self.pending.append(batch)
        return failure

    def save_lifetime(self) -> None:
        """Save the lifetime for whoever sends the batches if this process dies. `add` reports a full disk.

        Batches that wait in memory are saved too, since the disk may have room again.
        """
        with suppress(OSError):
            self._write(_LIFETIME, self.lifetime.model_dump_json().encode())
            for batch in list(self.pending) if self._in_memory else ():
                with self._memory_lock:
                    if batch.body:
                        self._write(batch.file_name, batch.body)
                        self._in_memory, batch.body = self._in_memory - len(batch.body), None

    def flush(self) -> None:
        """Make what is waiting outlast a power cut. A file may be sent and deleted meanwhile."""
        for path in (*self.folder.glob("*"), self.folder, self.folder.parent):
            with suppress(OSError):
                fsync(path)

    def read(self, batch: PendingBatch) -> bytes:
        return batch.body or (self.folder / batch.file_name).read_bytes()

    def read_joined(self) -> tuple[bytes, int]:
        """Return the oldest batches of events as one, with their count. Any other batch ends the series."""
        head, parts, size = b"", list[bytes](), 0
        with suppress(OSError):
            for index in range(min(len(self.pending), _JOINED_BATCHES)):
                found = _EVENTS.fullmatch(self.read(self.pending[index]))
                if not found or (size := size + len(found[2])) > _JOINED_BYTES:
                    break
                head = found[1]
                parts.append(found[2])
        return head + b",".join(parts) + b"]}", len(parts)

    def pop(self, *, refused: bool = False) -> None:
        """Remove the oldest batch. A refused batch stays on disk under another name."""
        batch = self.pending[0]
        with self._memory_lock:
            self._in_memory, batch.body = self._in_memory - len(batch.body or b""), None
        with suppress(OSError):
            path = self.folder / batch.file_name
            path.rename(path.with_suffix(".refused")) if refused else path.unlink()
        self.pending.popleft()

    def release(self) -> None:
        """Unlock the folder, and delete it if no batch is left in it."""
        if not self.pending and not any(self.folder.glob("*.refused")):
            shutil.rmtree(self.folder, ignore_errors=True)
            with suppress(OSError):
                (home() / "spool" / self.folder.name).unlink()  # the link to a spool that lay elsewhere
        self._lock.release()

    def _write(self, name: str, body: bytes) -> None:
        if not self._lock.is_locked:
            self.folder.parent.mkdir(parents=True, exist_ok=True)
            self.folder.mkdir(mode=0o700, exist_ok=True)
            self._lock.acquire()
        if not (self.folder / _ADDRESS).exists():
            self._write_atomically(_ADDRESS, self.address.model_dump_json().encode())
        self._write_atomically(name, body)

    def _write_atomically(self, name: str, body: bytes) -> None:
        """Write and then rename, so that a full disk leaves no half file under the name."""
        (self.folder / "partial").write_bytes(body)
        (self.folder / "partial").rename(self.folder / name)

    def _take_over(self) -> bool:
        try:
            self._lock.acquire()
        except OSError:  # its process is still running
            return False
        for path in sorted(self.folder.glob("[0-9]*-*.json")):
            with suppress(ValueError):
                number, logged = map(int, path.stem.split("-"))
                self.pending.append(PendingBatch(number, logged))
        with suppress(OSError, ValueError):
            self.lifetime = self._saved_lifetime()
        return True

    def _saved_lifetime(self) -> Lifetime:
        """Read the saved lifetime, or estimate it from the files' times if none was saved."""
        with suppress(OSError, ValidationError):
            return Lifetime.model_validate_json((self.folder / _LIFETIME).read_bytes())
        written = [path.stat().st_mtime for path in self.folder.glob("*.json")]
        # A file is written a little after the fact, so a rank may finish before the next one's first is.
        finished = self.pending and self.read(self.pending[-1]).endswith(b'"ending":"finished"}')
        return Lifetime(began=min(written), alive=max(written) + (_WRITE_DELAY_SECONDS if finished else 0))


def strip_credentials(url: str) -> str:
    """Drop a URL's user and password, which would replace the token in a request and be written to disk."""
    return _CREDENTIALS.sub(r"\1", url.strip()).rstrip("/")


def newer_spool_folders() -> list[Path]:
    """List the spool folders that a newer Turnlens wrote, which this version leaves alone."""
    return [path.parent for path in _address_files(None, newer=True)]


def _address_files(parent: Path | None, *, newer: bool) -> list[Path]:
    found = []
    for path in sorted((parent or home() / "spool").glob(f"*/{_ADDRESS}")):
        with suppress(OSError, ValidationError):
            if (_Versioned.model_validate_json(path.read_bytes()).version > VERSION) == newer:
                found.append(path)
    return found
