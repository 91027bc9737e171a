"""Haiku's stock layers as NNX's, with each default that differs written out."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator

import haiku as hk
import jax

from bridge._translate.hoisting.dialect import Given, Stock, Unsupported, sequential
from bridge._translate.hoisting.facts import Size, Use
from bridge._translate.hoisting.printing import call_text
from bridge._translate.hoisting.syntax import atom, literal, negated, operation

_CHANNELS_LAST = "this NNX layer takes channels last. Transpose the input, and use that format"


class _Reader:
    """Takes Haiku's arguments one by one. Any that is left over has no counterpart."""

    def __init__(self, given: Given, new: str) -> None:
        self.given, self.new, self.args = given, new, dict(given.args)
        self.options: dict[str, str] = {}
        self.width = given.widths.get("in_features", "")
        self._format: list[str] = []  # A format that is not spelt out, and its channels' axis.

    def take(
        self, name: str, new: str, default: str | None = None, implied: str | None = None
    ) -> None:
        text = self.args.pop(name, default)
        if text is not None and text != implied:
            self.options[new] = text

    def initializer(self, name: str, new: str, default: str | None, is_stock: bool = False) -> None:
        """Haiku takes `None` for its default. `is_stock` says that this is NNX's default too."""
        text = self.args.pop(name, "None")
        may_be_none = not text.endswith(")") and not text.startswith(("nnx.", "lambda"))
        if text == "None" and is_stock:
            return
        if text == "None" or may_be_none:
            default = default or self.given.helper("default_kernel_init")
            text = default if text == "None" else f"{atom(text)} or {default}"
        self.options[new] = text

    def per_axis(self, name: str, count: int | str) -> str:
        text = self.args.pop(name)
        values = self.given.values(name) if literal(text) is ... else [literal(text)]
        if text.startswith(("(", "[")) or (
            values and all(isinstance(v, tuple | list) for v in values)
        ):
            return text
        if isinstance(count, int) and isinstance(literal(text), int):
            return f"({f'{text}, ' * count})".replace(", )", ")" if count > 1 else ",)")
        return f"{self.given.helper('per_axis')}({text}, {count})"

    def channel_axes(self) -> set[int]:
        if "data_format" not in self.args:
            return {-1}
        text = self.args.pop("data_format")
        values = [*self.given.values("data_format"), literal(text, None)]
        axes = {hk.get_channel_index(str(v)) for v in values if v is not None} or {-1}
        if literal(text) is ...:
            self._format = [text, str(min(axes))]
        return axes

    def channels_last(self) -> None:
        if self.channel_axes() != {-1}:
            raise Unsupported(_CHANNELS_LAST)

    def affine(self, has_offset: bool = True) -> None:
        self.take("eps", "epsilon", "1e-5")
        self.take("create_scale", "use_scale", implied="True")
        self.initializer("scale_init", "scale_init", "nnx.initializers.ones", is_stock=True)
        if has_offset:
            self.take("create_offset", "use_bias", implied="True")
            self.initializer("offset_init", "bias_init", "nnx.initializers.zeros", is_stock=True)

    def weights(self) -> None:
        self.take("with_bias", "use_bias", implied="True")
        self.initializer("w_init", "kernel_init", None)
        self.initializer("b_init", "bias_init", "nnx.initializers.zeros", is_stock=True)

    def text(self, *positional: str) -> str:
        if left := [name for name, text in self.args.items() if text != "None" and name != "name"]:
            raise Unsupported(f"{self.new} has no counterpart of {left[0]}")
        text = call_text(self.given.callee or self.new, list(positional), self.options, "rngs=rngs")
        if not self._format:
            return text
        return call_text(self.given.helper("in_format"), [text, *self._format], {})


def _linear(given: Given) -> str:
    reader = _Reader(given, "nnx.Linear")
    out = reader.args.pop("output_size")
    reader.weights()
    return reader.text(reader.width, out)


