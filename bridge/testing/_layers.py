"""Each stock layer in each framework, with its defaults and with the settings that differ."""

from __future__ import annotations

from collections.abc import Callable
from types import ModuleType
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

import bridge
from bridge._core.types import NativeModel, PyTree, Shape
from bridge.testing._assertions import assert_close
from bridge.testing._specimen import normal, randomised

Setting = bool | float | str
Settings = dict[str, Any]  # Keywords for a layer's constructor, by Flax's names.
_CHANNELS_FIRST = ("equinox", "torch")


class Layer(NamedTuple):
    """A layer kind.

    Attributes:
        shape: Of its input, batched and channels last.
        defaults: Where frameworks differ: each setting's value and spelling, by framework.
        channels_first: Whether Equinox and PyTorch take the channels first.
    """

    shape: Shape
    defaults: dict[str, dict[str, Setting]] = {}  # noqa: RUF012
    channels_first: bool = False


def _by_framework(
    haiku: Setting, flax: Setting, equinox: Setting, torch: Setting
) -> dict[str, Setting]:
    return {"haiku": haiku, "linen": flax, "nnx": flax, "equinox": equinox, "torch": torch}


_IMAGE, _SEQUENCE = (2, 6, 6, 4), (2, 3, 4)
_PADDING = {"padding": _by_framework("SAME", "SAME", 0, 0)}
_EPSILON = {"epsilon": _by_framework(1e-5, 1e-6, 1e-5, 1e-5)}
LAYERS = {
    "Linear": Layer((2, 4)),
    "Conv 1d": Layer((2, 6, 4), _PADDING, True),
    "Conv 2d, grouped": Layer(_IMAGE, _PADDING, True),
    "Conv 3d": Layer((2, 4, 4, 4, 4), _PADDING, True),
    "Depthwise": Layer(_IMAGE, _PADDING, True),
    "ConvTranspose": Layer(_IMAGE, _PADDING, True),
    "Embedding": Layer((2,)),
    "LayerNorm": Layer((2, 4), _EPSILON),
    "RMSNorm": Layer(
        (2, 4),
        {
            "epsilon": _by_framework(1e-5, 1e-6, 1e-5, 2**-23),
            "use_bias": _by_framework(False, False, True, False),
        },
    ),
    "GroupNorm": Layer(_IMAGE, _EPSILON, True),
    "BatchNorm": Layer(_IMAGE, {}, True),
    "Max pool": Layer(_IMAGE, {}, True),
    "Average pool": Layer(
        _IMAGE, {"count_include_pad": _by_framework(False, True, True, True)}, True
    ),
    "Attention": Layer(_SEQUENCE, {"use_bias": _by_framework(True, True, False, True)}),
    "LSTM": Layer(_SEQUENCE),
    "GRU": Layer(_SEQUENCE),
}
# What each framework has no switch for.
_FIXED = {("Average pool", "haiku"), ("Average pool", "equinox")}
_KERNELS = {"Conv 1d": (3,), "Conv 3d": (3, 3, 3)}
_GROUPS = {"Conv 2d, grouped": 2, "Depthwise": 4}


def _padding(settings: Settings) -> str:
    return "VALID" if settings.get("padding") == 0 else "SAME"


