import json
from typing import Any
from uuid import UUID

from django.core.paginator import Paginator
from django.http import HttpResponse
from django.shortcuts import redirect, render
from django.views.decorators.http import require_GET

from rollouts.credit import CreditSettings
from webapp.accounts.access import UserRequest, find
from webapp.transcripts.arithmetic import arithmetic_of
from webapp.transcripts.diffs import SHOWN_TURNS, diff_episodes
from webapp.transcripts.markup import verbatim
from webapp.transcripts.models import Episode, Group, Task
from webapp.transcripts.strips import stacks_of

LARGEST_GROUP = 1024
GROUPS_PER_PAGE = 20


@require_GET
def group(request: UserRequest, uuid: UUID) -> HttpResponse:
    found = find(Group.objects.select_related("run", "project", "task"), request.user, uuid=uuid)
    stack = stacks_of([found], episodes_each=LARGEST_GROUP, cells_each=12)[0]
    episodes = [strip.episode for strip in stack.strips]
    credit = found.run.config.get("credit")
    context = {
        "group": found,
        "run": found.run,
        "project": found.project,
        "stack": stack,
        "arithmetic": arithmetic_of(episodes, CreditSettings.model_validate(credit) if credit else None),
    }
    return render(
        request, "transcripts/group.html", context | (_diff(request, episodes) if len(episodes) > 1 else {})
    )


@require_GET
def group_of_episode(request: UserRequest, uuid: UUID) -> HttpResponse:
    return redirect(find(Group.objects.all(), request.user, episodes__uuid=uuid))


@require_GET
def task(request: UserRequest, uuid: UUID) -> HttpResponse:
    found = find(Task.objects.select_related("project"), request.user, uuid=uuid)
    groups = (
        found.groups.filter(superseded=False).select_related("run").order_by("-run__created_at", "step", "id")
    )
    page = Paginator(groups, GROUPS_PER_PAGE).get_page(request.GET.get("page"))
    stacks = stacks_of(list(page), episodes_each=16, cells_each=8)
    grading = verbatim(json.dumps(found.grading, ensure_ascii=False)[:20_000])
    context = {"task": found, "project": found.project, "grading": grading, "page": page, "stacks": stacks}
    return render(request, "transcripts/task.html", context)


def _diff(request: UserRequest, ranked: list[Episode]) -> dict[str, Any]:
    """The best against the worst, unless two others are chosen."""
    by_uuid = {str(episode.uuid): episode for episode in ranked}
    pair = by_uuid.get(request.GET.get("a", ""), ranked[0]), by_uuid.get(request.GET.get("b", ""), ranked[-1])
    starts = range(0, max(episode.turn_count for episode in pair), SHOWN_TURNS)
    page = Paginator(starts or [0], 1).get_page(request.GET.get("page"))
    return {
        "pair": [(episode, ranked.index(episode) + 1) for episode in pair],
        "diffs": diff_episodes(*pair, start=page[0]),
        "page": page,
    }
