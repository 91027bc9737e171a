"""Working out each class: its constructor's statements, and its methods."""

from __future__ import annotations

import ast
import dataclasses

from bridge._core.modes import MODE_FLAGS
from bridge._translate.faults import problem_of
from bridge._translate.hoisting import calls, flow
from bridge._translate.hoisting.bases import base_call, stock_need
from bridge._translate.hoisting.body import function
from bridge._translate.hoisting.derived import Derived
from bridge._translate.hoisting.layout import Layout
from bridge._translate.hoisting.lines import (
    Line,
    every,
    propagated,
    pruned,
)
from bridge._translate.hoisting.methods import Method
from bridge._translate.hoisting.outputs import output_width
from bridge._translate.hoisting.printer import Context, Printer
from bridge._translate.hoisting.program import Scope, Unit
from bridge._translate.hoisting.shadow import Shadow
from bridge._translate.hoisting.signatures import Parameter, header, own_parameters
from bridge._translate.hoisting.sites import survey_unit
from bridge._translate.hoisting.syntax import (
    own_attribute,
    stored,
    targets_of,
)
from bridge._translate.hoisting.units import adjusts_weights, calls_base, extends_stock, fields_of
from bridge._translate.hoisting.widths import Widths


@dataclasses.dataclass
class Parts:
    """A class before its constructor's signature is known.

    Attributes:
        methods: By the old node.
        added: Methods that it gains.
        mode: What `self.deterministic` starts as, if the class follows `train()` and `eval()`.
        given: For a function, the parameters that go to the constructor.
    """

    methods: dict[ast.AST, Line] = dataclasses.field(default_factory=dict)
    added: list[Line] = dataclasses.field(default_factory=list)
    mode: str | None = None
    given: list[Parameter] = dataclasses.field(default_factory=list)


