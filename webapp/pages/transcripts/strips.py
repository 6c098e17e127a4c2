"""Strips, which show an episode as one row, and stacks, a group's strips.

A short episode has a cell for each turn, and a long one a bar. Any number take the same few queries.
"""

import re
from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property
from itertools import pairwise

from django.db.models import Case, Count, F, Func, IntegerField, QuerySet, TextField, When, Window
from django.db.models.expressions import RawSQL
from django.db.models.fields.json import KT
from django.db.models.functions import Coalesce, RowNumber
from django.template.defaultfilters import pluralize
from django.utils.safestring import SafeString

from rollouts.analysis.activity import NAMED_FROM, Phase
from rollouts.episode import StopReason
from rollouts.evaluation import TOKENS_WRITTEN
from webapp.apps.behaviours.models import Finding
from webapp.apps.review.consensus import flagged_in_reviews
from webapp.apps.review.models import Annotation
from webapp.apps.transcripts.models import Advantage, Episode, Group, Score, ToolCall, Turn
from webapp.apps.transcripts.search import id_array
from webapp.common.secrets import Head
from webapp.pages import numbers
from webapp.pages.transcripts.cells import Cell, bar_markup
from webapp.pages.transcripts.titles import READ_FOR_TITLE

MAX_TURNS = 2000
"""How many turns a strip shows."""
LOOP = 3
"""How often the same call is made, with no edit between, for it to be marked as a loop."""
_READ = 400
"""How many characters of a turn's text are fetched to find a cell's few words."""
_TAGGED = re.compile(r"<(\w+)>(.*?)</\1>\s*\Z", re.DOTALL)


@dataclass
class Strip:
    """One episode, as a row."""

    episode: Episode
    cells: list[Cell] = field(default_factory=list)
    flags: int = 0
    bar_turns: int = 0
    """If it is drawn as a bar, the number of turns that fill the row."""
    title: str = ""
    columns: list[str | None] = field(default_factory=list)
    """The values of the metadata that a list shows."""
    counted: bool = False
    """Whether it is the attempt that an evaluation counts, among others that its strategy sampled."""

    @cached_property
    def url(self) -> str:
        return self.episode.get_absolute_url()

    def markup(self) -> SafeString:
        if self.bar_turns:
            return SafeString(bar_markup(self.cells, self.bar_turns))
        return SafeString("".join(cell.markup() for cell in self.cells))

    def outline_markup(self) -> SafeString:
        return SafeString("".join(cell.link_markup() for cell in self.cells))

    @property
    def hidden(self) -> int:
        return max(self.episode.turn_count - len(self.cells), 0)

    @property
    def success(self) -> float | None:
        value: float | None = self.episode.score_totals.get("success")
        return value

    @property
    def success_mark(self) -> str:
        return "" if self.success is None else {0.0: "✗", 1.0: "✓"}.get(self.success, "~")

    @property
    def note(self) -> str:
        """The text after the turns: how many a bar has, and any unusual ending."""
        reason, count = self.episode.stop_reason, self.episode.turn_count
        notes = [
            f"{count:,} turn{pluralize(count)}" if self.bar_turns and count else "",
            "" if count else "no turns",
            "" if reason == StopReason.COMPLETED else numbers.words(reason) or "…",
            "counted" if self.counted else "",
            "superseded" if self.episode.superseded else "",
        ]
        return ", ".join(filter(None, notes))


@dataclass
class Stack:
    """A group's strips, the highest advantage first."""

    group: Group
    strips: list[Strip]
    hidden: int = 0

    @property
    def success(self) -> float | None:
        known = [strip.success for strip in self.strips if strip.success is not None]
        return sum(known) / len(known) if known and not self.hidden else None


def strips_of(episodes: Sequence[Episode], cells_each: int) -> list[Strip]:
    """Return a strip for each episode. One with more than `cells_each` turns is a bar."""
    if not episodes:
        return []  # building the queries takes longer than running them
    strips = {episode.id: Strip(episode) for episode in episodes}
    ids = id_array(list(strips))
    cells = _cells(ids, [one.id for one in episodes if one.turn_count <= cells_each])
    for (episode_id, _), cell in cells.items():
        strips[episode_id].cells.append(cell)
    advantages = Advantage.objects.filter(episode__in=ids, turn__lt=MAX_TURNS)
    for episode_id, turn, value in advantages.values_list("episode", "turn", "value"):
        if found := cells.get((episode_id, turn)):
            found.advantage = value
    for place, reward in _rewards(ids).items():
        if found := cells.get(place):
            found.reward = reward
    for place in Finding.objects.flags().filter(episode__in=ids).values_list("episode", "turn"):
        if found := cells.get(place):
            found.finding = True
    flags = Annotation.objects.flags().filter(episode__in=ids)
    for episode_id, flagged_turn in flags.values_list("episode", "turn"):
        strips[episode_id].flags += 1
        if flagged_turn is not None and (found := cells.get((episode_id, flagged_turn))):
            found.flagged = True
    for episode_id in flagged_in_reviews(list(strips)):
        strips[episode_id].flags += 1
    with_paths = {
        one.group_id for one in episodes if one.stop_reason and TOKENS_WRITTEN not in one.score_totals
    }
    for strip in strips.values():
        strip.counted = TOKENS_WRITTEN in strip.episode.score_totals and strip.episode.group_id in with_paths
        _mark_loops(strip.cells)
        # A live episode may have grown since its turns were counted.
        if max(len(strip.cells), strip.episode.turn_count) > cells_each:
            strip.bar_turns = len(strip.cells)
            continue
        for before, cell in pairwise(strip.cells):
            cell.unchanged = cell.advantage is not None and cell.advantage_text == before.advantage_text
    return list(strips.values())


