from webapp.celery import app
from webapp.jobs.lease import stopping
from webapp.transcripts.search import index_some


@app.task(name="transcripts.index")
def index() -> None:
    """Takes all that is waiting, so the next message makes up for a lost one."""
    while index_some() and not stopping.is_set():
        pass
