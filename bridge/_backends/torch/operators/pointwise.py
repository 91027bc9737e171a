"""Operators that work on each element alone."""

from __future__ import annotations

import math

import jax
import jax.numpy as jnp
import numpy as np
import torch
from jax import lax
from jax.scipy import special

from bridge._backends.torch.operators.table import (
    Array,
    Lowering,
    Site,
    cast,
    lowers,
    with_derivative,
    working_type,
)
from bridge._backends.torch.schemas import Argument
from bridge._backends.torch.tensors import jax_type
from bridge._core.types import Number


def _promoted(names: str, function: Lowering, operands: int = 1) -> None:
    """The first `operands` arguments are brought to the result's type; the rest are settings."""

    @lowers(names)
    def lowering(site: Site, *args: Argument, **kwargs: Argument) -> Array:
        values = [None if x is None else site.widened(x) for x in args[:operands]]
        return function(*values, *args[operands:], **kwargs)


def _is_float(x: Array) -> bool:
    return bool(jnp.issubdtype(x.dtype, jnp.floating))


def _rounding(function: Lowering) -> Lowering:
    return lambda x: function(x) if _is_float(x) else x


def _times(x: Array, factor: Array | Number) -> Array:
    return x if isinstance(factor, Number) and factor == 1 else x * cast(factor, x.dtype)


def _divide(a: Array, b: Array, rounding_mode: str | None = None) -> Array:
    if rounding_mode == "floor":
        if _is_float(a):  # JAX's own gives NaN for a divisor of zero.
            return lax.stop_gradient(jnp.where(b == 0, jnp.divide(a, b), jnp.floor_divide(a, b)))
        return jnp.floor_divide(a, b)
    if rounding_mode is None:
        return jnp.divide(a, b)
    return jnp.trunc(jnp.divide(a, b)) if _is_float(a) else lax.div(*jnp.broadcast_arrays(a, b))


def _clamp(x: Array, low: Array | None, high: Array | None) -> Array:
    def inclusive(x: Array, low: Array | None, high: Array | None) -> Array:
        x = x if low is None else jnp.where((x < low) | jnp.isnan(low), low, x)
        return x if high is None else jnp.where((x > high) | jnp.isnan(high), high, x)

    return (with_derivative(jnp.clip, inclusive) if _is_float(x) else jnp.clip)(x, low, high)


def _hardtanh(x: Array, low: Array, high: Array) -> Array:
    def exclusive(x: Array, low: Array, high: Array) -> Array:
        return jnp.where(x <= low, low, jnp.where(x >= high, high, x))

    return (with_derivative(jnp.clip, exclusive) if _is_float(x) else jnp.clip)(x, low, high)


def _hardsigmoid(x: Array) -> Array:
    return _hardtanh(x + 3, cast(0, x.dtype), cast(6, x.dtype)) / 6


def _elu(x: Array, alpha: float, scale: float, input_scale: float) -> Array:
    negative = jnp.expm1(_times(jnp.where(x > 0, 0, x), input_scale))
    return _times(jnp.where(x > 0, x, _times(negative, alpha)), scale)


def _softplus(x: Array, beta: float, threshold: float) -> Array:
    soft = _times(jax.nn.softplus(_times(x, beta)), 1 / beta)
    # Past this threshold the two branches are one float, so the usual spelling is exact.
    is_seamless = threshold >= -math.log(jnp.finfo(x.dtype).eps)
    return soft if is_seamless else jnp.where(x * beta > threshold, x, soft)


def _round(x: Array, decimals: int = 0) -> Array:
    return jnp.round(x, decimals) if _is_float(x) else x


def _sign(x: Array) -> Array:
    if x.dtype == bool:
        return x
    return jnp.where(jnp.isnan(x), 0, jnp.sign(x)) if _is_float(x) else jnp.sign(x)


