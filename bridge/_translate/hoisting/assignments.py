"""A method's assignments as `__init__` would run them, with each array's width for the array."""

from __future__ import annotations

import ast
import functools
from collections.abc import Callable

from bridge._translate.edits import reads
from bridge._translate.hoisting.dialect import Unsupported
from bridge._translate.hoisting.fitting import Samples
from bridge._translate.hoisting.holes import Holes
from bridge._translate.hoisting.lines import Line
from bridge._translate.hoisting.measuring import Measurer
from bridge._translate.hoisting.syntax import last_name, mutated, root_of, stored, targets_of
from bridge._translate.values import Unspellable


class Assignments:
    """Each line's text is found only if a layer proves to depend on it."""

    def __init__(self, measurer: Measurer) -> None:
        self.measurer, self.layout = measurer, measurer.layout
        self.printer, self.scope = measurer.printer, measurer.scope

    def later(self, node: ast.AST, text: Callable[[], str], otherwise: str) -> Callable[[], str]:
        aliases = dict(self.measurer.aliases)

        def find() -> str:
            self.measurer.aliases = aliases
            try:
                return text()
            except (Unsupported, Unspellable) as error:
                self.scope.refuse(node, str(error))
                return otherwise

        return find

    def width_line(
        self, name: str, node: ast.AST, value: Callable[[], str], variable: str | None = None
    ) -> Line:
        target = variable or self.measurer.variable(name)
        stand_in = f"{target} = ..."
        later = self.later(node, lambda: f"{target} = {value()}", stand_in)
        return Line(stand_in, keep=False, width=target, later=later)

    def pops(self, node: ast.stmt) -> list[Line]:
        lines: list[Line] = []
        for call in (
            n for n in ast.walk(node) if isinstance(n, ast.Call) and last_name(n) == "pop"
        ):
            owner = getattr(call.func, "value", None)
            if isinstance(owner, ast.Name) and owner.id in self.scope.dynamic:
                name = f"{owner.id.removesuffix('s')}_width{'_' * len(lines)}"
                self.measurer.popped[call] = name
                index = ", ".join(map(ast.unparse, call.args))
                text = f"{name} = {self.measurer.variable(owner.id)}.pop({index})"
                lines.append(Line(text, keep=False, width=name))
        return lines

    def copy(self, node: ast.stmt) -> list[Line]:
        targets, value = targets_of(node), vars(node)["value"]
        if targets and isinstance(targets[0], ast.Tuple | ast.List):
            if (measured := Holes(self.measurer).hole_in_shape(value)) is not None:
                return self._unpacked(node, targets[0], value, *measured)
            if (
                isinstance(value, ast.Tuple)
                and not set(stored(targets[0])) & reads(value)
                and any(last_name(n) == "shape" for n in ast.walk(value))
            ):
                pairs = zip(targets[0].elts, value.elts, strict=False)
                return [
                    self._static(ast.unparse(t), v, functools.partial(self.printer, v))
                    for t, v in pairs
                ]
        names = [*(n for t in targets for n in stored(t))]
        if not names and root_of(targets[0] if targets else value) == "self":
            return []
        changes = "".join(f"{name}.update(), " for name in sorted(mutated(node)))
        stand_in = f"{', '.join(names)}, = {changes or ()}" if names else changes or "pass"
        later = self.later(node, lambda: self.printer(node), stand_in)
        return [Line(stand_in, keep=node in self.layout.moved, later=later, origin=node)]

    def _static(self, name: str, node: ast.AST, value: Callable[[], str]) -> Line:
        line = self.width_line(name, node, value, variable=name)
        line.width = None
        return line

    def _unpacked(
        self,
        node: ast.stmt,
        target: ast.Tuple | ast.List,
        shape: ast.expr,
        array: ast.expr,
        is_whole: bool,
    ) -> list[Line]:
        """`b, n, c = x.shape`."""
        lines, count = [], len(target.elts)
        shapes = [(s, v) for s, v in self.scope.samples(shape) if isinstance(v, tuple)]
        starred = next((i for i, t in enumerate(target.elts) if isinstance(t, ast.Starred)), count)
        for i, item in enumerate(target.elts):
            if not isinstance(item, ast.Name):
                continue
            samples = [(s, v[i if i < starred else i - count]) for s, v in shapes]

            def value(i: int = i, name: str = item.id, samples: Samples = samples) -> str:
                if is_whole and i == count - 1:
                    return self.measurer.width(array)
                return Holes(self.measurer).observed(
                    (node, i), f"{name.lower()}_size" if len(name) < 3 else f"input_{name}", samples
                )

            lines.append(self._static(item.id, node, value))
        return lines

    def widths(self, node: ast.stmt, value: ast.expr) -> list[Line]:
        measurer, lines = self.measurer, []
        if isinstance(node, ast.Expr):
            owner = getattr(getattr(value, "func", None), "value", None)
            is_change = isinstance(value, ast.Call) and last_name(value) in (
                "append",
                "extend",
                "insert",
                "reverse",
            )
            if is_change and isinstance(value, ast.Call) and isinstance(owner, ast.Name):
                head = f"{measurer.variable(owner.id)}.{last_name(value)}"

                def text() -> str:
                    parts = [
                        *map(self.printer, value.args[:-1]),
                        *map(measurer.width, value.args[-1:]),
                    ]
                    return f"{head}({', '.join(parts)})"

                lines.append(
                    Line(f"{head}()", keep=False, later=self.later(node, text, f"{head}()"))
                )
            return lines
        return [line for target in targets_of(node) for line in self._assigned(node, target, value)]

    def _assigned(self, node: ast.stmt, target: ast.expr, value: ast.expr) -> list[Line]:
        measurer = self.measurer
        if isinstance(node, ast.AugAssign):
            if not (isinstance(target, ast.Name) and measurer.is_list(value)):
                return []
            start = measurer.variable(target.id)
            return [self.width_line(target.id, node, lambda: f"{start} + {measurer.width(value)}")]
        if isinstance(target, ast.Name):
            return [self.width_line(target.id, node, lambda: measurer.width(value, target.id))]
        if isinstance(target, ast.Tuple | ast.List):
            items = [(i, t.id) for i, t in enumerate(target.elts) if isinstance(t, ast.Name)]
            return [
                self.width_line(name, node, functools.partial(measurer.width, value, name, i))
                for i, name in sorted(items, key=lambda item: item[1] in reads(value))
            ]
        if isinstance(target, ast.Subscript) and isinstance(target.value, ast.Name):
            head = measurer.variable(target.value.id)

            def text() -> str:
                return f"{head}[{self.printer(target.slice)}] = {measurer.width(value)}"

            return [Line(f"{head}[0] = ...", keep=False, later=self.later(node, text, "pass"))]
        return []
