"""Compares what is stored with what was sent, and looks for what a fault has left behind."""

from collections import Counter
from collections.abc import Collection, Iterable

from django.db.models import Count, F, Q

from benchmarks.common.report import Report
from benchmarks.drill.lab import Lab
from benchmarks.drill.users import Annotator, Logger, Reviewer
from webapp.apps.behaviours.models import Unscanned
from webapp.apps.jobs.models import ACTIVE, Claim, Job, Seat, Status
from webapp.apps.review.models import Annotation, Review
from webapp.apps.runs.checkpoints import key_of
from webapp.apps.runs.models import Checkpoint, Run
from webapp.apps.transcripts.models import Episode, Unindexed
from webapp.common.storage import storage


def exactly_once(
    report: Report, what: str, acknowledged: Collection[object], stored: Iterable[object]
) -> None:
    counts = Counter(stored)
    lost, doubled = sum(not counts[one] for one in acknowledged), sum(counts[one] > 1 for one in acknowledged)
    met = bool(acknowledged) and not lost and not doubled
    report.figure(f"{what}, of {len(acknowledged):,}: lost, doubled", f"{lost}, {doubled}", "0, 0", met)


def exactly(report: Report, what: str, expected: Collection[object], stored: Iterable[object]) -> None:
    """Check that each of these is stored once, and nothing else is."""
    lost, extra = Counter(expected) - (found := Counter(stored)), found - Counter(expected)
    figure, met = f"{lost.total()}, {extra.total()}", bool(expected) and not lost and not extra
    report.figure(f"{what}, of {len(expected):,}: lost, extra", figure, "0, 0", met)


def none(report: Report, what: str, count: int) -> None:
    report.figure(what, f"{count:,}", "0", not count)


def check_annotations(report: Report, annotators: Iterable[Annotator]) -> None:
    comments = [comment for one in annotators for comment in one.comments]
    exactly_once(report, "annotations", comments, Annotation.objects.values_list("comment", flat=True))


def check_verdicts(report: Report, reviewers: Iterable[Reviewer]) -> None:
    notes = [note for one in reviewers for note in one.notes]
    exactly_once(report, "verdicts", notes, Review.objects.answered().values_list("note", flat=True))


def check_logged(report: Report, loggers: Iterable[Logger]) -> None:
    marks = [mark for one in loggers for mark in one.marks]
    exactly_once(report, "logged episodes", marks, Episode.objects.values_list("metadata__mark", flat=True))


def backlog(lab: Lab) -> int:
    return Unindexed.objects.count() + Unscanned.objects.count() if "cpu" in lab.workers else 0


def check_deployment(report: Report, lab: Lab) -> None:
    stuck = Run.objects.filter(status__in=(*ACTIVE, Status.FAILED)).count()
    none(report, "runs and jobs that are stuck", stuck + Job.objects.filter(status__in=ACTIVE).count())
    current = Count("episodes", filter=Q(episodes__superseded=False))
    miscounted = Run.objects.annotate(stored=current).exclude(stored=F("episode_count"))
    none(report, "runs whose count of episodes is wrong", miscounted.count())
    files, known = storage(), {key_of(one) for one in Checkpoint.objects.all()}
    found = {f"runs/{name}".rpartition("/")[0] for name in files.sizes("runs")}
    none(report, "checkpoints without a row, or rows without files", len(found ^ known))
    left = [*files.names("uploads"), *lab.root.glob("*/scratch/*"), *lab.root.glob("spool/*")]
    held = Claim.objects.count() + Seat.objects.count()
    none(report, "uploads, spools, claims and seats left behind", len(left) + held)
    none(report, "episodes left open", Episode.objects.filter(stop_reason="").count())
    if "cpu" in lab.workers:
        none(report, "episodes left unindexed or unscanned", backlog(lab))