def _haiku(kind: str, s: Settings, x: jax.Array) -> bridge.Model:
    import haiku as hk

    def recur(core: hk.RNNCore, x: jax.Array) -> jax.Array:
        return hk.dynamic_unroll(core, x, core.initial_state(len(x)), time_major=False)[0]

    def forward(x: jax.Array, is_training: bool) -> jax.Array:
        layers: dict[str, Callable[[], jax.Array]] = {
            "Linear": lambda: hk.Linear(4)(x),
            "Depthwise": lambda: hk.DepthwiseConv2D(2, (3, 3), padding=_padding(s))(x),
            "ConvTranspose": lambda: hk.Conv2DTranspose(4, (3, 3), 2, padding=_padding(s))(x),
            "Embedding": lambda: hk.Embed(4, 4)(x),
            "LayerNorm": lambda: hk.LayerNorm(-1, True, True, eps=s["epsilon"])(x),
            "RMSNorm": lambda: hk.RMSNorm(-1, eps=s["epsilon"])(x),
            "GroupNorm": lambda: hk.GroupNorm(2, eps=s["epsilon"])(x),
            "BatchNorm": lambda: hk.BatchNorm(True, True, 0.99)(x, is_training),
            "Max pool": lambda: hk.max_pool(x, (1, 2, 2, 1), (1, 2, 2, 1), "VALID"),
            "Average pool": lambda: hk.avg_pool(x, (1, 3, 3, 1), 1, "SAME"),
            "Attention": lambda: hk.MultiHeadAttention(
                2, 2, w_init=jnp.zeros, with_bias=s["use_bias"]
            )(x, x, x),
            "LSTM": lambda: recur(hk.LSTM(4), x),
            "GRU": lambda: recur(hk.GRU(4), x),
        }
        if kind in layers:
            return layers[kind]()
        return hk.ConvND(
            x.ndim - 2, 4, 3, padding=_padding(s), feature_group_count=_GROUPS.get(kind, 1)
        )(x)

    net = hk.transform_with_state(forward)
    shapes = jax.eval_shape(lambda: net.init(jax.random.key(0), x, True))
    return bridge.view(net, *_drawn(shapes))


def _flax_layer(nn: ModuleType, kind: str, s: Settings, extra: Settings) -> NativeModel:
    """Linen and NNX differ in that NNX also takes the input's size, and `rngs`."""
    size = (4,) if extra else ()
    convolution = {"kernel_size": _KERNELS.get(kind, (3, 3)), "padding": _padding(s), **extra}
    layers: dict[str, Callable[[], NativeModel]] = {
        "Linear": lambda: (nn.Linear if extra else nn.Dense)(*size, 4, **extra),
        "ConvTranspose": lambda: nn.ConvTranspose(*size, 4, strides=(2, 2), **convolution),
        "Embedding": lambda: nn.Embed(4, 4, **extra),
        "LayerNorm": lambda: nn.LayerNorm(*size, epsilon=s["epsilon"], **extra),
        "RMSNorm": lambda: nn.RMSNorm(*size, epsilon=s["epsilon"], **extra),
        "GroupNorm": lambda: nn.GroupNorm(*size, num_groups=2, epsilon=s["epsilon"], **extra),
        "BatchNorm": lambda: nn.BatchNorm(*size, use_running_average=True, **extra),
        "Max pool": lambda: lambda x: nn.max_pool(x, (2, 2), (2, 2)),
        "Average pool": lambda: (
            lambda x: nn.avg_pool(
                x, (3, 3), padding="SAME", count_include_pad=s["count_include_pad"]
            )
        ),
        "Attention": lambda: nn.MultiHeadAttention(
            2, *size, use_bias=s["use_bias"], decode=False, **extra
        ),
        "LSTM": lambda: nn.RNN(nn.OptimizedLSTMCell(*size, 4, **extra), **extra),
        "GRU": lambda: nn.RNN(nn.GRUCell(*size, 4, **extra), **extra),
    }
    if kind in layers:
        return layers[kind]()
    return nn.Conv(
        *size,
        8 if kind == "Depthwise" else 4,
        feature_group_count=_GROUPS.get(kind, 1),
        **convolution,
    )


def _linen(kind: str, s: Settings, x: jax.Array) -> bridge.Model:
    import flax.linen as nn

    layer = _flax_layer(nn, kind, s, {})
    layer = layer if isinstance(layer, nn.Module) else nn.Sequential([layer])
    return bridge.view(layer, _drawn(jax.eval_shape(layer.init, jax.random.key(0), x)))


