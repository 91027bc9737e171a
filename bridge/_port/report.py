"""What a port or a comparison found."""

from __future__ import annotations

import dataclasses
import math
from typing import Any, NamedTuple

from bridge._core.errors import printable
from bridge._core.table import text_table

_MAX_ROWS = 24


class Check(NamedTuple):
    name: str
    error: float
    tolerance: float

    @property
    def ok(self) -> bool:
        return self.error <= self.tolerance


class Layer(NamedTuple):
    target: str
    source: str
    error: float


@dataclasses.dataclass(frozen=True)
class Divergence:
    """The first place where two models differ. A path is that of the nearest weights."""

    cause: str
    target_path: str | None = None
    target_line: str | None = None
    source_path: str | None = None
    source_line: str | None = None

    def __str__(self) -> str:
        places = [
            ("source", self.source_path, self.source_line),
            ("target", self.target_path, self.target_line),
        ]
        lines = [
            f"  {side}: {path or 'the input'}{f' at {line}' if line else ''}"
            for side, path, line in places
            if path or line
        ]
        return "\n".join(map(printable, [self.cause, *lines]))


@dataclasses.dataclass(repr=False)
class Report:
    """The result of `compare`, or of the verification of a port.

    Errors are the largest difference, relative to the largest value that the source gives.

    Attributes:
        first_divergence: Where the models first differ, with `.cause`, `.source_path`,
            `.source_line`, `.target_path` and `.target_line`; `None` if they agree.
        warnings: Differences that are real but within tolerance, and what was not verified.
        notes: What is worth knowing, but is no difference.
        checks: Each check's `name`, `error` and `tolerance`.
        layers: For each product with weights, its `target` and `source` paths and its `error`.
    """

    first_divergence: Divergence | None = None
    warnings: list[str] = dataclasses.field(default_factory=list)
    notes: list[str] = dataclasses.field(default_factory=list)
    checks: list[Check] = dataclasses.field(default_factory=list)
    layers: list[Layer] = dataclasses.field(default_factory=list)

    @property
    def ok(self) -> bool:
        """Whether every check passed."""
        return (
            self.first_divergence is None and bool(self.checks) and all(c.ok for c in self.checks)
        )

    @property
    def max_error(self) -> float:
        """The largest error of any check; infinite if none could be run."""
        return max((check.error for check in self.checks), default=math.inf)

    def _headline(self) -> str:
        error = f", largest relative error {self.max_error:.1e}" if self.checks else ""
        return f"The models {'agree' if self.ok else 'differ'}{error}."

    def _check_table(self) -> tuple[tuple[str, ...], list[tuple[str, ...]]]:
        rows = [
            (c.name, f"{c.error:.1e}", f"{c.tolerance:.1e}", "ok" if c.ok else "FAILS")
            for c in self.checks
        ]
        return ("check", "error", "tolerance", "result"), list(rows)

    def _layer_table(self) -> tuple[tuple[str, ...], list[tuple[str, ...]]]:
        return ("target", "source", "error"), [
            (t, s, f"{error:.1e}") for t, s, error in self.layers
        ]

    def __str__(self) -> str:
        parts = [self._headline()]
        parts += [f"First difference: {self.first_divergence}"] * (
            self.first_divergence is not None
        )
        parts += [text_table(*self._check_table())] * bool(self.checks)
        header, rows = self._layer_table()
        if len(rows) > _MAX_ROWS:
            rows[_MAX_ROWS // 2 : -_MAX_ROWS // 2] = [(f"... {len(rows) - _MAX_ROWS} more", "", "")]
        parts += [text_table(header, rows)] * bool(rows)
        remarks = [*(f"Warning: {w}" for w in self.warnings), *(f"Note: {n}" for n in self.notes)]
        return "\n\n".join(parts + ["\n".join(map(printable, remarks))] * bool(remarks))

    __repr__ = __str__

    def _as_data(self) -> dict[str, Any]:
        def record(item: Any) -> dict[str, Any]:
            return {**item._asdict(), "error": item.error if math.isfinite(item.error) else None}

        return {
            "ok": self.ok,
            "max_error": self.max_error if math.isfinite(self.max_error) else None,
            "first_divergence": self.first_divergence and dataclasses.asdict(self.first_divergence),
            "warnings": self.warnings,
            "notes": self.notes,
            "checks": list(map(record, self.checks)),
            "layers": list(map(record, self.layers)),
        }

    def to_html(self) -> str:
        """One self-contained page that plots the error layer by layer."""
        from bridge._port.page import as_page

        return as_page(self)
