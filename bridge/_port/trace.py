"""Tracing a model to one flat graph: calls inlined, scans unrolled, constants folded."""

from __future__ import annotations

import dataclasses
import enum
import math
from collections.abc import Collection, Iterable, Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from bridge._core import jaxprs
from bridge._core.errors import BridgeValueError
from bridge._core.leaves import is_array, is_key, shape_of, to_host
from bridge._core.model import Model
from bridge._core.path import write
from bridge._core.tree import path_key
from bridge._port import kernels

MAX_OPERATIONS = 500_000


class Kind(enum.IntEnum):
    CONSTANT = 0
    DATA = 1  # Depends on the input, but on no weight.
    VIEW = 2  # Weights that were only moved, scaled by a number or shifted by one.
    DERIVED = 3  # Any other function of weights alone.
    ACTIVATION = 4


@dataclasses.dataclass(eq=False, slots=True)
class Node:
    """One value. Nodes are numbered in order of execution."""

    number: int
    op: str
    inputs: tuple[Node, ...]
    params: dict[str, Any]
    shape: tuple[int, ...]
    dtype: Any
    kind: Kind
    eqn: Any = None
    callers: tuple[Any, ...] = ()  # The equation that made it, then each one around that.
    value: Any = None  # Of constants and inputs.
    affine: tuple[float, float] = (1.0, 0.0)  # A view is scale * weight + offset.
    weight_side: int | None = None  # Of a product with weights: which operand they are.
    expanded: bool = False  # Weights that were broadcast, as a learned first state is.

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def is_float(self) -> bool:
        return isinstance(self.dtype, np.dtype) and self.dtype.kind in "fc"

    @property
    def is_weights(self) -> bool:
        return self.kind in (Kind.VIEW, Kind.DERIVED)

    @property
    def moved(self) -> tuple[Node, ...]:
        """The operands whose values a layout operation moves."""
        return self.inputs[: kernels.LAYOUT[self.op]] if self.op in kernels.LAYOUT else ()

    def number_value(self) -> float | None:
        """The one real number that a constant holds throughout, if it does."""
        if (
            self.kind is not Kind.CONSTANT
            or not self.size
            or not isinstance(self.value, np.ndarray)
        ):
            return None
        first = self.value.flat[0]
        return (
            float(first) if self.value.dtype.kind != "c" and (self.value == first).all() else None
        )

    def line(self) -> str | None:
        return jaxprs.source_line(self.callers)


def ancestors(roots: Iterable[Node], stop: Any = lambda node: False) -> list[Node]:
    """`roots` and all they depend on, in order, not looking behind nodes where `stop` holds."""
    seen = set(roots)
    pending = list(seen)
    while pending:
        node = pending.pop()
        for each in () if stop(node) else node.inputs:
            if each not in seen:
                seen.add(each)
                pending.append(each)
    return sorted(seen, key=lambda node: node.number)


@dataclasses.dataclass(frozen=True)
class Inputs:
    """The arguments of one call."""

    args: tuple[Any, ...]
    kwargs: dict[str, Any]

    def arrays(self) -> list[Any]:
        return [leaf for leaf in jax.tree.leaves((self.args, self.kwargs)) if is_array(leaf)]

    def with_arrays(self, arrays: Iterable[Any]) -> Inputs:
        remaining = iter(arrays)
        return Inputs(
            *jax.tree.map(lambda x: next(remaining) if is_array(x) else x, (self.args, self.kwargs))
        )


def named_arrays(tree: Any, prefix: tuple[Any, ...] = ()) -> Iterator[tuple[str, Any]]:
    """The arrays in an output, which may hold dataclasses that are not pytrees."""
    for keys, leaf in jax.tree_util.tree_flatten_with_path(tree)[0]:
        path = (*prefix, *map(path_key, keys))
        if dataclasses.is_dataclass(leaf):
            yield from named_arrays(
                {f.name: getattr(leaf, f.name) for f in dataclasses.fields(leaf)}, path
            )
        elif is_array(leaf):
            yield write(path), leaf


class Function:
    """A model as a pure function of its arrays, the input's arrays and a key."""

    def __init__(self, model: Model, inputs: Inputs) -> None:
        self.structure, self.inputs = model._structure, inputs
        self.output_names: list[str] = []
        self.state_names: list[str] = []
        self.compiled = jax.jit(lambda *args: self(*args)[0])

    def __call__(self, arrays: Any, data: Any, key: Any) -> tuple[list[Any], list[Any]]:
        """The outputs, and the state that the call wrote."""
        inputs, model = self.inputs.with_arrays(data), Model(self.structure, arrays)
        own = {"key": inputs.kwargs["key"]} if "key" in inputs.kwargs else {}
        kwargs = {name: value for name, value in inputs.kwargs.items() if name not in own}
        with jax.default_matmul_precision("highest"):
            output, after = (model.partial(**own) if own else model).apply(
                *inputs.args, key=key, **kwargs
            )
        outputs = list(named_arrays(output))
        untouched = set(map(id, arrays))
        state = {
            n: a
            for n, a in zip(after.paths(), after._arrays, strict=True)
            if id(a) not in untouched
        }
        self.output_names, self.state_names = [name for name, _ in outputs], list(state)
        return [array for _, array in outputs], list(state.values())


