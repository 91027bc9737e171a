"""What a port or a comparison found."""

from __future__ import annotations

import dataclasses
import math
from collections import Counter
from collections.abc import Mapping
from typing import NamedTuple

import jax
import numpy as np

from bridge._core.errors import listing, printable
from bridge._core.leaves import describe
from bridge._core.table import text_table
from bridge._core.types import PyTree
from bridge._explain import page

_MAX_ROWS = 24
NO_EQUAL = "no equal"
Table = tuple[tuple[str, ...], list[tuple[str, ...]]]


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

    @property
    def differs(self) -> bool:
        return self.source == NO_EQUAL


@dataclasses.dataclass(frozen=True)
class Divergence:
    """A place where two models differ.

    Attributes:
        cause: A sentence, for people.
        target_path: The path of the nearest weights in the target; likewise `source_path`.
        target_line: `file:line` of the code there; likewise `source_line`.
        kind: A stable word for the cause, such as `"mask"`, `"padding"` or `"activation"`.
        target_index: The layer's index, if the code is inside a scan; likewise `source_index`.
    """

    cause: str
    target_path: str | None = None
    target_line: str | None = None
    source_path: str | None = None
    source_line: str | None = None
    kind: str = "operation"
    target_index: int | None = None
    source_index: int | None = None

    def _places(self) -> list[str]:
        places = []
        for side, path, index, line in (
            ("source", self.source_path, self.source_index, self.source_line),
            ("target", self.target_path, self.target_index, self.target_line),
        ):
            if path or line:
                step = "" if index is None else f", index {index} of the scan,"
                places.append(f"{side}: {path or 'the input'}{step}{f' at {line}' if line else ''}")
        return places

    def __str__(self) -> str:
        return "\n  ".join(map(printable, [self.cause, *self._places()]))

    def on_one_line(self) -> str:
        """The cause and its places, as a warning gives them."""
        return "; ".join(map(printable, [self.cause, *self._places()]))


@dataclasses.dataclass(frozen=True)
class Witness:
    """Inputs and weights on which the two models give different outputs.

    Attributes:
        args: The source's arguments; likewise `kwargs`.
        arrays: Its weights by path, for `set_arrays`; `None` if they are its own. A large model's
            are made as they are read.
        target_args: The same input as the target takes it; likewise `target_kwargs`.
        target_arrays: The target's weights that go with `arrays`.
    """

    args: tuple[PyTree, ...]
    kwargs: dict[str, PyTree]
    arrays: Mapping[str, np.ndarray] | None
    target_args: tuple[PyTree, ...]
    target_kwargs: dict[str, PyTree]
    target_arrays: Mapping[str, np.ndarray] | None

    def __repr__(self) -> str:
        inputs = listing(map(describe, jax.tree.leaves((self.args, self.kwargs))))
        return f"Witness({inputs}, with {'its own' if self.arrays is None else 'other'} weights)"


@dataclasses.dataclass(frozen=True)
class Scope:
    """What a verification covered.

    Attributes:
        modes: `"eval"` or `"train"`.
        shapes: For the example, and then each other call that agreed: the shape of each input.
        any_weights: Whether the result is about all weights, or only the models' own.
        identical: How many steps are the same expression in both models, whatever the values.
        tested: How many are spelt differently, and agreed on every value that was tried.
        not_reached: What was left unverified.
        repeated: How many blocks are repeats of one that was checked, and so are not counted.
    """

    modes: tuple[str, ...] = ()
    shapes: tuple[tuple[tuple[int, ...], ...], ...] = ()
    any_weights: bool = False
    identical: int = 0
    tested: int = 0
    not_reached: tuple[str, ...] = ()
    repeated: int = 0

    def _lines(self) -> list[str]:
        if not self.modes:
            return ["Covered: nothing."]
        weights = "any weights" if self.any_weights else "the models' own weights only"
        calls = [" ".join(str(list(shape)) for shape in call) or "no input" for call in self.shapes]
        repeats = f" {self.repeated} more blocks repeat one of those." if self.repeated else ""
        steps = f" {self.identical} steps are identical, and {self.tested} were only tested."
        if not self.identical and not self.tested:  # The first run already differed.
            steps = ""
        return [
            f"Covered: {' and '.join(self.modes)} mode, {weights}.{steps}{repeats}",
            f"Shapes: {'; '.join(calls)}.",
            *(f"Not reached: {item}." for item in self.not_reached),
        ]

    def __str__(self) -> str:
        return "\n".join(map(printable, self._lines()))


