"""Each of Optax's optimizers and wrappers, resumed after a port of twelve square layers."""

from __future__ import annotations

import functools
import operator
import re
import warnings
from collections.abc import Callable
from types import ModuleType
from typing import TYPE_CHECKING

import jax
import jax.numpy as jnp
import numpy as np

import bridge
from bridge._core.registry import require
from bridge._core.types import PyTree
from bridge.testing._specimen import normal

if TYPE_CHECKING:
    from optax import GradientTransformation

# Takes the module `optax`, which may not be installed.
Make = Callable[[ModuleType], "GradientTransformation"]

_RATE, _LAYERS, _WIDTH, _STEPS = 0.01, 12, 4, 3
_PLAIN = (
    "adabelief adagrad adam adamax adamaxw adamw adan amsgrad fromage lamb lars lion "
    "nadam nadamw novograd optimistic_adam optimistic_adam_v2 optimistic_gradient_descent radam "
    "rprop sign_sgd signum sm3 yogi contrib.acprop contrib.ademamix contrib.adopt contrib.cocob "
    "contrib.dowg contrib.madgrad contrib.momo contrib.momo_adam "
    "contrib.muon contrib.schedule_free_adamw contrib.schedule_free_sgd "
    "contrib.simplified_ademamix"
)


def _matrices(params: PyTree) -> PyTree:
    return jax.tree.map(lambda weight: weight.ndim > 1, params)


def _groups(params: PyTree) -> PyTree:
    return jax.tree.map(lambda weight: "matrix" if weight.ndim > 1 else "vector", params)


def _before_adam(make: Make) -> Make:
    return lambda o: o.chain(make(o), o.adam(_RATE))


def _by_name(name: str, o: ModuleType) -> GradientTransformation:
    return operator.attrgetter(name)(o)(_RATE)


OPTIMIZERS: dict[str, Make] = {
    **{name: functools.partial(_by_name, name) for name in _PLAIN.split()},
    "adadelta": lambda o: o.adadelta(1.0),
    "adafactor": lambda o: o.adafactor(_RATE, min_dim_size_to_factor=2, momentum=0.9),
    "lbfgs": lambda o: o.lbfgs(_RATE, memory_size=_WIDTH, linesearch=None),
    "noisy_sgd": lambda o: o.noisy_sgd(_RATE, key=0),
    "polyak_sgd": lambda o: o.polyak_sgd(_RATE),
    "rmsprop": lambda o: o.rmsprop(_RATE / 10, centered=True, momentum=0.9),
    "sgd": lambda o: o.sgd(o.cosine_decay_schedule(_RATE, 8), momentum=0.9),
    "contrib.dadapt_adamw": lambda o: o.contrib.dadapt_adamw(estim_lr0=_RATE),
    "contrib.dog": lambda o: o.contrib.dog(init_step=("distance", 0.1)),
    "contrib.dpsgd": lambda o: o.contrib.dpsgd(_RATE, 1.0, 1.0, 0, momentum=0.9),
    "contrib.galore": lambda o: o.contrib.galore(_RATE),
    "contrib.prodigy": lambda o: o.contrib.prodigy(estim_lr0=_RATE),
    "contrib.sophia": lambda o: o.contrib.sophia(_RATE, update_interval=4),
    "MultiSteps": lambda o: o.MultiSteps(o.adam(_RATE), 2).gradient_transformation(),
    "adaptive_grad_clip": _before_adam(lambda o: o.adaptive_grad_clip(1e-3)),
    "apply_every": _before_adam(lambda o: o.apply_every(2)),
    "apply_if_finite": lambda o: o.apply_if_finite(o.adam(_RATE), 2),
    "centralize": _before_adam(lambda o: o.centralize()),
    "clip_by_global_norm": _before_adam(lambda o: o.clip_by_global_norm(0.1)),
    "conditionally_mask": lambda o: o.conditionally_mask(o.adam(_RATE), lambda n: n % 2 == 0),
    "conditionally_transform": lambda o: o.conditionally_transform(o.adam(_RATE), lambda n: n > 0),
    "ema": _before_adam(lambda o: o.ema(0.9)),
    "flatten": lambda o: o.flatten(o.adam(_RATE)),
    "inject_hyperparams": lambda o: o.inject_hyperparams(o.adamw)(o.linear_schedule(_RATE, 0, 8)),
    "lookahead": lambda o: o.lookahead(o.adam(_RATE), 2, 0.5),
    "masked": lambda o: o.chain(o.masked(o.scale_by_adam(), _matrices), o.scale(-_RATE)),
    "measure_with_ema": _before_adam(
        lambda o: o.monitor({"mean": o.measure_with_ema(lambda g: g, 0.9)})
    ),
    "monitor": _before_adam(lambda o: o.monitor({"norm": o.tree.norm})),
    "named_chain": lambda o: o.named_chain(("clip", o.clip(1.0)), ("step", o.adam(_RATE))),
    "partition": lambda o: o.partition(
        {"matrix": o.adam(_RATE), "vector": o.sgd(_RATE, 0.9)}, _groups
    ),
    "scale_by_backtracking_linesearch": lambda o: o.chain(
        o.sgd(1.0), o.scale_by_backtracking_linesearch(8, store_grad=True)
    ),
    "scale_by_distance_over_gradients": lambda o: o.chain(
        o.scale_by_distance_over_gradients(1e-3), o.scale(-1.0)
    ),
    "scale_by_zoom_linesearch": lambda o: o.chain(o.sgd(1.0), o.scale_by_zoom_linesearch(8)),
    "snapshot": _before_adam(lambda o: o.snapshot("norm", o.tree.norm)),
    "zero_nans": _before_adam(lambda o: o.zero_nans()),
    "contrib.mechanize": lambda o: o.contrib.mechanize(o.adam(1.0), s_init=1e-3),
    "contrib.reduce_on_plateau": lambda o: o.chain(
        o.adam(_RATE), o.contrib.reduce_on_plateau(patience=2, rtol=0.9)
    ),
    "contrib.sam": lambda o: o.contrib.sam(
        o.adam(_RATE), o.chain(o.contrib.normalize(), o.sgd(_RATE, 0.9))
    ),
    "contrib.schedule_free": lambda o: o.contrib.schedule_free(o.rmsprop(_RATE), _RATE),
    "contrib.split_real_and_imaginary": lambda o: o.contrib.split_real_and_imaginary(o.adam(_RATE)),
}


