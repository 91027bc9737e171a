"""The new text of an attribute: of a tensor, of a stock layer, or of the author's module."""

from __future__ import annotations

import ast

import torch
from torch import nn

from bridge._translate.pytorch import calls, weights
from bridge._translate.pytorch.code import Refused
from bridge._translate.pytorch.kinds import Array, Many, has, layers_in
from bridge._translate.pytorch.writer import Writer

_KEPT_ATTRIBUTES = {"shape", "dtype", "ndim", "T", "mT", "real", "imag"}
_PAIRS = ("max", "min", "median", "sort", "topk")


class Members(Writer):
    def weight(self, node: ast.Attribute) -> weights.Weight:
        classes = [each.cls for each in layers_in(self.inference.values(node.value))]
        names = {name for cls in classes if (name := weights.renamed(cls, node.attr))}
        if classes and not names:
            raise Refused(f"NNX's layer has no `{node.attr}`. Keep the value in the module")
        if node.attr != "weight":
            return weights.Weight(f"{self.head(node.value)}.{min(names, default=node.attr)}")
        turns = set(map(weights.transpositions, classes))
        text = f"{self.head(node.value)}.{names.pop()}" if len(names) == 1 else None
        text = text or f"{self.context.helper('weight_of')}({self.text(node.value)})"
        return weights.Weight(text, *(turns.pop() if len(turns) == 1 else ("", "")))

    def _attribute(self, node: ast.Attribute) -> str:
        values, name = self.inference.values(node.value), node.attr
        layers = layers_in(values)
        if name == "type" and getattr(node.value, "attr", "") == "device":
            return '"cpu"'
        if name in ("values", "indices") and self.is_pair(node.value):
            return self.picked(node.value, int(name == "indices"))
        if name == "device" and (
            has(values, Array) or not values or not has(self.inference.seen(node), str)
        ):
            return "None"
        if has(values, Array) and not layers:
            if name == "data":
                text = self.text(node.value)
                return (
                    f"jax.lax.stop_gradient({text})"
                    if self.context.is_running(node) and node.value not in self.raw
                    else text
                )
            if name == "requires_grad":  # JAX may differentiate any value.
                is_variable = weights.is_variable(self.inference, node.value)
                return f"isinstance({self.text(node.value)}, nnx.Param)" if is_variable else "True"
            if name not in _KEPT_ATTRIBUTES and hasattr(torch.Tensor, name):
                raise Refused(f"a tensor's `{name}` has no translation to NNX")
        elif name == "training" and (layers or not values):
            self.context.needs.keeps_mode.update(each.cls for each in layers)
            return f"not {self.head(node.value)}.deterministic"
        elif name == "forward" and (layers or self.inference.is_super(node.value)):
            return f"{self.head(node.value)}.__call__"
        elif layers:
            return self._of_layer(node)
        elif name == "weight" and not values:
            return self.weight(node).text
        return self.spliced(node)

    def _of_layer(self, node: ast.Attribute) -> str:
        layers, name = layers_in(self.inference.values(node.value)), node.attr
        orders = [
            list(m._modules) for each in layers if isinstance(m := each.instance, nn.Sequential)
        ]
        if positions := {order.index(name) for order in orders if name in order}:
            if len(positions) > 1:
                raise Refused("nnx.Sequential has no names, and this layer's position varies")
            return f"{self.head(node.value)}.layers[{positions.pop()}]"
        is_overridden = any(self.program.member(each.cls, name) for each in layers)
        if (
            (name in vars(torch.nn.Module) or name in ("_modules", "_parameters", "_buffers"))
            and name not in ("train", "eval")
            and not name.startswith("__")
            and not is_overridden
        ):
            raise Refused(f"a module's `{name}` has no translation to NNX")
        if name == "padding_idx" and all(
            issubclass(each.cls, torch.nn.Embedding) for each in layers
        ):
            return f'getattr({self.text(node.value)}, "padding_idx", None)'
        if (text := self._setting(node)) is not None:
            return text
        weight, parent = self.weight(node), self.program.parent(node)
        is_stored = node in self.raw or isinstance(node.ctx, ast.Store)
        is_alike = isinstance(parent, ast.Compare) or getattr(parent, "attr", "") in (
            "dtype",
            "ndim",
        )
        return weight.text if is_stored or is_alike else weight.text + weight.to_old

    def _setting(self, node: ast.Attribute) -> str | None:
        """A stock layer's setting that NNX keeps in another form."""
        layers, owner = layers_in(self.inference.values(node.value)), self.head(node.value)
        is_read = isinstance(node.ctx, ast.Load)
        if (
            is_read
            and node.attr == "normalized_shape"
            and all(
                weights.renamed(each.cls, node.attr) is None
                and len(getattr(each.instance, node.attr, [0])) == 1
                for each in layers
            )
        ):
            return f"({owner}.num_features,)"
        names = {"stride": "strides", "dilation": "kernel_dilation", "padding": "padding"}
        if node.attr in names and all(issubclass(each.cls, weights.CONVS) for each in layers):
            text = f"{owner}.{names[node.attr]}"
            return f"{self.context.helper('per_axis')}({owner}, {text})" if is_read else text
        return None

    def is_pair(self, node: ast.expr) -> bool:
        kinds = [each.kind for each in self.inference.values(node) if isinstance(each, Many)]
        operator = self.inference.operator(node)
        is_call = operator is not None and operator.name.partition(".")[2] in _PAIRS
        return any(kind.__module__ == "torch.return_types" for kind in kinds) or (
            is_call and not self.inference.seen(node)
        )

    def picked(self, node: ast.expr, position: int) -> str:
        if isinstance(node, ast.Call) and self.inference.operator(node):
            return calls.call_text(self, node, position)
        return f"{self.head(node)}[{position}]"
