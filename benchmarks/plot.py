"""Curves by step, as an SVG for the docs: a thin line for each seed, and a thick one for their mean."""

import math
from collections.abc import Iterator
from statistics import fmean

Series = dict[str, list[list[float]]]

_COLOURS = ("#0072b2", "#e69f00", "#009e73", "#cc79a7")
_WIDTH, _HEIGHT, _MARGIN = 260, 180, 40


def draw(panels: dict[str, Series]) -> str:
    width, height = len(panels) * (_WIDTH + _MARGIN) + _MARGIN // 2, _HEIGHT + 2 * _MARGIN + 12
    parts = [
        f'<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 {width} {height}" font-family="sans-serif" '
        'font-size="11"><rect width="100%" height="100%" fill="white"/>'
    ]
    for index, (title, series) in enumerate(panels.items()):
        left = _MARGIN + index * (_WIDTH + _MARGIN)
        parts += [f'<g transform="translate({left} 28)">', *_panel(title, series), "</g>"]
    for index, name in enumerate(next(iter(panels.values()))):
        place = f'x="{_MARGIN + 90 * index}" y="{height - 10}"'
        parts.append(f'<text {place}><tspan fill="{_COLOURS[index]}">■</tspan> {name}</text>')
    return "\n".join([*parts, "</svg>\n"])


def _panel(title: str, series: Series) -> Iterator[str]:
    curves = [curve for seeds in series.values() for curve in seeds]
    top, steps = math.ceil(max(map(max, curves))), len(curves[0])
    yield f'<text y="-10" font-weight="bold">{title}</text>'
    for share in (0, 0.5, 1):
        y = _HEIGHT * (1 - share)
        yield f'<path d="M0 {y}H{_WIDTH}" stroke="#ddd"/>'
        yield f'<text x="-5" y="{y + 4}" text-anchor="end">{top * share:g}</text>'
    yield f'<text y="{_HEIGHT + 16}">step 1</text>'
    yield f'<text x="{_WIDTH}" y="{_HEIGHT + 16}" text-anchor="end">{steps}</text>'
    for colour, seeds in zip(_COLOURS, series.values(), strict=False):
        mean = [fmean(values) for values in zip(*seeds, strict=True)]
        for curve, style in [*((one, 'opacity="0.25"') for one in seeds), (mean, 'stroke-width="2"')]:
            points = (
                f"{_WIDTH * n / (steps - 1):.0f},{_HEIGHT * (1 - v / top):.0f}" for n, v in enumerate(curve)
            )
            yield f'<polyline fill="none" stroke="{colour}" {style} points="{" ".join(points)}"/>'
