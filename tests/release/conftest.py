from tests.webapp.conftest import api, project, user  # noqa: F401
