"""The outbox takes what a trainer logs without making it wait. One thread spools batches, another sends."""

import json
import logging
import os
import random
import sys
import threading
import time
from collections import defaultdict, deque
from collections.abc import Iterable, Mapping
from contextlib import suppress
from multiprocessing.util import Finalize
from pathlib import Path
from typing import Any
from uuid import UUID, uuid4

from pydantic_core import PydanticSerializationError, to_json

from rollouts.common.masking import Masker, mask, mask_json, remember_secrets, secrets_of, secrets_of_metadata
from rollouts.formats.batch import Lifetime
from turnlens._transport.spool import Address, PendingBatch, Spool
from turnlens._transport.uploader import Uploader, UploadError

logger = logging.getLogger("turnlens")

BATCH_BYTES = 2_000_000
WRITE_SECONDS = 0.2
HEARTBEAT_SECONDS = 2.0
_LIFETIME_SECONDS = 1.0
MAX_RETRY_SECONDS = 15.0
EXIT_SECONDS = 60
_MAX_WARNINGS = 50
_TEXT_FIELDS = ("messages", "tools", "metadata", "grading")
_jitter = random.Random()
"""A generator of our own, since drawing from the global one would change a seeded training run."""


def encode(value: Any) -> bytes:
    """Serialise what trainers hold as JSON: tensors, arrays, NaN and broken text included."""
    try:
        return to_json(value, inf_nan_mode="constants", bytes_mode="base64", fallback=_to_builtin)
    except PydanticSerializationError:  # half of a surrogate pair, which an escape can carry
        return json.dumps(value, default=_to_builtin).encode()


def _to_builtin(value: Any) -> Any:
    for method in ("tolist", "model_dump", "to_dict"):
        if hasattr(value, method):
            return getattr(value, method)()
    if isinstance(value, Mapping):
        return dict(value)
    return list(value) if isinstance(value, Iterable) and hasattr(value, "__len__") else str(value)


def _masked(part: str, item: bytes, metadata: bytes) -> bytes:
    """Mask an item. A secret in an episode's metadata is masked in its messages too.

    The server could not do that later, since the metadata reaches it masked.
    """
    masked = mask_json(item)
    if part not in ("groups", "turns") or (masked is item and not metadata):
        return masked
    known = secrets_of_metadata(json.loads(metadata)) if metadata else []
    if masked is item and not known:
        return masked
    value = json.loads(item)
    chats = value.get("episodes", [value])
    if not (known := known or secrets_of_metadata([one.get("metadata") for one in chats])):
        return masked
    using = Masker(known, only_these=True)
    # Ids are spared, or tasks that are named by a key of their metadata would all become one.
    for holder in (*chats, value.get("group", value)):
        holder |= {key: using.data(holder[key]) for key in _TEXT_FIELDS if key in holder}
    return mask_json(json.dumps(value).encode())


