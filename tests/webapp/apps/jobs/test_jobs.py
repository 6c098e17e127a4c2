import errno
import select
from datetime import timedelta

import psycopg
import pytest
from django.conf import settings
from django.db import DatabaseError, OperationalError, connection
from django.utils import timezone

from rollouts.common.errors import Refusal
from tests.support.records import episode, group
from webapp.apps.jobs import actions, sweep
from webapp.apps.jobs.claims import why_queued
from webapp.apps.jobs.lease import Cancelled, Lease, LeaseLost
from webapp.apps.jobs.models import Job, Worker
from webapp.apps.jobs.worker import _cause
from webapp.apps.runs.recording import record_checkpoint, record_step
from webapp.apps.transcripts.ingest import ingest
from webapp.training.job import train

LONG_AGO = timezone.now() - timedelta(minutes=10)


@pytest.fixture
def worker(db):
    Worker.objects.all().delete()
    return Worker.objects.create(host="here", pid=1, queues=["gpu"])


@pytest.fixture
def job(run):
    return Job.objects.create(project=run.project, run=run, kind="train", queue="gpu")


def statuses(job):
    job.refresh_from_db()
    job.run.refresh_from_db()
    return job.status, job.run.status


def lose_the_worker(job):
    Job.objects.filter(id=job.id).update(lease_expires_at=LONG_AGO)
    sweep.sweep()


def test_a_message_that_comes_twice_is_claimed_once(job, worker):
    assert Lease.claim(job.id, worker).attempt == 1
    assert Lease.claim(job.id, worker) is None
    sweep.sweep()
    assert statuses(job) == ("running", "running")


def test_an_attempt_that_lost_its_lease_cannot_write(job, worker, django_capture_on_commit_callbacks):
    first = Lease.claim(job.id, worker)
    with django_capture_on_commit_callbacks() as messages:
        lose_the_worker(job)
    assert (statuses(job), len(messages)) == (("queued", "queued"), 1)
    assert Lease.claim(job.id, worker).attempt == 2
    with pytest.raises(LeaseLost), first.held():
        pass


def test_a_job_that_keeps_losing_its_worker_fails(job, worker):
    for _ in range(3):
        Lease.claim(job.id, worker)
        lose_the_worker(job)
    assert statuses(job) == ("failed", "failed")
    assert "3 attempts in a row got no further. Each lost its worker" in job.error


def test_a_lost_message_is_sent_again_a_bounded_number_of_times(
    job, worker, django_capture_on_commit_callbacks
):
    with django_capture_on_commit_callbacks() as messages:
        for _ in range(15):
            Job.objects.filter(id=job.id).update(sent_at=LONG_AGO)
            sweep.sweep()
    assert (statuses(job)[0], len(messages)) == ("failed", 10)


def test_waiting_for_a_broker_that_is_away_is_no_fault(job, worker, monkeypatch):
    monkeypatch.setattr(sweep, "broker_problem", lambda: "Connection refused")
    Job.objects.filter(id=job.id).update(sent_at=LONG_AGO, resends=sweep.MAX_RESENDS)
    sweep.sweep()
    assert statuses(job)[0] == "queued"


def test_waiting_behind_a_long_run_is_no_fault(job, worker):
    Lease.claim(job.id, worker)
    waiting = Job.objects.create(
        project=job.project, run=job.run, kind="train", queue="gpu", sent_at=LONG_AGO
    )
    sweep.sweep()
    waiting.refresh_from_db()
    assert (waiting.status, waiting.resends) == ("queued", 0)
    assert why_queued(waiting) == "Every gpu worker is busy; this is next."
    Worker.objects.update(seen_at=LONG_AGO)
    assert why_queued(waiting).startswith("No worker is serving the gpu queue")


def test_a_group_whose_update_never_came_is_not_called_trained(job, worker):
    ingest(job.run, [group(episode(), episode(success=0), step=step) for step in (1, 2)])
    record_step(job.run, 1, 1.0, {})
    actions.end(job, "failed", "NaN")
    assert list(job.run.groups.order_by("step").values_list("trained", flat=True)) == [True, False]


