"""Functions that make tensors."""

# ruff: noqa: B008  (A default is only read.)
from __future__ import annotations

from bridge._translate.pytorch.code import FALSE, NONE, Code, call, default, shape
from bridge._translate.pytorch.kinds import Array, Many, has
from bridge._translate.pytorch.rules import Layout, Site, rule

POINTWISE = Layout.POINTWISE


def _sizes(sizes: tuple[Code, ...], size: Code) -> str:
    return sizes[0] if len(sizes) == 1 and not sizes[0].startswith("*") else shape(sizes or [size])


def _filled(name: str, new: str) -> None:
    @rule(f"torch.{name}")
    def make(site: Site, *sizes: Code, size: Code = NONE, dtype: Code = NONE) -> str:
        return call(f"jnp.{new}", _sizes(sizes, size), dtype.unless(None))

    @rule(f"{name}_like", POINTWISE)
    def like(site: Site, input: Code, *, dtype: Code = NONE) -> str:
        return call(f"jnp.{new}_like", input, dtype.unless(None))

    @rule(f"new_{name}")
    def beside(site: Site, input: Code, *sizes: Code, size: Code = NONE, dtype: Code = NONE) -> str:
        return call(f"jnp.{new}", _sizes(sizes, size), dtype.unless(None) or f"{input:.}.dtype")


def _drawn(name: str, new: str) -> None:
    @rule(f"torch.{name}")
    def make(site: Site, *sizes: Code, size: Code = NONE, dtype: Code = NONE) -> str:
        return call(f"{site.rngs()}.{new}", shape(sizes or [size]), dtype.unless(None))

    @rule(f"{name}_like", POINTWISE)
    def like(site: Site, input: Code, *, dtype: Code = NONE) -> str:
        return call(f"{site.rngs()}.{new}", f"{input:.}.shape", dtype.unless(None))


_filled("zeros", "zeros")
_filled("ones", "ones")
_filled("empty", "zeros")
_drawn("randn", "normal")
_drawn("rand", "uniform")


@rule("full")
def _full(site: Site, size: Code, fill_value: Code, *, dtype: Code = NONE) -> str:
    return call("jnp.full", size, fill_value, dtype.unless(None))


@rule("full_like", POINTWISE)
def _full_like(site: Site, input: Code, fill_value: Code, *, dtype: Code = NONE) -> str:
    return call("jnp.full_like", input, fill_value, dtype.unless(None))


@rule("new_full")
def _new_full(site: Site, input: Code, size: Code, fill_value: Code, *, dtype: Code = NONE) -> str:
    return call("jnp.full", size, fill_value, dtype.unless(None) or f"{input:.}.dtype")


@rule("torch.tensor as_tensor from_numpy asarray scalar_tensor")
def _tensor(site: Site, data: Code, dtype: Code = NONE) -> str:
    return call("jnp.asarray", data, dtype.unless(None))


@rule("new_tensor")
def _new_tensor(site: Site, input: Code, data: Code, *, dtype: Code = NONE) -> str:
    return call("jnp.asarray", data, dtype.unless(None) or f"{input:.}.dtype")


def _by_class(names: str, dtype: str) -> None:
    @rule(names)
    def make(site: Site, *sizes: Code) -> str:
        is_size = len(sizes) != 1 or has(sizes[0].values, int) or sizes[0].endswith(".shape")
        if is_size or not (sizes[0].values or sizes[0].is_sequence):
            return call("jnp.zeros", shape(sizes), dtype)
        return call("jnp.asarray", sizes[0], dtype)


_by_class("torch.Tensor torch.FloatTensor", "jnp.float32")
_by_class("torch.LongTensor torch.IntTensor", "jnp.int32")
_by_class("torch.BoolTensor", "jnp.bool_")


@rule("arange")
def _arange(
    site: Site,
    *given: Code,
    start: Code = NONE,
    end: Code = NONE,
    step: Code = NONE,
    dtype: Code = NONE,
) -> str:
    bounds = [*given, *(each for each in (start, end) if not each.is_none)]
    if not step.is_none:
        bounds = [*([Code("0")] if len(bounds) == 1 else []), *bounds, step]
    return call("jnp.arange", *bounds, dtype=dtype.unless(None))


@rule("linspace")
def _linspace(site: Site, start: Code, end: Code, steps: Code, *, dtype: Code = NONE) -> str:
    return call("jnp.linspace", start, end, steps, dtype=dtype.unless(None))


@rule("logspace")
def _logspace(
    site: Site, start: Code, end: Code, steps: Code, base: Code = default(10), *, dtype: Code = NONE
) -> str:
    return call("jnp.logspace", start, end, steps, base=base.unless(10), dtype=dtype.unless(None))


@rule("eye")
def _eye(site: Site, n: Code, m: Code = NONE, *, dtype: Code = NONE) -> str:
    return call("jnp.eye", n, m.unless(None), dtype=dtype.unless(None))


@rule("meshgrid")
def _meshgrid(site: Site, *arrays: Code, indexing: Code = default("ij")) -> str:
    if len(arrays) == 1 and arrays[0].startswith("*"):
        held = [item for each in arrays[0].values for item in getattr(each, "items", ())]
        arrays = (Code(f"{arrays[0]}[0]"),) if has(held, Many) else arrays
    elif len(arrays) == 1 and arrays[0].is_sequence:
        arrays = tuple(arrays[0].items or [Code(f"*{arrays[0]:.}")])
    return call("jnp.meshgrid", *arrays, indexing=indexing)


@rule("one_hot")
def _one_hot(site: Site, input: Code, num_classes: Code) -> str:
    return call("nnx.one_hot", input, num_classes, dtype="jnp.int32")


@rule("randint")
def _randint(site: Site, *given: Code, size: Code = NONE, dtype: Code = NONE) -> str:
    *bounds, sizes = given if size.is_none else (*given, size)
    return call(f"{site.rngs()}.randint", sizes, *["0", *bounds][-2:])


@rule("randperm")
def _randperm(site: Site, n: Code) -> str:
    return call(f"{site.rngs()}.permutation", n)


@rule("bernoulli", POINTWISE)
def _bernoulli(site: Site, input: Code, p: Code = NONE) -> str:
    input = site.once(input)
    given = [input] if p.is_none else [p, f"{input:.}.shape"]
    return f"{call(f'{site.rngs()}.bernoulli', *given)}.astype({input:.}.dtype)"


@rule("torch.normal")
def _normal(site: Site, mean: Code, std: Code, size: Code = NONE) -> str:
    mean, std = site.once(mean), site.once(std)
    sizes = size.unless(None) or f"{(mean if has(mean.values, Array) else std):.}.shape"
    return f"{mean:+} + {std:*} * {site.rngs()}.normal({sizes})"


@rule("multinomial")
def _multinomial(site: Site, input: Code, num_samples: Code, replacement: Code = FALSE) -> str:
    num_samples.only(1)
    return f"{site.rngs()}.categorical(jnp.log({input}))[..., None]"


rule("get_default_dtype")(lambda site: "jnp.float32")
rule("get_autocast_dtype get_autocast_cpu_dtype get_autocast_gpu_dtype")(
    lambda site, device_type=None: "jnp.bfloat16"
)
rule("torch.device")(lambda site, *args: "None")
rule("torch.Variable", POINTWISE)(lambda site, data: data)
