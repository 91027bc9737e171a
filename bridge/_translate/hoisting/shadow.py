"""A method as `__init__` would run it: the same statements, with each array's width for the array.

Every statement gets a line, but a line's text is found only if a layer proves to depend on it.
"""

from __future__ import annotations

import ast
import functools
import itertools

from bridge._translate.edits import reads
from bridge._translate.hoisting import calls
from bridge._translate.hoisting.assignments import Assignments
from bridge._translate.hoisting.body import Body
from bridge._translate.hoisting.conditions import Conditions
from bridge._translate.hoisting.flow import is_dynamic
from bridge._translate.hoisting.guessing import remark_on
from bridge._translate.hoisting.holes import Holes
from bridge._translate.hoisting.layout import Layout, Place
from bridge._translate.hoisting.lines import Line, every, pruned
from bridge._translate.hoisting.measuring import Measurer
from bridge._translate.hoisting.printer import Printer
from bridge._translate.hoisting.program import Site, Unit
from bridge._translate.hoisting.syntax import (
    COMPREHENSIONS,
    last_name,
    mutated,
    negated,
    snake_case,
    stored,
    targets_of,
    unused_name,
)
from bridge._translate.hoisting.units import fields_of

_JUMPS = (ast.Return, ast.Raise, ast.Continue, ast.Break)


