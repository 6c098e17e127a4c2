"""A Celery worker for one queue, with a thread that beats and sweeps."""

import logging
import threading

from celery import signals
from django.db import DatabaseError, InterfaceError, connection

from webapp.celery import app
from webapp.jobs import heartbeat
from webapp.jobs.lease import stopping
from webapp.jobs.sweep import prune_broker, sweep

logger = logging.getLogger(__name__)

_BEAT_SECONDS = 3


def work(queue: str) -> None:
    heartbeat.queues.append(queue)
    pulse = threading.Thread(target=_pulse, daemon=True)
    signals.worker_ready.connect(lambda **_: pulse.start(), weak=False)
    signals.worker_shutting_down.connect(lambda **_: stopping.set(), weak=False)
    # The solo pool takes no message while it is busy, so a job never waits behind the wrong worker.
    options = [
        "--pool=solo",
        "--without-gossip",
        "--without-mingle",
        "--without-heartbeat",
        "--loglevel=INFO",
    ]
    try:
        app.start(["--quiet", "worker", f"--queues={queue}", f"--hostname={queue}@%h", *options])
    finally:
        stopping.set()
        if pulse.is_alive():
            pulse.join(timeout=5)
        heartbeat.retire()


def _pulse() -> None:
    while not stopping.is_set():
        try:
            heartbeat.beat()
            sweep()
            prune_broker()
        except (DatabaseError, InterfaceError) as error:
            logger.warning("the database did not answer: %s", error)
            connection.close()
        except Exception:
            logger.exception("the sweep failed")
        stopping.wait(_BEAT_SECONDS)
