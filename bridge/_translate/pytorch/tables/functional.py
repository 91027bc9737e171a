"""`torch.nn.functional`, apart from what is pointwise or spatial."""

# ruff: noqa: B008  (A default is only read.)
from __future__ import annotations

from bridge._translate.pytorch.code import FALSE, NONE, Code, call, default
from bridge._translate.pytorch.kinds import Array
from bridge._translate.pytorch.rules import Site, rule


def _may_be_none(code: Code) -> bool:
    return not code.values or None in code.values or not code.endswith("[...]")


def optional(text: str, operator: str, operand: Code, neutral: int) -> str:
    if operand.is_none:
        return text
    if _may_be_none(operand):
        return f"{text} {operator} ({neutral} if {operand:+} is None else {operand})"
    return f"{text} {operator} {operand:/}"


@rule("linear")
def _linear(site: Site, input: Code, weight: Code, bias: Code = NONE) -> str:
    kernel = weight.removesuffix(".T") if weight.endswith(".T") else f"{weight:.}.T"
    return optional(f"{input:*} @ {kernel}", "+", bias, 0)


@rule("F.embedding")
def _embedding(site: Site, input: Code, weight: Code) -> str:
    return f"{weight:.}[{input}]"


def last_axes(normalized_shape: Code) -> str:
    """The axes that a norm of this shape spans."""
    lengths = {len(v.items) for v in normalized_shape.values if hasattr(v, "items")}
    count = len(normalized_shape.items or ()) or max(lengths, default=1)
    return "-1" if count == 1 else repr(tuple(range(-count, 0)))


@rule("layer_norm")
def _layer_norm(
    site: Site,
    input: Code,
    normalized_shape: Code,
    weight: Code = NONE,
    bias: Code = NONE,
    eps: Code = default(1e-5),
) -> str:
    axis = Code(last_axes(normalized_shape)).unless(-1)
    text = call(site.helper("standardize"), input, axis=axis, epsilon=eps.unless(1e-5))
    return optional(optional(text, "*", weight, 1), "+", bias, 0)


@rule("rms_norm")
def _rms_norm(
    site: Site, input: Code, normalized_shape: Code, weight: Code = NONE, eps: Code = NONE
) -> str:
    input = site.once(input)
    square = f"jnp.square({input}).mean({last_axes(normalized_shape)}, keepdims=True)"
    epsilon = eps.unless(None) or f"jnp.finfo({input:.}.dtype).eps"
    return optional(f"{input:*} * jax.lax.rsqrt({square} + {epsilon})", "*", weight, 1)


@rule("scaled_dot_product_attention")
def _attention(
    site: Site,
    query: Code,
    key: Code,
    value: Code,
    attn_mask: Code = NONE,
    dropout_p: Code = default(0.0),
    is_causal: Code = FALSE,
    *,
    scale: Code = NONE,
    enable_gqa: Code = FALSE,
) -> str:
    operands: list[str] = [key, value]
    if not enable_gqa.is_off:
        query, key = site.once(query), site.once(key)
        count = f"{query:.}.shape[-3] // {key:.}.shape[-3]"
        operands = [f"jnp.repeat({each}, {count}, axis=-3)" for each in (key, value)]
    return call(
        site.helper("attention"),
        query,
        *operands,
        mask=attn_mask.unless(None),
        rate=dropout_p.unless(0),
        is_causal=is_causal.unless(False),
        scale=scale.unless(None),
        rngs=None if dropout_p.is_off else site.rngs(),
    )


def _reduced(losses: str, reduction: Code) -> str:
    method = {"none": "", "mean": ".mean()", "sum": ".sum()"}[reduction.constant]
    return f"{Code(losses):.}{method}" if method else losses


def _by_class(name: str, scores: str) -> None:
    @rule(name)
    def loss(
        site: Site,
        input: Code,
        target: Code,
        *,
        ignore_index: Code = default(-100),
        reduction: Code = default("mean"),
    ) -> str:
        logs = scores.format(input)
        kinds = [each.dtype for each in target.values if isinstance(each, Array) and each.dtype]
        if any(kind.is_floating_point for kind in kinds):
            return _reduced(f"-({target:*} * {logs}).sum(axis=1)", reduction)
        target = site.once(target, "labels")
        picked = f"jnp.take_along_axis({logs}, {target:.}[:, None].clip(0), 1)"
        losses = f"{site.once(Code(picked), 'picked'):.}[:, 0]"
        counted = f"{target:+} != {ignore_index:+}"
        if reduction.constant == "none":
            return f"jnp.where({counted}, -{losses}, 0)"
        return f"-{losses}.{reduction.constant}(where={counted})"


def _by_element(name: str, template: str) -> None:
    @rule(name)
    def loss(site: Site, input: Code, target: Code, *, reduction: Code = default("mean")) -> str:
        if template.count("{0") > 1:
            input, target = site.once(input), site.once(target)
        return _reduced(template.format(input, target), reduction)


@rule("smooth_l1_loss")
def _smooth_l1_loss(
    site: Site,
    input: Code,
    target: Code,
    *,
    reduction: Code = default("mean"),
    beta: Code = default(1.0),
) -> str:
    return _reduced(call(site.helper("smooth_l1"), f"{input:+} - {target:*}", beta), reduction)


_by_class("cross_entropy", "nnx.log_softmax({}, axis=1)")
_by_class("nll_loss", "{}")
_by_element("mse_loss", "jnp.square({0:+} - {1:*})")
_by_element("l1_loss", "jnp.abs({0:+} - {1:*})")
_by_element("binary_cross_entropy_with_logits", "nnx.softplus({0}) - {1:*} * {0:/}")
_by_element(
    "binary_cross_entropy",
    "-{1:/} * jnp.log({0}).clip(-100) - (1 - {1:*}) * jnp.log1p(-{0:/}).clip(-100)",
)
