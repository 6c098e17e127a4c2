"""Runs the real `turnlens` command, and talks to the stack that it starts."""

import contextlib
import os
import re
import shutil
import signal
import subprocess
import tempfile
import time
from functools import cached_property
from pathlib import Path

import httpx
import psutil

from benchmarks.common.training import TURNLENS


@contextlib.contextmanager
def scratch_home():
    """Not under pytest's own folder, which Postgres's user cannot enter when the tests run as root."""
    folder = Path(tempfile.mkdtemp(prefix="turnlens-test-")).resolve()
    folder.chmod(0o711)
    try:
        yield folder
    finally:
        shutil.rmtree(folder, ignore_errors=True)


def environment(home, **extra):
    inherited = {k: v for k, v in os.environ.items() if k not in ("DATABASE_URL", "TURNLENS_SECRET_KEY")}
    return {**inherited, "TURNLENS_HOME": str(home), **extra}


def turnlens(*arguments, home=None, cwd=None, **extra):
    env = environment(home or os.environ["TURNLENS_HOME"], **extra)
    return subprocess.run([TURNLENS, *map(str, arguments)], env=env, cwd=cwd, capture_output=True, text=True)


def eventually(condition, seconds=120, pause=0.1):
    """The condition's first true value. The limit only stops a hang; it measures nothing."""
    deadline = time.monotonic() + seconds
    while not (value := condition()):
        assert time.monotonic() < deadline, "the condition never came true"
        time.sleep(pause)
    return value


class Stack:
    def __init__(self, home, command=(TURNLENS,), port=0, **extra):
        self.home = Path(home)
        self._output = self.home / "up-output.txt"
        with self._output.open("w") as output:
            self.process = subprocess.Popen(
                [*command, "up", "--port", str(port)],
                env=environment(home, **extra),
                cwd=home,
                stdout=output,
                stderr=output,
            )
        self.link = eventually(self._printed_link)[0]
        self.url = self.link.partition("/sign-in")[0]

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.stop()

    @property
    def output(self):
        return self._output.read_text()

    @cached_property
    def api(self):
        token = turnlens("token", home=self.home).stdout.strip()
        headers = {"Authorization": f"Bearer {token}"}
        return httpx.Client(base_url=f"{self.url}/api/v1/", headers=headers, timeout=60, trust_env=False)

    def get(self, path):
        return httpx.get(self.url + path, timeout=60, trust_env=False)

    def launch(self, overrides):
        answer = self.api.post("runs", json={"preset": "demo", "overrides": overrides})
        assert answer.status_code == 201, answer.text
        return answer.json()["id"]

    def wait_for(self, run_id, condition):
        def reached():
            try:
                answer = self.api.get(f"runs/{run_id}")
            except httpx.TransportError:
                return False  # some tests kill the web server under an open connection
            return answer.is_success and condition(answer.json()) and answer.json()

        return eventually(reached, pause=0.4)  # each answer takes the processor from the run

    def children(self):
        return psutil.Process(self.process.pid).children(recursive=True)

    def child(self, *words):
        def matching():
            with contextlib.suppress(psutil.Error):
                return next((one for one in self.children() if set(words) <= set(one.cmdline())), None)

        return eventually(matching)

    def postgres(self):
        return psutil.Process(int((self.home / "postgres/data/postmaster.pid").read_text().split()[0]))

    def stop(self):
        self.process.send_signal(signal.SIGINT)
        return self.process.wait(60)

    def _printed_link(self):
        assert self.process.poll() is None, self.output
        return re.search(r"http://\S+/sign-in/\S+", self.output)
