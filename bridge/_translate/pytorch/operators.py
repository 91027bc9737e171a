"""The new text of a call of one of PyTorch's functions, methods or layers."""

from __future__ import annotations

import ast
import functools
from typing import TYPE_CHECKING

import torch

from bridge._translate.edits import bound_names
from bridge._translate.pytorch import axes, references
from bridge._translate.pytorch.code import Code, Refused, call, parsed, with_arguments
from bridge._translate.pytorch.inference import Operator
from bridge._translate.pytorch.kinds import Array, Many, has, layers_in, rank_of
from bridge._translate.pytorch.names import Function
from bridge._translate.pytorch.rules import PLACEMENT, RULES, Layout, apply_guarded, bind, rule_for
from bridge._translate.pytorch.sites import CallSite, as_function
from bridge._translate.pytorch.tables.layers import FUNCTIONS, KEPT

if TYPE_CHECKING:
    from bridge._translate.pytorch.layout import Layouts
    from bridge._translate.pytorch.writer import Writer

_CONTAINERS = {"ModuleList": "List", "ParameterList": "List", "ModuleDict": "Dict"}
_CONTAINERS |= {"ParameterDict": "Dict", "Sequential": "Sequential"}


def operator_text(writer: Writer, node: ast.Call, operator: Operator, picked: int | None) -> str:
    space, _, name = operator.name.partition(".")
    layouts = writer.layouts
    if space == "nn" and name in _CONTAINERS:
        head = references.class_name(writer.context, writer.program.resolve(node.func))
        head = head or f"nnx.{_CONTAINERS[name]}"
        return (
            sequential(writer, node, head)
            if name == "Sequential"
            else writer.spliced(node, {node.func: head})
        )
    if operator.name in KEPT:
        given = [writer.text(each) for each in node.args]
        named = {
            k.arg: writer.text(k.value) for k in node.keywords if k.arg and k.arg not in PLACEMENT
        }
        spread = [f"**{writer.head(k.value)}" for k in node.keywords if not k.arg]
        return call(
            writer.context.helper(name), *given, *spread, **named, rngs=writer.context.rngs(node)
        )
    if name == "generate_square_subsequent_mask":
        return call(writer.context.helper("causal_mask"), writer.text(node.args[0]))
    if name == "checkpoint":
        return _checkpoint(writer, node)
    if name == "item" and writer.context.is_running(node):
        raise Refused("Python reads a tensor's value here, which jit forbids")
    if name in ("item", "tolist") and space == "Tensor":
        return f"{Code(writer.concrete(operator.args[0])):.}.{name}()"
    if space == "nn" and name in ("Rearrange", "Reduce"):
        options = dict(zip(("pattern", "reduction"), map(writer.text, node.args), strict=False))
        options |= {k.arg: writer.text(k.value) for k in node.keywords if k.arg}
        spread = [f"**{writer.head(k.value)}" for k in node.keywords if not k.arg]
        return einops_layer(layouts, node, name, options, *spread)
    if node in layouts.orders and (layouts.is_last(node) or layouts.graph.is_last(node)):
        order = axes.permutation(
            layouts.orders[node], layouts.is_last(node), layouts.graph.is_last(node)
        )
        operand = writer.head(operator.args[0])
        return operand if order == sorted(order) else f"{operand}.transpose{tuple(order)}"
    if space == "nn" and references.is_spread(node) and not _only_places(writer, node):
        if rule_for(operator.name) is None:
            raise Refused("it has no translation to NNX")
        head = references.factory(writer.context, writer.program.resolve(node.func), node)
        text = with_arguments(
            writer.spliced(node, {node.func: head}), f"rngs={writer.context.rngs(node)}"
        )
    else:
        text = by_rule(writer, node, operator, picked)
    return between_moves(layouts, node, text) if space == "nn" else text


def _only_places(writer: Writer, node: ast.Call) -> bool:
    """Whether `**` passes only a device, and a type that is None."""
    spread = [writer.inference.values(k.value) for k in node.keywords if not k.arg]
    return all(map(references.placement, spread)) and not has(node.args, ast.Starred)


