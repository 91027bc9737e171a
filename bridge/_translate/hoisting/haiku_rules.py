"""Haiku's functions and initializers."""

from __future__ import annotations

import ast
import inspect
import re
from collections.abc import Callable

import haiku as hk
import jax
import jax.numpy as jnp

from bridge._translate.hoisting import transforms
from bridge._translate.hoisting.dialect import Unsupported
from bridge._translate.hoisting.haiku_adapters import Adapter
from bridge._translate.hoisting.haiku_layers import STOCKS
from bridge._translate.hoisting.layout import state_attribute
from bridge._translate.hoisting.printer import Context, Printer
from bridge._translate.hoisting.printing import call_text
from bridge._translate.hoisting.program import Site
from bridge._translate.hoisting.sites import is_initializer, used_sites
from bridge._translate.hoisting.syntax import (
    atom,
    bind,
    last_name,
    literal,
    operation,
    own_attribute,
    positional_names,
)
from bridge._translate.source import Definition

_NAMES = {
    id(hk.Module): "nnx.Module",
    id(hk.initializers.Initializer): "nnx.initializers.Initializer",
    id(hk.one_hot): "jax.nn.one_hot",
    **{
        id(getattr(hk, n)): f"jax.lax.{n}"
        for n in ("scan", "cond", "switch", "fori_loop", "while_loop", "map")
    },
    **{id(getattr(hk, n)): f"jax.{n}" for n in ("grad", "value_and_grad", "eval_shape")},
    id(hk.remat): "jax.checkpoint",
}
_HELPERS = {id(hk.PRNGSequence): "key_sequence", id(hk.dynamic_unroll): "dynamic_unroll"}
_KINDS = hk.initializers


def initializer(cls: type, args: dict[str, str], helper: Callable[[str], str]) -> str:
    """NNX's initializers take a key first, and some lack a mean."""
    offset = args.pop("mean", None)
    if cls is _KINDS.Constant:
        return f"nnx.initializers.constant({args['constant']})"
    if cls is _KINDS.RandomNormal:
        text = f"nnx.initializers.normal({args.get('stddev', '1.0')})"
    elif cls is _KINDS.TruncatedNormal:
        text = call_text("nnx.initializers.truncated_normal", [args.pop("stddev", "1.0")], args)
    elif cls is _KINDS.RandomUniform:
        offset, top = args.get("minval", "0"), args.get("maxval", "1.0")
        extent = top if literal(offset) == 0 else operation(top, "-", offset)
        text = f"nnx.initializers.uniform({extent})"
    elif cls is _KINDS.UniformScaling:
        scale = operation(args["scale"], "**", "2") if "scale" in args else "1.0"
        text = f'nnx.initializers.variance_scaling({scale}, "fan_in", "uniform")'
    elif cls is _KINDS.VarianceScaling and args.get("fan_in_axes", "None") == "None":
        given = [
            args.get("scale", "1.0"),
            args.get("mode", '"fan_in"'),
            args.get("distribution", '"truncated_normal"'),
        ]
        text = call_text("nnx.initializers.variance_scaling", given, {})
    elif cls is _KINDS.Orthogonal:
        text = call_text(
            "nnx.initializers.orthogonal",
            [],
            {"column_axis" if n == "axis" else n: t for n, t in args.items()},
        )
    elif cls is _KINDS.Identity:
        eye = "jnp.broadcast_to(jnp.eye(*shape[-2:], dtype=dtype), shape)"
        text = f"lambda key, shape, dtype: {atom(args.get('gain', '1.0'))} * {eye}"
    else:
        raise Unsupported(
            "NNX has no such initializer. Write it as a function of a shape and a dtype"
        )
    return (
        text if offset is None or literal(offset) == 0 else f"{helper('shifted')}({text}, {offset})"
    )


def _is_stock_initializer(cls: object) -> bool:
    return (
        isinstance(cls, type)
        and getattr(_KINDS, cls.__name__, None) is cls
        and cls is not _KINDS.Initializer
    )


