"""A run's metrics by step, thinned for drawing. Thinning keeps each block's extremes, so no spike is lost."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import Any

from webapp.runs.models import Run, StepSpan

SPAN_SIZES = (16, 256, 4096)
MAX_BLOCKS = 600
"""About what a chart has pixels for."""

Extremes = dict[str, list[float]]
Point = tuple[int, dict[str, float]]


def close_spans(run: Run, step: int) -> None:
    """Summarise each block that this step completes, from the blocks one size smaller."""
    for smaller, size in zip((1, *SPAN_SIZES), SPAN_SIZES, strict=False):
        if step % size == 0:
            extremes = _merge(block for _, block in _blocks(run, smaller, step - size, step))
            StepSpan.objects.update_or_create(run=run, size=size, last=step, defaults={"extremes": extremes})


def training_curves(run: Run, after: int = 0, until: int | None = None) -> dict[str, Any]:
    """Columns by metric, beside `step`. `block` says how many steps each pair of points stands for."""
    until = run.step if until is None else min(until, run.step)
    sizes = (1, *SPAN_SIZES)
    size = next(
        (size for size in sizes if (until - after) / size <= MAX_BLOCKS * (2 if size == 1 else 1)), sizes[-1]
    )
    points: list[Point] = []
    reached = after - after % size
    # The steps past the last whole block come from ever smaller blocks.
    for one in sizes[sizes.index(size) :: -1]:
        for last, block in _blocks(run, one, reached, until):
            if one > 1:
                points.append((last - one + 1, {name: pair[0] for name, pair in block.items()}))
            points.append((last, {name: pair[-1] for name, pair in block.items()}))
            reached = last
    return {"block": size, **_columns(points)}


def held_out_curves(run: Run) -> dict[str, Any]:
    return _columns(list(run.evaluations.order_by("step").values_list("step", "metrics")))


def _blocks(run: Run, size: int, after: int, until: int) -> list[tuple[int, Extremes]]:
    if size > 1:
        spans = run.spans.filter(size=size, last__gt=after, last__lte=until)
        return list(spans.order_by("last").values_list("last", "extremes"))
    steps = run.steps.filter(number__gt=after, number__lte=until).order_by("number")
    return [
        (
            number,
            {name: [value] for name, value in _with_speed(metrics, seconds).items() if value is not None},
        )
        for number, seconds, metrics in steps.values_list("number", "seconds", "metrics")
    ]


def _with_speed(metrics: dict[str, float], seconds: float) -> dict[str, float]:
    computed = metrics.get("computed_tokens")
    return (
        metrics
        | {"seconds": seconds}
        | ({"tokens_per_second": computed / seconds} if computed and seconds else {})
    )


def _merge(blocks: Iterable[Extremes]) -> Extremes:
    values: Extremes = defaultdict(list)
    for block in blocks:
        for name, found in block.items():
            values[name] += found
    return {name: sorted((min(found), max(found)), key=found.index) for name, found in values.items()}


def _columns(points: Sequence[Point]) -> dict[str, Any]:
    names = sorted({name for _, values in points for name in values})
    columns = {name: [values.get(name) for _, values in points] for name in names}
    return {"step": [step for step, _ in points], "metrics": columns}