def by_rule(
    writer: Writer, node: ast.Call, operator: Operator, picked: int | None, is_base: bool = False
) -> str:
    found = rule_for(operator.name)
    if found is None:
        raise Refused("it has no translation to NNX")
    keywords = [k for k in node.keywords if k.arg or not (is_base or _only_places(writer, node))]
    typed = [k for k in keywords if k.arg == "dtype" and k.arg not in found.signature.parameters]
    unset = [k for k in typed if not has(writer.inference.values(k.value), torch.dtype)]
    keywords = [k for k in keywords if k not in unset]
    bound = bind(found, operator.args, keywords)
    given: dict[str, Code | list[Code]] = {
        name: [*map(writer.code, each)] if isinstance(each, tuple) else writer.code(each)
        for name, each in bound.items()
    }
    site = CallSite(writer.context, node, writer.before)
    site.picked, site.can_name = picked, operator.name not in FUNCTIONS
    if site.is_last and "dim" in found.signature.parameters and not operator.name.startswith("nn."):
        operand = given["input"]
        rank = rank_of(operand.values if isinstance(operand, Code) else ()) or 0
        old = (
            axes.literal(bound["dim"])
            if "dim" in bound
            else found.signature.parameters["dim"].default
        )
        new = [axes.renumbered(each, rank) for each in axes.as_axes(old) or ()]
        given["dim"] = Code(repr(new[0] if isinstance(old, int) else tuple(new)))
    if found is RULES["nn.Parameter"]:
        given |= {k.arg: writer.code(k.value) for k in keywords if k.arg == "requires_grad"}
    if operator.name in FUNCTIONS and found.layout is not Layout.LAST:
        site.is_last = False
    text, guards = apply_guarded(found, site, given)
    text = site.finished(text)
    kinds = [writer.code(k.value) for k in unset]
    for guard in (*guards, *(references.untyped(each) for each in kinds if not each.is_none)):
        site.require(guard)
    if operator.name in FUNCTIONS:
        scopes = writer.program.scopes(node)
        return as_function(text, _rebound(scopes[0]) if scopes else set())
    return text if site.picked is None else f"{Code(text):.}[{site.picked}]"


@functools.lru_cache(maxsize=256)
def _rebound(function: Function) -> set[str]:
    """The variables that may change after a lambda has been made."""
    return {
        n.id
        for n in ast.walk(function)
        if isinstance(n, ast.Name)
        and n.id in bound_names(function)
        and isinstance(n.ctx, ast.Store)
    }


def einops_layer(
    layouts: Layouts, site: ast.Call, name: str, options: dict[str, str], *spread: str
) -> str:
    ends = layouts.graph.is_last(("enter", site)), layouts.graph.is_last(("leave", site))
    pattern = Code(options["pattern"]).literal
    if any(ends) and ("enter", site) not in layouts.wanted and axes.sides(pattern):
        options = {**options, "pattern": repr(axes.pattern_for(pattern, *ends))}
    return between_moves(
        layouts, site, call("partial", f"einops.{name.lower()}", *spread, **options)
    )


def between_moves(layouts: Layouts, node: ast.Call, text: str) -> str:
    """A layer whose neighbours in a `Sequential` have another layout."""
    own = layouts.wanted.get(("enter", node)) or layouts.wanted.get(("leave", node))
    enter = layouts.move(("enter", node), own) if ("enter", node) in layouts.wanted else None
    leave = layouts.move(own, ("leave", node)) if ("leave", node) in layouts.wanted else None
    if not (enter or leave):
        return text
    function = parsed(text)
    if isinstance(function, ast.Lambda):
        body = ast.unparse(function.body)
        if enter and body.startswith("x.") and "x" not in body[2:].replace("x.shape[0]", ""):
            body, enter = f"jnp.moveaxis(x, {enter[0]}, {enter[1]}){body[1:]}", None
        if leave:
            body, leave = f"jnp.moveaxis({body}, {leave[0]}, {leave[1]})", None
        text = f"lambda {ast.unparse(function.args)}: {body}"
    moves = [f"lambda x: jnp.moveaxis(x, {m[0]}, {m[1]})" if m else None for m in (enter, leave)]
    return call("nnx.Sequential", moves[0], text, moves[1]) if enter or leave else text


def _checkpoint(writer: Writer, node: ast.Call) -> str:
    function, *args = node.args
    named = {
        k.arg: writer.text(k.value)
        for k in node.keywords
        if k.arg and k.arg not in ("use_reentrant", "preserve_rng_state")
    }
    texts = [writer.text(each) for each in args]
    is_layer = bool(layers_in(writer.inference.values(function)))
    if (
        not is_layer
        or named
        or not all(has(writer.inference.values(e) or [Array()], Array) for e in args)
    ):
        return call(writer.head(function), *texts, **named)  # The same values, with more memory.
    return call("nnx.remat(lambda layer, *args: layer(*args))", writer.text(function), *texts)


def sequential(writer: Writer, node: ast.Call, head: str) -> str:
    only = node.args[0] if len(node.args) == 1 else None
    kinds = (
        [each.kind for each in writer.inference.values(only) if isinstance(each, Many)]
        if only
        else []
    )
    is_named = isinstance(only, ast.Call) and "OrderedDict" in ast.unparse(only.func)
    if only is None or not (is_named or any(issubclass(kind, dict) for kind in kinds)):
        return writer.spliced(node, {node.func: head})
    pairs = (
        getattr(only.args[0], "elts", None) if isinstance(only, ast.Call) and only.args else None
    )
    if pairs and all(isinstance(each, ast.Tuple) for each in pairs):
        return call(head, *(writer.text(each.elts[1]) for each in pairs))
    return f"{head}(*{writer.head(only)}.values())"
