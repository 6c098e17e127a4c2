"""Stores a whole-run file as the run that it was."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from functools import partial
from uuid import UUID, uuid5

from django.db.models import F
from pydantic import BaseModel, ValidationError

from rollouts import registry
from rollouts.credit import CreditSettings
from rollouts.errors import Refusal, blame
from rollouts.formats import Item, Json, run_file
from rollouts.importing.items import items_of
from rollouts.importing.survey import FileSurvey
from webapp.accounts.models import Project, User
from webapp.behaviours.models import Finding
from webapp.cleaning import clean_json, clean_text
from webapp.jobs.models import ENDED, Status
from webapp.runs.configs import as_toml
from webapp.runs.models import Eval, Run, Step
from webapp.transcripts.ingest import ingest
from webapp.transcripts.models import Episode, Task
from webapp.transfers.annotations import labels_for, restore_annotations
from webapp.transfers.models import Provenance
from webapp.transfers.progress import Progress, batches
from webapp.transfers.steps import finish_import

Rename = Callable[[UUID], UUID]


class _Relied(BaseModel):
    """What pages and scans read from a config. The rest may name plug-ins that this server lacks."""

    steps: int = 0
    credit: CreditSettings | None = None
    detectors: dict[str, Json] = {}


def restore(
    project: Project, user: User, files: Sequence[FileSurvey], progress: Progress, experiment: str
) -> tuple[Run, int]:
    """With the number of episodes that were new."""
    file, header = files[0], _header(files[0])
    with progress.writing():
        run, rename = _run_for(project, user, file, header, experiment or header.experiment)
        if not Provenance.objects.filter(run=run, format=run_file.NAME).exists():
            return run, 0  # it was exported from here
        labels = labels_for(project, header.labels)
    steps: list[Step] = []
    evals: list[Eval] = []
    before = run.episodes.count()
    for batch in batches(_episode_lines(run, file, steps, evals), lambda line: line.episode):
        with progress.writing():
            rows = _store(run, batch, rename)
            restore_annotations(zip(rows, (line.annotations for line in batch), strict=True), labels, rename)
        progress.stored(len(batch))
    with progress.writing():
        finish_import(run, steps, evals, header.step)
    return run, run.episodes.count() - before


def _header(file: FileSurvey) -> run_file.RunLine:
    try:
        with blame(""):
            header = run_file.RunLine.model_validate(clean_json(file.reader.about))
        with blame("config"):
            _Relied.model_validate(header.config, strict=True)
        as_toml(header.config)
    except (Refusal, TypeError) as error:
        raise Refusal(f"{file.reader.source.name}, line 1: {error}") from error
    return header


def _run_for(
    project: Project, user: User, file: FileSurvey, header: run_file.RunLine, experiment: str
) -> tuple[Run, Rename]:
    """Ids are unique across a server. If another project has the run, this one gets derived ids."""
    Project.objects.select_for_update(no_key=True).get(id=project.id)
    derive: Rename = partial(_derived, project.id)
    taken = Run.objects.filter(id=header.id).exclude(project=project).exists()
    rename = derive if taken or project.runs.filter(id=derive(header.id)).exists() else lambda same: same
    if run := project.runs.filter(id=rename(header.id)).first():
        return run, rename
    parents = [header.parent, derive(header.parent)] if header.parent else []
    run = project.runs.create(
        id=rename(header.id),
        experiment=project.experiments.get_or_create(name=experiment)[0],
        status=header.status if header.status in ENDED else Status.CANCELLED,
        parent=project.runs.filter(id__in=parents).first(),
        author=user,
        **header.model_dump(include={"name", "kind", "tags", "config", "system", "fork_step"}),
    )
    Run.objects.filter(id=run.id).update(created_at=header.created_at)
    source = clean_text(file.reader.source.name.rpartition("/")[2])
    Provenance.objects.create(
        run=run, format=run_file.NAME, source=source, about=header.about, bad_records=file.bad_records
    )
    return run, rename


def _derived(project_id: UUID, original: UUID) -> UUID:
    return uuid5(project_id, str(original))


def _episode_lines(
    run: Run, file: FileSurvey, steps: list[Step], evals: list[Eval]
) -> Iterator[run_file.EpisodeLine]:
    """Collects the other lines on the way. The survey has listed the bad ones."""
    for item in items_of(file.reader.source):
        line = None
        with suppress(ValidationError):
            line = run_file.parse_line(item.value) if isinstance(item, Item) else None
        if isinstance(line, run_file.EpisodeLine):
            yield line
        elif isinstance(line, run_file.StepLine):
            steps.append(
                Step(run=run, number=line.step, **clean_json(line.model_dump(exclude={"type", "step"})))
            )
        elif isinstance(line, run_file.EvalLine):
            evals.append(Eval(run=run, **clean_json(line.model_dump(exclude={"type"}))))


def _store(run: Run, lines: Sequence[run_file.EpisodeLine], rename: Rename) -> list[Episode]:
    for line in lines:
        episode = line.episode
        episode.id, episode.parent = rename(episode.id), episode.parent and rename(episode.parent)
        if line.group:
            line.group.id, line.group.episodes = rename(line.group.id), [episode]
    ids = [line.episode.id for line in lines]
    known = set(run.episodes.filter(uuid__in=ids).values_list("uuid", flat=True))
    ingest(run, [one.group for one in lines if one.group], [one.episode for one in lines if not one.group])
    rows = run.episodes.only("id", "uuid", "project", "run", "task").in_bulk(ids, field_name="uuid")
    new = [(rows[line.episode.id], line) for line in lines if line.episode.id not in known]
    _supersede(run, [line.episode.id for line in lines if line.superseded])
    _keep_task_ids(
        run, {row.task_id: rename(one.task_uuid) for row, one in new if row.task_id and one.task_uuid}
    )
    _store_findings(new)
    return [rows[one] for one in ids]


def _supersede(run: Run, ids: Sequence[UUID]) -> None:
    if ids and (count := run.episodes.filter(uuid__in=ids, superseded=False).update(superseded=True)):
        run.groups.filter(episodes__uuid__in=ids).update(superseded=True)
        Run.objects.filter(id=run.id).update(episode_count=F("episode_count") - count)


def _keep_task_ids(run: Run, wanted: dict[int, UUID]) -> None:
    """A task that the project's other runs pose keeps the id that it has."""
    shared = Episode.objects.filter(task__in=wanted).exclude(run=run).values("task")
    taken = set(Task.objects.filter(uuid__in=wanted.values()).values_list("uuid", flat=True))
    ours = Task.objects.filter(id__in=wanted).exclude(id__in=shared).values_list("id", flat=True)
    free = {wanted[one]: one for one in ours if wanted[one] not in taken}
    Task.objects.bulk_update([Task(id=one, uuid=uuid) for uuid, one in free.items()], ["uuid"])


def _store_findings(new: Sequence[tuple[Episode, run_file.EpisodeLine]]) -> None:
    """Not those that a detector here is about to make again."""
    detectors = registry.names("detector")
    Finding.objects.bulk_create(
        Finding(episode=row, **clean_json(finding.model_dump()))
        for row, line in new
        for finding in line.findings
        if finding.detector not in detectors
    )
