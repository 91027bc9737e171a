"""Layers under `scan`, `vmap` and `layer_stack`: making a stack of them, and calling it."""

from __future__ import annotations

import ast
from collections.abc import Iterator, Mapping

from flax import nnx

from bridge._translate.hoisting.dialect import Unsupported
from bridge._translate.hoisting.lines import Line
from bridge._translate.hoisting.printer import Printer
from bridge._translate.hoisting.printing import call_text
from bridge._translate.hoisting.program import Scope, Site
from bridge._translate.hoisting.sites import only_value, used_sites
from bridge._translate.hoisting.syntax import (
    bind,
    is_name,
    last_name,
    literal,
    mutated,
    unused_name,
)
from bridge._translate.source import MISSING

SHARED = "nnx.StateAxes({nnx.Param: None, ...: nnx.Carry})"
_NAMES = {
    "scan": "target variable_axes variable_broadcast variable_carry split_rngs in_axes "
    "out_axes length",
    "vmap": "target variable_axes split_rngs in_axes out_axes axis_size axis_name",
    "stack": "length with_per_layer_inputs unroll",
}


class Transform:
    """One call of a transform, read in the scope where it stands.

    Attributes:
        remat: A `remat` of the scanned class, which moves to the function for one step.
    """

    def __init__(self, scope: Scope, kind: str, call: ast.expr) -> None:
        assert isinstance(call, ast.Call)
        self.scope, self.kind = scope, kind
        found = bind(call, _NAMES[kind].split())
        self.args = found.named
        for node in found.spread:
            self.args |= _entries(scope, node)
        self.remat: ast.Call | None = None
        target = only_value(scope, self.args["target"]) if "target" in self.args else None
        if isinstance(target, ast.Call) and scope.kind_of(target) == "remat" and kind == "scan":
            inner = bind(target, ["target"]).named
            if last_name(target) != "partial" and "methods" not in inner:
                self.remat, self.args["target"] = target, inner["target"]
        for other in ("num_layers", "axis_size"):
            if other in self.args:
                self.args["length"] = self.args[other]
        for name in ("data_transform", "methods", "pass_reverse_to_layer_fn"):
            if name in self.args:
                raise Unsupported(f"NNX's {kind} has no {name}")

    def value(self, name: str, default: object) -> object:
        if name not in self.args:
            return default
        node = self.args[name]
        for value in self.scope.values(node)[:1]:
            return value
        if isinstance(node, ast.Tuple | ast.List):
            return tuple(literal(item, None) for item in node.elts)
        if isinstance(node, ast.Dict):
            return {literal(k): literal(v, 0) for k, v in zip(node.keys, node.values, strict=True)}
        return literal(node, None) if self.scope.resolve(node) is MISSING else None

    @property
    def is_stacked(self) -> bool:
        axes = self.value("variable_axes", {})
        return self.kind == "stack" or (
            isinstance(axes, Mapping) and axes.get("params") is not None
        )

    def axes(self, count: int) -> list[int | None]:
        """The axis of each argument; `None` for one that is the same throughout."""
        axes = self.value("in_axes", 0)
        axes = list(axes) if isinstance(axes, tuple | list) else [axes] * count
        return [axis if isinstance(axis, int) else None for axis in axes]

    def options(self, printer: Printer) -> dict[str, str]:
        names = ["reverse", "unroll", "axis_name", "spmd_axis_name"]
        if not self.is_stacked:
            names.append("length" if self.kind == "scan" else "axis_size")
        found = {name: printer(self.args[name]) for name in names if name in self.args}
        return found | self.metadata(printer)

    def metadata(self, printer: Printer) -> dict[str, str]:
        node = self.args.get("metadata_params")
        if not self.is_stacked or not isinstance(node, ast.Dict) or not node.values:
            return {}
        return {"transform_metadata": f"{{nnx.PARTITION_NAME: {printer(node.values[0])}}}"}

    def out_axes(self, printer: Printer) -> str:
        axes = printer(self.args["out_axes"]) if "out_axes" in self.args else "0"
        if self.kind == "stack" and not self.value("with_per_layer_inputs", False):
            return "nnx.Carry"
        return axes if self.kind == "vmap" else f"(nnx.Carry, {axes})"


def _entries(scope: Scope, spread: ast.expr) -> dict[str, ast.expr]:
    node = only_value(scope, spread)
    if ast.unparse(spread) not in mutated(scope.node):
        if isinstance(node, ast.Dict) and all(isinstance(literal(key), str) for key in node.keys):
            return {str(literal(k)): v for k, v in zip(node.keys, node.values, strict=True)}
        is_dict = isinstance(node, ast.Call) and is_name(node.func, "dict") and not node.args
        if is_dict and isinstance(node, ast.Call) and not bind(node, []).spread:
            return bind(node, []).named
    raise Unsupported("spell out the arguments that ** passes to this transform")


def of_site(site: Site) -> Transform | None:
    found = [Transform(site.scope, k, call) for k, call in site.transforms if k != "remat"]
    if len(found) > 1:
        raise Unsupported("one scan or vmap inside another needs a module between the two")
    return found[0] if found else None


