"""The graph's kernels, index maps and thinning, against JAX's own results."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import KEY
from jax import lax

import bridge
from bridge._graph import indexmap, kernels
from bridge._graph.capture import capture
from bridge._graph.evaluate import Run, stored, wide_dtype
from bridge._graph.function import Function, Inputs
from bridge._graph.nodes import ancestors
from bridge._graph.thinning import CannotThin, thinned


def graph_of(function, *args):
    return capture(
        Function(bridge.view(lambda w, *args: function(*args), {}), Inputs(args, {}), KEY)
    )


def evaluated(graph, *args):
    run = Run(
        lambda node: stored(np.asarray(args[node.params["index"]])).astype(wide_dtype(node.dtype))
    )
    return [run.value(node) for node in graph.outputs.values()]


def elementwise(rng, x, y, i, j):
    unary = [jnp.exp, jnp.expm1, jnp.tanh, jnp.sin, jnp.cos, jnp.abs, jnp.square, jnp.sign]
    unary += [jnp.negative, jnp.floor, jnp.ceil, jnp.isfinite, lax.erf, lax.erfc, lax.logistic]
    unary += [jnp.log, jnp.log1p, jnp.sqrt, lax.rsqrt, lax.erf_inv, lambda x: x**-2]
    unary += [jax.nn.gelu, lambda x: jax.nn.gelu(x, False)]
    binary = [lax.add, lax.sub, lax.mul, lax.div, lax.rem, lax.max, lax.min]
    binary += [lax.eq, lax.ne, lax.lt, lax.le, lax.gt, lax.ge]
    return (
        [f(x) for f in unary],
        [(f(x, y), f(i, j)) for f in binary],
        [~i, i & j, i | j, i ^ j, ~(x > y), lax.pow(jnp.abs(x), y), lax.clamp(y, x, y + 1)],
        [lax.clamp(1.0, x, -1.0), jnp.where(x > 0, x, y), lax.select_n(jnp.abs(i) % 3, x, y, -x)],
    )


def conversions(rng, x, y, i, j):
    huge = jnp.where(x > 1, jnp.nan, y * 2.0 ** int(rng.integers(0, 40)))
    narrow = (40 * i).astype("int8"), (50 * j).astype("int8").mT
    return (
        [huge.astype(dtype) for dtype in ("int8", "uint8", "int32", "uint32", "bool")],
        [(100 * i).astype("int8"), i.astype("float32"), lax.bitcast_convert_type(x, "int32")],
        [jnp.matmul(*narrow), jnp.matmul(*narrow, preferred_element_type="int32")],
        [
            narrow[0] * narrow[0],
            lax.reduce_sum(narrow[0], (0,)),
            i.astype("float32").astype("bfloat16"),
        ],
    )


def layouts(rng, x, y, i, j):
    axis, config = (
        int(rng.integers(3)),
        list(map(tuple, rng.integers((-1, -1, 0), 3, (3, 3)).tolist())),
    )
    starts, index = list(3 * i[0, 0, :3]), 2 * i[0]
    return (
        [x.transpose(rng.permutation(3)), x.reshape(-1, 2), lax.reshape(x, (x.size,), (2, 0, 1))],
        [
            x[1:, ::2, :1].squeeze(2),
            jnp.flip(x, axis),
            jnp.tile(x, (1, 2, 1)),
            x[None] + y[:, None],
        ],
        [jnp.concatenate([x, y], axis), jnp.stack([x, y], axis), jnp.split(x, [1], axis)],
        [lax.pad(x, 7.0, config), lax.broadcasted_iota("int32", x.shape, axis), jnp.unstack(x)],
        [lax.dynamic_slice(x, starts, (2, 1, 2)), lax.dynamic_update_slice(x, y[:2, :1], starts)],
        [jnp.take(x, index, axis, mode=mode) for mode in ("clip", "fill", "wrap")],
        [
            jnp.take_along_axis(x, i, axis),
            x[index, :, index.T.reshape(index.shape)],
            x.at[i[0, 0]].add(1.5),
        ],
    )


def reductions(rng, x, y, i, j):
    axis, axes = int(rng.integers(3)), tuple(rng.permutation(3)[:2].tolist())
    window, strides, dilation, base = (rng.integers(1, 3, 3).tolist() for _ in range(4))
    padding = rng.integers(0, 2, (3, 2)).tolist()
    return (
        [(f(x, axes), f(i, axes)) for f in (jnp.sum, jnp.max, jnp.min, jnp.any, jnp.all)],
        [(f(x, axis), f(i, axis)) for f in (jnp.argmax, jnp.argmin, jnp.cumsum, jnp.sort)],
        [lax.cumsum(x, axis, reverse=True), lax.top_k(x, 2)],
        [
            lax.reduce_window(x, start, f, window, strides, padding, base, dilation)
            for start, f in ((0.0, lax.add), (-jnp.inf, lax.max), (jnp.inf, lax.min))
        ],
    )


def products(rng, x, y, i, j):
    stride, inner, outer = (rng.integers(1, 3, 1).tolist() for _ in range(3))
    padding = [rng.integers(0, 3, 2).tolist()]
    return (
        [jnp.einsum(each, x, y) for each in ("abc,abd->dac", "abc,dbc->ad", "abc,abc->b")],
        lax.conv_general_dilated(x, y[:, :, :2], stride, padding, inner, outer),
        lax.conv_general_dilated(
            x,
            y[:2, :2],
            stride,
            padding,
            inner,
            outer,
            ("NWC", "WIO", "WCN"),
            feature_group_count=2,
        ),
    )


def control(rng, x, y, i, j):
    def doubling(row):
        return lax.while_loop(lambda row: jnp.abs(row).sum() < 30, lambda row: 2 * row + 1, row)

    return (
        lax.scan(lambda carry, row: (jnp.tanh(carry) + row, carry), y[0], x, reverse=True),
        lax.switch(i[0, 0, 0], [jnp.sin, jnp.cos, jnp.tanh], x),
        lax.while_loop(
            lambda state: state[0] < 3, lambda state: (state[0] + 1, state[1] * y), (0, x)
        ),
        jax.vmap(doubling)(x),
    )


FAMILIES = [elementwise, conversions, layouts, reductions, products, control]


def case(family, seed):
    rng = np.random.default_rng(seed)
    shape = (*rng.integers(3, 5, 2), 4)
    args = [rng.standard_normal(shape, np.float32).round(1 + 4 * (seed % 2)) for _ in range(2)]
    args += [rng.integers(-3, 4, shape, np.int32) for _ in range(2)]
    return (lambda *args: family(np.random.default_rng(seed), *args)), args


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("family", FAMILIES)
def test_kernels_agree_with_jax(family, seed):
    function, args = case(family, seed)
    graph, expected = graph_of(function, *args), jax.tree.leaves(jax.jit(function)(*args))
    for name, found, wanted in zip(graph.outputs, evaluated(graph, *args), expected, strict=True):
        assert found.shape == wanted.shape, name
        if jnp.issubdtype(wanted.dtype, jnp.floating):
            np.testing.assert_allclose(found, np.float32(wanted), 1e-4, 1e-5, err_msg=name)
        else:
            np.testing.assert_array_equal(found, np.asarray(wanted), name, strict=True)


def test_every_kernel_is_among_those_tested():
    graphs = [graph_of(case(family, 0)[0], *case(family, 0)[1]) for family in FAMILIES]
    tested = {node.op for graph in graphs for node in ancestors(graph.roots)}
    not_in_jax = {"pick", "apply", "draw"}
    not_in_every_version = {"tile", "square"}
    known = {*kernels._KERNELS, *kernels._ELEMENTWISE_KERNELS}
    assert known - tested - not_in_every_version == not_in_jax


@pytest.mark.parametrize("subscripts", ["ab,bc->ac", "ab,cb->ac", "cb,ab->ca"])
def test_large_weights_are_widened_in_pieces(subscripts):
    rng = np.random.default_rng(0)
    small, large = rng.standard_normal((3, 601)), rng.standard_normal((601, 601), np.float32)
    args = (large, small) if subscripts[0] == "c" else (small, large)
    graph = graph_of(lambda a, b: jnp.einsum(subscripts, a, b), *args)
    found = Run(lambda node: args[node.params["index"]]).value(graph.outputs[""])
    np.testing.assert_allclose(found, np.einsum(subscripts, *args), 1e-10)


def test_index_maps():
    source = np.random.default_rng(0).standard_normal((3, 1, 4, 3))
    found = [layout.apply(source) for layout in indexmap.transpositions(source.shape, (4, 3, 3))]
    np.testing.assert_array_equal(
        found, [source[:, 0].transpose(axes) for axes in ((1, 0, 2), (1, 2, 0))]
    )
    shuffled = np.random.default_rng(1).permutation(source.ravel()).reshape(6, 6)
    np.testing.assert_array_equal(indexmap.by_rank(source, shuffled).apply(source), shuffled)
    assert indexmap.by_rank(np.maximum(source, 0), np.maximum(shuffled, 0)) is None


def test_a_thinned_graph_keeps_each_position_s_own_values():
    def forward(x, mask):
        places = jnp.cumsum(mask, 1)[..., None] + jnp.arange(x.shape[1])[:, None]
        heads = (jnp.sin(places) * x).reshape(2, -1, 2, 2).swapaxes(1, 2)
        return jnp.tril(heads @ heads.mT, -5)

    rng = np.random.default_rng(0)
    args, kept = (
        (rng.standard_normal((2, 2111, 4), np.float32), rng.integers(0, 2, (2, 2111), np.int32)),
        [0, 3, 9, 2110],
    )
    (found,) = evaluated(thinned(graph_of(forward, *args), 2111, kept), *args)
    np.testing.assert_allclose(
        found, np.asarray(jax.jit(forward)(*args))[:, :, kept][..., kept], 1e-4, 1e-5
    )
    with pytest.raises(CannotThin):
        thinned(graph_of(lambda *args: forward(*args)[:, :, 1:], *args), 2111, kept)
