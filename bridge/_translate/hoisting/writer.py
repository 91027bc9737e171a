"""The new text of each definition that the package gathers."""

from __future__ import annotations

import ast
import dataclasses

from bridge._translate.draft import Untranslatable
from bridge._translate.hoisting import flow
from bridge._translate.hoisting.body import Body, function
from bridge._translate.hoisting.classes import Classes
from bridge._translate.hoisting.constructors import constructor
from bridge._translate.hoisting.lines import Line, as_text
from bridge._translate.hoisting.printer import Context, Printer, Rules
from bridge._translate.hoisting.program import Program, Scope, Unit
from bridge._translate.hoisting.sites import survey
from bridge._translate.hoisting.syntax import (
    own_attribute,
    targets_of,
)
from bridge._translate.hoisting.units import extends_stock, fields_of
from bridge._translate.package import Package
from bridge._translate.source import Definition


class Writer:
    """Attributes: added: Methods that a class gains."""

    def __init__(self, program: Program, rules: Rules) -> None:
        self.program, self.dialect = program, program.dialect
        self.package = Package(self.rewrite, self.dialect.is_foreign)
        self.classes = Classes()
        self.context = Context(program, self.package, rules, self.classes.prepare)
        self.classes.context = self.context
        self.added: dict[Unit, list[Line]] = {}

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
        scopes = [inner for scope in scopes for inner in scope.with_inner()]
        self.context.written += scopes
        if not isinstance(node, ast.Lambda):
            self.context.printer_at(definition, node).scope.text.commented(node, lines[-1:])
        inner = [s.unit for s in scopes if s.role == "layer" and s.unit and s.node is not node]
        return as_text([*map(self._class, inner), *lines])

    def _plain(self, definition: Definition) -> tuple[list[Line], list[Scope]]:
        """A constant, or a class that is not a module."""
        node = definition.node
        printer = self.context.printer_at(definition, node)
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
                body += Body(self.context.printer_at(definition, member)).statement(member)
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
                *constructor(self.context, unit, self.classes.parts[unit], [call]),
                call,
                *self.added.get(unit, ()),
            ]
            return Line(f"class {unit.name}(nnx.Module)", members)
        self._drop_unusable(unit)
        printer, before, after = self.context.printer_at(unit.definition, node), [], []
        read = {
            n.attr for n in ast.walk(unit.definition.source.tree) if isinstance(n, ast.Attribute)
        }
        for member in node.body:
            names = [ast.unparse(target) for target in targets_of(member)]
            if member in methods:
                after += printer.scope.text.commented(
                    member, [dataclasses.replace(methods[member])]
                )
            elif isinstance(member, ast.Expr | ast.ClassDef) or (
                targets_of(member)
                and names[0] in read
                and names[0] not in {*fields_of(unit), "name"}
            ):
                before += Body(self.context.printer_at(unit.definition, member)).statement(member)
        after += [*self.classes.parts[unit].added, *self.added.get(unit, ())]
        return Line(
            f"class {unit.name}({', '.join(self._bases(unit, printer))})",
            [*before, *constructor(self.context, unit, self.classes.parts[unit], after), *after],
        )

    def _drop_unusable(self, unit: Unit) -> None:
        """A method that the model does not use, and that cannot be translated, is left out."""
        methods, problems = self.classes.parts[unit].methods, self.program.problems
        for scope in unit.scopes:
            has_problem = any(problems.get(inner) for inner in scope.with_inner())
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
