"""Linen's stock layers. Most have an NNX namesake that takes the same arguments, and a width."""

from __future__ import annotations

import dataclasses
import inspect
from collections.abc import Callable, Mapping
from typing import TypedDict, Unpack

import flax.linen as nn
from flax import nnx

from bridge._translate.hoisting.dialect import Given, Stock, Unsupported, sequential
from bridge._translate.hoisting.facts import Size, Use, is_array, width_of
from bridge._translate.hoisting.printing import call_text
from bridge._translate.hoisting.syntax import atom, constructor_of, literal, positional_names

_BEHIND_HELPERS = {"GRUCell": nnx.GRUCell, "CachedAttention": nnx.MultiHeadAttention}
# NNX always does what these do by default.
_IMPLIED = {"force_float32_reductions": True, "force_fp32_for_softmax": False}
# NNX keeps the kernels of that many gates in one, and would draw them as one.
_GATES: dict[type, int] = {nn.OptimizedLSTMCell: 4, nn.GRUCell: 3}


def new_class(name: str) -> type:
    return _BEHIND_HELPERS.get(name) or getattr(nnx, name.removeprefix("nnx."))


def renamed(stock: Stock, args: dict[str, str]) -> dict[str, str]:
    """Arguments by their NNX names."""
    known = inspect.signature(constructor_of(new_class(stock.new))).parameters
    found = {}
    for name, text in args.items():
        new = name if name in known else stock.width_attribute if name == "features" else name
        if new in known:
            found[new] = text
        elif literal(text) is not _IMPLIED.get(name) and text != "()":
            raise Unsupported(f"NNX's {stock.new.removeprefix('nnx.')} has no {name}")
    return found


def _make(stock: Stock, given: Given, **added: str) -> str:
    new = new_class(stock.new)
    args = renamed(stock, given.args)
    order = positional_names(new)
    widths = {
        order[0] if n == "in_features" and n not in order else n: t for n, t in given.widths.items()
    }
    by_position = {
        *widths,
        *renamed(stock, {n: given.args[n] for n in given.positional if n in given.args}),
    }
    args, positional = widths | args, []
    for name in order:
        if name not in args or not (
            name in by_position or name == stock.width_attribute or name == "num_heads"
        ):
            break
        positional.append(args.pop(name))
    if "rngs" in inspect.signature(constructor_of(new)).parameters:
        added["rngs"] = "rngs"
    callee = given.callee or (stock.new if "." in stock.new else given.helper(stock.new))
    return call_text(callee, positional, args | added, *(f"**{text}" for text in given.spread))


class _Options(TypedDict, total=False):
    """The fields of a `Stock` that are passed on as they are."""

    needs_width: bool
    measure: Callable[[Use], dict[str, Size]]
    flags: tuple[str, ...]
    call: Callable[[Given], str]
    has_weights: bool


def _stock(
    cls: type,
    new: str,
    attribute: str,
    *,
    make: Callable[[Given], str] | None = None,
    out: str | None = None,
    width_attribute: str = "out_features",
    arrays: Mapping[str, str] | None = None,
    keeps_width: bool = False,
    **options: Unpack[_Options],
) -> Stock:
    if arrays is None:
        arrays = {"features": width_attribute} if out == "features" else {}
    stock: Stock = Stock(
        cls,
        new,
        attribute,
        make or (lambda given: _make(stock, given)),
        out,
        width_attribute,
        arrays=arrays,
        keeps_width=keeps_width,
        **options,
    )
    return stock


def _along(field: str) -> Callable[[Use], dict[str, Size]]:
    def measure(use: Use) -> dict[str, Size]:
        axes, shape = getattr(use.module, field), use.input.shape
        if isinstance(axes, int):
            return {"in_features": shape[axes]}
        sizes = tuple(shape[axis] for axis in axes)
        return {"in_features": sizes[0] if len(sizes) == 1 and field != "axis" else sizes}

    return measure


def _with_keywords(given: Given, count: int, names: dict[str, str]) -> str:
    """A call in which only the first `count` arguments may be positional."""
    args = {names.get(name, name): text for name, text in given.args.items()}
    positional = [args.pop(names.get(name, name)) for name in given.positional[:count]]
    return call_text(given.callee or "", positional, args, *(f"**{text}" for text in given.spread))


def _attention(cls: type) -> Stock:
    def make(given: Given) -> str:
        decodes = given.args.get("decode", "False") != "False" or "decode" in given.preset
        is_set = "decode" in given.args or "decode" in given.preset
        chosen = dataclasses.replace(stock, new="CachedAttention") if decodes else stock
        return _make(chosen, given, **({} if is_set else {"decode": "False"}))

    def measure(use: Use) -> dict[str, Size]:
        others = [use.arguments.get(name) for name in ("inputs_k", "inputs_kv")]
        keys = [x.shape[-1] for x in others if is_array(x) and x is not use.input]
        return {"in_features": use.input.shape[-1]} | ({"in_kv_features": keys[0]} if keys else {})

    def call(given: Given) -> str:
        count = 1 if cls is nn.SelfAttention else 3
        return _with_keywords(given, count, {"inputs_kv": "inputs_k"})

    stock = _stock(
        cls,
        "nnx.MultiHeadAttention",
        "attention",
        make=make,
        measure=measure,
        call=call,
        flags=("deterministic",),
        out="out_features",
    )
    return stock


