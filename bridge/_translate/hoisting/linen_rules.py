"""Linen's functions, and the methods that it gives a module."""

from __future__ import annotations

import ast
import types
from collections.abc import Callable

import flax.linen as nn
from flax import nnx
from flax.linen import dtypes, partitioning

from bridge._translate.hoisting import transforms
from bridge._translate.hoisting.dialect import Unsupported
from bridge._translate.hoisting.inlining import inlined
from bridge._translate.hoisting.layout import state_attribute
from bridge._translate.hoisting.linen_layers import STOCKS
from bridge._translate.hoisting.linen_variables import (
    collection,
    is_variable,
    parameter,
    read_by_name,
    sown,
    unit_of,
    with_other_weights,
)
from bridge._translate.hoisting.printer import Context, Printer
from bridge._translate.hoisting.printing import call_text
from bridge._translate.hoisting.program import Scope, Site
from bridge._translate.hoisting.sites import only_gives_a_carry, only_value, targets
from bridge._translate.hoisting.syntax import (
    atom,
    bind,
    is_super_call,
    last_name,
    literal,
    own_attribute,
    parameters,
    positional_names,
)
from bridge._translate.hoisting.units import adjusts_weights, fields_of
from bridge._translate.libraries import public_name
from bridge._translate.source import Definition

_NAMESAKES = (
    "Module combine_masks make_causal_mask make_attention_mask dot_product_attention "
    "cond switch RNNCellBase"
)
_NAMES = {id(getattr(nn, name)): f"nnx.{name}" for name in _NAMESAKES.split()} | {
    id(nn.initializers): "nnx.initializers",
    id(nn.initializers.zeros_init): "nnx.initializers.zeros_init",
    id(nn.initializers.ones_init): "nnx.initializers.ones_init",
    id(nn.linear.default_kernel_init): "nnx.initializers.lecun_normal()",
    id(
        nn.linear.default_embed_init
    ): 'nnx.initializers.variance_scaling(1.0, "fan_in", "normal", out_axis=0)',
    id(nn.dot_product_attention_weights): "dot_product_attention_weights",
    id(dtypes.promote_dtype): "promote_dtype",
    id(dtypes.canonicalize_dtype): "canonicalize_dtype",
}
_CONSTRAINTS = (nn.with_logical_constraint, partitioning.with_sharding_constraint)
_MODULE_API = {name for name in dir(nn.Module) if not name.startswith("_")} | {"parent", "scope"}


