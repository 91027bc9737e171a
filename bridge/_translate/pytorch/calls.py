"""The new text of a call."""

from __future__ import annotations

import ast
import copy
import functools
from typing import TYPE_CHECKING, Any

import torch

from bridge._translate.edits import bound_names
from bridge._translate.pytorch import axes, plumbing, references, weights
from bridge._translate.pytorch.code import Code, Refused, as_tuple, call, parsed
from bridge._translate.pytorch.inference import Operator
from bridge._translate.pytorch.kinds import Array, Layer, Many, has, layers_in, rank_of
from bridge._translate.pytorch.program import Function
from bridge._translate.pytorch.rules import PLACEMENT, RULES, Layout, apply, bind, rule_for
from bridge._translate.pytorch.sites import CallSite, as_function
from bridge._translate.pytorch.stock import is_stock, stock_base, stock_name
from bridge._translate.pytorch.tables.layers import CLASSES, FUNCTIONS, KEPT

if TYPE_CHECKING:
    from bridge._translate.pytorch.expressions import Writer
    from bridge._translate.pytorch.layout import Layouts

_CONTAINERS = {"ModuleList": "List", "ParameterList": "List", "ModuleDict": "Dict"}
_CONTAINERS |= {"ParameterDict": "Dict", "Sequential": "Sequential"}
_LOOPING = (len, list, tuple, enumerate, zip, reversed, iter)
_WALKS = {
    "parameters": "parameters",
    "named_parameters": "named_parameters",
    "modules": "modules",
}


def with_arguments(text: str, *added: str) -> str:
    """A call with more keywords. A last comma stays last, and so do the lines that it keeps."""
    node = parsed(text)
    assert isinstance(node, ast.Call)
    parts: list[ast.expr | ast.keyword] = [*node.args, *node.keywords]
    if not parts:
        return f"{text[:-1]}{', '.join(added)})"
    last = max(parts, key=lambda each: (each.end_lineno, each.end_col_offset))
    is_bare = isinstance(last, ast.GeneratorExp) and last.end_col_offset == node.end_col_offset
    if is_bare:
        return call(ast.unparse(node.func), ast.unparse(last), *added)
    lines = text.splitlines()
    tail = lines[(last.end_lineno or 2) - 2].encode()[last.end_col_offset :].decode()
    tail = "".join(line.partition("#")[0] for line in [tail, *lines[(last.end_lineno or 2) - 1 :]])
    return (
        f"{text[:-1]}{', '.join(added)},)" if "," in tail else f"{text[:-1]}, {', '.join(added)})"
    )


def call_text(writer: Writer, node: ast.Call, picked: int | None = None) -> str:
    inference, function = writer.inference, node.func
    if (operator := inference.operator(node)) is not None:
        return _operator(writer, node, operator, picked)
    callee = writer.program.resolve(function)
    if isinstance(function, ast.Attribute):
        if function.attr == "warning_once":  # Transformers adds it to every logger.
            return writer.spliced(node, {function: f"{writer.text(function.value)}.warning"})
        if function.attr == "_init_weights" and plumbing.is_pretrained(
            writer.program.owner(node) or object
        ):
            return with_arguments(writer.spliced(node), f"rngs={writer.context.rngs(node)}")
        if inference.is_super(function.value) and function.attr == "__init__":
            return _super_init(writer, node)
        if (text := _of_module(writer, node, function)) is not None:
            return text
    if (text := _builtin(writer, node, callee)) is not None:
        return text
    given: dict[ast.AST, str] = {}
    callees = inference.callees(node)
    if any(isinstance(each, Function) for each in callees) and not writer.context.is_running(node):
        # A function that initialises a weight must be given the variable.
        writer.raw.update(weights.bare(each) for each in node.args)
    if getattr(function, "attr", "") == "forward" and layers_in(inference.values(function.value)):  # type: ignore[attr-defined]
        given[function] = writer.text(function.value)  # type: ignore[attr-defined]
    if getattr(callee, "__module__", "") == "einops.einops":
        given |= {each: writer.code(each) for each in node.args[:1]}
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


def _takes_rngs(writer: Writer, node: ast.Call, callee: Any) -> bool:
    if isinstance(callee, type) and stock_name(callee) in FUNCTIONS:
        return False
    if isinstance(callee, type) and issubclass(callee, torch.nn.Module):
        return is_stock(callee) or writer.context.has_constructor(callee)
    return writer.context.takes_rngs(callee)


def _share_signature(writer: Writer, callees: list[Any]) -> None:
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


def _check_reachable(writer: Writer, node: ast.Call, callees: list[Any]) -> None:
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
    owner = writer.program.resolve(getattr(node.func, "value", node))
    if isinstance(owner, type) and issubclass(owner, torch.autograd.Function):
        raise Refused("a torch.autograd.Function has no translation. Write it with operators")


def _builtin(writer: Writer, node: ast.Call, callee: Any) -> str | None:
    inference, args = writer.inference, node.args
    if any(callee is each for each in _LOOPING):
        return writer.spliced(node, {each: writer.sequence(each) for each in args})
    if callee is isinstance and len(args) == 2:
        if writer.program.resolve(args[1]) is torch.nn.Identity:
            return f"{writer.head(args[0])} is jax.nn.identity"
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


