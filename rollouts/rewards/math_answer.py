import re
from collections.abc import Iterator

from rollouts.answers import right_answers
from rollouts.episode import Episode, Task
from rollouts.rewards import Grade, Reward

_BOX = re.compile(r"\\boxed\s*\{")
_SPACED_THOUSANDS = re.compile(r"[-−]?\d{1,3}(\s\d{3})+(\.\d+)?")
_EXPONENT = re.compile(r"[-−]?[\d.]+e[-+]?\d+")


class MathAnswerReward(Reward):
    """Pays when the boxed answer equals the right one in value: 0.5 for 1/2, or 1,200 for 1200."""

    def grade(self, task: Task, episode: Episode) -> Iterator[Grade]:
        yield math_answer(task, episode)


def math_answer(task: Task, episode: Episode) -> Grade:
    """Call it on the main thread: math-verify limits its own time with a signal."""
    from math_verify import parse, verify  # takes a second, which listing the rewards should not

    boxed = set(_boxes(episode.turns[-1].text)) if episode.turns else set()
    if len(boxed) != 1:
        return Grade(0, "several different answers" if boxed else "no boxed answer")
    given, right = parse(_as_latex(boxed.pop())), right_answers(task)
    if any(verify(parse(_as_latex(answer)), given) for answer in right):
        return Grade(1, "the right answer")
    return Grade(0, f"expected {right[0]}")


def _as_latex(answer: str) -> str:
    """Left as they are, 1 200 would be read as 1 + 200, and the e of 1.2e3 as Euler's number."""
    answer = re.sub(r"\d", lambda digit: str(int(digit[0])), answer)  # of any script
    if _SPACED_THOUSANDS.fullmatch(answer) or _EXPONENT.fullmatch(answer):
        answer = "".join(answer.split()).upper()
    return rf"\boxed{{{answer}}}"


def _boxes(text: str) -> Iterator[str]:
    for opening in _BOX.finditer(text):
        depth = 1
        for index in range(opening.end(), len(text)):
            depth += (text[index] == "{") - (text[index] == "}")
            if not depth:
                yield text[opening.end() : index].strip()
                break
