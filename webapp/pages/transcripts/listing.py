"""The filtered lists of a run's or a project's episodes, and what can be saved from them."""

from typing import Any
from uuid import UUID

from django import forms
from django.db.models import Prefetch, QuerySet
from django.http import HttpResponse, QueryDict
from django.shortcuts import render
from django.views.decorators.http import require_GET, require_POST
from django_htmx.http import HttpResponseClientRefresh

from rollouts import plugins
from rollouts.common.errors import Refusal
from webapp.apps.accounts.access import UserRequest, find, find_project
from webapp.apps.accounts.models import Project, Role
from webapp.apps.behaviours.breakdown import KEYS
from webapp.apps.behaviours.definitions import Definition
from webapp.apps.review.blinding import hidden_groups, reveal_shown, without_hidden
from webapp.apps.review.filters import COUNT_LIMIT, EpisodeFilter
from webapp.apps.review.labels import label_choices
from webapp.apps.runs.models import Run
from webapp.apps.transcripts import actions, datasets
from webapp.apps.transcripts.columns import is_metadata_key, metadata_columns, metadata_keys
from webapp.apps.transcripts.datasets import MAX_DEMONSTRATIONS, MAX_GROUPED_EPISODES
from webapp.apps.transcripts.models import Episode, SavedFilter
from webapp.apps.transcripts.search import snippets, with_ids
from webapp.pages.run_page import find_run, page_context
from webapp.pages.transcripts.breakdown import breakdown_context
from webapp.pages.transcripts.strips import strips_of, with_prompts
from webapp.pages.transcripts.titles import titles_of

PAGE_SIZE = 50
CELLS = 8
MAX_COLUMNS = 6
_SAMPLED_FOR_KEYS = 10
_QUICK_KEYS = 6


class Cursor(forms.Form):
    """The episode that a page comes after or before, so that it stays put while a live run adds more."""

    after = forms.UUIDField(required=False)
    before = forms.UUIDField(required=False)


@require_GET
def run_episodes(request: UserRequest, run_id: UUID) -> HttpResponse:
    run = find_run(request, run_id)
    context = page_context(run, "episodes") | _listing(request, run.project, run.episodes.all(), "run")
    return render(request, "transcripts/run_episodes.html", context)


@require_GET
def project_episodes(request: UserRequest, project_id: UUID | None = None) -> HttpResponse:
    project = find_project(request.user, project_id)
    context = {"project": project} | _listing(request, project, project.episodes.all(), "project")
    return render(request, "transcripts/project_episodes.html", context)


@require_POST
def save_filter(request: UserRequest, project_id: UUID) -> HttpResponse:
    project = find_project(request.user, project_id, Role.REVIEWER)
    actions.save_filter(project, request.user, request.POST.get("name", ""), _posted_filter(request).query)
    return HttpResponseClientRefresh()


@require_POST
def save_demonstrations(request: UserRequest, project_id: UUID) -> HttpResponse:
    """Save the ticked episodes, or else all that the filter matches, as a dataset for a warm-up."""
    project = find_project(request.user, project_id, Role.LAUNCHER)
    try:
        ticked, runs = ([UUID(text) for text in request.POST.getlist(key)] for key in ("episode", "run"))
    except ValueError as error:
        raise Refusal("An id in this request is not valid.") from error
    scope = project.episodes.filter(run__in=runs) if runs else project.episodes.all()
    ids = (
        list(scope.filter(uuid__in=ticked).values_list("id", flat=True))
        if ticked
        else _posted_filter(request).ids(scope, MAX_DEMONSTRATIONS + 1)
    )
    dataset = datasets.save_demonstrations(project, request.user, ids)
    context = {"project": project, "dataset": dataset, "left_out": len(ids) - dataset.rows}
    return render(request, "transcripts/listing.html#saved", context)


@require_POST
def save_groups(request: UserRequest, run_id: UUID) -> HttpResponse:
    """Save the whole groups of the matching episodes as a dataset."""
    run = find_run(request, run_id, Role.LAUNCHER)
    ids = _posted_filter(request).ids(run.episodes.all(), MAX_GROUPED_EPISODES + 1)
    context = {
        "project": run.project,
        "dataset": datasets.save_groups(run, request.user, ids, hidden_groups(request.user)),
    }
    return render(request, "transcripts/listing.html#saved_groups", context)


@require_POST
def delete_filter(request: UserRequest, filter_id: UUID) -> HttpResponse:
    actions.delete_filter(
        find(SavedFilter.objects.all(), request.user, Role.REVIEWER, id=filter_id), request.user
    )
    return HttpResponseClientRefresh()


