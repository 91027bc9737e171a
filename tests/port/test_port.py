import dataclasses
import re

import equinox as eqx
import flax.linen as nn
import haiku as hk
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from helpers import KEY, close, normal, randomised, refuses

import bridge
from bridge.testing import assert_equivalent
from bridge.testing._built_in import SPECIMENS

X, SEQUENCE, IMAGE = normal(0, 3, 4), normal(0, 2, 3, 4), normal(0, 2, 6, 6, 4)


def of(function, seed=0, **shapes):
    return bridge.view(
        function,
        {name: normal(seed + i, *shape) / 2 for i, (name, shape) in enumerate(shapes.items())},
    )


def haiku(function, x, fresh=False):
    net = hk.transform(function)
    params = jax.jit(net.init)(KEY, x)
    return bridge.view(net, params if fresh else randomised(params))


def linen(function, x):
    module = type("Net", (nn.Module,), {"__call__": nn.compact(lambda self, x: function(x))})()
    return bridge.view(module, randomised(jax.jit(module.init)(KEY, x), 1))


def ports(source, target, *args, **options):
    """Port, then run both on an input that the port never saw."""
    ported = bridge.port(source, target, *args, **options)
    other = [a[::-1] * 0.7 if a.dtype == "float32" else a[::-1] for a in args]
    run = jax.jit(lambda m: m(*other))
    close(run(ported.model.eval()), run(source.eval()), 1e-4)
    return ported


def test_square_transformer_with_unrelated_names_and_fresh_weights():
    def old(x):
        for _ in range(2):
            y = hk.LayerNorm(-1, True, True)(x)
            x = x + hk.MultiHeadAttention(2, 2, w_init=hk.initializers.RandomNormal())(y, y, y)
            x = x + hk.Linear(4)(jax.nn.gelu(hk.Linear(4)(hk.LayerNorm(-1, True, True)(x))))
        return x

    class Block(nn.Module):
        @nn.compact
        def __call__(self, x, _):
            x = x + nn.MultiHeadAttention(2, name="a")(nn.LayerNorm(1e-5, name="z")(x))
            return x + nn.Dense(4, name="b")(
                nn.gelu(nn.Dense(4, name="c")(nn.LayerNorm(1e-5, name="y")(x)))
            ), None

    stack = nn.scan(
        nn.remat(Block), variable_axes={"params": 1}, split_rngs={"params": True}, length=2
    )
    target = linen(lambda x: stack()(x, None)[0], SEQUENCE)
    plan = ports(haiku(old, SEQUENCE, fresh=True), target, SEQUENCE).plan
    trained = haiku(old, SEQUENCE)
    close(bridge.set_arrays(target, plan.apply(trained))(SEQUENCE), trained(SEQUENCE), 1e-4)
    close(ports(target, trained, SEQUENCE).plan.apply(target), plan.inverse().apply(target), 0)


def test_channels_first_through_a_flatten_and_back():
    def old(x):
        x = hk.Flatten()(jax.nn.relu(hk.Conv2D(4, 3, 2, padding=[(1, 1)] * 2)(x)))
        x = jax.nn.relu(hk.Linear(36)(jnp.tanh(hk.Linear(4)(x))))
        return hk.Conv2DTranspose(4, (2, 3), 2)(x.reshape(-1, 3, 3, 4))

    nn_, wrap = eqx.nn, eqx.nn.Lambda
    layers = [
        nn_.Conv2d(4, 4, 3, 2, 1, key=KEY),
        wrap(jax.nn.relu),
        wrap(jnp.ravel),
        nn_.Linear(36, 4, key=KEY),
        wrap(jnp.tanh),
    ]
    layers += [
        nn_.Linear(4, 36, key=KEY),
        wrap(lambda x: jax.nn.relu(x).reshape(4, 3, 3)),
        nn_.ConvTranspose2d(4, 4, (2, 3), 2, padding="SAME", key=KEY),
    ]
    source, ones = haiku(old, IMAGE), jnp.ones_like(IMAGE)
    ported = bridge.port(
        source,
        bridge.view(nn_.Sequential(layers), batched=True),
        ones,
        target_args=(ones.transpose(0, 3, 1, 2),),
    )
    close(ported.model(IMAGE.transpose(0, 3, 1, 2)).transpose(0, 2, 3, 1), source(IMAGE), 1e-4)


def test_a_flipped_kernel_and_patches():
    source = haiku(lambda x: hk.Conv2DTranspose(4, (2, 3), 2)(x), IMAGE)
    plan = ports(
        source,
        linen(lambda x: nn.ConvTranspose(4, (2, 3), (2, 2), transpose_kernel=True)(x), IMAGE),
        IMAGE,
    ).plan
    assert "flip" in repr(plan)
    patches = of(
        lambda w, x: (
            x.reshape(2, 3, 2, 3, 2, 4).transpose(0, 1, 3, 5, 2, 4).reshape(2, 3, 3, 16) @ w["w"]
            + w["b"]
        ),
        w=(16, 4),
        b=(4,),
    )
    ports(haiku(lambda x: hk.Conv2D(4, 2, 2)(x), IMAGE), patches, IMAGE)