class HaikuRules:
    def value(self, context: Context, value: object, user: Definition | None) -> str | None:
        def helper(name: str) -> str:
            return context.helper(name, user)

        if isinstance(value, type) and value in STOCKS:
            adapter = Adapter(STOCKS[value], helper)
            return context.helper(adapter.name, user, adapter.text())
        if _is_stock_initializer(type(value)):
            names = list(inspect.signature(type(value)).parameters)
            return initializer(
                type(value),
                {n: context.package.spell(getattr(value, n), user) for n in names},
                helper,
            )
        return helper(_HELPERS[id(value)]) if id(value) in _HELPERS else _NAMES.get(id(value))

    def variable(
        self, printer: Printer, site: Site
    ) -> tuple[ast.expr | None, Callable[[], str] | None]:
        assert isinstance(site.node, ast.Call)
        found = bind(site.node, ["name", "shape", "dtype", "init"]).named

        def make() -> str:
            kind = "nnx.Param" if site.kind == "param" else printer.helper("State")
            shape = printer(found["shape"])
            dtype = [printer(found["dtype"])] if "dtype" in found else []
            if (plain := printer.scope.resolve(found["init"])) in (jnp.zeros, jnp.ones):
                return f"{kind}({call_text(f'jnp.{plain.__name__}', [shape, *dtype], {})})"
            args = ["rngs.params()", shape, *(dtype or ["jnp.float32"])]
            return f"{kind}({call_text(atom(printer(found['init'])), args, {})})"

        return found.get("name"), make if "init" in found and "shape" in found else None

    def rewrite(self, printer: Printer, node: ast.AST) -> str | None:
        scope = printer.scope
        if isinstance(node, ast.Expr) and isinstance(call := node.value, ast.Call):
            if scope.resolve(call.func) is hk.set_state:
                return _set_state(printer, call)
            is_priming = last_name(call) == "initialize" and printer.stock_of(
                vars(call.func).get("value", call)
            )
            if is_priming or scope.resolve(call.func) is hk.reserve_rng_keys:
                return ""
        if isinstance(node, ast.Call):
            return self._call(printer, node)
        if own_attribute(node) in ("name", "module_name") and not scope.assignments(node):
            return "type(self).__name__"
        if own_attribute(node) in ("params_dict", "state_dict"):
            raise Unsupported("NNX modules have no such method. Use nnx.state")
        if isinstance(node, ast.Attribute) and (value := scope.resolve(node)) in (
            jnp.zeros,
            jnp.ones,
        ):
            is_called = getattr(scope.source.parents[node], "func", None) is node
            around = [n for n in scope.ancestors(node) if not hasattr(n, "body")][:2] or [
                scope.source.parents[node]
            ]
            if not is_called and any(
                re.search(r"init\b|initializer", ast.unparse(n)) for n in around
            ):
                return f"nnx.initializers.{value.__name__}"
        return None

    def _call(self, printer: Printer, call: ast.Call) -> str | None:
        scope = printer.scope
        function = scope.resolve(call.func)
        if _is_stock_initializer(function):
            given = printer.given(call, positional_names(function))
            if given.spread:
                raise Unsupported("spell out the arguments that ** passes to this initializer")
            return initializer(function, given.args, printer.helper)
        if isinstance(function, type) and function in STOCKS and STOCKS[function].is_function:
            return STOCKS[function].make(printer.given(call, positional_names(function)))
        if scope.kind_of(call) == "key":
            is_drawing = any(map(is_initializer, scope.outwards()))
            key = (
                "key"
                if is_drawing
                else f"{printer.rngs()}.{'params' if printer.in_constructor else 'sample'}()"
            )
            return (
                f"jax.random.split({key}, {printer(call.args[0])})"
                if function is hk.next_rng_keys
                else key
            )
        if function is hk.running_init:
            return "False"
        if function is hk.dropout:
            args = printer.given(call, positional_names(function)).args
            rate, key, x = args.pop("rate"), args.pop("rng"), args.pop("x")
            return f"{call_text('nnx.Dropout', [rate], args)}({x}, rngs={key})"
        if function in (hk.max_pool, hk.avg_pool):
            return _pool(printer, call, function)
        if function is hk.vmap:
            args = printer.given(call, positional_names(function)).args
            if args.pop("split_rng", "False") != "False":
                raise Unsupported("split the keys yourself, and map over them")
            return call_text("jax.vmap", [args.pop("fun")], args)
        if function is hk.remat and call.args and used_sites(scope, call.args[0]):
            return call_text(
                printer.helper("remat_layer"),
                [printer(call.args[0])],
                transforms.remat_options(printer, call),
            )
        is_drawn = any(_is_stock_initializer(type(callee)) for callee in scope.callees(call))
        if is_drawn or (
            isinstance(call.func, ast.Call) and _is_stock_initializer(scope.resolve(call.func.func))
        ):
            key = (
                "key"
                if any(map(is_initializer, scope.outwards()))
                else f"{printer.rngs()}.params()"
            )
            return f"{atom(printer(call.func))}({', '.join([key, *printer.arguments(call)])})"
        return None


def _set_state(printer: Printer, call: ast.Call) -> str:
    scope, found = printer.scope, bind(call, ["name", "value"]).named
    unit = next((s.unit for s in scope.outwards() if s.role == "layer"), scope.owner)
    name = literal(found["name"])
    if unit is None or not isinstance(name, str):
        raise Unsupported("spell out the name of this state, in a module")
    attribute, value = state_attribute(printer, unit, name, "set"), printer(found["value"])
    if unit.attributes.get(attribute) == "hoisted set" and not any(
        u.attributes.get(name) == "param" for u in unit.lineage()
    ):
        return f"self.{attribute} = {printer.helper('State')}({value})"
    return f"self.{name if unit.attributes.get(name) == 'param' else attribute}[...] = {value}"


def _pool(printer: Printer, call: ast.Call, function: Callable[..., jax.Array]) -> str | None:
    """As NNX's pooling, if the window covers the spatial axes alone. Else Haiku's is copied."""
    found = bind(call, positional_names(function)).named
    ranks = {value.ndim for value in printer.scope.values(found["value"]) if hasattr(value, "ndim")}
    if len(ranks) != 1 or literal(found.get("channel_axis"), -1) != -1:
        return None
    rank, sizes = ranks.pop(), []
    for node in (found["window_shape"], found["strides"]):
        items = [printer(item) for item in getattr(node, "elts", ())]
        if not items and all(isinstance(value, int) for value in printer.scope.values(node)):
            items = ["1", *[printer(node)] * (rank - 2), "1"]
        items = ["1"] * (rank - len(items)) + items if items else []
        if not items or items[0] != "1" or items[-1] != "1":
            return None
        sizes.append(f"({', '.join(items[1:-1])}{',' if rank == 3 else ''})")
    options = {"strides": sizes[1], "padding": printer(found["padding"])}
    if function is hk.avg_pool and literal(found["padding"]) != "VALID":
        options["count_include_pad"] = "False"
    return call_text(f"nnx.{function.__name__}", [printer(found["value"]), sizes[0]], options)
