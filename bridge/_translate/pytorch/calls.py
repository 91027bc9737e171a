"""The new text of a call."""

from __future__ import annotations

import ast
import copy
from collections.abc import Sequence
from typing import TYPE_CHECKING

import torch

from bridge._translate.pytorch import axes, plumbing, weights
from bridge._translate.pytorch.bases import super_init
from bridge._translate.pytorch.code import Refused, as_tuple, call, with_arguments
from bridge._translate.pytorch.kinds import Layer, Many, arrays_in, has, layers_in
from bridge._translate.pytorch.names import Function
from bridge._translate.pytorch.operators import operator_text
from bridge._translate.pytorch.references import class_name
from bridge._translate.pytorch.stock import is_stock, stock_name
from bridge._translate.pytorch.tables.layers import FUNCTIONS

if TYPE_CHECKING:
    from bridge._translate.pytorch.writer import Writer

_LOOPING = (len, list, tuple, enumerate, zip, reversed, iter)
_WALKS = {
    "parameters": "parameters",
    "named_parameters": "named_parameters",
    "modules": "modules",
}


def call_text(writer: Writer, node: ast.Call, picked: int | None = None) -> str:
    inference, function = writer.inference, node.func
    if (operator := inference.operator(node)) is not None:
        return operator_text(writer, node, operator, picked)
    callee = writer.program.resolve(function)
    if isinstance(function, ast.Attribute):
        if function.attr == "values" and (parts := _parts(writer, function.value)):
            return parts
        if function.attr == "warning_once":  # Transformers adds it to every logger.
            return writer.spliced(node, {function: f"{writer.text(function.value)}.warning"})
        if function.attr == "_init_weights" and plumbing.is_pretrained(
            writer.program.owner(node) or object
        ):
            return with_arguments(writer.spliced(node), f"rngs={writer.context.rngs(node)}")
        if function.attr == "train" and (text := _switch(writer, node, function.value)):
            return text
        base = inference.base(node)
        if base and function.attr == "forward":
            name = (
                class_name(writer.context, base) if is_stock(base) else writer.text(function.value)
            )
            return writer.spliced(node, {function: f"{name}.__call__"})
        if function.attr == "__init__" and (inference.is_super(function.value) or is_stock(base)):
            return super_init(writer, node)
        if (text := _of_module(writer, node, function)) is not None:
            return text
    if (text := _builtin(writer, node, callee)) is not None:
        return text
    given: dict[ast.AST, str] = {}
    callees = inference.callees(node)
    if any(isinstance(each, Function) for each in callees) and not writer.context.is_running(node):
        # A function that initialises a weight must be given the variable.
        writer.raw.update(weights.bare(each) for each in node.args)
    elif any(isinstance(each, Function) for each in callees):
        # It cannot tell a buffer from an array, as it can a parameter.
        for each in (*node.args, *(keyword.value for keyword in node.keywords)):
            is_parameter = any(a.weight is not None for a in arrays_in(inference.values(each)))
            if weights.is_variable(inference, each) and not is_parameter:
                given[each] = writer.code(each)
    match function:
        case ast.Attribute(value=layer, attr="forward") if layers_in(inference.values(layer)):
            given[function] = writer.text(layer)
    if getattr(callee, "__module__", "") == "einops.einops":
        for each in node.args[:1]:  # It takes no variable, even one that might have been `None`.
            text = writer.code(each)
            is_boxed = weights.is_variable(inference, each) and text == writer.original(each)
            given[each] = f"{text}[...]" if is_boxed else text
        if node in writer.layouts.operands:
            ends = writer.layouts.is_last(node), writer.layouts.graph.is_last(node)
            if any(ends):
                given[node.args[1]] = repr(axes.pattern_for(axes.literal(node.args[1]), *ends))
    _check_reachable(writer, node, callees)
    text = writer.spliced(node, given)
    if any(_takes_rngs(writer, node, each) for each in callees):
        _share_signature(writer, callees)
        return with_arguments(text, f"rngs={writer.context.rngs(node)}")
    return text


def _parts(writer: Writer, node: ast.expr) -> str | None:
    """The list that stands for a `Sequential`'s `_modules`, without the names."""
    if not isinstance(node, ast.Attribute) or node.attr != "_modules":
        return None
    text = writer.sequence(node.value)
    return text if text.endswith(".layers") and text != writer.text(node.value) else None


def _switch(writer: Writer, node: ast.Call, owner: ast.expr) -> str | None:
    """NNX's `train` takes no flag."""
    layers = layers_in(writer.inference.values(owner))
    given = [*node.args, *(keyword.value for keyword in node.keywords)]
    is_own = any(writer.program.member(each.cls, "train") for each in layers)
    if not given or is_own or not (layers or writer.inference.is_super(owner)):
        return None
    head, mode = writer.head(owner), writer.code(given[0])
    if isinstance(mode.literal, bool):
        return f"{head}.{'train' if mode.literal else 'eval'}()"
    return f"{head}.train() if {mode:?} else {head}.eval()"


