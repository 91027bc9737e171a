"""Stock layers. One without state becomes a function, by the rule of its twin in `F`."""

# ruff: noqa: B008  (A default is only read.)
from __future__ import annotations

import inspect

from bridge._translate.pytorch.code import (
    FALSE,
    NONE,
    TRUE,
    Code,
    Refused,
    as_tuple,
    call,
    computed,
    default,
    per_axis,
    window,
)
from bridge._translate.pytorch.kinds import has, layers_in
from bridge._translate.pytorch.rules import RULES, Layout, Rule, Site, rule
from bridge._translate.pytorch.tables import functional, moving, pointwise, reductions, spatial

LAST, POINTWISE = Layout.LAST, Layout.POINTWISE
_TWINS = (functional, moving, pointwise, reductions, spatial)  # Their rules are read below.

# What `isinstance` is asked, and what a subclass extends.
CLASSES = {
    "Module": "nnx.Module",
    "Sequential": "nnx.Sequential",
    "ModuleList": "nnx.List",
    "ModuleDict": "nnx.Dict",
    "Parameter": "nnx.Param",
    "Linear": "nnx.Linear",
    "Embedding": "nnx.Embed",
    "Dropout": "nnx.Dropout",
    "_BatchNorm": "nnx.BatchNorm",
    "SyncBatchNorm": "nnx.BatchNorm",
    **{name: f"nnx.{name}" for name in ("LayerNorm", "RMSNorm", "GroupNorm", "PReLU")},
    **{
        f"{name}{n}d": f"nnx.{name}"
        for name in ("Conv", "ConvTranspose", "BatchNorm", "InstanceNorm")
        for n in (1, 2, 3)
    },
}
# Their rules take the layer's input before its options.
FUNCTIONS: set[str] = set()


def _function(layer: str, twin: str, **defaults: object) -> None:
    found, first = RULES[twin], 2 if layer.endswith("Loss") else 1
    parameters = list(inspect.signature(found.write).parameters.values())
    inputs = [p.replace(default=None) for p in parameters[1 : 1 + first]]
    options = [p.replace(default=defaults.get(p.name, p.default)) for p in parameters[1 + first :]]

    def write(site: Site, *args: Code, **kwargs: Code) -> str:
        names = [Code(name) for name in ("x", "target")[: len(inputs)]]
        return f"lambda {', '.join(names)}: {found.write(site, *names, *args, **kwargs)}"

    write.__signature__ = inspect.Signature([parameters[0], *options])  # type: ignore[attr-defined]
    RULES[f"nn.{layer}"] = Rule(write, LAST if found.layout is LAST else found.layout)
    FUNCTIONS.add(f"nn.{layer}")


_SAME_NAME = """ReLU ReLU6 GELU SiLU SELU ELU CELU Mish Tanh Sigmoid Softplus Softsign Hardswish
Hardsigmoid Hardtanh LogSigmoid Softmax GLU Threshold"""
for _name in _SAME_NAME.split():
    _function(_name, _name.lower())
for _name, _twin in {
    "LeakyReLU": "leaky_relu",
    "Unfold": "F.unfold",
    "LogSoftmax": "log_softmax",
    "Upsample": "interpolate",
    "PixelShuffle": "pixel_shuffle",
    "PixelUnshuffle": "pixel_unshuffle",
    "CrossEntropyLoss": "cross_entropy",
    "NLLLoss": "nll_loss",
    "MSELoss": "mse_loss",
    "L1Loss": "l1_loss",
    "SmoothL1Loss": "smooth_l1_loss",
    "BCELoss": "binary_cross_entropy",
    "BCEWithLogitsLoss": "binary_cross_entropy_with_logits",
}.items():
    _function(_name, _twin)
_function("Flatten", "flatten", start_dim=1)
_function("UpsamplingNearest2d", "interpolate")
_function("UpsamplingBilinear2d", "interpolate", mode="bilinear", align_corners=True)
FUNCTIONS |= {"nn.Identity", "nn.Unflatten", "nn.Rearrange", "nn.Reduce"}
rule("nn.Identity", POINTWISE)(lambda site, *unused: "jax.nn.identity")


@rule("nn.Unflatten")
def _unflatten(site: Site, dim: Code, unflattened_size: Code) -> str:
    return f"lambda x: {RULES['unflatten'].write(site, Code('x'), dim, unflattened_size)}"


@rule("nn.Linear")
def _linear(
    site: Site, in_features: Code, out_features: Code, bias: Code = TRUE, *, dtype: Code = NONE
) -> str:
    options = {"use_bias": bias.unless(True), "param_dtype": dtype.unless(None)}
    return call(site.helper("Linear"), in_features, out_features, **options, rngs=site.rngs())


@rule("nn.Embedding")
def _embedding(
    site: Site,
    num_embeddings: Code,
    embedding_dim: Code,
    padding_idx: Code = NONE,
    *,
    dtype: Code = NONE,
) -> str:
    name = site.helper("Embed" if padding_idx.is_none else "PaddedEmbed")
    sizes = num_embeddings, embedding_dim, padding_idx.unless(None)
    return call(name, *sizes, param_dtype=dtype.unless(None), rngs=site.rngs())


