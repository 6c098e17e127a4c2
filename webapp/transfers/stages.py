"""Keeps the running means of a logged run's steps, and records each step once it is over."""

from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence

from django.db.models import Max, Q

from rollouts.batch import LoggedStep
from rollouts.importing import figures
from webapp.cleaning import clean_json
from webapp.runs.models import Eval, Run, SupersededStep
from webapp.runs.recording import step_row
from webapp.transfers.models import Stage
from webapp.transfers.steps import put_steps

_OVERLAP = 2
"""A step that nobody declares over is over once there are episodes this many steps later."""


def advance(
    run: Run, sums: Mapping[figures.Stage, figures.Sums], steps: Sequence[LoggedStep], *, ending: bool = False
) -> None:
    """Call it under the run's lock."""
    changed = {}
    for (split, step), added in sums.items():
        if step is not None:
            changed[split, step] = _add(_stage(run, split, step), added)
    for logged in steps:
        key = logged.split, logged.step
        stage = changed[key] = changed.get(key) or _stage(run, *key)
        stage.given |= clean_json(logged.metrics)
        stage.seconds, stage.over = logged.seconds or stage.seconds, True
    for stage in changed.values():
        stage.save()
    passed = run.stages.filter(over=False) if ending else run.stages.filter(_passed(run), over=False)
    over = [*(stage for stage in changed.values() if stage.over), *passed]
    passed.update(over=True)
    if over:
        _record(run, over)


def superseded_steps(run: Run) -> list[SupersededStep]:
    """The figures of every step and evaluation that was played again."""
    return list(run.superseded_steps.order_by("step", "id"))


def _stage(run: Run, split: str, step: int) -> Stage:
    return run.stages.filter(split=split, step=step).first() or Stage(run=run, split=split, step=step)


def _add(stage: Stage, added: figures.Sums) -> Stage:
    stage.episodes += added.episodes
    for name, total in added.totals.items():
        key = clean_json(name)
        stage.totals[key] = stage.totals.get(key, 0) + total
        stage.counts[key] = stage.counts.get(key, 0) + added.counts[name]
    return stage


def _passed(run: Run) -> Q:
    training = run.stages.filter(split="train")
    newest = training.aggregate(step=Max("step"))["step"] or 0
    declared = training.filter(over=True).aggregate(step=Max("step"))["step"] or 0
    return Q(step__lt=declared) | Q(step__lte=newest - _OVERLAP)


def _record(run: Run, stages: Sequence[Stage]) -> None:
    steps, evals = [], []
    for stage in sorted(stages, key=lambda stage: stage.step):
        means = figures.Sums(totals=defaultdict(float, stage.totals), counts=Counter(stage.counts)).means
        metrics = means | stage.given
        if stage.split == "train":
            steps.append(step_row(run, stage.step, stage.seconds, metrics))
        else:
            fields = {"episodes": stage.episodes, "seconds": stage.seconds, "metrics": metrics}
            evals.append(Eval(run=run, step=stage.step, **fields))
    put_steps(run, steps, evals, max((step.number for step in steps), default=0))