def test_cancelling_a_queued_job_ends_it_at_once(job, worker, user):
    actions.cancel(job, user)
    assert statuses(job) == ("cancelled", "cancelled")
    assert Lease.claim(job.id, worker) is None


def test_cancelling_a_running_job_holds_even_if_its_worker_dies(job, worker, user):
    lease = Lease.claim(job.id, worker)
    ingest(job.run, [group(episode("a", stop_reason=None))])
    actions.cancel(job, user)
    with pytest.raises(Cancelled):
        lease.keep()
    lose_the_worker(job)
    assert statuses(job) == ("cancelled", "cancelled")
    assert list(job.run.episodes.values_list("stop_reason", "turn_count")) == [("interrupted", 2)]


def test_attempts_that_get_further_are_not_held_against_the_job(job, worker):
    for step in (1, 2, 3, 4, 4):
        Lease.claim(job.id, worker)
        actions.record_progress(job, step)
        lose_the_worker(job)
    assert (statuses(job)[0], job.losses) == ("queued", 2)


def test_a_pause_holds_while_queued_and_if_the_worker_dies(job, worker, user):
    actions.pause(job, user)
    assert (statuses(job), Lease.claim(job.id, worker)) == (("paused", "paused"), None)
    actions.resume(job, user)
    lease = Lease.claim(job.id, worker)
    actions.pause(job, user)
    lease.keep()
    assert lease.pause_wanted is True
    assert statuses(job)[0] == "running"
    with pytest.raises(Refusal, match="still stopping"):
        actions.resume(job, user)
    lose_the_worker(job)
    assert statuses(job) == ("paused", "paused")


def test_a_failed_job_resumes_once_and_a_finished_one_does_not(job, user, django_capture_on_commit_callbacks):
    actions.end(job, "failed", "The disk is full.")
    with django_capture_on_commit_callbacks() as messages:
        actions.resume(job, user)
        actions.resume(job, user)
    assert (statuses(job), job.error, job.ended_at, len(messages)) == (("queued", "queued"), "", None, 1)
    actions.end(job, "finished")
    with pytest.raises(Refusal, match="fork its last checkpoint"):
        actions.resume(job, user)


def test_a_cancel_that_comes_as_a_pause_completes_wins(job, worker, user):
    Lease.claim(job.id, worker)
    actions.pause(job, user)
    actions.cancel(job, user)
    actions.pause_or_cancel(job)
    assert statuses(job) == ("cancelled", "cancelled")


def test_resuming_without_the_checkpoints_files_deletes_nothing(job, worker):
    record_step(job.run, 1, 1.0, {})
    record_checkpoint(job.run, 1, "moved")
    Job.objects.filter(id=job.id).update(attempt=1)
    with pytest.raises(Refusal, match=r"moved\. Put it back"):
        train(Lease.claim(job.id, worker))
    assert (job.run.steps.count(), job.run.checkpoints.count()) == (1, 1)


def test_a_session_that_postgres_ended_for_stalling_does_not_fail_the_job(job):
    with psycopg.connect(settings.DATABASE_URL) as stalled:
        stalled.execute("SET idle_in_transaction_session_timeout = 1")
        select.select([stalled.fileno()], [], [], 60)
        with pytest.raises(DatabaseError) as ended, connection.wrap_database_errors:
            stalled.execute("SELECT 1")
    with pytest.raises(OperationalError):
        _cause(ended.value, job)


@pytest.mark.parametrize(
    ("kind", "advice"), [("train", "resume"), ("import", "send the files again"), ("score", "try again")]
)
def test_a_full_disk_gets_advice_that_its_job_can_follow(kind, advice):
    cause = _cause(OSError(errno.ENOSPC, "No space left on device"), Job(kind=kind))
    assert cause.startswith("The disk is full.")
    assert f"room, and {advice}" in cause