def _nnx(kind: str, s: Settings, x: jax.Array) -> bridge.Model:
    from flax import nnx

    return bridge.view(randomised(nnx.Sequential(_flax_layer(nnx, kind, s, {"rngs": nnx.Rngs(0)}))))


def _equinox(kind: str, s: Settings, x: jax.Array) -> bridge.Model:
    import equinox as eqx

    nn, key = eqx.nn, jax.random.key(0)

    class Around(eqx.Module):
        layer: Callable[..., PyTree]

        def __call__(self, x: jax.Array) -> jax.Array:
            if kind == "Attention":
                return self.layer(x, x, x)
            zero = jnp.zeros(4)
            start = (zero, zero) if kind == "LSTM" else zero
            states = jax.lax.scan(lambda c, x: (self.layer(x, c),) * 2, start, x)[1]
            return states[0] if kind == "LSTM" else states

    biases: Settings = {
        f"use_{name}_bias": s.get("use_bias") for name in ("query", "key", "value", "output")
    }
    layers: dict[str, Callable[[], eqx.Module]] = {
        "Linear": lambda: nn.Linear(4, 4, key=key),
        "ConvTranspose": lambda: nn.ConvTranspose2d(4, 4, 3, 2, padding=s["padding"], key=key),
        "Embedding": lambda: nn.Embedding(4, 4, key=key),
        "LayerNorm": lambda: nn.LayerNorm(4, s["epsilon"]),
        "RMSNorm": lambda: nn.RMSNorm(4, s["epsilon"], use_bias=s["use_bias"]),
        "GroupNorm": lambda: nn.GroupNorm(2, 4, s["epsilon"]),
        "BatchNorm": lambda: nn.BatchNorm(4, "batch", mode="batch"),
        "Max pool": lambda: nn.MaxPool2d(2, 2),
        "Average pool": lambda: nn.AvgPool2d(3, 1, 1),
        "Attention": lambda: Around(nn.MultiheadAttention(2, 4, key=key, **biases)),
        "LSTM": lambda: Around(nn.LSTMCell(4, 4, key=key)),
        "GRU": lambda: Around(nn.GRUCell(4, 4, key=key)),
    }

    def convolution() -> eqx.Module:
        width = 8 if kind == "Depthwise" else 4
        return nn.Conv(
            x.ndim - 2, 4, width, 3, padding=s["padding"], groups=_GROUPS.get(kind, 1), key=key
        )

    native = randomised(nn.make_with_state(layers.get(kind, convolution))())
    return bridge.view(*native if kind == "BatchNorm" else native[:1], batched=True)


def _torch(kind: str, s: Settings, x: jax.Array) -> bridge.Model:
    from torch import Tensor, nn

    class Around(nn.Module):
        def __init__(self, layer: nn.Module, call: Callable[[nn.Module, Tensor], Tensor]) -> None:
            super().__init__()
            self.layer, self.call = layer, call

        def forward(self, x: Tensor) -> Tensor:
            return self.call(self.layer, x)

    end = -1 if _padding(s) == "SAME" else None
    layers: dict[str, Callable[[], nn.Module]] = {
        "Linear": lambda: nn.Linear(4, 4),
        "ConvTranspose": lambda: Around(
            nn.ConvTranspose2d(4, 4, 3, 2), lambda f, x: f(x)[..., :end, :end]
        ),
        "Embedding": lambda: nn.Embedding(4, 4),
        "LayerNorm": lambda: nn.LayerNorm(4, s["epsilon"]),
        "RMSNorm": lambda: nn.RMSNorm(4, s["epsilon"]),
        "GroupNorm": lambda: nn.GroupNorm(2, 4, s["epsilon"]),
        "BatchNorm": lambda: nn.BatchNorm2d(4),
        "Max pool": lambda: nn.MaxPool2d(2),
        "Average pool": lambda: nn.AvgPool2d(3, 1, 1, count_include_pad=s["count_include_pad"]),
        "Attention": lambda: Around(
            nn.MultiheadAttention(4, 2, bias=s["use_bias"], batch_first=True),
            lambda f, x: f(x, x, x)[0],
        ),
        "LSTM": lambda: Around(nn.LSTM(4, 4, batch_first=True), lambda f, x: f(x)[0]),
        "GRU": lambda: Around(nn.GRU(4, 4, batch_first=True), lambda f, x: f(x)[0]),
    }

    def convolution() -> nn.Module:
        layer = getattr(nn, f"Conv{x.ndim - 2}d")
        width = 8 if kind == "Depthwise" else 4
        return layer(4, width, 3, padding=_padding(s).lower(), groups=_GROUPS.get(kind, 1))

    model = bridge.view(layers.get(kind, convolution)())
    return _drawn(jax.eval_shape(lambda: model))


