"""Conversations that were saved as the model's own text, with bare lines for roles."""

import re
from collections.abc import Iterator
from itertools import pairwise
from typing import Any

from rollouts.episode import Episode
from rollouts.formats import Json
from rollouts.formats.chat import episode_of

_ROLE = re.compile(r"(?:\A|\n|(?<=>))(system|user|assistant|tool)\n")
_JOINED_ROLE = re.compile(r"(?<![ \t])(user|tool)\n")
_CHAT_ML = re.compile(r"<\|im_start\|>|<\|im_end\|>\n?")


def episode_in_text(prompt: str, completion: str, **fields: Any) -> Episode:
    """A completion is split into turns only if its prompt shows that the chat template writes role lines."""
    before, opening = _by_role(prompt)
    if before.strip() or not opening or opening[-1]["role"] != "assistant":
        turns = [{"role": "assistant", "content": completion}]
        return episode_of(turns, [{"role": "user", "content": prompt}], **fields)
    first, later = _by_role(opening.pop()["content"] + completion)
    return episode_of(_parted([{"role": "assistant", "content": first}, *later]), opening, **fields)


def _by_role(text: str) -> tuple[str, list[Json]]:
    """What comes before the first role line, and then the messages."""
    plain = _CHAT_ML.sub(lambda mark: "\n" if "start" in mark[0] else "", text)
    first, *rest = _ROLE.split(plain)
    return first, [{"role": role, "content": said} for role, said in zip(rest[::2], rest[1::2], strict=True)]


def _parted(messages: list[Json]) -> Iterator[Json]:
    """A reply's role line may be joined to the model's last word, once the token between them is dropped.

    A word can end like that too, so it is looked for only where the assistant would speak twice running.
    """
    for message, following in pairwise(messages):
        text, twice = message["content"], message["role"] == following["role"] == "assistant"
        if found := list(_JOINED_ROLE.finditer(text)) if twice else []:
            role = min(found, key=lambda one: text[one.start() - 1 : one.start()].isalpha())
            yield {"role": "assistant", "content": text[: role.start()]}
            yield {"role": role[1], "content": text[role.end() :]}
        else:
            yield message
    yield messages[-1]
