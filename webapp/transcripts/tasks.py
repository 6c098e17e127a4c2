from webapp.celery import app


@app.task(name="transcripts.index")
def index() -> None:
    """A thread of the cpu worker finds by itself what is waiting."""
