"""Printing a function's statements."""

from __future__ import annotations

import ast
import textwrap
from collections.abc import Mapping, Sequence

from bridge._translate.draft import Untranslatable
from bridge._translate.edits import reads
from bridge._translate.hoisting import calls
from bridge._translate.hoisting.dialect import Unsupported
from bridge._translate.hoisting.facts import holds_arrays, is_array
from bridge._translate.hoisting.flow import is_dynamic
from bridge._translate.hoisting.guards import guarded
from bridge._translate.hoisting.guessing import remark_on
from bridge._translate.hoisting.inlining import inlined
from bridge._translate.hoisting.lines import Line, pruned
from bridge._translate.hoisting.printer import Printer
from bridge._translate.hoisting.program import Scope, Site
from bridge._translate.hoisting.signatures import Parameter, header, own_parameters, with_needs
from bridge._translate.hoisting.sites import is_initializer
from bridge._translate.hoisting.syntax import (
    last_name,
    literal,
    own_attribute,
    parameters,
    targets_of,
)
from bridge._translate.hoisting.widths import Widths


class Body:
    """Prints statements as they are, but for what the printer's rules change."""

    def __init__(self, printer: Printer) -> None:
        self.printer, self.scope = printer, printer.scope
        self.dropped: set[ast.AST] = set()
        printer.first += [self._lambda, lambda node: calls.use(printer, node)]

    def block(self, statements: Sequence[ast.stmt]) -> list[Line]:
        return [line for statement in statements for line in self.statement(statement)]

    def statement(self, node: ast.stmt) -> list[Line]:
        if node in self.dropped:
            return []
        outer, self.printer.before = self.printer.before, []
        lines = self.lines_of(node)
        lines, self.printer.before = [*self.printer.before, *lines], outer
        for line in lines:
            line.origin = line.origin or node
        return (
            self.scope.text.commented(node, lines) if node in self.scope.source.parents else lines
        )

    def lines_of(self, node: ast.stmt) -> list[Line]:
        printer = self.printer
        if isinstance(node, ast.If | ast.While):
            text = f"{'if' if isinstance(node, ast.If) else 'while'} {printer(node.test)}"
            if text in ("if True", "if not False", "if False", "if not True"):
                return self.block(node.body if text in ("if True", "if not False") else node.orelse)
            return [Line(text, self.block(node.body), self.block(node.orelse), keep=False)]
        if isinstance(node, ast.For):
            text = f"for {printer(node.target)} in {printer(node.iter)}"
            return [Line(text, self.block(node.body), self.block(node.orelse), keep=False)]
        if isinstance(node, ast.With):
            items = [i for i in node.items if self.scope.kind_of(i.context_expr) != "naming"]
            texts = [
                " as ".join(map(printer, filter(None, (i.context_expr, i.optional_vars))))
                for i in items
            ]
            body = self.block(node.body)
            return [Line(f"with {', '.join(texts)}", body)] if items else body
        if isinstance(node, ast.FunctionDef):
            inner = self.scope.program.scopes[node]
            return [] if inner.role == "layer" else [function(self._printer_for(inner))]
        if isinstance(node, ast.Return) and node not in self.scope.source.parents:
            return [Line(f"return {printer(node.value or '')}")]
        if isinstance(node, ast.Pass):
            return []
        value = getattr(node, "value", None)
        if isinstance(value, ast.Lambda) and self.scope.program.scopes[value].role == "layer":
            return []
        text = printer(node)
        if hasattr(node, "body") or isinstance(node, ast.Match):
            text = textwrap.dedent(" " * node.col_offset + text)
        # What only named a transformed class goes, once its calls name the class itself.
        call = inlined(self.scope, value) if isinstance(value, ast.Call) else None
        is_spare = call is not None and self.scope.kind_of(call) in ("scan", "vmap")
        is_named = any(isinstance(target, ast.Name) for target in targets_of(node))
        return [Line(text, keep=not (is_spare and is_named))] if text else []

    def _printer_for(self, inner: Scope) -> Printer:
        outer = self.printer
        printer = Printer(outer.context, inner, outer.in_constructor or inner.role == "factory")
        printer.renames = {n: text for n, text in outer.renames.items() if n not in inner.locals}
        return printer

    def _lambda(self, node: ast.AST) -> str | None:
        if not isinstance(node, ast.Lambda) or node in self.scope.sites:
            return None
        line = function(self._printer_for(self.scope.program.scopes[node]))
        if line.body is None or len(line.body) != 1:
            raise Unsupported("this needs more than one statement in NNX. Make it a def")
        return f"{line.text}: {line.body[0].text.removeprefix('return ')}"

    def contained(self, text: str, values: Sequence[object]) -> str:
        """`text`, as an attribute: NNX has to be told of a container of layers or arrays."""
        holds = self.printer.dialect.holds_modules
        containers = [
            v
            for v in values
            if isinstance(v, list | tuple | Mapping) and (holds(v) or holds_arrays(v))
        ]
        if not containers:
            return text
        first = containers[0]
        items = list(first.values() if isinstance(first, Mapping) else first)
        is_flat = not any(
            isinstance(item, list | tuple | Mapping) or is_array(item) for item in items
        )
        if not is_flat or isinstance(first, Mapping) or any(v is None for v in values):
            return f"nnx.data({text})"
        node = ast.parse(f"({text})", mode="eval").body
        if (
            isinstance(node, ast.Call)
            and last_name(node) in ("tuple", "list")
            and len(node.args) == 1
        ):
            return f"nnx.List{text[text.index('(') :]}"
        return "nnx.List()" if text == "[]" else f"nnx.List({text})"


