"""Opening the database: a home folder, a secret key, a running Postgres and a configured Django.

Whatever uses a model is imported inside a function, since Django is not set up before that.
"""

import contextlib
import os
import secrets
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Literal

import django
import psycopg
from django.db import connections

from rollouts.common.errors import Refusal
from rollouts.common.home import home
from rollouts.common.startup import paused_gc
from webapp.common import configuration
from webapp.common.configuration import read_oidc_apps, read_smtp
from webapp.common.storage import storage
from webapp.stack import eprint, schema
from webapp.stack.binaries import OLDEST_MAJOR
from webapp.stack.postgres import Postgres

SchemaNeed = Literal["unchecked", "current", "migrated"]
"""What a command needs of the tables. The embedded database is migrated whenever they must be current."""


def make_home() -> Path:
    """Create the data folder, with private contents. As root, let Postgres's user pass through it."""
    folder = home()
    try:
        folder.mkdir(mode=0o711 if os.geteuid() == 0 else 0o700, parents=True, exist_ok=True)
        for name in ("logs", "runs", "uploads", "scratch", "datasets", "models"):
            (folder / name).mkdir(mode=0o700, exist_ok=True)
    except OSError as error:
        raise Refusal(f"cannot keep data in {folder}: {error.strerror}. Set TURNLENS_HOME") from error
    return folder


def configure() -> None:
    """Check the environment variables and fill in the missing ones, which children then inherit."""
    configuration.read(os.environ)
    read_smtp(os.environ)
    read_oidc_apps(os.environ)
    storage()
    folder = make_home()
    os.environ["TURNLENS_HOME"] = str(folder)
    os.environ["DJANGO_SETTINGS_MODULE"] = "webapp.settings"
    key = os.environ.get("TURNLENS_SECRET_KEY", "").strip()
    os.environ["TURNLENS_SECRET_KEY"] = key or _secret_key(folder)


@contextlib.contextmanager
def open_database(
    need: SchemaNeed = "current", *, check_storage: bool = False, oldest_postgres: int = OLDEST_MAJOR
) -> Iterator[Postgres | None]:
    """Set Django up on a running database. Yield the embedded server, or None under DATABASE_URL."""
    configure()
    with contextlib.ExitStack() as stack:
        server = None
        if not os.environ.get("DATABASE_URL"):
            server = stack.enter_context(Postgres(home(), oldest_postgres).in_use())
            os.environ["DATABASE_URL"] = server.url
        _check_server(os.environ["DATABASE_URL"])
        stack.callback(connections.close_all)
        with paused_gc():
            django.setup()
            from webapp.apps.operations import site

            if need != "unchecked":
                for typo in configuration.misspelt(os.environ):
                    eprint(typo)
                # A shared database is never upgraded in passing, by whichever machine was updated first.
                if server or need == "migrated":
                    set_up()
                else:
                    schema.check(schema.state())
                    site.check_key()
        if check_storage:
            site.check_storage()
        yield server


def set_up(*, back_up: bool = True, adopt: bool = False) -> None:
    """Create or upgrade the tables. With `adopt`, this process's key and storage become the site's."""
    from webapp.apps.operations import site

    with schema.locked():
        schema.migrate(_back_up_before_upgrade if back_up else lambda: None)
        if adopt or not site.current():
            site.adopt()
    site.check_key()


def _back_up_before_upgrade() -> None:
    from webapp.stack.backups import back_up_before_upgrade

    try:
        back_up_before_upgrade()
    except Refusal as refusal:
        problem = f"the database was not upgraded, since its backup failed: {refusal}"
        raise Refusal(f"{problem}. Mend that, or run `turnlens migrate --no-backup`") from refusal


def _secret_key(folder: Path) -> str:
    """Return the data folder's secret key, which is generated on first use."""
    path = folder / "secret_key"
    if not path.exists():
        # Linked into place, so that two commands started together agree on one key.
        with tempfile.NamedTemporaryFile("w", dir=folder) as draft, contextlib.suppress(FileExistsError):
            print(secrets.token_urlsafe(48), file=draft, flush=True)
            os.link(draft.name, path)
    return path.read_text().strip()


def _check_server(url: str) -> None:
    if not url.startswith(("postgres://", "postgresql://")):
        raise Refusal("DATABASE_URL must look like postgresql://user:password@host/database")
    try:
        with psycopg.connect(url, connect_timeout=10) as probe:
            major = probe.info.server_version // 10_000
    except psycopg.Error as error:
        raise Refusal(f"cannot connect to DATABASE_URL: {str(error).strip().splitlines()[0]}") from error
    if major < OLDEST_MAJOR:
        raise Refusal(f"DATABASE_URL names Postgres {major}; Turnlens needs {OLDEST_MAJOR} or later")