def test_tables_are_carried_whole_and_ties_kept():
    def sliced(w, tokens):
        return (
            jnp.tanh(w["words"][tokens] + w["places"][: tokens.shape[1]] + w["types"][0])
            @ w["words"].T
        )

    def looked_up(w, tokens):
        places = jnp.cumsum(tokens >= 0, 1) - 1
        x = w["c"][jnp.zeros_like(tokens)] + w["b"].T[places] + jax.nn.one_hot(tokens, 6) @ w["a"].T
        return jnp.tanh(x) @ w.get("head", w["a"])

    tokens = jnp.array([[1, 2, 2], [0, 1, 3]])
    source = of(sliced, words=(6, 6), places=(6, 6), types=(2, 6))
    old, target = source.unwrap(), of(looked_up, 9, a=(6, 6), b=(6, 6), c=(2, 6))
    close(
        ports(source, target, tokens).model.unwrap(),
        [old["words"].T, old["places"].T, old["types"]],
        0,
    )
    close(
        ports(source, bridge.map_arrays(lambda _, a: 0 * a, source), tokens).model.unwrap(), old, 0
    )
    ports(target, source, tokens)
    untied = of(looked_up, 9, a=(6, 6), b=(6, 6), c=(2, 6), head=(6, 6))
    ports(source, untied, tokens)
    with refuses("head"):
        bridge.port(untied, source, tokens)


def test_arithmetic_on_weights():
    def normalised(w, x):
        return jnp.tanh(x @ (w["g"] * w["v"] / jnp.linalg.norm(w["v"], axis=0))) @ (
            w["w"] + 2 * w["a"] @ w["b"]
        )

    def transposed(w, x):
        first = w["v"] * (w["g"] * jax.lax.rsqrt((w["v"] ** 2).sum(1)))[:, None]
        return jnp.tanh(x @ first.T) @ (w["w"] + 2 * w["b"] @ w["a"]).T

    shapes = {"g": (4,), "v": (4, 4), "w": (4, 4), "a": (4, 4), "b": (4, 4)}
    source, plain = (
        of(normalised, **shapes),
        of(lambda w, x: jnp.tanh(x @ (w["p"] / 2)) @ w["q"], p=(4, 4), q=(4, 4)),
    )
    ports(source, of(transposed, 7, **shapes), X)
    with refuses("loses information"):
        ports(source, plain, X).plan.inverse()
    with pytest.warns(bridge.BridgeWarning, match="no counterpart for b"):
        ports(plain, source, X)
    squashed = of(lambda w, x: jnp.tanh(x @ jnp.tanh(w["p"])) @ w["q"], p=(4, 4), q=(4, 4))
    with refuses("cannot be recovered"):
        bridge.port(plain, squashed, X)
    with refuses("with tanh, which a plan cannot express"):
        bridge.port(squashed, plain, X)


def test_several_inputs_structured_outputs_and_custom_derivatives():
    @dataclasses.dataclass
    class Out:
        mean: object
        spread: object

    def old(w, a, b):
        h = jax.checkpoint(jax.nn.softplus)(jnp.concatenate([a, b], -1) @ w["in"])
        return {"mean": h @ w["m"], "spread": h @ w["s"]}

    def new(w, a, b):
        h = jax.nn.softplus(b @ w["b"] + a @ w["a"])
        return Out(spread=h @ w["x"], mean=h @ w["y"])

    source = of(old, **{"in": (8, 4), "m": (4, 4), "s": (4, 4)})
    w = source.unwrap()
    ported = bridge.port(source, of(new, 5, a=(4, 4), b=(4, 4), x=(4, 4), y=(4, 4)), X, 2 * X[::-1])
    close(ported.model.unwrap(), [w["in"][:4], w["in"][4:], w["s"], w["m"]], 0)


def test_bfloat16_into_an_abstract_target():
    x = X.astype("bfloat16")
    source = haiku(
        lambda x: hk.nets.MLP([4, 4, 4], activation=jax.nn.gelu)(hk.LayerNorm(-1, True, True)(x)), x
    )

    def build(rngs):
        kwargs = {"param_dtype": "bfloat16", "rngs": rngs}
        a, b, c = (nnx.Linear(4, 4, **kwargs) for _ in range(3))
        return nnx.Sequential(
            nnx.LayerNorm(4, epsilon=1e-5, **kwargs),
            a,
            nnx.gelu,
            nnx.Dropout(0.1, rngs=rngs),
            b,
            nnx.gelu,
            c,
        )

    with pytest.warns(bridge.BridgeWarning, match="another precision"):
        model = bridge.port(source, nnx.eval_shape(lambda: build(nnx.Rngs(0))), x).model
    close(model["layers.4.kernel"].value, source["mlp.~.linear_1.w"].value, 0)


