from collections import defaultdict
from collections.abc import Sequence
from statistics import fmean
from typing import Any

from django.core.paginator import Paginator
from django.http import Http404, HttpResponse
from django.shortcuts import render
from django.views.decorators.http import require_GET

from rollouts.errors import Refusal
from rollouts.paired import compare_paired
from webapp.accounts.access import UserRequest, visible
from webapp.accounts.models import User
from webapp.behaviours.live import NEWEST, findings
from webapp.behaviours.rates import Share
from webapp.review.blinding import unhidden
from webapp.runs.charts import comparison_charts
from webapp.runs.configs import differences
from webapp.runs.models import Run
from webapp.runs.views.home import run_ids
from webapp.transcripts.models import Episode, Split
from webapp.transcripts.strips import strips_of

MAX_RUNS = 8
TASKS_PER_PAGE = 25

Results = dict[str, list[tuple[int, float]]]
"""By task digest, each held-out episode's id and success."""


@require_GET
def compare(request: UserRequest) -> HttpResponse:
    ids = run_ids(request)
    if not 2 <= len(ids) <= MAX_RUNS:
        raise Refusal(f"Tick from 2 to {MAX_RUNS} runs to compare.")
    found = visible(Run.objects.select_related("experiment"), request.user).in_bulk(ids)
    if len(found) < len(ids):
        raise Http404
    runs = [found[run_id] for run_id in ids]
    names = _distinct_names(runs)
    context = {
        "runs": list(zip(runs, names, strict=True)),
        "names": names,
        "charts": comparison_charts(runs, names),
        "differences": differences([run.config for run in runs]),
    }
    context |= _findings(runs)
    if len(runs) == 2:
        context |= _head_to_head(runs, request.user, request.GET.get("page"))
    return render(request, "runs/compare.html", context)


def _distinct_names(runs: Sequence[Run]) -> list[str]:
    """Names need not be unique, and a legend has nothing else to tell runs apart by."""
    plain, full = [run.name for run in runs], [f"{run.experiment.name} / {run.name}" for run in runs]
    if names := next((one for one in (plain, full) if len(set(one)) == len(runs)), None):
        return names
    return [f"{number}. {name}" for number, name in enumerate(plain, 1)]


def _findings(runs: Sequence[Run]) -> dict[str, Any]:
    """By detector, the share of each run's newest episodes that it flags: whether a fix has ended a hack."""
    found = [findings(run) for run in runs]
    sizes, counts = [one["newest_scanned"] for one in found], [dict(one["newest_findings"]) for one in found]
    rows = [
        (name, [Share(one.get(name, 0), size) for one, size in zip(counts, sizes, strict=True)])
        for name in sorted(set().union(*counts))
    ]
    return {"findings": rows, "newest": NEWEST}


def _last_evaluation(run: Run, user: User) -> tuple[int | None, Results]:
    step = run.evals.order_by("step").values_list("step", flat=True).last()
    episodes = unhidden(run.episodes.all(), user).filter(
        split=Split.EVAL, step=step, superseded=False, score_totals__has_key="success"
    )
    results: Results = defaultdict(list)
    for digest, episode_id, success in episodes.order_by("id").values_list(
        "task__digest", "id", "score_totals__success"
    ):
        results[digest].append((episode_id, success))
    return step, results


def _head_to_head(runs: Sequence[Run], user: User, page_number: str | None) -> dict[str, Any]:
    (first_step, first), (second_step, second) = (_last_evaluation(run, user) for run in runs)
    pairs = {
        task: (fmean(value for _, value in first[task]), fmean(value for _, value in second[task]))
        for task in first
        if task in second
    }
    if not pairs:
        return {"no_shared_tasks": True}
    # Tasks on which the runs disagree come first, the first run's wins before its losses.
    order = sorted(
        pairs, key=lambda task: (pairs[task][0] == pairs[task][1], pairs[task][1] - pairs[task][0])
    )
    page = Paginator(order, TASKS_PER_PAGE).get_page(page_number)
    shown = [(first[task][0][0], second[task][0][0]) for task in page]
    episodes = Episode.objects.select_related("task").filter(id__in=[one for pair in shown for one in pair])
    strips = {strip.episode.id: strip for strip in strips_of(list(episodes), cells_each=6)}
    return {
        "steps": (f"{runs[0].step_word} {first_step}", f"{runs[1].step_word} {second_step}"),
        "verdict": compare_paired(list(pairs.values())),
        "page": page,
        "tasks": [(strips[a], strips[b], *pairs[task]) for task, (a, b) in zip(page, shown, strict=True)],
    }
