"""The one Celery task behind every job."""

import contextlib
import logging
from uuid import UUID

from django.db import InterfaceError, OperationalError
from django.utils.module_loading import import_string

from rollouts.errors import Refusal
from webapp.celery import app
from webapp.jobs import actions, heartbeat
from webapp.jobs.lease import Cancelled, Lease, LeaseLost, WorkerStopping, stopping
from webapp.jobs.models import Job, Status

logger = logging.getLogger(__name__)

HANDLERS: dict[str, str] = {Job.Kind.TRAIN: "webapp.runs.training.train"}
"""Each takes a `Lease`, and returns when its work is done."""


class JobFailed(Exception):
    """The work cannot go on, for the reason that users are shown."""


@app.task(name="jobs.work")
def work(job_id: str) -> None:
    # A worker that is shutting down may still be handed the message that it has just sent.
    lease = None if stopping.is_set() else Lease.claim(UUID(job_id), heartbeat.beat())
    if lease is None:
        return
    with contextlib.suppress(LeaseLost):
        status, error = _attempt(lease)
        with lease.held() as job:
            if status == Status.QUEUED:
                actions.requeue(job, error)
            else:
                actions.end(job, status, error)


def _attempt(lease: Lease) -> tuple[Status, str]:
    try:
        import_string(HANDLERS[lease.job.kind])(lease)
    except (LeaseLost, OperationalError, InterfaceError):
        raise  # with the database away, the lease runs out and the sweep sends the job again
    except Cancelled:
        return Status.CANCELLED, ""
    except WorkerStopping:
        return Status.QUEUED, "The worker was stopped. The job goes on when one is back."
    except (JobFailed, Refusal) as failure:
        return Status.FAILED, str(failure)
    except Exception as error:
        logger.exception("job %s failed", lease.job.id)
        return Status.FAILED, f"The worker failed with {type(error).__name__}: {error}"
    return Status.FINISHED, ""
