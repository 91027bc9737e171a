"""Functions that fill a tensor. Each rule returns the new value of its first argument."""

# ruff: noqa: B008  (A default is only read.)
from __future__ import annotations

import math

import torch

from bridge._translate.pytorch.code import NONE, Code, Refused, call, computed, default
from bridge._translate.pytorch.rules import Layout, Site, rule

POINTWISE = Layout.POINTWISE


class Kernel(Code):
    """A weight that is stored with its input and output axes last, unlike PyTorch's."""


def _shape(input: Code) -> str:
    return f"{input:.}.shape"


def _scaled(draw: str, mean: Code, std: Code) -> str:
    draw = draw if std.literal == 1 else f"{std:*} * {draw}"
    return draw if mean.literal == 0 else f"{mean:+} + {draw}"


@rule("init.normal_ Tensor.normal_", POINTWISE)
def _normal(site: Site, input: Code, mean: Code = default(0.0), std: Code = default(1.0)) -> str:
    return _scaled(f"{site.rngs()}.normal({_shape(input)})", mean, std)


@rule("init.trunc_normal_")
def _trunc_normal(
    site: Site,
    input: Code,
    mean: Code = default(0.0),
    std: Code = default(1.0),
    a: Code = default(-2.0),
    b: Code = default(2.0),
) -> str:
    # PyTorch's bounds are values, and JAX's are multiples of the spread.
    gaps = (f"{end:*}" if mean.literal == 0 else f"({end:+} - {mean:*})" for end in (a, b))
    bounds = [computed(f"{gap} / {std:/}") for gap in gaps]
    return _scaled(call(f"{site.rngs()}.truncated_normal", *bounds, _shape(input)), mean, std)


@rule("init.uniform_ Tensor.uniform_", POINTWISE)
def _uniform(site: Site, input: Code, a: Code = default(0.0), b: Code = default(1.0)) -> str:
    return call(f"{site.rngs()}.uniform", _shape(input), minval=a.unless(0), maxval=b.unless(1))


@rule("init.constant_", POINTWISE)
def _constant(site: Site, input: Code, val: Code) -> str:
    return call("jnp.full_like", input, val)


rule("Tensor.fill_", POINTWISE)(lambda site, input, value: call("jnp.full_like", input, value))
rule("init.zeros_ Tensor.zero_", POINTWISE)(lambda site, input: call("jnp.zeros_like", input))
rule("init.ones_", POINTWISE)(lambda site, input: call("jnp.ones_like", input))
rule("init.eye_")(lambda site, input: f"jnp.eye(*{_shape(input)})")


@rule("Tensor.copy_")
def _copy(site: Site, input: Code, src: Code) -> str:
    return f"jnp.broadcast_to({src}, {_shape(input)}).astype({input:.}.dtype)"


@rule("Tensor.fill_diagonal_")
def _fill_diagonal(site: Site, input: Code, fill_value: Code) -> str:
    return call("jnp.fill_diagonal", input, fill_value, inplace="False")


def _variance(site: Site, input: Code, scale: Code, mode: str, distribution: str) -> str:
    axes = {} if isinstance(input, Kernel) else {"in_axis": "1", "out_axis": "0"}
    named = {
        (2, "fan_in"): f"he_{distribution}",
        (1, "fan_avg"): f"glorot_{distribution}",
    }.get((scale.literal, mode.strip("'\"")))
    if named and distribution == "uniform":  # JAX's named normal ones are truncated.
        init = call(f"nnx.initializers.{named}", **axes)
    else:
        init = call("nnx.initializers.variance_scaling", scale, mode, repr(distribution), **axes)
    return f"{init}({site.rngs()}.params(), {_shape(input)})"


def _families(distribution: str) -> None:
    @rule(f"init.xavier_{distribution}_ init.xavier_{distribution}")
    def xavier(site: Site, input: Code, gain: Code = default(1.0)) -> str:
        return _variance(site, input, computed(f"{gain:.} ** 2"), "'fan_avg'", distribution)

    @rule(f"init.kaiming_{distribution}_ init.kaiming_{distribution}")
    def kaiming(
        site: Site,
        input: Code,
        a: Code = default(0),
        mode: Code = default("fan_in"),
        nonlinearity: Code = default("leaky_relu"),
    ) -> str:
        scale = computed(f"{_gain(site, nonlinearity, a)} ** 2")
        if nonlinearity.constant == "leaky_relu":
            scale = computed(f"2 / (1 + {a:.} ** 2)")
        return _variance(site, input, scale, mode, distribution)


_families("normal")
_families("uniform")


@rule("init.orthogonal_")
def _orthogonal(site: Site, input: Code, gain: Code = default(1)) -> str:
    axis = None if isinstance(input, Kernel) else "0"
    init = call("nnx.initializers.orthogonal", gain.unless(1), column_axis=axis)
    return f"{init}({site.rngs()}.params(), {_shape(input)})"


@rule("init.calculate_gain")
def _gain(site: Site, nonlinearity: Code, param: Code = NONE) -> str:
    if nonlinearity.constant == "leaky_relu" and not param.is_none:
        return f"math.sqrt(2 / (1 + {param:.} ** 2))"
    try:
        gain = torch.nn.init.calculate_gain(nonlinearity.constant)
    except ValueError as error:
        raise Refused(str(error)) from None
    return repr(gain if gain != math.sqrt(2) else 2**0.5)


@rule("init._calculate_fan_in_and_fan_out")
def _fans(site: Site, input: Code) -> str:
    axes = (-1, -2) if isinstance(input, Kernel) else (0, 1)
    return f"({', '.join(f'{input:.}.size // {_shape(input)}[{axis}]' for axis in axes)})"
