"""A whole deployment, and the ways in which people and scripts reach it."""

import contextlib
import json
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import httpx
import psutil
from django.conf import settings
from django.db import connections

from benchmarks.common.deployment import Deployment, Service, deployed, free_port, is_alive, until
from benchmarks.common.stack import use_home
from benchmarks.common.training import TURNLENS
from benchmarks.drill.disks import Disk
from webapp.stack.database import open_database

_DISKS = {"postgres": 1500, "storage": 50, "spool": 50, "output": 50, "temp": 50}
"""The folders that can be filled, with their megabytes."""


class Lab:
    """Begins with a web server and a scheduler. Each kind of work adds the workers that it needs."""

    def __init__(self, deployment: Deployment, disks: dict[str, Disk]) -> None:
        from webapp.apps.accounts.credentials import create_token
        from webapp.apps.accounts.members import local_admin
        from webapp.apps.accounts.models import Project

        self.deployment, self.root, self.disks = deployment, deployment.root, disks
        self.url = f"http://127.0.0.1:{(port := free_port())}"
        self.admin, self.project = local_admin(), Project.objects.get(is_local=True)
        self.token = create_token(self.admin)
        self.api = self._client("/api/v1/", Authorization=f"Bearer {self.token}")
        (self.root / "plugins").mkdir(mode=0o700)
        self.web = self.start("web", "web", "--port", str(port), TMPDIR=str(deployment.home("temp")))
        self.scheduler = self.start("scheduler", "scheduler")
        self.workers: dict[str, list[Service]] = {}
        """By queue."""

    def start(self, name: str, *arguments: str, **variables: str) -> Service:
        """Start a command in a data folder of its own, with the plug-ins and models that all share."""
        for shared in ("plugins", "models"):
            (self.deployment.home(name) / shared).symlink_to(self.root / shared)
        return self.deployment.start(name, [TURNLENS, *arguments], **variables)

    def add_workers(self, queue: str, count: int = 1) -> None:
        workers = self.workers.setdefault(queue, [])
        for _ in range(count):
            workers.append(self.start(f"{queue}-{len(workers) + 1}", "worker", queue))

    def need_worker(self, queue: str) -> None:
        if queue not in self.workers:
            self.add_workers(queue)

    def process_of(self, pid: int) -> psutil.Process:
        return next(one.process for one in self.deployment.services.values() if one.process.pid == pid)

    @contextlib.contextmanager
    def away(self, service: Service) -> Iterator[None]:
        """Kill a process, and have it started again only after the block."""
        service.wanted = False
        service.process.kill()
        try:
            yield
        finally:
            service.wanted = True

    def browser(self, name: str) -> httpx.Client:
        """Return an HTTP client that is signed in as a new reviewer."""
        from webapp.apps.accounts.credentials import sign_in_path
        from webapp.apps.accounts.models import User

        user = User.objects.create(username=name)
        self.project.memberships.create(user=user, role="reviewer")
        client = self._client("")
        client.get(sign_in_path(user), follow_redirects=True).raise_for_status()
        client.headers["X-CSRFToken"] = client.cookies[settings.CSRF_COOKIE_NAME]
        return client

    def is_healthy(self) -> bool:
        """Tell whether the web server answers, and the scheduler and every worker have a heartbeat."""
        from webapp.apps.jobs.models import Worker

        beating = set(Worker.objects.alive().values_list("pid", flat=True))
        services = [self.scheduler, *(one for some in self.workers.values() for one in some)]
        if all(one.process.pid in beating and is_alive(one.process) for one in services):
            with contextlib.suppress(httpx.HTTPError):
                return self.api.get(f"{self.url}/livez").is_success
        return False

    def log_lines(self) -> Iterator[dict[str, Any]]:
        """Read the processes' logs. A line that is not JSON counts as an error."""
        for name, service in self.deployment.services.items():
            for line in service.log.read_text().splitlines() if name != "redis" else ():
                yield json.loads(line) if line.startswith("{") else {"level": "ERROR", "message": line}

    def _client(self, path: str, **headers: str) -> httpx.Client:
        return httpx.Client(base_url=self.url + path, headers=headers, timeout=90, trust_env=False)


@contextlib.contextmanager
def running_lab(kept: Path | None, *, redis: bool, small_disks: bool) -> Iterator[Lab]:
    with contextlib.ExitStack() as stack:
        root = stack.enter_context(use_home(kept and kept.resolve()))
        disks = {
            name: stack.enter_context(contextlib.closing(Disk(root / name, megabytes)))
            for name, megabytes in _DISKS.items()
            if small_disks
        }
        deployment = stack.enter_context(deployed(root))
        if redis:
            deployment.start_redis()
        else:
            del deployment.variables["CELERY_BROKER_URL"]
        # torch's threads spin while they wait for each other, which they must when the cores are shared.
        deployment.variables["OMP_NUM_THREADS"] = "1"
        deployment.run("migrate").check_returncode()
        os.environ.update(deployment.variables, TURNLENS_LOG_LEVEL="error")
        with open_database(), deployment.restarting():
            lab = Lab(deployment, disks)
            until(lab.is_healthy, 180, "the deployment to start")
            yield lab
            connections.close_all()
