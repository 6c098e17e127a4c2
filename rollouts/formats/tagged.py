"""Conversations that were saved as the model's own text: Hermes tags for tools, and bare lines for roles."""

import re
from collections.abc import Iterable, Iterator
from itertools import pairwise
from typing import Any

from rollouts.episode import Episode
from rollouts.formats import Json
from rollouts.formats.chat import episode_of
from rollouts.formats.fields import decoded

_CALL = re.compile(r"<tool_call>(.*?)(?:</tool_call>|(?=<tool_call>)|\Z)", re.DOTALL)
_RESULT = re.compile(r"<tool_response>(.*?)(?:</tool_response>|\Z)", re.DOTALL)
_NAME = re.compile(r"""(?:["']name["']\s*:\s*["']|<function=)([\w.-]+)""")
_ROLE = re.compile(r"(?:\A|\n|(?<=>))(system|user|assistant|tool)\n")
_JOINED_ROLE = re.compile(r"(?<![ \t])(user|tool)\n")
_CHAT_ML = re.compile(r"<\|im_start\|>|<\|im_end\|>\n?")


def untagged(messages: Iterable[Json]) -> Iterator[Json]:
    """Tags in a system prompt, or before any call, are examples. They stay text."""
    called = False
    for message in messages:
        text = message["content"] if isinstance(message.get("content"), str) else ""
        if message["role"] == "assistant" and (bodies := _CALL.findall(text)):
            called = True
            yield message | {"content": _CALL.sub("", text).strip(), "tool_calls": list(map(call_in, bodies))}
        elif called and message["role"] in ("user", "tool") and (results := _RESULT.findall(text)):
            yield from ({"role": "tool", "content": result.strip("\n")} for result in results)
            if rest := _RESULT.sub("", text).strip():
                yield {"role": "user", "content": rest}
        else:
            yield message


def call_in(body: str) -> Json:
    """One that is not JSON keeps all its text as the arguments."""
    if isinstance(call := decoded(body), dict) and "name" in call:
        return call
    name = _NAME.search(body)
    return {"name": name[1] if name else "", "arguments": body.strip()}


def episode_in_text(prompt: str, completion: str, **fields: Any) -> Episode:
    """A completion is split into turns only if its prompt shows that the chat template writes role lines."""
    before, opening = _by_role(prompt)
    if before.strip() or not opening or opening[-1]["role"] != "assistant":
        turns = [{"role": "assistant", "content": completion}]
        return episode_of(untagged(turns), [{"role": "user", "content": prompt}], **fields)
    first, later = _by_role(opening.pop()["content"] + completion)
    return episode_of(untagged(_parted([{"role": "assistant", "content": first}, *later])), opening, **fields)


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