def _affine(affine: Code) -> dict[str, str | None]:
    return {"use_scale": affine.unless(True), "use_bias": affine.unless(True)}


@rule("nn.LayerNorm")
def _layer_norm(
    site: Site,
    normalized_shape: Code,
    eps: Code = default(1e-5),
    elementwise_affine: Code = TRUE,
    bias: Code = TRUE,
    *,
    dtype: Code = NONE,
) -> str:
    options = _affine(elementwise_affine)
    if bias.literal is not True:
        both = f"{elementwise_affine:+} and {bias:+}"
        options["use_bias"] = bias if elementwise_affine.literal is True else both
    size: str = per_axis(normalized_shape, 1)[0] if normalized_shape.items is None else ""
    if (axes := functional.last_axes(normalized_shape)) != "-1":
        options |= {"reduction_axes": axes, "feature_axes": axes}
        size = f"math.prod({normalized_shape})"
    size = size or per_axis(normalized_shape, 1)[0]
    return call(
        site.helper("LayerNorm"), size, epsilon=eps.unless(1e-5), **options, rngs=site.rngs()
    )


@rule("nn.RMSNorm")
def _rms_norm(
    site: Site, normalized_shape: Code, eps: Code = NONE, elementwise_affine: Code = TRUE
) -> str:
    if functional.last_axes(normalized_shape) != "-1":
        normalized_shape.refuse()
    return call(
        "nnx.RMSNorm",
        per_axis(normalized_shape, 1)[0],
        epsilon="2**-23" if eps.is_none else eps,
        use_scale=elementwise_affine.unless(True),
        rngs=site.rngs(),
    )


@rule("nn.GroupNorm", LAST)
def _group_norm(
    site: Site, num_groups: Code, num_channels: Code, eps: Code = default(1e-5), affine: Code = TRUE
) -> str:
    options = {"epsilon": eps.unless(1e-5), **_affine(affine)}
    return call(site.helper("GroupNorm"), num_channels, num_groups, **options, rngs=site.rngs())


@rule("nn.PReLU", LAST)
def _prelu(site: Site, num_parameters: Code = default(1), init: Code = default(0.25)) -> str:
    if num_parameters.literal == 1:
        return call("nnx.PReLU", init)
    return call(site.helper("PReLU"), num_parameters, init)


@rule("nn.Dropout", POINTWISE)
def _dropout(site: Site, p: Code = default(0.5), inplace: Code = FALSE) -> str:
    return call("nnx.Dropout", p, rngs=site.rngs())


