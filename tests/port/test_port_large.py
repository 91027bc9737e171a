"""Wide models, whose probes are factored, and deep ones, whose repeats are left out."""

import json

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import close, normal, refuses, slow
from hypothesis import given
from hypothesis import strategies as st
from plans import rearranged

import bridge
from bridge._graph.lowrank import LowRank

WIDTH, DEPTH = 512, 7
X = normal(0, 3, WIDTH)


@given(st.integers(0, 2**30))
def test_factored_arrays_compute_what_numpy_does(seed):
    rng = np.random.default_rng(seed)
    arrays = [LowRank.random(rng, (4, 24), 1.0) + 0.5 for _ in range(2)]
    ours, theirs = rearranged(arrays, seed), rearranged([a.dense() for a in arrays], seed)
    line = rng.standard_normal(theirs.shape[-1])
    for function in (
        lambda x: x,
        lambda x: np.subtract(x * line, x / 3) ** 2,
        lambda x: np.sum(x * x, (0,)),
        lambda x: x.reshape(1, -1, len(line)) @ np.outer(line, line)[None],
        np.tanh,
    ):
        np.testing.assert_allclose(np.asarray(function(ours)), function(theirs), 1e-9, 1e-9)


def listed(odd=None, change=None, seed=0):
    def forward(layers, x):
        for i, w in enumerate(layers):
            h = jax.nn.standardize(x) * w["scale"]
            gate = jax.nn.silu(h @ w["gate"])
            x = x + ((change(gate) if i == odd else gate) * (h @ w["up"])) @ w["down"]
        return x

    rng, square = np.random.default_rng(seed), (WIDTH, WIDTH)
    shapes = {"scale": (WIDTH,), "gate": square, "up": square, "down": square}
    return bridge.view(
        forward,
        [
            {
                n: (rng.standard_normal(s, "float32") / s[0] ** (len(s) / 4))
                for n, s in shapes.items()
            }
            for _ in range(DEPTH)
        ],
    )


def scanned():
    def step(x, w):
        up, gate = jnp.split((jax.nn.standardize(x) * w["s"]) @ w["both"].T, 2, -1)
        return x + (up * jax.nn.silu(gate)) @ w["out"].T, None

    shapes = {"s": (WIDTH,), "both": (2 * WIDTH, WIDTH), "out": (WIDTH, WIDTH)}
    stacks = {
        name: jax.ShapeDtypeStruct((DEPTH, *shape), "float32") for name, shape in shapes.items()
    }
    return bridge.view(lambda w, x: jax.lax.scan(step, x, w)[0], stacks)


@pytest.fixture(scope="module")
def ported():
    return bridge.port(listed(), scanned(), X, strict=True)


def test_each_distinct_block_is_checked_once(ported):
    source, report = listed(), ported.report
    close(ported.model(2 * X), source(2 * X), 1e-4)
    assert report.scope.repeated >= DEPTH - 3 and len(report.layers) == 2 * DEPTH
    back = bridge.port(ported.model, listed(seed=1), X, strict=True)
    close(back.model.unwrap(), source.unwrap(), 0)
    assert back.plan == ported.plan.inverse()


@pytest.mark.parametrize("change", [slow(jnp.tanh), lambda gate: gate.clip(max=40)])
def test_one_odd_layer_is_refused_by_its_index(change):
    with refuses("Cannot port") as caught:
        bridge.port(jax.eval_shape(lambda m: m, listed(4, change)), scanned(), X)
    found = caught.value.report.first_divergence
    assert found.target_index == 4 and found.source_path.startswith("4.")


def swap_two_layers(stack):
    stack[3], stack[4] = stack[4], stack[3]


def forget_a_transpose(stack):
    stack[3].pop()


def swap_two_rows(stack):
    order = [1, 0, *range(2, WIDTH)]
    stack[3].append({"op": "take", "axis": 0, "indices": order})


@pytest.mark.parametrize("spoil", [swap_two_layers, forget_a_transpose, swap_two_rows])
def test_a_plan_that_is_wrong_in_a_repeat_is_refused(ported, spoil, tmp_path):
    ported.plan.save(tmp_path / "plan.json")
    data = json.loads((tmp_path / "plan.json").read_text())
    spoil(data["targets"]["out"]["steps"][0]["inputs"])
    (tmp_path / "plan.json").write_text(json.dumps(data))
    source, plan = jax.eval_shape(lambda m: m, listed()), bridge.Plan.load(tmp_path / "plan.json")
    with refuses("index 3 of the scan"):
        bridge.port(source, scanned(), X, plan=plan)


def test_a_difference_that_only_the_number_of_blocks_shows():
    """Each of the target's blocks flips the sign, which an even number of them hides."""

    def chain(sign):
        def forward(layers, x):
            for w in layers:
                x = sign * jnp.tanh(x @ w)
            return x

        return bridge.view(forward, [jax.ShapeDtypeStruct((WIDTH, WIDTH), "float32")] * DEPTH)

    same = bridge.port(chain(1.0), chain(1.0), X).plan
    with refuses("Cannot port"):
        bridge.port(chain(1.0), chain(-1.0), X, plan=same)


@pytest.mark.parametrize(
    ("change", "shown"),
    [
        (lambda x: x, None),
        (lambda x: x[::-1], r"\(2, 4\)"),
        (lambda x: x if x.shape[1] % 2 == 0 or x.shape[1] == 1 else -x, r"\(1, 3\)"),
    ],
)
def test_a_deep_model_is_compared_along_each_axis(change, shown):
    def chain(first):
        def forward(layers, tokens):
            x = first(layers[0][tokens])
            for w in layers[1:]:
                x = x + jnp.tanh(x @ w)
            return x

        return bridge.view(forward, [jax.ShapeDtypeStruct((WIDTH, WIDTH), "float32")] * 16)

    models, x = (chain(lambda x: x), chain(change)), jnp.array([[1, 2, 3, 4]])
    if shown is None:
        assert ((2, 5),) in bridge.port(*models, x, strict=True).report.scope.shapes
    else:
        with pytest.warns(bridge.BridgeWarning, match=shown):
            bridge.port(*models, x)
