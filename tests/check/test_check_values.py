"""Models that differ only for some values, and equal ones that are spelt differently."""

import dataclasses
import pathlib
import re

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from helpers import KEY, close, normal, randomised, refuses
from jax import lax
from jax.experimental import checkify
from jax.nn import gelu, leaky_relu, relu, relu6, sigmoid, silu, softmax
from verdicts import TOKENS, WIDTH, X, agree, assert_shows, differ, mlps, pair, warn

import bridge
from bridge._check.check import check
from bridge._check.findings import Cause
from bridge._port.subject import Example, subject_of

BOTH_TYPES = pytest.mark.parametrize("dtype", ["float32", "bfloat16"])


def centred(h):
    return h - h.mean(-1, keepdims=True)


def norm(h, epsilon=1e-5):
    return centred(h) * lax.rsqrt(jnp.mean(centred(h) ** 2, -1, keepdims=True) + epsilon)


def fast_norm(h):
    variance = jnp.maximum(0, jnp.mean(h * h, -1, keepdims=True) - h.mean(-1, keepdims=True) ** 2)
    return centred(h) / jnp.sqrt(variance + 1e-5)


def doubled_until(limit):
    return lambda h: lax.while_loop(lambda h: jnp.abs(h).sum() < limit, lambda h: 2 * h + 0.1, h)


DIFFERENT = {
    "a cap": ("limit", lambda h: relu6(h) / 6, lambda h: relu(h) / 6),
    "a far cap": ("limit", relu, lambda h: jnp.clip(h, 0, 5000)),
    "another rounding": ("rounding", jnp.floor, jnp.ceil),
    "a mean for a maximum": (
        "operation",
        lambda h: h - h.max(-1, keepdims=True),
        lambda h: h - h.mean(-1, keepdims=True),
    ),
    "a leak": ("activation", relu, leaky_relu),
    "a soft cap": ("limit", lambda h: 30 * jnp.tanh(h / 30), lambda h: h),
    "another soft cap": ("limit", lambda h: 30 * jnp.tanh(h / 30), lambda h: 50 * jnp.tanh(h / 50)),
    "quick GELU": ("activation", gelu, lambda h: h * sigmoid(1.702 * h)),
    "a branch not taken": (
        "branch",
        lambda h: lax.cond(h.max() > 50, jnp.tanh, relu, h),
        lambda h: lax.cond(h.max() > 50, jnp.sin, relu, h),
    ),
    "a branch on a sum": (
        "branch",
        lambda h: lax.cond(h.sum() < -300, lambda h: 2 * h, relu, h),
        relu,
    ),
    "another axis": ("axis", softmax, lambda h: softmax(h, 0)),
    "a scale": ("scale", lambda h: silu(h) * 0.3, lambda h: silu(h) * 0.33),
}


@BOTH_TYPES
@pytest.mark.parametrize("case", DIFFERENT)
def test_different_functions_are_refused(case, dtype):
    kind, first, second = DIFFERENT[case]
    differ(kind, *mlps(first, second, dtype), (X / 10).astype(dtype))


@pytest.mark.parametrize("case", ["a leak", "a soft cap"])
def test_one_cast_to_bfloat16_hides_nothing(case):
    kind, *functions = DIFFERENT[case]
    casting = [lambda h, f=f: f(h).astype("bfloat16").astype("float32") for f in functions]
    differ(kind, *mlps(*casting), X)


def test_a_narrow_band_and_a_loop_are_reached():
    banded = mlps(lambda h: jnp.where(jnp.abs(h - 7.5) < 0.01, 0, h), lambda h: h)
    for models in (banded, mlps(doubled_until(3), lambda h: h)):
        report = bridge.compare(*models, X)
        assert not report.ok
        assert_shows(report.witness, *models)


