"""What a constructor computes from parameters has to follow them, and so becomes a property."""

from __future__ import annotations

import ast
import re

from bridge._translate.hoisting.body import Body, Constructor
from bridge._translate.hoisting.flow import is_measure
from bridge._translate.hoisting.layout import free_attribute
from bridge._translate.hoisting.lines import Line, as_text, every, pruned
from bridge._translate.hoisting.printer import Printer
from bridge._translate.hoisting.program import Scope, Site, Unit
from bridge._translate.hoisting.syntax import (
    COMPREHENSIONS,
    literal,
    mentions,
    mutated,
    own_attribute,
    parameters,
    targets_of,
    unused_name,
)
from bridge._translate.hoisting.widths import Widths


class Derived:
    """Attributes:
    names: The local names and the `self.names` that are computed from a parameter.
    statements: Those that assign one of them, or a parameter to a local name that they read.
    holders: The attributes for the parameters that those statements make.
    """

    def __init__(self, printer: Printer, unit: Unit) -> None:
        self.printer, self.scope = printer, printer.scope
        scope = self.scope
        assignments = [
            node
            for node in scope.nodes
            if isinstance(node, ast.stmt) and targets_of(node)
            if not any(site.kind != "param" for site in _sites_in(scope, node))
        ]
        plain = {n for s in assignments if vars(s)["value"] in scope.sites for n in _assigned(s)}
        self.names: set[str] = set()
        before = -1
        while before != (before := len(self.names)):
            for statement in assignments:
                if self._computes(vars(statement)["value"], plain):
                    self.names.update(_assigned(statement))
        self.attributes = sorted(n[5:] for n in self.names if n.startswith("self."))
        computing = [s for s in assignments if self.names.intersection(_assigned(s))]
        read = {n.id for s in computing for n in ast.walk(s) if isinstance(n, ast.Name)}
        local = [s for s in assignments if (plain & read).intersection(_assigned(s))]
        self.statements = {*computing, *local} if self.attributes else set()
        self.holders: dict[ast.AST, str] = {}
        for statement in (s for s in assignments if s in self.statements):
            for site in _sites_in(scope, statement):
                self.holders[site.node] = self._attribute(unit, site)

    def _computes(self, node: ast.AST, plain: set[str], is_kept: bool = True) -> bool:
        """`is_kept` holds while `node` is only stored, alone or in a container."""
        if isinstance(node, ast.Lambda) or is_measure(node):
            return False
        if node in self.scope.sites:
            return not is_kept
        if isinstance(node, ast.Name) or own_attribute(node):
            return ast.unparse(node) in (self.names if is_kept else self.names | plain)
        is_kept &= isinstance(node, ast.List | ast.Tuple | ast.Dict | ast.ListComp | ast.DictComp)
        return any(self._computes(child, plain, is_kept) for child in ast.iter_child_nodes(node))

    def _attribute(self, unit: Unit, site: Site) -> str:
        loops = (ast.For, ast.While, *COMPREHENSIONS)
        if any(isinstance(node, loops) for node in self.scope.ancestors(site.node)):
            self.scope.refuse(site.node, "compute with the parameters of a loop in the call")
        given = literal(self.printer.context.rules.variable(self.printer, site)[0], "weights")
        name = re.sub(r"\W|^(?=\d)", "_", str(given))
        name = free_attribute(unit, name if free_attribute(unit, name) == name else f"raw_{name}")
        unit.attributes[name] = "hoisted param"
        return name

    def constructor(self, widths: Widths) -> Constructor:
        return _Making(self.printer, widths, self)

    def properties(self) -> list[Line]:
        return [self._property(name) for name in self.attributes]

    def _property(self, name: str) -> Line:
        scope = self.scope
        variable = unused_name(name, scope.locals)
        body = _Computing(Printer(self.printer.context, scope), self, name, variable)
        lines = pruned([*body.block(scope.body), Line(f"return {variable}")], set())
        if len(lines) > 1 and lines[-2].text.startswith(f"{variable} = "):
            del lines[-1]
            lines[-1].text = f"return {lines[-1].text.removeprefix(f'{variable} = ')}"
        for argument in parameters(scope.node)[1:]:
            if mentions(as_text(lines), argument.arg):
                origin = next(line.origin for line in reversed(list(every(lines))) if line.origin)
                reason = f"this is computed in each call, so keep {argument.arg} on self for it"
                scope.refuse(origin, reason)
        return Line(f"@property\ndef {name}(self)", lines, above=[""])


class _Making(Constructor):
    """Of a statement that computes with parameters, only their making stays."""

    def __init__(self, printer: Printer, widths: Widths, derived: Derived) -> None:
        self.derived = derived
        super().__init__(printer, widths)

    def site(self, node: ast.AST) -> str | None:
        if (name := self.derived.holders.get(node)) is None:
            return super().site(node)
        make = self.printer.context.rules.variable(self.printer, self.scope.sites[node])[1]
        if make is not None:
            self.printer.before.append(Line(f"self.{name} = {make()}"))
        return f"self.{name}[...]"

    def lines_of(self, node: ast.stmt) -> list[Line]:
        if node not in self.derived.statements:
            return super().lines_of(node)
        line = Line(self.printer(node), keep=False)
        return [] if any(name.startswith("self.") for name in _assigned(node)) else [line]


class _Computing(Body):
    """The statements that one attribute may depend on, with a local name in its place."""

    def __init__(self, printer: Printer, derived: Derived, name: str, variable: str) -> None:
        super().__init__(printer)
        self.derived, self.name, self.variable = derived, name, variable
        printer.first.insert(0, self._part)

    def _part(self, node: ast.AST) -> str | None:
        if node in self.derived.holders:
            return f"self.{self.derived.holders[node]}[...]"
        if own_attribute(node) == self.name:
            return self.variable
        return "_" if own_attribute(node) and isinstance(vars(node)["ctx"], ast.Store) else None

    def lines_of(self, node: ast.stmt) -> list[Line]:
        is_block = isinstance(node, ast.If | ast.For | ast.While | ast.With)
        changed = {*_assigned(node), *mutated(node)} - {"self"}
        is_static = any(n.isidentifier() for n in changed) and not _sites_in(self.scope, node)
        is_helper = isinstance(node, ast.FunctionDef) and not self.scope.program.scopes[node].sites
        if not (is_block or is_static or is_helper or node in self.derived.statements):
            return []
        lines = super().lines_of(node)
        for line in lines:
            line.keep = False
        return lines


def _sites_in(scope: Scope, node: ast.AST) -> list[Site]:
    return [scope.sites[inner] for inner in ast.walk(node) if inner in scope.sites]


def _assigned(statement: ast.AST) -> list[str]:
    targets = (t for target in targets_of(statement) for t in getattr(target, "elts", [target]))
    return [ast.unparse(t) for t in targets if isinstance(t, ast.Name) or own_attribute(t)]