def _old(params: PyTree, x: jax.Array) -> jax.Array:
    """By name, so that layer 10 comes before layer 2 among the leaves."""
    for i in range(_LAYERS):
        x = x + jnp.tanh(x @ params[f"linear_{i}"]["w"] + params[f"linear_{i}"]["b"]) / 2
    return x


def _new(params: PyTree, x: jax.Array) -> jax.Array:
    for layer in params:
        x = x + jnp.tanh(x @ layer["matrix"].T + layer["offset"]) / 2
    return x


@functools.cache
def _ported() -> tuple[PyTree, bridge.Ported]:
    old = {
        f"linear_{i}": {"w": normal(i, _WIDTH, _WIDTH) / 2, "b": normal(_LAYERS + i, _WIDTH)}
        for i in range(_LAYERS)
    }
    new = [{"matrix": layer["w"] * 0, "offset": layer["b"] * 0} for layer in old.values()]
    return old, bridge.port(bridge.view(_old, old), bridge.view(_new, new), normal(0, 2, _WIDTH))


@functools.partial(jax.jit, static_argnums=0)
def _loss(model: Callable[..., jax.Array], params: PyTree, batch: jax.Array) -> jax.Array:
    return jnp.mean((model(params, batch[0]) - batch[1]) ** 2)


_loss_and_gradients = jax.jit(jax.value_and_grad(_loss, 1), static_argnums=0)


def _train(
    name: str,
    tx: GradientTransformation,
    model: Callable[..., jax.Array],
    params: PyTree,
    state: PyTree,
    steps: range,
) -> tuple[list[float], PyTree, PyTree]:
    losses = []
    for step in steps:
        batch = normal(100 + step, 2, 8, _WIDTH)
        value, grads = _loss_and_gradients(model, getattr(params, "fast", params), batch)
        loss = functools.partial(_loss, model, batch=batch)
        extra = {}
        if re.search("linesearch|momo|polyak|plateau", name):
            extra["value"] = value
        if "linesearch" in name:
            extra |= {"grad": grads, "value_fn": lambda params, loss=loss: loss(params)}
        if "sophia" in name:
            extra["obj_fn"] = loss
        if "dpsgd" in name:  # It takes a gradient for each example.
            grads = jax.tree.map(lambda each: each[None], grads)
        with jax.disable_jit():  # Or each `cond` and loop is compiled anew at every step.
            updates, state = tx.update(grads, state, params, **extra)
        params = require("optax", "all").apply_updates(params, updates)
        losses.append(float(value))
    return losses, params, state


def resumed(name: str) -> list[str]:
    """What happens when given the two states alone, and when given the optimizer too."""
    optax, (params, ported) = require("optax", "all"), _ported()
    tx = OPTIMIZERS[name](optax)
    if name == "lookahead":
        params = optax.LookaheadParams.init_synced(params)
    later = range(_STEPS, 2 * _STEPS + 1)
    _, params, state = _train(name, tx, _old, params, tx.init(params), range(_STEPS))
    expected = _train(name, tx, _old, params, state, later)[0]

    def moved(tree: PyTree) -> PyTree:
        return bridge.set_arrays(ported.model, ported.plan.apply(tree)).unwrap()

    new = type(params)(*map(moved, params)) if name == "lookahead" else moved(params)

    def goes_on(start: PyTree) -> bool:
        found = _train(name, tx, _new, new, start, later)[0]
        return bool(np.allclose(found, expected, rtol=2e-5, atol=0))

    def outcome(optimizer: GradientTransformation | None = None) -> str:
        try:
            with warnings.catch_warnings(record=True) as caught:
                warnings.simplefilter("always", bridge.BridgeWarning)
                carried = ported.plan.apply_optimizer(state, into=tx.init(new), optimizer=optimizer)
        except bridge.BridgeError as error:
            return "refused: " + str(error).split()[2]
        warned = any(each.category is bridge.BridgeWarning for each in caught)
        if goes_on(carried):
            return "resumes, with a warning" if warned else "resumes"
        return "differs, with a warning" if warned else "differs, unseen"

    results = [outcome(), outcome(optimizer=tx)]
    return [*results, "resumes" if goes_on(tx.init(new)) else "differs"]
