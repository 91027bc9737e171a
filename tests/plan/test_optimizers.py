"""Each of Optax's optimizers through a plan: transposed, scaled, shifted and with new arrays."""

import inspect
import warnings

import jax
import numpy as np
import optax
import pytest
from helpers import close, normal, refuses
from plans import TRANSPOSE, source, write_plan

import bridge
from bridge._plan.training import laws
from bridge._plan.training.pairing import paired
from bridge._plan.training.probe import Probe, Unobservable
from bridge._plan.training.trees import Parameters, tree_of
from bridge.testing._optimizers import OPTIMIZERS, resumed

QUICK = {"adamw", "adafactor", "novograd", "sm3", "contrib.muon", "contrib.sam", "masked"}
STATELESS = {"fromage", "sign_sgd", "polyak_sgd"}
NOISY = ["differs, with a warning"] * 2
OTHERWISE = {
    "noisy_sgd": NOISY,
    "contrib.dpsgd": NOISY,
    "contrib.sophia": ["resumes, with a warning"] * 2,
    "contrib.galore": ["refused: 0.base_optimizer_state.mu"] * 2,
    "flatten": ["refused: 0.mu"] * 2,
    "adaptive_grad_clip": ["differs, unseen", "differs, with a warning"],
    "centralize": ["differs, unseen", "differs, with a warning"],
}


def each(names, quick=QUICK):
    return pytest.mark.parametrize(
        "name", [pytest.param(n, marks=() if n in quick else pytest.mark.slow) for n in names]
    )


@each(OPTIMIZERS, quick=("adamw", "sm3"))
def test_twelve_transposed_layers_resume_with_the_same_losses(name):
    *found, fresh = resumed(name)
    assert found == OTHERWISE.get(name, ["resumes", "resumes"])
    if name not in STATELESS and "linesearch" not in name:
        assert fresh == "differs"


def test_every_optimizer_that_optax_exports_is_tried():
    for prefix, module in (("", optax), ("contrib.", optax.contrib)):
        for name, function in inspect.getmembers(module, inspect.isfunction):
            takes = inspect.signature(function).parameters.keys()
            is_whole = takes & {"learning_rate", "max_learning_rate"} and "scale_by" not in name
            if is_whole and not name.startswith(("_", "get_")) and name != "schedule_free":
                assert prefix + name in OPTIMIZERS


@pytest.fixture
def plan_of(tmp_path):
    def make(old, new, steps):
        return bridge.Plan.load(write_plan(tmp_path / "plan.json", old, new, steps))

    return make


def stepped(tx, params, gradients, state=None):
    state = tx.init(params) if state is None else state
    for grads in gradients:
        updates, state = tx.update(grads, state, params)
        params = optax.apply_updates(params, updates)
    return params, state


def drawn(seed, like):
    return {name: normal(10 * seed + i, *like[name].shape) for i, name in enumerate(like)}


def carried(plan, state, **options):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", bridge.BridgeWarning)
        result = plan.apply_optimizer(state, **options)
    return result, " ".join(str(each.message) for each in caught)


SCALED = {
    "adam": optax.adam(0.01),
    "adamax": optax.adamax(0.01),
    "adopt": optax.contrib.adopt(0.01),
    "adagrad": optax.adagrad(0.01),
    "lion": optax.lion(0.01, weight_decay=0),
    "sgd": optax.sgd(0.01, 0.9),
    "lars": optax.lars(0.01),
    "rmsprop": optax.rmsprop(0.01, momentum=0.9),
    "chained": optax.chain(optax.scale_by_rms(), optax.scale_by_adam(), optax.scale(-0.01)),
}


@pytest.mark.parametrize("factor", [4.0, -0.25])
@pytest.mark.parametrize("name", SCALED)
def test_a_scaled_state_is_what_the_same_history_would_have_left(plan_of, name, factor):
    """The reference sees the scaled weights, and the gradients that the chain rule gives them."""
    tx, old = SCALED[name], {"w": normal(0, 4, 4)}
    plan = plan_of(old, old, {"w": source("w", TRANSPOSE, {"op": "scale", "value": factor})})
    theirs = ours = tx.init(old)
    for seed in range(1, 4):
        grads = drawn(seed, old)
        theirs = tx.update(grads, theirs, old)[1]
        ours = tx.update({"w": grads["w"].T / factor}, ours, {"w": old["w"].T * factor})[1]
    found, said = carried(plan, theirs, into=tx.init(old), optimizer=tx)
    jax.tree.map(lambda a, b: np.testing.assert_allclose(a, b, 1e-3, 1e-7), found, ours)
    assert "one learning rate now means another step" in said
    for options in ({}, {"into": tx.init(old)}):
        try:
            found = carried(plan, theirs, **options)[0]
        except bridge.BridgeError as error:
            assert name not in ("adam", "sgd", "lion")
            assert "State) cannot follow w" in str(error) and "optimizer=" in str(error)
        else:
            jax.tree.map(lambda a, b: np.testing.assert_allclose(a, b, 1e-3, 1e-7), found, ours)


