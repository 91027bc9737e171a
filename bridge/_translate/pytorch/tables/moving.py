"""Operators that reshape, join, split and index, and products."""

# ruff: noqa: B008  (A default is only read.)
from __future__ import annotations

import torch

from bridge._translate.pytorch.code import (
    FALSE,
    NONE,
    Code,
    Refused,
    as_tuple,
    call,
    computed,
    default,
    shape,
)
from bridge._translate.pytorch.kinds import Array, has
from bridge._translate.pytorch.rules import Layout, Site, rule
from bridge._translate.source import MISSING

ALONG = Layout.ALONG
_TEMPLATES = {
    "dim ndimension": "{:.}.ndim",
    "numel nelement": "{:.}.size",
    "t": "{:.}.T",
    "item": "{:.}.item()",
    "tolist": "{:.}.tolist()",
    "numpy": "np.asarray({})",
    "ravel": "{:.}.ravel()",
    "is_floating_point": "jnp.issubdtype({:.}.dtype, jnp.floating)",
    "is_tensor": "isinstance({}, jax.Array)",
    "real": "jnp.real({})",
    "imag": "jnp.imag({})",
    "trace": "jnp.trace({})",
    "inverse linalg.inv": "jnp.linalg.inv({})",
    "det linalg.det": "jnp.linalg.det({})",
    "finfo": "jnp.finfo({})",
    "iinfo": "jnp.iinfo({})",
    "Size": "tuple({})",
}
_PAIRS = {
    "matmul mm bmm mv": "{:*} @ {:/}",
    "dot": "jnp.dot({}, {})",
    "outer ger": "jnp.outer({}, {})",
    "kron": "jnp.kron({}, {})",
    "view_as reshape_as": "{:.}.reshape({:.}.shape)",
    "broadcast_to": "jnp.broadcast_to({}, {})",
    "equal": "jnp.array_equal({}, {})",
}


def _one(names: str, template: str) -> None:
    rule(names)(lambda site, input: template.format(input))


def _two(names: str, template: str) -> None:
    rule(names)(lambda site, input, other: template.format(input, other))


for _names, _text in _TEMPLATES.items():
    _one(_names, _text)
for _names, _text in _PAIRS.items():
    _two(_names, _text)


@rule("expand_as", Layout.POINTWISE)
def _expand_as(site: Site, input: Code, other: Code) -> str:
    return f"jnp.broadcast_to({input}, {other:.}.shape)"


@rule("size")
def _size(site: Site, input: Code, dim: Code = NONE) -> str:
    return f"{input:.}.shape" if dim.is_none else f"{input:.}.shape[{dim}]"


@rule("view reshape")
def _reshape(site: Site, input: Code, *sizes: Code, shape: Code = NONE) -> str:
    method = "view" if sizes and has(sizes[0].values, torch.dtype) else "reshape"
    return call(f"{input:.}.{method}", *(sizes or [shape]))


@rule("flatten")
def _flatten(
    site: Site, input: Code, start_dim: Code = default(0), end_dim: Code = default(-1)
) -> str:
    if site.is_last:  # Only the positions are merged.
        return call("jax.lax.collapse", input, "1", "-1")
    if (start_dim.literal, end_dim.literal) == (0, -1):
        return f"{input:.}.ravel()"
    if end_dim.literal == -1 and input.isidentifier():
        kept = f"{input}.shape[0]" if start_dim.literal == 1 else f"*{input}.shape[:{start_dim}]"
        return f"{input}.reshape({kept}, -1)"
    stop = computed(f"{end_dim:+} + 1")
    stop = Code(f"{stop} or None") if stop.literal is MISSING else stop
    return call("jax.lax.collapse", input, start_dim, stop.unless(0))


@rule("unflatten")
def _unflatten(site: Site, input: Code, dim: Code, sizes: Code) -> str:
    input, after = site.once(input), computed(f"{dim:+} + 1")
    before = f"{input:.}.shape[0]" if dim.literal == 1 else f"*{input:.}.shape[:{dim}]"
    rest = f"*{input:.}.shape[{after}:]" if after.literal is not MISSING else None
    rest = rest or f"*{input:.}.shape[{dim}:][1:]"
    middle = sizes.items or [Code(f"*{sizes:.}")]
    return call(f"{input:.}.reshape", before, *middle, None if dim.literal == -1 else rest)


@rule("transpose swapaxes swapdims")
def _transpose(site: Site, input: Code, dim0: Code, dim1: Code) -> str:
    return f"{input:.}.swapaxes({dim0}, {dim1})"


@rule("permute")
def _permute(site: Site, input: Code, *order: Code, dims: Code = NONE) -> str:
    return call(f"{input:.}.transpose", *(order or [dims]))


@rule("movedim moveaxis")
def _movedim(site: Site, input: Code, source: Code, destination: Code) -> str:
    return call("jnp.moveaxis", input, source, destination)


