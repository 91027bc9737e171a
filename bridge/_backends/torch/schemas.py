"""What an operator's schema says of one call of it."""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeAlias

import torch

Operator = torch._ops.OpOverload
# An operator's argument. Only its schema says which it is: a tensor, a number, a list, a name.
# A tensor is a node in the graph, one without data in the trace, and an array in a lowering.
Argument: TypeAlias = Any
# These say where a tensor lives, or what the result's own type shows.
_PLACEMENT = frozenset(
    {"dtype", "layout", "device", "pin_memory", "memory_format", "non_blocking", "generator"}
)
# These update running statistics, although their schemas do not say so.
_WRITE_UNANNOUNCED = ("batch_norm", "native_batch_norm", "instance_norm")
VMAP_START, VMAP_END = "_vmap_increment_nesting", "_vmap_decrement_nesting"


def name_of(operator: Operator) -> str:
    """Without its overload, or the underscore of an operator that works in place."""
    name: str = operator.overloadpacket.__name__
    return name if name.endswith("__") else name.removesuffix("_")


def bound(
    operator: Operator, args: Sequence[Argument], kwargs: Mapping[str, Argument]
) -> tuple[list[Argument], dict[str, Argument]]:
    """The arguments as a lowering takes them."""
    positional, keywords = [], {}
    for i, parameter in enumerate(operator._schema.arguments):
        value = args[i] if i < len(args) else kwargs.get(parameter.name, parameter.default_value)
        length = getattr(parameter, "N", None)  # One number may stand for a list of that length.
        if length and isinstance(value, int):
            value = [value] * length
        if not parameter.kwarg_only:
            positional.append(value)
        elif parameter.name not in _PLACEMENT:
            keywords[parameter.name] = value
    return positional, keywords


def named(
    operator: Operator, args: Sequence[Argument], kwargs: Mapping[str, Argument]
) -> dict[str, Argument]:
    """Every argument by its name, with defaults."""
    parameters = operator._schema.arguments
    given = dict(zip((each.name for each in parameters), args, strict=False))
    return {each.name: each.default_value for each in parameters} | given | dict(kwargs)


def destinations(operator: Operator) -> list[str]:
    """The arguments that get the results: the first, or those such as `out=`."""
    parameters = operator._schema.arguments
    if torch.Tag.inplace_view in operator.tags:  # It changes how memory is seen, not what it holds.
        return []
    if outs := [each.name for each in parameters if each.is_out]:
        return outs
    return [each.name for each in parameters[:1] if each.alias_info and each.alias_info.is_write]


@functools.cache
def out_of_place(operator: Operator) -> Operator:
    """The twin that returns what `operator` writes to its destinations, if there is one."""

    def inputs(each: Operator) -> list[str]:
        return [str(a.type) for a in each._schema.arguments if not a.is_out]

    if not destinations(operator) and torch.Tag.inplace_view not in operator.tags:
        return operator
    name = name_of(operator)
    name = f"__{name[3:]}" if name.startswith("__i") else name  # `__iand__` is `__and__`.
    namespace, wanted = getattr(torch.ops, operator.namespace), inputs(operator)
    for packet in (getattr(namespace, each, None) for each in (name, f"{name}_functional")):
        for twin in (getattr(packet, each) for each in (packet.overloads() if packet else ())):
            if not twin._schema.is_mutable and inputs(twin)[: len(wanted)] == wanted:
                return twin
    return operator


def has_effects(node: torch.fx.Node) -> bool:
    """Whether the node matters even if nothing reads it. Assertions are taken to hold."""
    if node.op in ("placeholder", "output"):
        return True
    if isinstance(node.target, Operator):
        return node.target._schema.is_mutable or name_of(node.target) in _WRITE_UNANNOUNCED
    is_vmap = getattr(node.target, "__name__", "") in (VMAP_START, VMAP_END)
    return is_vmap or isinstance(node.target, torch._ops.HigherOrderOperator)


def like_of(node: torch.fx.Node) -> Argument:
    """The node's value as PyTorch traced it: a tensor without data, a symbol, or a list of them."""
    return node.meta.get("val")


def mapped(function: Callable[[torch.fx.Node], object], arguments: object) -> Argument:
    """`arguments` with `function` applied to each node, in plain lists that JAX can look into."""
    if isinstance(arguments, torch.fx.Node):
        return function(arguments)
    if isinstance(arguments, list | tuple):
        return [mapped(function, each) for each in arguments]
    if isinstance(arguments, Mapping):
        return {name: mapped(function, each) for name, each in arguments.items()}
    return arguments