def _drawn(shapes: PyTree) -> PyTree:
    return randomised(jax.tree.map(lambda spec: np.zeros(spec.shape, spec.dtype), shapes))


BUILDERS = {"haiku": _haiku, "linen": _linen, "nnx": _nnx, "equinox": _equinox, "torch": _torch}


def _evaluated(model: bridge.Model, x: jax.Array) -> jax.Array:
    return model(x, key=jax.random.key(0))


def _attempt(kind: str, sides: list[tuple[str, Settings]]) -> tuple[str | None, bool]:
    """Why the port fails, if it does, and whether it warns that the functions differ."""
    layer = LAYERS[kind]

    def inputs(seed: int) -> list[jax.Array]:
        x = jnp.array([seed, 3]) if kind == "Embedding" else normal(seed, *layer.shape)
        return [
            jnp.moveaxis(x, -1, 1) if name in _CHANNELS_FIRST and layer.channels_first else x
            for name, _ in sides
        ]

    example = inputs(0)
    source, target = (
        BUILDERS[name](kind, s, x) for (name, s), x in zip(sides, example, strict=True)
    )
    try:
        ported = bridge.port(source, target, example[0], target_args=(example[1],))
    except bridge.PortError as error:
        # A layer of ours that cannot even run must fail the matrix, and not count as a refusal.
        for model, x in zip((source, target), example, strict=True):
            jax.eval_shape(_evaluated, model.eval(), x)
        assert error.report.first_divergence is not None
        return error.report.first_divergence.cause, False
    results = [
        jax.jit(_evaluated)(m.eval(), x)
        for m, x in zip((source, ported.model), inputs(1), strict=True)
    ]
    results = [
        jnp.moveaxis(y, 1, -1) if name in _CHANNELS_FIRST and layer.channels_first else y
        for y, (name, _) in zip(results, sides, strict=True)
    ]
    assert_close(results[1], results[0], 1e-3)
    return None, any(warning.startswith("another") for warning in ported.report.warnings)


def cell(kind: str, source: str, target: str) -> str:
    """What porting one layer gives: with each framework's defaults, else with settings changed."""
    defaults = LAYERS[kind].defaults
    theirs, ours = (
        {name: values[side] for name, values in defaults.items()} for side in (source, target)
    )
    cause, differs = _attempt(kind, [(source, theirs), (target, ours)])
    if cause is None and not differs:
        return "ports"
    unlike = [
        name for name in theirs if theirs[name] != ours[name] and (kind, target) not in _FIXED
    ]
    changes = [[name] for name in unlike]
    if len(unlike) > 1:
        changes.append(unlike)
    for changed in changes:
        cause, differs = _attempt(
            kind, [(source, theirs), (target, {**ours, **{n: theirs[n] for n in changed}})]
        )
        if cause is None and not differs:
            shown = {
                "padding": _padding(theirs),
                **{n: v for n, v in theirs.items() if n != "padding"},
            }
            return "ports with " + ", ".join(f"{name}={shown[name]}" for name in changed)
    return f"cannot: {(cause or 'a setting differs').split('. ')[0]}"
