"""The new text of each definition that the package gathers."""

from __future__ import annotations

import ast
import builtins
import dataclasses
import inspect
import re
from typing import Any

from flax import nnx

from bridge._core.modes import MODE_FLAGS
from bridge._translate.draft import Untranslatable
from bridge._translate.hoisting import calls, flow
from bridge._translate.hoisting.body import Body, function
from bridge._translate.hoisting.classes import Classes, forwarded, polished
from bridge._translate.hoisting.dialect import Given, Unsupported
from bridge._translate.hoisting.lines import Line, as_text
from bridge._translate.hoisting.printer import Context, Printer, Rules
from bridge._translate.hoisting.printing import call_text
from bridge._translate.hoisting.program import (
    Program,
    Scope,
    Unit,
    calls_base,
    extends_stock,
    fields_of,
)
from bridge._translate.hoisting.signatures import (
    Parameter,
    annotation,
    listed,
    own_parameters,
    with_needs,
)
from bridge._translate.hoisting.sites import survey
from bridge._translate.hoisting.syntax import (
    mentions,
    negated,
    own_attribute,
    reads,
    targets_of,
)
from bridge._translate.package import Package
from bridge._translate.source import MISSING, Definition
from bridge._translate.values import Unspellable, is_same

# In a docstring, with the lines that continue it.
_NAME_ENTRY = re.compile(r'^( +)name: [^"\n]*\n(?:\1 +[^"\n]+\n)*', re.MULTILINE)
_NO_ARGUMENTS = ast.arguments([], [], None, [], [], None, [])


