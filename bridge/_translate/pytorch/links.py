"""The graph of layouts: what a conversion costs, and the two ends of each layer and function."""

from __future__ import annotations

import ast

import torch

from bridge._translate.pytorch import axes, plumbing
from bridge._translate.pytorch.cut import FIRST, FIXED, LAST, Graph, Node
from bridge._translate.pytorch.inference import Inference
from bridge._translate.pytorch.kinds import Array, Layer, Many, arrays_in, has
from bridge._translate.pytorch.names import Function
from bridge._translate.pytorch.rules import Layout, rule_for
from bridge._translate.pytorch.stock import is_stock, stock_base, stock_name
from bridge._translate.pytorch.tables.layers import FUNCTIONS

_COST = 8


def parameters(function: Function) -> list[ast.arg]:
    given = function.args
    return [
        *given.posonlyargs,
        *given.args,
        *filter(None, [given.vararg, given.kwarg]),
        *given.kwonlyargs,
    ]


class Links:
    def __init__(self, inference: Inference) -> None:
        self.inference, self.program, self.graph = inference, inference.program, Graph()
        self.wanted: dict[Node, Node] = {}
        self._ends: dict[Layer, tuple[Node, Node]] = {}
        self._called: set[Function] = set()

    def move(self, source: Node, target: Node) -> tuple[int, int] | None:
        """The arguments of the `moveaxis` between two nodes."""
        is_from, is_to = self.graph.is_last(source), self.graph.is_last(target)
        return None if is_from == is_to else (1, -1) if is_to else (-1, 1)

    def _cost(self, values: list[object], count: int) -> int:
        """0 if these values are alike in both layouts."""
        arrays = list(arrays_in(values))
        if values and all(isinstance(v, Array) and (v.rank is None or v.rank > 2) for v in values):
            is_small = all(v.shape and max(v.shape[2:]) == 1 for v in arrays)
            return min(count or 1, 1000) * (_COST // 2 if is_small else _COST)
        if any(each.rank is None or each.rank > 2 for each in arrays):
            return (
                _COST * (count or 1)
                if all(isinstance(v, Array) and v.rank != 1 and v.rank != 0 for v in values)
                else FIXED
            )
        is_open = not values or any(
            v is None or (isinstance(v, Many) and not v.items) for v in values
        )
        return FIXED if is_open and not arrays else 0

    def _enter(self, call: ast.Call, callee: object) -> None:
        """Link a call's arguments and result with those of one thing that it may call."""
        args = self.inference.arguments(call)
        given = [*args, *(keyword.value for keyword in call.keywords)]
        function = (
            self.program.member(callee.cls, "forward") if isinstance(callee, Layer) else callee
        )
        if not isinstance(function, Function):
            entry, end = self._through(callee)
            self.graph.link(call, end)
            for i, each in enumerate(given):
                self.graph.link(("given", each), FIRST if i else entry)
            return
        self._called.add(function)
        self.graph.link(call, ("out", function))
        arguments = function.args
        positional = [*arguments.posonlyargs, *arguments.args][self.program.is_method(function) :]
        by_name = {each.arg: each for each in parameters(function)}
        for i, each in enumerate(args):
            rest = [*positional[i:], arguments.vararg]
            for target in rest if has(args[: i + 1], ast.Starred) else rest[:1]:
                self.graph.link(("given", each), ("in", target))
        for keyword in call.keywords:
            rest = [*positional[len(args) :], *arguments.kwonlyargs, arguments.kwarg]
            for target in [by_name.get(keyword.arg, arguments.kwarg)] if keyword.arg else rest:
                self.graph.link(("given", keyword.value), ("in", target))

    def _through(self, callee: object) -> tuple[Node, Node]:
        """The nodes of a layer's or function's first argument and of its result."""
        if isinstance(callee, Layer):
            if callee not in self._ends:
                self._ends[callee] = self._layer(callee)
            return self._ends[callee]
        if isinstance(callee, Function):
            self._called.add(callee)
            first = parameters(callee)[self.program.is_method(callee) :][:1]
            return ("in", *first), ("out", callee)
        found = rule_for(stock_name(callee) or "")
        return (object(),) * 2 if found and found.layout is Layout.POINTWISE else (FIRST, FIRST)

    def _layer(self, layer: Layer) -> tuple[Node, Node]:
        if forward := self.program.member(layer.cls, "forward"):
            return self._through(forward)
        if issubclass(layer.cls, torch.nn.Sequential):
            entry: Node = object()
            end, parts = entry, self.inference.parts(layer)
            if layer.instance is None and not is_stock(layer.cls):  # As `super().forward` sees it.
                made = [m for m in self.inference.facts.sites if isinstance(m, layer.cls)]
                parts = self.inference.parts(self.inference.facts.layer(made[0])) if made else []
            for part in parts:
                following = object()
                for start, stop in map(self._through, part):
                    self.graph.link(end, start)
                    self.graph.link(stop, following)
                end = following
            return entry, end
        name = f"nn.{stock_base(layer.cls).__name__}"
        found = rule_for(name)
        layout = found.layout if found else Layout.FIRST
        passed = None if layer.instance is None else self.inference.facts.passed.get(layer.instance)
        is_either = name == "nn.BatchNorm1d" and not passed
        if layout is Layout.POINTWISE or is_either or plumbing.is_activation(layer.cls):
            return (object(),) * 2
        own, ends = LAST if layout is Layout.LAST else FIRST, []
        is_written = (
            layer.site is not None
            and is_stock(layer.cls)
            and (
                self.inference.operator(layer.site) is not None
                or not self.program.parent(layer.site)
            )
        )
        if is_written and name in ("nn.Rearrange", "nn.Reduce") and _has_pattern(layer):
            return ("enter", layer.site), ("leave", layer.site)
        for i, side in enumerate(("enter", "leave")):
            if passed and not self._cost([passed[i]], 1):
                ends.append(object())
            elif is_written:
                self.graph.link(
                    (side, layer.site), own, 3 if name in FUNCTIONS and own == FIRST else 5000
                )
                ends.append((side, layer.site))
                self.wanted[side, layer.site] = own
            else:
                ends.append(own)
        return ends[0], ends[1]


def _has_pattern(layer: Layer) -> bool:
    """Whether an einops layer's pattern is written out, and so can be given either layout."""
    given = layer.site.args[:1] if layer.site else []
    pattern = axes.literal(given[0]) if given else getattr(layer.instance, "pattern", None)
    return axes.sides(pattern) is not None
