"""Arithmetic on weights alone, as the steps of a plan."""

from __future__ import annotations

import string
from collections.abc import Callable, Hashable, Mapping

import numpy as np

from bridge._core.errors import BridgeValueError
from bridge._graph.addresses import moved_addresses
from bridge._graph.axes import dot_axes
from bridge._graph.evaluate import Run
from bridge._graph.nodes import Kind, Node, literals_of, scalar_of, unmoved
from bridge._plan.addresses import Addresses
from bridge._plan.infer import steps_for
from bridge._plan.inverse import literal
from bridge._plan.steps import Steps

_POWERS = {"sqrt": 0.5, "rsqrt": -0.5, "square": 2.0}
# A plan is text, so it holds no larger array than this.
LARGEST_LITERAL = 2**14


class Inexpressible(BridgeValueError):
    """An operation that plans do not have. The message is its name."""


def recipe_of(node: Node, given: Mapping[Node, Steps] | None = None) -> Steps:
    """The steps that compute a node from the model's arrays, or from those of `given` nodes."""
    given = given or {}

    def recipe(each: Hashable) -> Steps:
        assert isinstance(each, Node)
        if each in given:
            return list(given[each])
        if each.op == "weight":
            return [{"op": "source", "path": each.params["path"]}]
        if each.kind is Kind.CONSTANT:
            return _constant(each)
        if _is_moved(each):
            return steps_for(addresses(each), recipe)
        return _arithmetic(each, recipe)

    def addresses(each: Node) -> Addresses:
        if each in given or each.kind is Kind.CONSTANT or not _is_moved(each):
            number = _number(each)
            if number is None:
                return Addresses.of_array(each, each.shape)
            return Addresses.of_number(number, each.shape)
        if not each.moved:
            return addresses(each.inputs[0])
        indices = [Run().value(x) for x in each.inputs[len(each.moved) :]]
        return moved_addresses(each, list(map(addresses, each.moved)), indices)

    return recipe(node)


def _is_moved(node: Node) -> bool:
    if node.op == "cast" or (node.op == "convert_element_type" and node.is_float):
        return True
    return bool(node.moved) and all(x.kind is Kind.CONSTANT for x in node.inputs[len(node.moved) :])


def _number(node: Node) -> float | None:
    if node.kind is not Kind.CONSTANT or node.dtype.kind == "c":
        return None
    if (number := scalar_of(node)) is not None:
        return number
    value = Run().value(node)
    return float(value.flat[0]) if (value == value.flat[0]).all() else None


def _constant(node: Node) -> Steps:
    value = Run().value(node)
    is_large = node.size > LARGEST_LITERAL and _number(node) is None
    if is_large or node.dtype.kind == "c" or not np.isfinite(value).all():
        raise Inexpressible("a large or infinite constant")
    return literal(value)


def _arithmetic(node: Node, recipe: Callable[[Node], Steps]) -> Steps:
    op, params, numbers = node.op, node.params, list(map(_number, node.inputs))
    number = next((each for each in numbers if each is not None), None)
    if number is not None and np.isfinite(number) and len(numbers) == 2:
        is_first, operand = numbers[0] is None, node.inputs[numbers[0] is not None]
        if (
            operand.shape == node.shape
            and (steps := _with_number(op, number, is_first)) is not None
        ):
            return [*recipe(operand), *steps]
    unary: dict[str, dict[str, object]] = {
        **{name: {"op": "power", "value": power} for name, power in _POWERS.items()},
        "integer_pow": {"op": "power", "value": float(params.get("y", 1))},
        "exp": {"op": "exp"},
        "neg": {"op": "scale", "value": -1.0},
        "reduce_sum": {"op": "total", "axes": [int(axis) for axis in params.get("axes", ())]},
    }
    if op in unary:
        return [*recipe(node.inputs[0]), unary[op]]
    if op == "select_n" and (guard := _zero_guard(node)) is not None:
        return [*recipe(guard[0]), {"op": "if_zero", "value": guard[1]}]
    if op == "dot_general":
        inputs = list(map(recipe, node.inputs))
        return [{"op": "einsum", "subscripts": _subscripts(node), "inputs": inputs}]
    if op not in ("add", "sub", "mul", "div"):
        raise Inexpressible(op)
    first, second = map(recipe, node.inputs)
    if op in ("sub", "div"):
        second.append({"op": "scale" if op == "sub" else "power", "value": -1.0})
    return [{"op": "add" if op in ("add", "sub") else "multiply", "inputs": [first, second]}]


def _zero_guard(node: Node) -> tuple[Node, float] | None:
    """The array and the number, if the node is `where(array == 0, number, array)`."""
    test = unmoved(node.inputs[0])
    if test.op not in ("eq", "ne"):
        return None
    array, other = node.inputs[1:] if test.op == "eq" else node.inputs[:0:-1]
    is_guard = array in test.inputs and literals_of(test) == [0]
    number = _number(other)
    return (array, number) if is_guard and number is not None and np.isfinite(number) else None


def _with_number(op: str, number: float, is_first: bool) -> Steps | None:
    """For an array that `is_first`, or else second, in an operation with a number."""
    if op == "sub" and not is_first:
        return [{"op": "scale", "value": -1.0}, {"op": "shift", "value": number}]
    if op == "div" and not is_first:
        return [{"op": "power", "value": -1.0}, {"op": "scale", "value": number}]
    if op == "div" and number:
        return [{"op": "scale", "value": 1 / number}]
    if op == "pow" and is_first:
        return [{"op": "power", "value": number}]
    names = {"add": "shift", "sub": "shift", "mul": "scale", "max": "at_least"}
    return [{"op": names[op], "value": -number if op == "sub" else number}] if op in names else None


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