def _convolution(count: int | None, kind: str) -> Callable[[Given], str]:
    def make(given: Given) -> str:
        reader = _Reader(given, "nnx.ConvTranspose" if kind == "transposed" else "nnx.Conv")
        text = str(count or reader.args.pop("num_spatial_dims"))
        axes = int(text) if text.isdigit() else text
        kernel = reader.per_axis("kernel_shape", axes)
        reader.take("stride", "strides", implied="1")
        reader.take("padding", "padding", implied='"SAME"')
        reader.take("rate", "kernel_dilation", implied="1")
        if "padding" in given.args and any(map(callable, jax.tree.leaves(given.values("padding")))):
            sizes = [reader.options["padding"], kernel, reader.options.get("kernel_dilation", "1")]
            reader.options["padding"] = call_text(given.helper("padding_for"), sizes, {})
        if kind == "depthwise":
            times = reader.args.pop("channel_multiplier")
            out = reader.width if times == "1" else operation(reader.width, "*", times)
            reader.options["feature_group_count"] = reader.width
        else:
            out = reader.args.pop("output_channels")
            reader.take("feature_group_count", "feature_group_count", implied="1")
        if kind == "transposed":
            # Haiku's kernel has its last two axes the other way round, which an initializer sees.
            text = reader.args.get("w_init", "None")
            if text != "None":
                reader.options["transpose_kernel"] = (
                    "True" if text.endswith(")") else f"{atom(text)} is not None"
                )
        else:
            reader.take("mask", "mask")
        channels = reader.channel_axes()
        if channels == {1} and not given.callee:
            reader.new = given.helper(f"ChannelsFirst{reader.new.removeprefix('nnx.')}")
        elif channels != {-1}:
            raise Unsupported(_CHANNELS_LAST)
        reader.weights()
        return reader.text(reader.width, out, kernel)

    return make


def _axes(reader: _Reader, name: str, new: str) -> None:
    text = reader.args.get(name, "-1")
    slices = [
        v
        for v in (reader.given.values(name) if name in reader.args else [])
        if isinstance(v, slice)
    ]
    if slices and reader.given.use is not None:
        rank = reader.given.use.input.ndim
        reader.args[name] = repr(tuple(axis - rank for axis in range(rank)[slices[0]]))
    elif name == "param_axis" and literal(text) is ...:
        reader.args[name] = f"-1 if {text} is None else {text}"
    elif text in ("None", "[-1]", "(-1,)"):
        reader.args[name] = "-1"
    reader.take(name, new, implied="-1")


def _layer_norm(given: Given) -> str:
    reader = _Reader(given, "nnx.LayerNorm")
    _axes(reader, "axis", "reduction_axes")
    _axes(reader, "param_axis", "feature_axes")
    reader.affine()
    reader.take("use_fast_variance", "use_fast_variance", "False", implied="True")
    return reader.text(reader.width)


def _rms_norm(given: Given) -> str:
    reader = _Reader(given, "nnx.RMSNorm")
    _axes(reader, "axis", "reduction_axes")
    _axes(reader, "param_axis", "feature_axes")
    reader.affine(has_offset=False)
    return reader.text(reader.width)


def _group_norm(given: Given) -> str:
    is_grouped = "groups" in given.args
    reader = _Reader(given, "nnx.GroupNorm" if is_grouped else "nnx.InstanceNorm")
    reader.take("groups", "num_groups")
    reader.channels_last()
    reader.affine()
    reader.options["use_fast_variance"] = "False"
    return reader.text(reader.width)


def _batch_norm(given: Given) -> str:
    reader = _Reader(given, "nnx.BatchNorm")
    reader.take("decay_rate", "momentum")
    reader.affine()
    if reader.options["epsilon"] == "1e-5":
        del reader.options["epsilon"]
    reader.take("cross_replica_axis", "axis_name", implied="None")
    reader.take("cross_replica_axis_index_groups", "axis_index_groups", implied="None")
    reader.channels_last()
    return reader.text(reader.width)


def _call_batch_norm(given: Given) -> str:
    args = dict(given.args)
    x, training, local = (
        args.pop("inputs"),
        args.pop("is_training"),
        args.pop("test_local_stats", "False"),
    )
    if args or given.spread:
        raise Unsupported("NNX's BatchNorm takes no scale or offset when it is called")
    if local == "False":
        return f"{given.callee}({x}, use_running_average={negated(training)})"
    return f"{given.helper('apply_batch_norm')}({given.callee}, {x}, {training}, {local})"


