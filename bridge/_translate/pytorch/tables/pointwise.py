"""Operators that work on each element, and casts."""

# ruff: noqa: B008  (A default is only read.)
from __future__ import annotations

import torch

from bridge._translate.pytorch.code import FALSE, NONE, TRUE, Code, Refused, call, default
from bridge._translate.pytorch.kinds import Array, has
from bridge._translate.pytorch.rules import Layout, Site, rule

POINTWISE = Layout.POINTWISE
DTYPES = {
    **{getattr(torch, n): f"jnp.{n}" for n in ("float16", "bfloat16", "float32", "float64")},
    **{getattr(torch, n): f"jnp.{n}" for n in ("int8", "uint8", "int16", "int32", "complex64")},
    torch.int64: "jnp.int32",
    torch.bool: "jnp.bool_",
}
_SAME_NAME = """abs exp exp2 expm1 log log2 log10 log1p sqrt square sin cos tan sinh cosh tanh asin
acos atan asinh acosh atanh floor ceil round trunc sign reciprocal isnan isinf isfinite logical_not
bitwise_not sinc conj angle negative"""
_UNARY = {
    **{name: f"jnp.{name}" for name in _SAME_NAME.split()},
    **{name: f"nnx.{name}" for name in ["relu", "sigmoid", "silu", "selu"]},
    "neg": "jnp.negative",
    "rsqrt": "jax.lax.rsqrt",
    "erf": "jax.lax.erf",
    "erfc": "jax.lax.erfc",
    "erfinv": "jax.lax.erf_inv",
    "logit": "jax.scipy.special.logit",
    "lgamma": "jax.lax.lgamma",
    "expit": "nnx.sigmoid",
    "relu6": "jax.nn.relu6",
    "mish": "jax.nn.mish",
    "hardswish": "nnx.hard_swish",
    "hardsigmoid": "nnx.hard_sigmoid",
    "logsigmoid": "nnx.log_sigmoid",
    "log_sigmoid": "nnx.log_sigmoid",
    "softsign": "nnx.soft_sign",
    "detach": "jax.lax.stop_gradient",
}
_BINARY = """maximum minimum atan2 logical_and logical_or logical_xor bitwise_and bitwise_or
bitwise_xor remainder fmod floor_divide logaddexp hypot"""
_COMPARISONS = {"eq": "==", "ne": "!=", "lt": "<", "le": "<=", "gt": ">", "ge": ">="}
_CASTS = {"float": "float32", "half": "float16", "bfloat16": "bfloat16", "double": "float64"}
_CASTS |= {"long": "int32", "int": "int32", "bool": "bool_", "byte": "uint8"}


def _one(name: str, function: str) -> None:
    rule(name, POINTWISE)(lambda site, input, inplace=False: call(function, input))


def _two(name: str, template: str) -> None:
    rule(name, POINTWISE)(lambda site, input, other: template.format(input, other))


def _cast(name: str, dtype: str) -> None:
    rule(f"Tensor.{name}", POINTWISE)(lambda site, input: f"{input:.}.astype(jnp.{dtype})")


for _name, _text in _UNARY.items():
    _one(_name, _text)
for _name in _BINARY.split():
    _two(_name, f"jnp.{_name}({{}}, {{}})")
for _name, _text in _COMPARISONS.items():
    _two(_name, f"{{:+}} {_text} {{:+}}")
for _name, _text in _CASTS.items():
    _cast(_name, _text)
_two("mul multiply", "{:*} * {:/}")
_two("isclose", "jnp.isclose({}, {})")
_two("xlogy", "jax.scipy.special.xlogy({}, {})")
_two("true_divide", "{:*} / {:/}")
_two("type_as", "{:.}.astype({:.}.dtype)")
_two("torch.complex", "jax.lax.complex({}, {})")
_two("polar", "{:*} * jnp.exp(1j * {:/})")


@rule("contiguous clone cpu cuda requires_grad_", POINTWISE)
def _same(site: Site, input: Code, option: Code = NONE) -> str:
    return input


@rule("add", POINTWISE)
def _add(site: Site, input: Code, other: Code, *, alpha: Code = default(1)) -> str:
    return f"{input:+} + {other:*}" if alpha.literal == 1 else f"{input:+} + {alpha:*} * {other:/}"


@rule("sub subtract", POINTWISE)
def _sub(site: Site, input: Code, other: Code, *, alpha: Code = default(1)) -> str:
    return f"{input:+} - {other:*}" if alpha.literal == 1 else f"{input:+} - {alpha:*} * {other:/}"


@rule("div divide", POINTWISE)
def _div(site: Site, input: Code, other: Code, *, rounding_mode: Code = NONE) -> str:
    if rounding_mode.constant == "trunc":
        return f"jnp.trunc({input:*} / {other:/}).astype(jnp.result_type({input}, {other}))"
    return f"{input:*} {'/' if rounding_mode.is_none else '//'} {other:/}"


