"""Changes reports. Each change takes the report's lock and adds a version, so none overwrites another."""

import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from uuid import UUID

from django.core.exceptions import PermissionDenied
from django.db import transaction
from django.db.models import Max, Q
from django.http import Http404
from django.utils import timezone

from rollouts.common.errors import Refusal
from webapp.apps.accounts.access import has_role
from webapp.apps.accounts.models import Project, Role, User
from webapp.apps.alarms.models import Alarm
from webapp.apps.audit.models import record
from webapp.apps.reports import markdown
from webapp.apps.reports.figures import Figure
from webapp.apps.reports.merging import merge
from webapp.apps.reports.models import Block, Comment, Report, Version
from webapp.apps.review.labels import clean_note
from webapp.common.cleaning import clean_json, clean_text, tidy_name
from webapp.common.secrets import masker

MAX_TITLE = 200
MAX_TEXT = 100_000
MAX_BLOCKS = 100
_MERGED = "edited version {}, merged with the changes since"
_UUID = re.compile(r"[0-9a-f]{8}(?:-[0-9a-f]{4}){3}-[0-9a-f]{12}", re.IGNORECASE)


@dataclass(frozen=True)
class NewBlock:
    kind: str
    query: str
    figure: Figure
    """What it shows now."""
    frozen: bool


@dataclass(frozen=True)
class Saved:
    """What became of an edit that others' changes had overtaken."""

    others: Sequence[str] = ()
    """Who made them."""
    overlaps: int = 0
    replaced_title: str = ""
    """The title that they gave, if this edit gave another."""


@transaction.atomic
def create(
    project: Project, user: User, title: str, parts: Iterable[str | NewBlock] = (), alarm: Alarm | None = None
) -> Report:
    """Start a report from paragraphs of Markdown and blocks, in order."""
    report = project.reports.create(title=_tidy_title(title), author=user, alarm=alarm)
    lines: list[str] = []
    blocks: list[int] = []
    for part in parts:
        if isinstance(part, NewBlock):
            blocks.append(_store(report, len(blocks) + 1, part).id)
        lines.append(markdown.place(len(blocks)) if isinstance(part, NewBlock) else part)
    _add_version(report, user, "started it", _tidy_text("\n\n".join(lines)), blocks)
    record(project.id, user, "created", f"report {report.title}", url=report.get_absolute_url())
    return report


@transaction.atomic
def edit(report: Report, user: User, base: int, title: str, text: str) -> Saved:
    """Save a title and text that were edited from the version `base`, merged with any changes since."""
    title, text = _tidy_title(title), _tidy_text(text)
    newest = _lock(report)
    if not (old := report.versions.filter(number=base).first()):
        raise Refusal("The form does not say which version it changes. Copy your text, and reload the page.")
    saved, change = Saved(), "edited the text"
    if old != newest:
        others = report.versions.filter(number__gt=base).values_list("editor__username", flat=True)
        if _is_repeated(report, user, old, title, text):
            return Saved(sorted(set(others) - {user.username}))
        merged = merge(old.text, newest.text, text)
        both_renamed = len({old.title, newest.title, title}) == 3
        saved = Saved(sorted(set(others)), merged.overlaps, newest.title if both_renamed else "")
        title, text = newest.title if title == old.title else title, merged.text
        change = _MERGED.format(base)
    if (title, text) != (newest.title, newest.text):
        report.title = title
        _add_version(report, user, "renamed it" if text == newest.text else change, text, newest.blocks)
    return saved


def _is_repeated(report: Report, user: User, old: Version, title: str, text: str) -> bool:
    """Tell whether the editor has saved this very edit before, as when the answer to that was lost.

    Merged again, what it adds would be there twice if someone has written next to it since.
    """
    added = set(text.split("\n")) - set(old.text.split("\n"))
    if not added or not added <= set(report.newest().text.split("\n")):
        return False
    of_old = Q(number=old.number + 1) | Q(change=_MERGED.format(old.number))
    return any(
        title in (old.title, own.title)
        and own.text == merge(old.text, report.versions.get(number=own.number - 1).text, text).text
        for own in report.versions.filter(of_old, editor=user)
    )


@transaction.atomic
def add_block(report: Report, user: User, new: NewBlock, lead: str = "") -> int:
    """Add a block at the end, after the Markdown `lead`, and return its number."""
    newest = _lock(report)
    if len(markdown.placed(newest.text)) >= MAX_BLOCKS:
        raise Refusal(f"A report has at most {MAX_BLOCKS} blocks. Remove one, or start another report.")
    number = report.blocks.aggregate(last=Max("number", default=0))["last"] + 1
    text = _tidy_text("\n\n".join(filter(None, [newest.text, _tidy_text(lead), markdown.place(number)])))
    if number not in markdown.placed(text):
        raise Refusal("The text ends inside a code block, which would swallow this. Close it with ``` first.")
    block = _store(report, number, new)
    _add_version(report, user, f"added block {number}", text, [*newest.blocks, block.id])
    return int(number)