def _embed(given: Given) -> str:
    reader = _Reader(given, "nnx.Embed")
    if (matrix := reader.args.pop("embedding_matrix", "None")) != "None":
        reader.args = {"w_init": f"nnx.initializers.constant({matrix})"}
        sizes = [f"*jnp.shape({matrix})"]
    else:
        sizes = [reader.args.pop("vocab_size"), reader.args.pop("embed_dim")]
    for name in ("lookup_style", "precision"):  # They choose how the same rows are fetched.
        reader.args.pop(name, None)
    reader.initializer("w_init", "embedding_init", "nnx.initializers.truncated_normal(1.0)")
    return reader.text(*sizes)


def _flatten(given: Given) -> str:
    options = {name: text for name, text in given.args.items() if name != "name"}
    return (
        call_text("partial", [given.helper("flatten")], options)
        if options
        else given.helper("flatten")
    )


def _moving_average(given: Given) -> str:
    options = {name: text for name, text in given.args.items() if name != "name"}
    shape = given.widths.get("shape") or f"({given.widths['in_features']},)"
    return call_text(given.helper("ExponentialMovingAverage"), [], options, f"shape={shape}")


def _whole_shape(use: Use) -> dict[str, Size]:
    return {"shape": use.input.shape}


def _param_axis(use: Use) -> dict[str, Size]:
    axes = use.module.param_axis
    return {"in_features": use.input.shape[axes[0] if isinstance(axes, tuple) and axes else -1]}


def _channels(use: Use) -> dict[str, Size]:
    return {"in_features": use.input.shape[hk.get_channel_index(use.module.data_format)]}


def _convolutions() -> Iterator[Stock]:
    stock = functools.partial(Stock, measure=_channels, arrays={"output_channels": "out_features"})
    for count, size in ((1, "1D"), (2, "2D"), (3, "3D"), (None, "ND")):
        plain, transposed = getattr(hk, f"Conv{size}"), getattr(hk, f"Conv{size}Transpose")
        yield stock(plain, "nnx.Conv", "conv", _convolution(count, "plain"), "output_channels")
        make = _convolution(count, "transposed")
        yield stock(transposed, "nnx.ConvTranspose", "conv_transpose", make, "output_channels")
        if count is not None:
            depthwise = getattr(hk, f"DepthwiseConv{size}")
            yield stock(depthwise, "nnx.Conv", "depthwise", _convolution(count, "depthwise"))


_STOCKS = [
    Stock(
        hk.Linear,
        "nnx.Linear",
        "linear",
        _linear,
        "output_size",
        arrays={"output_size": "out_features", "input_size": "in_features"},
    ),
    *_convolutions(),
    Stock(
        hk.LayerNorm, "nnx.LayerNorm", "norm", _layer_norm, keeps_width=True, measure=_param_axis
    ),
    Stock(hk.RMSNorm, "nnx.RMSNorm", "norm", _rms_norm, keeps_width=True, measure=_param_axis),
    Stock(hk.GroupNorm, "nnx.GroupNorm", "norm", _group_norm, keeps_width=True),
    Stock(hk.InstanceNorm, "nnx.InstanceNorm", "norm", _group_norm, keeps_width=True),
    Stock(
        hk.BatchNorm,
        "nnx.BatchNorm",
        "batch_norm",
        _batch_norm,
        keeps_width=True,
        call=_call_batch_norm,
    ),
    Stock(
        hk.Embed,
        "nnx.Embed",
        "embed",
        _embed,
        "embed_dim",
        "features",
        needs_width=False,
        arrays={
            "embeddings": "embedding[...]",
            "vocab_size": "num_embeddings",
            "embed_dim": "features",
        },
    ),
    Stock(hk.Sequential, "nnx.Sequential", "layers", sequential, needs_width=False),
    Stock(hk.Flatten, "flatten", "flatten", _flatten, needs_width=False, is_function=True),
    Stock(
        hk.ExponentialMovingAverage,
        "ExponentialMovingAverage",
        "average",
        _moving_average,
        keeps_width=True,
        measure=_whole_shape,
        arrays={"average": "average[...]"},
    ),
]
STOCKS = {stock.cls: stock for stock in _STOCKS}
