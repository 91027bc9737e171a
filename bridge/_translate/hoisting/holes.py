"""What `__init__` has in place of an array's shape, or of another value that a call gives."""

from __future__ import annotations

import ast
from collections.abc import Hashable
from typing import TYPE_CHECKING

from bridge._translate.hoisting import fitting
from bridge._translate.hoisting.dialect import Unsupported
from bridge._translate.hoisting.facts import holds_arrays, is_array
from bridge._translate.hoisting.fitting import Samples, matching
from bridge._translate.hoisting.flow import (
    is_dynamic,
    is_measure,
    measured_array,
    measures_an_input,
)
from bridge._translate.hoisting.syntax import (
    atom,
    last_name,
    literal,
    own_attribute,
)
from bridge._translate.hoisting.vocabulary import Vocabulary

if TYPE_CHECKING:
    from bridge._translate.hoisting.measuring import Measurer


class Holes:
    def __init__(self, measurer: Measurer) -> None:
        self.measurer, self.printer, self.scope = measurer, measurer.printer, measurer.scope

    def hole(self, node: ast.AST) -> str | None:
        """What `__init__` has in place of an expression that needs an array or a call."""
        scope = self.scope
        if (
            isinstance(node, ast.Subscript)
            and last_name(node.value) == "shape"
            and measures_an_input(self.scope, node.value)
        ):
            array = measured_array(node.value)
            ranks = {value.ndim for value in scope.values(array) if is_array(value)}
            indices = [v for v in scope.values(node.slice) if isinstance(v, int)]
            index = {*indices} or {v for v in [literal(node.slice)] if isinstance(v, int)}
            if index == {-1} or (len(ranks) == 1 and index == {ranks.pop() - 1}):
                return self.measurer.width(array)
            if ast.unparse(node.slice) == "-1:":
                return f"({self.measurer.width(array)},)"
            name = (
                "shape"
                if isinstance(node.slice, ast.Slice)
                else "length"
                if index == {1}
                else "size"
            )
            return self.observed(node, name, scope.samples(node))
        if isinstance(node, ast.expr) and is_measure(node) and measures_an_input(self.scope, node):
            array, values = measured_array(node), scope.values(node)
            if last_name(node) == "len" and self.measurer.is_list(array):
                return f"len({self.measurer.width(array)})"
            if last_name(node) == "dtype":
                return self.printer.spell(values[0]) if values else "jnp.float32"
            if last_name(node) == "ndim" and len(set(values)) == 1:
                return str(values[0])
            return self.observed(
                node,
                f"{getattr(array, 'id', 'input').strip('_')}_{last_name(node)}",
                scope.samples(node),
            )
        is_read = isinstance(getattr(node, "ctx", None), ast.Load)
        if is_read and (value := self._just_assigned(node)) is not None:
            return atom(self.printer(value))
        if (
            is_read
            and (isinstance(node, ast.Name) or own_attribute(node))
            and is_dynamic(scope, node)
        ):
            assert isinstance(node, ast.expr)
            samples = scope.samples(node)
            if any(holds_arrays(value) for _, value in samples):
                raise Unsupported(
                    "a layer is made from this array, which NNX's constructor has not got"
                )
            return self.observed(last_name(node), last_name(node), samples)
        return None

    def _just_assigned(self, node: ast.AST) -> ast.expr | None:
        """What the method itself has set an attribute to, which `__init__` has not done."""
        values = self.scope.assigned.get(f"self.{own_attribute(node)}", [])
        if len(values) != 1 or values[0] in self.scope.sites or is_dynamic(self.scope, values[0]):
            return None
        statement = self.scope.source.parents.get(values[0])
        if not isinstance(statement, ast.Assign) or statement not in self.scope.body:
            return None
        return values[0] if (statement.end_lineno or 0) < getattr(node, "lineno", 0) else None

    def hole_in_shape(self, node: ast.expr) -> tuple[ast.expr, bool] | None:
        """For `x.shape` or a slice of it: `x`, and whether its last axis is the last entry."""
        part = node.slice if isinstance(node, ast.Subscript) else None
        shape = vars(node)["value"] if part is not None else node
        if last_name(shape) != "shape" or not measures_an_input(self.scope, shape):
            return None
        return measured_array(shape), part is None or (
            isinstance(part, ast.Slice) and not part.upper
        )

    def observed(self, key: Hashable, name: str, samples: Samples) -> str:
        if not samples:
            raise Unsupported("no example runs this, and it needs the input's size. Add an example")
        node = samples[0][0].node
        words = Vocabulary(self.scope, node, samples)
        known = [
            fitting.of_need(need)
            for need in self.measurer.unit.needs.values()
            if fitting.varies(samples)
        ]
        widths = self.measurer.inputs(samples[0][0]) if fitting.varies(samples) else []
        term = matching(samples, [*words.convincing(samples), *known, *widths])
        return term.text() if term else self.measurer.argument(key, name, samples)