def _scan_over(site: Site) -> Transform | None:
    """The `scan(function, ...)` that is called with the site's layer."""
    for scope in site.scope.owner.scopes if site.scope.owner else [site.scope]:
        for call, layer in _function_scans(scope):
            if site in used_sites(scope, layer):
                return Transform(scope, "scan", call)
    return None


def _function_scans(scope: Scope) -> Iterator[tuple[ast.Call, ast.expr]]:
    """Each `scan` of a function, with the module that it is run on."""
    for node in scope.nodes:
        if isinstance(node, ast.Call) and node.args and node not in scope.sites:
            call = only_value(scope, node.func)
            if isinstance(call, ast.Call) and scope.kind_of(call) == "scan":
                yield call, node.args[0]


def stacked(printer: Printer, site: Site, text: str) -> str:
    """`text`, which makes one layer, made to make the whole stack."""
    transform = of_site(site) or _scan_over(site)
    if transform is None or not transform.is_stacked:
        return text
    if "length" not in transform.args:
        raise Unsupported("NNX makes the layers before it sees an input. Give length or axis_size")
    mapped = call_text("nnx.vmap", [f"lambda rngs: {text}"], transform.metadata(printer))
    length = printer(transform.args["length"])
    keys = f"rngs.split({length})" if hasattr(nnx.Rngs, "split") else f"rngs.fork(split={length})"
    return f"{mapped}({keys})"


def called(
    printer: Printer, site: Site, layer: str, args: list[ast.expr], keywords: list[str]
) -> str:
    """A call of a transformed layer. The function for one step goes before the statement."""
    transform = of_site(site)
    assert transform is not None
    if any(isinstance(arg, ast.Starred) for arg in args):
        raise Unsupported("spell out the arguments that * passes here")
    taken = {name for scope in printer.scope.outwards() for name in scope.locals}
    one, step = unused_name("layer", taken), unused_name("step", taken)
    texts = [printer(arg) for arg in args]
    stack_axis = "0" if transform.is_stacked else SHARED if transform.kind == "scan" else "None"
    names, axes, given, inner = [one], [stack_axis], [layer], []
    if transform.kind == "stack" and not transform.value("with_per_layer_inputs", False):
        carry = texts[0] if len(texts) == 1 and texts[0].isidentifier() else "carry"
        inner = [carry if len(texts) == 1 else "*carry"]
        names, axes = [one, carry], [stack_axis, "nnx.Carry"]
        given.append(texts[0] if len(texts) == 1 else f"({', '.join(texts)})")
    else:
        every: list[int | str | None] = [*transform.axes(len(args))]
        every = every if transform.kind == "vmap" else ["nnx.Carry", *every]
        for text, axis in zip(texts, [*every, *[None] * len(texts)], strict=False):
            if axis is None or (text == "None" and axis != "nnx.Carry"):
                inner.append(text)
                continue
            name = text if text.isidentifier() and text != "None" and text not in names else "item"
            inner.append(
                unused_name("carry" if name == "item" and axis == "nnx.Carry" else name, names)
            )
            names.append(inner[-1])
            axes.append(str(axis))
            given.append(text)
    remats = [*(call for kind, call in site.transforms if kind == "remat"), transform.remat]
    marks = [call_text("nnx.remat", [], remat_options(printer, call)) for call in remats if call]
    options = {
        "in_axes": f"({', '.join(axes)})" if axes[1:] else axes[0],
        "out_axes": transform.out_axes(printer),
    }
    function = "nnx.vmap" if transform.kind == "vmap" else "nnx.scan"
    decorator = call_text(function, [], options | transform.options(printer))
    header = "".join(f"@{mark.removesuffix('()')}\n" for mark in [decorator, *marks])
    header += f"def {step}({', '.join(names)})"
    printer.before.append(Line(header, [Line(f"return {one}({', '.join([*inner, *keywords])})")]))
    return f"{step}({', '.join(given)})"


def remat_options(printer: Printer, call: ast.AST) -> dict[str, str]:
    """The helpers close over the arguments, so none has to be marked as static."""
    keywords = call.keywords if isinstance(call, ast.Call) else []
    return {k.arg: printer(k.value) for k in keywords if k.arg in ("policy", "prevent_cse")}


def shared_scan(printer: Printer, call: ast.Call, count: int, function: list[str]) -> str:
    """`scan` of a method or a function whose first argument is a module."""
    scope = printer.scope
    transform = Transform(scope, "scan", call)
    layers = [layer for scan, layer in _function_scans(scope) if scan is call]
    if transform.is_stacked and not any(used_sites(scope, layer) for layer in layers):
        raise Unsupported("to give each step its own weights, scan a module that is made here")
    axes = ", ".join(
        ["0" if transform.is_stacked else SHARED, "nnx.Carry", *map(str, transform.axes(count))]
    )
    options = {"in_axes": f"({axes})", "out_axes": transform.out_axes(printer)}
    return call_text("nnx.scan", function, options | transform.options(printer))