def _for_rank(n: int) -> None:
    for name in ("MaxPool", "AvgPool", "AdaptiveAvgPool", "AdaptiveMaxPool"):
        twin = name.replace("Adaptive", "adaptive_").replace("Pool", "_pool").lower()
        _function(f"{name}{n}d", f"{twin}{n}d")

    def padder(name: str, mode: str) -> None:
        @rule(f"nn.{name}Pad{n}d", LAST)
        def write(site: Site, padding: Code, value: Code = NONE) -> str:
            widths = padding if padding.is_sequence else as_tuple([padding] * 2 * n)
            site.is_last = True
            return (
                f"lambda x: {spatial.pad(site, Code('x'), Code(widths), Code(repr(mode)), value)}"
            )

        FUNCTIONS.add(f"nn.{name}Pad{n}d")

    for name, mode in {"Reflection": "reflect", "Replication": "replicate"}.items():
        padder(name, mode)
    padder("Zero", "constant")
    padder("Constant", "constant")

    @rule(f"nn.Conv{n}d", LAST)
    def conv(
        site: Site,
        in_channels: Code,
        out_channels: Code,
        kernel_size: Code,
        stride: Code = default(1),
        padding: Code = default(0),
        dilation: Code = default(1),
        groups: Code = default(1),
        bias: Code = TRUE,
        padding_mode: Code = default("zeros"),
    ) -> str:
        if isinstance(padding.literal, str):
            padding = Code(padding.upper())
        if padding_mode.literal != "zeros" and set(padding_mode.values) != {"zeros"}:
            padding_mode.only("reflect", "circular")
            made = [vars(each.instance) for each in layers_in(site.results) if each.instance]
            spans = [zip(m["padding"], m["dilation"], m["kernel_size"], strict=True) for m in made]
            if any(2 * p != d * (k - 1) for span in spans for p, d, k in span):
                raise Refused(f"NNX pads by {padding_mode} only to keep the size. Use F.pad")
            padding = Code(padding_mode.upper())
        elif padding_mode.literal != "zeros":
            padding = Code(
                f'{padding:?} if {padding_mode:+} == "zeros" else {padding_mode:.}.upper()'
            )
        return call(
            site.helper("Conv"),
            in_channels,
            out_channels,
            window(kernel_size, n),
            stride.unless(1),
            padding=padding.unless(0),
            kernel_dilation=dilation.unless(1),
            groups=groups.unless(1),
            use_bias=bias.unless(True),
            rngs=site.rngs(),
        )

    @rule(f"nn.ConvTranspose{n}d", LAST)
    def transposed(
        site: Site,
        in_channels: Code,
        out_channels: Code,
        kernel_size: Code,
        stride: Code = default(1),
        padding: Code = default(0),
        output_padding: Code = default(0),
        groups: Code = default(1),
        bias: Code = TRUE,
        dilation: Code = default(1),
    ) -> str:
        groups.only(1)
        # NNX pads the input, where PyTorch crops the output.
        pairs = []
        settings = (per_axis(each, n) for each in (kernel_size, dilation, padding, output_padding))
        for k, d, p, extra in zip(*settings, strict=True):
            reach = f"{k:+} - 1" if d.literal == 1 else f"{d:*} * ({k:+} - 1)"
            low = computed(reach if p.literal == 0 else f"{reach} - {p:*}")
            pairs.append(
                f"({low}, {low if extra.literal == 0 else computed(f'{low} + {extra:*}')})"
            )
        return call(
            site.helper("ConvTranspose"),
            in_channels,
            out_channels,
            window(kernel_size, n),
            window(stride, n),
            padding=f"[{pairs[0]}] * {n}" if n > 1 and len(set(pairs)) == 1 else as_tuple(pairs),
            kernel_dilation=None if dilation.literal == 1 else window(dilation, n),
            use_bias=bias.unless(True),
            rngs=site.rngs(),
        )

    @rule(f"nn.BatchNorm{n}d nn.SyncBatchNorm" if n == 2 else f"nn.BatchNorm{n}d", LAST)
    def batch_norm(
        site: Site,
        num_features: Code,
        eps: Code = default(1e-5),
        momentum: Code = default(0.1),
        affine: Code = TRUE,
        track_running_stats: Code = TRUE,
    ) -> str:
        track_running_stats.only(True)
        if momentum.is_none or has(momentum.values, type(None)):
            momentum.refuse()
        kept = computed(f"1 - {momentum:*}").unless(0.9)
        options = {"epsilon": eps.unless(1e-5), "momentum": kept, **_affine(affine)}
        return call(site.helper("BatchNorm"), num_features, **options, rngs=site.rngs())

    @rule(f"nn.InstanceNorm{n}d", LAST)
    def instance_norm(
        site: Site,
        num_features: Code,
        eps: Code = default(1e-5),
        momentum: Code = default(0.1),
        affine: Code = FALSE,
        track_running_stats: Code = FALSE,
    ) -> str:
        track_running_stats.only(False)
        options = {"epsilon": eps.unless(1e-5), **_affine(affine)}
        return call(site.helper("InstanceNorm"), num_features, **options, rngs=site.rngs())

    @rule(f"nn.Dropout{n}d", LAST)
    def channels(site: Site, p: Code = default(0.5), inplace: Code = FALSE) -> str:
        axes = repr(tuple(range(1, n + 1)))
        return call("nnx.Dropout", p, broadcast_dims=axes, rngs=site.rngs())


for _count in (1, 2, 3):
    _for_rank(_count)


@rule("nn.Parameter")
def _parameter(site: Site, data: Code, requires_grad: Code = TRUE) -> str:
    if requires_grad.literal in (True, False):
        return call("nnx.Param" if requires_grad.literal else "nnx.Variable", data)
    return call(f"(nnx.Param if {requires_grad:?} else nnx.Variable)", data)


@rule("nn.Buffer")
def _buffer(site: Site, data: Code, *, persistent: Code = TRUE) -> str:
    return call("nnx.data" if persistent.is_off else "nnx.Variable", data)


def _recurrent(name: str) -> None:
    @rule(f"nn.{name}")
    def write(
        site: Site,
        input_size: Code,
        hidden_size: Code,
        num_layers: Code = default(1),
        bias: Code = TRUE,
        batch_first: Code = FALSE,
        dropout: Code = default(0.0),
        bidirectional: Code = FALSE,
    ) -> str:
        bias.only(True)
        return call(
            site.helper(name),
            input_size,
            hidden_size,
            num_layers=num_layers.unless(1),
            batch_first=batch_first.unless(False),
            dropout=dropout.unless(0),
            bidirectional=bidirectional.unless(False),
            rngs=site.rngs(),
        )

    @rule(f"nn.{name}Cell")
    def cell(site: Site, input_size: Code, hidden_size: Code, bias: Code = TRUE) -> str:
        bias.only(True)
        return call(site.helper(f"{name}Cell"), input_size, hidden_size, rngs=site.rngs())


for _name in ("LSTM", "GRU", "RNN"):
    _recurrent(_name)

# Helpers of the same name take PyTorch's arguments, so the call keeps its text.
KEPT = {
    f"nn.{name}"
    for name in [
        "MultiheadAttention",
        "TransformerEncoderLayer",
        "TransformerDecoderLayer",
        "TransformerEncoder",
        "TransformerDecoder",
        "Transformer",
    ]
}
