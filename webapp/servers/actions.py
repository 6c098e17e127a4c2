import re

from rollouts.errors import Refusal
from trainer import events
from trainer.settings import OWN_SERVER
from webapp.cleaning import clean_text
from webapp.servers.models import Server


def register(name: str, urls: list[str], key: str) -> None:
    """A name that is taken gets the new replicas and key, from each run's next attempt."""
    if name == OWN_SERVER or not re.fullmatch(r"[\w.-]{1,100}", name):
        raise Refusal(f"a server's name is one word of at most 100 characters, other than {OWN_SERVER}")
    Server.objects.update_or_create(name=name, defaults=events.Server.at(urls, key).model_dump())


def forget(name: str) -> None:
    _find(name).delete()


def resolve(name: str) -> events.Server:
    """A name is never taken for a URL."""
    if name in ("", OWN_SERVER):
        return events.Server()
    return events.Server.model_validate(_find(name), from_attributes=True)


def server_names() -> list[str]:
    return list(Server.objects.values_list("name", flat=True))


def _find(name: str) -> Server:
    if server := Server.objects.filter(name=clean_text(name)).first():
        return server
    known = ", ".join(server_names()) or "none"
    raise Refusal(f"unknown server {name!r}; `turnlens server add` registers one (registered: {known})")
