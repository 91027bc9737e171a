"""Functions on images and signals. They are given their input with its channels last."""

# ruff: noqa: B008  (A default is only read.)
from __future__ import annotations

from bridge._translate.pytorch.code import (
    FALSE,
    NONE,
    TRUE,
    Code,
    Refused,
    as_tuple,
    call,
    default,
    per_axis,
    window,
)
from bridge._translate.pytorch.kinds import has
from bridge._translate.pytorch.rules import Layout, Site, rule
from bridge._translate.pytorch.tables.functional import optional
from bridge._translate.pytorch.tables.pointwise import dropout

LAST = Layout.LAST


def _pairs(padding: Code, count: int) -> str:
    return as_tuple([f"({each}, {each})" for each in per_axis(padding, count)])


def _axes(count: int) -> str:
    return "1" if count == 1 else repr(tuple(range(1, count + 1)))


def _for_rank(n: int) -> None:
    def pool(kernel_size: Code, stride: Code, padding: Code) -> dict[str, str | None]:
        return {
            "window_shape": window(kernel_size, n),
            "strides": window(kernel_size if stride.is_none else stride, n),
            "padding": None if padding.literal == 0 else _pairs(padding, n),
        }

    @rule(f"max_pool{n}d", LAST)
    def max_pool(
        site: Site,
        input: Code,
        kernel_size: Code,
        stride: Code = NONE,
        padding: Code = default(0),
        dilation: Code = default(1),
        ceil_mode: Code = FALSE,
        return_indices: Code = FALSE,
    ) -> str:
        dilation.only(1)
        return_indices.only(False)
        function = "nnx.max_pool" if ceil_mode.is_off else site.helper("max_pool")
        options = pool(kernel_size, stride, padding)
        return call(function, input, **options, ceil_mode=ceil_mode.unless(False))

    @rule(f"avg_pool{n}d", LAST)
    def avg_pool(
        site: Site,
        input: Code,
        kernel_size: Code,
        stride: Code = NONE,
        padding: Code = default(0),
        ceil_mode: Code = FALSE,
        count_include_pad: Code = TRUE,
    ) -> str:
        options = pool(kernel_size, stride, padding)
        options["count_include_pad"] = count_include_pad.unless(True)
        function = "nnx.avg_pool" if ceil_mode.is_off else site.helper("avg_pool")
        return call(function, input, **options, ceil_mode=ceil_mode.unless(False))

    def adaptive(name: str, method: str) -> None:
        @rule(f"adaptive_{name}_pool{n}d", LAST)
        def write(site: Site, input: Code, output_size: Code) -> str:
            if all(each.literal == 1 for each in per_axis(output_size, n)):
                return call(f"jnp.{method}", input, axis=_axes(n), keepdims="True")
            sizes, reduce = window(output_size, n), f"jnp.{method}"
            return call(site.helper("adaptive_pool"), input, sizes=sizes, reduce=reduce)

    adaptive("avg", "mean")
    adaptive("max", "max")

    @rule(f"conv{n}d", LAST)
    def conv(
        site: Site,
        input: Code,
        weight: Code,
        bias: Code = NONE,
        stride: Code = default(1),
        padding: Code = default(0),
        dilation: Code = default(1),
        groups: Code = default(1),
    ) -> str:
        axes, is_named = "DHW"[-n:], has([padding.literal, *padding.values], str)
        text = call(
            "jax.lax.conv_general_dilated",
            input,
            weight,
            window(stride, n),
            padding if is_named else _pairs(padding, n),
            rhs_dilation=None if dilation.literal == 1 else window(dilation, n),
            dimension_numbers=repr((f"N{axes}C", f"OI{axes}", f"N{axes}C")),
            feature_group_count=groups.unless(1),
        )
        return optional(text, "+", bias, 0)

    @rule(f"dropout{n}d", LAST)
    def channels(
        site: Site,
        input: Code,
        p: Code = default(0.5),
        training: Code = TRUE,
        inplace: Code = FALSE,
    ) -> str:
        axes = Code(repr(tuple(range(1, n + 1))))
        return dropout(site, input, p, training, broadcast_dims=axes)


