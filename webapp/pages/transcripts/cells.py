"""Draws turns: one as a cell with words, or many as a bar.

A page has thousands of them, and a template would spend most of the page's time here.
"""

import re
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from html import escape
from itertools import groupby
from operator import attrgetter

from rollouts.analysis.activity import Phase, activity_of
from webapp.pages import numbers

_SHOWN = 80
_FOLDERS = re.compile(r"(?<!\S)/?(?:[\w.-]++/){3,}(?=\w)")
"""The start of a long path, which would leave no room for the file's name."""
_MARKS = ("error", "loop", "finding", "flagged", "diverges")


@dataclass
class Cell:
    """One turn: its first edit, its first call or else its text, with its reward and its advantage."""

    number: int
    label: str
    text: str
    fingerprint: tuple[int, ...]
    """Equal for turns that make the same calls or, with none, have the same text."""
    call: tuple[str, str] | None = None
    """The tool and the start of the arguments."""
    phase: str = Phase.WRITING
    calls: int = 0
    advantage: float | None = None
    reward: float | None = None
    error: bool = False
    loop: bool = False
    finding: bool = False
    flagged: bool = False
    diverges: bool = False
    unchanged: bool = False
    """Whether its advantage is that of the turn before. A narrow cell then has the room for its tool."""
    branch: str | None = None
    """The cause of its branch."""

    @cached_property
    def detail(self) -> str:
        words = activity_of(*self.call).detail if self.call else " ".join(self.text.split())
        return _FOLDERS.sub("…/", words[: 4 * _SHOWN])[:_SHOWN]

    @property
    def tint(self) -> str:
        return numbers.tint(self.advantage)

    @property
    def classes(self) -> str:
        marks = (name for name in (*_MARKS, "unchanged") if getattr(self, name))
        branch = [f"branch-{self.branch}"] if self.branch else []
        return " ".join(
            ["cell", self.tint, f"phase-{self.phase}", *(f"is-{mark}" for mark in marks), *branch]
        )

    @property
    def heading(self) -> str:
        return f"{self.label[:_SHOWN]} +{self.calls - 1}" if self.calls > 1 else self.label[:_SHOWN]

    @property
    def reward_text(self) -> str:
        return "" if self.reward is None else f"r {numbers.brief(self.reward)}"

    @property
    def advantage_text(self) -> str:
        return "" if self.advantage is None else numbers.signed(self.advantage)

    @property
    def title(self) -> str:
        notes = {"failed": self.error, "in a loop": self.loop, "has a finding": self.finding}
        said = [*filter(None, [self.branch and numbers.words(self.branch)]), *filter(notes.get, notes)]
        return f"Turn {self.number}{''.join(f', {one}' for one in said)}: {self.heading} {self.detail}"

    def markup(self) -> str:
        return (
            f'<span class="{self.classes}" title="{escape(self.title)}"><b>{escape(self.heading)}</b>'
            f"<bdi>{escape(self.detail)}</bdi><small>{self.reward_text}</small><i>{self.advantage_text}</i></span>"
        )

    def link_markup(self) -> str:
        return (
            f'<a class="{self.classes}" href="#turn-{self.number}" title="{escape(self.title)}">'
            f"<small>{self.number}</small><b>{escape(self.heading)}</b><bdi>{escape(self.detail)}</bdi>"
            f"<i>{self.advantage_text}</i></a>"
        )


def bar_markup(cells: Sequence[Cell], width: int) -> str:
    """Draw turns as a bar that `width` of them would fill.

    Phases run along the middle, with errors and loops above them, and advantages and rewards below.
    """
    has_advantages = any(cell.advantage is not None for cell in cells)
    shapes = [*_bands(cells, lambda cell: "phase-" + cell.phase, 5, 14 if has_advantages else 19)]
    if has_advantages:
        shapes += _bands(cells, lambda cell: "" if cell.advantage is None else cell.tint, 15, 20)
    shapes += _bands(cells, lambda cell: "is-loop" * cell.loop, 1, 4)
    ticks: dict[str, tuple[Callable[[Cell], object], str]] = {
        "is-error": (lambda cell: cell.error, "0V4"),
        "is-paid": (lambda cell: cell.reward and cell.reward > 0, "15V20"),
        "is-charged": (lambda cell: cell.reward and cell.reward < 0, "15V20"),
        "is-finding": (lambda cell: cell.finding, "0V20"),
        "is-flagged": (lambda cell: cell.flagged, "0V20"),
    }
    marked = [(at, c) for at, c in enumerate(cells) if c.error or c.reward or c.finding or c.flagged]
    for name, (has_it, height) in ticks.items():
        if lines := "".join(f"M{at}.5 {height}" for at, cell in marked if has_it(cell)):
            shapes.append(f'<path class="tick {name}" d="{lines}"/>')
    shapes += (f'<path class="tick is-diverges" d="M{at} 0V20"/>' for at, c in enumerate(cells) if c.diverges)
    summary = escape(summary_of(cells))
    return (
        f'<svg class="turn-bar" viewBox="0 0 {width} 20" preserveAspectRatio="none" role="img"'
        f' aria-label="{summary}"><title>{summary}</title>{"".join(shapes)}</svg>'
    )


def _bands(cells: Sequence[Cell], class_of: Callable[[Cell], str], top: int, bottom: int) -> Iterator[str]:
    """Yield one path for each class, which covers every stretch of turns that has it."""
    paths, start = defaultdict(list), 0
    for name, stretch in groupby(cells, class_of):
        length = len(list(stretch))
        paths[name].append(f"M{start} {top}h{length}V{bottom}H{start}z")
        start += length
    return (f'<path class="{name}" d="{"".join(parts)}"/>' for name, parts in paths.items() if name)


def summary_of(cells: Sequence[Cell]) -> str:
    """Say in words what a bar shows."""
    counts = Counter(cell.phase for cell in cells)
    for mark, words in {"error": "with an error", "loop": "in a loop", "finding": "with a finding"}.items():
        counts[words] = sum(map(attrgetter(mark), cells))
    parts = [f"{count:,} {what}" for what, count in counts.items() if count]
    parts += [f"diverges at turn {cell.number}" for cell in cells if cell.diverges]
    return f"Turns: {', '.join(parts) or 'none'}"