class Graph:
    """A traced model.

    Args:
        function: The model.
        arrays: Its arrays. Those at `weights` may be abstract; the rest are folded in.
    """

    def __init__(
        self, function: Function, arrays: Sequence[Any], weights: Collection[int], key: Any
    ) -> None:
        self.nodes: list[Node] = []
        self.low_precision = False
        self._callers: tuple[Any, ...] = ()
        self._hoisted: dict[Any, list[Node]] = {}
        data = function.inputs.arrays()
        jaxpr = jax.make_jaxpr(function)(list(arrays), data, key)
        self.leaves = [
            self._add("weight", (), {"index": i}, array, Kind.VIEW)
            if i in weights
            else self._given(array)
            for i, array in enumerate(arrays)
        ]
        given = [self._given(array, Kind.DATA) for array in (*data, *jax.tree.leaves(key))]
        results = self._inline(jaxprs.body_of(jaxpr), [*self.leaves, *given])
        self.outputs = dict(zip(function.output_names, results, strict=False))
        self.state = dict(zip(function.state_names, results[len(self.outputs) :], strict=True))
        del self._hoisted

    def _add(
        self, op: str, inputs: Sequence[Node], params: Any, like: Any, kind: Kind, eqn: Any = None
    ) -> Node:
        if len(self.nodes) >= MAX_OPERATIONS:
            raise BridgeValueError(
                f"With its loops unrolled, the model runs over {MAX_OPERATIONS:,} operations on "
                "this example. Give a shorter sequence: three steps are enough."
            )
        dtype = (
            None
            if like is None
            else like.dtype
            if hasattr(like, "dtype")
            else np.asarray(like).dtype
        )
        if dtype is not None:
            self.low_precision |= bool(jnp.issubdtype(dtype, jnp.floating)) and dtype.itemsize < 4
            dtype = kernels.working_dtype(dtype)
        self.nodes.append(
            Node(
                len(self.nodes),
                op,
                tuple(inputs),
                params,
                shape_of(like),
                dtype,
                kind,
                eqn,
                self._callers,
            )
        )
        return self.nodes[-1]

    def _given(self, value: Any, kind: Kind = Kind.CONSTANT, like: Any = None) -> Node:
        node = self._add("given", (), {}, value if like is None else like, kind)
        node.value = value if is_key(value) else np.asarray(to_host(value), node.dtype)
        return node

    def _apply(
        self, op: str, inputs: Sequence[Node], params: Any, like: Any, eqn: Any = None
    ) -> Node:
        node = self._add(op, inputs, params, like, Kind.CONSTANT, eqn)
        _classify(node)
        if node.kind is Kind.CONSTANT:
            node.value = kernels.run(op, params, eqn, [each.value for each in inputs], node.dtype)
        return node

    def _inline(self, body: jaxprs.Body, inputs: Sequence[Node]) -> list[Node]:
        outer = self._callers
        known = dict(zip(body.invars, inputs, strict=True))
        known.update(zip(body.constvars, map(self._given, body.consts), strict=True))

        def read(atom: Any) -> Node:
            if not jaxprs.is_literal(atom):
                return known[atom]
            if id(atom) not in self._hoisted:
                self._hoisted[id(atom)] = [self._given(atom.val, like=atom.aval)]
            return self._hoisted[id(atom)][0]

        for eqn in body.eqns:
            operands = [read(atom) for atom in eqn.invars]
            self._callers = (eqn, *outer)
            if any(each.kind in (Kind.DATA, Kind.ACTIVATION) for each in operands):
                results = self._equation(eqn, operands)
            else:  # The same at every step of a loop, unless the operands differ.
                identity = (id(eqn), *operands)
                if identity not in self._hoisted or eqn.primitive.name in kernels.PRODUCTS:
                    self._hoisted[identity] = self._equation(eqn, operands)
                results = self._hoisted[identity]
            known.update(zip(eqn.outvars, results, strict=True))
        self._callers = outer
        return [read(atom) for atom in body.outvars]

    def _equation(self, eqn: Any, inputs: list[Node]) -> list[Node]:
        op, params, avals = eqn.primitive.name, eqn.params, [var.aval for var in eqn.outvars]
        if op in jaxprs.IDENTITIES or not avals:
            return inputs[: len(avals)]
        if (
            op == "convert_element_type"
            and kernels.working_dtype(avals[0].dtype) == inputs[0].dtype
        ):
            self.low_precision |= inputs[0].is_float and avals[0].dtype.itemsize < 4
            return inputs
        if (body := jaxprs.called_body(eqn)) is not None:
            return self._inline(body, inputs)
        if op == "scan":
            return self._unroll(jaxprs.scan_of(eqn), inputs, avals)
        if op == "cond" and inputs[0].kind is Kind.CONSTANT:
            return self._inline(jaxprs.branches(eqn)[int(inputs[0].value)], inputs[1:])
        if op == "split":
            ends = np.cumsum(params["sizes"]).tolist()
            return [
                self._slice(inputs[0], params["axis"], end - n, end)
                for n, end in zip(params["sizes"], ends, strict=True)
            ]
        if op == "unstack":
            return [self._member(inputs[0], params["axis"], i) for i in range(len(avals))]
        if len(avals) == 1:
            return [self._apply(op, inputs, params, avals[0], eqn)]
        whole = self._apply(op, inputs, params, None, eqn)
        return [
            self._apply("result", [whole], {"index": i}, aval, eqn) for i, aval in enumerate(avals)
        ]

    def _slice(self, node: Node, axis: int, start: int, stop: int) -> Node:
        starts, limits, shape = [0] * len(node.shape), list(node.shape), list(node.shape)
        starts[axis], limits[axis], shape[axis] = start, stop, stop - start
        params = {"start_indices": starts, "limit_indices": limits, "strides": None}
        return self._apply("slice", [node], params, jax.ShapeDtypeStruct(shape, node.dtype))

    def _member(self, node: Node, axis: int, index: int) -> Node:
        like = jax.ShapeDtypeStruct(node.shape[:axis] + node.shape[axis + 1 :], node.dtype)
        return self._apply(
            "squeeze", [self._slice(node, axis, index, index + 1)], {"dimensions": (axis,)}, like
        )

    def _unroll(self, scan: jaxprs.Scan, inputs: list[Node], avals: list[Any]) -> list[Node]:
        consts, carry = inputs[: scan.consts], inputs[scan.consts : scan.consts + scan.carries]
        steps: dict[int, list[Node]] = {}
        for step in reversed(range(scan.length)) if scan.reverse else range(scan.length):
            sliced = [self._member(node, 0, step) for node in inputs[scan.consts + scan.carries :]]
            results = self._inline(scan.body, [*consts, *carry, *sliced])
            carry, steps[step] = results[: scan.carries], results[scan.carries :]
        return carry + [
            self._apply("stack", [steps[step][i] for step in range(scan.length)], {"axis": 0}, aval)
            if steps
            else self._given(np.zeros(aval.shape, aval.dtype))
            for i, aval in enumerate(avals[scan.carries :])
        ]


