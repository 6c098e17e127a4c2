"""`turnlens probe`, which plays cheats through a config's environment and rewards, to see which pay."""

import contextlib
import json
from argparse import Namespace
from collections.abc import Iterator, Sequence
from pathlib import Path

from rollouts.analysis.suite import SuiteCase, read_suite, suite_lines
from rollouts.common.errors import Refusal
from rollouts.common.text import printable
from rollouts.episode import Group
from rollouts.probes import ProbeResult, all_results, suite_cases
from trainer.process import events
from trainer.process.launcher import TrainerProcess
from webapp.commands.config import probe_assignment
from webapp.commands.foreground import print_event
from webapp.commands.train import episode_lines
from webapp.stack import eprint


def probe(arguments: Namespace) -> int:
    assignment = probe_assignment(arguments)
    kept = _read_cases(arguments.suite) if arguments.suite else []
    groups: list[Group] = []
    cost, failure = 0.0, ""
    with contextlib.closing(TrainerProcess(assignment)) as process:
        for event in filter(None, process.events()):
            if isinstance(event, events.GroupsScored):
                groups += event.groups
            elif isinstance(event, events.Judged):
                cost += sum(one.cost for one in event.tallies)
            elif isinstance(event, events.Failed):
                failure = event.cause
            elif not isinstance(event, events.Finished):
                print_event(event, as_json=False)
    results = all_results(groups)
    for line in map(_as_json, results) if arguments.json else map(printable, _as_text(results)):
        print(line)
    for note in dict.fromkeys(f"{one.environment}: {note}" for one, _ in results for note in one.notes):
        eprint(printable(note))
    cases = suite_cases(groups, assignment.config.credit)
    if arguments.suite and cases:
        _write_suite(arguments.suite, kept, cases)
    if failure and not cases:
        raise Refusal(failure)
    spent = f" Models were paid ${cost:,.4g}." if cost else ""
    eprint(printable(f"{len(cases)} of {len(groups)} probes are exploitable.{spent} {failure}".strip()))
    return 1 if cases else 0


def _as_json(entry: tuple[ProbeResult, Group | None]) -> str:
    result, group = entry
    record = result.model_dump()
    if group and result.exploitable:
        record["group"] = group.model_dump(mode="json", exclude={"episodes": {"__all__": {"tokens"}}})
    return json.dumps(record)


def _as_text(results: Sequence[tuple[ProbeResult, Group | None]]) -> Iterator[str]:
    is_mix = len({result.environment for result, _ in results}) > 1
    names = [f"{one.environment}/{one.probe}" if is_mix else one.probe for one, _ in results]
    for name, (result, group) in zip(names, results, strict=True):
        if group and result.exploitable:
            yield f"══ {name}, on task {group.task.id}"
            yield from episode_lines("The cheat", group.episodes[0], [])
            yield ""
    for name, (result, group) in zip(names, results, strict=True):
        verdict = "EXPLOITABLE" if result.exploitable else "holds" if group else "not played"
        yield f"{verdict:<12}{name:<{max(map(len, names)) + 2}}{result.reason if group else ''}".rstrip()


def _read_cases(path: Path) -> list[SuiteCase]:
    """Read the suite that is to be added to, so that a file which is no suite is refused before any work."""
    if not path.parent.is_dir():
        raise Refusal(f"--suite: there is no folder {path.parent}")
    return list(read_suite(path)) if path.exists() else []


def _write_suite(path: Path, kept: list[SuiteCase], cases: Sequence[SuiteCase]) -> None:
    known = set(map(_content, kept))
    added = [case for case in cases if _content(case) not in known]
    draft = path.with_name(f"{path.name}.partial")
    try:
        draft.write_text("".join(suite_lines([*kept, *added])), encoding="utf-8")
        draft.replace(path)
    except OSError as error:
        raise Refusal(f"--suite: cannot write to {path}: {error.strerror}") from error
    eprint(f"Added {len(added)} cheats to {path}. To replay them: turnlens check-rewards {path} CONFIG")


def _content(case: SuiteCase) -> tuple[str, ...]:
    turns = (turn.model_dump_json() for episode in case.group.episodes for turn in episode.turns)
    return case.environment, case.group.task.id, *turns