def with_prompts(episodes: QuerySet[Episode]) -> QuerySet[Episode]:
    """Annotate each episode with the start of its `prompt`, for a list that has no groups' headings."""
    prompt = Head(Coalesce("task__prompt", "opening__request"), READ_FOR_TITLE)
    return episodes.annotate(prompt=prompt, task_key=F("task__key")).defer("metadata")


def stacks_of(groups: Sequence[Group], episodes_each: int, cells_each: int) -> list[Stack]:
    """Return a stack for each group, with its best `episodes_each` episodes."""
    order = (F("advantage").desc(nulls_last=True), F("reward").desc(nulls_last=True), F("id").asc())
    ranked = Episode.objects.filter(group__in=groups).defer("metadata")
    ranked = ranked.annotate(
        rank=Window(RowNumber(), partition_by="group", order_by=order),
        group_size=Window(Count("id"), partition_by="group"),
    )
    stacks = {group.id: Stack(group, []) for group in groups}
    episodes = list(ranked.filter(rank__lte=episodes_each).order_by("rank"))
    for episode, strip in zip(episodes, strips_of(episodes, cells_each), strict=True):
        stack = stacks[episode.group_id or 0]
        stack.strips.append(strip)
        stack.hidden = episode.group_size - len(stack.strips)
    for stack in stacks.values():
        _mark_divergence(stack.strips)
        longest = max((strip.bar_turns for strip in stack.strips), default=0)
        for strip in stack.strips:  # on one scale, so that their turns line up
            strip.bar_turns = longest
    return list(stacks.values())


def _cells(ids: RawSQL, with_words: list[int]) -> dict[tuple[int, int], Cell]:
    """Return the cells by episode and turn. A bar has no room for words, so its text is not read."""

    def head(column: str, length: int) -> Head:
        wanted = When(episode__in=id_array(with_words), then=column)
        return Head(Case(wanted, output_field=TextField()), length)

    def digest(column: str) -> Func:
        return Func(column, function="hashtext", output_field=IntegerField())

    turns = Turn.objects.filter(episode__in=ids, index__lt=MAX_TURNS).order_by("index")
    texts = turns.values_list("episode", "index", head("text", _READ), digest("text"), KT("branch__cause"))
    cells = {(episode_id, index): _text_cell(index, *rest) for episode_id, index, *rest in texts}
    calls = ToolCall.objects.filter(episode__in=ids, turn__lt=MAX_TURNS).order_by("position")
    written = head("name", _READ), head("arguments", NAMED_FROM), digest("name"), digest("arguments")
    made = calls.values_list("episode", "turn", head("command", _READ), "phase", "error", *written)
    for episode_id, turn, command, phase, error, name, arguments, *digests in made:
        # A live episode may have grown between the two queries.
        if cell := cells.get((episode_id, turn)):
            if not cell.calls:
                cell.fingerprint = ()
            if not cell.calls or (phase == Phase.EDITING and cell.phase != phase):
                cell.label, cell.phase, cell.call = (
                    command or "malformed",
                    phase,
                    (name or "", arguments or ""),
                )
            cell.calls += 1
            cell.error |= error
            cell.fingerprint += tuple(digests)
    return cells


def _text_cell(index: int, text: str | None, digest: int, branch: str | None) -> Cell:
    tagged = _TAGGED.search(text) if text else None
    label, words = (tagged[1][:20], tagged[2]) if tagged else ("text", text or "")
    return Cell(index + 1, label, words, (digest,), branch=branch)


def _mark_loops(cells: Sequence[Cell]) -> None:
    since_edit: Counter[tuple[int, ...]] = Counter()
    for cell in cells:
        if cell.phase == Phase.EDITING and cell.fingerprint not in since_edit:
            since_edit.clear()
        since_edit[cell.fingerprint] += 1
        cell.loop = since_edit[cell.fingerprint] >= LOOP


def _rewards(ids: RawSQL) -> dict[tuple[int, int], float]:
    scores = Score.objects.current().filter(episode__in=ids, role="reward", status="ok", turn__lt=MAX_TURNS)
    rewards: dict[tuple[int, int], float] = defaultdict(float)
    for episode_id, turn, value, weight in scores.values_list("episode", "turn", "value", "weight"):
        rewards[episode_id, turn or 0] += (value or 0) * weight
    return rewards


def _mark_divergence(strips: Sequence[Strip]) -> None:
    """Mark each strip's first action that differs from the top strip's, and in the top strip the earliest."""
    for strip in strips[1:]:
        pairs = zip(strips[0].cells, strip.cells, strict=False)
        if differing := next((cell for top, cell in pairs if top.fingerprint != cell.fingerprint), None):
            differing.diverges = True
    if marked := [index for strip in strips[1:] for index, cell in enumerate(strip.cells) if cell.diverges]:
        strips[0].cells[min(marked)].diverges = True
