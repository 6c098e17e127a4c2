import hashlib
import secrets
from datetime import timedelta

from django.contrib.auth.hashers import make_password
from django.core import signing
from django.db import transaction
from django.urls import reverse

from webapp.accounts.models import ApiToken, Membership, Project, Role, User

LINK_LIFETIME = timedelta(hours=24)
_LINK_SALT = "turnlens.sign-in"


@transaction.atomic
def local_admin() -> User:
    """The first user, with a project of their own. There is no password: they sign in by link."""
    user, _ = User.objects.get_or_create(
        username="admin", defaults={"password": make_password(None), "is_superuser": True}
    )
    project, _ = Project.objects.get_or_create(is_local=True, defaults={"name": "Local"})
    Membership.objects.get_or_create(project=project, user=user, defaults={"role": Role.ADMIN})
    return user


def sign_in_path(user: User) -> str:
    return reverse("sign-in", args=[signing.dumps(user.pk, salt=_LINK_SALT)])


def user_of_link(signature: str) -> User | None:
    try:
        pk = signing.loads(signature, salt=_LINK_SALT, max_age=LINK_LIFETIME)
    except signing.BadSignature:
        return None
    return User.objects.filter(pk=pk, is_active=True).first()


def create_token(user: User) -> str:
    token = f"tl_{secrets.token_urlsafe(32)}"
    ApiToken.objects.create(user=user, digest=_digest(token))
    return token


def user_of_token(token: str) -> User | None:
    return User.objects.filter(tokens__digest=_digest(token), is_active=True).first()


def _digest(token: str) -> str:
    return hashlib.sha256(token.encode()).hexdigest()
