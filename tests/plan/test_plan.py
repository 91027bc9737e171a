import json

import jax
import numpy as np
import optax
import pytest
from architectures import WIDTH, build
from helpers import FIXTURES, close, normal, refuses
from hypothesis import given
from hypothesis import strategies as st
from plans import rearranged

import bridge
from bridge._plan import steps
from bridge._plan.addresses import Addresses
from bridge._plan.infer import steps_for

X = normal(0, 2, 4, WIDTH)
FIXTURE = FIXTURES / "plan_v1.json"
BLOCK = {"activation": "gelu", "epsilon": 1e-5, "heads": 2, "shared_keys": False, "rotary": False}


@pytest.fixture(scope="module")
def case():
    blocks = [{**BLOCK, "kind": kind} for kind in ("rms", "rms", "gated", "gated")]
    source, target = build(blocks, 6)[1], build(blocks, 4)[1]
    ported = bridge.port(source, target, X)
    assert "shift" in repr(ported.plan) and "part" in repr(ported.plan)
    return source, ported


def test_file_script_and_inverse_agree_with_the_port(case, tmp_path):
    source, ported = case
    arrays, expected = jax.device_get(bridge.get_arrays(source)), bridge.get_arrays(ported.model)
    ported.plan.save(tmp_path / "plan.json")
    plan, script = bridge.Plan.load(tmp_path / "plan.json"), {}
    exec(plan.to_python(), script)
    assert "bridge" not in plan.to_python() and plan == ported.plan
    close([plan.apply(arrays), script["convert"](arrays)], [expected] * 2, 0)
    close(plan.inverse().apply(expected), arrays, 1e-6)
    name = next(iter(arrays))
    for stale in (
        {**arrays, name: arrays[name][:1]},
        {k: v for k, v in arrays.items() if k != name},
    ):
        with refuses(name):
            plan.apply(stale)
    with refuses("no entry for extra"):
        plan.apply({**arrays, "extra": X})


@pytest.mark.parametrize("native", [False, True])
def test_training_goes_on_with_the_ported_adam_state(case, native):
    optimizer = optax.chain(optax.clip_by_global_norm(1.0), optax.adam(0.01))

    @jax.jit
    def step(model, state):
        loss, grads = bridge.value_and_grad(lambda m: (m(X) ** 2).mean())(model)
        updates, state = optimizer.update(grads, state)
        return (
            loss,
            bridge.set_arrays(model, optax.apply_updates(bridge.get_arrays(model), updates)),
            state,
        )

    source, ported = case
    _, old, old_state = step(source, optimizer.init(bridge.get_arrays(source)))
    as_model = jax.tree.map(
        lambda d: bridge.set_arrays(old, d) if isinstance(d, dict) else d,
        old_state,
        is_leaf=lambda d: isinstance(d, dict),
    )
    new = bridge.set_arrays(ported.model, ported.plan.apply(old))
    new_state = ported.plan.apply_optimizer(as_model if native else old_state)
    for _ in range(3):
        (expected, old, old_state), (found, new, new_state) = (
            step(old, old_state),
            step(new, new_state),
        )
        close(found, expected)


@pytest.mark.parametrize(
    "encode",
    [
        str.encode,
        lambda t: t.replace("\n", "\r\n").encode("utf-8-sig"),
        lambda t: t.encode("utf-16"),
    ],
)
def test_version_1_still_opens(encode, tmp_path):
    (tmp_path / "plan").write_bytes(encode(FIXTURE.read_text()))
    w, b = np.arange(8, dtype="float32").reshape(2, 4), np.ones(2, "float32")
    close(
        bridge.Plan.load(tmp_path / "plan").apply({"w": w, "b": b}),
        {"kernel": w[:, 2:].T, "bias": np.float32([2, 2, 0])},
    )


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ('"transpose"', '"__import__"', "'kernel'.*no known op"),
        ('"stop": 4', '"stop": 5', "'kernel'.*not within"),
        ('"stop": 4', '"stop": 3', "'kernel'.*shape"),
        ('"path": "b"', '"path": "c"', "'bias'.*c is not among"),
        ('"value": 1.0', '"value": "1"', "'bias'.*finite number"),
        ('"version": 1', '"version": 3', "version 3.*Upgrade"),
        ('"bias"', '"kernel"', "twice"),
        ("{", "", "not valid JSON"),
    ],
)
def test_a_wrong_plan_names_its_entry(old, new, message, tmp_path):
    json.loads(text := FIXTURE.read_text())
    (tmp_path / "plan.json").write_text(text.replace(old, new, 1))
    with refuses(f"plan.json.*{message}"):
        bridge.Plan.load(tmp_path / "plan.json")


@given(st.integers(0, 2**30))
def test_inferred_steps_reproduce_any_rearrangement(seed):
    arrays = dict(zip("ab", np.arange(2 * 4 * 24).reshape(2, 4, 24), strict=True))
    addresses = rearranged([Addresses.of_array(name, (4, 24)) for name in arrays], seed)
    recipe = json.loads(json.dumps(steps_for(addresses)))
    steps.check(recipe)
    expected = rearranged(list(arrays.values()), seed)
    np.testing.assert_array_equal(steps.run(recipe, arrays.get, np), expected, strict=True)


@given(st.integers(0, 2**30))
def test_addresses_invert_any_rearrangement(seed):
    arrays = dict(zip("ab", 1 + np.arange(2 * 4 * 24).reshape(2, 4, 24), strict=True))
    places = rearranged([Addresses.of_array(name, (4, 24)) for name in arrays], seed)
    mixed = rearranged(list(arrays.values()), seed)
    landed = list(Addresses.of_array("mixed", mixed.shape).sent_to(places))
    for name, array in arrays.items():
        back = Addresses.overlaid(
            [Addresses((4, 24), []), *(a for o, a in landed if o.name == name)]
        )
        kept = np.isin(array, mixed)
        assert back.is_whole() == kept.all()
        np.testing.assert_array_equal(steps.run(steps_for(back), lambda _: mixed, np), array * kept)
