"""The Celery worker of one queue, and the one task through which it runs every job."""

import contextlib
import logging
import signal
import threading
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from uuid import UUID

from celery import signals
from celery.worker import state
from django.db import InterfaceError, OperationalError, connection
from django.utils.module_loading import import_string
from psycopg.errors import DiskFull, IdleInTransactionSessionTimeout

from rollouts.common.errors import Refusal
from trainer.process.failures import DISK_FULL, is_disk_full
from webapp.apps.jobs import actions, periodic, seats
from webapp.apps.jobs.lease import (
    DURATION,
    Cancelled,
    JobFailed,
    JobKilled,
    JobPaused,
    Lease,
    LeaseLost,
    WorkerStopping,
    stopping,
)
from webapp.apps.jobs.models import Job, Seat, Status
from webapp.celery import app, send_after_commit
from webapp.common import logs
from webapp.common.storage import StorageError

logger = logging.getLogger(__name__)

HANDLERS: dict[str, str] = {
    Job.Kind.TRAIN: "webapp.training.job.train",
    Job.Kind.EVALUATE: "webapp.training.job.evaluate",
    Job.Kind.TRIAL: "webapp.training.job.play_trial",
    Job.Kind.SCORE: "webapp.apps.judges.scoring.run_scoring",
    Job.Kind.TRY_JUDGE: "webapp.apps.judges.trials.run_trial",
    Job.Kind.IMPORT: "webapp.apps.transfers.imports.uploads.import_upload",
    Job.Kind.LEARN: "webapp.apps.review.scorers.train",
}
"""The function for each kind of job, which takes a `Lease`. Dotted paths, since they import this app."""

# The solo pool takes no message while it is busy, so a job never waits behind the wrong worker.
_OPTIONS = ["--pool=solo", "--without-gossip", "--without-mingle", "--without-heartbeat"]

CPU_JOBS_AT_ONCE = 8
cpu_threads = ThreadPoolExecutor(CPU_JOBS_AT_ONCE)
"""Runs the cpu worker's jobs: trials of judges, which mostly wait. One that hangs must not block others."""
_busy = threading.Lock()
"""Held while any other worker has a job or a seat."""
_SEAT_HANDLER = "webapp.training.job.join"


@app.task(name="jobs.work")
def receive(job_id: str) -> None:
    if "cpu" in periodic.queues:
        cpu_threads.submit(_work_in_thread, job_id)
    elif _busy.acquire(blocking=False):
        try:
            work(job_id)
        finally:
            _busy.release()
    else:
        # It has a seat, of which the broker knows nothing. It passes the message on, and takes no more.
        send_after_commit("jobs.work", job_id, queue=periodic.queues[0])
        with _busy:
            pass


def _work_in_thread(job_id: str) -> None:
    try:
        work(job_id)
    except Exception:
        logger.exception("job %s could not be done", job_id)
    finally:
        connection.close()


def work(job_id: str) -> None:
    """Claim the job if it is still queued, run its handler, and record how it ended."""
    # A worker that is shutting down may still be handed the message that it has just sent.
    lease = None if stopping.is_set() else Lease.claim(UUID(job_id), periodic.record_heartbeat())
    if lease is None:
        return
    job = lease.job
    with logs.log_context(job=job.id, kind=job.kind, run=job.run_id, attempt=lease.attempt), lease.watched():
        logger.info("job %s: attempt %d begins", job.id, lease.attempt)
        try:
            conclude = _attempt(lease)
            with lease.held():
                job.refresh_from_db()
                conclude(job)
        except LeaseLost:
            logger.warning("job %s: attempt %d has lost its lease", job.id, lease.attempt)
        except (OperationalError, InterfaceError) as error:
            logger.warning("job %s: attempt %d has lost the database: %s", job.id, lease.attempt, error)
            _after_outage(partial(_requeue, lease))
        else:
            logger.info("job %s is %s. %s", job.id, job.status, job.error)


def sit() -> bool:
    """Do this worker's part of a job that another worker leads, if it has been claimed for one."""
    if not Seat.objects.held().filter(worker=periodic.WORKER_ID, taken=False).exists():
        return False
    with _busy:
        if lease := seats.SeatLease.take(periodic.record_heartbeat()):
            job = lease.job
            with logs.log_context(job=job.id, kind=job.kind, run=job.run_id, attempt=lease.attempt):
                logger.info("job %s: attempt %d begins, in seat %d", job.id, lease.attempt, lease.seat)
                with lease.watched():
                    try:
                        lease.leave(*_do_part(lease))
                    except (OperationalError, InterfaceError) as error:
                        logger.warning("job %s: seat %d has lost the database: %s", job.id, lease.seat, error)
                        _after_outage(partial(lease.leave, Seat.Outcome.KILLED, "The database was away."))
    return True


