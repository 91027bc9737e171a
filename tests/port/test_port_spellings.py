"""Equal functions in other spellings. Each port is judged by the two models on a new input."""

import itertools
import warnings

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from helpers import KEY, close, normal, randomised, refuses
from jax.experimental import checkify

import bridge

D, HEADS, EXPERTS = 8, 4, 4
X = normal(0, 2, 5, D)
TOKENS = jnp.array([[3, 1, 4, 2], [2, 5, 1, 6]])


def model(function, seed=0):
    """`function(weight, x)` asks for each array as `weight(name, *shape)`."""

    def build(x):
        weights = {}

        def make(name, *shape):
            with jax.ensure_compile_time_eval():
                return weights.setdefault(name, normal(100 * seed + len(weights), *shape) / 2)

        jax.eval_shape(checkify.checkify(lambda x: function(make, x)), x)
        return bridge.view(lambda w, x: function(lambda name, *_: w[name], x), weights)

    return build


def ports(source, target, x=X, warns=None, **options):
    source, target = (
        each if isinstance(each, bridge.Model | nnx.Module) else model(each, seed)(x)
        for seed, each in enumerate((source, target))
    )
    with warnings.catch_warnings(action="ignore"):
        ported = bridge.port(source, target, x, **options)
    found = ported.report.warnings
    assert all(warns and warns in each for each in found) and bool(found) == bool(warns), found
    new = normal(9, *x.shape) if x.dtype == "float32" else x[::-1, ::-1]
    run = jax.jit(checkify.checkify(lambda m: m(new)))
    close(run(ported.model.eval())[1], run(bridge.view(source).eval())[1], 1e-4)
    return ported


def normed(fold):
    """Two convolutions side by side with a norm each, which `fold` works out in advance."""

    def norm(w, name, x):
        mean, variance, scale, bias = (w(f"{name}{i}", D) for i in range(4))
        factor = jax.lax.rsqrt(jnp.abs(variance) + 1e-3) * scale
        return x * factor + (bias - mean * factor) if fold else (x - mean) * factor + bias

    def function(w, x):
        for i in range(3):
            names = [f"main{i}", f"skip{i}"][:: -1 if fold else 1]
            inputs = {f"main{i}": jnp.tanh(x), f"skip{i}": x}
            x = jax.nn.relu(sum(norm(w, n, inputs[n] @ w(n, D, D)) for n in names))
        return x @ w("out", D, D)

    return function


@pytest.mark.parametrize("fold", [False, True])
def test_norms_that_are_folded_into_a_scale_and_a_shift(fold):
    ports(normed(fold), normed(not fold))


def test_a_gate_that_is_one_minus_the_other():
    def gated(keeps):
        def function(w, x):
            gate = jax.nn.sigmoid(x @ w("gate", D, D) + w("bias", D))
            gate = gate if keeps else 1 - gate
            return (gate * x + (1 - gate) * jnp.tanh(x @ w("new", D, D))) @ w("out", D, D)

        return function

    ports(gated(True), gated(False))


def route(w, x):
    x = jnp.tanh(x.reshape(-1, D) @ w("in", D, D))
    top, chosen = jax.lax.top_k(x @ w("router", D, EXPERTS), 2)
    shares = jax.nn.softmax(top)
    return x, shares, chosen, (jax.nn.one_hot(chosen, EXPERTS) * shares[..., None]).sum(1)


def experts_in_a_loop(w, x):
    x, _, _, gates = route(w, x)
    y = 0
    for e in range(EXPERTS):
        h = jax.nn.silu(x @ w(f"gate{e}", D, D) + w(f"bias{e}", D)) * (x @ w(f"up{e}", D, D))
        y = y + gates[:, e, None] * (h @ w(f"down{e}", D, D))
    return jnp.tanh(x + y) @ w("out", D, D)


def stacked_hidden(w, x):
    up, gate = (jnp.einsum("td,efd->tef", x, w(name, EXPERTS, D, D)) for name in ("up", "gate"))
    return up * jax.nn.silu(gate + w("bias", EXPERTS, D))


def experts_stacked(w, x):
    x, _, _, gates = route(w, x)
    each = jnp.einsum("tef,efd->ted", stacked_hidden(w, x), w("down", EXPERTS, D, D))
    return jnp.tanh(x + jnp.einsum("te,ted->td", gates, each)) @ w("out", D, D)