EQUAL = {
    "a cap": (relu6, lambda h: 6 * jnp.clip(h / 6, 0, 1)),
    "ReLU": (relu, lambda h: jnp.where(h > 0, h, 0)),
    "SiLU": (silu, lambda h: h / (1 + jnp.exp(-h))),
    "softmax": (softmax, lambda h: jnp.exp(h) / jnp.exp(h).sum(-1, keepdims=True)),
    "a reciprocal": (lambda h: jnp.tanh(h / 7**0.5), lambda h: jnp.tanh(h * 7**-0.5)),
    "a split scale": (lambda h: h * h / 5**0.5, lambda h: jnp.square(h * 5**-0.25)),
    "tanh GELU": (
        gelu,
        lambda h: 0.5 * h * (1 + jnp.tanh(0.7978845608 * h * (1 + 0.044715 * h * h))),
    ),
    "GELU by a sigmoid": (gelu, lambda h: h * sigmoid(1.5957691216 * (h + 0.044715 * h**3))),
    "exact GELU": (lambda h: gelu(h, False), lambda h: h * (1 + lax.erf(h / 2**0.5)) / 2),
    "softplus": (jax.nn.softplus, lambda h: jnp.log(1 + jnp.exp(h))),
    "a norm": (norm, fast_norm),
    "a branch": (
        lambda h: lax.cond(h.sum() > 90, jnp.tanh, relu, h),
        lambda h: jnp.where(h.sum() <= 90, relu(h), jnp.tanh(h)),
    ),
    "a far cap": (lambda h: jnp.minimum(h, 2e4), lambda h: jnp.where(h > 2e4, 2e4, h)),
    "a loop": (doubled_until(40), doubled_until(40)),
}


@BOTH_TYPES
@pytest.mark.parametrize("case", EQUAL)
def test_equal_functions_are_quiet(case, dtype):
    agree(*mlps(*EQUAL[case], dtype), X.astype(dtype))


def test_linear_algebra_that_runs_in_float32_is_quiet():
    def gram(h):
        return h.T @ h + jnp.eye(WIDTH)

    agree(
        *mlps(lambda h: jnp.linalg.solve(gram(h), h.T).T, lambda h: h @ jnp.linalg.inv(gram(h))), X
    )


def test_a_huge_output_column_hides_nothing():
    def model(activation):
        return lambda w, x: activation(x @ w["a"]) @ w["b"] + jnp.zeros(WIDTH).at[0].set(-1e5)

    shapes = {"a": (WIDTH, WIDTH), "b": (WIDTH, WIDTH)}
    differ("activation", *pair(model(relu), model(silu), **shapes), X)
    source, target = pair(model(relu), model(relu), **shapes)
    agree(source, target, X)
    other = bridge.set_arrays(target, {"new_b": 1.01 * target["new_b"].value})
    report = bridge.compare(source, other, X)
    assert (
        report.first_divergence.kind == "weights" and report.first_divergence.target_path == "new_b"
    )
    assert_shows(report.witness, source, other)


@BOTH_TYPES
@pytest.mark.parametrize("row", [0, 37])
def test_a_zeroed_row_of_a_table(row, dtype):
    def plain(w, tokens):
        return jnp.tanh(w["table"][tokens]) @ w["a"]

    def zeroed(w, tokens):
        return jnp.tanh(w["table"][tokens] * (tokens != row)[..., None]) @ w["a"]

    def by_one_hot(w, tokens):
        return jnp.tanh(jax.nn.one_hot(tokens, 500, dtype=dtype) @ w["table"]) @ w["a"]

    shapes = {"table": (500, WIDTH), "a": (WIDTH, WIDTH)}
    differ("mask", *pair(zeroed, plain, dtype, **shapes), TOKENS)
    agree(*pair(by_one_hot, plain, dtype, **shapes), TOKENS)


def test_a_row_that_is_zeroed_in_the_table_itself():
    def model(edit):
        return lambda w, tokens: edit(w["table"])[tokens] @ w["a"]

    models = pair(
        model(lambda t: t.at[0].set(0)), model(lambda t: t), table=(500, WIDTH), a=(WIDTH, WIDTH)
    )
    report = bridge.compare(*models, TOKENS)
    assert not report.ok
    assert_shows(report.witness, *models)
    with refuses("Cannot port"):
        bridge.port(*models, TOKENS)


def test_a_limit_on_a_weight():
    def model(limit):
        return lambda w, x: x @ w["a"] * jnp.exp(limit(w["heat"]))

    models = pair(
        model(lambda t: jnp.minimum(t, 4.6)), model(lambda t: t), a=(WIDTH, WIDTH), heat=(1,)
    )
    differ("limit", *models, X)


class Norm(nnx.Module):
    def __init__(self, crosswise, trains):
        self.linear = nnx.Linear(WIDTH, WIDTH, rngs=nnx.Rngs(0))
        self.mean, self.var = (nnx.BatchStat(1 + jnp.abs(normal(i, WIDTH))) for i in (1, 2))
        self.crosswise, self.trains = crosswise, trains

    def __call__(self, x, train=False):
        x, mean, var = self.linear(x), self.mean[...], self.var[...]
        if train and self.trains:
            self.mean[...], self.var[...] = 0.9 * mean + 0.1 * x.mean(0), 0.9 * var + 0.1 * x.var(0)
        mean, var = (var, mean) if self.crosswise else (mean, var)
        return (x - mean) / jnp.sqrt(var + 1e-5)


