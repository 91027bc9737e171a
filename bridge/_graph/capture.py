"""Tracing a model to one flat graph: calls inlined, loops unrolled, equal values made once."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from typing import NamedTuple, cast

import jax
import numpy as np
from jax.extend.core import JaxprEqn

from bridge._core import jaxprs
from bridge._core.errors import BridgeValueError
from bridge._core.inside import arrays_of
from bridge._core.leaves import is_key, spec_of, to_host
from bridge._core.rehearsing import capturing, holding
from bridge._core.types import Array, Leaf, PyTree, Shape, Shaped
from bridge._graph.axes import Params
from bridge._graph.evaluate import Run
from bridge._graph.function import Function
from bridge._graph.nodes import Graph, Kind, Loop, Node, Origin, ancestors, is_inexact
from bridge._graph.normal import normalised

MAX_OPERATIONS = 500_000
# A `while` with a fixed length is unrolled like a scan, unless it is longer than this.
_MAX_UNROLLED_STEPS = 256
# Reductions over a named axis of a `vmap` arrive with that axis as a position.
_RENAMED = {"add_any": "add", "psum": "reduce_sum", "pmax": "reduce_max", "pmin": "reduce_min"}
# Any other primitive with one result becomes one node, as it stands.
_RESPELT = frozenset({*_RENAMED, *jaxprs.IDENTITIES, "convert_element_type"})


class TooLong(BridgeValueError):
    pass


class _Type(NamedTuple):
    """What `jax.ShapeDtypeStruct` says, at a tenth of its cost."""

    shape: Shape
    dtype: np.dtype


# Of a primitive with several results. Only its `result` nodes have types.
_SEVERAL = _Type((), cast(np.dtype, None))


def capture(
    function: Function, data: Sequence[Leaf] | None = None, limit: int = MAX_OPERATIONS
) -> Graph:
    """The graph in normal form, on the function's own example or on arrays shaped as `data`."""
    model, keys = function.model, jax.tree.leaves(function.key)
    data = function.inputs.arrays() if data is None else list(data)
    # A new function each time, since a trace from JAX's cache would not set the outputs' names.
    trace = jax.make_jaxpr(lambda *args: function(*args))
    with holding(capturing, True):
        traced = trace(list(arrays_of(model)), data, function.key)
    body, builder = jaxprs.body_of(traced), _Builder(limit)
    avals = map(jaxprs.type_of, body.invars)
    weights = {path: _leaf("weight", {"path": path}, next(avals)) for path in model.paths()}
    inputs = [_leaf("input", {"index": i}, next(avals)) for i in range(len(data))]
    given = [_key(key, next(avals)) for key in keys]
    results = builder.inline(body, [*weights.values(), *inputs, *given])
    count = len(function.output_names)
    graph = Graph(
        tuple(inputs),
        weights,
        dict(zip(function.output_names, results[:count], strict=True)),
        dict(zip(function.state_names, results[count:], strict=True)),
        tuple(builder.callbacks),
        builder.has_checks,
    )
    return normalised(graph)


def capture_arrays(
    function: Callable[[dict[str, jax.Array]], jax.Array], like: Mapping[str, Leaf]
) -> Node:
    """The one array that a function computes from weights that are shaped as `like`."""
    traced = jax.make_jaxpr(lambda *arrays: function(dict(zip(like, arrays, strict=True))))
    body = jaxprs.body_of(traced(*map(spec_of, like.values())))
    leaves = [_leaf("weight", {"path": path}, spec_of(array)) for path, array in like.items()]
    (result,) = _Builder(MAX_OPERATIONS).inline(body, leaves)
    return result


def capture_values(
    function: Callable[..., PyTree], *args: PyTree
) -> tuple[dict[Node, Array], PyTree]:
    """Any function of arrays, not in normal form: its leaves with their values, and its results."""
    traced, results = jax.make_jaxpr(function, return_shape=True)(*args)
    body = jaxprs.body_of(traced)
    leaves = [_leaf("input", {"index": i}, jaxprs.type_of(v)) for i, v in enumerate(body.invars)]
    # A gradient takes several times the operations of its model.
    nodes = _Builder(8 * MAX_OPERATIONS).inline(body, leaves)
    given = dict(zip(leaves, jax.tree.leaves(args), strict=True))
    return given, jax.tree.unflatten(jax.tree.structure(results), nodes)


def _leaf(op: str, params: Params, like: Shaped) -> Node:
    kind = Kind.WEIGHTS if op == "weight" else Kind.DATA
    return Node(op, (), params, tuple(like.shape), like.dtype, kind=kind)


def _key(key: Array, like: Shaped) -> Node:
    value = key if is_key(key) else to_host(key)
    return Node("constant", (), {"value": value, "role": "key"}, tuple(like.shape), like.dtype)