def _sequential(writer: Writer, node: ast.Call, head: str) -> str:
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


def _super_init(writer: Writer, node: ast.Call) -> str:
    owner, head = writer.program.owner(node) or object, "super().__init__"
    base = next(each for each in owner.__mro__[1:] if "__init__" in vars(each))
    name = stock_name(base)
    if base is torch.nn.Module or plumbing.is_plain_base(base):
        return f"{head}()"
    if name in ("nn.Sequential", "nn.ModuleList", "nn.ModuleDict"):
        return (
            _sequential(writer, node, head)
            if name == "nn.Sequential"
            else writer.spliced(node, {node.func: head})
        )
    if name is None or name in KEPT:
        text = writer.spliced(node, {node.func: head})
        return (
            with_arguments(text, "rngs=rngs")
            if issubclass(base, torch.nn.Module) or writer.context.takes_rngs(base)
            else text
        )
    found = rule_for(f"nn.{stock_base(owner).__name__}")
    if found is None or stock_base(owner).__name__ not in CLASSES:
        raise Refused("a subclass of this layer has no translation. Hold the layer as an attribute")
    layer = stock_base(owner)
    spread = [each.value for each in node.keywords if not each.arg]
    keys = [getattr(v, "keys", ()) for each in spread for v in writer.inference.values(each)]
    if has(node.args, ast.Starred) or any(keys) or (spread and "BatchNorm" in layer.__name__):
        # The arguments have PyTorch's names, so a factory reads them.
        factory = references.factory(writer.context, layer, node)
        text = with_arguments(writer.spliced(node, {node.func: factory}), "rngs=rngs")
        return f"vars(self).update(vars({text}))"
    made = Code(_by_rule(writer, node, Operator(f"nn.{layer.__name__}", node.args), None, True))
    text = _as_base_call(writer, made, CLASSES[layer.__name__][4:], head)
    return with_arguments(text, *(f"**{writer.head(each)}" for each in spread)) if spread else text


def _as_base_call(writer: Writer, made: Code, kind: str, head: str) -> str:
    """The call of a helper that sets PyTorch's defaults, with those written out."""
    node = parsed(made)
    assert isinstance(node, ast.Call)
    args = [Code(ast.unparse(each)) for each in node.args]
    kwargs = {str(each.arg): ast.unparse(each.value) for each in node.keywords}
    defaults: dict[str, str] = {}
    if kind in ("Linear", "Conv", "ConvTranspose"):
        fan = f"{args[kind == 'ConvTranspose']:*}"
        if "groups" in kwargs:
            kwargs["feature_group_count"] = kwargs.pop("groups")
            fan = f"{fan} // {Code(kwargs['feature_group_count']):/}"
        fan = fan if kind == "Linear" else f"{fan} * math.prod({args[2]})"
        writer.before.append(f"init = {writer.context.helper('uniform')}({Code(fan):.} ** -0.5)")
        defaults = {"kernel_init": "init", "bias_init": "init"}
        defaults |= {"Conv": {"padding": "0"}, "ConvTranspose": {"transpose_kernel": "True"}}.get(
            kind, {}
        )
    elif kind == "Embed":
        if len(args) > 2:
            raise Refused("a subclass of Embedding with `padding_idx` has no translation")
        defaults = {"embedding_init": "nnx.initializers.normal(1.0)"}
    elif kind.endswith("Norm") and kind != "RMSNorm":
        defaults = {"momentum": "0.9"} if kind == "BatchNorm" else {"epsilon": "1e-5"}
        defaults["use_fast_variance"] = "False"
    return call(head, *args, **(defaults | kwargs))


def _operator(writer: Writer, node: ast.Call, operator: Operator, picked: int | None) -> str:
    space, _, name = operator.name.partition(".")
    layouts = writer.layouts
    if space == "nn" and name in _CONTAINERS:
        head = f"nnx.{_CONTAINERS[name]}"
        return (
            _sequential(writer, node, head)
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
        text = _by_rule(writer, node, operator, picked)
    return between_moves(layouts, node, text) if space == "nn" else text


def _only_places(writer: Writer, node: ast.Call) -> bool:
    """Whether `**` passes only a device, and a type that is None."""
    spread = [writer.inference.values(k.value) for k in node.keywords if not k.arg]
    keys = {key for values in spread for each in values for key in getattr(each, "keys", ())}
    return bool(keys) and keys <= {"device", "dtype"} and not has(node.args, ast.Starred)


def _by_rule(
    writer: Writer, node: ast.Call, operator: Operator, picked: int | None, is_base: bool = False
) -> str:
    found = rule_for(operator.name)
    if found is None:
        raise Refused("it has no translation to NNX")
    keywords = [k for k in node.keywords if k.arg or not (is_base or _only_places(writer, node))]
    bound = bind(found, operator.args, keywords)
    given: dict[str, Any] = {
        name: [*map(writer.code, each)] if isinstance(each, tuple) else writer.code(each)
        for name, each in bound.items()
    }
    site = CallSite(writer.context, node, writer.before)
    site.picked, site.can_name = picked, operator.name not in FUNCTIONS
    if site.is_last and "dim" in found.signature.parameters and not operator.name.startswith("nn."):
        rank = rank_of(writer.inference.values(bound["input"])) or 0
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
    text = site.finished(apply(found, site, given))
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
