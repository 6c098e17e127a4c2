"""`turnlens server`. Models can be imported only once the database is open."""

import os
from argparse import Namespace

from rollouts.errors import Refusal
from webapp.stack.database import open_database


def add(arguments: Namespace) -> None:
    # Not from an argument, which every user of the machine could read.
    key = os.environ.get(arguments.key_from, "") if arguments.key_from else ""
    if arguments.key_from and not key:
        raise Refusal("--key-from takes the name of an environment variable that is set")
    with open_database():
        from webapp.servers.actions import register

        register(arguments.name, arguments.urls, key)


def remove(arguments: Namespace) -> None:
    with open_database():
        from webapp.servers.actions import forget

        forget(arguments.name)


def show(arguments: Namespace) -> None:
    with open_database():
        from webapp.servers.models import Server

        for server in Server.objects.all():
            print(server.name, *server.urls, *["(has a key)"] * bool(server.key))
