"""A method's conditions, as `__init__` can decide them."""

from __future__ import annotations

import ast
from collections.abc import Callable

from bridge._translate.hoisting import fitting
from bridge._translate.hoisting.facts import width_of
from bridge._translate.hoisting.fitting import matching
from bridge._translate.hoisting.flow import (
    is_dynamic,
    is_measure,
    measured_array,
    measures_an_input,
)
from bridge._translate.hoisting.sites import arguments
from bridge._translate.hoisting.syntax import (
    atom,
    last_name,
    literal,
    operation,
)
from bridge._translate.hoisting.variables import Variables
from bridge._translate.hoisting.vocabulary import Vocabulary


class Conditions:
    def __init__(self, measurer: Variables) -> None:
        self.measurer, self.printer, self.scope = measurer, measurer.printer, measurer.scope

    def test(self, node: ast.expr) -> Callable[[], str] | None:
        """A function that gives a condition's text, or `None` if only a call can decide it."""
        if isinstance(node, ast.BoolOp):
            parts = [part for value in node.values if (part := self.test(value))]
            is_and = isinstance(node.op, ast.And)
            if len(parts) < len(node.values):
                return None
            word = " and " if is_and else " or "
            return lambda: word.join(
                f"({part()})" if isinstance(v, ast.BoolOp | ast.IfExp) else part()
                for part, v in zip(parts, node.values, strict=True)
            )
        if isinstance(node, ast.Compare) and len(node.ops) == 1:
            left, right = node.left, node.comparators[0]
            if (
                isinstance(left, ast.Name)
                and literal(right) is None
                and self.measurer.is_absent(left.id)
            ):
                word = "is" if isinstance(node.ops[0], ast.Is | ast.Eq) else "is not"
                return lambda: f"{self.measurer.variable(left.id)} {word} None"
            if all(
                last_name(side) == "shape" and measures_an_input(self.scope, side)
                for side in (left, right)
            ):
                return lambda: self._shapes_differ(
                    node, measured_array(left), measured_array(right)
                )
        if is_dynamic(self.scope, node, or_modal=True):
            return self._by_instance(node)
        sizes = [
            n
            for n in ast.walk(node)
            if isinstance(n, ast.expr) and measures_an_input(self.scope, n)
        ]
        if any(
            last_name(n) in ("ndim", "dtype")
            or (last_name(n) == "shape" and last_name(self.scope.source.parents[n]) == "len")
            for n in sizes
        ):
            return None
        return lambda: self.printer(node)

    def _by_instance(self, node: ast.expr) -> Callable[[], str] | None:
        """A test of shapes that always goes one way for each layer is for its maker to decide."""
        samples = [(step, bool(v)) for step, v in self.scope.samples(node) if isinstance(v, bool)]
        sides = {(step.activation.key, value) for step, value in samples}
        is_steady = len(sides) == len({key for key, _ in sides})
        is_of_shapes = isinstance(node, ast.Compare) and any(map(is_measure, ast.walk(node)))
        if not (is_of_shapes and is_steady and fitting.varies(samples)):
            return None
        is_same = isinstance(vars(node)["ops"][0], ast.Eq)
        return lambda: self.measurer.argument(
            node, "keeps_shape" if is_same else "changes_shape", samples
        )

    def _shapes_differ(self, node: ast.Compare, a: ast.expr, b: ast.expr) -> str:
        """Two arrays differ in shape if their widths do, or if a stride came between them."""
        is_same = isinstance(node.ops[0], ast.Eq)
        samples = [(step, value != is_same) for step, value in self.scope.samples(node)]
        narrow = [(s, v) for s, v in samples if width_of(s.value(a)) == width_of(s.value(b))]
        text = operation(self.measurer.width(a), "!=", self.measurer.width(b))
        strides = []
        for site in (
            s
            for s in self.scope.sites.values()
            if s.kind != "param" and s.node.lineno < node.lineno
        ):
            for name, stride in arguments(site).named.items():
                # In `1 if pools else stride`, something else takes the stride.
                forms = [stride.body, stride.orelse] if isinstance(stride, ast.IfExp) else [stride]
                if "stride" in name:
                    strides += [each for each in forms if literal(each) is ...]
        for stride in strides[:1]:
            one = next(
                (
                    (1,) * len(v) if isinstance(v, tuple | list) else 1
                    for v in self.scope.values(stride)
                    if v
                ),
                1,
            )
            form = "{} != 1" if one == 1 else f"tuple({{}}) != {one}"
            if (
                matching(narrow, [fitting.expression(form.format(atom(ast.unparse(stride))))])
                is not None
            ):
                text, narrow = f"{text} or {form.format(atom(self.printer(stride)))}", []
        if any(value for _, value in narrow):
            words = Vocabulary(self.scope, node, narrow)
            term = matching(narrow, words.conditions())
            text = (
                operation(text, "or", term.text())
                if term
                else self.measurer.argument(node, "changes_shape", samples)
            )
        return f"not ({text})" if is_same else text
