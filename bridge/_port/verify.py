"""Running the two real models, and judging the difference against their own rounding noise."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from bridge._core.errors import BridgeTypeError, BridgeValueError, listing
from bridge._core.leaves import dtype_of, is_abstract, is_inexact, is_traced, shape_of, to_host
from bridge._core.model import Model
from bridge._core.view import view
from bridge._port import causes, outputs
from bridge._port.diagnose import Diagnosis, located
from bridge._port.machine import Machine
from bridge._port.probes import Examples
from bridge._port.report import Check, Divergence, Report
from bridge._port.trace import Function, Graph, Inputs

_FLOAT32_TOLERANCE = 2e-5
_NEAR_MISS_TOLERANCE = 1e-3


def filled(model: Model, role: str) -> Model:
    if absent := [
        n
        for n, a in zip(model.paths(), model._arrays, strict=True)
        if is_abstract(a) or is_traced(a)
    ]:
        raise BridgeValueError(
            f"The {role} needs real weights, but {listing(absent, 4)} have only a shape. Load "
            "them first, and call this outside jit."
        )
    return model


def concrete(array: Any) -> Any:
    """A stand-in for an array that has only a shape."""
    if not is_abstract(array):
        return array
    if jnp.issubdtype(array.dtype, jax.dtypes.prng_key):
        return jnp.broadcast_to(jax.random.key(0), array.shape)
    return np.zeros(array.shape, array.dtype)


def float_positions(model: Model) -> set[int]:
    return {i for i, array in enumerate(model._arrays) if is_inexact(array)}


class Pair:
    """Two models in one mode, and the example as each takes it."""

    def __init__(
        self,
        source: Any,
        target: Any,
        args: Any,
        kwargs: Any,
        target_args: Any,
        target_kwargs: Any,
        key: Any,
        mode: str = "eval",
    ) -> None:
        if target_args is not None and not isinstance(target_args, tuple | list):
            raise BridgeTypeError("target_args is a tuple of arguments. For one, write (x,).")
        self.source, self.target = filled(view(source), "source"), view(target)
        theirs = Inputs(tuple(args), dict(kwargs or {}))
        ours = Inputs(
            theirs.args if target_args is None else tuple(target_args),
            theirs.kwargs if target_kwargs is None else dict(target_kwargs),
        )
        self.examples = Examples(theirs, ours)
        self.key = jax.random.key(0) if key is None else key
        self.functions = (
            Function(self.source._in_mode(mode), theirs),
            Function(self.target._in_mode(mode), ours),
        )
        self.report = Report()
        self.precision = float(np.finfo(np.float32).eps)
        self.has_near_miss = False

    def trace(self, side: int, arrays: Sequence[Any], weights: set[int]) -> Graph:
        given = [a if i in weights else concrete(a) for i, a in enumerate(arrays)]
        graph = Graph(self.functions[side], given, weights, self.key)
        if not graph.outputs:
            raise BridgeValueError(
                f"The {('source', 'target')[side]} returns no array, so there is nothing to "
                "compare."
            )
        self.precision = max(self.precision, 2.0**-8 * graph.low_precision)
        return graph

    def note_near_misses(self, source: Machine, target: Machine) -> None:
        for difference in causes.near_misses(source.nodes, target.nodes):
            self.has_near_miss = True
            self.report.warnings.append(
                " ".join(str(located(difference, source, target)).replace("\n", ";").split())
            )
        if limit := causes.unshared_limit(source.nodes, target.nodes):
            self.report.first_divergence = located(limit, source, target)

    def explain(self, source: Machine, target: Machine, error: float) -> Divergence:
        """Where two filled models first differ, given how far apart their outputs are."""
        tolerance = min(max(error / 30, 1e-5), 1e-4)
        diagnosis = Diagnosis(source, target, list(target.graph.outputs.values()), tolerance)
        self.report.layers = diagnosis.layers()
        if len(source.graph.outputs) != len(target.graph.outputs):
            names = [
                listing(name or "one array" for name in m.graph.outputs) for m in (source, target)
            ]
            return Divergence(f"the source returns {names[0]}, and the target {names[1]}")
        return diagnosis.first_divergence()

    @property
    def base_tolerance(self) -> float:
        return max(
            _NEAR_MISS_TOLERANCE if self.has_near_miss else _FLOAT32_TOLERANCE, 8 * self.precision
        )

    def run(self, side: int, arrays: Sequence[Any], inputs: Inputs) -> dict[str, np.ndarray]:
        function = self.functions[side]
        data = _beside(inputs.arrays(), arrays)
        results = function.compiled(list(arrays), data, self.key)
        return dict(zip(function.output_names, map(to_host, results), strict=True))

    def difference(self, ours: dict[str, Any], theirs: dict[str, Any]) -> float:
        pairings = outputs.pair(ours, theirs, self.examples.transposed)
        return max(p.error for p in pairings) if len(ours) == len(theirs) else np.inf

    def check(
        self,
        name: str,
        arrays: tuple[Sequence[Any], Sequence[Any]],
        inputs: tuple[Inputs, Inputs],
        required: bool = True,
    ) -> bool:
        """Compare the outputs, and add the result to the report."""
        theirs = self.run(0, arrays[0], inputs[0])
        if any(np.isnan(value.astype(np.complex64)).any() for value in theirs.values()):
            if not required:
                return True  # Made-up values can be outside a model's domain.
            self.report.warnings.append(
                "The source's own output holds NaN on this example, so nothing can be verified."
            )
        error, tolerance = (
            self.difference(self.run(1, arrays[1], inputs[1]), theirs),
            self.base_tolerance,
        )
        if tolerance < error < 0.25:
            # Depth and conditioning amplify rounding: measure by how much, on the source alone.
            shaken = self.run(0, _shaken(arrays[0], self.precision), inputs[0])
            noise = self.difference(shaken, theirs) * (2 if self.precision > 1e-4 else 20)
            tolerance = max(tolerance, min(noise, 50 * tolerance, 0.25))
        self.report.checks.append(Check(name, error, tolerance))
        return error <= tolerance


def _beside(data: list[Any], arrays: Sequence[Any]) -> list[Any]:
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


def _shaken(arrays: Sequence[Any], precision: float) -> list[Any]:
    rng = np.random.default_rng(0)

    def shake(array: Any) -> Any:
        signs = rng.integers(-1, 2, shape_of(array), np.int8)
        return (array * (1 + signs * np.float32(2 * precision))).astype(dtype_of(array))

    return [shake(array) if is_inexact(array) else array for array in arrays]


def loaded(graph: Graph, model: Model, arrays: Sequence[Any], with_state: bool = False) -> Machine:
    """A machine that holds the given weights."""
    machine = Machine(
        graph,
        model.paths(),
        [*graph.outputs.values(), *(graph.state.values() if with_state else ())],
    )
    for leaf, array in zip(graph.leaves, arrays, strict=True):
        if leaf in machine.start:
            machine.region(leaf)[...] = to_host(array)
    return machine
