"""A report as one HTML page, with no scripts and nothing to fetch."""

from __future__ import annotations

import math

from bridge._core.table import escape, html_table
from bridge._port.report import Layer, Report

_STYLE = """
body { font: 15px/1.5 system-ui, sans-serif; max-width: 60rem; margin: 2rem auto; padding: 0 1rem; }
:root { color-scheme: light dark; }
h1 { font-size: 1.4rem; border-left: 6px solid var(--tone); padding-left: .6rem; }
h2 { font-size: 1.1rem; }
table { border-collapse: collapse; width: 100%; }
td, th { border-bottom: 1px solid #8884; padding: .2rem .6rem; overflow-wrap: anywhere; }
pre { white-space: pre-wrap; overflow-wrap: anywhere; background: #8882; padding: .8rem; }
svg { width: 100%; } svg text { font-size: 12px; fill: currentColor; }
"""
_GOOD, _BAD = "#1a7f5a", "#d1432f"
_WIDTH, _HEIGHT, _LEFT, _DECADES = 900, 260, 50, 9


def _plot(layers: list[Layer], tolerance: float) -> str:
    def y(error: float) -> float:
        return 10 + _HEIGHT * min(1, max(0, -math.log10(max(error, 1e-30)) / _DECADES))

    def x(position: int) -> float:
        return _LEFT + (_WIDTH - _LEFT) * (position + 0.5) / len(layers)

    def level(error: float, style: str) -> str:
        return f'<path d="M{_LEFT} {y(error):.1f}H{_WIDTH}" {style}/>'

    parts = []
    for decade in range(0, _DECADES + 1, 3):
        parts += [
            level(10**-decade, 'stroke="#8884"'),
            f'<text y="{y(10**-decade) + 4:.1f}">{10.0**-decade:.0e}</text>',
        ]
    parts.append(level(tolerance, 'stroke="#888" stroke-dasharray="5 4"'))
    parts.append(f'<text x="{_LEFT + 4}" y="{y(tolerance) - 5:.1f}">tolerance</text>')
    points = " ".join(f"{x(i):.1f},{y(layer.error):.1f}" for i, layer in enumerate(layers))
    parts.append(f'<polyline points="{points}" fill="none" stroke="#888"/>')
    for i, layer in enumerate(layers):
        parts.append(
            f'<circle cx="{x(i):.1f}" cy="{y(layer.error):.1f}" r="4.5" '
            f'fill="{_GOOD if layer.error <= tolerance else _BAD}">'
            f"<title>{escape(layer.target)}: {layer.error:.1e}</title></circle>"
        )
    parts.append(
        f'<text x="{_LEFT}" y="{_HEIGHT + 34}">Layers in order of execution. Point at one for its '
        "path.</text>"
    )
    return (
        f'<svg viewBox="0 0 {_WIDTH} {_HEIGHT + 40}" role="img" aria-label="Relative error by '
        f'layer">{"".join(parts)}</svg>'
    )


def as_page(report: Report) -> str:
    body = [f"<h1>{escape(report._headline())}</h1>"]
    if report.first_divergence is not None:
        text = "\n".join(map(escape, str(report.first_divergence).split("\n")))
        body.append(f"<h2>First difference</h2><pre>{text}</pre>")
    for title, remarks in (("Warnings", report.warnings), ("Notes", report.notes)):
        items = "".join(f"<li>{escape(remark)}</li>" for remark in remarks)
        body += [f"<h2>{title}</h2><ul>{items}</ul>"] * bool(remarks)
    if report.layers:
        tolerance = report.checks[0].tolerance if report.checks else 1e-4
        body.append(f"<h2>Relative error by layer</h2>{_plot(report.layers, tolerance)}")
    body += [f"<h2>Checks</h2>{html_table(*report._check_table())}"] * bool(report.checks)
    body += [f"<h2>Layers</h2>{html_table(*report._layer_table())}"] * bool(report.layers)
    return (
        '<!doctype html>\n<html lang="en"><head><meta charset="utf-8">'
        '<meta name="viewport" content="width=device-width, initial-scale=1">'
        f"<title>bridge report</title><style>{_STYLE}</style></head>"
        f'<body style="--tone: {_GOOD if report.ok else _BAD}">\n'
        + "\n".join(body)
        + "\n</body></html>\n"
    )