class _Builder:
    def __init__(self, limit: int) -> None:
        self.callbacks: list[Origin] = []
        self.has_checks = False
        self._limit = limit
        self._origin = Origin()
        self._made: dict[Hashable, Node] = {}
        self._kept: list[object] = []  # Objects whose `id` is a key above.

    def constant(self, value: Array, like: Shaped) -> Node:
        is_number = not like.shape and not is_key(like)
        identity = (np.asarray(value).tobytes(), like.dtype) if is_number else id(value)
        if identity not in self._made:
            self._kept.append(value)
            if not is_key(like):
                value = np.asarray(to_host(value), like.dtype)
            self._made[identity] = Node(
                "constant", (), {"value": value}, tuple(like.shape), like.dtype, self._origin
            )
        return self._made[identity]

    def _add(self, op: str, inputs: Sequence[Node], params: Params, like: Shaped) -> Node:
        shape, dtype = tuple(like.shape), like.dtype
        identity: Hashable = (op, *inputs, shape, dtype, *params.items())
        try:
            node = self._made.get(identity)
        except TypeError:  # A primitive with parameters that cannot be hashed.
            identity, node = object(), None
        if node is None:
            self._reserve(1)
            node = Node(op, tuple(inputs), params, shape, dtype, self._origin)
            self._made[identity] = node
        return node

    def _reserve(self, operations: int) -> None:
        if len(self._made) + operations > self._limit:
            raise TooLong(
                f"With its loops unrolled, the model runs over {self._limit:,} operations on "
                "this example. Give a shorter sequence: three steps are enough."
            )

    @contextlib.contextmanager
    def _at_step(self, step: int) -> Iterator[None]:
        outer = self._origin
        self._origin = Origin(outer.equations, (*outer.steps, step))
        yield
        self._origin = outer

    def inline(self, body: jaxprs.Body, inputs: Sequence[Node]) -> list[Node]:
        outer = self._origin
        known: dict[jaxprs.Atom, Node] = dict(zip(body.invars, inputs, strict=True))
        for var, value in zip(body.constvars, body.consts, strict=True):
            known[var] = self.constant(value, jaxprs.type_of(var))

        def read(atom: jaxprs.Atom) -> Node:
            if jaxprs.is_literal(atom):
                return self.constant(atom.val, jaxprs.type_of(atom))
            return known[atom]

        for eqn in body.eqns:
            self._origin = Origin((eqn, *outer.equations), outer.steps)
            operands, op = list(map(read, eqn.invars)), eqn.primitive.name
            if eqn.primitive.multiple_results or op in _RESPELT:
                known.update(zip(eqn.outvars, self._equation(eqn, operands), strict=True))
            else:
                (var,) = eqn.outvars
                known[var] = self._add(op, operands, eqn.params, jaxprs.type_of(var))
        self._origin = outer
        return list(map(read, body.outvars))

    def _equation(self, eqn: JaxprEqn, inputs: list[Node]) -> list[Node]:
        op, params = eqn.primitive.name, eqn.params
        if (body := jaxprs.called_body(eqn)) is not None:
            return self.inline(body, inputs)
        avals = list(map(jaxprs.type_of, eqn.outvars))
        if not avals:
            self.has_checks |= jaxprs.runs(eqn, "check")
            return []
        if op in jaxprs.IDENTITIES:
            return inputs[: len(avals)]
        if op == "convert_element_type":
            return [self._convert(inputs[0], params, avals[0])]
        if op == "scan":
            return self._scan(jaxprs.scan_of(eqn), inputs, avals)
        if op == "cond":
            return self._cond(jaxprs.branches(eqn), inputs, avals)
        if op == "while":
            return self._while(eqn, inputs, avals)
        if op == "split":
            ends = np.cumsum(params["sizes"]).tolist()
            return [
                self._slice(inputs[0], params["axis"], end - size, end)
                for size, end in zip(params["sizes"], ends, strict=True)
            ]
        if op == "unstack":
            return [self._member(inputs[0], params["axis"], i) for i in range(len(avals))]
        if op in _RENAMED and op != "add_any":
            axes = {"axes": tuple(params["axes"])}
            return [
                self._add(_RENAMED[op], [x], axes, y) for x, y in zip(inputs, avals, strict=True)
            ]
        return self._primitive(_RENAMED.get(op, op), inputs, params, avals)

    def _primitive(
        self, op: str, inputs: list[Node], params: Params, avals: list[Shaped]
    ) -> list[Node]:
        if len(avals) == 1:
            return [self._add(op, inputs, params, avals[0])]
        whole = self._add(op, inputs, params, _SEVERAL)
        return [self._add("result", [whole], {"index": i}, aval) for i, aval in enumerate(avals)]

    def _convert(self, node: Node, params: Params, like: Shaped) -> Node:
        if node.dtype == like.dtype:
            return node
        is_literal = node.op == "constant" and not node.shape and node.dtype.kind == "f"
        if is_literal and is_inexact(like.dtype):
            # JAX rounds some literals as it traces and casts others, which should be one spelling.
            with np.errstate(over="ignore"):
                return self.constant(node.params["value"].astype(like.dtype), like)
        is_complex = [dtype.kind == "c" for dtype in (node.dtype, like.dtype)]
        if node.is_float and is_inexact(like.dtype) and is_complex[0] == is_complex[1]:
            return self._add("cast", [node], {}, like)
        return self._add("convert_element_type", [node], params, like)

    def _slice(self, node: Node, axis: int, start: int, stop: int) -> Node:
        starts, limits, shape = [0] * len(node.shape), list(node.shape), list(node.shape)
        starts[axis], limits[axis], shape[axis] = start, stop, stop - start
        params = {"start_indices": tuple(starts), "limit_indices": tuple(limits), "strides": None}
        return self._add("slice", [node], params, _Type(tuple(shape), node.dtype))

    def _member(self, node: Node, axis: int, index: int) -> Node:
        like = _Type(node.shape[:axis] + node.shape[axis + 1 :], node.dtype)
        part = self._slice(node, axis, index, index + 1)
        return self._add("squeeze", [part], {"dimensions": (axis,)}, like)

    def _scan(self, scan: jaxprs.Scan, inputs: list[Node], avals: list[Shaped]) -> list[Node]:
        self._reserve(scan.length * len(scan.body.eqns) // 4)  # Refuses a long one at once.
        first_sliced = scan.consts + scan.carries
        consts, carry = inputs[: scan.consts], inputs[scan.consts : first_sliced]
        steps: dict[int, list[Node]] = {}
        for step in reversed(range(scan.length)) if scan.reverse else range(scan.length):
            with self._at_step(step):
                sliced = [self._member(node, 0, step) for node in inputs[first_sliced:]]
                results = self.inline(scan.body, [*consts, *carry, *sliced])
            carry, steps[step] = results[: scan.carries], results[scan.carries :]
        for i, aval in enumerate(avals[scan.carries :]):
            members = [steps[step][i] for step in range(scan.length)]
            if members:
                carry.append(self._add("stack", members, {"axis": 0}, aval))
            else:
                carry.append(self.constant(np.zeros(aval.shape, aval.dtype), aval))
        return carry

    def _cond(
        self, branches: list[jaxprs.Body], inputs: list[Node], avals: list[Shaped]
    ) -> list[Node]:
        """Every branch is computed and one is selected, so `cond` and `where` are one spelling."""
        which, *operands = inputs
        if (known := _known(which)) is not None:
            return self.inline(branches[int(known)], operands)
        pure = [b for b in branches if not any(jaxprs.runs(eqn, "pure_callback") for eqn in b.eqns)]
        if len(pure) == 1 < len(branches):
            self.callbacks.append(self._origin)
            return self.inline(pure[0], operands)
        if which.op == "convert_element_type" and which.inputs[0].dtype == bool:
            which = which.inputs[0]
        cases = zip(*(self.inline(branch, operands) for branch in branches), strict=True)
        return [
            each[0] if len(set(each)) == 1 else self._add("select_n", [which, *each], {}, aval)
            for each, aval in zip(cases, avals, strict=True)
        ]

    def _while(self, eqn: JaxprEqn, inputs: list[Node], avals: list[Shaped]) -> list[Node]:
        loop = jaxprs.while_of(eqn)
        first_carry = loop.test_consts + loop.body_consts

        def test(operands: Sequence[Node]) -> Node:
            return self.inline(loop.test, [*operands[: loop.test_consts], *operands[first_carry:]])[
                0
            ]

        operands = inputs
        for step in range(_MAX_UNROLLED_STEPS):
            goes_on = _known(test(operands))
            if goes_on is None:
                break
            if not goes_on:
                return operands[first_carry:]
            with self._at_step(step):
                operands = inputs[:first_carry] + self.inline(
                    loop.body, operands[loop.test_consts :]
                )
        arguments = tuple(_leaf("argument", {}, node) for node in inputs)
        carried = tuple(self.inline(loop.body, arguments[loop.test_consts :]))
        whole = self._add(
            "while", inputs, {"loop": Loop(arguments, test(arguments), carried)}, _SEVERAL
        )
        return [self._add("result", [whole], {"index": i}, aval) for i, aval in enumerate(avals)]


def _known(node: Node) -> np.ndarray | None:
    """The value of a scalar that depends on nothing, else `None`."""
    if node.kind is not Kind.CONSTANT or node.shape:
        return None
    return None if any(each.op == "while" for each in ancestors([node])) else Run().value(node)
