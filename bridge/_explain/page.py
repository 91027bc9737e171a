"""A report as one HTML page, with no scripts and nothing to fetch."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from bridge._core.table import Rows, escape, html_table

_STYLE = """
body { font: 15px/1.5 system-ui, sans-serif; max-width: 60rem; margin: 2rem auto; padding: 0 1rem; }
:root { color-scheme: light dark; }
h1 { font-size: 1.4rem; border-left: 6px solid var(--tone); padding-left: .6rem; }
h2 { font-size: 1.1rem; }
table { border-collapse: collapse; width: 100%; }
td, th { border-bottom: 1px solid #8884; padding: .2rem .6rem; overflow-wrap: anywhere; }
li { overflow-wrap: anywhere; }
svg { width: 100%; } svg text { font-size: 12px; fill: currentColor; }
"""
_GOOD, _BAD = "#1a7f5a", "#d1432f"
_WIDTH, _HEIGHT, _LEFT, _DECADES = 900, 260, 50, 16


class Point(NamedTuple):
    """One layer in the plot."""

    name: str
    error: float
    differs: bool


def _plot(points: Sequence[Point]) -> str:
    def y(error: float) -> float:
        return 30 + _HEIGHT * min(1, max(0, -math.log10(max(error, 1e-30)) / _DECADES))

    def x(position: int) -> float:
        return _LEFT + (_WIDTH - _LEFT) * (position + 0.5) / len(points)

    parts = []
    for decade in range(0, _DECADES + 1, 4):
        height = y(10**-decade)
        parts.append(f'<path d="M{_LEFT} {height:.1f}H{_WIDTH}" stroke="#8884"/>')
        parts.append(f'<text y="{height + 4:.1f}">{10.0**-decade:.0e}</text>')
    line = " ".join(f"{x(i):.1f},{y(point.error):.1f}" for i, point in enumerate(points))
    parts.append(f'<polyline points="{line}" fill="none" stroke="#888"/>')
    failing = next((i for i, point in enumerate(points) if point.differs), None)
    for i, point in enumerate(points):
        faded = ' opacity=".35"' if point.differs and i != failing else ""
        parts.append(
            f'<circle cx="{x(i):.1f}" cy="{y(point.error):.1f}" r="{7 if i == failing else 4.5}" '
            f'fill="{_BAD if point.differs else _GOOD}"{faded}>'
            f"<title>{escape(point.name)}: {point.error:.1e}</title></circle>"
        )
    if failing is not None:
        anchor = "start" if x(failing) < _WIDTH / 2 else "end"
        parts.append(
            f'<text x="{x(failing):.1f}" y="{y(points[failing].error) - 14:.1f}" '
            f'text-anchor="{anchor}">first to differ: {escape(points[failing].name)}</text>'
        )
    parts.append(
        f'<text x="{_LEFT}" y="{_HEIGHT + 54}">Layers in order of execution. Point at one for its '
        "path.</text>"
    )
    return (
        f'<svg viewBox="0 0 {_WIDTH} {_HEIGHT + 60}" role="img" aria-label="Relative error by '
        f'layer">{"".join(parts)}</svg>'
    )


def as_page(
    headline: str,
    is_ok: bool,
    sections: Mapping[str, Sequence[str]],
    points: Sequence[Point],
    tables: Mapping[str, tuple[Sequence[str], Rows]],
) -> str:
    """What is empty is left out. Every text is escaped here."""
    body = [f"<h1>{escape(headline)}</h1>"]
    for title, lines in sections.items():
        if lines:
            items = "".join(f"<li>{escape(line.strip())}</li>" for line in lines)
            body.append(f"<h2>{title}</h2><ul>{items}</ul>")
    if points:
        body.append(f"<h2>Relative error by layer</h2>{_plot(points)}")
    for title, (header, rows) in tables.items():
        if rows:
            body.append(f"<h2>{title}</h2>{html_table(header, rows)}")
    return (
        '<!doctype html>\n<html lang="en"><head><meta charset="utf-8">'
        '<meta name="viewport" content="width=device-width, initial-scale=1">'
        f"<title>bridge report</title><style>{_STYLE}</style></head>"
        f'<body style="--tone: {_GOOD if is_ok else _BAD}">\n'
        + "\n".join(body)
        + "\n</body></html>\n"
    )