def _einsum(given: Given) -> str:
    args = dict(given.args)
    shape, text = args.pop("shape"), args.pop("einsum_str", None)
    if text is None or not isinstance(literal(text), str):
        raise Unsupported("NNX's Einsum needs its einsum_str, spelt out, when it is made")
    positional = [text, shape]
    if args.pop("use_bias", "True") != "False":
        operands, result = str(literal(text)).replace(" ", "").split("->")
        kernel = operands.split(",")[1]
        sizes = [f"{atom(shape)}[{kernel.index(axis)}], " for axis in result if axis in kernel]
        positional.append(f"({''.join(sizes)})")
    return call_text(given.callee or "nnx.Einsum", positional, args, "rngs=rngs")


def _norm(cls: type, attribute: str, **options: Unpack[_Options]) -> Stock:
    return _stock(cls, f"nnx.{cls.__name__}", attribute, keeps_width=True, **options)


def _cell(cls: type, new: str) -> Stock:
    def measure(use: Use) -> dict[str, Size]:
        return {"in_features": width_of(use.arguments["inputs"]) or 1}

    def make(given: Given) -> str:
        gates = {_GATES.get(kind, 1) for kind in (cls, *given.others)}
        if gates != {1} and not given.spread:
            if "recurrent_kernel_init" not in given.preset:
                given.args.setdefault("recurrent_kernel_init", "nnx.initializers.orthogonal()")
            for name in [n for n in ("recurrent_kernel_init", "kernel_init") if n in given.args]:
                size = _gate_size(given, gates) if name == "kernel_init" else {}
                given.args[name] = call_text(given.helper("per_gate"), [given.args[name]], size)
        return _make(stock, given)

    stock = _stock(
        cls,
        new,
        "cell",
        make=make,
        measure=measure,
        out="features",
        width_attribute="hidden_features",
    )
    return stock


def _gate_size(given: Given, gates: set[int]) -> dict[str, str]:
    """Cells that one call may make can differ in their number of gates, but not in its width."""
    if len(gates) == 1:
        return {"count": str(*gates)}
    if "features" not in given.args:
        raise Unsupported("this makes cells of several kinds. Give their features here")
    return {"width": given.args["features"]}


def _wrapper(cls: type, attribute: str) -> Stock:
    return _stock(cls, f"nnx.{cls.__name__}", attribute, needs_width=False)


_STOCKS = [
    _stock(nn.Dense, "nnx.Linear", "linear", out="features"),
    _stock(nn.DenseGeneral, "nnx.LinearGeneral", "linear", out="features", measure=_along("axis")),
    _stock(nn.Conv, "nnx.Conv", "conv", out="features"),
    _stock(nn.ConvTranspose, "nnx.ConvTranspose", "conv_transpose", out="features"),
    _stock(nn.Einsum, "nnx.Einsum", "einsum", make=_einsum, needs_width=False),
    _stock(
        nn.Embed,
        "nnx.Embed",
        "embed",
        out="features",
        width_attribute="features",
        needs_width=False,
        arrays={"embedding": "embedding[...]"},
    ),
    _norm(nn.LayerNorm, "norm", measure=_along("feature_axes")),
    _norm(nn.RMSNorm, "norm", measure=_along("feature_axes")),
    _norm(nn.InstanceNorm, "norm", measure=_along("feature_axes")),
    _norm(nn.GroupNorm, "norm"),
    _norm(
        nn.BatchNorm,
        "batch_norm",
        measure=_along("axis"),
        flags=("use_running_average",),
        call=lambda given: _with_keywords(given, 1, {}),
    ),
    _norm(nn.PReLU, "prelu", needs_width=False),
    _norm(
        nn.Dropout,
        "dropout",
        needs_width=False,
        has_weights=False,
        flags=("deterministic",),
        call=lambda given: _with_keywords(given, 1, {"rng": "rngs"}),
    ),
    *map(_attention, (nn.MultiHeadDotProductAttention, nn.MultiHeadAttention, nn.SelfAttention)),
    _stock(nn.Sequential, "nnx.Sequential", "layers", make=sequential, needs_width=False),
    _cell(nn.LSTMCell, "nnx.LSTMCell"),
    _cell(nn.OptimizedLSTMCell, "nnx.OptimizedLSTMCell"),
    _cell(nn.SimpleCell, "nnx.SimpleCell"),
    _cell(nn.GRUCell, "GRUCell"),
    _wrapper(nn.RNN, "rnn"),
    _wrapper(nn.Bidirectional, "rnn"),
]
STOCKS = {stock.cls: stock for stock in _STOCKS}
