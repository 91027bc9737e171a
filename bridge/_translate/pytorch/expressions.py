"""The new text of an expression. What is not PyTorch's keeps the author's text."""

from __future__ import annotations

import ast
import re
import types

import numpy as np
import torch

from bridge._translate.pytorch import axes, calls, helpers, plumbing, references, weights
from bridge._translate.pytorch.code import Code, Refused, grouped
from bridge._translate.pytorch.kinds import Array, Many, arrays_in, has, layers_in, rank_of
from bridge._translate.pytorch.members import Members
from bridge._translate.pytorch.stock import is_own_gradient, is_stock
from bridge._translate.pytorch.tables.initializers import Kernel
from bridge._translate.source import MISSING


class Expressions(Members):
    def text(self, node: ast.expr) -> str:
        """In the layout of what it flows into."""
        if node in self.given:
            return self.given[node]
        try:
            text = self._own(node)
        except Refused as error:
            self.context.refuse(node, str(error))
            return self.original(node)
        layouts = self.layouts
        if node in layouts.wanted and (
            move := layouts.move(layouts.held[node], layouts.wanted[node])
        ):
            short = text.removesuffix("[:, :, None, None]")
            is_indexed = move == (1, -1) and short != text and isinstance(node, ast.Subscript)
            if is_indexed and rank_of(self.inference.values(node)) == 4:
                text = f"{short}[:, None, None, :]"
            else:
                text = f"jnp.moveaxis({text}, {move[0]}, {move[1]})"
        if layouts.graph.is_last(layouts.trailing.get(node)):
            short = text.removesuffix("[:, None, None]")
            text = short if short != text else f"jnp.moveaxis({text}, 0, -1)"
        return text

    def code(self, node: ast.expr) -> Code:
        """As an operator's argument."""
        text, kind = self.text(node), Code
        is_passed = isinstance(node, ast.Name) and not self.context.is_running(node)
        if is_passed or weights.bare(node) in self.raw:
            kind = Kernel if weights.is_kernel(self.inference, weights.bare(node)) else Code
        if self._is_unwrapped(node, text):
            text += "[...]"
        if isinstance(node, ast.Tuple) and not text.startswith("("):
            text = f"({text})"
        inner = node.value if isinstance(node, ast.Starred) else node
        return kind.of(text, self.inference.values(inner), node)

    def _is_unwrapped(self, node: ast.expr, text: str) -> bool:
        if not weights.is_variable(self.inference, node) or text.endswith((")", ".T", "[...]")):
            return False
        return not weights.may_be_none(self.inference, node)

    def _own(self, node: ast.expr) -> str:
        if (answer := self.program.folded(node)) is not None:
            return repr(answer)
        value = self.program.resolve(node)
        if isinstance(node, ast.Subscript) and value is not MISSING:
            return str(value.__name__)
        if value is not MISSING:
            if helper := plumbing.helper_for(value):
                return self.context.helper(helper) if helper in helpers.texts() else helper
            if isinstance(node, ast.Attribute) and is_own_gradient(
                self.program.resolve(node.value)
            ):
                return self.spliced(node)
            if text := references.named_tuple(value):
                self.context.helpers[value.__name__] = text
                return str(value.__name__)
            if is_stock(value) or (
                isinstance(node, ast.Attribute) and is_stock(self.program.resolve(node.value))
            ):
                return references.reference(self, node, value)
            if isinstance(value, types.ModuleType) or self._is_in_module(node):
                return self.original(node)
        match node:
            case ast.Call():
                return calls.call_text(self, node)
            case ast.Attribute():
                return self._attribute(node)
            case ast.Subscript():
                return self._subscript(node)
            case ast.Lambda():
                return self._lambda(node)
            case ast.Compare(comparators=[rate]) if self._is_chance(node):
                return f"{self.code(rate):+} > 0 and {self.spliced(node)}"
            case ast.JoinedStr():
                return self._formatted(node)
            case ast.IfExp() if (answer := self.program.folded(node.test)) is not None:
                return self.text(node.body if answer else node.orelse)
            case ast.IfExp() | ast.BoolOp():
                tests = [node.test] if isinstance(node, ast.IfExp) else node.values[:-1]
                for test in tests:
                    self.check_test(test)
                if isinstance(node, ast.BoolOp) and any(
                    self.program.folded(v) is not None for v in node.values
                ):
                    kept = [v for v in node.values if self.program.folded(v) is None]
                    word = " or " if isinstance(node.op, ast.Or) else " and "
                    return word.join(grouped(self.text(each), 4) for each in kept)
            case ast.UnaryOp(op=ast.Not(), operand=ast.Attribute(attr="training")):
                text = self.text(node.operand)
                return text[4:] if text.startswith("not ") else f"not {text}"
            case ast.ListComp() | ast.GeneratorExp() | ast.DictComp():
                return self.spliced(node, {g.iter: self.sequence(g.iter) for g in node.generators})
            case ast.Starred():
                return self.spliced(node, {node.value: self.sequence(node.value)})
            case ast.List() | ast.Tuple() if self.context.is_running(node):
                if isinstance(node.ctx, ast.Load):
                    return self.spliced(
                        node,
                        {
                            each: self.code(each)
                            for each in node.elts
                            if weights.is_variable(self.inference, each)
                        },
                    )
        return self.spliced(node)

    def _is_in_module(self, node: ast.expr) -> bool:
        return isinstance(self.program.resolve(getattr(node, "value", node)), types.ModuleType)

    def _is_chance(self, test: ast.expr) -> bool:
        """Whether this is `torch.rand([]) < rate`, with a rate of 0 in every run."""
        if not isinstance(test, ast.Compare) or not isinstance(test.ops[0], ast.Lt):
            return False
        draws = map(self.inference.operator, self.inference.assigned(test.left))
        rates = self.inference.seen(test.comparators[0])
        is_off = bool(rates) and all(type(each) in (int, float) and not each for each in rates)
        return is_off and {each and each.name for each in draws} == {"torch.rand"}

    def check_test(self, test: ast.expr) -> None:
        if self._is_chance(test):
            self.context.note(test, "with a rate above 0, training cannot run under jit")
        elif has(self.inference.seen(test), Array) and self.context.is_running(test):
            reason = "Python reads a tensor's value here, which jit forbids. Use torch.where"
            self.context.refuse(test, reason)

    def _formatted(self, node: ast.JoinedStr) -> str:
        fields = [each for each in ast.walk(node) if isinstance(each, ast.FormattedValue)]
        text = self.original(node)
        for field in fields:  # The positions of what is inside a string cannot be relied on.
            old = ast.unparse(field.value)
            new = old.replace(".size()", ".shape").replace(".dim()", ".ndim")
            for inner in ast.walk(field.value):
                if isinstance(inner, ast.Call) and getattr(inner.func, "attr", "") == "size":
                    new = (
                        new.replace(
                            f".size({ast.unparse(inner.args[0])})",
                            f".shape[{ast.unparse(inner.args[0])}]",
                        )
                        if inner.args
                        else new
                    )
            text = text.replace(f"{{{old}", f"{{{new}")
        return text

    def _lambda(self, node: ast.Lambda) -> str:
        text = self.spliced(node)
        if node not in self.context.needs.takes_rngs:
            return text
        head, given = ast.unparse(node.args), node.args
        if given.kwarg:
            head = head.replace(
                "**", "rngs, **" if given.vararg or given.kwonlyargs else "*, rngs, **"
            )
        else:
            head = ", ".join(
                filter(None, [head, "rngs" if given.vararg or given.kwonlyargs else "*, rngs"])
            )
        return f"lambda {head}: {self.text(node.body)}"

    def sequence(self, node: ast.expr) -> str:
        """Text that can be indexed, measured and looped over."""
        layers = layers_in(self.inference.values(node))
        is_sequential = any(issubclass(each.cls, torch.nn.Sequential) for each in layers)
        if any(arrays_in(self.inference.values(node))) and isinstance(
            self.program.parent(node), ast.For | ast.comprehension
        ):
            return self.concrete(node)
        return f"{self.head(node)}.layers" if is_sequential else self.text(node)

    def concrete(self, node: ast.expr) -> str:
        """Numbers that a constructor reads come from NumPy, so that it runs under `eval_shape`."""
        text = self.text(node)
        is_plain = all(hasattr(np, name) for name in re.findall(r"\bjnp\.(\w+)", text))
        return (
            re.sub(r"\bjnp\.", "np.", text)
            if is_plain and not self.context.is_running(node)
            else text
        )

    def _subscript(self, node: ast.Subscript) -> str:
        values, index = self.inference.values(node.value), node.slice
        if self.is_pair(node.value) and axes.literal(index) in (0, 1):
            return self.picked(node.value, axes.literal(index))
        if (tensor := self.layouts.shape_of(node.value)) is not None and self.layouts.is_last(node):
            rank = rank_of(self.inference.values(tensor)) or 0
            if isinstance(index, ast.Slice):
                start = axes.renumbered(axes.literal(index.lower), rank)
                return f"{self.head(tensor)}.shape[{start}:-1]"
            return f"{self.head(tensor)}.shape[{axes.renumbered(axes.literal(index), rank)}]"
        if self.layouts.is_last(node):
            items = axes.index_items(index, rank_of(values) or 0) or []
            texts = [":" if each is None else self.text(each) for each in axes.moved(items)]
            return f"{self.head(node.value)}[{', '.join(texts)}]"
        if has(values, Array):
            if (
                isinstance(node.ctx, ast.Load)
                and self.mask_in(index)
                and self.context.is_running(node)
            ):
                raise Refused(
                    "the result's shape depends on values, which jit forbids. Use torch.where"
                )
            return f"{self.head(node.value)}[{self.index(index)}]"
        if (text := self.sequence(node.value)).endswith(".layers") and text != self.text(
            node.value
        ):
            picked = f"{text}[{self.text(index)}]"
            return f"nnx.Sequential(*{picked})" if isinstance(index, ast.Slice) else picked
        return self.spliced(node, {node.value: text})

    def mask_in(self, index: ast.expr) -> ast.expr | None:
        items = index.elts if isinstance(index, ast.Tuple) else [index]
        for item in items:
            if any(
                getattr(each, "dtype", None) is torch.bool for each in self.inference.values(item)
            ):
                return item
        return None

    def index(self, index: ast.expr) -> str:
        """JAX takes a list as an index only inside a tuple."""
        if weights.is_variable(self.inference, index):
            return self.code(index)
        kinds = [each.kind for each in self.inference.values(index) if isinstance(each, Many)]
        is_list = list in kinds and not isinstance(index, ast.Tuple)
        return f"{self.text(index)}, ..." if is_list else self.text(index)
