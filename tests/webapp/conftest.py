import pytest

from tests.support.rows import make_member, make_project, make_run
from webapp.accounts.actions import create_token


@pytest.fixture
def project(db):
    return make_project()


@pytest.fixture
def user(project):
    return make_member(project)


@pytest.fixture
def run(project):
    return make_run(project)


@pytest.fixture
def page(client, user):
    client.force_login(user)
    return client


@pytest.fixture
def api(client, user):
    client.defaults["HTTP_AUTHORIZATION"] = f"Bearer {create_token(user)}"
    return client
