"""What the user states, in part with `hints` or in whole with `plan=`, and abstract sources."""

import json

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import FIXTURES, close, normal, refuses

import bridge

X = normal(0, 3, 4)


def of(function, seed=0, **shapes):
    arrays = {name: normal(seed + i, *shape) / 2 for i, (name, shape) in enumerate(shapes.items())}
    return bridge.view(function, arrays)


def abstract(model):
    return jax.eval_shape(lambda m: m, model)


SOURCE = of(lambda w, x: jnp.tanh(x @ w["a"] + w["bias"]) @ w["b"], a=(4, 4), b=(4, 4), bias=(4,))
TARGET = of(lambda w, x: jnp.tanh(x @ w["p"].T + w["r"]) @ w["q"], 5, p=(4, 4), q=(4, 4), r=(4,))


def test_a_hint_states_what_the_search_cannot_find():
    source = of(
        lambda w, x: jnp.tanh(x @ w["a"]) * jnp.exp(w["log"]) @ w["b"], a=(4, 4), b=(4, 4), log=(4,)
    )
    target = of(lambda w, x: jnp.tanh(x @ w["p"].T) @ w["q"], 5, p=(4, 4), q=(4, 4))
    with refuses("hints="):
        bridge.port(source, target, X)
    hints = {"q": lambda w: jnp.exp(w["log"])[:, None] * w["b"]}
    ported = bridge.port(source, target, X, hints=hints, strict=True)
    close(ported.model(2 * X), source(2 * X))
    trained = bridge.map_arrays(lambda _, array: array[::-1] + 0.1, source)
    close(bridge.set_arrays(target, ported.plan.apply(trained))(X), trained(X))


def test_a_hint_overrides_the_search_and_is_verified():
    order = np.array([2, 0, 3, 1])
    hints = {
        "p": lambda w: w["a"].T[order],
        "r": lambda w: w["bias"][order],
        "q": lambda w: w["b"][order],
    }
    model = bridge.port(SOURCE, TARGET, X, hints=hints, strict=True).model
    close(model["r"].value, SOURCE["bias"].value[order], 0)
    for wrong in (lambda w: w["a"], lambda w: w["a"].T * 1.001, "b"):
        with pytest.raises(bridge.PortError):
            bridge.port(SOURCE, TARGET, X, hints={"p": wrong})


@pytest.mark.parametrize(
    ("hint", "message"),
    [
        (lambda w: w["a"][:2], r"hint for 'p' gives the shape \(2, 4\).*\(4, 4\)"),
        (lambda w: w["aa"], "hint for 'p' failed.*aa"),
        (lambda w: np.asarray(w["a"]), "hint for 'p' failed.*jax.numpy"),
        (lambda w: jnp.sort(w["a"]), "hint for 'p' uses sort"),
    ],
)
def test_a_bad_hint_is_named(hint, message):
    with refuses(message):
        bridge.port(SOURCE, TARGET, X, hints={"p": hint})


def edited(plan, tmp_path, change):
    plan.save(tmp_path / "plan.json")
    data = json.loads((tmp_path / "plan.json").read_text())
    change(data["targets"])
    (tmp_path / "plan.json").write_text(json.dumps(data))
    return bridge.Plan.load(tmp_path / "plan.json")


def test_a_given_plan_is_verified(tmp_path):
    plan = bridge.port(SOURCE, TARGET, X).plan
    ported = bridge.port(SOURCE, TARGET, X, plan=plan, strict=True)
    assert ported.plan == plan
    close(ported.model(2 * X), SOURCE(2 * X))
    with refuses("Cannot port"):
        bridge.port(SOURCE, TARGET, X, plan=edited(plan, tmp_path, lambda t: t["p"]["steps"].pop()))
    with refuses("other models.*lacks the source's p"):
        bridge.port(TARGET, SOURCE, X, plan=plan)
    # With zeros on both sides, the models agree although the plan forgets the bias.
    forgetful = edited(plan, tmp_path, lambda targets: targets.pop("r"))
    source, target = (
        bridge.set_arrays(m, {n: np.zeros(4)}) for m, n in ((SOURCE, "bias"), (TARGET, "r"))
    )
    with refuses("leaves out the source's bias"):
        bridge.port(source, target, X, plan=forgetful, strict=True)
    with refuses("reads r, which the plan leaves out"):
        bridge.port(abstract(SOURCE), abstract(TARGET), X, plan=forgetful)


def test_an_abstract_source_gives_a_plan_and_an_abstract_model():
    ported = bridge.port(abstract(SOURCE), TARGET, X, strict=True)
    assert all(isinstance(x, jax.ShapeDtypeStruct) for x in jax.tree.leaves(ported.model))
    assert "real weights were not run" in str(ported.report)
    close(bridge.set_arrays(ported.model, ported.plan.apply(SOURCE))(X), SOURCE(X))
    other = of(
        lambda w, x: jnp.tanh(x @ w["p"] + w["r"]).clip(-0.999) @ w["q"], p=(4, 4), q=(4, 4), r=(4,)
    )
    with refuses("Cannot port"):
        bridge.port(abstract(SOURCE), abstract(other), X)


def test_a_plan_of_version_2_still_opens():
    plan = bridge.Plan.load(FIXTURES / "plan_v2.json")
    made = plan.apply({"a": np.eye(2, k=1)})
    assert made["b"].tolist() == [[0.5, 0.5], [1, 0.5]] and made["rates"].tolist() == [1, 0.25]
