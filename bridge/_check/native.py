"""Running the models themselves, so that a fault in the graphs cannot vouch for itself."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import NamedTuple

import jax
import numpy as np
from jax.experimental import checkify

from bridge._check.findings import Excluded, Findings, Setting
from bridge._check.noise import Arrays, Simulation
from bridge._check.subject import Subject
from bridge._check.weights import Point, Weights
from bridge._core import types
from bridge._core.compiling import hasty_options
from bridge._core.inside import arrays_of
from bridge._core.leaves import byte_size, dtype_of, is_key, place, placement_of, to_host
from bridge._core.rehearsing import holding, natively
from bridge._core.types import Leaf, PyTree
from bridge._graph.domains import Sort
from bridge._graph.evaluate import Array, stored
from bridge._graph.function import Inputs, concrete
from bridge._graph.nodes import ancestors
from bridge._graph.normal import rounding_of
from bridge._graph.outputs import as_numbers, error_between
from bridge._plan.factored import densely

# What a few layers lose in float32, and in rounding steps of a narrower type. Beyond that, the
# rounding is measured.
_FLOAT32_TOLERANCE, _NARROW_STEPS = 5e-5, 8
# A difference of so many tolerances, or of this size, is not rounding.
_PLAIN, _PLAIN_ANYWAY = 20, 0.2
_LARGEST_PROBED = 2**28  # In bytes.
_VANISHED = 1e-31  # Its rounding error is below the smallest normal float32.


class Measurement(NamedTuple):
    """`point` is set if the graphs differ there too, beyond what the checker has reported."""

    inputs: tuple[Inputs, Inputs]
    error: float
    tolerance: float
    point: tuple[Subject, Point] | None = None


class Shown(NamedTuple):
    """A difference as the models themselves show it. Without `arrays`, on their own weights."""

    inputs: tuple[Inputs, Inputs]
    arrays: tuple[Mapping[str, Array], Mapping[str, Array]] | None
    error: float | None


class Native:
    """The subject's two models, compiled.

    Attributes:
        tolerance: The error that rounding gives in any model of these float types.
        is_random: Whether they draw random numbers, which no two frameworks do alike.
        is_large: Whether weights that are not their own are too many to write out and run.
    """

    def __init__(self, subject: Subject, findings: Findings) -> None:
        self._subject, self._outputs = subject, findings.outputs
        self._is_excused = any(isinstance(each, Setting | Excluded) for each in findings.remarks)
        nodes = ancestors([node for graph in subject.graphs for node in graph.outputs.values()])
        rounding = max((rounding_of(t) for t in {n.dtype for n in nodes if n.is_float}), default=0)
        self.tolerance = max(_FLOAT32_TOLERANCE, _NARROW_STEPS * rounding)
        self._measured = self.tolerance  # For these weights, once rounding has been simulated.
        self.is_random = any(node.op == "draw" for node in nodes)
        self.is_large = sum(map(byte_size, subject.arrays[0].values())) > _LARGEST_PROBED
        self._compiled = [self._compile(side) for side in (0, 1)]

    def _compile(self, side: int) -> Callable[..., list[types.Array]]:
        function = self._subject.functions[side]

        @holding(natively, True)
        def run(*args: PyTree) -> list[types.Array]:
            if self._subject.graphs[side].has_checks:  # New inputs may fail them, harmlessly.
                return checkify.checkify(function)(*args)[1][0]
            return function(*args)[0]

        # Each is run twice, so compiling takes longer than running, except on large weights.
        return jax.jit(run, compiler_options={} if self.is_large else hasty_options())

    def _run(self, side: int, arrays: Sequence[Leaf], inputs: Inputs) -> dict[str, Array]:
        key = self._subject.functions[side].key
        results = self._compiled[side](list(arrays), _beside(inputs.arrays(), arrays), key)
        return dict(zip(self._subject.graphs[side].outputs, map(as_numbers, results), strict=True))

    def _values(
        self, arrays: Arrays, inputs: tuple[Inputs, Inputs]
    ) -> list[tuple[Array, Array]] | None:
        """Each output of the source with the target's, or `None` if they do not pair up."""
        theirs, ours = (self._run(side, arrays[side], inputs[side]) for side in (0, 1))
        found = [
            _without_underflow(p.layout.apply(theirs[p.source]), ours[p.target])
            for p in self._outputs
            if p.source is not None and p.layout is not None
        ]
        return found if len(found) == len(theirs) == len(ours) else None

    def measure(self, arrays: Arrays, inputs: Mapping[int, Array]) -> Measurement | None:
        """How far apart the outputs are; `None` if the source gives nothing but NaN."""
        calls = self._subject.examples.with_values(inputs)
        values = self._values(arrays, calls)
        assert values is not None
        if all(np.isnan(theirs).all() for theirs, _ in values) and any(v.size for v, _ in values):
            return None
        error = max(error_between(ours, theirs) for theirs, ours in values)
        if error <= self._measured:
            return Measurement(calls, error, self._measured)
        given = calls[0].arrays()
        rounded = {i: stored(to_host(given[i])) for i in inputs}
        simulation = Simulation(self._subject, self._outputs, arrays, rounded)
        if simulation.differs(self.tolerance):
            return Measurement(calls, error, self.tolerance, (simulation.subject, simulation.point))
        for error, allowance in simulation.allowances(values, self._is_excused):
            self._measured = self.tolerance + allowance
            if error <= self._measured:
                break
        return Measurement(calls, error, self._measured)

    def show(self, point: Point, own: Arrays | None) -> Shown:
        """The difference at `point`, or on the models' `own` weights if it is plain there too."""
        examples = self._subject.examples
        at_example = all(x.shape == examples.arrays[0][i].shape for i, x in point.inputs.items())
        if own is not None and at_example and not self.is_random:
            for inputs in map(examples.with_values, self._rescaled(point)):
                error = self._error(own, inputs)
                if min(_PLAIN * self.tolerance, _PLAIN_ANYWAY) < error < np.inf:
                    return Shown(inputs, None, error)
        inputs = examples.with_values(point.inputs)
        by_path = self._arrays(0, point.weights), self._arrays(1, point.weights)
        arrays = None if own is not None and point.weights.is_own else by_path
        if not at_example or self.is_large:  # It may be far too large to run here.
            return Shown(inputs, arrays, None)
        return Shown(inputs, arrays, self._error(self.placed(point.weights), inputs))

    def placed(self, weights: Weights) -> Arrays:
        """As the models take them."""
        return self._placed(0, self._arrays(0, weights)), self._placed(1, self._arrays(1, weights))

    def _placed(self, side: int, arrays: Mapping[str, Array]) -> list[Leaf]:
        model = self._subject.functions[side].model
        return [
            place(arrays[path], placement_of(old)) if path in arrays else concrete(old)
            for path, old in zip(model.paths(), arrays_of(model), strict=True)
        ]

    def _rescaled(self, point: Point) -> Iterator[Mapping[int, Array]]:
        reals = {i for i, domain in self._subject.domains.items() if domain.sort is Sort.REAL}
        for factor in (1, 10, 100, -100, 1e4) if reals else (1,):
            yield {i: factor * x if i in reals else x for i, x in point.inputs.items()}

    def _error(self, arrays: Arrays, inputs: tuple[Inputs, Inputs]) -> float:
        values = self._values(arrays, inputs)
        if values is None:
            return np.inf
        return max(error_between(ours, theirs) for theirs, ours in values)

    def _arrays(self, side: int, weights: Weights) -> Mapping[str, Array]:
        model = self._subject.functions[side].model
        arrays = zip(model.paths(), arrays_of(model), strict=True)
        dtypes = {path: dtype_of(array) for path, array in arrays if not is_key(array)}
        found = _OnDemand(dtypes, weights.target if side else weights.source)
        return found if self.is_large else dict(found)