def _affine_of(node: Node) -> tuple[float, float] | None:
    """The scale and offset of `node`, if it is a view of its operand's weights."""
    views = [each for each in node.inputs if each.kind is not Kind.CONSTANT]
    if any(each.kind is not Kind.VIEW for each in views) or len({v.affine for v in views}) != 1:
        return None
    scale, offset = views[0].affine
    if node.op in kernels.LAYOUT:
        return (scale, offset) if all(view in node.moved for view in views) else None
    if node.op == "neg":
        return -scale, -offset
    if len(node.inputs) != 2 or len(views) != 1:
        return None
    first = node.inputs[0] is views[0]
    number = node.inputs[first].number_value()
    if number is None or not math.isfinite(number):
        return None
    if node.op == "add" or (node.op == "sub" and first):
        return scale, offset + (number if node.op == "add" else -number)
    if node.op == "sub":
        return -scale, number - offset
    if number and (node.op == "mul" or (node.op == "div" and first)):
        factor = number if node.op == "mul" else 1 / number
        return scale * factor, offset * factor
    return None


def _weight_side(node: Node) -> int | None:
    if node.op == "conv_general_dilated":
        return 1 if node.inputs[1].is_weights and node.params["batch_group_count"] == 1 else None
    if node.op != "dot_general" or not node.params["dimension_numbers"][0][0]:
        return None
    sides = [i for i in (0, 1) if node.inputs[i].is_weights]
    if len(sides) == 2:  # Unless one is a learned input, this is arithmetic on weights.
        sides = [i for i in sides if not node.inputs[i].expanded and len(node.inputs[i].shape) > 1]
    if len(sides) != 1:
        return None
    other = node.inputs[1 - sides[0]]
    while other.op in kernels.LAYOUT and len(other.moved) == 1:
        other = other.inputs[0]
    one_hot = other.op == "convert_element_type" and other.inputs[0].op == "eq"
    return None if one_hot and other.kind <= Kind.DATA else sides[0]  # That is a table lookup.


def _classify(node: Node) -> None:
    kinds = {each.kind for each in node.inputs}
    weights = kinds & {Kind.VIEW, Kind.DERIVED}
    node.weight_side = _weight_side(node)
    if Kind.ACTIVATION in kinds or node.weight_side is not None or (weights and Kind.DATA in kinds):
        node.kind = Kind.ACTIVATION
    elif not weights:
        node.kind = max(kinds, default=Kind.CONSTANT)
    else:
        node.expanded = node.op == "broadcast_in_dim" or any(x.expanded for x in node.inputs)
        affine = _affine_of(node)
        node.kind, node.affine = (
            (Kind.DERIVED, node.affine) if affine is None else (Kind.VIEW, affine)
        )