def _do_part(lease: seats.SeatLease) -> tuple[Seat.Outcome, str]:
    """Run the handler of a seat, and return how it ended. Only the leader concludes the job."""
    try:
        import_string(_SEAT_HANDLER)(lease)
    except (Cancelled, JobPaused):
        pass
    except WorkerStopping:
        return Seat.Outcome.STOPPED, ""
    except (LeaseLost, seats.PeerLost) as error:
        return Seat.Outcome.PEER_LOST, str(error)
    except (JobKilled, StorageError) as error:
        return Seat.Outcome.KILLED, str(error)
    except Exception as error:
        return Seat.Outcome.FAILED, _cause(error, lease.job)
    return Seat.Outcome.DONE, ""


def _after_outage(action: Callable[[], object]) -> None:
    """Act as soon as the database is back. If that takes longer than a lease, the sweep frees the job."""
    for _ in range(int(DURATION.total_seconds())):
        connection.close()
        with contextlib.suppress(OperationalError, InterfaceError):
            action()
            return
        if stopping.wait(1):
            return


def _requeue(lease: Lease) -> None:
    with contextlib.suppress(LeaseLost):
        seats.dismiss(lease)
        with lease.held() as job:
            job.refresh_from_db()
            actions.retry(job, "The database was away", "Each lost the database; see the worker's log.")


def _attempt(lease: Lease) -> Callable[[Job], None]:
    """Run the handler, and return the action that concludes the job."""
    try:
        with seats.leading(lease):
            import_string(HANDLERS[lease.job.kind])(lease)
    except Cancelled:
        return partial(actions.end, status=Status.CANCELLED)
    except JobPaused as pause:
        return partial(actions.pause_or_cancel, cause=str(pause))
    except WorkerStopping:
        return partial(actions.requeue, reason="The worker was stopped. The job goes on when one is back.")
    except JobKilled as failure:
        what = "Its process was killed" if lease.job.needs_workers == 1 else f"It lost a worker ({failure})"
        return partial(actions.retry, reason=what, cause=str(failure))
    except StorageError as error:
        cause = _disk_full(lease.job) if is_disk_full(error) else f"The storage failed: {error}."
        return partial(actions.retry, reason=f"The storage failed ({error})", cause=cause)
    except Exception as error:
        return partial(actions.end, status=Status.FAILED, error=_cause(error, lease.job))
    return partial(actions.end, status=Status.FINISHED)


def _cause(error: Exception, job: Job) -> str:
    """Return the cause that users are shown. If Postgres's own disk is full, it may not get stored."""
    if isinstance(error, JobFailed | Refusal):
        return str(error)
    if isinstance(error.__cause__, DiskFull) or is_disk_full(error):
        return _disk_full(job)
    if isinstance(error.__cause__, IdleInTransactionSessionTimeout):
        raise OperationalError(str(error)) from error  # this worker stalled, which is no fault of the job's
    if isinstance(error, LeaseLost | OperationalError | InterfaceError):
        raise error  # nothing can be written now
    logger.error("job %s failed", job.id, exc_info=error)
    return f"The worker failed with {type(error).__name__}: {error}"


def _disk_full(job: Job) -> str:
    if job.kind == Job.Kind.IMPORT:  # it cannot be resumed, since its files are deleted as it ends
        return "The disk is full. Make room, and send the files again: they will add only what is missing."
    return DISK_FULL if job.kind == Job.Kind.TRAIN else "The disk is full. Make room, and try again."


def serve(queue: str, touch: Path | None = None, threads: Sequence[threading.Thread] = ()) -> None:
    """Serve the queue until told to stop. The background `threads` start once the worker is ready."""
    periodic.queues.append(queue)
    heartbeat = periodic.heartbeat_thread(touch)
    threads = [*threads, periodic.drain_thread(sit)] if queue == "gpu" else threads

    def begin(**_: object) -> None:
        # In place of Celery's handler, which prints a line that is in no log format.
        signal.signal(signal.SIGTERM, _stop)
        logger.info("the %s worker is ready", queue)
        for thread in (heartbeat, *threads):
            thread.start()
        if queue == "cpu":
            send_after_commit("behaviours.backfill", queue="cpu")

    signals.worker_ready.connect(begin, weak=False)
    signals.worker_shutting_down.connect(lambda **_: stopping.set(), weak=False)
    # With a receiver here, Celery leaves our log handlers as they are.
    signals.setup_logging.connect(lambda **_: None, weak=False)
    try:
        app.start(["--quiet", "worker", f"--queues={queue}", f"--hostname={queue}@%h", *_OPTIONS])
    finally:
        stopping.set()
        cpu_threads.shutdown()
        with _busy:
            periodic.unregister_worker(heartbeat)


def _stop(*_: object) -> None:
    stopping.set()
    state.should_stop = 0  # type: ignore[assignment]  # its exit status
