"""Writes a whole run as one gzipped file, a few episodes at a time."""

import zlib
from collections.abc import Iterator

from django.db.models import F, Prefetch, Q, QuerySet
from django.utils.text import slugify

from rollouts import episode as records
from rollouts import registry
from rollouts.formats import run_file
from rollouts.formats.fields import importable
from webapp.behaviours.models import Finding
from webapp.review.models import Annotation, Label, Revision
from webapp.runs.models import Run
from webapp.transcripts.models import Episode
from webapp.transcripts.packing import unpack
from webapp.transcripts.records import episode_record, task_record

_BATCH = 64
_GZIP = 31
"""As zlib's window size, it asks for a gzip header with no name and no time."""


def file_name(run: Run) -> str:
    return f"{slugify(run.name.replace('/', ' ')) or 'run'}.turnlens.jsonl.gz"


def export(run: Run, *, tokens: bool = True) -> Iterator[bytes]:
    packer = zlib.compressobj(wbits=_GZIP)
    for line in lines_of(run, tokens=tokens):
        if chunk := packer.compress(line.model_dump_json().encode() + b"\n"):
            yield chunk
    yield packer.flush()


def lines_of(run: Run, *, tokens: bool = True) -> Iterator[run_file.Line]:
    yield _run_line(run)
    for step in run.steps.annotate(step=F("number")).order_by("number"):
        yield run_file.StepLine.model_validate(step, from_attributes=True)
    for held_out in run.evals.order_by("step"):
        yield run_file.EvalLine.model_validate(held_out, from_attributes=True)
    count = 0
    for episode in _episodes(run, tokens):
        count += 1
        yield _episode_line(episode, tokens).importable()
    yield run_file.EndLine(episodes=count)


def _run_line(run: Run) -> run_file.RunLine:
    notes = Annotation.objects.filter(episode__run=run)
    used = Q(id__in=notes.values("label")) | Q(id__in=notes.values("revisions__label"))
    plain = ("id", "name", "status", "tags", "config", "system", "fork_step", "step", "created_at")
    return run_file.RunLine(
        format="turnlens",
        version=run_file.VERSION,
        # Elsewhere nothing logs to it, so it is a record like any other tool's.
        kind=Run.Kind.IMPORT if run.kind == Run.Kind.LOGGED else run.kind,
        experiment=run.experiment.name,
        about=importable(run.provenance.about) if hasattr(run, "provenance") else {},
        parent=run.parent_id,
        labels=[
            run_file.Label.model_validate(one, from_attributes=True) for one in Label.objects.filter(used)
        ],
        **{name: getattr(run, name) for name in plain},
    )


def _episodes(run: Run, tokens: bool) -> Iterator[Episode]:
    """One that is still being played is left for a later export, since an import could never finish it."""
    sealed, last = _with_everything(run.episodes.exclude(stop_reason=""), tokens).order_by("id"), 0
    while batch := list(sealed.filter(id__gt=last)[:_BATCH]):
        yield from batch
        last = batch[-1].id


def _with_everything(episodes: QuerySet[Episode], tokens: bool) -> QuerySet[Episode]:
    # Detectors run again wherever it is imported, so only findings that they cannot make are written.
    findings = Finding.objects.exclude(detector__in=registry.names("detector")).order_by("id")
    revisions = Prefetch("revisions", Revision.objects.select_related("label", "editor"))
    annotations = Annotation.objects.select_related("label", "author").prefetch_related(revisions)
    joined = episodes.select_related("opening", "task", "group", "final_state")
    return joined.prefetch_related(
        *("turns", "tool_calls", "scores", "advantages", *(["token_arrays"] if tokens else [])),
        Prefetch("findings", findings),
        Prefetch("annotations", annotations),
    )


def _episode_line(row: Episode, tokens: bool) -> run_file.EpisodeLine:
    episode = episode_record(row)
    episode.scores = [one.as_record() for one in sorted(row.scores.all(), key=lambda one: one.id)]
    advantages = sorted(row.advantages.all(), key=lambda one: one.turn)
    episode.advantages = [records.Advantage.model_validate(one, from_attributes=True) for one in advantages]
    episode.tokens = unpack(row.token_arrays) if tokens and hasattr(row, "token_arrays") else None
    return run_file.EpisodeLine(
        group=_group(row),
        task_uuid=row.task.uuid if row.task else None,
        superseded=row.superseded,
        episode=episode,
        findings=[records.Finding.model_validate(one, from_attributes=True) for one in row.findings.all()],
        annotations=[_annotation(one) for one in row.annotations.all()],
    )


def _group(episode: Episode) -> records.Group | None:
    if (group := episode.group) is None:
        return None
    task = task_record(episode)
    plain = ("step", "split", "policy_version", "trained", "skip_reason")
    return records.Group(id=group.uuid, task=task, **{one: getattr(group, one) for one in plain})


def _annotation(row: Annotation) -> run_file.Annotation:
    plain = ("id", "turn", "call", "field", "start", "quote", "retracted_at")
    return run_file.Annotation.model_validate(
        _said(row)
        | {name: getattr(row, name) for name in plain}
        | {"parent": row.parent_id}
        | {"revisions": [_said(one) | {"retracted": one.retracted} for one in row.revisions.all()]}
    )


def _said(row: Annotation | Revision) -> dict[str, object]:
    said = {"severity": row.severity, "comment": row.comment, "created_at": row.created_at}
    return said | {"label": row.label.key if row.label else None, "author": row.written_by}
