"""The lease's guarantees, when a job has a second worker."""

from datetime import timedelta

import pytest
from django.db import OperationalError, connection
from django.utils import timezone

from webapp.apps.jobs import periodic, seats, sweep, worker
from webapp.apps.jobs.lease import JobFailed, JobKilled, Lease, LeaseLost, WorkerStopping
from webapp.apps.jobs.models import Job, Seat, Worker

LONG_AGO = timezone.now() - timedelta(minutes=10)


@pytest.fixture
def workers(db):
    Worker.objects.all().delete()
    return [Worker.objects.create(host=host, pid=1, queues=["gpu"]) for host in ("first", "second")]


@pytest.fixture
def lease(run, workers):
    job = Job.objects.create(project=run.project, run=run, kind="train", queue="gpu", needs_workers=2)
    return Lease.claim(job.id, workers[0])


@pytest.fixture
def seat(lease, workers):
    return seats.SeatLease.take(workers[1])


def status():
    sweep.sweep()
    return Job.objects.get().status


def test_a_seat_is_taken_once_and_never_renews_the_lease(lease, seat, workers):
    assert [seats.SeatLease.take(one) for one in workers] == [None, None]
    Job.objects.update(lease_expires_at=(soon := timezone.now() + timedelta(seconds=20)))
    seat.keep()
    assert Job.objects.get().lease_expires_at == soon


@pytest.mark.parametrize("is_frozen", [False, True])
def test_no_attempt_begins_while_a_worker_of_the_last_may_have_a_trainer(lease, seat, workers, is_frozen):
    Job.objects.update(lease_expires_at=LONG_AGO)
    assert status() == "running"
    with pytest.raises(LeaseLost), seat.held():
        pass
    Seat.objects.update(expires_at=LONG_AGO) if is_frozen else seat.leave(Seat.Outcome.PEER_LOST)
    assert status() == "queued"
    assert Lease.claim(lease.job.id, workers[0]).attempt == 2
    with pytest.raises(LeaseLost), seat.held():
        pass
    seat.leave(Seat.Outcome.FAILED, "too late")
    assert Seat.objects.get().outcome == ""


def test_a_seat_that_ran_out_cannot_be_renewed_and_ends_the_attempt(lease, seat):
    Seat.objects.update(expires_at=LONG_AGO)
    with pytest.raises(LeaseLost), seat.held():
        pass
    with pytest.raises(JobKilled, match="on second stopped answering"):
        seats.check_seats(lease)


def test_the_leader_waits_until_a_dismissed_worker_has_left(lease, seat, monkeypatch):
    def leave_when_told(_):
        with pytest.raises(LeaseLost), seat.held():
            pass
        seat.leave(Seat.Outcome.DONE)

    monkeypatch.setattr(seats.time, "sleep", leave_when_told)
    seats.dismiss(lease)
    assert Seat.objects.get().outcome == "done"


def test_a_dismissed_seat_cannot_be_taken_up_late(lease, workers):
    seats.dismiss(lease)
    assert seats.SeatLease.take(workers[1]) is None


@pytest.mark.parametrize(
    ("own", "outcome", "expected", "cause"),
    [
        (seats.PeerLost, "failed", JobFailed, "theirs"),
        (seats.PeerLost, "killed", JobKilled, "theirs"),
        (seats.PeerLost, "stopped", WorkerStopping, ""),
        (seats.PeerLost, "peer_lost", seats.PeerLost, "ours"),
        (JobFailed, "peer_lost", JobFailed, "ours"),
        (JobFailed, "failed", JobFailed, "ours"),
        (JobFailed, "killed", JobKilled, "theirs"),
    ],
)
def test_the_job_gets_the_cause_and_not_its_echo(lease, seat, own, outcome, expected, cause):
    seat.leave(outcome, "theirs")
    with pytest.raises(expected) as raised, seats.leading(lease):
        raise own("ours")
    assert raised.type is expected
    assert str(raised.value).endswith(cause)


def test_a_worker_that_lost_the_database_leaves_its_seat_once_that_is_back(lease, workers, monkeypatch):
    def join(_):
        raise OperationalError("the server closed the connection")

    monkeypatch.setattr("webapp.training.job.join", join)
    monkeypatch.setattr(periodic, "WORKER_ID", workers[1].id)
    monkeypatch.setattr(connection, "close", lambda: None)  # it has the test's transaction
    assert worker.sit()
    assert not Seat.objects.held().exists()
    with pytest.raises(JobKilled, match="The database was away"):
        seats.check_seats(lease)