@rule("unsqueeze")
def _unsqueeze(site: Site, input: Code, dim: Code) -> str:
    index = {0: "None", 1: ":, None", 2: ":, :, None", -1: "..., None", -2: "..., None, :"}
    if dim.literal in index:
        return f"{input:.}[{index[dim.literal]}]"
    return call("jnp.expand_dims", input, dim)


@rule("squeeze")
def _squeeze(site: Site, input: Code, dim: Code = NONE) -> str:
    shapes = [each.shape for each in input.values if isinstance(each, Array) and each.shape]
    if isinstance(dim.literal, int) and any(each[dim.literal] != 1 for each in shapes):
        input = site.once(input)  # PyTorch leaves a longer axis alone, where JAX raises.
        return f"{input:.}.squeeze({dim}) if {input:.}.shape[{dim}] == 1 else {input}"
    return call(f"{input:.}.squeeze", dim.unless(None))


@rule("expand")
def _expand(site: Site, input: Code, *sizes: Code) -> str:
    items = (sizes[0].items if len(sizes) == 1 else None) or list(sizes)
    if not any(each.literal == -1 for each in items):
        return call("jnp.broadcast_to", input, shape(sizes))
    if any(each.startswith("*") for each in items):
        wanted = as_tuple(["1" if each.literal == -1 else each for each in items])
        input = site.once(input)
        return f"jnp.broadcast_to({input}, jnp.broadcast_shapes({input:.}.shape, {wanted}))"
    input = site.once(input)
    if len(items) > 2 and all(each.literal == -1 for each in items[1:]):
        return f"jnp.broadcast_to({input}, ({items[0]}, *{input:.}.shape[{1 - len(items)}:]))"
    kept = [
        f"{input:.}.shape[{i - len(items)}]" if each.literal == -1 else each
        for i, each in enumerate(items)
    ]
    return call("jnp.broadcast_to", input, as_tuple(kept))


@rule("repeat tile")
def _repeat(site: Site, input: Code, *sizes: Code) -> str:
    return call("jnp.tile", input, shape(sizes))


@rule("repeat_interleave", ALONG)
def _repeat_interleave(site: Site, input: Code, repeats: Code, dim: Code = NONE) -> str:
    return call("jnp.repeat", input, repeats, axis=dim.unless(None))


@rule("cat concat concatenate", ALONG)
def _cat(site: Site, input: Code, dim: Code = default(0)) -> str:
    return call("jnp.concatenate", input, axis=dim.unless(0))


@rule("stack")
def _stack(site: Site, input: Code, dim: Code = default(0)) -> str:
    return call("jnp.stack", input, axis=dim.unless(0))


rule("hstack")(lambda site, input: call("jnp.hstack", input))
rule("vstack")(lambda site, input: call("jnp.vstack", input))
rule("broadcast_tensors")(lambda site, *arrays: call("jnp.broadcast_arrays", *arrays))


@rule("chunk", ALONG)
def _chunk(site: Site, input: Code, chunks: Code, dim: Code = default(0)) -> str:
    parts = [getattr(each, "items", ()) for each in site.results]
    if all(len({part.shape for part in each}) < 2 for each in parts):
        return call("jnp.split", input, chunks, axis=dim.unless(0))
    input = site.once(input)
    return _split(site, input, Code(f"-(-{input:.}.shape[{dim}] // {chunks:/})"), dim)


@rule("split", ALONG)
def _split(site: Site, input: Code, split_size: Code, dim: Code = default(0)) -> str:
    if split_size.items is not None:
        sizes = [f"{each:+}" for each in split_size.items]
        ends = f"[{', '.join(computed(' + '.join(sizes[:i])) for i in range(1, len(sizes)))}]"
    elif split_size.is_sequence:
        ends = f"np.cumsum({split_size})[:-1]"
    elif site.count:
        later = [computed(f"{i} * {split_size:/}") for i in range(2, site.count)]
        ends = f"[{', '.join([split_size, *later])}]"
    else:
        input = site.once(input)
        ends = f"list(range({split_size}, {input:.}.shape[{dim}], {split_size}))"
    return call("jnp.split", input, ends, axis=dim.unless(0))


@rule("tensor_split", ALONG)
def _tensor_split(site: Site, input: Code, sections: Code, dim: Code = default(0)) -> str:
    return call("jnp.array_split", input, sections, axis=dim.unless(0))


@rule("unbind")
def _unbind(site: Site, input: Code, dim: Code = default(0)) -> str:
    return call("jnp.unstack", input, axis=dim.unless(0))


@rule("narrow", ALONG)
def _narrow(site: Site, input: Code, dim: Code, start: Code, length: Code) -> str:
    return call("jax.lax.dynamic_slice_in_dim", input, start, length, axis=dim)


@rule("select index_select")
def _select(site: Site, input: Code, dim: Code, index: Code) -> str:
    return call("jnp.take", input, index, axis=dim)


@rule("gather")
def _gather(site: Site, input: Code, dim: Code, index: Code) -> str:
    return call("jnp.take_along_axis", input, index, axis=dim)


