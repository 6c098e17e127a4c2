"""Runs detectors over sealed episodes, away from the trainer, so that a slow one holds up no run."""

from collections.abc import Iterable, Mapping, Sequence

from django.db import transaction

from rollouts import episode as records
from rollouts import registry
from rollouts.detectors import Detector
from rollouts.errors import Refusal, blame
from rollouts.scanning import detectors_with, scan
from webapp.behaviours.backfill import versions
from webapp.behaviours.findings import replace_findings
from webapp.behaviours.models import FAILURE_NAME, Scan, Unscanned
from webapp.bulk import insert_missing
from webapp.celery import send_after_commit
from webapp.runs.models import Run
from webapp.transcripts.ingest import ingest
from webapp.transcripts.models import Episode, Score
from webapp.transcripts.records import episode_record, in_full

_BATCH = 64

Result = tuple[list[records.Finding], dict[str, str]]


def note_unscanned(episode_ids: Iterable[int], **_: object) -> None:
    insert_missing(Unscanned, [{"episode_id": one} for one in episode_ids])
    send_after_commit("behaviours.scan", queue="cpu")


def scan_some(run: Run | None = None) -> bool:
    """Of this run, or of the one with the newest episode: a backfill must not hold up a live run's alarms.

    Returns whether any was waiting.
    """
    waiting = Episode.objects.filter(unscanned__isnull=False).order_by("unscanned")
    run = run or Run.objects.filter(id__in=waiting.reverse().values("run")[:1]).first()
    if run is None or not (episodes := in_full(waiting.filter(run=run)[:_BATCH])):
        return False
    chosen, unusable = chosen_detectors(run)
    detectors = {name: one for name, one in detectors_with(chosen).items() if name not in unusable}
    scans = [scan(episode_record(episode), detectors) for episode in episodes]
    _store(
        run,
        episodes,
        [*detectors, *unusable],
        [(findings, failures | unusable) for findings, failures in scans],
    )
    return True


def chosen_detectors(run: Run) -> tuple[dict[str, Detector], dict[str, str]]:
    """Those that the run has settings for, and the cause for each that this process cannot make."""
    chosen, unusable = {}, {}
    for name, settings in run.config.get("detectors", {}).items():
        try:
            with blame(""):
                chosen[name] = registry.load("detector", name).model_validate(settings)
        except Refusal as refusal:
            unusable[name] = str(refusal)
    return chosen, unusable


@transaction.atomic
def _store(run: Run, episodes: Sequence[Episode], names: Sequence[str], scans: Sequence[Result]) -> None:
    # Under the run's lock, what is still unscanned was neither deleted nor scanned by another worker.
    if not Run.objects.select_for_update(no_key=True).filter(id=run.id).values("id"):
        return
    waiting = Unscanned.objects.filter(episode__in=episodes)
    ours = set(waiting.values_list("episode", flat=True))
    waiting.delete()
    done = [(episode, *one) for episode, one in zip(episodes, scans, strict=True) if episode.id in ours]
    Scan.objects.get_or_create(run=run, defaults={"versions": versions})
    # A second scan replaces what the first said.
    Score.objects.filter(episode__in=ours, name__in=[FAILURE_NAME.format(one) for one in names]).delete()
    replace_findings(run, names, {episode.id: findings for episode, findings, _ in done})
    if failed := [_with_failures(episode, failures) for episode, _, failures in done if failures]:
        ingest(run, episodes=failed)


def _with_failures(episode: Episode, failures: Mapping[str, str]) -> records.Episode:
    """A detector that failed must not read as one that found nothing."""
    blanks = {
        name: records.Score(name=FAILURE_NAME.format(name), value=None, role="audit") for name in failures
    }
    return records.Episode(id=episode.uuid, scores=[blanks[name].failed(failures[name]) for name in blanks])
