"""Stores what an outside trainer logs. A bad group is refused alone, and the rest of its batch is kept."""

import math
from collections.abc import Sequence
from typing import Any, TypeVar
from uuid import UUID

from django.db import transaction
from django.db.models.functions import Now
from pydantic import BaseModel

from rollouts.batch import Acknowledgement, Batch, LoggedGroup, LoggedRun, LoggedStep
from rollouts.errors import FieldRefusal, Refusal, blame
from rollouts.formats import Entry
from rollouts.formats.logged import entries_of
from rollouts.importing.figures import Credit, Figures
from webapp.accounts.models import Project, User
from webapp.cleaning import clean_json, clean_text
from webapp.controls.actions import acknowledge
from webapp.jobs.models import Status
from webapp.live.actions import announce
from webapp.runs.actions import MAX_NAME, checked_name, note
from webapp.runs.models import Run
from webapp.transcripts.actions import supersede_episodes
from webapp.transcripts.ingest import ingest
from webapp.transcripts.models import Group
from webapp.transfers import senders, stages
from webapp.transfers.models import Provenance, Sender
from webapp.transfers.placing import placed

EXPERIMENT = "Logged"
_KEPT_PROBLEMS = 20

Part = TypeVar("Part", bound=BaseModel)


def read_batch(body: Any) -> tuple[Batch, list[str]]:
    """With the cause for each group and step that is left out."""
    problems: list[str] = []
    if isinstance(body, dict):
        _check_version(body.get("version"))
        for key, model in (("groups", LoggedGroup), ("steps", LoggedStep), ("acknowledged", Acknowledgement)):
            if isinstance(body.get(key), list):
                body = body | {key: _valid(model, key, body[key], problems)}
    with blame(""):
        return Batch.model_validate(body), problems


def _check_version(version: object) -> None:
    """Before the rest, whose new fields would bury the cause."""
    if isinstance(version, int) and version > (known := Batch.model_fields["version"].default):
        raise FieldRefusal(
            {"version": f"this server reads batches up to version {known}; upgrade the server"}
        )


def _valid(model: type[Part], key: str, items: list[Any], problems: list[str]) -> list[Part]:
    parts = []
    for item in items:
        try:
            with blame(""):
                parts.append(model.model_validate(item))
        except FieldRefusal as refusal:
            problems.append(_problem(key, item.get("step") if isinstance(item, dict) else None, refusal))
    return parts


def _problem(key: str, step: object, refusal: Refusal) -> str:
    return clean_text(f"{key}{'' if step is None else f' of step {step}'}: {refusal}"[:500])


@transaction.atomic
def open_run(project: Project, user: User, run_id: UUID, given: LoggedRun) -> None:
    """Unless it exists. The client chooses the id, so that it can log before the server has answered."""
    Project.objects.select_for_update(no_key=True).get(id=project.id)
    if Run.objects.filter(id=run_id).exists():
        return
    experiment = checked_name("experiment", given.experiment[:MAX_NAME]) or EXPERIMENT
    run = project.runs.create(
        id=run_id,
        experiment=project.experiments.get_or_create(name=experiment)[0],
        kind=Run.Kind.LOGGED,
        name=checked_name("name", given.name[:MAX_NAME]) or f"run {run_id.hex[:6]}",
        status=Status.RUNNING,
        author=user,
    )
    # Another trainer's settings are no RunConfig, and must not be read as one.
    Provenance.objects.create(run=run, format="client", about=clean_json(given.config), complete=True)
    note(run, user, "launched", "logged by another trainer")


def receive(run: Run, batch: Batch, problems: list[str], logged: int) -> list[str]:
    """`logged` counts all of the sender's episodes, with those still to come. Returns what was refused."""
    if run.kind != Run.Kind.LOGGED:
        raise Refusal("Only a run that was begun by a client can be logged to.")
    entries = _entries(batch.groups, problems)
    with transaction.atomic():
        run = Run.objects.select_for_update(no_key=True).get(id=run.id)
        sender = run.senders.get_or_create(uuid=batch.sender)[0]
        before = sender.logged, sender.received
        if batch.number > sender.batch:
            _store(run, sender, batch, entries, problems)
        sender.logged, sender.seen_at = max(sender.logged, sender.received, logged), Now()
        sender.save()
        senders.settle(run)
        if problems or before != (sender.logged, sender.received):
            announce(run.id, "progress")
    return problems


def _entries(groups: Sequence[LoggedGroup], problems: list[str]) -> list[Entry]:
    entries = []
    for group in groups:
        try:
            entries += entries_of(group)
        except Refusal as refusal:
            problems.append(_problem("groups", group.step, refusal))
    return entries


def _store(run: Run, sender: Sender, batch: Batch, entries: list[Entry], problems: list[str]) -> None:
    if batch.resumed_from is not None:
        senders.resume(run, sender, batch.resumed_from)
    for one in batch.acknowledged:
        try:
            acknowledge(run, one.number, one.step)
        except Refusal as refusal:
            problems.append(_problem("acknowledged", one.step, refusal))
    known = set(
        Group.objects.filter(uuid__in=[one.id for one in batch.groups]).values_list("uuid", flat=True)
    )
    entries = [entry for entry in entries if UUID(entry.group) not in known]
    _store_steps(run, entries, batch.steps, sender.replaced_after)
    sender.batch, sender.ending = batch.number, sender.ending or batch.ending or ""
    sender.received += len(entries)
    sender.problems = [*sender.problems, *problems][:_KEPT_PROBLEMS]


def _store_steps(run: Run, entries: list[Entry], steps: list[LoggedStep], replaced_after: int | None) -> None:
    """A spool can arrive after the run has resumed elsewhere, and has played its steps again."""
    last = math.inf if replaced_after is None else replaced_after
    sums = _store_episodes(run, entries).stages
    if stale := [entry.episode.id for entry in entries if (entry.step or 0) > last]:
        supersede_episodes(run, stale)
    if entries or steps:
        current = {stage: added for stage, added in sums.items() if (stage[1] or 0) <= last}
        stages.advance(run, current, [one for one in steps if one.step <= last])


def _store_episodes(run: Run, entries: Sequence[Entry]) -> Figures:
    """Groups come whole, so advantages that are missing can be computed at once."""
    figures = Figures()
    for entry in entries:
        figures.add(entry)
    credit = Credit(figures)
    for entry in entries:
        credit.assign(entry)
    if entries:
        ingest(run, *placed(entries, credit, lambda key: UUID(key.group)))
    figures.count_signals()
    return figures
