"""`super().__init__(...)`, also where the base is a stock layer."""

from __future__ import annotations

import ast
from typing import TYPE_CHECKING

import torch

from bridge._translate.pytorch import plumbing, references
from bridge._translate.pytorch.code import Code, Refused, call, parsed, with_arguments
from bridge._translate.pytorch.inference import Operator
from bridge._translate.pytorch.kinds import has
from bridge._translate.pytorch.operators import by_rule, sequential
from bridge._translate.pytorch.rules import rule_for
from bridge._translate.pytorch.stock import stock_base, stock_name
from bridge._translate.pytorch.tables.layers import CLASSES, KEPT

if TYPE_CHECKING:
    from bridge._translate.pytorch.writer import Writer


def super_init(writer: Writer, node: ast.Call) -> str:
    owner, head = writer.program.owner(node) or object, "super().__init__"
    base = next(each for each in owner.__mro__[1:] if "__init__" in vars(each))
    base, args = writer.inference.base(node) or base, writer.inference.arguments(node)
    if args != node.args:
        # `self` stays among the arguments, except where they are written anew.
        head = f"{references.class_name(writer.context, base)}.__init__"
    name = stock_name(base)
    if base is torch.nn.Module or plumbing.is_plain_base(base):
        return "super().__init__()"
    if name in ("nn.Sequential", "nn.ModuleList", "nn.ModuleDict"):
        return (
            sequential(writer, node, head)
            if name == "nn.Sequential"
            else writer.spliced(node, {node.func: head})
        )
    if name is None or name in KEPT:
        text = writer.spliced(node, {node.func: head})
        return (
            with_arguments(text, "rngs=rngs")
            if issubclass(base, torch.nn.Module) or writer.context.takes_rngs(base)
            else text
        )
    found = rule_for(f"nn.{stock_base(owner).__name__}")
    if found is None or stock_base(owner).__name__ not in CLASSES:
        raise Refused("a subclass of this layer has no translation. Hold the layer as an attribute")
    layer = stock_base(owner)
    spread = [each.value for each in node.keywords if not each.arg]
    keys = [getattr(v, "keys", ()) for each in spread for v in writer.inference.values(each)]
    if has(node.args, ast.Starred) or any(keys) or (spread and "BatchNorm" in layer.__name__):
        if args != node.args:
            raise Refused("call this as super().__init__(...)")
        # The arguments have PyTorch's names, so a factory reads them.
        factory = references.factory(writer.context, layer, node)
        text = with_arguments(writer.spliced(node, {node.func: factory}), "rngs=rngs")
        return f"vars(self).update(vars({text}))"
    made = Code(by_rule(writer, node, Operator(f"nn.{layer.__name__}", args), None, True))
    text = _as_base_call(writer, made, CLASSES[layer.__name__][4:], "super().__init__")
    return with_arguments(text, *(f"**{writer.head(each)}" for each in spread)) if spread else text


def is_padded(node: ast.ClassDef) -> bool:
    """Whether a subclass of `Embedding` gives its base a `padding_idx`."""
    calls = [n for n in ast.walk(node) if isinstance(n, ast.Call)]
    made = [each for each in calls if ast.unparse(each.func).endswith(").__init__")]
    given = [
        a
        for c in made
        for a in (*c.args[2:3], *(k.value for k in c.keywords if k.arg == "padding_idx"))
    ]
    return any(ast.unparse(each) != "None" for each in given)


def _as_base_call(writer: Writer, made: Code, kind: str, head: str) -> str:
    """The call of a helper that sets PyTorch's defaults, with those written out."""
    node = parsed(made)
    assert isinstance(node, ast.Call)
    args = [Code(ast.unparse(each)) for each in node.args]
    kwargs = {str(each.arg): ast.unparse(each.value) for each in node.keywords}
    defaults: dict[str, str] = {}
    if kind in ("Linear", "Conv", "ConvTranspose"):
        fan = f"{args[kind == 'ConvTranspose']:*}"
        if "groups" in kwargs:
            kwargs["feature_group_count"] = kwargs.pop("groups")
            fan = f"{fan} // {Code(kwargs['feature_group_count']):/}"
        fan = fan if kind == "Linear" else f"{fan} * math.prod({args[2]})"
        writer.before.append(f"init = {writer.context.helper('uniform')}({Code(fan):.} ** -0.5)")
        defaults = {"kernel_init": "init", "bias_init": "init"}
        defaults |= {"Conv": {"padding": "0"}, "ConvTranspose": {"transpose_kernel": "True"}}.get(
            kind, {}
        )
    elif kind == "Embed":
        # With a third argument, the base is `PaddedEmbed`.
        defaults = {} if len(args) > 2 else {"embedding_init": "nnx.initializers.normal(1.0)"}
    elif kind.endswith("Norm") and kind != "RMSNorm":
        defaults = {"momentum": "0.9"} if kind == "BatchNorm" else {"epsilon": "1e-5"}
        defaults["use_fast_variance"] = "False"
    return call(head, *args, **(defaults | kwargs))