@rule("pow", POINTWISE)
def _pow(site: Site, input: Code, exponent: Code) -> str:
    return f"{input:.} ** {exponent:/}"


@rule("addcmul", POINTWISE)
def _addcmul(
    site: Site, input: Code, tensor1: Code, tensor2: Code, *, value: Code = default(1)
) -> str:
    factor = "" if value.literal == 1 else f"{value:*} * "
    return f"{input:+} + {factor}{tensor1:/} * {tensor2:/}"


@rule("lerp", POINTWISE)
def _lerp(site: Site, input: Code, end: Code, weight: Code) -> str:
    input = site.once(input)
    return f"{input:+} + {weight:*} * ({end:+} - {input:*})"


@rule("clamp clip", POINTWISE)
def _clamp(site: Site, input: Code, min: Code = NONE, max: Code = NONE) -> str:
    return call("jnp.clip", input, min=min.unless(None), max=max.unless(None))


rule("clamp_min", POINTWISE)(lambda site, input, min: call("jnp.clip", input, min=min))
rule("clamp_max", POINTWISE)(lambda site, input, max: call("jnp.clip", input, max=max))
rule("nan_to_num", POINTWISE)(lambda site, input, nan=0.0: call("jnp.nan_to_num", input, nan=nan))


@rule("masked_fill", POINTWISE)
def _masked_fill(site: Site, input: Code, mask: Code, value: Code) -> str:
    return call("jnp.where", mask, value, input)


@rule("torch.where", POINTWISE)
def _where(site: Site, condition: Code, input: Code, other: Code) -> str:
    return call("jnp.where", condition, input, other)


@rule("Tensor.where", POINTWISE)
def _where_method(site: Site, input: Code, condition: Code, other: Code) -> str:
    return call("jnp.where", condition, input, other)


@rule("Tensor.to Tensor.type", POINTWISE)
def _to(site: Site, input: Code, *targets: Code, dtype: Code = NONE, copy: Code = FALSE) -> str:
    for target in targets:
        if has(target.values, Array):
            dtype = Code(f"{target:.}.dtype")
        elif has(target.values, torch.dtype) or target.startswith("jnp.") or "dtype" in target:
            dtype = target
        elif not (target.values or target.is_none or "device" in target):
            raise Refused("it is not known whether this is a type. Write `dtype=` or `device=`")
    return input if dtype.is_none else f"{input:.}.astype({dtype})"


@rule("gelu", POINTWISE)
def _gelu(site: Site, input: Code, approximate: Code = default("none")) -> str:
    is_tanh = {"none": "False", "tanh": "True"}.get(approximate.literal)
    return call("nnx.gelu", input, approximate=is_tanh or f'{approximate:+} == "tanh"')


@rule("leaky_relu", POINTWISE)
def _leaky_relu(
    site: Site, input: Code, negative_slope: Code = default(0.01), inplace: Code = FALSE
) -> str:
    return call("nnx.leaky_relu", input, negative_slope=negative_slope.unless(0.01))


@rule("elu", POINTWISE)
def _elu(site: Site, input: Code, alpha: Code = default(1.0), inplace: Code = FALSE) -> str:
    return call("nnx.elu", input, alpha=alpha.unless(1.0))


@rule("celu", POINTWISE)
def _celu(site: Site, input: Code, alpha: Code = default(1.0), inplace: Code = FALSE) -> str:
    return call("nnx.celu", input, alpha=alpha.unless(1.0))


@rule("hardtanh", POINTWISE)
def _hardtanh(
    site: Site,
    input: Code,
    min_val: Code = default(-1.0),
    max_val: Code = default(1.0),
    inplace: Code = FALSE,
) -> str:
    return call("jnp.clip", input, min=min_val, max=max_val)


@rule("threshold", POINTWISE)
def _threshold(site: Site, input: Code, threshold: Code, value: Code, inplace: Code = FALSE) -> str:
    input = site.once(input)
    return f"jnp.where({input:+} > {threshold:+}, {input}, {value})"


@rule("softplus", POINTWISE)
def _softplus(
    site: Site, input: Code, beta: Code = default(1.0), threshold: Code = default(20.0)
) -> str:
    threshold.only(20)  # From there on, float32 cannot tell softplus from the identity.
    if beta.literal == 1:
        return call("nnx.softplus", input)
    return f"nnx.softplus({beta:*} * {input:/}) / {beta:/}"


@rule("dropout", POINTWISE)
def dropout(
    site: Site,
    input: Code,
    p: Code = default(0.5),
    training: Code = TRUE,
    inplace: Code = FALSE,
    *,
    broadcast_dims: Code = NONE,
) -> str:
    if training.is_off:
        return input
    is_off = training[4:] if training.startswith("not ") and " " not in training[4:] else None
    layer = call(
        "nnx.Dropout",
        p,
        broadcast_dims=broadcast_dims.unless(None),
        deterministic=None if training.literal is True else is_off or f"not {training:+}",
    )
    return call(layer, input, rngs=site.rngs())
