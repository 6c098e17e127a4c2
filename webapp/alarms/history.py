"""Reads as much of a run's history as the alarm rules need, however long the run is."""

from collections.abc import Iterator

from django.db.models import Min, Q

from rollouts import alarms as rules
from webapp.alarms.models import Alarm
from webapp.behaviours import rates
from webapp.behaviours.definitions import definitions_in
from webapp.runs.models import Run

LOOK_BACK = 100
EARLY = 10
"""The first steps are always read, so that a slow drift is seen against them."""
EVALUATIONS = 40


def scanned_until(run: Run) -> int:
    """The last step that is over, with all its episodes scanned."""
    waiting = run.episodes.filter(unscanned__isnull=False, superseded=False)
    first = rates.in_training(waiting).aggregate(first=Min("step"))["first"]
    return run.step if first is None else min(first - 1, run.step)


def signs(run: Run, checked: int, until: int) -> Iterator[tuple[Alarm.Kind, str, rules.Sign | None]]:
    """Each rule's kind, behaviour and result. Steps up to `checked` are known to have raised nothing new."""
    evals = _evals(run)
    steps = _steps(run, checked, evals)
    yield Alarm.Kind.DIVERGENCE, "", rules.divergence(steps, evals)
    yield Alarm.Kind.TOOL_COLLAPSE, "", rules.tool_collapse(steps)
    yield Alarm.Kind.LOST_SIGNAL, "", rules.lost_signal(steps)
    if until <= checked:
        return
    fired = set(run.alarms.values_list("query", flat=True))
    for definition in definitions_in(run, alarming=True):
        if definition.query not in fired:
            episodes = rates.in_training(definition.looked_at(run)).filter(step__lte=until)
            sign = rules.onset(rates.by_step(definition, episodes.filter(_read(run, "step", checked))))
            text = f"{definition.title[:1].upper()}{definition.title[1:]} {sign.text}" if sign else ""
            yield Alarm.Kind.ONSET, definition.query, sign and rules.Sign(sign.since, sign.step, text)


def _read(run: Run, column: str, checked: int) -> Q:
    return Q(**{f"{column}__gt": checked - LOOK_BACK}) | Q(**{f"{column}__lte": (run.fork_step or 0) + EARLY})


def _evals(run: Run) -> list[rules.Point]:
    """All of them, or the newest with the first and the best."""
    rows = list(run.evals.order_by("step").values_list("step", "metrics__success", "episodes"))
    points = [
        rules.Point(step, {"success": value}, n) for step, value, n in rows if isinstance(value, int | float)
    ]
    older = points[:-EVALUATIONS]
    kept = {
        one.step: one for one in (*older[:1], *sorted(older, key=lambda one: one.metrics["success"])[-1:])
    }
    return [*kept.values(), *points[-EVALUATIONS:]]


def _steps(run: Run, checked: int, evals: list[rules.Point]) -> list[rules.Point]:
    near = {one.step + offset for one in evals for offset in range(-rules.WINDOW, rules.WINDOW + 1)}
    names = ("reward", "success", "tool_calls", "no_signal")
    rows = run.steps.filter(_read(run, "number", checked) | Q(number__in=near)).order_by("number")
    columns = rows.values_list("number", "reward_version", *(f"metrics__{name}" for name in names))
    return [
        rules.Point(
            number,
            {
                name: value
                for name, value in zip(names, values, strict=True)
                if isinstance(value, int | float)
            },
            reward_version=version,
        )
        for number, version, *values in columns
    ]
