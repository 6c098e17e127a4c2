"""What people do to runs."""

import shutil
from collections.abc import Iterable, Mapping
from typing import Any

from django.db import IntegrityError, transaction

from rollouts.errors import FieldRefusal, Refusal
from trainer import preflight
from trainer.config import RunConfig
from webapp.accounts.models import Project, User
from webapp.cleaning import clean_text
from webapp.datasets.actions import read_dataset
from webapp.home import local_models, run_folder
from webapp.jobs import actions as jobs
from webapp.jobs.models import Job, Status, Worker
from webapp.runs.models import Experiment, Run
from webapp.transcripts.actions import delete_episodes, interrupt_open_episodes

DEFAULT_EXPERIMENT = "Default"
MAX_NAME = 200
MAX_TAG = 50


def launch(
    project: Project,
    author: User,
    values: Mapping[str, Any],
    *,
    name: str = "",
    experiment: str = "",
    stem: str = "",
) -> Run:
    """Queue a training run, or refuse it. An unnamed run is called `stem`, with a number."""
    name, experiment = _checked_name("name", name), _checked_name("experiment", experiment)
    config = RunConfig.parse(values)
    _check_device(config.model.device)
    preflight.check(
        config, lambda dataset: read_dataset(project, dataset), local_models().get(config.model.name)
    )
    with transaction.atomic():
        run = Run.objects.create(
            project=project,
            experiment=project.experiments.get_or_create(name=experiment or DEFAULT_EXPERIMENT)[0],
            name=name or _unused_name(project, stem or config.environment.name),
            config=config.model_dump(mode="json"),
            author=author,
        )
        jobs.send(
            Job.objects.create(project=project, run=run, kind=Job.Kind.TRAIN, queue="gpu", total=config.steps)
        )
    return run


def cancel(run: Run, user: User) -> None:
    if run.job:
        jobs.cancel(run.job, user)


def edit(run: Run, name: str, experiment: str, tags: Iterable[str]) -> None:
    run.name = _checked_name("name", name) or run.name
    run.tags = list(dict.fromkeys(tag for text in tags if (tag := _checked_name("tags", text, MAX_TAG))))
    if experiment := _checked_name("experiment", experiment):
        run.experiment = run.project.experiments.get_or_create(name=experiment)[0]
    run.save(update_fields=["name", "tags", "experiment"])


def set_archived(run: Run, archived: bool) -> None:
    Run.objects.filter(id=run.id).update(archived=archived)


def delete(run: Run) -> None:
    """With its episodes, annotations and checkpoints."""
    if not run.ended:
        raise Refusal("Cancel the run, and wait until it has stopped, before you delete it.")
    folder = run_folder(run.id)
    with transaction.atomic():
        delete_episodes(run)
        run.delete()
    shutil.rmtree(folder, ignore_errors=True)


def rename(target: Project | Experiment, name: str) -> None:
    target.name = _checked_name("name", name) or target.name
    try:
        with transaction.atomic():
            if isinstance(target, Experiment):
                # One that has lost all its runs is listed nowhere, and must not keep its name.
                target.project.experiments.filter(name=target.name, runs=None).exclude(id=target.id).delete()
            target.save(update_fields=["name"])
    except IntegrityError as error:
        raise Refusal(f"There already is an experiment called “{target.name}”.") from error


def follow_job(job: Job, **_: object) -> None:
    """A run's status is that of the job that trains it."""
    if job.run is None or job.kind != Job.Kind.TRAIN:
        return
    Run.objects.filter(id=job.run.id).update(status=job.status)
    if job.status != Status.RUNNING:
        interrupt_open_episodes(job.run)


def _check_device(device: str) -> None:
    """With no worker up there is nothing to go by, and the run waits."""
    present = set[str]().union(*(worker.devices for worker in Worker.objects.serving("gpu")))
    if present and device not in {"auto", *present}:
        raise FieldRefusal({"model.device": f"no worker has a {device} device; choose auto"})


def _checked_name(field: str, name: str, longest: int = MAX_NAME) -> str:
    if len(name) > longest:
        raise FieldRefusal({field: f"must be at most {longest} characters"})
    return " ".join(clean_text(name).split())


def _unused_name(project: Project, stem: str) -> str:
    taken = set(project.runs.filter(name__startswith=stem).values_list("name", flat=True))
    return next(name for number in range(1, len(taken) + 2) if (name := f"{stem} {number}") not in taken)
