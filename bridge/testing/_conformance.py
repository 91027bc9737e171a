"""The one list of cases that drives the tests of every backend, and the matrix."""

from __future__ import annotations

import importlib.util
import pathlib
import re
import tempfile
import unittest
from collections.abc import Callable, Sequence
from functools import partial
from typing import ClassVar

import jax
import jax.numpy as jnp
import numpy as np

import bridge
from bridge._core.leaves import is_array, is_inexact
from bridge._core.types import Array, PyTree
from bridge.testing._assertions import arrays_in, assert_close, require
from bridge.testing._hosts import HOSTS, RATE, STEPS, loss_of
from bridge.testing._specimen import Example, Specimen


class NotApplicable(unittest.SkipTest):
    """The specimen has no example for a case."""


class NotInstalled(unittest.SkipTest):
    """A case needs a package that is absent."""


def needs(package: str) -> None:
    if importlib.util.find_spec(package) is None:
        raise NotInstalled(f"{package} is not installed")


def example_of(specimen: Specimen, kind: str) -> Example:
    if getattr(specimen, kind) is None:
        raise NotApplicable(f"the specimen has no {kind} example")
    return getattr(specimen, kind)()


def _refuses(action: Callable[[], object], what: str) -> None:
    try:
        action()
    except bridge.BridgeError:
        return
    raise AssertionError(f"Expected a BridgeError for {what}.")


def _is_float(leaf: object) -> bool:
    return is_array(leaf) and is_inexact(leaf)


def _own_gradients(example: Example, weights: PyTree, train: bool) -> Sequence[Array]:
    """The framework's gradient for each float leaf of `weights`."""
    if example.gradients is not None:
        return example.gradients(weights, example.x, train)
    leaves, treedef = jax.tree.flatten(weights)

    def loss(floats: list[Array]) -> jax.Array:
        remaining = iter(floats)
        tree = jax.tree.unflatten(treedef, [next(remaining) if _is_float(x) else x for x in leaves])
        return loss_of(example.run(tree, example.x, train)[0])

    return list(jax.jit(jax.grad(loss))([leaf for leaf in leaves if _is_float(leaf)]))


def round_trip(specimen: Specimen) -> None:
    for make in filter(None, (specimen.plain, specimen.stateful, specimen.random, specimen.tied)):
        example = make()
        model = example.model()
        require(model.backend == specimen.backend, f"The view's backend is {model.backend}.")
        back = example.weights_of(model)
        structure: Callable[[PyTree], object] = jax.tree.structure
        require(structure(back) == structure(example.weights), "unwrap changed the tree.")
        pairs = zip(arrays_in(back), arrays_in(example.weights), strict=True)
        if example.as_tree is None:
            require(all(a is b for a, b in pairs), "unwrap copied or moved an array.")
        else:
            assert_close(back, example.weights, 0)
        require(structure(example.model()) == structure(model), "Equal views would compile twice.")
        require(
            all(str(bridge.Path.from_str(p)) == p for p in model), "A path does not parse back."
        )


def outputs(specimen: Specimen) -> None:
    example = specimen.plain()
    model, x = example.model().eval(), example.x
    expected = example.run(example.weights, x, False)[0]
    assert_close(model(x), expected)
    assert_close(jax.jit(lambda m: m(x))(model), expected)
    twice = jax.tree.map(lambda a: jnp.stack([a, a]), model)
    assert_close(jax.jit(jax.vmap(lambda m: m(x)))(twice)[1], expected)
    assert_close(jax.lax.scan(lambda _, m: (None, m(x)), None, twice)[1][1], expected)


def edits(specimen: Specimen) -> None:
    example = specimen.plain()
    model, x = example.model().eval(), example.x
    before = np.asarray(model(x))
    for path, array in bridge.get_arrays(model, "params").items():
        edited = bridge.set_arrays(model, {path: array * -2})
        assert_close(edited(x), example.run(example.weights_of(edited), x, False)[0])
        require(not np.allclose(edited(x), before), f"Setting {path} had no effect.")
        _refuses(partial(bridge.set_arrays, model, {path: array[None]}), "a wrong shape")
    assert_close(example.run(example.weights, x, False)[0], before)


