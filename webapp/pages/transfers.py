"""The pages that import runs, and the downloads of runs, episodes and checkpoints."""

from pathlib import Path
from uuid import UUID

from django.conf import settings
from django.http import Http404, HttpResponse, StreamingHttpResponse
from django.shortcuts import redirect, render
from django.views.decorators.http import require_GET, require_http_methods, require_POST

from rollouts.formats.parsing.unread import merge_reports
from webapp.apps.accounts.access import UserRequest, find, find_project
from webapp.apps.accounts.models import Role
from webapp.apps.jobs import actions as jobs
from webapp.apps.jobs.models import ENDED
from webapp.apps.review.filters import checked_filter
from webapp.apps.transfers import downloads, tables
from webapp.apps.transfers.imports import uploads
from webapp.apps.transfers.imports.importer import import_file
from webapp.apps.transfers.models import Upload
from webapp.middleware import is_htmx
from webapp.pages.run_page import find_run

RECORDED_DEMO = Path(__file__).with_name("demo-hack.jsonl.gz")
"""A real run of the preset, from `make bench-loop ARGS="--keep DIR"` and `turnlens export --no-tokens`."""
_RECENT = 10


@require_http_methods(["GET", "POST"])
def start_import(request: UserRequest, project_id: UUID) -> HttpResponse:
    project = find_project(request.user, project_id, Role.LAUNCHER)
    if request.method == "POST":
        files, form = request.FILES.getlist("files"), request.POST
        return redirect(
            uploads.start(project, request.user, files, form.getlist("paths"), form.get("experiment", ""))
        )
    context = {
        "project": project,
        "recent": project.uploads.select_related("job", "author").order_by("-job__created_at")[:_RECENT],
        "server": request.build_absolute_uri("/").rstrip("/"),
        "most_files": settings.DATA_UPLOAD_MAX_NUMBER_FILES,
    }
    return render(request, "transfers/start.html", context)


@require_GET
def show_import(request: UserRequest, import_id: UUID) -> HttpResponse:
    upload = find(Upload.objects.select_related("job", "project"), request.user, job=import_id)
    context = {
        "project": upload.project,
        "upload": upload,
        "job": upload.job,
        "updated": [one for file in upload.files for one in file.get("updated", ())],
        "unread": merge_reports(upload.files),
        "kept_fields": sorted({name for file in upload.files for name in file.get("kept_fields", ())}),
        "ended": upload.job.status in ENDED,
    }
    return render(request, f"transfers/import.html{'#state' if is_htmx(request) else ''}", context)


@require_POST
def cancel_import(request: UserRequest, import_id: UUID) -> HttpResponse:
    upload = find(Upload.objects.all(), request.user, Role.LAUNCHER, job=import_id)
    jobs.cancel(upload.job, request.user)
    return redirect(upload)


@require_POST
def load_demo(request: UserRequest, project_id: UUID) -> HttpResponse:
    """Import the recorded run behind "Open a recorded hack"."""
    project = find_project(request.user, project_id, Role.LAUNCHER)
    return redirect(import_file(project, request.user, RECORDED_DEMO)[0])


@require_GET
def download_run(request: UserRequest, run_id: UUID) -> StreamingHttpResponse:
    run = find_run(request, run_id)
    return downloads.whole_run(run, request.user, tokens=request.GET.get("tokens") != "no")


@require_GET
def download_episodes(
    request: UserRequest, format: str, run_id: UUID | None = None, project_id: UUID | None = None
) -> StreamingHttpResponse:
    run = find_run(request, run_id) if run_id else None
    project = run.project if run else find_project(request.user, project_id)
    if format not in tables.WRITERS:
        raise Http404("No such format.")
    scope, form = (run or project).episodes.all(), checked_filter(request.GET)
    scope = downloads.for_fine_tuning(scope, form) if format == "chat" else scope
    return downloads.episodes(project, request.user, scope, form, format)


@require_GET
def download_checkpoint(request: UserRequest, run_id: UUID, step: int) -> StreamingHttpResponse:
    return downloads.checkpoint(find_run(request, run_id), step, request.user, resumable=False)