class LinenRules:
    def value(self, context: Context, value: object, user: Definition | None) -> str | None:
        if isinstance(value, type) and value in STOCKS:
            new = STOCKS[value].new
            return new if "." in new else context.helper(new, user)
        if any(value is constraint for constraint in _CONSTRAINTS):
            return context.helper("with_logical_constraint", user)
        if id(value) in _NAMES:
            return _NAMES[id(value)]
        if isinstance(value, types.FunctionType) and value.__module__ == nn.max_pool.__module__:
            return f"nnx.{value.__name__}"
        return None

    def variable(
        self, printer: Printer, site: Site
    ) -> tuple[ast.expr | None, Callable[[], str] | None]:
        call = site.node
        assert isinstance(call, ast.Call)
        names = ["name", "init_fn"] if site.kind == "param" else ["col", "name", "init_fn"]
        found = bind(call, names)

        def make() -> str:
            init, rest = found.named["init_fn"], [printer(node) for node in found.rest]
            options = {n: printer(v) for n, v in found.named.items() if n not in (*names, "unbox")}
            if site.kind == "param":
                return parameter(printer, init, rest, options)
            kind = collection(printer, found.named["col"])
            if isinstance(init, ast.Lambda) and not parameters(init) and not rest:
                return f"{kind}({printer(init.body)})"
            return f"{kind}({call_text(atom(printer(init)), rest, options)})"

        return found.named.get("name"), make if "init_fn" in found.named else None

    def rewrite(self, printer: Printer, node: ast.AST) -> str | None:
        if isinstance(node, ast.Expr) and own_attribute(getattr(node.value, "func", None)) == "sow":
            return sown(printer, node.value)
        if isinstance(node, ast.Assign) and only_gives_a_carry(printer.scope, node.value):
            return ""
        if isinstance(node, ast.Call):
            return self._method(printer, node) or self._function(printer, node)
        if isinstance(node, ast.BoolOp):  # Without what always holds now, such as `not False`.
            idle = ("not False", "True") if isinstance(node.op, ast.And) else ("False", "not True")
            asks = [
                v
                for v in node.values
                if any(
                    printer.scope.kind_of(n) == "context"
                    for n in ast.walk(v)
                    if isinstance(n, ast.Call)
                )
            ]
            kept = [v for v in node.values if v not in asks or printer(v) not in idle]
            if kept and len(kept) < len(node.values):
                texts = [
                    atom(printer(v)) if isinstance(v, ast.BoolOp | ast.IfExp) else printer(v)
                    for v in kept
                ]
                return (" and " if isinstance(node.op, ast.And) else " or ").join(texts)
        if isinstance(node, ast.Subscript):
            return read_by_name(printer, node)
        if not isinstance(node, ast.Attribute | ast.Name):
            return None
        scope, value = printer.scope, printer.scope.resolve(node)
        if scope.resolve(getattr(node, "value", node)) in (
            nn,
            nn.activation,
            nn.initializers,
        ) and isinstance(node, ast.Attribute):
            home = nnx.initializers if scope.resolve(node.value) is nn.initializers else nnx
            if callable(value) and getattr(home, node.attr, None) is value:
                return f"{'nnx' if home is nnx else 'nnx.initializers'}.{node.attr}"
        if isinstance(node, ast.Name):
            return (
                public_name(value)
                if _is_from_linen(scope, node.id) and public_name(value)
                else None
            )
        if node.attr == "value" and is_variable(scope, node.value):
            return f"{printer(node.value)}[...]"
        if (name := own_attribute(node)) and scope.owner is not None:
            if name == "name":
                return "type(self).__name__"
            if (
                name in _MODULE_API
                and not scope.owner.method(name)
                and name not in fields_of(scope.owner)
            ):
                raise Unsupported(f"NNX modules have no {name} of this kind")
        return None

    def _method(self, printer: Printer, call: ast.Call) -> str | None:
        scope, name = printer.scope, own_attribute(call.func)
        first = literal(call.args[0]) if call.args else ...
        if is_super_call(call, "param"):
            if not adjusts_weights(scope):
                raise Unsupported("NNX modules do not get their weights through a method")
            return "weights"
        if name is not None and scope.owner is not None and scope.owner.method(name):
            return None
        if name == "make_rng":
            stream = first if call.args else "params"
            is_plain = isinstance(stream, str) and stream.isidentifier()
            return (
                f"{printer.rngs()}.{stream}()"
                if is_plain
                else f"{printer.rngs()}[{printer(call.args[0])}]()"
            )
        if name == "has_rng":
            return "True"
        if name == "is_initializing":
            return "False"
        if name == "has_variable" and len(call.args) == 2:
            if first != "cache" or printer.in_constructor:
                return "True"
            if isinstance(variable := literal(call.args[1]), str):
                attribute = state_attribute(printer, unit_of(scope), variable, "cache")
                return f"self.{attribute} is not None"
        if name == "is_mutable_collection" and isinstance(first, str):
            if first != "batch_stats":
                return str(first not in ("params", "intermediates"))
            printer.context.modal.add(unit_of(scope))
            return "not self.deterministic"
        if name == "get_variable" and isinstance(variable := literal(call.args[1]), str):
            return f"self.{state_attribute(printer, unit_of(scope), variable, 'state')}[...]"
        if name == "put_variable" and isinstance(variable := literal(call.args[1]), str):
            attribute = state_attribute(printer, unit_of(scope), variable, "state")
            return f"self.{attribute}.set_value({printer(call.args[2])})"
        if name == "perturb":
            return printer(call.args[1])
        if isinstance(call.func, ast.Attribute) and call.func.attr == "apply" and name is None:
            return with_other_weights(printer, call, call.func.value)
        if isinstance(call.func, ast.Attribute) and call.func.attr == "initialize_carry":
            return _carry(printer, call, call.func.value)
        return None

    def _function(self, printer: Printer, call: ast.Call) -> str | None:
        scope = printer.scope
        if (transform := inlined(scope, call)) is not call:
            return self._function(printer, transform)
        function, kind = scope.resolve(call.func), scope.kind_of(call)
        if function is nn.merge_param:
            a, b = (atom(printer(node)) for node in call.args[1:])
            return f"{a} if {b} is None else {b}"
        if function in (nn.with_partitioning, nn.with_logical_partitioning):
            given = printer.given(call, ["fn", "names", "mesh"]).args
            # As in Linen, the names only say how to shard. No mesh is needed to make the model.
            return call_text(
                "nnx.with_partitioning",
                [given.pop("fn"), given.pop("names")],
                given,
                "eager_sharding=False",
            )
        if function is dtypes.promote_dtype:  # NNX's takes the arrays as one argument.
            arrays = ", ".join(map(printer, call.args))
            return call_text("promote_dtype", [f"[{arrays}]", *map(printer, call.keywords)], {})
        if function is nn.unbox:
            return printer(call.args[0])
        if kind not in ("scan", "vmap", "remat", "jit") or last_name(call) == "partial":
            return None
        target = (
            call.args[0] if call.args else next(k.value for k in call.keywords if k.arg == "target")
        )
        found = targets(scope, target)
        functions = [t for t in found if isinstance(t, Scope)]
        if kind == "remat":
            if any(keyword.arg == "methods" for keyword in call.keywords):
                raise Unsupported("only __call__ can be rematerialised. Decorate the other methods")
            helper = printer.helper("remat_method" if functions else "remat_class")
            return call_text(helper, [printer(target)], transforms.remat_options(printer, call))
        if kind != "jit" and isinstance(scope.source.parents.get(call), ast.Return):
            raise Unsupported("apply this transform in the function that makes the layer")
        if kind == "jit" or not functions:
            return printer(target)
        if kind == "vmap":
            raise Unsupported("map a module class, not a function")
        return transforms.shared_scan(
            printer, call, len(parameters(functions[0].node)) - 2, [printer(target)]
        )