@pytest.mark.parametrize("given", ["nothing", "into", "optimizer"])
@pytest.mark.parametrize(
    "tx", [optax.contrib.schedule_free_adamw(0.01), optax.rprop(0.01), optax.adagrad(0.01)]
)
def test_an_array_that_only_the_target_has_starts_as_init_starts_it(plan_of, tx, given):
    old = {"w": normal(0, 4, 4)}
    new = {**old, "scale": np.ones(4, "float32")}
    ones = [{"op": "full", "shape": [4], "value": 1.0}]
    plan = plan_of(old, new, {"w": source("w"), "scale": ones})
    old, state = stepped(tx, old, [drawn(1, old), drawn(2, old)])
    fresh = tx.init({**new, **old})
    options = {"nothing": {}, "into": {"into": fresh}, "optimizer": {"optimizer": tx}}[given]
    try:
        found = carried(plan, state, **options)[0]
    except bridge.BridgeError as error:
        assert given == "nothing" and "cannot follow scale" in str(error) and "into=" in str(error)
        return
    fields = [
        [each for each in jax.tree.leaves(tree, lambda x: type(x) is dict) if type(each) is dict]
        for tree in (found, fresh, state)
    ]
    assert fields[0]
    for ours, first, theirs in zip(*fields, strict=True):
        close(ours, {"scale": first["scale"], "w": theirs["w"]})


def test_a_copy_of_the_weights_is_shifted_with_them(plan_of):
    tx, old = optax.contrib.schedule_free_sgd(0.01), {"w": normal(0, 4)}
    plan = plan_of(old, old, {"w": source("w", {"op": "shift", "value": 1.0})})
    gradients = [drawn(1, old), drawn(2, old)]
    state = stepped(tx, old, gradients)[1]
    expected = stepped(tx, {"w": old["w"] + 1}, gradients)[1]
    for options in ({}, {"into": tx.init(old)}, {"into": tx.init(old), "optimizer": tx}):
        close(carried(plan, state, **options)[0], expected)


@pytest.mark.parametrize("shape", [(4, 4), (3, 5), (5, 2, 3)])
@pytest.mark.parametrize("is_given", [False, True])
@each(["adafactor", "novograd", "sm3"])
def test_summaries_of_rows_and_columns_follow_a_transpose(plan_of, name, shape, is_given):
    tx, old = OPTIMIZERS[name](optax), {"w": normal(0, *shape)}

    def turned(tree):
        return {"w": tree["w"].T}

    axes = list(range(len(shape)))[::-1]
    plan = plan_of(old, turned(old), {"w": source("w", {"op": "transpose", "axes": axes})})
    old, state = stepped(tx, old, [drawn(1, old), drawn(2, old)])
    found = plan.apply_optimizer(state, **({"into": tx.init(turned(old))} if is_given else {}))
    later = [drawn(3, old), drawn(4, old)]
    close(
        stepped(tx, turned(old), map(turned, later), found)[0],
        turned(stepped(tx, old, later, state)[0]),
    )


def test_what_cannot_be_carried_is_refused_by_name_or_starts_afresh(plan_of):
    tx, old = optax.novograd(0.01), {"q": normal(0, 4, 4), "k": normal(1, 4, 4)}
    old["b"] = normal(2, 4)
    new = {"qk": normal(0, 4, 8), "b": old["b"]}
    joined = [{"op": "concatenate", "axis": 1, "inputs": [source("q"), source("k")]}]
    plan = plan_of(old, new, {"qk": joined, "b": source("b")})
    state = stepped(tx, old, [drawn(1, old)])[1]
    with refuses(r"0.nu \(ScaleByNovogradState\) cannot follow qk"):
        plan.apply_optimizer(state, into=tx.init(new))
    found, said = carried(plan, state, into=tx.init(new), missing="keep")
    assert "nu (ScaleByNovogradState) starts afresh for qk" in said and found[0].nu["qk"] == 0
    close(found[0].mu["qk"], np.concatenate([state[0].mu["q"], state[0].mu["k"]], 1))
    lamb = optax.lamb(0.01)
    said = carried(plan, lamb.init(old), into=lamb.init(new), optimizer=lamb)[1]
    assert "treats each array as a whole, and the plan joins or splits qk" in said
    adam = optax.chain(optax.clip_by_global_norm(1e-3), optax.adamw(0.01))
    assert not carried(plan, adam.init(old), into=adam.init(new), optimizer=adam)[1]


