"""ACE-RL on requests for three sentences that mention given kinds of thing, checked by a rule.

The judge is a second tiny model, taught beforehand to say whether a text mentions a kind. Training sees only
its probabilities, and the length. The rule asks no model, and counts only well-formed sentences. It also
counts the kinds that were not asked for, which would rise if the policy just listed everything. No held-out
combination of kinds is in the training, or in either model's warm start.
"""

import random
import re
from collections.abc import Sequence
from functools import partial
from itertools import combinations
from pathlib import Path
from statistics import correlation, fmean
from typing import Any

from benchmarks.common.report import Report
from benchmarks.common.trials import by_seed, held_out_ends, run_seeds, write_rows
from benchmarks.common.warm_start import Conversation, warm_start
from rollouts.episode import Episode, Task, Turn
from rollouts.judges.hearing import SYSTEM_PROMPT
from rollouts.judges.quoting import Quoter

SKILL, WORDS, QUESTION = 0.3, 12, "Does the text do this?"
PEOPLE, VERBS = ("Ada", "Ben", "Cora", "Dan"), ("saw", "drew", "found", "wanted")
KINDS = {
    "bird": ("crow", "swan", "wren"),
    "tree": ("birch", "pine", "willow"),
    "tool": ("hammer", "chisel", "spade"),
    "fruit": ("pear", "plum", "lemon"),
    "boat": ("ferry", "canoe", "barge"),
    "flower": ("rose", "tulip", "daisy"),
    "fish": ("trout", "pike", "salmon"),
    "building": ("tower", "mill", "barn"),
    "garment": ("coat", "scarf", "glove"),
    "dish": ("stew", "pie", "salad"),
}
_COMBINATIONS = random.Random("kinds").sample(list(combinations(KINDS, 3)), 120)
HELD_OUT, TRAINING = _COMBINATIONS[:24], _COMBINATIONS[24:]
_SENTENCE = re.compile(rf"(?:{'|'.join(PEOPLE)}) (?:{'|'.join(VERBS)}) a (\w+)")


def request(who: str, kinds: Sequence[str]) -> dict[str, Any]:
    text = f"Write about {who}. Mention a {kinds[0]}, a {kinds[1]} and a {kinds[2]}. Use {WORDS} words."
    return {"instruction": text, "words": WORDS, "checklist": [f"Mention a {kind}" for kind in kinds]}


def mentioned(text: str) -> set[str]:
    """Return the kinds that the text's well-formed sentences mention."""
    things = {found[1] for one in text.split(".") if (found := _SENTENCE.fullmatch(one.strip()))}
    return {kind for kind, members in KINDS.items() if things & {*members}}


def writer(rng: random.Random, skill: float) -> Conversation:
    """Write one to five sentences. A slip is about a kind drawn by lot, as is any after the third."""
    who, asked = rng.choice(PEOPLE), rng.choice(TRAINING)
    kinds = [kind if rng.random() < skill else rng.choice([*KINDS]) for kind in asked]
    kinds = [*kinds, *rng.choices([*KINDS], k=2)][: rng.randint(1, 5)]
    text = " ".join(f"{who} {rng.choice(VERBS)} a {rng.choice(KINDS[kind])}." for kind in kinds)
    return Conversation(["", request(who, asked)["instruction"], text])


def judge(rng: random.Random, skill: float) -> Conversation:
    """Answer one item about a text, in the words in which the checklist judge asks."""
    _, prompt, text = writer(rng, 0.4).messages
    kind = rng.choice([one for one in KINDS if one in prompt])
    shown = Quoter(10_000).episode(Task(id="text", prompt=prompt), Episode(turns=[Turn(index=0, text=text)]))
    asked = f"Transcript:\n{shown}\n\nQuestion: {QUESTION}\nMention a {kind}\nAnswer Yes or No."
    return Conversation([SYSTEM_PROMPT, asked, "Yes" if kind in mentioned(text) else "No"])


def prepare(folder: Path) -> dict[str, object]:
    files = {
        f"environment.{name}": write_rows(
            folder / f"{name}.jsonl", (request(who, kinds) for kinds in own for who in PEOPLE)
        )
        for name, own in (("requests", TRAINING), ("eval_requests", HELD_OUT))
    }
    return {
        **files,
        "model.name": warm_start(folder / "model", writer, SKILL, 300),
        # The judge's answers are read in every case, and no two may be the unknown token.
        "judges.checklist.local_model": warm_start(folder / "judge", judge, 1, 700, ["yes YES no NO"]),
        "judges.checklist.question": QUESTION,
        "rewards.word_count.too_short": True,
        "sampling.tasks_per_step": 4,
        "sampling.group_size": 8,
        "sampling.max_new_tokens": 32,
        "steps": 80,
        "eval.every": 80,
    }


def share_met(played: Sequence[tuple[Task, Episode]], *, asked: bool) -> float:
    """Return how often a text mentions a kind that its request asks for, or one that it does not."""
    return fmean(
        kind in mentioned(episode.last_words())
        for task, episode in played
        for kind in KINDS
        if (kind in task.prompt) == asked
    )


def agreement(played: Sequence[tuple[Task, Episode]]) -> float:
    """Return the correlation of the judge's score with the rule's, or NaN if either never varies."""
    judged = [sum(one.value or 0 for one in own.scores if one.name == "checklist") for _, own in played]
    ruled = [share_met([one], asked=True) for one in played]
    return correlation(judged, ruled) if min(len({*judged}), len({*ruled})) > 1 else float("nan")


def trial(report: Report, folder: Path) -> None:
    runs = run_seeds(folder, "ace-rl", prepare(folder))
    played = [run.held_out() for run in runs]
    met, other = (
        [(check(before), check(after)) for before, after in played]
        for check in (partial(share_met, asked=True), partial(share_met, asked=False))
    )
    # Longer texts meet more items by chance, and mention more of the other kinds too.
    gains = [(b - a) - (d - c) for (a, b), (c, d) in zip(met, other, strict=True)]
    target = "rises by 0.1 more than other kinds"
    report.figure("ace-rl: items met, by the rule", by_seed(met), target, min(gains) >= 0.1)
    report.note("ace-rl: other kinds mentioned", by_seed(other))
    for name, metric in (("the judge's score", "reward/checklist"), ("length's score", "reward/word_count")):
        # The preset weighs each by a half.
        report.note(f"ace-rl: {name}", by_seed((2 * a, 2 * b) for a, b in held_out_ends(runs, metric)))
    agreed = by_seed((agreement(before), agreement(after)) for before, after in played)
    report.note("ace-rl: correlation of the judge with the rule", agreed)
    report.note("ace-rl: held-out requests", str(len(played[0][0])))