class Shadow:
    def __init__(self, printer: Printer, unit: Unit, layout: Layout, tells_width: bool) -> None:
        self.printer, self.scope, self.layout = printer, printer.scope, layout
        self.measurer = measurer = Measurer(printer, unit, layout)
        self.body, self.conditions = Body(printer), Conditions(measurer)
        self.assignments = Assignments(measurer)
        self.later = self.assignments.later
        self.tells_width = tells_width
        self._sides: dict[Line, tuple[ast.IfExp, bool]] = {}
        printer.first += [self._layer, Holes(measurer).hole]
        for site, place in layout.places.items():
            measurer.holders[site] = f"self.{site.attribute}{'[-1]' if place.loops else ''}"

    def lines(self) -> list[Line]:
        measurer, layout = self.measurer, self.layout
        start = [
            self.assignments.width_line(
                name, self.scope.node, functools.partial(measurer.at_entry, name)
            )
            for name in measurer.parameters
        ]
        tables = dict.fromkeys(map(self._table, layout.shared))
        start += [Line(f"{table} = {{}}", beside="# One name, one layer.") for table in tables]
        lines = [*start, *self.block(self.scope.body)]
        for name, attribute in layout.holders.items():
            if any(name in reads(s) for s in self._staying()):
                values = [
                    s.names[name]
                    for a in self.scope.activations
                    for s in a.steps[-1:]
                    if name in s.names
                ]
                lines.append(Line(f"self.{attribute} = {self.body.contained(name, values)}"))
        for line in every(lines):  # In order, since a layer's width may come from an earlier one's.
            if line.keep and line.body is None:
                line.reads()
        return pruned(self._with_running_widths(lines), set())

    def _staying(self) -> list[ast.AST]:
        """The expressions that the method still has."""
        gone = {
            n
            for s in [
                *self.layout.moved,
                *(s.node for s in self.layout.places if s.kind == "layer"),
            ]
            for n in ast.walk(s)
        }
        return [n for n in ast.walk(self.scope.node) if isinstance(n, ast.Name) and n not in gone]

    def _with_running_widths(self, lines: list[Line]) -> list[Line]:
        result = []
        for line in lines:
            if line.body is not None:
                line.body, line.orelse = map(self._with_running_widths, (line.body, line.orelse))
            before, after = (
                d.pop(line.origin, []) if line.origin else []
                for d in (self.measurer.before, self.measurer.after)
            )
            result += [*before, line, *after]
        return result

    def _layer(self, node: ast.AST) -> str | None:
        """A layer that is read while another is made."""
        if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Load):
            for site, place in self.layout.places.items():
                if place.variable == node.id and site.kind in ("layer", "reference"):
                    return self.measurer.holders[site]
        match node:
            case ast.Compare(ast.Name(name), [ast.Is() | ast.IsNot() as op], [ast.Constant(None)]):
                for site, place in self.layout.places.items():
                    if place.variable == name and place.loops:  # Whether one has been made yet.
                        sign = "==" if isinstance(op, ast.Is) else ">"
                        return f"len(self.{site.attribute}) {sign} 0"
        inner = self.scope.sites.get(node)
        if inner is not None and inner not in self.layout.places:
            return calls.construction(self.printer, inner, self.measurer)
        return None

    def block(self, statements: list[ast.stmt]) -> list[Line]:
        lines: list[Line] = []
        for i, statement in enumerate(statements):
            if isinstance(statement, ast.If):
                rest = statements[i + 1 :]
                ends = [
                    bool(b) and isinstance(b[-1], ast.Return)
                    for b in (statement.body, statement.orelse)
                ]
                is_static = self.conditions.test(statement.test) is not None
                if is_static and rest and ends[0] != ends[1]:
                    body = statement.body if ends[0] else [*statement.body, *rest]
                    return [
                        *lines,
                        *self._if(
                            statement,
                            body,
                            statement.orelse if ends[1] else [*statement.orelse, *rest],
                        ),
                    ]
                lines += self._if(statement, statement.body, statement.orelse)
            else:
                lines += self.statement(statement)
        return lines

    def _if(self, node: ast.If, body: list[ast.stmt], orelse: list[ast.stmt]) -> list[Line]:
        made = self._made(node)
        if (test := self.conditions.test(node.test)) is not None:
            header = self.later(node.test, lambda: f"if {test()}", "if ...")
            return [
                *made,
                Line(
                    "if ...",
                    self.block(body),
                    self.block(orelse),
                    keep=False,
                    later=header,
                    origin=node,
                ),
            ]
        # A call decides, so both branches' layers are made. The usual one's widths go on.
        runs = [
            sum(step.values.get(node) is side for step in self.scope.steps(node))
            for side in (True, False)
        ]
        goes_on = [not (b and isinstance(b[-1], _JUMPS)) for b in (body, orelse)]
        is_first = (goes_on[0], runs[0]) >= (goes_on[1], runs[1])
        usual, other = (body, orelse) if is_first else (orelse, body)
        outer = dict(self.measurer.aliases)
        names = sorted({n for s in other for n in stored(s)} & self.scope.dynamic)
        only_here = [
            n
            for n in names
            if n not in self.measurer.parameters and not self._is_set_outside(n, other)
        ]
        for name in (n for n in names if n not in only_here):
            old = self.measurer.variable(name)
            self.measurer.aliases = {**self.measurer.aliases, name: f"{old}_{node.lineno}"}
            made.append(
                Line(f"{old}_{node.lineno} = {old}", keep=False, width=f"{old}_{node.lineno}")
            )
        made += [line for line in self.block(other) if line.text not in ("break", "continue")]
        self.measurer.aliases = outer
        return [*made, *self.block(usual)]

    def _is_set_outside(self, name: str, branch: list[ast.stmt]) -> bool:
        inner = {n for statement in branch for n in ast.walk(statement)}
        return any(
            name in stored(n)
            for n in self.scope.nodes
            if isinstance(n, ast.Name) and n not in inner
        )

    def statement(self, node: ast.stmt) -> list[Line]:
        if isinstance(node, ast.For | ast.While):
            return [*self._made(node), *self._loop(node)]
        if isinstance(node, ast.With | ast.Try):
            return [*self._made(node), *self.block(node.body)]
        if isinstance(node, ast.Break | ast.Continue):
            return [Line(ast.unparse(node), keep=False)]
        if isinstance(node, ast.FunctionDef):
            inner = self.scope.program.scopes[node]
            is_static = inner.role == "factory" or (
                inner.role == "plain" and not is_dynamic(self.scope, node)
            )
            lines = self.body.statement(node) if is_static else []
            for line in lines:
                line.keep = False
            return lines
        lines = [*self.assignments.pops(node), *self._made(node)]
        value = getattr(node, "value", None)
        if isinstance(node, ast.Return) and value is not None and self.tells_width:
            index = 0 if self.measurer.is_list(value) else None
            text = self.later(
                node,
                lambda: f"self.out_features = {self.measurer.width(value, index=index)}",
                "pass",
            )
            return [*lines, Line("pass", later=text)]
        if value is None or not (targets_of(node) or isinstance(node, ast.Expr)):
            return lines
        site = self.scope.sites.get(value)
        if site in self.layout.places and site.kind in ("layer", "reference"):
            return lines
        is_static = not is_dynamic(self.scope, value)
        is_static = (
            is_static and not {n for t in targets_of(node) for n in stored(t)} & self.scope.dynamic
        )
        is_static = is_static and not (mutated(node) & self.scope.dynamic)
        return [
            *lines,
            *(self.assignments.copy(node) if is_static else []),
            *self.assignments.widths(node, value),
        ]

    def _loop(self, node: ast.For | ast.While) -> list[Line]:
        body = self.block(node.body)
        header = node.iter if isinstance(node, ast.For) else node.test
        makes = any(line.keep and line.body is None for line in every(body))
        is_sized = any(last_name(n) == "shape" for n in ast.walk(header))
        over_array = (
            is_dynamic(self.scope, header)
            and not isinstance(header, ast.Call)
            and not self.measurer.is_list(header)
        )
        if not makes and (is_sized or over_array or isinstance(node, ast.While)):
            return [line for line in body if line.text not in ("break", "continue")]
        if isinstance(node, ast.While):
            later = self.later(header, lambda: f"while {self.printer(header)}", "while ...")
            return [
                *self._lists(node),
                Line("while ...", body, keep=False, later=later, origin=node),
            ]
        names = [
            self.measurer.variable(n) if n in self.scope.dynamic else n for n in stored(node.target)
        ]
        stand_in = f"for {', '.join(names)}, in ()"
        later = self.later(header, lambda: self.measurer.loop(node), stand_in)
        return [*self._lists(node), Line(stand_in, body, keep=False, later=later, origin=node)]

    def _lists(self, loop: ast.AST) -> list[Line]:
        places = self.layout.places.items()
        return [
            Line(f"self.{site.attribute} = nnx.List()")
            for site, p in places
            if p.loops[:1] == [loop]
        ]

    def _made(self, statement: ast.stmt) -> list[Line]:
        places = self.layout.places.items()
        here = [(s, p) for s, p in places if p.statement is statement and p.is_made_here]
        here.sort(key=lambda pair: self.scope.nodes.index(pair[1].call or pair[0].node))
        return self._paired([line for site, place in here for line in self._make(site, place)])

    def _paired(self, lines: list[Line]) -> list[Line]:
        """The layers of `a if test else b` are made under one `if` and its `else`."""
        result: list[Line] = []
        for line in lines:
            last = self._sides.get(result[-1]) if result else None
            side = self._sides.get(line)
            if last and side and last == (side[0], True) and not side[1]:
                result[-1].orelse = self._paired([*result[-1].orelse, *(line.body or ())])
            else:
                result.append(line)
        return result

    def _make(self, site: Site, place: Place) -> list[Line]:
        if site.kind == "cache":
            return [Line(f"self.{site.attribute} = nnx.data(None)")]
        form = (
            f"self.{site.attribute}.append({{}})"
            if place.loops
            else f"self.{site.attribute} = {{}}"
        )
        remarks: list[str] = []

        def made() -> str:
            text = calls.construction(self.printer, site, self.measurer)
            if key := [self.printer(node) for node in self.layout.shared.get(site, ())]:
                name = key[0] if len(key) == 1 else f"({', '.join(key)})"
                text = f"{self._table(site)}.setdefault({name}, {text})"
            remarks[:] = filter(None, [remark_on(site)])  # Only now are a class's widths known.
            return form.format(text)

        text = self.later(site.node, made, form.format("..."))
        lines = [Line("pass", later=text, above=remarks, origin=site.node)]
        for inner, outer in itertools.pairwise([site.node, *self.scope.ancestors(site.node)]):
            if isinstance(outer, ast.stmt):
                break
            if isinstance(outer, ast.IfExp) and inner is not outer.test:
                lines = self._under_test(outer, inner is outer.body, lines)
            elif isinstance(outer, COMPREHENSIONS) and place.loops:
                for generator in reversed(outer.generators):
                    for check in generator.ifs:
                        lines = [Line(f"if {self.printer(check)}", lines)]
                    header = functools.partial(self.measurer.loop, generator)
                    lines = [Line(self.later(outer, header, "for _ in ()")(), lines)]
                if place.loops[0] is outer:
                    lines.insert(0, Line(f"self.{site.attribute} = nnx.List()"))
        return lines

    def _table(self, site: Site) -> str:
        """The dict of what the site has made so far, by its name or its static arguments."""
        taken = {
            *self.scope.locals,
            *self.scope.definition.namespace,
            *fields_of(self.measurer.unit),
        }
        kind = snake_case(site.units[0].name) if site.units else "weights"
        return unused_name(f"{kind}_by_name", taken)

    def _under_test(self, node: ast.IfExp, holds: bool, lines: list[Line]) -> list[Line]:
        if (test := self.conditions.test(node.test)) is None:
            return lines
        header = self.later(node, lambda: f"if {test() if holds else negated(test())}", "if ...")
        line = Line("if ...", lines, later=header)
        self._sides[line] = node, holds
        return [line]