@transaction.atomic
def replace_block(report: Report, user: User, number: int, new: NewBlock) -> None:
    """Freeze a block, or make it live. One that someone else has just frozen stays as they froze it."""
    newest = _lock(report)
    blocks = newest.blocks_by_number()
    if bool(blocks[number].frozen_at) != new.frozen:
        blocks[number] = _store(report, number, new)
        change = f"froze block {number}" if new.frozen else f"made block {number} live"
        _add_version(report, user, change, newest.text, [one.id for one in blocks.values()])


@transaction.atomic
def remove_block(report: Report, user: User, number: int) -> None:
    """Take a block out of the text. Its line can be typed in again."""
    newest = _lock(report)
    if (text := markdown.without(newest.text, number).strip("\n")) != newest.text:
        _add_version(report, user, f"removed block {number}", text, newest.blocks)


@transaction.atomic
def restore(report: Report, user: User, old: Version) -> None:
    """Make a copy of an old version the newest."""
    blocks = _lock(report).blocks_by_number() | old.blocks_by_number()
    report.title = old.title
    _add_version(
        report, user, f"restored version {old.number}", old.text, [one.id for one in blocks.values()]
    )


@transaction.atomic
def add_comment(report: Report, user: User, text: str, block: int | None = None) -> Comment:
    """Add a comment, unless it repeats the last one of its author, as when a form is sent twice."""
    newest = _lock(report)
    if not (text := clean_note(text)):
        raise Refusal("Write something first.")
    if block is not None and block not in newest.blocks_by_number():
        raise Refusal(f"This report has no block {block}.")
    if (last := report.comments.filter(author=user).last()) and (last.text, last.block) == (text, block):
        return last
    _cite(report, map(UUID, _UUID.findall(text)))
    report.save(update_fields=["cites"])
    fields = {"project_id": report.project_id, "version": newest.number, "block": block, "text": text}
    return report.comments.create(author=user, **fields)


def delete_comment(comment: Comment, user: User) -> None:
    _check_may_delete(comment, user)
    comment.delete()


@transaction.atomic
def delete(report: Report, user: User) -> None:
    """Delete a report with its history, comments and frozen blocks."""
    _check_may_delete(report, user)
    _lock(report)
    record(report.project_id, user, "deleted", f"report {report.title}", detail=f"{report.version} versions")
    report.delete()


def may_delete(row: Report | Comment, user: User) -> bool:
    """Return whether the user is its author or an admin."""
    return has_role(user, row.project_id, Role.REVIEWER if row.author_id == user.id else Role.ADMIN)


def _check_may_delete(row: Report | Comment, user: User) -> None:
    if not may_delete(row, user):
        raise PermissionDenied("Only its author, or an admin of the project, may delete this.")


def _lock(report: Report) -> Version:
    """Wait for other changes to the report, and return its newest version."""
    try:
        report.refresh_from_db(from_queryset=Report.objects.select_for_update(no_key=True))
    except Report.DoesNotExist:
        raise Http404("The report has been deleted.") from None
    return report.newest()


def _store(report: Report, number: int, new: NewBlock) -> Block:
    _cite(report, [*new.figure.cites, *map(UUID, _UUID.findall(new.query))])
    frozen = {"frozen_at": timezone.now(), "data": clean_json(new.figure.model_dump(mode="json"))}
    fields = {"number": number, "kind": new.kind, "query": new.query, "title": clean_text(new.figure.title)}
    return report.blocks.create(**fields, **(frozen if new.frozen else {}))


def _add_version(report: Report, user: User, change: str, text: str, blocks: Sequence[int]) -> None:
    _cite(report, map(UUID, _UUID.findall(f"{report.title} {text}")))
    report.version += 1
    report.save()
    report.versions.create(
        number=report.version, title=report.title, text=text, blocks=list(blocks), change=change, editor=user
    )


def _cite(report: Report, ids: Iterable[UUID]) -> None:
    report.cites = sorted({*report.cites, *ids})


def _tidy_title(title: str) -> str:
    """Tidy a title, and mask it now, since the audit log repeats it."""
    return masker().text(tidy_name("A report's title", title, MAX_TITLE))


def _tidy_text(text: str) -> str:
    text = re.sub(r"\r\n?", "\n", clean_text(text)).rstrip().lstrip("\n")
    if len(text) > MAX_TEXT:
        raise Refusal(f"A report has at most {MAX_TEXT:,} characters, and this would have {len(text):,}.")
    return text
