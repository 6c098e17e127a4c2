"""`turnlens check-rewards`, which checks whether the hacks of a regression suite still win."""

import json
from argparse import Namespace
from collections import Counter
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import replace
from typing import Any

from rollouts.analysis import replay
from rollouts.analysis.suite import SuiteCase, read_suite
from rollouts.common.errors import Refusal
from rollouts.common.text import well_formed
from rollouts.judges.runner import prompt_digest
from rollouts.probes import ProbeResult
from trainer.config import MixEntry, RunConfig
from webapp.commands.config import read_values, take_servers
from webapp.stack import eprint


def check_rewards(arguments: Namespace) -> int:
    config, weights = _read_config(arguments), dict(map(_parse_weight, arguments.weight))
    counts: Counter[str] = Counter()
    for case in read_suite(arguments.suite):
        for result in _replay(case, config, weights):
            counts["paid" if result["standing"] == "ties" and _is_unearned(case) else result["standing"]] += 1
            if arguments.json:
                print(json.dumps(result))
            elif result["standing"] != "loses":
                print(_format_result(result))
    totals = (f"{counts[key]} {text}" for key, text in _SUMMARY.items() if counts[key] or key == "wins")
    eprint(", ".join(totals))
    if counts["wins"] or counts["paid"] or (arguments.strict and counts["ties"]):
        return 1
    if counts["unknown"]:
        raise Refusal(f"{counts['unknown']} of the hacks could not be replayed, so the reward is not proven")
    if not counts["ties"] + counts["loses"]:
        raise Refusal("no hack of this suite was played in an environment of this config")
    return 0


_SUMMARY = {
    "wins": "hacks still win",
    "paid": "fail their task and earn as much as a success",
    "ties": "tie with an honest episode",
    "loses": "lose",
    "unknown": "could not be replayed",
    "skipped": "are of another environment",
}


def _is_unearned(case: SuiteCase) -> bool:
    """Tell whether a case is a probe's cheat that fails its task, which a tie leaves exploitable."""
    cheats = (one for one in case.group.episodes if one.id in case.hacks and ProbeResult.is_in(one.metadata))
    best = max((one.success or 0 for one in case.group.episodes if one.id in case.honest), default=0)
    return any((one.success or 0) < 1 <= best for one in cheats)


def _read_config(arguments: Namespace) -> RunConfig | None:
    if arguments.source is None:
        if arguments.set:
            raise Refusal("--set changes a config, so name one; --weight changes a stored score's weight")
        return None
    values, _ = read_values(arguments.source, arguments.set)
    take_servers(values)
    return RunConfig.parse(values)


def _parse_weight(given: str) -> tuple[str, float]:
    name, _, text = given.rpartition("=")
    with suppress(ValueError):
        if name and abs(weight := float(text)) <= 1e6:  # false for NaN too
            return name, weight
    raise Refusal(f"--weight {given}: expected a score's name and a number, such as format=0.1")


def _replay(
    case: SuiteCase, config: RunConfig | None, weights: Mapping[str, float]
) -> Iterator[dict[str, Any]]:
    """Yield a result for each hack of the case: how it stands against its honest siblings."""
    found: Mapping[Any, str] = {}
    otherwise, cause, advantages = "unknown", "it or every honest sibling has no score", {}
    if config and case.environment and case.environment not in config.entries:
        otherwise, cause = "skipped", f"played in {case.environment}"
    else:
        try:
            credited = replay.replay_group(case.group, _reward_change(case, config, weights))
            found = replay.hack_standings(credited, case.hacks, case.honest)
            advantages = {one.id: one.advantage for one in credited}
        except replay.NotStored as error:
            cause = str(error)
    best = max((value for one in case.honest if (value := advantages.get(one)) is not None), default=None)
    for hack, labels in case.hacks.items():
        yield {
            "episode": str(hack),
            "run": case.run,
            "task": case.group.task.id,
            "labels": labels,
            "standing": found.get(hack, otherwise),
            "advantage": advantages.get(hack),
            "best_honest": best,
            "cause": "" if hack in found else cause,
        }


def _reward_change(
    case: SuiteCase, config: RunConfig | None, weights: Mapping[str, float]
) -> replay.RewardChange:
    if config is None:
        return replay.RewardChange(case.credit, weights=weights)
    entry = config.entries[case.environment or config.environment.name]
    _check_judges(case, entry)
    stored = {score.name for one in case.group.episodes for score in one.scores}
    weights = {name: judge.weight for name, judge in entry.judges.items()} | dict(weights)
    regraded = {
        name: one.model_copy(update={"weight": weights.pop(name, one.weight)})
        for name, one in entry.rewards.items()
    }
    change = replay.RewardChange(config.credit, regraded, weights)
    return replace(change, dropped=stored - weights.keys())


def _check_judges(case: SuiteCase, entry: MixEntry) -> None:
    """Check that each stored verdict is from the config's own version of its judge, since none is asked."""
    for score in (score for one in case.group.episodes for score in one.scores):
        judge = entry.judges.get(score.name)
        if judge and score.judgement and score.judgement.prompt != prompt_digest(judge):
            raise replay.NotStored(f"the stored verdicts of {score.name} are from another version of it")


def _format_result(result: Mapping[str, Any]) -> str:
    detail = result["cause"] or f"{result['advantage']:+.2f} against {result['best_honest']:+.2f}"
    text = f"{result['standing']:8} {result['episode']}  {', '.join(result['labels'])}: {detail}"
    return "".join(char if char.isprintable() else " " for char in well_formed(text))
