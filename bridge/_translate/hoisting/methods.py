"""A method with its layers taken out: it refers to them where it used to make them."""

from __future__ import annotations

import ast

from bridge._translate.edits import reads
from bridge._translate.hoisting import calls
from bridge._translate.hoisting.body import Body
from bridge._translate.hoisting.flow import is_dynamic
from bridge._translate.hoisting.layout import Layout, Place, is_transient
from bridge._translate.hoisting.lines import Line, every, pruned
from bridge._translate.hoisting.printer import Printer
from bridge._translate.hoisting.printing import call_text
from bridge._translate.hoisting.program import Site
from bridge._translate.hoisting.sites import arguments
from bridge._translate.hoisting.syntax import (
    is_name,
    last_name,
    mutated,
    stored,
    targets_of,
    unused_name,
)

_JUMPS = (ast.Break, ast.Continue, ast.Return)


class Method(Body):
    def __init__(self, printer: Printer, layout: Layout) -> None:
        super().__init__(printer)
        self.layout = layout
        self.dropped |= layout.moved
        self._zipped: dict[ast.AST, list[Site]] = {}
        self._iterators: list[Line] = []
        printer.first.insert(0, self._site)
        printer.renames |= {name: f"self.{attribute}" for name, attribute in layout.holders.items()}
        for site, place in layout.places.items():
            self._refer(site, place)

    def lines(self) -> list[Line]:
        lines = self.block(self.scope.body)
        at = 1 if ast.get_docstring(ast.Module(self.scope.body, [])) else 0
        return pruned([*lines[:at], *self._iterators, *lines[at:]], set())

    def _refer(self, site: Site, place: Place) -> None:
        scope, statement = self.scope, self.scope.statement_of(site.node)
        if not place.loops:
            site.reference = f"self.{site.attribute}"
        elif self._runs_in_step(site, place):
            site.reference = place.item
            self._zipped.setdefault(place.loops[0], []).append(site)
        else:
            self._check_in_order(site, place)
            name = unused_name(site.attribute, scope.locals | {*scope.definition.namespace})
            self._iterators.append(Line(f"{name} = iter(self.{site.attribute})"))
            site.reference = f"next({name})"
        if place.variable is None or site.kind not in ("layer", "reference"):
            return
        is_once = (
            sum(place.variable in stored(n) for n in scope.nodes if isinstance(n, ast.Name)) == 1
        )
        if site.reference == place.variable or (is_once and not place.loops):
            self.dropped.add(statement)
            self.printer.renames[place.variable] = site.reference

    def _runs_in_step(self, site: Site, place: Place) -> bool:
        """Whether there is one layer for each turn of one plain loop."""
        loop = place.loops[0]
        if len(place.loops) > 1 or not isinstance(loop, ast.For):
            return False
        if any(p.item == place.item for s, p in self.layout.places.items() if s is not site):
            return False
        # Layers without names are numbered as they run, so a skipped turn leaves no gap.
        jumps = [self._tests_around(jump, loop) for jump in self._jumps(loop)]
        if jumps and not (_is_named(site) and all(map(self._are_the_calls, jumps))):
            return False
        tests = self._tests_around(site.node, loop)
        return not tests or self._are_the_calls(tests)

    def _check_in_order(self, site: Site, place: Place) -> None:
        """Named layers are taken one after another, so a call must not skip some of them."""
        loop = place.loops[0]
        guarded = [site.node, *self._jumps(loop)]
        for test in (test for node in guarded for test in self._tests_around(node, loop)):
            if _is_named(site) and self._are_the_calls([test]) and reads(test) & {*stored(loop)}:
                reason = "a call may skip some of this loop's layers. Make them in setup, in a list"
                self.scope.refuse(test, reason)

    def _jumps(self, loop: ast.AST) -> list[ast.AST]:
        return [n for n in ast.walk(loop) if isinstance(n, _JUMPS) and n in self.scope.nodes]

    def _tests_around(self, node: ast.AST, loop: ast.AST) -> list[ast.expr]:
        around = list(self.scope.ancestors(node))
        return [n.test for n in around[: around.index(loop)] if isinstance(n, ast.If | ast.IfExp)]

    def _are_the_calls(self, tests: list[ast.expr]) -> bool:
        """Whether only a call can decide each, so that `__init__` makes the layers regardless."""
        return bool(tests) and all(
            is_dynamic(self.scope, test, or_modal=True)
            and not any(word in ast.unparse(test) for word in ("None", "shape"))
            for test in tests
        )

    def _site(self, node: ast.AST) -> str | None:
        printer = self.printer
        site = self.scope.sites.get(node)
        if site is None:
            return None
        if site.kind == "dropout":
            given = calls.arguments_of_dropout(node)
            if is_transient(site):
                options = {n: printer(v) for n, v in given.items() if n == "broadcast_dims"}
                layer = call_text("nnx.Dropout", [printer(given["rate"])], options)
                return f"{layer}({printer(given['x'])}, rngs={printer.rngs()})"
            return f"{site.reference}({printer(given['x'])}, deterministic=False)"
        if is_transient(site):
            named = {
                n: printer(v)
                for n, v in arguments(site).named.items()
                if n not in ("name", *site.passed)
            }
            return call_text(
                "nnx.Dropout", [named.pop("rate")], named, f"rngs={printer.rngs()}.dropout"
            )
        if site.kind in ("function", "reference"):
            return calls.function_call(printer, site, site.reference)
        if site.kind == "cache":
            make = printer.context.rules.variable(printer, site)[1]
            if make is not None:
                printer.before.append(
                    Line(f"if {site.reference} is None", [Line(f"{site.reference} = {make()}")])
                )
        is_array = site.kind == "param" or (
            site.kind == "state" and self.printer.dialect.constructor == "__init__"
        )
        return f"{site.reference}[...]" if is_array else site.reference

    def lines_of(self, node: ast.stmt) -> list[Line]:
        lines = super().lines_of(node)
        if isinstance(node, ast.For) and node in self._zipped:
            lines[0].text = self._header(node, lines[0])
        elif isinstance(node, ast.FunctionDef) or self._is_spare(node):
            for line in lines:
                line.keep = False
        return lines

    def _is_spare(self, node: ast.stmt) -> bool:
        """Whether a statement may go if nothing reads what it assigns."""
        value = getattr(node, "value", None)
        names = {n for t in targets_of(node) for n in stored(t)} | mutated(node)
        if value is None or not names or "self" in names or names & self.scope.dynamic:
            return False
        closures = any(
            names & reads(child.node) for child in self.scope.children if child.role == "plain"
        )
        return not is_dynamic(self.scope, value) and not closures

    def _header(self, node: ast.For, line: Line) -> str:
        assert line.body is not None
        sites = self._zipped[node]
        inner = set(ast.walk(node))
        later = [
            n
            for n in self.scope.nodes
            if isinstance(n, ast.Name) and n not in inner and n.lineno > node.lineno
        ]
        first_uses = {n.id: n.ctx for n in reversed(later)}
        after = {
            name
            for name, ctx in first_uses.items()
            if isinstance(ctx, ast.Load) and name not in self.scope.dynamic
        }
        spare = {name for l_ in every(line.body) if not l_.keep for name in l_.assigns()}
        read = set(after) - spare
        pruned(line.body, read)
        names, lists = [s.reference for s in sites], [f"self.{s.attribute}" for s in sites]
        target, items = self.printer(node.target), self.printer(node.iter)
        used = read & set(stored(node.target)) | (after & set(stored(node.target)))
        counter = None
        if isinstance(node.iter, ast.Call) and len(node.iter.args) == 1 and not node.iter.keywords:
            if is_name(node.iter.func, "range"):
                counter = target
            elif last_name(node.iter) == "enumerate" and isinstance(node.target, ast.Tuple):
                counter = ast.unparse(node.target.elts[0])
        if used and used != {counter}:
            names.insert(0, f"({target})" if isinstance(node.target, ast.Tuple) else target)
            lists.insert(0, items)
        joined = lists[0] if len(lists) == 1 else f"zip({', '.join(lists)}, strict=True)"
        target = ", ".join(names)
        if used and used == {counter}:
            target = f"({target})" if len(names) > 1 else target
            return f"for {counter}, {target} in enumerate({joined})"
        return f"for {target} in {joined}"


def _is_named(site: Site) -> bool:
    if site.kind in ("param", "state"):
        return True
    return site.kind in ("layer", "function") and "name" in arguments(site).named
