"""The normal form: one spelling, with a name, for each idea in which models may differ a little.

An epsilon and a mask's fill become constants with a `role`, the curve inside a GELU becomes a
`gelu_gate`, and random numbers become a `draw`. Spellings that differ only by algebra, such as
`x * x` and `x ** 2`, are left as they are: the checker compares those by value.
"""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Iterable, Mapping

import jax.numpy as jnp
import numpy as np

from bridge._graph import kernels
from bridge._graph.axes import Params
from bridge._graph.draws import share_draws
from bridge._graph.evaluate import Run, stored
from bridge._graph.nodes import (
    Graph,
    Kind,
    Node,
    ancestors,
    constant,
    consumers_in,
    descendants,
    only_moves,
    scalar_of,
    unmoved,
)
from bridge._graph.slicing import slice_early

Consumers = Mapping[Node, list[Node]]

# Keras's 1e-3 is the largest epsilon in common use. From 1e-2 on, it changes ordinary outputs.
LARGEST_EPSILON = 5e-3
# In float32 a fill of this size swallows what it is added to, so adding it is selecting it.
_SWALLOWING_FILL = 1e8
# How far a GELU's coefficients may be from the usual ones: people round them by hand.
_GELU_SPREAD = 0.02
_POLYNOMIAL = ("add", "sub", "mul", "div", "neg", "square", "integer_pow", "cast")


def normalised(graph: Graph) -> Graph:
    """Rewrites the nodes of a graph that was just captured, in place."""
    nodes = ancestors(graph.roots)
    consumers = consumers_in(nodes)
    for node in nodes:
        if node.op in ("tanh", "erf", "erfc") and node.kind is not Kind.CONSTANT:
            _name_gelu(node)
        elif node.op in ("add", "max") and node.is_float and node.kind is not Kind.CONSTANT:
            _name_epsilon(node, consumers)
        if node.op in ("select_n", "add", "sub", "mul") and node.is_float:
            _name_fills(node, consumers)
    share_draws(nodes, consumers)
    for node in nodes:
        if node.op == "slice":
            slice_early(node)
    # Wrapped, so that each output has a node of its own even if it is an input or another output.
    outputs = {
        name: Node("cast", (node,), {}, node.shape, node.dtype, node.origin)
        for name, node in graph.outputs.items()
    }
    graph = dataclasses.replace(graph, outputs=outputs)
    _reorder(graph.roots)
    return graph


def _reorder(roots: Iterable[Node]) -> None:
    """Number the nodes again: in their old order, but each after the inputs that it gained."""
    done: set[Node] = set()
    for node in ancestors(roots):
        pending = [node]
        while pending:
            if not done.issuperset(pending[-1].inputs):
                pending += [each for each in pending[-1].inputs if each not in done]
            elif (top := pending.pop()) not in done:
                done.add(top)
                top.renumber()


def rounding_of(dtype: np.dtype) -> float:
    """The largest relative error of rounding to `dtype`."""
    return float(jnp.finfo(dtype).eps) / 2


def as_written(number: float, dtype: np.dtype) -> float:
    """The shortest decimal that rounds to `number` in `dtype`."""
    for digits in range(1, 17):
        short = float(f"{number:.{digits}g}")
        if abs(short) <= float(jnp.finfo(dtype).max) and float(np.asarray(short, dtype)) == number:
            return short
    return number


def _replace(node: Node, position: int, operand: Node) -> None:
    node.inputs = (*node.inputs[:position], operand, *node.inputs[position + 1 :])


def _name_epsilon(node: Node, consumers: Consumers) -> None:
    """A small number that keeps a root, a logarithm or a divisor away from zero."""
    numbers = [scalar_of(each) for each in node.inputs]
    position = 0 if numbers[0] is not None else 1
    number = numbers[position]
    if number is None or not 0 < number <= LARGEST_EPSILON:
        return
    for use in descendants(node, consumers, only_moves):
        if use.op == "pow" and unmoved(use.inputs[0]) is node:
            place = "under the root"
        elif use.op == "div" and unmoved(use.inputs[1]) is node:
            place = "in the divisor"
        else:
            places = {
                "sqrt": "under the root",
                "rsqrt": "under the root",
                "log": "in the logarithm",
            }
            place = (
                "in the divisor"
                if use.op == "integer_pow" and use.params["y"] < 0
                else places.get(use.op, "")
            )
        if place:
            literal = unmoved(node.inputs[position])
            value = np.asarray(
                as_written(number, literal.dtype if literal.is_float else node.dtype)
            )
            how = "added" if node.op == "add" else "as a floor"
            params = {"value": value, "role": "epsilon", "how": f"{how} {place}"}
            _replace(node, position, Node("constant", (), params, (), literal.dtype, node.origin))
            return