class Classes:
    """Attributes: entries: The methods whose mode flag may be left to `train()` and `eval()`."""

    def __init__(self) -> None:
        self.context: Context
        self.parts: dict[Unit, Parts] = {}
        self.entries: set[Scope] = set()
        self._settled = 0

    def prepare(self, unit: Unit) -> None:
        if unit.lines is not None:
            return
        try:
            self._prepare(unit)
        except Exception as error:  # The other classes can still be drafted.
            unit.lines, unit.fault = [], problem_of(error)

    def _prepare(self, unit: Unit) -> None:
        program = self.context.program
        survey_unit(unit)
        if self._settled != len(program.scopes):
            flow.settle(program)
            self._settled = len(program.scopes)
        if unit.cls is None and unit.scopes[0].role == "factory":
            function(Printer(self.context, unit.scopes[0]))
            return
        unit.lines, self.parts[unit] = [], Parts()
        if unit.base is not None:
            self.prepare(unit.base)
            if calls_base(unit, program.dialect.constructor):
                unit.needs.update(unit.base.needs)
        constructor = next((s for s in unit.scopes if s.role == "constructor"), None)
        for site in constructor.sites.values() if constructor else ():
            statement = site.scope.statement_of(site.node)
            names = [own_attribute(target) for target in targets_of(statement)]
            if (
                site.kind in ("param", "state")
                and names[:1] != [None]
                and vars(statement)["value"] is site.node
            ):
                is_array = site.kind == "param" or program.dialect.constructor == "__init__"
                unit.attributes[names[0] or ""] = "param" if is_array else "variable"
        if fields_of(unit) and extends_stock(unit):
            stock_need(self.context, unit)
        making = [s for s in unit.scopes if s.role == "method" or unit.cls is None]
        layouts = {scope: Layout(Printer(self.context, scope), unit) for scope in making}
        lines = self._constructor(unit, constructor) if constructor else []
        for scope, layout in layouts.items():
            lines += self._hoisted(unit, scope, layout)
        for scope in unit.scopes:
            if scope is not constructor and (scope.role != "layer" or unit.cls is None):
                self.parts[unit].methods[scope.node] = self._method(unit, scope, layouts.get(scope))
        self._move_comments(unit, lines, making)
        unit.lines = lines

    def _tells_width(self, unit: Unit) -> bool:
        node = unit.definition.node if unit.cls else unit.scopes[0].node
        return node in self.context.program.exposed

    def _constructor(self, unit: Unit, scope: Scope) -> list[Line]:
        printer = Printer(self.context, scope, in_constructor=True)
        widths = Widths(printer, unit)
        derived = Derived(printer, unit)
        for name in derived.attributes:
            unit.attributes.pop(name, None)
        self.parts[unit].added += derived.properties()
        body = derived.constructor(widths)
        printer.first.insert(0, lambda node: base_call(printer, unit, node))
        lines = pruned(body.block(scope.body), set())
        entry = unit.method("__call__")
        if self._tells_width(unit) and not (entry and entry.role == "method"):
            lines.append(Line(f"self.out_features = {output_width(widths)}"))
        return lines

    def _hoisted(self, unit: Unit, scope: Scope, layout: Layout) -> list[Line]:
        printer = Printer(self.context, scope, in_constructor=True)
        tells = self._tells_width(unit) and (unit.cls is None or scope.name == "__call__")
        lines = Shadow(printer, unit, layout, tells).lines()
        lines = pruned(propagated(lines, {}), set())
        return lines

    def _method(self, unit: Unit, scope: Scope, layout: Layout | None) -> Line:
        printer = Printer(self.context, scope)
        if scope.role == "factory":
            return function(printer)
        given = own_parameters(printer)
        start: list[Line] = []
        if unit.cls is None:
            given, start = self._split(unit, printer, given)
        elif scope.name == "__call__":
            names = {p.name for p in given}
            moving = sorted({n for member in unit.lineage() for n in member.moving} - scope.locals)
            carried = sorted(
                {f for member in unit.lineage() for flags in member.carried.values() for f in flags}
                - names
            )
            added = [
                Parameter(n, default="None", is_keyword=True)
                for n in dict.fromkeys([*moving, *carried])
            ]
            given = [
                *(p for p in given if p.stars != "**"),
                *added,
                *(p for p in given if p.stars == "**"),
            ]
            start = [
                Line(f"if {name} is None", [Line(f"{name} = {_kept(unit, name)}")], keep=False)
                for name in moving
            ]
        elif adjusts_weights(scope):
            given = [*given[:2], Parameter("weights")]
            self.parts[unit].added.append(_call_with_adjusted_weights(unit))
        if scope in self.entries:
            start += self._default_mode(unit, given)
        if layout is not None:
            lines = Method(printer, layout).lines()
        else:
            lines = function(printer).body or []
        at = 1 if ast.get_docstring(ast.Module(scope.body, [])) else 0
        name = "__call__" if unit.cls is None else None
        return Line(header(printer, given, name), [*lines[:at], *start, *lines[at:]])

    def _split(
        self, unit: Unit, printer: Printer, given: list[Parameter]
    ) -> tuple[list[Parameter], list[Line]]:
        """A function's static arguments go to the constructor, and the others stay."""
        scope = unit.scopes[0]
        given = [
            p for p in given if p.name != "self" and (p.name != "name" or calls.reads_name(scope))
        ]
        free = [name.removeprefix("self.") for name in flow.free_names(scope)]
        free = [name for name in dict.fromkeys(free) if name not in {p.name for p in given}]
        flags = sorted(
            {f for flags in unit.carried.values() for f in flags} - {*free, *scope.locals}
        )
        is_late = [p for p in given if p.name in unit.moving or p.stars == "*"]
        static = [p for p in given if p not in is_late]
        static += [Parameter(n, is_keyword=True) for n in free if n not in unit.moving]
        self.parts[unit].given = static
        rebound = {
            name for node in scope.nodes if isinstance(node, ast.Name) for name in stored(node)
        }
        printer.renames |= {p.name: f"self.{p.name}" for p in static if p.name not in rebound}
        start = [Line(f"{p.name} = self.{p.name}") for p in static if p.name in rebound]
        added = [
            Parameter(n, is_keyword=True) for n in [*free, *flags] if n in unit.moving or n in flags
        ]
        late = [
            *(p for p in is_late if p.stars != "**"),
            *added,
            *(p for p in is_late if p.stars == "**"),
        ]
        return [Parameter("self"), *late], start

    def _default_mode(self, unit: Unit, given: list[Parameter]) -> list[Line]:
        """A mode flag that is not given follows `model.train()` and `model.eval()`."""
        lines = []
        for i, flag in enumerate(given):
            if (
                flag.name not in MODE_FLAGS
                or flag.name in fields_of(unit)
                or flag.default not in (None, "True", "False")
            ):
                continue
            is_training = flag.default is None or (flag.default == "True") == MODE_FLAGS[flag.name]
            if not flow.mode_fields(unit):
                self.parts[unit].mode = self.parts[unit].mode or str(not is_training)
            if all(p.default is not None or p.is_keyword or p.stars for p in given[i + 1 :]):
                flag.default = "None"
            flag.annotation = "bool | None" if flag.annotation else ""
            value = "not self.deterministic" if MODE_FLAGS[flag.name] else "self.deterministic"
            lines.append(Line(f"if {flag.name} is None", [Line(f"{flag.name} = {value}")]))
        return lines

    def _move_comments(self, unit: Unit, lines: list[Line], scopes: list[Scope]) -> None:
        """A statement that is now only in the constructor takes its comments along."""
        staying = {line.origin for line in every(list(self.parts[unit].methods.values()))}
        for scope in scopes:
            for line in every(lines):
                node = line.origin
                if isinstance(node, ast.stmt) and node not in staying and node in scope.nodes:
                    scope.text.commented(node, [line])
                    staying.add(node)


def _call_with_adjusted_weights(unit: Unit) -> Line:
    assert unit.stock is not None
    adjust = Line("variable.set_value(self.param(path[-1], variable[...]))")
    body = [
        Line("layer = nnx.clone(self)"),
        Line("for path, variable in nnx.to_flat_state(nnx.state(layer, nnx.Param))", [adjust]),
        Line(f"return {unit.stock.new}.__call__(layer, *args, **kwargs)"),
    ]
    return Line("def __call__(self, *args, **kwargs)", body)


def _kept(unit: Unit, name: str) -> str:
    if name in flow.mode_fields(unit):
        return "not self.deterministic" if MODE_FLAGS[name] else "self.deterministic"
    return f"self.{name}"