@pytest.mark.parametrize("trains", [True, False])
def test_running_statistics_read_crosswise(trains):
    agree(Norm(False, trains), Norm(False, trains), X)
    differ("statistics", *(bridge.view(Norm(each, trains)) for each in (False, True)), X)


def test_the_source_gives_nan_on_some_probes():
    def model(after):
        return lambda w, x: after(jnp.log(1 - x)) @ w["a"]

    x, shapes = jax.random.uniform(KEY, (3, WIDTH), maxval=0.99), {"a": (WIDTH, WIDTH)}
    report = agree(*pair(model(jnp.tanh), model(jnp.tanh), **shapes), x)
    assert report.scope.identical > 0 and any("example" in check.name for check in report.checks)
    differ("limit", *pair(model(lambda h: h), model(lambda h: jnp.minimum(h, 3)), **shapes), x)
    never = model(lambda h: jnp.sqrt(-1 - h * h))
    report = bridge.compare(*pair(never, never, **shapes), x)
    assert not report.ok and "NaN" in report.first_divergence.cause


@BOTH_TYPES
def test_differences_of_degree_are_warnings_with_both_values(dtype):
    x = (X / 100).astype(dtype)
    warn("epsilon: 1e-05 .* 1e-12", *mlps(norm, lambda h: norm(h, 1e-12), dtype), x)
    warn("approximate GELU.*exact GELU", *mlps(gelu, lambda h: gelu(h, False), dtype), x)


def test_an_epsilon_in_another_place_or_none():
    without = mlps(lambda h: norm(h, 1e-3), lambda h: centred(h) / h.std(-1, keepdims=True))
    warn("epsilon: 0.001 .* none", *without, X / 100)
    outside = mlps(norm, lambda h: centred(h) / (h.std(-1, keepdims=True) + 1e-5))
    warn("under the root.*in the divisor", *outside, X)


def test_a_warning_does_not_excuse_a_difference():
    differ("limit", *mlps(lambda h: relu6(4 * norm(h)), lambda h: relu(4 * norm(h, 1e-6))), X)


def test_narrower_weights_and_narrower_arithmetic():
    def linear(**types):
        return randomised(nnx.Linear(WIDTH, WIDTH, rngs=nnx.Rngs(0), **types))

    with pytest.warns(bridge.BridgeWarning, match="float32 in the source, bfloat16 in the target"):
        ported = bridge.port(linear(), linear(param_dtype=jnp.bfloat16), X)
    assert ported.model["kernel"].value.dtype == "bfloat16" and len(ported.report.warnings) == 1
    rounding = mlps(
        jnp.tanh, lambda h: jnp.tanh(h.astype("bfloat16") / 0.7 * 0.7).astype("float32")
    )
    warn("precision: float32 .* bfloat16", *rounding, X)


def test_a_branch_that_nothing_reaches():
    def guarded(other):
        return lambda h: lax.cond(jnp.abs(h).sum() < -1, other, relu, h)

    report = warn(
        "no input reached.*test_check_values.py", *mlps(guarded(jnp.tanh), guarded(jnp.sin)), X
    )
    assert report.scope.not_reached
    agree(*mlps(guarded(jnp.tanh), guarded(jnp.tanh)), X)


def test_a_weight_that_nothing_reads():
    def forward(w, x):
        return x @ w["a"]

    plain = bridge.view(forward, {"a": normal(1, WIDTH, WIDTH)})
    warn(
        "source's spare", bridge.view(forward, {**plain.unwrap(), "spare": normal(2, 3)}), plain, X
    )


def test_a_weight_that_neither_reads_goes_by_its_path():
    source = bridge.view(
        lambda w, x: x @ w["a"], {"a": normal(1, WIDTH, WIDTH), "spare": normal(2, 3)}
    )
    with pytest.warns(bridge.BridgeWarning, match="spare.*not verified"):
        ported = bridge.port(source, bridge.map_arrays(lambda _, a: 0 * a, source), X)
    close(ported.model, source, 0)