def _carry(printer: Printer, call: ast.Call, cell: ast.expr) -> str | None:
    """A cell that was made only for this would have weights in NNX, so it gives way to zeros."""
    scope, made = printer.scope, only_value(printer.scope, cell)
    if isinstance(made, ast.Call) and only_gives_a_carry(scope, made):
        cls = scope.resolve(made.func)
        fields = bind(made, positional_names(cls)).named
        shape = atom(printer(bind(call, ["rng", "input_shape"]).named["input_shape"]))
        dtype = [printer(fields["param_dtype"])] if "param_dtype" in fields else []
        zeros = call_text(
            "jnp.zeros", [f"(*{shape}[:-1], {printer(fields['features'])})", *dtype], {}
        )
        return f"({zeros}, {zeros})" if cls in (nn.LSTMCell, nn.OptimizedLSTMCell) else zeros
    if printer.stock_of(cell) is None:
        return None
    given = printer.given(call, ["rng", "input_shape"]).args
    return f"{printer(call.func)}({given['input_shape']}, nnx.Rngs({given['rng']}))"


def _is_from_linen(scope: Scope, name: str) -> bool:
    imports = (n for n in scope.source.top_level() if isinstance(n, ast.ImportFrom))
    return any(
        (a.asname or a.name) == name
        for n in imports
        if "flax.linen" in (n.module or "")
        for a in n.names
    )