# What JAX has under the same name.
_SAME_UNARY = (
    "acos acosh asin asinh atan atanh cos cosh exp exp2 expm1 log log10 log1p log2 reciprocal sin "
    "sinh sqrt square tan tanh"
)
_SAME_BINARY = "atan2 copysign fmax fmin fmod gcd hypot lcm logaddexp nextafter remainder"
_UNARY: dict[str, Lowering] = {
    **{name: getattr(jnp, name) for name in _SAME_UNARY.split()},
    **{name: _rounding(getattr(jnp, name)) for name in ("ceil", "floor", "trunc")},
    "neg": jnp.negative,
    "rsqrt": lax.rsqrt,
    "sign sgn": _sign,
    "round": _round,
    "bitwise_not": jnp.invert,
    "erf": lax.erf,
    "erfc": lax.erfc,
    "erfinv": lax.erf_inv,
    "lgamma": lax.lgamma,
    "digamma": lax.digamma,
    "i0": special.i0,
    "special_i0e": special.i0e,
    "special_i1": special.i1,
    "special_i1e": special.i1e,
    "special_ndtri": special.ndtri,
    "_conj conj_physical _conj_physical": jnp.conj,
    "sigmoid": jax.nn.sigmoid,
    "log_sigmoid": jax.nn.log_sigmoid,
    "relu": jax.nn.relu,
    "relu6": lambda x: _hardtanh(x, cast(0, x.dtype), cast(6, x.dtype)),
    "leaky_relu": lambda x, slope: jnp.where(x > 0, x, slope * x),
    "gelu": lambda x, approximate: jax.nn.gelu(x, approximate == "tanh"),
    "silu": jax.nn.silu,
    "mish": jax.nn.mish,
    "elu": _elu,
    "softplus": _softplus,
    "hardsigmoid": _hardsigmoid,
    "hardswish": lambda x: x * _hardsigmoid(x),
}
_BINARY: dict[str, Lowering] = {
    **{name: getattr(jnp, name) for name in _SAME_BINARY.split()},
    "add": lambda a, b, alpha: jnp.add(a, _times(b, alpha)),
    "sub": lambda a, b, alpha: jnp.subtract(a, _times(b, alpha)),
    "rsub": lambda a, b, alpha: jnp.subtract(b, _times(a, alpha)),
    "mul": jnp.multiply,
    "div true_divide": _divide,
    "floor_divide": lambda a, b: _divide(a, b, "floor"),
    "maximum max.other": jnp.maximum,
    "minimum min.other": jnp.minimum,
    "clamp_min": lambda x, low: _clamp(x, low, None),
    "clamp_max": lambda x, high: _clamp(x, None, high),
    "bitwise_and __and__": jnp.bitwise_and,
    "bitwise_or __or__": jnp.bitwise_or,
    "bitwise_xor __xor__": jnp.bitwise_xor,
    "bitwise_left_shift __lshift__": jnp.left_shift,
    "bitwise_right_shift __rshift__": jnp.right_shift,
    "logical_and": jnp.logical_and,
    "logical_or": jnp.logical_or,
    "logical_xor": jnp.logical_xor,
    "igamma": special.gammainc,
    "igammac": special.gammaincc,
    "xlogy": special.xlogy,
}
for _names, _function in _UNARY.items():
    _promoted(_names, _function)
for _names, _function in _BINARY.items():
    _promoted(_names, _function, 2)
_promoted("logical_not", jnp.logical_not)
_promoted("clamp clip", _clamp, 3)
_promoted("hardtanh", _hardtanh, 3)


def _as_given(names: str, function: Lowering) -> None:
    lowers(names)(lambda site, *args: function(*args))


for _name in ("isnan", "isinf", "isfinite", "signbit", "real", "imag", "angle"):
    _as_given(_name, getattr(jnp, _name))
_as_given("complex", lambda real, imaginary: lax.complex(*jnp.broadcast_arrays(real, imaginary)))
_as_given("polar", lambda r, angle: lax.complex(r * jnp.cos(angle), r * jnp.sin(angle)))


def _comparison(name: str, function: Lowering) -> None:
    @lowers(name)
    def lowering(site: Site, a: Array, b: Array | Number) -> Array:
        # A traced Python number promotes as any other of its kind.
        kinds: dict[type, Number] = {torch.SymInt: 0, torch.SymFloat: 0.0, torch.SymBool: False}
        likes: list[Argument] = [kinds.get(type(x), x) for x in site.likes]
        dtype = jax_type(torch.result_type(*likes))
        return function(cast(a, dtype), cast(b, dtype))


for _name, _function in {
    "eq": jnp.equal,
    "ne": jnp.not_equal,
    "lt": jnp.less,
    "le": jnp.less_equal,
    "gt": jnp.greater,
    "ge": jnp.greater_equal,
}.items():
    _comparison(_name, _function)


@lowers("abs")
def _abs(site: Site, x: Array) -> Array:
    if not _is_float(x):
        return jnp.abs(x)
    return with_derivative(jnp.abs, lambda x: jnp.where(x == 0, 0, jnp.abs(x)))(x)


@lowers("pow")
def _pow(site: Site, base: Array | Number, exponent: Array | Number) -> Array:
    base = site.widened(base)
    if isinstance(exponent, int | float) and float(exponent).is_integer() and abs(exponent) < 64:
        return base if base.dtype == bool and exponent else jnp.power(base, int(exponent))
    if isinstance(exponent, float) and abs(exponent) == 0.5:
        return jnp.sqrt(base) if exponent > 0 else lax.rsqrt(base)
    exponent = site.widened(exponent)
    if np.dtype(site.dtype).kind not in "iu":
        return jnp.power(base, exponent)
    # JAX reads only six bits of an integer exponent.
    result, square = jnp.ones(site.shape, site.dtype), base
    for bit in range(8 * site.dtype.itemsize - 1):
        result, square = jnp.where((exponent >> bit) & 1, result * square, result), square * square
    return jnp.where((exponent < 0) & (jnp.abs(base) != 1), 0, result)


@lowers("where.self where.ScalarSelf where.ScalarOther where.Scalar")
def _where(site: Site, condition: Array, a: Array | Number, b: Array | Number) -> Array:
    return jnp.where(condition, site.cast(a), site.cast(b))


@lowers("masked_fill")
def _masked_fill(site: Site, x: Array, mask: Array, value: Array | Number) -> Array:
    return jnp.where(mask, site.cast(value), x)


@lowers("prelu _prelu_kernel")
def _prelu(site: Site, x: Array, slope: Array) -> Array:
    if slope.ndim == 1:
        slope = slope.reshape((-1, *[1] * (x.ndim - 2)) if x.ndim else ())
    return jnp.where(x > 0, x, slope * x)


@lowers("glu")
def _glu(site: Site, x: Array, dim: int) -> Array:
    return jax.nn.glu(cast(x, working_type(x.dtype)), dim)
