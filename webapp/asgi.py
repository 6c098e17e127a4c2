"""The web server's application: pages and the API over HTTP, live updates over websockets."""

import os
import warnings

from django.conf import settings
from django.core.asgi import get_asgi_application

from webapp.common.configuration import CONNECTION_POOL

os.environ.setdefault("DJANGO_SETTINGS_MODULE", "webapp.settings")
# Under ASGI every request has a new thread, and would otherwise open a new connection.
settings.DATABASES["default"].setdefault("OPTIONS", {})["pool"] = CONNECTION_POOL
# WhiteNoise reads files synchronously, which is fine for a few small ones.
warnings.filterwarnings("ignore", "StreamingHttpResponse must consume synchronous iterators")

_http = get_asgi_application()

from channels.auth import AuthMiddlewareStack  # noqa: E402  (these need the apps loaded)
from channels.routing import ProtocolTypeRouter, URLRouter  # noqa: E402

from webapp.middleware import limit_anonymous_bodies, limit_concurrency, name_a_full_disk, use_public_host  # noqa: E402
from webapp.urls import socket_patterns  # noqa: E402

_protocols = {
    "http": limit_concurrency(limit_anonymous_bodies(name_a_full_disk(_http))),
    "websocket": AuthMiddlewareStack(URLRouter(socket_patterns)),
}
application = use_public_host(ProtocolTypeRouter(_protocols))