def gradients(specimen: Specimen) -> None:
    example = specimen.plain()
    model = example.model().eval()
    found = jax.jit(bridge.grad(lambda m: loss_of(m(example.x))))(model)
    require(set(found) == set(bridge.get_arrays(model, "params")), "Gradient paths differ.")
    in_place = [
        x for x in arrays_in(example.weights_of(bridge.set_arrays(model, found))) if _is_float(x)
    ]
    assert_close(in_place, _own_gradients(example, example.weights, False))


def state(specimen: Specimen) -> None:
    example = example_of(specimen, "stateful")
    model, x, weights = example.model().train(), example.x, example.weights
    _refuses(lambda: model(x), "dropped state")
    scanned, _ = jax.lax.scan(lambda m, _: m.apply(x)[::-1], model, length=2)
    for step in (bridge.Model.apply, jax.jit(bridge.Model.apply)):
        y, model = step(model, x)
        expected, weights = example.run(weights, x, True)
        assert_close((y, example.weights_of(model)), (expected, weights))
    assert_close(example.weights_of(scanned), weights)
    _, after = bridge.grad(lambda m: (loss_of((r := m.apply(x))[0]), r[1]), has_aux=True)(model)
    assert_close(example.weights_of(after), example.run(weights, x, True)[1])


def modes(specimen: Specimen) -> None:
    example = example_of(specimen, "stateful")
    model, x = example.model(), example.x
    evaluated = model.train().eval()
    require((model.mode, evaluated.mode) == (None, "eval"), "The mode is not reported.")
    assert_close(evaluated(x), example.run(example.weights, x, False)[0])
    assert_close(evaluated.train().apply(x)[0], example.run(example.weights, x, True)[0])


def keys(specimen: Specimen) -> None:
    example = example_of(specimen, "random")
    model, x = example.model().train(), example.x
    one, two = jax.random.split(jax.random.key(0))
    assert_close(model(x, key=one), jax.jit(lambda m: m(x, key=one))(model))
    require(not np.allclose(model(x, key=one), model(x, key=two)), "Two keys gave one mask.")
    assert_close(model.eval()(x, key=one), example.run(example.weights, x, False)[0])
    _refuses(lambda: model(x), "a missing key")


def ties(specimen: Specimen) -> None:
    example = example_of(specimen, "tied")
    model, x = example.model(), example.x
    require(len(model) == 1, f"A tie is listed {len(model)} times.")
    ((path, w),) = bridge.get_arrays(model).items()
    found = bridge.grad(lambda m: loss_of(m(x)))(model)
    assert_close(found[path], jax.grad(lambda w: loss_of(x @ w @ w))(w))
    assert_close(
        example.run(example.weights_of(bridge.set_arrays(model, {path: -w.T})), x, False)[0],
        x @ w.T @ w.T,
    )


def _own_training(example: Example) -> tuple[list[Array], PyTree]:
    weights, seen = example.weights, []
    for _ in range(STEPS):
        remaining = iter(_own_gradients(example, weights, True))
        y, weights = example.run(weights, example.x, True)
        weights = jax.tree.map(
            lambda w, g=remaining: w - RATE * next(g) if _is_float(w) else w, weights
        )
        seen.append(y)
    return seen, weights


