"""The variables in which `__init__` keeps the widths of a method's arrays."""

from __future__ import annotations

import abc
import ast
from collections.abc import Hashable

from bridge._translate.hoisting import fitting
from bridge._translate.hoisting.facts import Step, is_array, width_of, widths_in
from bridge._translate.hoisting.fitting import Term, matching, needed
from bridge._translate.hoisting.printer import Printer
from bridge._translate.hoisting.program import Unit
from bridge._translate.hoisting.syntax import (
    parameters,
    unused_name,
)
from bridge._translate.hoisting.vocabulary import Vocabulary
from bridge._translate.hoisting.widths import Widths


class Variables(Widths, abc.ABC):
    """Each array's name `x` has a width variable `x_features`, and a list of arrays has a list.

    Attributes:
        aliases: Width variables that a branch has of its own, since it is not the one that counts.
    """

    def __init__(self, printer: Printer, unit: Unit) -> None:
        super().__init__(printer, unit)
        self.aliases: dict[str, str] = {}
        self.parameters = [
            a.arg for a in parameters(self.scope.node) if a.arg in self.scope.dynamic
        ]

    @abc.abstractmethod
    def width(self, node: ast.expr, like: str | None = None, index: int | None = None) -> str:
        """Of an array, of each array in a list, or of the `index`th. `like` is tried first."""

    def variable(self, name: str) -> str:
        taken = (
            self.scope.locals
            | set(getattr(self.unit.cls, "__dataclass_fields__", ()))
            | {"in_features"}
        )
        return self.aliases.get(name) or unused_name(f"{name.strip('_') or 'item'}_features", taken)

    def at_entry(self, name: str) -> str:
        """The width of one of the method's arguments."""
        values = self._entry_values(name)
        if any(not (v is None or is_array(v)) for v in values.values()):
            widths = {key: widths_in(value) for key, value in values.items()}
        else:
            widths = {key: width_of(value) for key, value in values.items()}
        samples = [(a.steps[0], widths[a.key]) for a in self.scope.activations]
        known = [
            fitting.of_need(need)
            for need in self.unit.needs.values()
            if need.input and need.input[0] != self.scope.name and fitting.varies(samples)
        ]
        words = Vocabulary(self.scope, self.scope.node, samples)
        term = matching(samples, [*known, *words.convincing(samples)]) if samples else None
        if term is not None and not self.is_absent(name):
            return term.text()
        is_first = name == self.parameters[0] and not any(
            n.name == "in_features" for n in self.unit.needs.values()
        )
        wish = "in_features" if is_first else self.variable(name)
        need = needed(self.unit, (self.scope.name, name), wish, widths, is_input=True)
        need.is_optional = self.is_absent(name)
        return need.name

    def _entry_values(self, name: str) -> dict[Hashable, object]:
        values: dict[Hashable, object] = {}
        for activation in self.scope.activations:
            if values.get(activation.key) is None:
                values[activation.key] = activation.steps[0].names.get(name)
        return values

    def is_absent(self, name: str) -> bool:
        """Whether some layer is never given this argument."""
        return name in self.parameters and any(v is None for v in self._entry_values(name).values())

    def inputs(self, step: Step) -> list[Term]:
        names = [
            name
            for name, value in step.names.items()
            if is_array(value) and name in self.scope.locals
        ]
        return [self.term(ast.Name(name, ast.Load())) for name in names]

    def term(self, node: ast.expr) -> Term:
        return Term(lambda: self.width(node), lambda step: width_of(step.value(node)))

    def is_list(self, node: ast.expr) -> bool:
        values = self.scope.values(node)
        if not values and isinstance(node, ast.Name):
            return any(
                isinstance(v, ast.List | ast.Tuple | ast.ListComp)
                for _, v in self.scope.assignments(node)
            )
        return any(isinstance(value, list | tuple | dict) for value in values)