def test_arguments_that_both_take_are_varied_and_others_are_noted():
    def scaled(w, x, heat=1.0):
        return x @ w["a"] / heat

    shapes = {"a": (WIDTH, WIDTH)}
    ignoring = pair(scaled, lambda w, x, heat: x @ w["a"], **shapes)
    for one in (1.0, jnp.ones(())):
        assert not bridge.compare(*ignoring, X, one).ok
    source, target = pair(scaled, lambda w, x: x @ w["a"], **shapes)
    assert "heat" in agree(source.partial(heat=1.0), target, X).notes[0]
    report = agree(source, target, X, kwargs={"heat": jnp.ones(())}, target_kwargs={})
    assert "source's heat" in report.notes[0]


def test_checks_draws_in_bfloat16_and_integer_products_port():
    def checked(w, x):
        checkify.check(jnp.isfinite(x).all(), "not finite")
        return jnp.tanh(x @ w["a"])

    def noisy(w, x):
        return x @ w["a"] + jax.random.normal(KEY, x.shape, "bfloat16")

    def quantised(w, x):
        narrow = (
            jnp.round(60 * x).astype("int8"),
            jnp.arange(-32, 32, dtype="int8").reshape(8, 8) * 3,
        )
        return lax.dot(*narrow, preferred_element_type="int32").astype("float32") / 1e4 @ w["a"]

    for forward in (checked, noisy, quantised):
        source, target = pair(forward, forward, a=(WIDTH, WIDTH))
        agree(source, target, X)
        blank = bridge.map_arrays(lambda _, a: 0 * a, target)
        close(bridge.port(source, blank, X).model, target, 0)


def test_the_layer_inside_a_scan_and_its_page():
    def looped(w, x):
        for i in range(4):
            x = (relu6 if i == 2 else relu)(x @ w["stack"][i])
        return x

    def scanned(w, x):
        return lax.scan(lambda x, matrix: (relu(x @ matrix), None), x, w["stack"])[0]

    report = differ("limit", *pair(looped, scanned, stack=(4, WIDTH, WIDTH)), X)
    found = report.first_divergence
    assert found.target_index == 2 and found.source_index is None and "index 2" in str(found)
    assert [layer.error > 1e-3 for layer in report.layers] == [False, False, False, True]
    page = report.to_html()
    assert "first to differ: new_stack[3]" in page and "Scope" in page


def test_a_wrong_plan_cannot_pass():
    """Even where no input of the ordinary sort would read the misplaced weights."""

    def forward(w, tokens):
        return relu(w["table"][tokens]) @ w["a"]

    source, target = pair(forward, forward, table=(40, WIDTH), a=(WIDTH, WIDTH))
    plan = bridge.port(source, target, TOKENS).plan
    subject = subject_of(source, target, Example((TOKENS,), None, None, None, None), "eval")
    assert check(dataclasses.replace(subject, plan=plan)).difference is None
    rows = {"op": "take", "axis": 1, "indices": [*range(38), 39, 38]}
    plan._steps["new_table"] = [*plan._steps["new_table"], rows]
    assert check(dataclasses.replace(subject, plan=plan)).difference is not None


def test_compare_without_a_plan():
    """The hidden units are in another order, so no array is the other's."""
    source, target = mlps(relu, relu)
    order, w = np.roll(np.arange(WIDTH), 3), source.unwrap()
    shuffled = {"new_a": w["a"][:, order].T, "new_bias": w["bias"][order], "new_b": w["b"][order].T}
    report = bridge.compare(source, bridge.set_arrays(target, shuffled), X)
    assert report.ok and not report.warnings and not report.scope.any_weights
    capped = bridge.set_arrays(mlps(relu, relu6)[1], shuffled)
    assert bridge.compare(source, capped, X / 10).first_divergence.kind == "limit"


class Dropping(nn.Module):
    drop: object

    @nn.compact
    def __call__(self, x, train=False):
        x = nn.Dense(WIDTH)(x)
        return nn.Dense(WIDTH)(self.drop(x, self.make_rng("dropout")) if train else x)


def dropping(drop):
    module = Dropping(drop)
    return bridge.view(module, randomised(module.init(KEY, X)))


def test_two_draws_that_are_mixed_before_they_meet_a_value():
    def shaken(rate):
        def drop(h, key):
            first, second = jax.random.split(key)
            spread = jax.random.uniform(first, h.shape)
            return jnp.maximum(spread, jax.random.bernoulli(second, rate, h.shape)) * h

        return dropping(drop)

    assert bridge.compare(shaken(0.5), shaken(0.5), X, mode="train").ok
    assert not bridge.compare(shaken(0.5), shaken(0.8), X, mode="train").ok


def by_keeping(h, key, rate=0.2, shape=None):
    return jnp.where(jax.random.bernoulli(key, 1 - rate, shape or h.shape), h / (1 - rate), 0)