def _name_fills(node: Node, consumers: Consumers) -> None:
    """A huge number that a mask puts in place of a value, or adds to it."""
    for position, operand in enumerate(node.inputs):
        leaf = unmoved(operand)
        if leaf.op != "constant" or not leaf.is_float or "role" in leaf.params:
            continue
        if (size := _fill_size(leaf)) and _is_used_as_fill(node, position, size, consumers):
            _replace(node, position, _with_role(operand, node))


def _fill_size(leaf: Node) -> float:
    if leaf.dtype.kind == "c" or not leaf.size:
        return 0
    value = stored(leaf.params["value"])
    size = max(-float(value.min()), float(value.max()))
    return size if size >= kernels.SMALLEST_FILL else 0


def _is_used_as_fill(node: Node, position: int, size: float, consumers: Consumers) -> bool:
    if node.op == "select_n":
        test = unmoved(node.inputs[0])
        if unmoved(node.inputs[position]) in map(unmoved, test.inputs):
            return False  # A limit, written with `where`.
        if Kind.WEIGHTS not in test.kind:
            return True
    if node.op == "mul" and Kind.WEIGHTS in node.inputs[1 - position].kind:
        return False

    def is_on_the_way(each: Node) -> bool:
        return only_moves(each) or each.op in ("add", "sub", "neg", "select_n", "div", "mul")

    later = descendants(node, consumers, is_on_the_way)
    if node.op == "mul":  # Of the mask, and then added.
        sums = [
            each for each in later if each.op in ("add", "sub") and each.kind is Kind.ACTIVATION
        ]
        if not sums:
            return False
    return size >= _SWALLOWING_FILL or any(
        each.op in ("exp", "reduce_max", "reduce_min", "argmax") for each in later
    )


def _with_role(operand: Node, use: Node) -> Node:
    """A copy, since the same literal may be something else in another place."""
    if operand.op == "constant":
        return dataclasses.replace(
            operand, params={**operand.params, "role": "fill"}, origin=use.origin
        )
    inputs = (_with_role(operand.inputs[0], use), *operand.inputs[1:])
    return dataclasses.replace(operand, inputs=inputs)


def _name_gelu(node: Node) -> None:
    """`tanh(a x + b x³)` and `erf(a x)`, with about the coefficients that a GELU has."""
    usual = kernels.TANH_GELU if node.op == "tanh" else kernels.EXACT_GELU
    sign = -1.0 if node.op == "erfc" else 1.0
    frontier = {node.inputs[0]}
    for _ in range(8):
        latest = max(frontier, key=lambda each: each.number)
        if latest.op not in _POLYNOMIAL or any(
            each.kind is Kind.CONSTANT and each.size > 1 and scalar_of(each) is None
            for each in latest.inputs
        ):
            return
        frontier.remove(latest)
        frontier |= {each for each in latest.inputs if each.kind is not Kind.CONSTANT}
        if len(frontier) != 1 or (x := next(iter(frontier))).shape != node.shape:
            continue
        if (found := _coefficients(node.inputs[0], x, sign, usual)) is None:
            continue
        gate = {"curve": usual["curve"], **found}
        if node.op == "erfc":  # erfc(-u) is 1 + erf(u).
            inner = Node("gelu_gate", (x,), gate, node.shape, node.dtype, node.origin)
            node.op, node.inputs, node.params = "add", (constant(1.0, node.dtype), inner), {}
        else:
            node.op, node.inputs, node.params = "gelu_gate", (x,), gate
        return


def _coefficients(inner: Node, x: Node, sign: float, usual: Params) -> dict[str, float] | None:
    steps = ancestors([inner], lambda each: each is x or each.kind is Kind.CONSTANT)
    literals = [each for each in steps if each.kind is Kind.CONSTANT]
    points = np.array([1.0, 2.0, -0.3, 7.1, -31.0])
    given = {each: Run().value(each).flat[0] for each in literals}
    found = sign * Run(given={**given, x: points}).value(inner)
    cubic = (found[1] - 2 * found[0]) / 6
    linear = found[0] - cubic
    if found.dtype.kind == "c" or not np.allclose(
        found, linear * points + cubic * points**3, 1e-10, 0
    ):
        return None

    def is_near(spread: float) -> bool:
        pairs = (linear, usual["linear"]), (cubic, usual["cubic"])
        return all(math.isclose(a, b, rel_tol=spread, abs_tol=1e-12) for a, b in pairs)

    # Each literal was rounded once, and people type about seven digits.
    rounding = sum(rounding_of(each.dtype) for each in literals if each.is_float)
    if is_near(max(rounding, 1e-6)):
        return {"linear": usual["linear"], "cubic": usual["cubic"]}
    return {"linear": float(linear), "cubic": float(cubic)} if is_near(_GELU_SPREAD) else None
