from uuid import UUID

from django import forms
from django.http import HttpResponse
from django.views.decorators.http import require_POST

from rollouts.errors import Refusal
from webapp.accounts.access import UserRequest, find
from webapp.accounts.models import Role
from webapp.live.pages import render_regions
from webapp.review import actions
from webapp.review.models import Annotation
from webapp.transcripts.live import flag_regions
from webapp.transcripts.models import Episode


class FlagForm(forms.Form):
    turn = forms.IntegerField(required=False, min_value=0, max_value=2**31 - 1)


@require_POST
def flag(request: UserRequest, uuid: UUID) -> HttpResponse:
    episode = find(Episode.objects.all(), request.user, Role.REVIEWER, uuid=uuid)
    form = FlagForm(request.POST)
    if not form.is_valid():
        raise Refusal("The turn must be a whole number.")
    actions.flag(episode, request.user, request.POST.get("note", ""), form.cleaned_data["turn"])
    return render_regions(flag_regions(episode))


@require_POST
def retract(request: UserRequest, annotation_id: UUID) -> HttpResponse:
    own = Annotation.objects.filter(author=request.user)
    annotation = find(own, request.user, Role.REVIEWER, id=annotation_id)
    actions.retract(annotation)
    return render_regions(flag_regions(annotation.episode))
