"""The files that pages and the API hand out: a whole run, a list of episodes, and a checkpoint."""

import io
import tarfile
from array import array
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, suppress

from django.db.models import QuerySet
from django.http import Http404, StreamingHttpResponse
from django.shortcuts import get_object_or_404
from django.utils.text import slugify

from rollouts.common.masking import mask_json
from trainer.process.manifest import MANIFEST, OPTIMIZER, REFERENCE
from webapp.apps.accounts.models import Project, User
from webapp.apps.audit.models import record
from webapp.apps.review.blinding import check_not_hidden, reveal_shown, without_hidden
from webapp.apps.review.filters import EpisodeFilter
from webapp.apps.runs.actions import audit_run
from webapp.apps.runs.checkpoints import key_of
from webapp.apps.runs.models import Checkpoint, Run
from webapp.apps.transcripts.models import Episode, Split
from webapp.apps.transfers import tables
from webapp.apps.transfers.run_file.export import export_run, file_name
from webapp.common.storage import storage
from webapp.common.streaming import attachment

_CHUNK = 2**20
_IDS_AT_ONCE = 100_000


def whole_run(run: Run, user: User, *, tokens: bool) -> StreamingHttpResponse:
    check_not_hidden(user, run=run)
    reveal_shown(run.episodes.all(), user)
    audit_run(run, user, "exported")
    return attachment(export_run(run, tokens=tokens), file_name(run), "application/gzip")


def episodes(
    project: Project, user: User, scope: QuerySet[Episode], form: EpisodeFilter, format: str
) -> StreamingHttpResponse:
    """Download episodes in the list's order. One that is still being played is left out."""
    ids, writer = _ids(form, without_hidden(scope.exclude(stop_reason=""), user)), tables.WRITERS[format]
    record(project.id, user, "exported", f"{len(ids):,} episodes", detail=f"{format} {form.query}".strip())
    return attachment(writer.write(tables.episodes_in(ids)), writer.file_name, writer.content_type)


def for_fine_tuning(scope: QuerySet[Episode], form: EpisodeFilter) -> QuerySet[Episode]:
    """Leave out held-out episodes, which would leak into a training, unless the list has no others."""
    training = scope.exclude(split=Split.EVAL)
    return training if form.newest_ids(training, 1) else scope


def _ids(form: EpisodeFilter, scope: QuerySet[Episode]) -> Sequence[int]:
    """Return the matching ids as an array. A million take 8 MB so, and ten times that as rows."""
    ids, last = array("q"), None
    while page := form.ids(scope, _IDS_AT_ONCE, last):
        ids.extend(page)
        if len(page) < _IDS_AT_ONCE:
            break
        last = get_object_or_404(scope, id=page[-1])
    return ids


def checkpoint(run: Run, step: int, user: User, *, resumable: bool) -> StreamingHttpResponse:
    """Download a checkpoint as a tar file. Only a `resumable` one has the optimizer and the reference."""
    saved = get_object_or_404(run.checkpoints.all(), step=step)
    if not (sizes := storage().sizes(key_of(saved))):
        raise Http404("Its files are gone.")
    wanted = {path: size for path, size in sizes.items() if resumable or path not in (OPTIMIZER, REFERENCE)}
    name = f"{slugify(run.name) or 'run'}-step-{step}"
    audit_run(run, user, "exported", f"the checkpoint of step {step}")
    return attachment(_tar(saved, wanted, name), f"{name}.tar", "application/x-tar")


def _tar(saved: Checkpoint, sizes: dict[str, int], name: str) -> Iterator[bytes]:
    """Stream files as a tar. All are opened first, since the run may delete an old checkpoint meanwhile."""
    with ExitStack() as stack:
        files = {path: stack.enter_context(storage().open(f"{key_of(saved)}/{path}")) for path in sizes}
        if MANIFEST in files:  # it holds the run's config
            manifest = files[MANIFEST].read()
            with suppress(ValueError):
                manifest = mask_json(manifest)
            files[MANIFEST], sizes = io.BytesIO(manifest), sizes | {MANIFEST: len(manifest)}
        for path, file in files.items():
            member = tarfile.TarInfo(f"{name}/{path}")
            member.size, member.mtime = sizes[path], int(saved.created_at.timestamp())
            yield member.tobuf()
            while chunk := file.read(_CHUNK):
                yield chunk
            if padding := -member.size % tarfile.BLOCKSIZE:
                yield bytes(padding)
    yield bytes(2 * tarfile.BLOCKSIZE)