def test_a_bias_on_one_side():
    plain, biased = (
        haiku(lambda x: hk.Linear(4, with_bias=False)(x), X),
        linen(lambda x: nn.Dense(4)(x), X),
    )
    with pytest.warns(bridge.BridgeWarning, match="no counterpart for Dense_0.bias"):
        assert not ports(plain, biased, X).model["Dense_0.bias"].value.any()
    with refuses("no place for Dense_0.bias"):
        bridge.port(biased, plain, X)
    gru = linen(lambda x: nn.RNN(nn.GRUCell(4, name="gru"))(x), SEQUENCE)
    rngs = nnx.Rngs(0)
    target = nnx.RNN(nnx.GRUCell(4, 4, rngs=rngs), rngs=rngs)
    with refuses("gru.hn.bias"):
        bridge.port(gru, target, SEQUENCE)
    without = bridge.set_arrays(gru, {"gru.hn.bias": np.zeros(4)})
    with pytest.warns(bridge.BridgeWarning, match="no place for gru.hn.bias"):
        ported = bridge.port(without, target, SEQUENCE)
    assert any("gru.hn.bias" in warning for warning in ported.report.warnings)
    close(ported.model.unwrap()(SEQUENCE), without(SEQUENCE))
    with refuses("gru.hn.bias"):
        ported.plan.apply(gru)


@pytest.mark.parametrize(
    ("source", "target"),
    [
        ("haiku", "equinox"),
        ("equinox", "haiku"),
        ("linen", "haiku"),
        ("nnx", "equinox"),
        ("equinox", "linen"),
    ],
)
def test_statistics_are_right_in_eval_in_training_and_after_it(source, target):
    old = SPECIMENS[source].stateful().model().train()
    x = normal(3, 8, 4)
    for _ in range(2):
        old = old.apply(2 * x)[1]
    new = bridge.port(old, SPECIMENS[target].stateful().model(), x).model
    close(new.eval()(x), old.eval()(x))
    (expected, old_after), (found, new_after) = old.apply(x), new.train().apply(x)
    close(found, expected)
    if target != "linen":  # Flax has no counter, so it cannot go on correcting for a short history.
        close(new_after.eval()(x), old_after.eval()(x))
    assert_equivalent(old, new, x, mode="train", grads=True)


def mlp(activation=jax.nn.relu, epsilon=1e-5, extra=False):
    def forward(x):
        x = nn.Dense(4, name="first")(x)
        x = activation(nn.Dense(4, name="second")(nn.LayerNorm(epsilon, name="norm")(x)))
        return nn.Dense(4, name="last")(jnp.tanh(nn.Dense(4, name="extra")(x)) if extra else x)

    return linen(forward, X)


def cnn(padding="SAME", pool=nn.max_pool):
    return linen(lambda x: nn.Dense(4)(pool(nn.Conv(4, (3, 3), 2, padding)(x), (2, 2))), IMAGE)


def attention(heads):
    return linen(lambda x: nn.MultiHeadAttention(heads)(x), SEQUENCE)


@pytest.mark.parametrize(
    ("make", "change", "x", "cause", "path"),
    [
        (mlp, {"activation": jnp.tanh}, X, "activation: ReLU.*tanh", "second"),
        (mlp, {"activation": jax.nn.relu6}, X, "activation.*6", "second"),
        (mlp, {"epsilon": 0.1}, X, "epsilon: 1e-05.*0.1", "first|norm"),
        (mlp, {"extra": True}, X, "missing layer|activation", "extra|last"),
        (cnn, {"padding": 1}, IMAGE, r"padding \(\(0, 1\).*\(\(1, 1\)", "Conv_0"),
        (cnn, {"pool": nn.avg_pool}, IMAGE, "max pooling.*average pooling", "Conv_0"),
        (lambda heads=2: attention(heads), {"heads": 4}, SEQUENCE, "head count", "query|key"),
    ],
)
def test_refusals_name_the_place_and_cause(make, change, x, cause, path):
    with refuses("Cannot port") as caught:
        bridge.port(make(), make(**change), x)
    found = caught.value.report.first_divergence
    assert re.search(cause, found.cause) and re.search(path, found.target_path), found
    assert "test_port.py:" in found.target_line and not caught.value.report.ok


def test_a_layer_that_the_target_lacks():
    with refuses("missing layer(.|\n)*not used: .*last"):
        bridge.port(mlp(extra=True), mlp(), X)


