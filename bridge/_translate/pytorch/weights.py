"""The attributes of stock layers, and which expressions are `nnx.Variable`s."""

from __future__ import annotations

import ast
from typing import NamedTuple

import torch

from bridge._translate.pytorch.inference import Inference
from bridge._translate.pytorch.kinds import Array, arrays_in, layers_in
from bridge._translate.pytorch.stock import stock_base

nn = torch.nn
BATCH_NORMS = (nn.BatchNorm1d, nn.BatchNorm2d, nn.BatchNorm3d, nn.SyncBatchNorm)
CONVS = (nn.Conv1d, nn.Conv2d, nn.Conv3d)
_INSTANCE_NORMS = (nn.InstanceNorm1d, nn.InstanceNorm2d, nn.InstanceNorm3d)
_CONV = (*CONVS, nn.ConvTranspose1d, nn.ConvTranspose2d, nn.ConvTranspose3d)
_NORMS = (*BATCH_NORMS, *_INSTANCE_NORMS, nn.LayerNorm, nn.GroupNorm, nn.RMSNorm)
_RENAMED: dict[type | tuple[type, ...], dict[str, str]] = {
    nn.Linear: {"weight": "kernel"},
    nn.Embedding: {"weight": "embedding", "embedding_dim": "features"},
    nn.Dropout: {"p": "rate"},
    _CONV: {
        "weight": "kernel",
        "in_channels": "in_features",
        "out_channels": "out_features",
        "groups": "feature_group_count",
    },
    _NORMS: {"weight": "scale", "eps": "epsilon", "running_mean": "mean", "running_var": "var"},
}
_KEPT = {"bias", "in_features", "out_features", "kernel_size", "num_embeddings", "num_features"}
_KEPT |= {"num_groups", "padding_idx", "forward", "training"}


class Weight(NamedTuple):
    """A variable's text, and what is written after it to get PyTorch's axes, and back."""

    text: str
    to_old: str = ""
    to_new: str = ""


def renamed(cls: type, name: str) -> str | None:
    """None for an attribute of a stock layer that NNX's lacks."""
    base = stock_base(cls)
    for kinds, names in _RENAMED.items():
        if issubclass(base, kinds):
            is_theirs = hasattr(base, name) or name in getattr(base, "__constants__", ())
            is_lost = (is_theirs and not hasattr(nn.Module, name)) or name == "num_batches_tracked"
            return names.get(name, None if is_lost and name not in _KEPT else name)
    return name


def transpositions(cls: type) -> tuple[str, str]:
    if issubclass(cls, nn.Linear):
        return ".T", ".T"
    if not issubclass(cls, _CONV):
        return "", ""
    n = int(stock_base(cls).__name__[-2])
    return f".transpose{(n + 1, n, *range(n))}", f".transpose{(*range(2, n + 2), 1, 0)}"


def bare(node: ast.expr) -> ast.expr:
    """Without `.data` and `.detach()`."""
    while True:
        match node:
            case (
                ast.Attribute(value=inner, attr="data")
                | ast.Call(func=ast.Attribute(value=inner, attr="detach"))
            ):
                node = inner
            case _:
                return node


def is_variable(inference: Inference, node: ast.expr) -> bool:
    if not isinstance(node, ast.Name | ast.Attribute | ast.Subscript):
        return False
    values = inference.values(node)
    if any(isinstance(each, Array) and each.weight is not None for each in values):
        return True
    if not isinstance(node, ast.Attribute):
        return False
    if node.attr in ("weight", "bias") and not (values or inference.values(node.value)):
        return True  # Of a layer that no run showed.
    for layer in layers_in(inference.values(node.value)):
        if (module := layer.instance) is not None and (
            node.attr in module._parameters
            or (node.attr in module._buffers and node.attr in module.state_dict(keep_vars=True))
        ):
            return True
        for stored in inference.stores(layer.cls, node.attr):
            name = getattr(getattr(stored, "func", None), "attr", "")
            if (
                isinstance(stored, ast.Call)
                and name in ("register_buffer", "Buffer")
                and is_saved(stored)
            ):
                return True
    return False


def is_saved(buffer: ast.Call) -> bool:
    """Whether this call makes a buffer that is in the `state_dict`. Others become plain arrays."""
    flags = [*buffer.args[2:], *(k.value for k in buffer.keywords if k.arg == "persistent")]
    return not any(getattr(each, "value", True) is False for each in flags)


def may_be_none(inference: Inference, node: ast.expr) -> bool:
    if isinstance(node, ast.Name) and None not in inference.values(node):
        # One run does not show what else a function may be given, so its own text is asked.
        scope = inference.program.scope_of(node)
        return (
            scope is None
            or node.id == "bias"
            or "None" in ast.unparse(scope.args).replace("Optional", "None")
        )
    if None in inference.values(node) or not isinstance(node, ast.Attribute):
        return True
    for layer in layers_in(inference.values(node.value)):
        stores = inference.stores(layer.cls, node.attr)
        nodes = [each for stored in stores for each in _alternatives(stored)]
        if any(isinstance(each, ast.Constant) for each in nodes):
            return True
        if node.attr == "bias" and not stores:
            return True
    return False


def _alternatives(node: ast.expr) -> list[ast.expr]:
    if isinstance(node, ast.IfExp):
        return [*_alternatives(node.body), *_alternatives(node.orelse)]
    if isinstance(node, ast.Call) and getattr(node.func, "attr", "").startswith("register_"):
        return _alternatives(node.args[1]) if node.args[1:] else [node]
    return [node]


def is_kernel(inference: Inference, node: ast.expr) -> bool:
    """Whether this is, in most runs, the weight of a `Linear` or a convolution."""
    if isinstance(node, ast.Attribute):
        owners = [(layer.cls, node.attr) for layer in layers_in(inference.values(node.value))]
    else:
        known = inference.facts.owners
        weights = [
            each.weight for each in arrays_in(inference.values(node)) if (each.rank or 2) > 1
        ]
        owners = [known[each] for each in weights if each in known]
    kernels = [cls for cls, name in owners if name == "weight" and transpositions(cls)[0]]
    return 2 * len(kernels) >= len(owners) > 0