class Outbox:
    """One client's queue of logged items, with the threads that mask, spool and upload them."""

    def __init__(
        self,
        address: Address,
        token: str,
        attempt: str = "",
        *,
        sender: UUID | None = None,
        spools: Path | None = None,
    ) -> None:
        self._address, self._token = address, token
        self._given_id, self._spools = sender, spools
        # A forked child keeps these, which is how the server knows it to be of its parent's attempt.
        self._began, self._attempt = time.time(), attempt
        self._warned: set[str] = set()
        self._run, self._pid, self._forked = b"{}", 0, False

    def begin(self, run: Mapping[str, Any], config: Mapping[str, Any], resumed_from: int | None) -> None:
        """Mask the run's description for the first batch, and start the threads."""
        secrets = [("turnlens token", self._token)]
        try:
            settings = json.loads(encode(dict(config)))
            # A key in the config must be masked in transcripts too, and in the config's other settings.
            secrets += secrets_of(settings)
            self._run = mask_json(encode({**run, "config": Masker(secrets).settings(settings)}))
        except Exception as error:
            self._run = encode(run)
            self.warn(f"the config was left out: {error}")
        remember_secrets(f"client {self._address.run} {self._began}", secrets)
        self._start(b"" if resumed_from is None else b',"resumed_from":' + encode(resumed_from))

    def _start(self, first: bytes = b"") -> None:
        self._pid, self._id = os.getpid(), self._given_id or uuid4()
        self._spool = Spool.for_sender(self._id, self._address, self._spools)
        self.uploader = Uploader(self._token, self.warn)
        self._spool.lifetime = Lifetime(began=self._began, alive=time.time(), attempt=self._attempt)
        self._saved_at = self._superseded_since = 0.0
        self._items: deque[tuple[str, bytes, bytes]] = deque()
        self._logged = self._number = self._failures = 0
        self._closed = self._ended = self._has_sent = False
        self._first = b',"run":' + self._run + first
        self._count_lock, self._write_lock = threading.Lock(), threading.Lock()
        self._progress = threading.Condition()
        self._wake, self._stopped = threading.Event(), threading.Event()
        self._sender = threading.Thread(target=self._send_loop, name="turnlens sender", daemon=True)
        threading.Thread(target=self._write_loop, name="turnlens writer", daemon=True).start()
        self._sender.start()
        # Unlike atexit, this also runs in a child of multiprocessing.
        self._at_exit = Finalize(None, self._close_at_exit, exitpriority=0)

    def count(self, episodes: int) -> None:
        """Count episodes before `add`, so that the page shows any that fail to encode as missing."""
        self._restart_if_forked()
        with self._count_lock:
            self._logged += episodes

    def add(self, part: str, item: bytes, metadata: bytes = b"") -> None:
        """Queue one encoded item for one of the batch's lists, such as `groups` or `steps`.

        `metadata` is the episode's, for turns that go without it. It is only searched for secrets.
        """
        self._restart_if_forked()
        if self._closed:
            raise RuntimeError("the client is closed")
        self._spool.lifetime.first_logged = self._spool.lifetime.first_logged or time.time()
        self._items.append((part, item, metadata))
        if self._forked:  # a pool kills its workers without warning
            self._write()

    def save(self, *, durably: bool = False) -> None:
        """Spool what is queued now, so that it outlasts this process and, if `durably`, a power cut."""
        self._write()
        if durably:
            self._spool.flush()

    @property
    def run(self) -> UUID:
        """The run that the server logs to. Until the server answers, the first run under the key."""
        return self._spool.lifetime.run or self._address.run

    @property
    def is_known(self) -> bool:
        """Whether the server has this sender's first batch. Until then, it may answer an earlier sender."""
        return self._has_sent

    def warn(self, text: str) -> None:
        """Log a warning once only, since a training loop would repeat it at every step."""
        if text not in self._warned and len(self._warned) < _MAX_WARNINGS:
            self._warned.add(text)
            logger.warning("turnlens: %s", mask(text))

    def flush(self, timeout: float) -> bool:
        """Wait until all is sent, an upload fails or the time is up. Return whether all is sent."""
        self._restart_if_forked()
        self._write()
        deadline, failures = time.monotonic() + timeout, self._failures
        self._wake.set()
        with self._progress:
            while self._spool.pending and self._failures == failures and self._sender.is_alive():
                if (left := deadline - time.monotonic()) <= 0:
                    break
                self._progress.wait(min(left, 0.5))
        return not self._spool.pending

    def close(self, *, failed: bool, timeout: float) -> bool:
        if self._closed or self._pid != os.getpid():
            return not self._spool.pending
        self._closed = True
        self._write(b',"ending":"%s"' % (b"failed" if failed else b"finished"))
        try:
            return self.flush(timeout)
        finally:
            self._at_exit.cancel()
            self._stopped.set()
            self._wake.set()
            self._sender.join(1)
            self._spool.release()
            if lost := sum(batch.body is not None for batch in list(self._spool.pending)):
                logger.warning("turnlens: %d batches reached neither the server nor the disk", lost)
            if kept := len(self._spool.pending) - lost:
                advice = "`python -m turnlens.sync` or `turnlens sync` sends them"
                logger.warning("turnlens: %d batches are kept in %s; %s", kept, self._spool.folder, advice)

    def _restart_if_forked(self) -> None:
        """Make a forked child a sender of its own, since it inherits none of the threads."""
        if self._pid != os.getpid():
            self._forked, self._given_id = True, None
            self._start()

    def _close_at_exit(self) -> None:
        crashed = hasattr(sys, "last_value") and not hasattr(sys, "ps1") and "IPython" not in sys.modules
        self.close(failed=crashed, timeout=EXIT_SECONDS)

    def _write_loop(self) -> None:
        self._write()
        while not self._stopped.wait(WRITE_SECONDS):
            self._write()

    def _write(self, ending: bytes = b"") -> None:
        with self._write_lock:
            if not self._ended:
                self._ended = bool(ending)
                now = self._spool.lifetime.alive = time.time()
                if ending or self._items or abs(now - self._saved_at) >= _LIFETIME_SECONDS:
                    self._saved_at = now
                    self._spool.save_lifetime()
            if self._number == 0:
                self._spool_batch(self._first)
            while self._items:
                self._spool_batch(self._next_batch())
            if ending and not self._forked:
                self._spool_batch(ending)

    def _next_batch(self) -> bytes:
        """Take about BATCH_BYTES of items off the queue, and return them masked, as JSON members."""
        parts, size = defaultdict(list), 0
        while self._items and (not size or size + len(self._items[0][1]) <= BATCH_BYTES):
            part, item, metadata = self._items.popleft()
            size += len(item)
            try:
                masked = _masked(part, item, metadata)
            except (RecursionError, ValueError) as error:
                self.warn(f"one of the {part} could not be searched for secrets, and was left out: {error}")
            else:
                parts[part].append(masked)
        return b"".join(b',"%s":[%s]' % (part.encode(), b",".join(items)) for part, items in parts.items())

    def _spool_batch(self, members: bytes) -> None:
        self._number += 1
        if self._forked:  # only its parent keeps the run open
            members += b',"ending":"finished"'
        body = b'{"version":1,"sender":"%s","number":%d%s}' % (str(self._id).encode(), self._number, members)
        try:
            if error := self._spool.add(PendingBatch(self._number, self._logged), body):
                self.warn(
                    f"cannot write to {self._spool.folder} ({error.strerror}), so batches wait in memory"
                )
        except MemoryError:
            self.warn("neither the server nor the disk takes batches, so new ones are being dropped")
        if not self._failures:
            self._wake.set()

    def _send_loop(self) -> None:
        pause = HEARTBEAT_SECONDS
        while not self._stopped.is_set():
            self._wake.clear()
            try:
                self._send()
                pause, self._failures = HEARTBEAT_SECONDS, 0
            except Exception as error:
                cause = error if isinstance(error, UploadError) else repr(error)
                self.warn(f"{cause}. Batches are kept on disk, and sent when that changes")
                self._failures += 1
                pause = min(0.25 * 2 ** min(self._failures, 10), MAX_RETRY_SECONDS) * _jitter.uniform(0.5, 1)
            with self._progress:
                self._progress.notify_all()
            self._wake.wait(pause)
        self.uploader.close()

    def _send(self) -> None:
        if not self._spool.pending and self._has_sent and not self._closed:
            self.uploader.heartbeat(self._spool, self._logged)
            self._check_receipt()
        while self._spool.pending and not self._stopped.is_set():
            first, last = not self._has_sent, self._closed and len(self._spool.pending) == 1
            if (first or last) and not self._forked:
                self._send_abandoned()
            self.uploader.send_next(self._spool, self._logged)
            self._check_receipt()

    def _check_receipt(self) -> None:
        """Warn if the server put this client in another run, or has superseded its steps."""
        self._has_sent = True
        if self.run != self._address.run:
            self.warn(
                f"another training has used this key, so this one is at {self._address.url}/runs/{self.run}"
            )
        # Until all the ranks of a resume have been heard, each seems to have replaced the one before.
        step, now = self.uploader.superseded_after, time.monotonic()
        self._superseded_since = 0.0 if step is None else self._superseded_since or now
        if step is not None and now - self._superseded_since > MAX_RETRY_SECONDS:
            self.warn(
                f"the run has been resumed from step {step}, so this client's later steps are superseded; "
                "a new Client with the same key would join the new attempt"
            )

    def _send_abandoned(self) -> None:
        """Send what dead processes left: an earlier start's before our resume, a child's before our end."""
        for spool in Spool.abandoned(self._address.run, self._spools):
            try:
                spool.address = self._address
                self.uploader.send_abandoned(spool)
            finally:
                with suppress(OSError):
                    spool.release()
