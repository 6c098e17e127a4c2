"""Which run was forked from which, and with what changes."""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any
from uuid import UUID

from django.db.models import Q

from rollouts.errors import Refusal
from webapp.controls.state import config_at
from webapp.judges.references import as_references
from webapp.runs.configs import differences
from webapp.runs.models import Run


@dataclass(frozen=True)
class Relative:
    run: Run
    depth: int
    changes: list[tuple[str, list[Any]]]
    """Each setting's value in its parent and in itself."""


def config_to_fork(run: Run, step: int) -> dict[str, Any]:
    """As a launch takes it, with the controls that were in force at that step."""
    if run.kind == Run.Kind.EVALUATION:
        raise Refusal("An evaluation cannot be forked. Fork the run that it evaluates.")
    if run.kind == Run.Kind.TRIAL:
        raise Refusal("A trial cannot be forked. Launch its settings from the form.")
    if not run.can_start_afresh:
        raise Refusal("This run has no Turnlens config, so there is nothing to fork.")
    # An import has its judges' definitions, but this project need not have them as saved judges.
    return as_references(config_at(run, step)) if run.job else dict(run.config)


def family(run: Run) -> list[Relative]:
    """Its first ancestor and all that descend from it, each after its parent. Empty if it is alone."""
    related = run.project.runs.filter(Q(parent__isnull=False) | Q(forks__isnull=False)).distinct()
    related = related.exclude(kind__in=(Run.Kind.TRIAL, Run.Kind.EVALUATION))
    by_id = {one.id: one for one in related.order_by("fork_step", "created_at")}
    forks: dict[UUID | None, list[Run]] = defaultdict(list)
    for one in by_id.values():
        forks[one.parent_id].append(one)

    def descend(one: Run, depth: int) -> Iterator[Relative]:
        before = config_at(by_id[one.parent_id], one.fork_step or 0) if one.parent_id else one.config
        yield Relative(one, depth, differences([before, one.config]))
        for fork in forks[one.id]:
            yield from descend(fork, depth + 1)

    root = by_id.get(run.id)
    while root and root.parent_id:
        root = by_id[root.parent_id]
    return list(descend(root, 0)) if root and forks[root.id] else []