class _OnDemand(Mapping[str, Array]):
    """Arrays by path, each written out when it is read."""

    def __init__(self, dtypes: Mapping[str, np.dtype], read: Callable[[str], Array]) -> None:
        self._dtypes, self._read = dtypes, read

    def __getitem__(self, path: str) -> Array:
        dtype = self._dtypes[path]
        with np.errstate(over="ignore"):
            return np.asarray(densely(self._read(path)), dtype, order="C")

    def __iter__(self) -> Iterator[str]:
        return iter(self._dtypes)

    def __len__(self) -> int:
        return len(self._dtypes)


def _without_underflow(theirs: Array, ours: Array) -> tuple[Array, Array]:
    """An untrained deep model's output may vanish. XLA then has zeros where PyTorch has none."""
    if all(np.abs(each).max(initial=0) < _VANISHED for each in (theirs, ours)):
        return np.zeros_like(theirs), np.zeros_like(ours)
    return theirs, ours


def _beside(data: Sequence[Leaf], arrays: Sequence[Leaf]) -> list[Leaf]:
    """Inputs that are pinned to other devices than the weights go by way of the host."""
    pinned = next(
        (a.sharding.device_set for a in arrays if isinstance(a, jax.Array) and a.committed), None
    )
    return [
        to_host(x)
        if pinned and isinstance(x, jax.Array) and x.committed and x.sharding.device_set != pinned
        else x
        for x in data
    ]