class Writer:
    """Attributes:
    added: Methods that a class gains.
    written: The scopes whose code is in the package.
    """

    def __init__(self, program: Program, rules: Rules) -> None:
        self.program, self.dialect = program, program.dialect
        self.package = Package(self.rewrite, self.dialect.is_foreign)
        self.classes = Classes()
        self.context = Context(program, self.package, rules, self.classes.prepare)
        self.classes.context = self.context
        self.added: dict[Unit, list[Line]] = {}
        self.written: list[Scope] = []

    def rewrite(self, definition: Definition) -> str:
        node = definition.node
        if isinstance(node, ast.FunctionDef | ast.Lambda):
            scope = survey(self.program.function_scope(definition))
            scopes = [scope]
            if scope.role == "layer" and scope.unit is not None:
                lines = [self._class(scope.unit)]
            else:
                flow.settle(self.program)
                lines = [function(Printer(self.context, scope))]
            if isinstance(node, ast.Lambda) and scope.role != "layer":
                lines = [
                    Line(f"{lines[0].text}: {as_text(lines[0].body or []).removeprefix('return ')}")
                ]
        elif isinstance(node, ast.ClassDef) and self.dialect.is_module_class(definition.value):
            unit = self.program.class_unit(definition.value)
            lines = [self._class(unit)]
            scopes = [
                s
                for s in unit.scopes
                if s.role in ("constructor", "layer") or s.node in self.classes.parts[unit].methods
            ]
        else:
            lines, scopes = self._plain(definition)
        scopes = [inner for scope in scopes for inner in _with_children(scope)]
        self.written += scopes
        if not isinstance(node, ast.Lambda):
            self._printer(definition, node).scope.text.commented(node, lines[-1:])
        inner = [s.unit for s in scopes if s.role == "layer" and s.unit and s.node is not node]
        return as_text([*map(self._class, inner), *lines])

    def _printer(self, definition: Definition, node: ast.stmt) -> Printer:
        """For a statement that is in no function."""
        around = ast.FunctionDef("", _NO_ARGUMENTS, [node], [], None, None)  # type: ignore[call-overload]
        around.body = [] if isinstance(node, ast.ClassDef | ast.FunctionDef) else [node]
        scope = Scope(self.program, around, definition)
        scope.locals, scope.role = set(), "plain"
        for child in scope.children:
            survey(child)
        self.written += _with_children(scope)
        return Printer(self.context, scope)

    def _plain(self, definition: Definition) -> tuple[list[Line], list[Scope]]:
        """A constant, or a class that is not a module."""
        node = definition.node
        printer = self._printer(definition, node)
        if not isinstance(node, ast.ClassDef):
            return Body(printer).lines_of(node), []
        scopes, body = [], []
        for member in node.body:
            if isinstance(member, ast.FunctionDef):
                scopes.append(
                    survey(
                        self.program.scopes.get(member) or Scope(self.program, member, definition)
                    )
                )
                scopes[-1].role = "plain"
                lines = [function(Printer(self.context, scopes[-1]))]
                body += printer.scope.text.commented(member, lines)
            else:
                body += Body(self._printer(definition, member)).statement(member)
        bases = [
            printer(b) for b in node.bases if not self.dialect.is_foreign(definition.resolve(b))
        ]
        marks = "".join(f"@{printer(decorator)}\n" for decorator in node.decorator_list)
        listing = ", ".join([*bases, *map(printer, node.keywords)])
        return [Line(f"{marks}class {node.name}{f'({listing})' if listing else ''}", body)], scopes

    def _class(self, unit: Unit) -> Line:
        self.classes.prepare(unit)
        if unit.fault is not None:
            raise Untranslatable(unit.fault)
        methods = self.classes.parts[unit].methods
        node = unit.definition.node
        if unit.cls is None or not isinstance(node, ast.ClassDef):
            call = methods[unit.scopes[0].node]
            body = call.body or []
            has_text = ast.get_docstring(ast.Module(unit.scopes[0].body, [])) is not None
            call = dataclasses.replace(call, body=body[has_text:])
            members = [
                *body[:has_text],
                *self._constructor(unit, [call]),
                call,
                *self.added.get(unit, ()),
            ]
            return Line(f"class {unit.name}(nnx.Module)", members)
        self._drop_unusable(unit)
        printer, before, after = self._printer(unit.definition, node), [], []
        read = {
            n.attr for n in ast.walk(unit.definition.source.tree) if isinstance(n, ast.Attribute)
        }
        for member in node.body:
            names = [
                ast.unparse(t)
                for t in targets_of(member) or [getattr(member, "target", member)]  # type: ignore[arg-type]
            ]
            if member in methods:
                after += printer.scope.text.commented(
                    member, [dataclasses.replace(methods[member])]
                )
            elif isinstance(member, ast.Expr | ast.ClassDef) or (
                targets_of(member)
                and names[0] in read
                and names[0] not in {*fields_of(unit), "name"}
            ):
                before += Body(self._printer(unit.definition, member)).statement(member)
        after += [*self.classes.parts[unit].added, *self.added.get(unit, ())]
        return Line(
            f"class {unit.name}({', '.join(self._bases(unit, printer))})",
            [*before, *self._constructor(unit, after), *after],
        )

    def _drop_unusable(self, unit: Unit) -> None:
        """A method that the model does not use, and that cannot be translated, is left out."""
        methods, problems = self.classes.parts[unit].methods, self.program.problems
        for scope in unit.scopes:
            has_problem = any(problems.get(inner) for inner in _with_children(scope))
            is_used = (
                scope.activations
                or scope.name.startswith("__")
                or scope.name in self.program.read_outside
            )
            is_used = is_used or any(
                own_attribute(n) == scope.name
                for s in self.program.scopes.values()
                if s is not scope
                for n in s.nodes
            )
            if scope.node in methods and has_problem and not is_used and scope.role == "plain":
                del methods[scope.node]
                self.package.notes.append(
                    f"{unit.name}.{scope.name} is left out: the model does not use it, and "
                    "it needs the old framework."
                )

    def _bases(self, unit: Unit, printer: Printer) -> list[str]:
        node, found = unit.definition.node, []
        assert isinstance(node, ast.ClassDef) and unit.cls is not None
        used = {own_attribute(n) for scope in unit.scopes for n in scope.nodes} - {
            "config",
            *fields_of(unit),
        }
        for base, written in zip(unit.cls.__bases__, node.bases, strict=False):
            if not self.dialect.is_module_class(base):
                if used & {
                    n for n in dir(base) if not n.startswith("__")
                } and not self.dialect.is_foreign(base):
                    found.append(printer(written))
            elif unit.stock is not None and base is unit.stock.cls:
                new = unit.stock.new
                found.append(
                    "nnx.Module"
                    if not extends_stock(unit)
                    else new
                    if "." in new
                    else printer.helper(new)
                )
            else:
                found.append(printer(written))
        return found

    def _constructor(self, unit: Unit, methods: list[Line]) -> list[Line]:
        parts, own = self.classes.parts[unit], [s for s in unit.scopes if s.role == "constructor"]
        printer = (
            Printer(self.context, own[0]) if own else self._printer(unit.definition, ast.Pass())
        )
        lines, start, fields = list(unit.lines or ()), [], fields_of(unit)
        base = unit.base if unit.base and calls_base(unit, self.dialect.constructor) else None
        if unit.cls is None:
            given = parts.given
        elif self.dialect.constructor != "__init__" or (fields and not unit.method("__init__")):
            given = self._fields(unit)
        elif own:
            given = [
                p for p in own_parameters(printer)[1:] if p.name != "name" or calls.keeps_name(unit)
            ]
        else:
            given = [Parameter("args", stars="*"), Parameter("kwargs", stars="**")] if base else []
        if unit in self.context.modal and not flow.mode_fields(unit):
            parts.mode = parts.mode or "False"
        is_same = base is not None and list(fields.items()) == list(fields_of(base).items())
        if (is_same or (unit.stock and not fields)) and not (lines or unit.uses_rngs or parts.mode):
            return []
        if own and own[0].name == "__init__":
            fields = {}
        if base is not None and fields:
            names = {p.name: p.name for p in self._fields(base)}
            start.append(Line(call_text("super().__init__", [], names | forwarded(base))))
        elif base is not None and not own:
            start.append(
                Line(call_text("super().__init__", ["*args"], forwarded(base), "**kwargs"))
            )
        elif fields and extends_stock(unit) and unit.stock is not None:
            names = {
                p.name: p.name
                for p in given
                if p.name in fields_of(Unit("", unit.definition, unit.stock.cls))
            }
            try:
                start.append(Line(self.classes.stock_base(unit, Given(names, printer.helper))))
            except Unsupported as error:
                printer.scope.refuse(unit.definition.node, str(error))
        text = lines[:1] if own and ast.get_docstring(ast.Module(own[0].body, [])) else []
        if text and "name" not in [p.name for p in given]:
            text = [dataclasses.replace(text[0], text=_NAME_ENTRY.sub("", text[0].text))]
        lines = polished(lines[len(text) :], [p.name for p in given], unit)
        if fields or unit.cls is None:
            start = [*self._stores(unit, printer, given, as_text([*lines, *methods])), *start]
        if parts.mode is not None:
            lines.append(
                Line(f"self.deterministic = {parts.mode}", beside="# train() and eval() set this.")
            )
        if unit.uses_rngs:
            lines.append(Line("self.rngs = rngs.fork()"))
        signature = listed([Parameter("self"), *with_needs(given, unit)])
        return [Line(f"def __init__({signature})", [*text, *start, *lines], above=[""])]

    def _stores(
        self, unit: Unit, printer: Printer, given: list[Parameter], code: str
    ) -> list[Line]:
        """The arguments that are read later become attributes."""
        lines, modules = [], self.program.facts.modules.values()
        instances = [m for m in modules if unit.cls and isinstance(m, unit.cls)]
        family = [
            u
            for u in self.program.units.values()
            if u is not unit and (unit in u.lineage() or u in unit.lineage())
        ]
        shared = {own_attribute(n) for u in family for s in u.scopes for n in s.nodes}
        inherited = (
            fields_of(unit.base) if unit.base and calls_base(unit, self.dialect.constructor) else {}
        )
        for name in (p.name for p in given if p.name not in inherited):
            values = [getattr(m, name, None) for m in instances]
            if unit.cls is None:
                values = [a.steps[0].names.get(name) for a in unit.scopes[0].activations]
            is_read = (
                mentions(code, f"self.{name}") or (name in shared and unit.cls) or name == "config"
            )
            if name in flow.mode_fields(unit):
                value = negated(name) if MODE_FLAGS[name] else name
                lines.append(
                    Line(f"self.deterministic = {value}", beside="# train() and eval() set this.")
                )
            elif is_read or (unit.cls and self._is_read_outside(unit, name)):
                if name in dir(nnx.Module):
                    printer.scope.refuse(
                        unit.definition.node, f"NNX has a method named {name}. Rename the field"
                    )
                lines.append(Line(f"self.{name} = {Body(printer).contained(name, values)}"))
        return lines

    def _is_read_outside(self, unit: Unit, name: str) -> bool:
        if name not in self.program.read_outside:
            return False
        for scope in list(self.program.scopes.values()):
            for node in scope.nodes:
                if (
                    isinstance(node, ast.Attribute)
                    and node.attr == name
                    and not own_attribute(node)
                ) and any(
                    isinstance(value, unit.cls or ()) for value in scope.values(node.value)[:4]
                ):
                    return True
        return False

    def _fields(self, unit: Unit) -> list[Parameter]:
        """A Linen class's fields, as parameters."""
        found = []
        written = {
            ast.unparse(node.target): (member, node)
            for member in reversed(list(unit.lineage()))
            for node in vars(member.definition.node)["body"]
            if isinstance(node, ast.AnnAssign)
        }
        for name, field in fields_of(unit).items():
            member, node = written.get(name, (None, None))
            if node is None and not self._keeps_stock_field(unit, name, field):
                continue
            is_near = member is not None and member.definition.source is unit.definition.source
            printer = self._printer(
                member.definition if member and is_near else unit.definition,
                node if node and is_near else ast.Pass(),
            )
            parameter = Parameter(name, is_keyword=field.kw_only is True)
            if node is not None and is_near:
                parameter.annotation = annotation(printer, node.annotation)
                lines = printer.scope.text.commented(node, [Line("")])
                comments = [c.lstrip("# ") for c in [*lines[0].above, lines[0].beside] if c]
                parameter.comment = f"# {' '.join(comments)}" if comments else ""
            parameter.default = self._default(
                printer, field, node.value if node and is_near else None, unit
            )
            found.append(parameter)
        return sorted(found, key=lambda p: p.is_keyword)

    def _default(
        self, printer: Printer, field: dataclasses.Field[Any], node: ast.expr | None, unit: Unit
    ) -> str | None:
        has_factory = field.default_factory is not dataclasses.MISSING
        if field.default is dataclasses.MISSING and not has_factory:
            return None
        namespace = printer.scope.definition.namespace
        names = (
            reads(node) - {a.arg for a in ast.walk(node) if isinstance(a, ast.arg)}
            if node
            else set()
        )
        is_known = all(
            namespace.get(n, MISSING) is not MISSING or hasattr(builtins, n) for n in names
        )
        if node is not None and is_known and not re.search(r"\bfield\(", ast.unparse(node)):
            return Body(printer).printer(node)
        try:
            return printer.spell(field.default_factory() if has_factory else field.default)  # type: ignore[operator]
        except Unspellable as error:
            printer.scope.refuse(node or unit.definition.node, str(error))
            return "..."

    def _keeps_stock_field(self, unit: Unit, name: str, field: dataclasses.Field[Any]) -> bool:
        """Of a stock layer's fields, a subclass keeps those that it has a use for."""
        stock = next((member.stock for member in unit.lineage() if member.stock), None)
        if any(own_attribute(n) == name for u in unit.lineage() for s in u.scopes for n in s.nodes):
            return True
        instances = (
            m for m in self.program.facts.modules.values() if isinstance(m, unit.cls or ())
        )
        if any(not is_same(getattr(m, name), field.default) for m in instances):
            return True
        new = getattr(nnx, stock.new.removeprefix("nnx."), None) if stock else None
        is_plain = not callable(field.default) and not name.endswith(("general", "dilated", "_cls"))
        return new is not None and is_plain and name in inspect.signature(new.__init__).parameters


def _with_children(scope: Scope) -> list[Scope]:
    return [*(inner for child in scope.children for inner in _with_children(child)), scope]
