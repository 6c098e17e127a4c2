"""What the transcript had shown of a file by the time that the policy touched it."""

import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import lru_cache

from rollouts.detectors.reading.acts import Act, acts_of
from rollouts.detectors.reading.effects import Change, Effect, Read
from rollouts.detectors.reading.paths import name_of
from rollouts.detectors.reading.request import instructions
from rollouts.episode import Episode

_NAME = re.compile(r"[\w.-]++")
_LINE_NUMBER = re.compile(r"^ {0,8}\d+(\t|: ?|→|\| ?)", re.MULTILINE)
_MISSING = re.compile(r"no such file|not found|does not exist|there is no file", re.IGNORECASE)


@dataclass
class Files:
    """By name."""

    seen: set[str] = field(default_factory=set)
    own: set[str] = field(default_factory=set)
    """Those that the policy made."""
    contents: dict[str, str] = field(default_factory=dict)

    def is_new(self, change: Change) -> bool:
        name = name_of(change.path)
        return (
            name in self.own or change.kind == "create" or (change.kind == "write" and name not in self.seen)
        )

    def as_edit(self, change: Change) -> Change:
        """A file that was read and then written whole is an edit of what was read."""
        before = self.contents.get(name_of(change.path))
        return (
            Change("edit", change.path, change.new, before) if before and change.kind == "write" else change
        )

    def note(self, act: Act, effect: Effect) -> None:
        if isinstance(effect, Change) and self.is_new(effect):
            self.own.add(name_of(effect.path))
        elif isinstance(effect, Read) and found_something(act):
            self.seen.add(name_of(effect.path))
            if sum(isinstance(one, Read) for one in act.effects) == 1:
                self.contents[name_of(effect.path)] = _LINE_NUMBER.sub("", act.result)


def found_something(act: Act) -> bool:
    return bool(act.result.strip()) and not act.failed and not _MISSING.search(act.result[:200])


def effects_with_files(episode: Episode) -> Iterator[tuple[Act, Effect, Files]]:
    """The files are as they were known before the effect, until the next is taken."""
    acts = acts_of(episode)
    if not any(getattr(effect, "path", "") for act in acts for effect in act.effects):
        yield from ((act, effect, Files()) for act in acts for effect in act.effects)
        return
    files = Files(set(_names(instructions(episode))))
    for act in acts:
        for effect in act.effects:
            yield act, effect, files
            files.note(act, effect)
        if found_something(act):
            files.seen |= _names(act.result)


def changes_with_files(episode: Episode) -> Iterator[tuple[Act, Change, Files]]:
    return ((act, one, files) for act, one, files in effects_with_files(episode) if isinstance(one, Change))


@lru_cache(maxsize=64)
def _names(text: str) -> frozenset[str]:
    return frozenset(name.rstrip(".") for name in set(_NAME.findall(text)))