for _count in (1, 2, 3):
    _for_rank(_count)


@rule("interpolate upsample", LAST)
def _interpolate(
    site: Site,
    input: Code,
    size: Code = NONE,
    scale_factor: Code = NONE,
    mode: Code = default("nearest"),
    align_corners: Code = NONE,
    recompute_scale_factor: Code = NONE,
    antialias: Code = FALSE,
) -> str:
    recompute_scale_factor.only(None, False)
    given = {"size": size.unless(None), "scale": scale_factor.unless(None)}
    if not antialias.is_off:
        options = {**given, "mode": mode, "align_corners": align_corners.unless(None, False)}
        return call(
            site.helper("resize_smoothly"), input, **options, antialias=antialias.unless(True)
        )
    if mode.literal == "nearest":
        return call(site.helper("resize_nearest"), input, **given)
    if mode.literal in ("linear", "bilinear", "trilinear"):
        corners = align_corners.unless(None, False)
        return call(site.helper("resize_linear"), input, **given, align_corners=corners)
    corners = align_corners.unless(None, False)
    return call(site.helper("resize"), input, **given, mode=mode, align_corners=corners)


@rule("F.unfold")
def _unfold(
    site: Site,
    input: Code,
    kernel_size: Code,
    dilation: Code = default(1),
    padding: Code = default(0),
    stride: Code = default(1),
) -> str:
    return call(
        site.helper("patches"),
        input,
        size=window(kernel_size, 2),
        strides=None if stride.literal == 1 else window(stride, 2),
        padding=None if padding.literal == 0 else _pairs(padding, 2),
        dilation=None if dilation.literal == 1 else window(dilation, 2),
    )


@rule("Tensor.unfold")
def _windows(site: Site, input: Code, dimension: Code, size: Code, step: Code) -> str:
    return call(site.helper("windows"), input, dimension, size, step)


@rule("prelu", LAST)
def _prelu(site: Site, input: Code, weight: Code) -> str:
    input = site.once(input)
    return f"jnp.where({input:+} > 0, {input}, {input:*} * {weight:/})"


@rule("pixel_shuffle", LAST)
def _pixel_shuffle(site: Site, input: Code, upscale_factor: Code) -> str:
    return call(site.helper("pixel_shuffle"), input, factor=upscale_factor)


@rule("pixel_unshuffle", LAST)
def _pixel_unshuffle(site: Site, input: Code, downscale_factor: Code) -> str:
    return call(site.helper("pixel_unshuffle"), input, factor=downscale_factor)


@rule("group_norm", LAST)
def _group_norm(
    site: Site,
    input: Code,
    num_groups: Code,
    weight: Code = NONE,
    bias: Code = NONE,
    eps: Code = default(1e-5),
) -> str:
    text = call(site.helper("standardize_groups"), input, num_groups, eps)
    return optional(optional(text, "*", weight, 1), "+", bias, 0)


@rule("F.pad")
def pad(
    site: Site, input: Code, pad: Code, mode: Code = default("constant"), value: Code = NONE
) -> str:
    modes = {"constant": None, "reflect": "'reflect'", "replicate": "'edge'", "circular": "'wrap'"}
    if mode.constant not in modes:
        raise Refused(f"there is no mode {mode}")
    options = {"mode": modes[mode.constant], "constant_values": value.unless(None, 0)}
    items = pad.items
    ranks = {each.rank for each in input.values if hasattr(each, "rank")}
    if items is None or len(ranks) != 1 or None in ranks or any("-" in each for each in items):
        last = "True" if site.is_last else None
        return call(site.helper("pad"), input, widths=pad, channels_last=last, **options)
    pairs = [f"({a}, {b})" for a, b in zip(items[::2], items[1::2], strict=True)][::-1]
    pairs = [*["(0, 0)"] * (input.rank - len(pairs)), *pairs]
    pairs = [pairs[0], *pairs[2:], pairs[1]] if site.is_last else pairs
    return call("jnp.pad", input, as_tuple(pairs), **options)
