"""The job that trains a run: it resolves names, starts the trainer process, and stores what that reports."""

import contextlib

from trainer import events
from trainer.config import RunConfig
from trainer.process import TrainerProcess
from webapp.datasets.actions import local_copy
from webapp.home import local_models, run_folder
from webapp.jobs import actions as jobs
from webapp.jobs.lease import Lease
from webapp.jobs.models import Job
from webapp.jobs.tasks import JobFailed
from webapp.runs import recording
from webapp.runs.models import Checkpoint, Run
from webapp.transcripts.ingest import ingest


def train(lease: Lease) -> None:
    run = lease.job.run
    assert run is not None
    checkpoint = _resume(run, lease) if lease.attempt > 1 else None
    with contextlib.closing(TrainerProcess(_assignment(run, lease.attempt, checkpoint))) as process:
        for event in process.events():
            lease.keep()
            if event is not None:
                with lease.held() as job:
                    _store(event, run, job)
    if isinstance(event, events.Failed):
        raise JobFailed(event.cause)


def _resume(run: Run, lease: Lease) -> Checkpoint | None:
    newest_first = run.checkpoints.order_by("-step")
    checkpoint = next((one for one in newest_first if (run_folder(run.id) / one.path).is_dir()), None)
    with lease.held() as job:
        recording.rewind(run, checkpoint.step if checkpoint else None)
        start = (
            f"the checkpoint of step {checkpoint.step}" if checkpoint else "the start, having no checkpoint"
        )
        jobs.log(job, f"Attempt {lease.attempt} goes on from {start}.")
    return checkpoint


def _assignment(run: Run, attempt: int, checkpoint: Checkpoint | None) -> events.Assignment:
    config = RunConfig.parse(run.config)
    uploads = run.project.datasets.filter(name__in=config.environment.datasets().values())
    return events.Assignment(
        config=config,
        # An attempt that lost its lease without noticing cannot overwrite a later one's files.
        output=run_folder(run.id) / f"attempt-{attempt}",
        model_folder=local_models().get(config.model.name),
        dataset_files={dataset.name: local_copy(dataset) for dataset in uploads},
        resume_from=run_folder(run.id) / checkpoint.path if checkpoint else None,
    )


def _store(event: events.Event, run: Run, job: Job) -> None:
    match event:
        case events.TurnsPlayed() | events.GroupsScored():
            ingest(run, groups=event.groups)
        case events.Progress():
            jobs.change(job, **event.model_dump(exclude={"type"}))
        case events.StepDone():
            recording.record_step(run, event.step, event.seconds, event.metrics, attempt=job.attempt)
        case events.EvalDone():
            recording.record_evaluation(run, event.step, event.seconds, event.episodes, event.metrics)
        case events.CheckpointSaved():
            recording.record_checkpoint(run, event.step, str(event.path.relative_to(run_folder(run.id))))
            jobs.change(job, losses=0)
        case events.Started():
            recording.record_system(run, event.system)
    if line := events.log_line(event):
        jobs.log(job, line)