def experts_summed_in_the_product(w, x):
    x, _, _, gates = route(w, x)
    h = gates[..., None] * stacked_hidden(w, x)
    return jnp.tanh(x + jnp.einsum("tef,dfe->td", h, w("down", D, D, EXPERTS))) @ w("out", D, D)


def experts_gathered(w, x):
    x, shares, chosen, _ = route(w, x)
    both = jnp.einsum("td,tkdf->tkf", x, w("gate_up", EXPERTS, D, 2 * D)[chosen])
    h = jax.nn.silu(both[..., ::2] + w("bias", EXPERTS, D)[chosen]) * both[..., 1::2]
    each = jnp.einsum("tkf,tkdf->tkd", h, w("down", EXPERTS, D, D)[chosen])
    return jnp.tanh(x + (shares[..., None] * each).sum(1)) @ w("out", D, D)


def experts_sorted(w, x):
    x, shares, chosen, _ = route(w, x)
    order = jnp.argsort(chosen.ravel())
    sizes, rows = jnp.bincount(chosen.ravel(), length=EXPERTS), x[order // 2]
    gate, up = (jax.lax.ragged_dot(rows, w(n, EXPERTS, D, D), sizes) for n in ("gate", "up"))
    h = jax.nn.silu(gate + w("bias", EXPERTS, D)[chosen.ravel()[order]]) * up
    each = jax.lax.ragged_dot(h, w("down", EXPERTS, D, D), sizes)[jnp.argsort(order)]
    return jnp.tanh(x + (shares[..., None] * each.reshape(-1, 2, D)).sum(1)) @ w("out", D, D)


MIXTURES = [
    experts_in_a_loop,
    experts_stacked,
    experts_gathered,
    experts_summed_in_the_product,
    experts_sorted,
]


def attend(q, k, v, softmax=jax.nn.softmax):
    return softmax(q @ k.mT / q.shape[-1] ** 0.5) @ v


def heads_apart(w, x):
    heads = [
        attend(*(x @ w(f"{n}{h}", D, D // HEADS) + w(f"{n}{h}b", D // HEADS) for n in "qkv"))
        for h in range(HEADS)
    ]
    return jnp.concatenate(heads, -1) @ w("o", D, D)


def heads_summed(w, x):
    y = 0
    for h in range(HEADS):
        both = x @ w(f"qkv{h}", 3 * D // HEADS, D).T + w(f"b{h}", 3 * D // HEADS)
        v, q, k = jnp.split(both, 3, -1)
        y = y + attend(q, k, v) @ w(f"o{h}", D // HEADS, D)
    return y


def heads_fused(w, x):
    q, k, v = jnp.split(x @ w("qkv", D, 3 * D) + w("b", 3 * D), 3, -1)
    y = jax.nn.dot_product_attention(*(y.reshape(*x.shape[:2], HEADS, -1) for y in (q, k, v)))
    return y.reshape(x.shape) @ w("o", D, D)


def heads_mapped(w, x):
    def guarded(logits):
        weights = jnp.exp(logits - jax.lax.stop_gradient(logits.max(-1, keepdims=True)))
        total = weights.sum(-1, keepdims=True)
        return weights / jnp.where(total > 0, total, 1)

    def head(k, q, v, bias, out):
        return attend(x @ q + bias[0], x @ k + bias[1], x @ v + bias[2], guarded) @ out

    size = D // HEADS
    matrices = (w(name, HEADS, D, size) for name in "kqv")
    return jax.vmap(head)(*matrices, w("b", HEADS, 3, size), w("o", HEADS, size, D)).sum(0)


ATTENTIONS = [heads_apart, heads_fused, heads_summed, heads_mapped]


def around(items):
    """Each with the first, both ways, and with the next."""
    pairs = [(items[0], other) for other in items[1:]]
    return [*pairs, *(pair[::-1] for pair in pairs), *itertools.pairwise(items[1:])]


@pytest.mark.parametrize(("source", "target"), around(MIXTURES) + around(ATTENTIONS))
def test_experts_and_heads(source, target):
    ports(source, target)


def test_the_report_names_each_experts_own_source():
    def stacked(w, x):
        each = jnp.tanh(jnp.einsum("btd,edf->btef", x, w("experts", EXPERTS, D, D)))
        return (each * jax.nn.softmax(x @ w("gate", D, EXPERTS))[..., None]).sum(2)

    def looped(w, x):
        shares = jax.nn.softmax(x @ w("router", D, EXPERTS))
        return sum(shares[..., [i]] * jnp.tanh(x @ w(f"e{i}", D, D)) for i in range(EXPERTS))

    found = {layer.target: layer.source for layer in ports(stacked, looped).report.layers}
    assert found == {"router": "gate"} | {f"e{i}": "experts" for i in range(EXPERTS)}


def merged(w, x):
    return jnp.tanh(x @ w("w", D, D) + w("bias", D)) @ w("out", D, D)


def adapted(w, x):
    y = x @ w("w", D, D) + w("bias", D)
    return jnp.tanh(y + 0.5 * (x @ w("a", D, D)) @ w("b", D, D)) @ w("out", D, D)


def adapted_in_the_weights(w, x):
    matrix = w("w", D, D) + 0.5 * w("b", D, D) @ w("a", D, D)
    return jnp.tanh(x @ matrix.T + w("bias", D)) @ w("out", D, D)


def test_a_low_rank_term_on_the_activations():
    assert "einsum" in repr(ports(adapted, merged).plan)
    assert "einsum" not in repr(ports(adapted, adapted).plan)
    assert "einsum" not in repr(ports(adapted, adapted_in_the_weights).plan)
    assert "einsum" not in repr(ports(adapted_in_the_weights, adapted).plan)


def test_lora_linear():
    rngs = nnx.Rngs(0)
    lora, plain = nnx.LoRALinear(D, D, lora_rank=2, rngs=rngs), nnx.Linear(D, D, rngs=rngs)
    ports(randomised(lora), plain)
    started = ports(randomised(plain), lora, warns="no counterpart for lora.lora_b").model
    close(started["lora.lora_a"].value, lora.lora.lora_a[...], 0)


class Normalised(nn.Module):
    wrapper: type

    @nn.compact
    def __call__(self, x):
        layer = self.wrapper(nn.Dense(D))
        return layer(x) if self.wrapper is nn.WeightNorm else layer(x, update_stats=False)


@pytest.mark.parametrize("name", ["WeightNorm", "SpectralNorm"])
def test_normalised_layers_are_viewed_called_and_ported(name):
    if not hasattr(nnx, name):
        pytest.skip("This Flax has no such layer.")

    def build(seed):
        rngs = nnx.Rngs(seed)
        layer = nnx.Linear(D, D, bias_init=nnx.initializers.normal(1), rngs=rngs)
        wrapped = getattr(nnx, name)(layer, rngs=rngs)
        wrapped.eval()
        return wrapped

    close(bridge.view(build(0))(X), build(0)(X))
    ports(build(0), build(1))
    ports(build(0), nnx.Linear(D, D, rngs=nnx.Rngs(2)))
    linen = Normalised(getattr(nn, name))
    ports(bridge.view(linen, randomised(linen.init(KEY, X))), nnx.Linear(D, D, rngs=nnx.Rngs(2)))


def codes_by_index(w, x):
    z, c = x @ w("in", D, D), w("codes", D, D)
    distances = (z**2).sum(-1, keepdims=True) - 2 * z @ c.T + (c**2).sum(1)
    return c[distances.argmin(-1)] @ w("out", D, D)


def codes_one_hot(w, x):
    z, c = x @ w("in", D, D), w("codes", D, D)
    distances = jnp.square(c).sum(0) - 2 * z @ c + jnp.square(z).sum(-1, keepdims=True)
    return jax.nn.one_hot((-distances).argmax(-1), D) @ c.T @ w("out", D, D)


def codes_by_difference(w, x):
    z, c = x @ w("in", D, D), w("codes", D, D)
    return c[((z[..., None, :] - c) ** 2).sum(-1).argmin(-1)] @ w("out", D, D)


def pooling(spread, is_early):
    def forward(w, x):
        latents = w("latents", D, D)
        q = (spread(latents, len(x)) if is_early else latents) @ w("q", D, D) + w("bias", D)
        q = q if is_early else spread(q, len(x))
        return attend(q, x @ w("k", D, D), x @ w("v", D, D)) @ w("o", D, D)

    return forward


POOLINGS = [
    pooling(lambda q, n: jnp.tile(q[None], (n, 1, 1)), True),
    pooling(lambda q, n: jnp.broadcast_to(q, (n, D, D)), True),
    pooling(lambda q, n: jnp.broadcast_to(q, (n, D, D)), False),
    pooling(lambda q, n: q, False),
]


@pytest.mark.parametrize(
    ("source", "target"),
    around([codes_by_index, codes_one_hot, codes_by_difference]) + around(POOLINGS),
)
def test_codebooks_and_learned_queries(source, target):
    ports(source, target)


def positions(offset, is_counted=False):
    def forward(w, tokens):
        steps = jnp.cumsum(tokens >= 0, 1) - 1 if is_counted else jnp.arange(tokens.shape[1])
        x = w("words", D, D)[tokens] + w("places", D + offset, D)[steps + offset]
        return jnp.tanh(x) @ w("out", D, D)

    return forward


@pytest.mark.parametrize("is_counted", [False, True])
def test_a_table_at_an_offset(is_counted):
    longer = model(positions(2, is_counted))(TOKENS)
    ported = ports(longer, positions(0), TOKENS, warns="source never reads a part of places")
    close(ported.model["places"].value, longer["places"].value[2:], 0)
    ports(positions(0), longer, TOKENS, warns="target never reads a part of places")


def test_a_bias_that_softmax_cancels_goes_to_its_place():
    def forward(w, x):
        scores = jnp.tanh(x @ w("a", D, D)) @ w("score", D, 1) + w("cancelled", 1)
        return (jax.nn.softmax(scores, 1) * x).sum(1) @ w("out", D, 1) + w("bias", 1)

    source = model(forward)(X)
    close(ports(source, forward).model.unwrap(), source.unwrap(), 0)


def test_one_array_for_two():
    def shared(w, x):
        return attend(x @ w("qk", D, D), x @ w("qk", D, D), x @ w("v", D, D))

    def apart(w, x):
        return attend(*(x @ w(name, D, D) for name in "qkv"))

    def twice(w, x):
        return jnp.tanh(x @ w("a", D, D) + w("b", D)) @ w("a", D, D) + w("b", D)

    def unshared(w, x):
        return jnp.tanh(x @ w("p", D, D) + w("q", D)) @ w("r", D, D).T + w("s", D)

    for source, target in ((shared, apart), (twice, unshared)):
        ports(source, target)
        with refuses("Cannot port"):
            ports(target, source)


FREQUENCIES = (0.3 ** np.arange(D)).astype("float32")


def waves(frequencies, x, matrix):
    return jnp.tanh((x + jnp.sin(jnp.arange(x.shape[1])[:, None] * frequencies)) @ matrix)


def test_a_constant_that_one_side_stores():
    fixed = model(lambda w, x: waves(FREQUENCIES, x, w("a", D, D)))(X)
    stored = bridge.view(
        lambda w, x: waves(w["f"], x, w["b"].T), {"f": FREQUENCIES, "b": normal(5, D, D)}
    )
    there = ports(fixed, jax.eval_shape(lambda m: m, stored))
    close(there.model["f"].value, FREQUENCIES, 0)
    back = ports(stored, fixed)
    assert back.plan.inverse().apply(back.model).keys() == {"f", "b"}
    changed = bridge.set_arrays(stored, {"f": 2 * FREQUENCIES})
    with refuses("no place for f"):
        back.plan.apply(changed)
    with refuses("Cannot port"):
        bridge.port(changed, fixed, X)


def checked(w, x):
    checkify.check(jnp.isfinite(x).all(), "not finite")
    return merged(w, x)


def test_checks_narrow_draws_and_integer_products():
    ports(checked, merged)

    def noisy(w, x):
        return merged(w, x + jax.random.uniform(KEY, x.shape, "bfloat16").astype(x.dtype))

    ports(noisy, noisy)

    def quantised(w, x, matrix):
        levels = jnp.clip(jnp.round(20 * x), -127, 127).astype("int8")
        return jnp.matmul(levels, matrix, preferred_element_type="int32") * w["scale"] / 500

    integers = (40 * normal(3, D, D)).astype("int8")
    source = bridge.view(lambda w, x: quantised(w, x, w["q"]), {"q": integers, "scale": X[0, 0]})
    target = bridge.view(
        lambda w, x: quantised(w, x, w["t"].T), {"t": 0 * integers, "scale": X[0, 1]}
    )
    close(ports(source, target).model["t"].value, integers.T, 0)


@pytest.mark.parametrize(
    "mistake",
    [
        lambda w, x: jnp.tanh(0.5 * (x @ w("w", D, D)) + w("bias", D)) @ w("out", D, D),
        lambda w, x: (x @ w("w", D, D) + w("bias", D)) @ w("out", D, D),
        lambda w, x: merged(w, jax.nn.standardize(x) * w("scale", D)),
    ],
)
def test_a_missing_scale_activation_or_norm_is_not_absorbed(mistake):
    for source, target in ((merged, mistake), (mistake, merged), (adapted, mistake)):
        with refuses("Cannot port"):
            ports(source, target)
