from django.apps import AppConfig


class RunsConfig(AppConfig):
    name = "webapp.runs"

    def ready(self) -> None:
        from webapp.jobs.actions import status_changed
        from webapp.runs.actions import follow_job

        status_changed.connect(follow_job)