@dataclasses.dataclass(repr=False)
class Report:
    """The result of `compare`, or of the verification of a port.

    An error is the largest difference of any element, relative to its own size plus the median
    size in its array.

    Attributes:
        first_divergence: Where the models first differ, with `.kind`, `.cause`, and `.source_path`,
            `.source_line` and `.source_index` and the target's three; `None` if they agree.
        warnings: Differences that are no reason to refuse, and what was not verified.
        notes: What is worth knowing, but is no difference.
        checks: Each check's `name`, `error` and `tolerance`.
        layers: For each product with weights, its `target` and `source` paths and its `error`.
        scope: What was covered: `.modes`, `.shapes`, `.any_weights`, the counts of steps that are
            `.identical` and only `.tested`, and what was `.not_reached`.
        witness: On a difference: `.args`, `.kwargs` and `.arrays` (the source's weights, or `None`
            for its own) on which it shows, and the target's as `.target_args` and so on.

    Examples:
        >>> w, x = jnp.arange(4.0).reshape(2, 2), jnp.ones((1, 2))
        >>> old = bridge.view(lambda w, x: x @ w["a"], {"a": w})
        >>> new = bridge.view(lambda w, x: x @ w["b"].T, {"b": 0 * w})
        >>> report = bridge.compare(old, new, x)
        >>> report.first_divergence.target_path, report.witness is not None
        ('b', True)
    """

    first_divergence: Divergence | None = None
    warnings: list[str] = dataclasses.field(default_factory=list)
    notes: list[str] = dataclasses.field(default_factory=list)
    checks: list[Check] = dataclasses.field(default_factory=list)
    layers: list[Layer] = dataclasses.field(default_factory=list)
    scope: Scope = dataclasses.field(default_factory=Scope)
    witness: Witness | None = None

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
        if not self.ok and all(check.ok for check in self.checks):
            return "The models are not verified to agree."
        error = f", largest relative error {self.max_error:.1e}"
        count = len(self.warnings) if self.ok else 0
        caveat = f", but see the warning{'s' if count > 1 else ''}" if count else ""
        return f"The models {'agree' if self.ok else 'differ'}{error}{caveat}."

    def _check_table(self) -> Table:
        rows = [
            (c.name, f"{c.error:.1e}", f"{c.tolerance:.1e}", "ok" if c.ok else "FAILS")
            for c in self.checks
        ]
        return ("check", "error", "tolerance", "result"), list(rows)

    def _layer_names(self) -> list[str]:
        """The target's paths, numbered where one array holds several layers."""
        counts, seen = Counter(layer.target for layer in self.layers), Counter[str]()
        names = []
        for path, _, _ in self.layers:
            names.append(f"{path}[{seen[path]}]" if counts[path] > 1 else path)
            seen[path] += 1
        return names

    def _layer_table(self) -> Table:
        layers = zip(self._layer_names(), self.layers, strict=True)
        rows = [(name, layer.source, f"{layer.error:.1e}") for name, layer in layers]
        return ("target", "source", "error"), list(rows)

    def _remarks(self) -> list[str]:
        remarks = [*(f"Warning: {w}" for w in self.warnings), *(f"Note: {n}" for n in self.notes)]
        if self.witness is not None:
            remarks.append(f"It shows on report.witness: {self.witness!r}.")
        return list(map(printable, remarks))

    def __str__(self) -> str:
        parts = [self._headline()]
        if self.first_divergence is not None:
            parts.append(f"First difference: {self.first_divergence}")
        if self.checks:
            parts.append(text_table(*self._check_table()))
        header, rows = self._layer_table()
        if len(rows) > _MAX_ROWS:
            # The rows around the first failing layer, else the first and the last ones.
            failing = next((i for i, layer in enumerate(self.layers) if layer.differs), 0)
            half = _MAX_ROWS // 2
            kept = (
                range(max(0, failing - half), failing + half)
                if failing
                else [*range(half), *range(len(rows) - half, len(rows))]
            )
            shown = [row for i, row in enumerate(rows) if i in kept]
            rows = [*shown, (f"... and {len(rows) - len(shown)} more", "", "")]
        if rows:
            parts.append(text_table(header, rows))
        parts.append(str(self.scope))
        if remarks := self._remarks():
            parts.append("\n".join(remarks))
        return "\n\n".join(parts)

    __repr__ = __str__

    def _as_data(self) -> dict[str, object]:
        def record(item: Check | Layer) -> dict[str, object]:
            return {**item._asdict(), "error": item.error if math.isfinite(item.error) else None}

        return {
            "ok": self.ok,
            "max_error": self.max_error if math.isfinite(self.max_error) else None,
            "first_divergence": self.first_divergence and dataclasses.asdict(self.first_divergence),
            "warnings": self.warnings,
            "notes": self.notes,
            "checks": list(map(record, self.checks)),
            "layers": list(map(record, self.layers)),
            "scope": dataclasses.asdict(self.scope),
        }

    def to_html(self) -> str:
        """One self-contained page that plots the error layer by layer."""
        sections = {
            "First difference": str(self.first_divergence or "").splitlines(),
            "Warnings": self.warnings,
            "Scope": self.scope._lines(),
            "Notes": [*self.notes, *self._remarks()[len(self.warnings) + len(self.notes) :]],
        }
        layers = zip(self._layer_names(), self.layers, strict=True)
        points = [page.Point(name, layer.error, layer.differs) for name, layer in layers]
        tables = {"Checks": self._check_table(), "Layers": self._layer_table()}
        return page.as_page(self._headline(), self.ok, sections, points, tables)


def as_data(report: Report) -> dict[str, object]:
    """For the commands' JSON."""
    return report._as_data()