def sharding(specimen: Specimen) -> None:
    count = max(n for n in (1, 2, 4) if n <= jax.local_device_count())
    if count == 1:
        raise NotInstalled("there is only one device")
    example = (specimen.stateful or specimen.plain)()
    mesh = jax.sharding.Mesh(np.array(jax.local_devices()[:count]), ("data",))
    spec = jax.sharding.PartitionSpec("data")

    def divides(path: str, param: bridge.Param) -> bool:
        return bool(param.ndim == 2 and param.shape[0] % count == 0)

    model = bridge.shard(example.model().train(), mesh, {divides: spec})
    x = jax.device_put(example.x, jax.sharding.NamedSharding(mesh, spec))
    require(any(not a.is_fully_replicated for a in jax.tree.leaves(model)), "Nothing was sharded.")

    @partial(jax.jit, out_shardings=(None, bridge.shardings(model, mesh, {divides: spec})))
    def step(model: bridge.Model, x: jax.Array) -> tuple[jax.Array, bridge.Model]:
        loss = bridge.grad(lambda m: (loss_of((r := m.apply(x))[0]), r), has_aux=True)
        found, (y, model) = loss(model)
        return y, bridge.set_arrays(model, {p: model[p].value - RATE * g for p, g in found.items()})

    seen = []
    for _ in range(STEPS):
        with jax.transfer_guard("disallow"):
            y, model = step(model, x)
            weights = example.weights_of(model)
        seen.append(y)
    assert_close((seen, weights), _own_training(example))


def checkpoint(suffix: str, specimen: Specimen) -> None:
    needs({"orbax": "orbax", "eqx": "equinox"}.get(suffix, "numpy"))
    for make in (specimen.stateful or specimen.plain, specimen.random, specimen.tied):
        if make is None:
            continue
        example = make()
        blank = bridge.map_arrays(lambda _, a: jnp.zeros_like(a), example.model())
        with tempfile.TemporaryDirectory() as folder:
            path = pathlib.Path(folder, f"model.{suffix}")
            bridge.save(path, example.model())
            assert_close(example.weights_of(bridge.load(path, into=blank)), example.weights, 0)


def wrapped(host: str, specimen: Specimen) -> None:
    needs({"nnx": "flax", "linen": "flax"}.get(host, host))
    example = (specimen.stateful or specimen.plain)()
    seen, trained = HOSTS[host](example.model().train(), example.x, 0)
    assert_close((seen, example.weights_of(trained)), _own_training(example))
    if specimen.random is not None:
        example = specimen.random()
        model = example.model().train()
        first, again, other = (HOSTS[host](model, example.x, seed)[0] for seed in (0, 0, 1))
        assert_close(first, again)
        require(not np.allclose(first[0], other[0]), "Two seeds gave one mask.")


def porting(specimen: Specimen) -> None:
    example = (specimen.stateful or specimen.plain)()
    blank = bridge.map_arrays(lambda _, a: jnp.zeros_like(a), example.model(), "params")
    ported = bridge.port(example.model(), blank, example.x).model
    x = example.x[::-1] * 2
    assert_close(
        example.run(example.weights_of(ported), x, False)[0],
        example.run(example.weights, x, False)[0],
    )


FORMATS = ("safetensors", "orbax", "msgpack", "npz", "eqx")
FEATURES: dict[str, Callable[[Specimen], None]] = {
    **{
        case.__name__.replace("_", " "): case
        for case in (
            round_trip,
            outputs,
            edits,
            gradients,
            state,
            keys,
            ties,
            modes,
            sharding,
            porting,
        )
    },
    **{f".{suffix}": partial(checkpoint, suffix) for suffix in FORMATS},
}
CASES: dict[str, Callable[[Specimen], None]] = {
    **FEATURES,
    **{f"in {host}": partial(wrapped, host) for host in HOSTS},
}


class Conformance:
    """Subclass this as a pytest class, and set `specimen`. It has one test for each case.

    Examples:
        >>> def forward(w, x):
        ...     return x @ w
        >>> w = jnp.arange(16.0).reshape(4, 4)
        >>> example = testing.Example((forward, w), w, lambda w, x, train: (forward(w, x), w))
        >>> class TestFunction(testing.Conformance):
        ...     specimen = testing.Specimen("function", lambda: example)
        >>> TestFunction().test_outputs()
    """

    specimen: ClassVar[Specimen]


def _as_test(case: Callable[[Specimen], None]) -> Callable[[Conformance], None]:
    def test(self: Conformance) -> None:
        with jax.default_matmul_precision("highest"):
            case(self.specimen)

    return test


for _name, _case in CASES.items():
    setattr(Conformance, "test_" + re.sub(r"\W+", "_", _name).strip("_"), _as_test(_case))
