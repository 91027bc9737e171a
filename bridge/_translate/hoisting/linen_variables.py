"""Linen's parameters and variables: making them, and reaching them by name."""

from __future__ import annotations

import ast

import flax.linen as nn

from bridge._translate.hoisting.dialect import Unsupported
from bridge._translate.hoisting.layout import state_attribute
from bridge._translate.hoisting.printer import Printer
from bridge._translate.hoisting.printing import call_text
from bridge._translate.hoisting.program import Scope, Unit
from bridge._translate.hoisting.sites import arguments, used_sites
from bridge._translate.hoisting.syntax import (
    atom,
    bind,
    camel_case,
    is_name,
    literal,
    parameters,
)

_VARIABLES = {
    "params": "nnx.Param",
    "batch_stats": "nnx.BatchStat",
    "cache": "nnx.Cache",
    "intermediates": "nnx.Intermediate",
}


def collection(printer: Printer, node: ast.expr) -> str:
    name = literal(node, None) or next(iter(printer.scope.values(node)), None)
    if not isinstance(name, str):
        raise Unsupported("spell out this collection's name")
    if name in _VARIABLES:
        return _VARIABLES[name]
    cls = camel_case(name) + (
        "Variable" if camel_case(name) in printer.scope.definition.namespace else ""
    )
    text = f'class {cls}(nnx.Variable):\n    """What the collection "{name}" held."""\n'
    return printer.context.helper(cls, printer.scope.definition, text)


def sown(printer: Printer, call: ast.AST) -> str:
    assert isinstance(call, ast.Call)
    found = bind(call, ["col", "name", "value", "reduce_fn", "init_fn"]).named
    kind, name, unit = (
        collection(printer, found.pop("col")),
        literal(found["name"]),
        unit_of(printer.scope),
    )
    in_loop = any(isinstance(n, ast.For | ast.While) for n in printer.scope.ancestors(call))
    if isinstance(name, str) and len(found) == 2 and not in_loop:
        attribute = state_attribute(printer, unit, name, "sown")
        return f"self.{attribute} = {kind}({printer(found['value'])})"
    texts = {n: printer(v) for n, v in found.items()}
    return call_text("self.sow", [kind, texts.pop("name"), texts.pop("value")], texts)


def parameter(printer: Printer, init: ast.expr, rest: list[str], options: dict[str, str]) -> str:
    metadata = []
    if isinstance(init, ast.Call) and printer.scope.resolve(init.func) in (
        nn.with_partitioning,
        nn.with_logical_partitioning,
    ):
        found = bind(init, ["fn", "names"]).named
        init, metadata = (
            found["fn"],
            [f"out_sharding={printer(found['names'])}", "eager_sharding=False"],
        )
    value = call_text(atom(printer(init)), ["rngs.params()", *rest], options)
    if isinstance(init, ast.Lambda) and not (options or init.args.vararg or init.args.defaults):
        key, *names = [arg.arg for arg in parameters(init)]
        used = [n.id for n in ast.walk(init.body) if isinstance(n, ast.Name)]
        if (
            len(names) == len(rest)
            and used.count(key) < 2
            and all(used.count(n) < 2 for n in names)
        ):
            outer = printer.renames
            printer.renames = outer | {key: "rngs.params()"} | dict(zip(names, rest, strict=True))
            value, printer.renames = printer(init.body), outer
    return f"nnx.Param({', '.join([value, *metadata])})"


def unit_of(scope: Scope) -> Unit:
    unit = next((s.unit for s in scope.outwards() if s.role == "layer"), scope.owner)
    if unit is None:
        raise Unsupported("this is outside any module")
    return unit


def is_variable(scope: Scope, node: ast.expr) -> bool:
    sites = [scope.sites.get(node), *(s.sites.get(value) for s, value in scope.assignments(node))]
    if any(site is not None and site.kind in ("state", "cache") for site in sites):
        return True
    return any(isinstance(value, nn.Variable) for value in scope.values(node)[:1])


def read_by_name(printer: Printer, node: ast.Subscript) -> str | None:
    """`module.variables["params"]["a"]["b"]` is `module.a.b[...]`."""
    found: list[object] = []
    inner: ast.expr = node
    while isinstance(inner, ast.Subscript):
        found.insert(0, literal(inner.slice))
        inner = inner.value
    if not (isinstance(inner, ast.Attribute) and inner.attr == "variables") or len(found) < 2:
        return None
    keys = [key for key in found if isinstance(key, str)]
    if keys != found:
        return None
    if is_name(inner.value, "self") and len(keys) == 2 and keys[0] != "params":
        keys[1] = state_attribute(printer, unit_of(printer.scope), keys[1], "cache")
    if not all(key.isidentifier() for key in keys):
        raise Unsupported("read this parameter through the layer that has it")
    return f"{printer(inner.value)}.{'.'.join(keys[1:])}[...]"


def with_other_weights(printer: Printer, call: ast.Call, layer: ast.expr) -> str | None:
    """`dense.apply({"params": {"kernel": w}}, x)`, the way to tie or normalise weights."""
    sites = used_sites(printer.scope, layer)
    if not sites:
        return None
    named = _entries(_entries(call.args[0] if len(call.args) == 2 else None).get("params"))
    is_flat = all(isinstance(n, str) and not isinstance(v, ast.Dict) for n, v in named.items())
    if sites[0].stock is None or not named or not is_flat or call.keywords:
        raise Unsupported("only a stock layer can be run on other weights, each given by its name")
    if sites[0].cls is not nn.Dense:
        given = {str(name): printer(value) for name, value in named.items()}
        copy = call_text(printer.helper("with_weights"), [printer(layer)], given)
        return f"{copy}({printer(call.args[1])})"
    dtype = arguments(sites[0]).named.get("dtype")
    texts = [
        printer(call.args[1]),
        printer(named["kernel"]),
        *([printer(named["bias"])] if "bias" in named else []),
    ]
    if dtype is not None and all(
        is_name(n, "self") for n in ast.walk(dtype) if isinstance(n, ast.Name)
    ):
        texts = [f"jnp.asarray({text}, {ast.unparse(dtype)})" for text in texts]
    return " + ".join([f"{atom(texts[0])} @ {atom(texts[1])}", *texts[2:]])


def _entries(node: ast.expr | None) -> dict[object, ast.expr]:
    if not isinstance(node, ast.Dict):
        return {}
    return dict(zip(map(literal, node.keys), node.values, strict=True))
