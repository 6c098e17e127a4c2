from asgiref.sync import sync_to_async
from django.conf import settings
from django.contrib.auth.decorators import login_not_required
from django.db import DatabaseError
from django.http import HttpRequest, JsonResponse
from django.views.decorators.http import require_safe

from webapp.jobs.models import Worker
from webapp.live.listener import listener


@login_not_required
@require_safe
async def healthz(request: HttpRequest) -> JsonResponse:
    checks = {**await sync_to_async(_database_and_workers)(), "live": await listener.answers()}
    return JsonResponse(checks, status=200 if all(checks.values()) else 503)


def _database_and_workers() -> dict[str, bool]:
    try:
        served = {
            queue for queues in Worker.objects.alive().values_list("queues", flat=True) for queue in queues
        }
    except DatabaseError:
        return {"database": False, "workers": False}
    return {"database": True, "workers": served >= set(settings.EXPECTED_QUEUES)}