@pytest.mark.parametrize("options", [{"mode": "train"}, {"kwargs": {"train": True}}], ids=str)
@pytest.mark.parametrize(
    ("drop", "cause"),
    [
        (lambda h, key: jnp.where(jax.random.bernoulli(key, 0.2, h.shape), 0, h / 0.8), None),
        (lambda h, key: h * (jax.random.uniform(key, h.shape[::-1]).T >= 0.2) * 1.25, None),
        (lambda h, key: by_keeping(h, jax.random.fold_in(key, 1)), None),
        (lambda h, key: jnp.where(jax.random.bernoulli(key, 0.2, h.shape), 0, h), "scale"),
        (lambda h, key: by_keeping(h, key, 0.25), "rate: 0.2 in the source, 0.25"),
        (lambda h, key: by_keeping(h, key, shape=(1, WIDTH)), "independent draws"),
        (lambda h, key: h, "only the source"),
        (lambda h, key: by_keeping(h, jax.random.key(0)), "only the source"),
    ],
)
def test_dropout_is_compared_as_a_function(drop, cause, options):
    report = bridge.compare(dropping(by_keeping), dropping(drop), X, **options)
    assert report.ok == (cause is None) and not report.warnings, report
    assert cause is None or (
        report.first_divergence.kind == "dropout" and cause in report.first_divergence.cause
    ), report


def on_inputs(first, second):
    def around(function):
        return lambda w, *args: function(*args).astype("float32") @ w["a"]

    return pair(around(first), around(second), a=(WIDTH, WIDTH))


def top_two(h):
    return jax.nn.one_hot(lax.top_k(h, 2)[1], WIDTH).sum(1)


ZEROS = jnp.zeros((3, WIDTH), int)
ON_RARE_INPUTS = {
    "halves": (jnp.round, lambda x: jnp.floor(x + 0.5), X),
    "ties": (top_two, lambda x: x >= lax.top_k(x, 2)[0][:, -1:], X),
    "missing values": (lambda x: jnp.where(jnp.isnan(x), 0, x), lambda x: x, X),
    "bright pixels": (lambda x: x, lambda x: x.astype("int8"), ZEROS.astype("uint8")),
    "an ignored label": (lambda y: y != -100, lambda y: y != -1, ZEROS),
}


@pytest.mark.parametrize("case", ON_RARE_INPUTS)
def test_rare_inputs(case):
    *functions, example = ON_RARE_INPUTS[case]
    models = on_inputs(*functions)
    report = bridge.compare(*models, example)
    assert not report.ok
    assert_shows(report.witness, *models)


ON_EXACT_VALUES = {
    "halves to even": (jnp.round, lax.round),
    "halves upwards": (jnp.round, lambda h: jnp.floor(h + 0.5)),
    "a threshold": (lambda h: (h > 1.5) * h, lambda h: (h >= 1.5) * h),
}


@pytest.mark.parametrize("case", ON_EXACT_VALUES)
def test_a_difference_that_takes_an_exact_value_after_a_layer(case):
    def first(step):
        return lambda w, x: step(x @ w["a"]) @ w["b"]

    def deep(step):
        return lambda w, x: step(jnp.sin(x @ w["a"] + 1) @ w["b"])

    functions, shapes = ON_EXACT_VALUES[case], dict.fromkeys("ab", (WIDTH, WIDTH))
    for models in (mlps(*functions), pair(*map(first, functions), **shapes)):
        report = bridge.compare(*models, X)
        assert not report.ok
        assert_shows(report.witness, *models)
    with pytest.raises(bridge.PortError):
        bridge.port(*pair(*map(deep, functions), **shapes), X, strict=True)


def test_the_manual_lists_every_cause():
    page = (pathlib.Path(__file__).parents[2] / "docs/verification.md").read_text("utf-8")
    table = page.partition("| `kind` |")[2].partition("\n\n")[0]
    assert set(re.findall(r"`(\w+)`", table)) == set(Cause)


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_counting_in_bfloat16(dtype):
    def waves(counted_in):
        def forward(w, steps):
            angles = steps.astype(counted_in)[:, None] * (0.5 ** np.arange(WIDTH, dtype="float32"))
            return jnp.sin(angles).astype(dtype) @ w["a"]

        return forward

    models = pair(waves("float32"), waves("bfloat16"), dtype, a=(WIDTH, WIDTH))
    warn("precision: float32 .* bfloat16", *models, jnp.array([1, 2, 999]))