@rule("take_along_dim")
def _take_along_dim(site: Site, input: Code, indices: Code, dim: Code = NONE) -> str:
    return call("jnp.take_along_axis", input, indices, axis=dim)


@rule("scatter")
def _scatter(
    site: Site, input: Code, dim: Code, index: Code, src: Code = NONE, *, value: Code = NONE
) -> str:
    values = value if src.is_none else src
    return call("jnp.put_along_axis", input, index, values, axis=dim, inplace="False")


@rule("scatter_add")
def _scatter_add(site: Site, input: Code, dim: Code, index: Code, src: Code) -> str:
    return call(site.helper("scatter_add"), input, dim, index, src)


@rule("index_add")
def _index_add(site: Site, input: Code, dim: Code, index: Code, source: Code) -> str:
    return f"{_along(input, dim, index)}.add({source})"


@rule("index_copy")
def _index_copy(site: Site, input: Code, dim: Code, index: Code, source: Code) -> str:
    return f"{_along(input, dim, index)}.set({source})"


@rule("index_fill")
def _index_fill(site: Site, input: Code, dim: Code, index: Code, value: Code) -> str:
    return f"{_along(input, dim, index)}.set({value})"


def _along(input: Code, dim: Code, index: Code) -> str:
    before = ":, " * dim.constant if dim.constant >= 0 else "..., "
    return f"{input:.}.at[{before}{index}{', :' * (-1 - dim.constant)}]"


@rule("flip")
def _flip(site: Site, input: Code, *axes: Code, dims: Code = NONE) -> str:
    return call("jnp.flip", input, axis=shape(axes) if axes else dims)


@rule("roll")
def _roll(site: Site, input: Code, shifts: Code, dims: Code = NONE) -> str:
    return call("jnp.roll", input, shifts, axis=dims.unless(None))


rule("tril")(lambda site, input, diagonal=0: call("jnp.tril", input, k=diagonal.unless(0)))
rule("triu")(lambda site, input, diagonal=0: call("jnp.triu", input, k=diagonal.unless(0)))
rule("diag")(lambda site, input, diagonal=0: call("jnp.diag", input, k=diagonal.unless(0)))


@rule("diagonal")
def _diagonal(
    site: Site,
    input: Code,
    offset: Code = default(0),
    dim1: Code = default(0),
    dim2: Code = default(1),
) -> str:
    return call("jnp.diagonal", input, offset, dim1, dim2)


@rule("einsum")
def _einsum(site: Site, equation: Code, *operands: Code) -> str:
    if len(operands) == 1 and operands[0].is_sequence:
        return call("jnp.einsum", equation, *(operands[0].items or [Code(f"*{operands[0]:.}")]))
    return call("jnp.einsum", equation, *operands)


@rule("addmm baddbmm")
def _addmm(
    site: Site, input: Code, a: Code, b: Code, *, beta: Code = default(1), alpha: Code = default(1)
) -> str:
    product = f"{a:*} @ {b:/}" if alpha.literal == 1 else f"{alpha:*} * ({a:*} @ {b:/})"
    if beta.literal == 0:
        return product
    return f"{input:+} + {product}" if beta.literal == 1 else f"{beta:*} * {input:/} + {product}"


@rule("tensordot")
def _tensordot(site: Site, a: Code, b: Code, dims: Code = default(2)) -> str:
    return call("jnp.tensordot", a, b, axes=dims)


@rule("cdist")
def _cdist(site: Site, x1: Code, x2: Code, p: Code = default(2)) -> str:
    gaps = f"{x1:.}[..., :, None, :] - {x2:.}[..., None, :, :]"
    return call("jnp.linalg.norm", gaps, ord=p.unless(2), axis="-1")


@rule("view_as_complex")
def _view_as_complex(site: Site, input: Code) -> str:
    return f"jax.lax.complex(*jnp.unstack({input}, axis=-1))"


@rule("view_as_real")
def _view_as_real(site: Site, input: Code) -> str:
    input = site.once(input)
    return f"jnp.stack([{input:.}.real, {input:.}.imag], axis=-1)"


def _fourier(name: str) -> None:
    function = f"jnp.fft.{name}"

    def one(
        site: Site, input: Code, n: Code = NONE, dim: Code = default(-1), norm: Code = NONE
    ) -> str:
        return call(function, input, n=n.unless(None), axis=dim.unless(-1), norm=norm.unless(None))

    def many(site: Site, input: Code, s: Code = NONE, dim: Code = NONE, norm: Code = NONE) -> str:
        axes = dim.unless(None)
        return call(function, input, s=s.unless(None), axes=axes, norm=norm.unless(None))

    rule(f"fft.{name}")(one if name.endswith("t") else many)


for _names in ("fft", "ifft", "rfft", "irfft"):
    for _text in ("", "2", "n"):
        _fourier(_names + _text)


@rule("nonzero masked_select unique argwhere")
def _by_values(site: Site, *args: Code, as_tuple: Code = FALSE) -> str:
    raise Refused("the result's shape depends on values, which jit forbids. Use torch.where")
