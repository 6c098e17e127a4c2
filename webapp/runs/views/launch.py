from typing import Any
from uuid import UUID

from django.http import HttpResponse, QueryDict
from django.shortcuts import redirect, render
from django.views.decorators.http import require_http_methods, require_POST

from rollouts import registry
from rollouts.errors import FieldRefusal, Refusal
from trainer import presets
from trainer.config import RunConfig
from webapp.accounts.access import UserRequest, find_project
from webapp.accounts.models import Project, Role
from webapp.datasets.actions import dataset_names, upload
from webapp.home import local_models
from webapp.runs import actions
from webapp.runs.forms import LaunchForm, uploads_of

DEMO = "demo"


@require_http_methods(["GET", "POST"])
def launch(request: UserRequest, project_id: UUID | None = None) -> HttpResponse:
    project = find_project(request.user, project_id, Role.LAUNCHER)
    preset = request.GET.get("preset", DEMO)
    config = RunConfig.parse(_starting_values(preset, request.GET.get("environment")))
    if request.method == "GET":
        return _page(request, project, preset, LaunchForm(config, dataset_names(project)))

    data = request.POST.copy()
    problems = _keep_uploads(request, project, data)
    form = LaunchForm(config, dataset_names(project), data)
    valid = form.is_valid() and not problems
    form.refuse(FieldRefusal(problems))
    if valid:
        try:
            names = {key: form.cleaned_data[key] for key in ("name", "experiment")}
            return redirect(actions.launch(project, request.user, form.values(), stem=preset, **names))
        except FieldRefusal as refusal:
            form.refuse(refusal)
    return _page(request, project, preset, form, status=400)


@require_POST
def start_demo(request: UserRequest, project_id: UUID) -> HttpResponse:
    project = find_project(request.user, project_id, Role.LAUNCHER)
    preset = request.POST.get("preset", DEMO)
    return redirect(
        actions.launch(project, request.user, presets.load(preset), experiment="Demo", stem=preset)
    )


def _starting_values(preset: str, environment: str | None) -> dict[str, Any]:
    values = presets.load(preset)
    other = environment and environment != values["environment"]["name"]
    return values | {"environment": {"name": environment}} if other else values


def _keep_uploads(request: UserRequest, project: Project, data: QueryDict) -> dict[str, str]:
    """Store and select each file first, so that a mistake elsewhere in the form does not lose it."""
    problems = {}
    for key, file in uploads_of(request.FILES):
        try:
            data[key] = upload(project, request.user, file).name
        except Refusal as refusal:
            problems[key] = str(refusal)
    return problems


def _page(
    request: UserRequest, project: Project, preset: str, form: LaunchForm, status: int = 200
) -> HttpResponse:
    form.fields["model.name"].widget.attrs["list"] = "models"
    context = {
        "project": project,
        "form": form,
        "preset": preset,
        "presets": {name: presets.summary(name) for name in presets.names()},
        "environments": registry.names("environment"),
        "models": local_models(),
    }
    return render(request, "runs/launch.html", context, status=status)
