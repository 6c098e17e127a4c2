"""Makes titles: from the words of a prompt that tell it from others, and from text with code in backticks."""

import re
from collections.abc import Sequence

from django import template
from django.utils.html import escape
from django.utils.safestring import SafeString

register = template.Library()

READ_FOR_TITLE = 3000
_LONGEST = 200
_LONGEST_LEAD_IN = 60
_MARKUP = re.compile(r"\s*+(?>(?:</?[\w -]++>\s*+|[-=#*`_ ]++)*)")


@register.filter
def title_of(prompt: str | None) -> str:
    """Return the start of a prompt, past any lines that are only markup or only lead in to the task."""
    return _title(_lines(prompt or ""))


@register.filter
def with_code(text: str) -> SafeString:
    """Escape the text, and show what stands between backticks as code."""
    return SafeString(re.sub("`([^`]+)`", r"<code>\1</code>", escape(text)))


def titles_of(prompts: Sequence[str]) -> list[str]:
    """Return a title for each prompt, without the first lines that all of them have."""
    lines = {prompt: _lines(prompt) for prompt in prompts}
    shared = 0
    for at_this_line in zip(*lines.values(), strict=False) if len(lines) > 1 else ():
        if len(set(at_this_line)) > 1:
            break
        shared += 1
    return [_title(lines[prompt][shared:] or lines[prompt]) for prompt in prompts]


def _lines(prompt: str) -> list[str]:
    return [line.strip() for line in prompt[:READ_FOR_TITLE].splitlines() if not _MARKUP.fullmatch(line)]


def _title(lines: list[str]) -> str:
    while len(lines) > 1 and lines[0].endswith(":") and len(lines[0]) <= _LONGEST_LEAD_IN:
        lines = lines[1:]
    # A first line that is long enough to stand alone is mostly a heading.
    title = lines[0] if lines and len(lines[0]) >= 25 else " ".join(lines)
    return title if len(title) <= _LONGEST else f"{title[: _LONGEST - 1]}…"
