"""Trains one run in a terminal. It does for its trainer what a worker does for a queued run's."""

import contextlib
import signal
import sys
import tempfile
import time
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from pathlib import Path

from rollouts.common.errors import Refusal
from trainer.process import events, journal
from trainer.process.failures import DISK_FULL, is_disk_full
from trainer.process.launcher import TrainerProcess
from trainer.process.output import OutputFolder
from trainer.process.reporter import Reporter, Server
from webapp.stack import eprint

RUNS_FOLDER = Path("turnlens-runs")
_GREETING_SECONDS = 10
_BACKLOG_SECONDS = 600
_SIGNALLED_SECONDS = 10
"""How long to go on sending after a signal. Slurm and torchrun kill what is left after 30 s."""


def train_in(
    path: Path, assignment: events.Assignment, naming: Mapping[str, str], server: Server, *, as_json: bool
) -> int:
    """Train into this output folder, through any pauses, and return the exit status."""
    show = partial(print_event, as_json=as_json)
    try:
        with contextlib.closing(OutputFolder(path, assignment, naming)) as folder:
            while True:
                attempt = ForegroundAttempt(folder, server, show)
                if (status := attempt.run()) is not None:
                    return status
    except OSError as error:
        if not (is_disk_full(error) or isinstance(error, PermissionError)):
            raise
        # Another folder would begin the training afresh.
        advice = (
            "make room, and start it again with this --output" if is_disk_full(error) else "change --output"
        )
        raise Refusal(f"cannot write to {path}: {error.strerror}; {advice}") from error


def make_output_folder(
    chosen: Path | None, name: str, reusable: Callable[[Path], bool] = lambda folder: False
) -> Path:
    """Create the chosen folder, which must be empty or reusable, or else a new one under turnlens-runs/."""
    try:
        if chosen is None:
            RUNS_FOLDER.mkdir(exist_ok=True)
            prefix = f"{name}-{time.strftime('%Y%m%d-%H%M')}-"
            chosen = Path(tempfile.mkdtemp(prefix=prefix, dir=RUNS_FOLDER))
        chosen.mkdir(parents=True, exist_ok=True)
        if any(chosen.iterdir()) and not reusable(chosen):
            raise Refusal(f"--output: {chosen} is not empty")
    except OSError as error:
        raise Refusal(f"cannot write to {error.filename}: {error.strerror}; change --output") from error
    return chosen.resolve()


def print_event(event: events.Event, *, as_json: bool) -> None:
    """Print an event's log line, and its JSON if asked. Raise the trainer's refusal as our own."""
    if as_json and not isinstance(event, events.Log | events.TurnsPlayed | events.GroupsScored):
        print(event.model_dump_json(), flush=True)
    if isinstance(event, events.Failed) and event.refused:
        raise Refusal(event.cause)
    if isinstance(event, events.Progress) and event.activity.startswith(
        ("Downloading", "Loading", "Starting")
    ):
        eprint(event.activity)
    elif line := events.log_line(event):
        print(line, file=sys.stderr, flush=True)  # as it is, since libraries colour their own logs


class ForegroundAttempt:
    """Starts a trainer, and passes its events to the output folder, the terminal and any server."""

    def __init__(self, folder: OutputFolder, server: Server, show: Callable[[events.Event], None]) -> None:
        self._folder, self._show = folder, show
        self._assignment, self._header = folder.begin()
        self._number = self._signal = 0
        is_live = server.url and server.token
        self._reporter = Reporter(server, self._header, folder.path, folder.last_control) if is_live else None

    def run(self) -> int | None:
        """Train, and return the exit status. None means that the run was paused, and is now resumed."""
        self._introduce()
        try:
            with self._noting_signals():
                ending = self._train()
                with contextlib.suppress(OSError):  # on a full disk, the server is still told
                    self._record(ending)
                if isinstance(ending, journal.Cancelled):
                    eprint("Cancelled.")
                else:
                    self._show(ending)
                if ending == events.Paused() and self._wait_for_resume():
                    return None
        finally:
            if self._reporter:
                self._reporter.close(_SIGNALLED_SECONDS if self._signal else _BACKLOG_SECONDS)
        return 128 + self._signal if self._signal else int(not isinstance(ending, events.Finished))

    def _introduce(self) -> None:
        eprint(f"Writing checkpoints and episodes to {self._folder.path}")
        if (step := self._header.attempts[-1].resumed_from) is not None:
            eprint(f"Going on from the checkpoint of step {step}.")
        if self._reporter:
            eprint(f"The run is at {self._reporter.page}")

    def _train(self) -> journal.Ending:
        reporter = self._reporter
        if reporter and len(self._header.attempts) > 1:
            # A run that was paused stays paused when its job is requeued.
            reporter.hear(_GREETING_SECONDS)
            if reporter.pause_wanted:
                return events.Paused()
        try:
            with contextlib.closing(TrainerProcess(self._assignment)) as process:
                for event in process.events():
                    if isinstance(event, events.Finished | events.Paused | events.Failed):
                        return event
                    if event:
                        self._record(event)
                        self._show(event)
                    if ending := self._steer(process):
                        return ending
        except OSError as error:
            if is_disk_full(error):
                return events.Failed(cause=DISK_FULL)
            raise
        raise AssertionError("a trainer's events always have an ending")

    def _steer(self, process: TrainerProcess) -> journal.Ending | None:
        """Pass the trainer any new controls and a request to pause. Returns an ending if it must stop now."""
        reporter = self._reporter
        if self._signal == signal.SIGINT or (reporter and reporter.cancel_wanted):
            return journal.Cancelled()
        if self._signal:
            advice = "To go on, start it again with the same --output."
            return events.Failed(cause=f"`turnlens train` was stopped by SIGTERM. {advice}", killed=True)
        if reporter:
            for control in reporter.new_controls():
                self._record(journal.ControlReceived(control=control))
                process.send(control)
            process.keep_alive(pause=reporter.pause_wanted)
        return None

    def _wait_for_resume(self) -> bool:
        """Wait while the run is paused. Returns whether it was resumed, and not cancelled or deleted."""
        if not (reporter := self._reporter):
            return False
        eprint(f"Waiting until the run is resumed or cancelled at {reporter.page}")
        while not (self._signal or reporter.cancel_wanted or reporter.run_is_gone):
            if not reporter.pause_wanted:
                return True
            time.sleep(0.2)
        return False

    def _record(self, event: journal.Event) -> None:
        self._number += 1
        # Not validated: a server refuses what it cannot store, and that must not stop the training.
        entry = journal.Entry.model_construct(number=self._number, at=time.time(), event=event)
        # The spool comes first, so that no checkpoint is resumed from whose steps the server cannot get.
        if self._reporter:
            self._reporter.send(entry)
        self._folder.write(entry)

    @contextlib.contextmanager
    def _noting_signals(self) -> Iterator[None]:
        """Note a signal and act on it between events, so that nothing is left half written."""

        def note(number: int, _: object) -> None:
            self._signal = number

        before = {number: signal.signal(number, note) for number in (signal.SIGINT, signal.SIGTERM)}
        try:
            yield
        finally:
            for number, handler in before.items():
                signal.signal(number, handler)
