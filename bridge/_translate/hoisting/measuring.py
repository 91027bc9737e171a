"""The width of any array in a method, as an expression for `__init__`."""

from __future__ import annotations

import ast
from collections.abc import Hashable, Mapping, Sized

from bridge._translate.hoisting.conditions import Conditions
from bridge._translate.hoisting.facts import Step, holds_arrays, is_array, widths_in
from bridge._translate.hoisting.fitting import Term, matching
from bridge._translate.hoisting.flow import (
    is_dynamic,
)
from bridge._translate.hoisting.layout import Layout
from bridge._translate.hoisting.printer import Printer
from bridge._translate.hoisting.program import Site, Unit
from bridge._translate.hoisting.results import Results
from bridge._translate.hoisting.syntax import (
    atom,
    bind,
    parameters,
)
from bridge._translate.hoisting.variables import Variables

_SAME_ITEMS = ("list", "tuple", "reversed", "zip", "enumerate", "iter", "next")


class Measurer(Variables):
    """Attributes: popped: The variable that took the width of what a `pop` returns."""

    def __init__(self, printer: Printer, unit: Unit, layout: Layout) -> None:
        super().__init__(printer, unit)
        self.layout = layout
        self.popped: dict[ast.AST, str] = {}

    def width(self, node: ast.expr, like: str | None = None, index: int | None = None) -> str:
        if index is not None and isinstance(node, ast.Tuple | ast.List):
            return self.width(node.elts[index], like)
        if (text := self._by_form(node, like)) is not None:
            return text if index is None else f"{atom(text)}[{index}]"
        samples = self.scope.samples(node)
        if index is not None:
            samples = [
                (step, value[index]) for step, value in samples if hasattr(value, "__getitem__")
            ]
        elif samples and isinstance(first := samples[0][1], list | tuple):
            items = (
                self.width(node, like, i) if is_array(v) else "None" for i, v in enumerate(first)
            )
            if all(isinstance(value, Sized) and len(value) == len(first) for _, value in samples):
                return f"[{', '.join(items)}]"
        widths = [(step, widths_in(value)) for step, value in samples if holds_arrays(value)]
        return Results(self).width(node, widths, like)

    def _by_form(self, node: ast.expr, like: str | None) -> str | None:
        if node in self.popped:
            return self.popped[node]
        if isinstance(node, ast.Name):
            return self.variable(node.id) if node.id in self.scope.locals else None
        if isinstance(node, ast.Constant):
            return "None" if node.value is None else None
        if isinstance(node, ast.Starred):
            return f"*{self.width(node.value)}"
        if isinstance(node, ast.List | ast.Tuple):
            return f"[{', '.join(map(self.width, node.elts))}]"
        if isinstance(node, ast.Dict) and all(node.keys):
            pairs = zip(node.keys, node.values, strict=True)
            return f"{{{', '.join(f'{self.printer(k or v)}: {self.width(v)}' for k, v in pairs)}}}"
        if isinstance(node, ast.ListComp | ast.GeneratorExp):
            loops = [
                f"{self.loop(g)}{''.join(f' if {self.printer(t)}' for t in g.ifs)}"
                for g in node.generators
            ]
            return f"[{self.width(node.elt)} {' '.join(loops)}]"
        if isinstance(node, ast.IfExp) and (test := Conditions(self).test(node.test)) is not None:
            a, b = self.width(node.body, like), self.width(node.orelse, like)
            return a if a == b else f"{a} if {test()} else {b}"
        if (
            isinstance(node, ast.Subscript)
            and self.is_list(node.value)
            and not isinstance(node.value, ast.Call)
        ):
            return f"{atom(self.width(node.value))}[{self.printer(node.slice)}]"
        if isinstance(node, ast.BinOp) and isinstance(node.op, ast.Add) and self.is_list(node.left):
            return f"{self.width(node.left)} + {self.width(node.right)}"
        if (
            isinstance(node, ast.Call)
            and isinstance(node.func, ast.Name)
            and node.func.id in _SAME_ITEMS
        ):
            parts = [
                self.width(a) if is_dynamic(self.scope, a) else self.printer(a) for a in node.args
            ]
            return f"{node.func.id}({', '.join(parts)})"
        return None

    def loop(self, node: ast.For | ast.comprehension) -> str:
        """A loop's header. One over arrays goes over their widths."""
        if not is_dynamic(self.scope, node.iter):
            return f"for {ast.unparse(node.target)} in {self.printer(node.iter)}"
        target = ast.parse(ast.unparse(node.target), mode="eval").body
        for name in (n for n in ast.walk(target) if isinstance(n, ast.Name)):
            name.id = self.variable(name.id) if name.id in self.scope.dynamic else name.id
        return f"for {ast.unparse(target)} in {self.width(node.iter)}"

    def __call__(
        self, site: Site, name: str, values: Mapping[Hashable, object], parameter: str | None
    ) -> str:
        """A width that a site's layer needs."""
        place = self.layout.places.get(site)
        if place is None:
            if not values:
                outer = [
                    s for n in self.scope.ancestors(site.node) if (s := self.scope.sites.get(n))
                ]
                return (
                    self(outer[0], name, {}, None) if outer else self.at_entry(self.parameters[0])
                )
            return super().__call__(site, name, values, parameter)
        call = place.call
        is_here = call is not None and self.scope.statement_of(call) is place.statement
        is_here = is_here and not isinstance(
            place.statement, ast.For | ast.If | ast.While | ast.With
        )
        given = self._arguments(site, call, parameter) if call is not None else []
        samples = []
        for made in (made for made in site.made if made.key in values):
            step: Step | None = made.step
            if self.scope.statement_of(site.node) is not place.statement:
                later = (s for s in made.step.activation.steps if s.time > made.step.time)
                step = next((s for s in later if s.node is place.statement), None)
            samples += [(step, values[made.key])] if step else []
        if not samples:
            arrays = (
                given
                or [
                    n
                    for n in ast.walk(place.statement)
                    if isinstance(n, ast.Name) and n.id in self.scope.dynamic
                ][-1:]
            )
            return self.width(arrays[0]) if arrays else self.at_entry(self.parameters[0])
        if (
            is_here
            and (term := matching(samples, [self._whole(node) for node in given])) is not None
        ):
            return term.text()
        return self.explained(site, place.statement if place.variable else site.node, name, samples)

    def _whole(self, node: ast.expr) -> Term:
        return Term(lambda: self.width(node), lambda step: widths_in(step.value(node)))

    def _arguments(self, site: Site, call: ast.Call, parameter: str | None) -> list[ast.expr]:
        """The arrays that a layer is called with, the one for `parameter` first."""
        unit = site.units[0] if site.units else None
        method = unit and (unit.method("__call__") if unit.cls else unit.scopes[0])
        names = [a.arg for a in parameters(method.node) if a.arg != "self"] if method else []
        named = bind(call, names).named
        every = [*call.args, *(keyword.value for keyword in call.keywords)]
        arrays = [
            n
            for n in every
            if not isinstance(n, ast.Starred)
            and (is_dynamic(self.scope, n) or any(map(is_array, self.scope.values(n))))
        ]
        return [named[parameter], *arrays] if parameter in named else arrays