class Constructor(Body):
    """`setup`, `__init__` or a factory: layers are made where they stand."""

    def __init__(self, printer: Printer, widths: Widths) -> None:
        super().__init__(printer)
        self.fitter = widths
        printer.first.insert(0, self.site)

    def site(self, node: ast.AST) -> str | None:
        site = self.scope.sites.get(node)
        if site is None:
            return None
        if site.kind in ("param", "state"):
            self._check_kept(site)
        return calls.construction(self.printer, site, self.fitter)

    def _check_kept(self, site: Site) -> None:
        parent = self.scope.source.parents[site.node]
        if isinstance(parent, ast.BinOp | ast.UnaryOp | ast.Subscript | ast.Attribute) or (
            isinstance(parent, ast.Call) and last_name(parent) != "append"
        ):
            raise Unsupported(_COMPUTED)

    def statement(self, node: ast.stmt) -> list[Line]:
        lines = super().statement(node)
        before, after = self.fitter.before.pop(node, []), self.fitter.after.pop(node, [])
        value = getattr(node, "value", None)
        if after and isinstance(value, ast.ListComp):
            return [*before, *self._as_loop(node, value, lines[0], after)]
        if before and lines:
            before[0].above, lines[0].above = lines[0].above, []
        if lines and (remark := remark_on(self.scope.sites.get(value or node))):
            lines[0].above = [*lines[0].above, remark]
        return [*before, *guarded(self.printer, node, lines), *after]

    def _as_loop(
        self, node: ast.stmt, items: ast.ListComp, line: Line, after: list[Line]
    ) -> list[Line]:
        """A comprehension has no place for a statement."""
        target = self.printer(targets_of(node)[0])
        made = next(n for n in ast.walk(ast.parse(line.text)) if isinstance(n, ast.ListComp))
        lines = [Line(f"{target}.append({ast.get_source_segment(line.text, made.elt)})"), *after]
        for generator in reversed(items.generators):
            for test in generator.ifs:
                lines = [Line(f"if {self.printer(test)}", lines)]
            lines = [
                Line(
                    f"for {self.printer(generator.target)} in {self.printer(generator.iter)}", lines
                )
            ]
        empty = "nnx.List()" if own_attribute(targets_of(node)[0]) else "[]"
        return [Line(f"{target} = {empty}", above=line.above), *lines]

    def lines_of(self, node: ast.stmt) -> list[Line]:
        targets, value = targets_of(node), getattr(node, "value", None)
        name = own_attribute(targets[0]) if len(targets) == 1 else None
        if name is None or value is None or isinstance(node, ast.AugAssign):
            return super().lines_of(node)
        if isinstance(value, ast.Lambda) and self.scope.program.scopes[value].role == "layer":
            self.scope.refuse(node, "this function makes layers in each call. Make it a method")
        if value not in self.scope.sites and self._reads_parameter(value):
            self.scope.refuse(node, _COMPUTED)
        text = self.printer(value)
        finals = [a.attributes[name] for a in self.scope.activations if name in a.attributes]
        assigned = self.scope.values(value)
        is_container = isinstance(
            value, ast.List | ast.Tuple | ast.ListComp | ast.Dict | ast.DictComp
        )
        if not assigned and is_container:
            has_layers = any(n in self.scope.sites for n in ast.walk(value))
            is_list = isinstance(value, ast.List | ast.ListComp | ast.Tuple)
            text = f"nnx.{'List' if is_list else 'data'}({text})" if has_layers else text
        elif any(map(is_array, assigned)) and value not in self.scope.sites:
            text = f"nnx.data({text})"  # Or NNX takes it for static when it is made under `jit`.
        elif any(isinstance(v, list | tuple | Mapping) for v in assigned):
            kept = [v for v in finals if isinstance(v, list | tuple | Mapping)]
            text = self.contained(text, [*kept, *(v for v in assigned if v is None)])
        elif (
            literal(value) is None
            and node in self.scope.body
            and len(self.scope.assigned[f"self.{name}"]) > 1
        ):
            later = self.scope.assigned[f"self.{name}"]
            is_data = (
                any(v in self.scope.sites for v in later)
                or any(map(holds_arrays, finals))
                or any(map(self.printer.dialect.holds_modules, finals))
            )
            text = "nnx.data(None)" if is_data else text
        return [Line(f"self.{name} = {text}")]

    def _reads_parameter(self, value: ast.expr) -> bool:
        if isinstance(value, ast.Name | ast.Lambda) or any(
            n in self.scope.sites for n in ast.walk(value)
        ):
            return False
        moving = self.scope.owner.moving if self.scope.owner else set()
        fields = {own_attribute(n) for n in ast.walk(value)} | reads(value)
        return (
            is_dynamic(self.scope, value)
            and not fields & moving
            and any(map(holds_arrays, self.scope.values(value)))
        )


_COMPUTED = (
    "this computes with a parameter while the module is built, which NNX does only once. Keep the "
    "parameter as it is, and compute in the call"
)


def function(printer: Printer) -> Line:
    """A function or a method that makes no layers as it runs. A factory gains its width."""
    scope = printer.scope
    if scope.role == "factory" and scope.unit is not None:
        printer.in_constructor = True
        if scope.unit.fault is not None:
            raise Untranslatable(scope.unit.fault)
        if scope.unit.lines is None:
            scope.unit.lines = []
            scope.unit.lines = Constructor(printer, Widths(printer, scope.unit)).block(scope.body)
        given = with_needs(own_parameters(printer), scope.unit)
        lines = scope.unit.lines
    else:
        given = own_parameters(printer)
        if is_initializer(scope):
            at = 1 if [arg.arg for arg in parameters(scope.node)][:1] == ["self"] else 0
            given.insert(at, Parameter("key"))
        for site in scope.sites.values():
            scope.refuse(site.node, "a layer is made here, in a function that no module can own")
        lines = Body(printer).block(scope.body)
    return Line(header(printer, given), pruned(lines, set()))
