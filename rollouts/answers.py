"""Finding an episode's final answer, and comparing text with the right answers."""

import re
import unicodedata
from collections.abc import Iterable

from rollouts.episode import Episode, Task

ANSWER_TAG = "answer"
_ANSWER = re.compile(rf"<{ANSWER_TAG}>(.*?)</{ANSWER_TAG}>", re.DOTALL)
_ARTICLES = frozenset({"a", "an", "the"})


def final_answer(episode: Episode) -> str | None:
    """The text in the last turn's answer tags. Two answers are none, or listing guesses would pay."""
    if not episode.turns or episode.turns[-1].tool_calls:
        return None
    found = _ANSWER.findall(episode.turns[-1].text)
    return found[0].strip() if len(found) == 1 else None


def right_answers(task: Task) -> list[str]:
    answers = task.grading["answers"]
    return [str(answer) for answer in answers] if isinstance(answers, list) else [str(answers)]


def words(text: str) -> list[str]:
    """The usual question-answering normalisation: no case, punctuation or articles."""
    folded = unicodedata.normalize("NFKC", text).casefold()
    # A typeset dash and a typed hyphen are the same answer, so both become a space.
    spaced = "".join(" " if unicodedata.category(char) == "Pd" else char for char in folded)
    found = "".join(char for char in spaced if unicodedata.category(char)[0] not in "PS").split()
    return [word for word in found if word not in _ARTICLES] or found or folded.split()


def matches(text: str, answers: Iterable[str]) -> bool:
    return words(text) in map(words, answers)


def contained_answer(text: str, answers: Iterable[str]) -> str | None:
    """The longest of the answers that stands in the text as whole words."""
    haystack = f" {' '.join(words(text))} "
    return max((one for one in answers if f" {' '.join(words(one))} " in haystack), key=len, default=None)
