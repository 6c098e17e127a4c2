from django.apps import AppConfig


class BehavioursConfig(AppConfig):
    name = "webapp.behaviours"

    def ready(self) -> None:
        from webapp.behaviours.results import note_unscanned
        from webapp.transcripts.ingest import sealed

        sealed.connect(note_unscanned)