@pytest.mark.parametrize("is_given", [False, True])
def test_a_weight_named_like_a_hyperparameter(plan_of, is_given):
    tx = optax.inject_hyperparams(optax.adam)(optax.linear_schedule(0.1, 0.0, 9))
    old = {"b1": normal(0, 4), "w1": normal(1, 4, 4)}
    new = {"b2": old["b1"], "eps": old["w1"].T}
    plan = plan_of(old, new, {"b2": source("b1"), "eps": source("w1", TRANSPOSE)})
    grads = drawn(1, old)
    state = stepped(tx, old, [grads])[1]
    expected = stepped(tx, new, [{"b2": grads["b1"], "eps": grads["w1"].T}])[1]
    close(plan.apply_optimizer(state, **({"into": tx.init(new)} if is_given else {})), expected)


def test_another_optimizer_is_refused(plan_of):
    old = {"w": normal(0, 4, 4)}
    plan, state = plan_of(old, old, {"w": source("w")}), optax.adam(0.1).init(old)
    for other in (optax.lion(0.1), optax.chain(optax.clip(1.0), optax.adam(0.1)), optax.sgd(0.1)):
        with refuses("The two optimizers differ at"):
            plan.apply_optimizer(state, into=other.init(old))
    with refuses("The two optimizers differ at"):
        plan.apply_optimizer(optax.sgd(0.1).init(old), into=state)
    with refuses("has v, which the plan's source lacks"):
        plan.apply_optimizer(optax.adam(0.1).init({"v": old["w"]}), into=state)
    with refuses("takes a state", TypeError):
        plan.apply_optimizer(state, into=optax.adam(0.1))


@each(sorted(OPTIMIZERS.keys() - {"lookahead", "flatten", "contrib.dpsgd"}))
def test_what_is_assumed_of_a_class_is_what_its_optimizer_does(plan_of, name):
    tx, old = OPTIMIZERS[name](optax), {"w": normal(0, 4, 4)}
    side = Parameters(plan_of(old, old, {"w": source("w")})._entries.targets)
    observed = laws.Observed(Probe(tx, tree_of(old), side, is_shrunk=False))
    declared, state = laws.Declared(), tx.init(old)
    for part in paired(tree_of(state), tree_of(state), (side, side)).walk():
        if not part.ours or part.ours["w"].keys() != {()}:
            continue
        first = np.asarray(part.ours["w"][()].value)
        if np.array_equal(first, old["w"]):
            assert (part.owner, part.node.key) in laws._WEIGHTS
        elif (start := declared.start(part, "w")) is not None:
            # Yogi has Adam's class, and starts at 1e-6 where Adam starts at 0.
            assert np.abs(first - start).max() <= (2e-6 if name == "yogi" else 0), part.name
        try:
            if observed.holds_weights(part, "w"):
                assert declared.holds_weights(part, "w") is not False, part.name
        except Unobservable as error:
            pytest.fail(str(error))


def by_path(params):
    return jax.tree.map_with_path(lambda path, _: path[-1].key != "b", params)


def after_adam(transformation):
    return optax.chain(optax.scale_by_adam(), transformation, optax.scale(-0.01))


THRESHOLDS = {
    "adam, block 0.5": (after_adam(optax.clip_by_block_rms(0.5)), True, False),
    "adam, block 2": (after_adam(optax.clip_by_block_rms(2.0)), True, False),
    "adam, masked block": (
        after_adam(optax.masked(optax.clip_by_block_rms(0.5), by_path)),
        True,
        False,
    ),
    "block 100": (optax.chain(optax.clip_by_block_rms(100.0), optax.sgd(0.1, 0.9)), True, False),
    "unit 0.05": (optax.chain(optax.adaptive_grad_clip(0.05), optax.sgd(0.1, 0.9)), False, True),
    "unit 50": (optax.chain(optax.adaptive_grad_clip(50.0), optax.adam(0.1)), False, True),
    "global": (optax.chain(optax.clip_by_global_norm(1.0), optax.adam(0.1)), False, False),
    "global, masked": (
        optax.chain(optax.clip_by_global_norm(1.0), optax.adamw(0.1, mask=by_path)),
        False,
        False,
    ),
    "element": (optax.chain(optax.clip(1.0), optax.sgd(0.1, 0.9)), False, False),
}


@pytest.mark.parametrize("name", THRESHOLDS)
def test_clipping_is_seen_wherever_its_threshold_is(plan_of, name):
    tx, minds_joins, minds_transposes = THRESHOLDS[name]
    old = {"q": normal(0, 4, 4), "k": normal(1, 4, 4), "b": normal(2, 4)}
    state = stepped(tx, old, [drawn(1, old)])[1]
    fused = {"qk": normal(0, 4, 8), "b": old["b"]}
    joined = [{"op": "concatenate", "axis": 1, "inputs": [source("q"), source("k")]}]
    plan = plan_of(old, fused, {"qk": joined, "b": source("b")})
    said = carried(plan, state, into=tx.init(fused), optimizer=tx)[1]
    assert "joins or splits qk" in said if minds_joins else not said
    plan = plan_of(old, old, {"q": source("q", TRANSPOSE), "k": source("k"), "b": source("b")})
    said = carried(plan, state, into=tx.init(old), optimizer=tx)[1]
    assert "laid out, so q will" in said if minds_transposes else not said
