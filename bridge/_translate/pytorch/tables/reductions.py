"""Operators that work along axes."""

# ruff: noqa: B008  (A default is only read.)
from __future__ import annotations

from bridge._translate.pytorch.code import FALSE, NONE, TRUE, Code, call, default
from bridge._translate.pytorch.kinds import Array, has
from bridge._translate.pytorch.rules import Layout, Site, rule

ALONG, REDUCING = Layout.ALONG, Layout.REDUCING


def _along(dim: Code, keepdim: Code) -> dict[str, str | None]:
    axis = f"({dim[1:-1]},)" if dim.startswith("[") and dim.endswith("]") else dim.unless(None)
    axis = axis.replace(",)", ")") if axis and "," in dim else axis
    return {"axis": dim if dim.startswith("(") else axis, "keepdims": keepdim.unless(False)}


def _plain(name: str, method: str) -> None:
    @rule(name, REDUCING)
    def reduce(
        site: Site, input: Code, dim: Code = NONE, keepdim: Code = FALSE, *, dtype: Code = NONE
    ) -> str:
        return call(f"{input:.}.{method}", **_along(dim, keepdim), dtype=dtype.unless(None))


def _spread(name: str) -> None:
    @rule(name, REDUCING)
    def reduce(
        site: Site,
        input: Code,
        dim: Code = NONE,
        unbiased: Code = TRUE,
        keepdim: Code = FALSE,
        *,
        correction: Code = NONE,
    ) -> str:
        if isinstance(dim.literal, bool):
            dim, unbiased = Code("None"), dim
        ddof = {True: "1", False: None}.get(unbiased.literal, f"int({unbiased})")
        ddof = ddof if correction.is_none else correction.unless(0)
        return call(f"{input:.}.{name}", **_along(dim, keepdim), ddof=ddof)


def pair(site: Site, values: str, indices: str) -> str:
    """PyTorch returns both, and most code takes one."""
    picked, site.picked = site.picked, None
    return f"({values}, {indices})" if picked is None else (values, indices)[picked]


def _extreme(name: str) -> None:
    @rule(name, REDUCING)
    def reduce(site: Site, input: Code, dim: Code = NONE, keepdim: Code = FALSE) -> str:
        if has(dim.values, Array):
            return call(f"jnp.{name}imum", input, dim)
        if dim.is_none:
            return f"{input:.}.{name}()"
        input = site.once(input) if site.picked is None else input
        methods = (f"{input:.}.{name}", f"{input:.}.arg{name}")
        return pair(site, *(call(method, **_along(dim, keepdim)) for method in methods))


for _name in ("sum", "mean", "prod", "any", "all", "argmax", "argmin"):
    _plain(_name, _name)
for _name in ("max", "min"):
    _plain(f"a{_name}", _name)
    _extreme(_name)
_spread("var")
_spread("std")


@rule("logsumexp", REDUCING)
def _logsumexp(site: Site, input: Code, dim: Code, keepdim: Code = FALSE) -> str:
    return call("nnx.logsumexp", input, **_along(dim, keepdim))


@rule("norm", REDUCING)
def _norm(
    site: Site, input: Code, p: Code = default(2), dim: Code = NONE, keepdim: Code = FALSE
) -> str:
    return call("jnp.linalg.vector_norm", input, ord=p.unless(2, "fro"), **_along(dim, keepdim))


@rule("linalg.vector_norm", REDUCING)
def _vector_norm(
    site: Site, input: Code, ord: Code = default(2), dim: Code = NONE, keepdim: Code = FALSE
) -> str:
    return _norm(site, input, ord, dim, keepdim)


@rule("linalg.norm")
def _linalg_norm(
    site: Site, input: Code, ord: Code = NONE, dim: Code = NONE, keepdim: Code = FALSE
) -> str:
    return call("jnp.linalg.norm", input, ord=ord.unless(None), **_along(dim, keepdim))


@rule("normalize", ALONG)
def _normalize(
    site: Site,
    input: Code,
    p: Code = default(2),
    dim: Code = default(1),
    eps: Code = default(1e-12),
) -> str:
    options = {"ord": p.unless(2), "axis": dim.unless(-1), "eps": eps.unless(1e-12)}
    return call(site.helper("normalize"), input, **options)


@rule("cosine_similarity")
def _cosine_similarity(
    site: Site, x1: Code, x2: Code, dim: Code = default(1), eps: Code = default(1e-8)
) -> str:
    a, b = (call(site.helper("normalize"), x, axis=dim, eps=eps) for x in (x1, x2))
    return f"({a} * {b}).sum(axis={dim})"


def _running(name: str, function: str) -> None:
    @rule(name, ALONG)
    def run(site: Site, input: Code, dim: Code = NONE, *, dtype: Code = NONE) -> str:
        if dim.is_none:
            dim = Code("0" if input.rank in (0, 1, 3) else "1")  # PyTorch's old choice.
        operand = input if dtype.is_none else f"{input:.}.astype({dtype})"
        return call(function, operand, axis=dim)


for _name, _space in {"softmax": "nnx", "log_softmax": "nnx", "glu": "nnx"}.items():
    _running(_name, f"{_space}.{_name}")
_running("cumsum", "jnp.cumsum")
_running("cumprod", "jnp.cumprod")
rule("glu", ALONG)(lambda site, input, dim=-1: call("nnx.glu", input, axis=dim))


@rule("diff", ALONG)
def _diff(
    site: Site,
    input: Code,
    n: Code = default(1),
    dim: Code = default(-1),
    prepend: Code = NONE,
    append: Code = NONE,
) -> str:
    ends = {"prepend": prepend.unless(None), "append": append.unless(None)}
    return call("jnp.diff", input, n=n.unless(1), axis=dim, **ends)


@rule("argsort")
def _argsort(site: Site, input: Code, dim: Code = default(-1), descending: Code = FALSE) -> str:
    return call("jnp.argsort", input, axis=dim, descending=descending.unless(False))


@rule("sort")
def _sort(site: Site, input: Code, dim: Code = default(-1), descending: Code = FALSE) -> str:
    input = site.once(input) if site.picked is None else input
    options = {"axis": dim, "descending": descending.unless(False)}
    return pair(site, call("jnp.sort", input, **options), call("jnp.argsort", input, **options))


@rule("median")
def _median(site: Site, input: Code, dim: Code = NONE, keepdim: Code = FALSE) -> str:
    """PyTorch's is the lower of the two in the middle."""
    if dim.is_none:
        return call("jnp.quantile", input, "0.5", method="'lower'")
    input = site.once(input)
    middle = f"({input:.}.shape[{dim}] - 1) // 2"
    both = (call(f"jnp.{name}", input, axis=dim) for name in ("sort", "argsort"))
    return pair(
        site, *(call("jax.lax.index_in_dim", b, middle, dim, keepdims=keepdim) for b in both)
    )


@rule("topk")
def _topk(
    site: Site,
    input: Code,
    k: Code,
    dim: Code = default(-1),
    largest: Code = TRUE,
    sorted: Code = TRUE,
) -> str:
    largest.only(True)
    is_last = dim.literal == -1 or dim.literal == input.rank - 1
    return call("jax.lax.top_k", input, k, axis=None if is_last else dim)