def test_a_padded_vocabulary_is_named_and_ports_with_a_hint():
    source = of(lambda w, ids: w["t"][ids] @ w["a"], t=(6, 4), a=(4, 4))
    target = of(lambda w, ids: w["u"][ids] @ w["b"], 5, u=(8, 4), b=(4, 4))
    ids = jnp.array([[1, 2, 3], [0, 4, 2]])
    with refuses("table of another length: 6 rows in the source, 8 in"):
        bridge.port(source, target, ids)
    hints = {"u": lambda w: jnp.pad(w["t"], ((0, 2), (0, 0)))}
    close(bridge.port(source, target, ids, hints=hints).model(5 - ids), source(5 - ids))


def test_tiny_differences_are_warnings_with_both_values():
    with pytest.warns(bridge.BridgeWarning, match="another (epsilon|activation)"):
        report = bridge.port(mlp(jax.nn.gelu), mlp(lambda x: jax.nn.gelu(x, False), 1e-6), X).report
    assert re.search("1e-05.*1e-06", report.warnings[0]) and re.search(
        "approximate.*exact", report.warnings[1]
    )


def test_what_the_example_does_not_reach_needs_a_hint():
    source = of(lambda w, x: x @ w["a"], a=(4, 4), spare=(4, 4))
    target = of(lambda w, x: x @ w["b"].T, 5, b=(4, 4), other=(4, 4))
    with refuses("hints=.*not filled: other.*not used: spare") as caught:
        bridge.port(source, target, X)
    assert "transpose" in repr(caught.value.plan)
    with pytest.warns(bridge.BridgeWarning, match="not verified"):
        hinted = bridge.port(source, target, X, hints={"other": "spare"})
    close(hinted.model["other"].value, source["spare"].value.T)
    with refuses("does not depend on.*query"):
        bridge.port(attention(2), attention(2), SEQUENCE[:, :1])


def test_the_budget_ends_the_search(monkeypatch):
    monkeypatch.setattr("bridge._match.search.SPARE_TRIES", 1)
    monkeypatch.setattr("bridge._match.search.TRIES_PER_UNIT", 0)
    with refuses("budget of 1 tries"):
        bridge.port(mlp(), mlp(), X)


def test_compare_catches_what_only_training_shows():
    def net(momentum=0.9, rate=0.5, between=jnp.tanh):
        rngs = nnx.Rngs(0)
        return randomised(
            nnx.Sequential(
                nnx.Linear(4, 4, rngs=rngs),
                nnx.BatchNorm(4, momentum=momentum, rngs=rngs),
                between,
                nnx.Dropout(rate, rngs=rngs),
                nnx.Linear(4, 4, rngs=rngs),
            )
        )

    assert bridge.compare(net(), net(), X, mode="train", grads=True).ok
    for other, options, cause in [
        (net(momentum=0.99), {"mode": "train"}, "momentum is 0.9 in the source and 0.99"),
        (net(rate=0.1), {"mode": "train"}, "dropout rate: 0.5 in the source, 0.1"),
        (
            net(between=lambda x: jax.lax.stop_gradient(jnp.tanh(x))),
            {"grads": True},
            "gradients do not",
        ),
    ]:
        assert bridge.compare(net(), other, X).ok
        with pytest.raises(AssertionError, match=cause):
            assert_equivalent(net(), other, X, **options)


def test_compare_finds_the_wrong_array_and_escapes_its_page():
    def forward(w, x):
        return jnp.tanh(jnp.tanh(x @ w["a"]) @ w["<script>"]) @ w["c"]

    good = of(forward, **{"a": (4, 4), "<script>": (4, 4), "c": (4, 4)})
    report = bridge.compare(
        good, bridge.map_arrays(lambda p, a: a.T if "script" in p else a, good), X
    )
    assert not report.ok and report.max_error > 0.01
    assert (
        report.first_divergence.target_path == report.first_divergence.source_path == '"<script>"'
    )
    page = report.to_html()
    assert "<script" not in page and page.count("<circle") == 3 and "http" not in page


def test_gradients_agree_where_rounding_alone_moves_units_across_a_corner():
    def rounded(w, x):
        return jax.nn.relu((x @ w["a"] + 16) - 16 + 4e-7)

    weights, x = {"a": jnp.eye(4) + 0.0}, jnp.array([[1.0, -6e-7, 2.0, -4.5e-7]])
    a = bridge.view(lambda w, x: jax.nn.relu(x @ w["a"] + 4e-7), weights)
    b = bridge.view(rounded, weights)
    slopes = [jax.grad(lambda x, m=m: m(x).sum())(x) for m in (a, b)]
    assert np.abs(slopes[0] - slopes[1]).max() == 1  # As JAX runs them, in float32.
    assert bridge.compare(a, b, x, grads=True).ok