def _posted_filter(request: UserRequest) -> EpisodeFilter:
    form = EpisodeFilter(QueryDict(request.POST.get("query", "")))
    if not form.is_valid():
        raise Refusal("This filter has an error, so nothing was saved.")
    return form


def _listing(request: UserRequest, project: Project, scope: QuerySet[Episode], within: str) -> dict[str, Any]:
    form = EpisodeFilter(request.GET, auto_id="filter-%s")
    labels = [("", "Any or none"), ("any", "Any"), ("none", "None"), *label_choices(project)]
    context = {"form": form, "saved_filters": project.saved_filters.all(), "labels": labels}
    context["detectors"] = plugins.names("detector")
    if not form.is_valid():
        return context
    scope = without_hidden(scope, request.user)
    newest = form.newest_ids(scope, COUNT_LIMIT + 1)
    columns = list(dict.fromkeys(filter(is_metadata_key, request.GET.getlist("column"))))[:MAX_COLUMNS]
    known = metadata_keys(newest[:_SAMPLED_FOR_KEYS])
    metadata = dict.fromkeys([*filter(is_metadata_key, form.chosen), *columns, *known])
    totals = with_ids(Episode.objects.all(), newest[:PAGE_SIZE]).values_list("score_totals", flat=True)
    scores = sorted({name for one in totals for name in one})
    context |= {
        "count": f"{COUNT_LIMIT:,}+" if len(newest) > COUNT_LIMIT else f"{len(newest):,}",
        "matches": bool(newest),
        "within": within,
        "formats": (("jsonl", "JSONL"), ("parquet", "Parquet"), ("chat", "Chat")),
        "metadata": [(key, form.chosen.get(key, ""), key in columns) for key in metadata],
        "metadata_in_use": any(map(is_metadata_key, form.chosen)),
        "scores": scores,
        "quick_keys": KEYS[:_QUICK_KEYS],
        "other_keys": [*KEYS[_QUICK_KEYS:], *(f"score.{name}" for name in scores), *metadata],
        "joined": Definition(form.chosen["also"]).terms if "also" in form.chosen else "",
    }
    if by := request.GET.get("by"):
        return context | breakdown_context(request, scope, form, by)
    ids, has_previous, has_next = _page(request, form, scope, newest)
    reveal_shown(ids, request.user)
    runs = Prefetch("run", Run.objects.only("name", "kind"))
    rows = with_prompts(with_ids(Episode.objects.prefetch_related(runs), ids)).in_bulk()
    strips = strips_of([rows[one] for one in ids if one in rows], CELLS)
    values = metadata_columns(ids, columns)
    titles = titles_of([getattr(strip.episode, "prompt", None) or "" for strip in strips])
    for strip, title in zip(strips, titles, strict=True):
        strip.title, strip.columns = title, values.get(strip.episode.id, [])
    found = snippets(ids, form.chosen["q"]) if "q" in form.chosen else {}
    return context | {
        "rows": [(strip, found.get(strip.episode.id)) for strip in strips],
        "columns": [(key, key.rpartition(".")[2]) for key in columns],
        "has_bars": any(strip.bar_turns for strip in strips),
        "keep": f"?in={within}&{form.query}".rstrip("&"),
        "previous": strips[0].episode.uuid if has_previous and strips else None,
        "next": strips[-1].episode.uuid if has_next and strips else None,
        "tools": sorted({tool for strip in strips for tool in strip.episode.tools_called if tool}),
    }


def _page(
    request: UserRequest, form: EpisodeFilter, scope: QuerySet[Episode], newest: list[int]
) -> tuple[list[int], bool, bool]:
    """Return a page's ids, and whether there are more before and after it."""
    cursor = Cursor(request.GET)
    cursor.is_valid()
    uuid = cursor.cleaned_data.get("after") or cursor.cleaned_data.get("before")
    neighbour = scope.filter(uuid=uuid).first() if uuid else None
    backwards = not cursor.cleaned_data.get("after")
    ids = form.ids(scope, PAGE_SIZE + 1, neighbour, backwards=backwards) if neighbour else []
    if neighbour and not backwards:
        return ids[:PAGE_SIZE], True, len(ids) > PAGE_SIZE
    if len(ids) > PAGE_SIZE:
        return ids[:PAGE_SIZE][::-1], True, True
    first = newest
    if form.chosen.keys() & {"sort", "order"}:
        first = form.in_order(newest) if len(newest) <= COUNT_LIMIT else form.ids(scope, PAGE_SIZE + 1)
    return first[:PAGE_SIZE], False, len(first) > PAGE_SIZE
