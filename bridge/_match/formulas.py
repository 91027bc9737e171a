"""Matrices that are computed from weights before use, such as normalised or low-rank ones."""

from __future__ import annotations

import itertools
import string
from collections.abc import Iterator

import numpy as np

from bridge._core.errors import BridgeValueError
from bridge._graph import kernels
from bridge._graph.axes import dot_axes
from bridge._graph.outputs import error_between
from bridge._match.candidates import Whole, layouts, squeezed
from bridge._match.machine import Machine, move
from bridge._match.side import Side
from bridge._match.sites import extents_of
from bridge._match.trace import Kind, Node, ancestors
from bridge._plan.infer import Origin, Sources
from bridge._plan.steps import Steps

_POWERS = {"sqrt": 0.5, "rsqrt": -0.5, "square": 2.0}
_MAX_TRIES = 2000


class Unsupported(BridgeValueError):
    pass


def _ingredients(formula: Node) -> list[Node]:
    nodes = ancestors([formula], lambda node: node.kind is not Kind.DERIVED)
    views = [extents_of(node)[0] for node in nodes if node.kind is Kind.VIEW]
    return list(dict.fromkeys(views))


def solve(target: Side, source: Side, ours: Node, theirs: list[Node]) -> list[Whole]:
    """Fill the weights behind the target's matrix from those behind the source's."""
    machine = target.machine
    formula, wanted = machine.formulas[ours], machine.region(ours)
    offered = [
        view
        for leaf in theirs
        if leaf in source.machine.formulas
        for view in _ingredients(source.machine.formulas[leaf])
    ]

    def options(view: Node) -> Iterator[Whole]:
        for other in offered:
            shapes = squeezed(view), squeezed(other)
            every = [*layouts(*shapes), *layouts((), shapes[1])] if view.size == other.size else []
            yield from (
                Whole((target, source), view, other, axes, None, 1.0, 0.0)
                for axes in dict.fromkeys(every)
            )

    for parts in itertools.islice(
        itertools.product(*map(options, _ingredients(formula))), _MAX_TRIES
    ):
        for copy in (copy for part in parts for copy in part.copies()):
            machine.store[copy.target] = source.machine.store[copy.source]
        if error_between(machine.compute(formula), wanted) < 1e-4:
            return list(parts)
    raise Unsupported(
        f"the target computes a matrix from {machine.names[ours]}, but the source does not compute "
        "its own in the same way, so those weights cannot be recovered"
    )


def as_steps(machine: Machine, node: Node) -> Steps:
    """The source's arithmetic as steps of a plan, to fold it into a plain matrix."""
    node = machine.formulas.get(node, node)
    if node.op == "weight":
        return [{"op": "source", "path": machine.names[node]}]
    if (number := node.number_value()) is not None:
        return [{"op": "full", "shape": list(node.shape), "value": number}]
    op, params = node.op, node.params
    if op in kernels.LAYOUT and len(node.moved) == 1:
        inner, found = node.inputs[0], Sources(node.shape)
        index = move(node, lambda _: np.arange(inner.size, dtype=np.int32).reshape(inner.shape))
        found.put(slice(None), None, Origin(as_steps(machine, inner), inner.shape), index.ravel())
        return found.steps()
    inputs = (
        [as_steps(machine, each) for each in node.inputs] if node.kind is not Kind.CONSTANT else []
    )
    if not inputs:
        op = "a constant array"
    elif op in _POWERS or op == "integer_pow":
        return [*inputs[0], {"op": "power", "value": float(_POWERS.get(op) or params["y"])}]
    elif op in ("add", "sub", "mul", "div"):
        inputs[1] += [{"op": "scale" if op == "sub" else "power", "value": -1.0}] * (
            op in ("sub", "div")
        )
        return [{"op": "add" if op in ("add", "sub") else "multiply", "inputs": inputs}]
    elif op in ("exp", "neg"):
        return [*inputs[0], {"op": op} if op == "exp" else {"op": "scale", "value": -1.0}]
    elif op == "max" and (numbers := [x.number_value() for x in node.inputs]).count(None) == 1:
        return [
            *inputs[numbers.index(None)],
            {"op": "at_least", "value": numbers[1 - numbers.index(None)]},
        ]
    elif op == "reduce_sum":
        return [*inputs[0], {"op": "total", "axes": [int(axis) for axis in params["axes"]]}]
    elif op == "concatenate":
        return [{"op": op, "axis": int(params["dimension"]), "inputs": inputs}]
    elif op == "dot_general":
        return [{"op": "einsum", "subscripts": _subscripts(node), "inputs": inputs}]
    raise Unsupported(
        f"the source computes a matrix with {op}, which a plan cannot express; compute it the "
        "same way in the target"
    )


def _subscripts(node: Node) -> str:
    a, b = (dot_axes(node.params, side, len(node.inputs[side].shape)) for side in (0, 1))
    letters = iter(string.ascii_lowercase)
    left = [next(letters) for _ in node.inputs[0].shape]
    shared = dict(zip(b[0] + b[2], a[0] + a[2], strict=True))
    right = [
        left[shared[i]] if i in shared else next(letters) for i in range(len(node.inputs[1].shape))
    ]
    result = [*(left[i] for i in a[0] + a[1]), *(right[i] for i in b[1])]
    return f"{''.join(left)},{''.join(right)}->{''.join(result)}"