def _takes_rngs(writer: Writer, node: ast.Call, callee: object) -> bool:
    if isinstance(callee, type) and stock_name(callee) in FUNCTIONS:
        return False
    if isinstance(callee, type) and issubclass(callee, torch.nn.Module):
        return is_stock(callee) or writer.context.has_constructor(callee)
    return writer.context.takes_rngs(callee)


def _share_signature(writer: Writer, callees: Sequence[object]) -> None:
    """All that one call may reach must take what it passes."""
    for each in callees:
        if isinstance(each, Function) and not writer.program.scopes(each):
            writer.context.needs.takes_rngs.add(each)
        elif (
            isinstance(each, type)
            and issubclass(each, torch.nn.Module)
            and not is_stock(each)
            and not writer.context.has_constructor(each)
        ):
            writer.context.needs.made_alike.add(each)


def _check_reachable(writer: Writer, node: ast.Call, callees: Sequence[object]) -> None:
    for each in callees:
        if isinstance(each, Layer) and writer.context.is_running(node):
            is_recurrent = issubclass(each.cls, torch.nn.RNNBase)
            kinds = [
                v.kind
                for a in node.args[:1]
                for v in writer.inference.values(a)
                if isinstance(v, Many)
            ]
            if is_recurrent and kinds:
                raise Refused("a packed sequence's shape depends on values, which jit forbids")


def _builtin(writer: Writer, node: ast.Call, callee: object) -> str | None:
    inference, args = writer.inference, node.args
    if callee is len and (parts := _parts(writer, args[0])):
        return call("len", parts)
    if any(callee is each for each in _LOOPING):
        return writer.spliced(node, {each: writer.sequence(each) for each in args})
    if callee is isinstance and len(args) == 2:
        if writer.program.resolve(args[1]) is torch.nn.Identity:
            return f"{writer.head(args[0])} is jax.nn.identity"
        if writer.program.resolve(args[1]) is torch.nn.Module and _is_function(writer, args[0]):
            return call("callable", writer.text(args[0]))
        if isinstance(args[1], ast.Tuple):
            classes = list(
                dict.fromkeys(
                    writer.text(each) for each in args[1].elts if not writer.program.is_absent(each)
                )
            )
            return call(
                "isinstance",
                writer.text(args[0]),
                classes[0] if len(classes) == 1 else as_tuple(classes),
            )
    if callee is hasattr and axes.literal(args[1]) == "weight":
        return f"{writer.context.helper('weight_of')}({writer.text(args[0])}) is not None"
    if callee is copy.deepcopy and layers_in(inference.values(args[0])):
        return call(
            writer.context.helper("clone"), writer.text(args[0]), rngs=writer.context.rngs(node)
        )
    if any(callee is each for each in (float, int, bool)) and args:
        writer.check_test(args[0])
    return None


def _is_function(writer: Writer, node: ast.expr) -> bool:
    """Whether it was a layer that becomes a function, and never anything else that is called."""
    values = writer.inference.values(node)
    is_layer = any(stock_name(each.cls) in FUNCTIONS for each in layers_in(values))
    return is_layer and not any(map(callable, values))


def _of_module(writer: Writer, node: ast.Call, function: ast.Attribute) -> str | None:
    layers, name = layers_in(writer.inference.values(function.value)), function.attr
    if not layers or any(writer.program.member(each.cls, name) for each in layers):
        return None
    is_sequential = any(issubclass(each.cls, torch.nn.Sequential) for each in layers)
    if name == "parameters" and writer.context.is_running(node):
        text = f"jax.tree.leaves(nnx.state({writer.text(function.value)}, nnx.Param))"
        return f"iter({text})" if _is_in_next(writer, node) else text
    if name in _WALKS and not node.args and not node.keywords:
        text = call(writer.context.helper(_WALKS[name]), writer.text(function.value))
        return f"iter({text})" if _is_in_next(writer, node) else text
    if name == "children" and is_sequential:
        return writer.sequence(function.value)
    if name == "children":
        pairs = f"nnx.iter_children({writer.text(function.value)})"
        return f"(m for _, m in {pairs} if isinstance(m, nnx.Module))"
    if name == "named_children":
        return call(writer.context.helper(name), writer.text(function.value))
    if name == "named_modules":
        pairs = f"nnx.iter_modules({writer.text(function.value)})"
        return f'((".".join(map(str, path)), module) for path, module in {pairs})'
    if name in ("cuda", "cpu", "float") or (
        name == "to" and not has(writer.inference.values((node.args or [node])[0]), torch.dtype)
    ):
        return writer.text(function.value)
    if name in ("append", "extend", "insert") and is_sequential:
        return writer.spliced(node, {function: f"{writer.sequence(function.value)}.{name}"})
    if name == "generate_square_subsequent_mask":
        return call(writer.context.helper("causal_mask"), writer.text(node.args[0]))
    if name == "post_init" and any(plumbing.is_pretrained(each.cls) for each in layers):
        for each in layers:
            if method := writer.program.member(each.cls, "_init_weights"):
                writer.context.needs.takes_rngs.add(method)
        return with_arguments(writer.spliced(node), f"rngs={writer.context.rngs(node)}")
    return None


def _is_in_next(writer: Writer, node: ast.Call) -> bool:
    return writer.program.resolve(getattr(writer.program.parent(node), "func", node)) is next
