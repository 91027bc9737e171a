"""Placement. These run on the devices that JAX finds: eight CPU devices unless there is a GPU."""

import contextlib
import importlib.util
import pathlib
import socket
import subprocess
import sys

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx
from helpers import KEY, close, normal, refuses
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

import bridge
from bridge.testing._built_in import SPECIMENS

FRAMEWORKS = ["nnx", "linen", "haiku", "equinox"]
X = normal(0, 8, 4)
several = pytest.mark.skipif(jax.device_count() < 8, reason="needs eight devices")
MATRICES = {lambda _, p: p.ndim == 2: P(None, "model")}


def mesh_of(kind=AxisType.Auto, shape=(4, 2)):
    return jax.make_mesh(shape, ("data", "model"), axis_types=(kind, kind))


def placed_alike(a, b):
    pairs = list(zip(jax.tree.leaves(a), jax.tree.leaves(b), strict=True))
    assert pairs and all(x.sharding.is_equivalent_to(y.sharding, x.ndim) for x, y in pairs)


@several
@pytest.mark.parametrize("kind", [AxisType.Auto, AxisType.Explicit])
@pytest.mark.parametrize("name", FRAMEWORKS)
def test_nothing_moves(name, kind):
    mesh, example = mesh_of(kind), SPECIMENS[name].plain()
    rules = (
        MATRICES
        if kind is AxisType.Auto
        else {
            example.model().paths()[-1 if name != "equinox" else -2]: P(
                "model" if name == "equinox" else None, None if name == "equinox" else "model"
            )
        }
    )
    model, x = (
        bridge.shard(example.model(), mesh, rules),
        jax.device_put(X, NamedSharding(mesh, P("data"))),
    )
    with jax.set_mesh(mesh), jax.transfer_guard("disallow"):
        again = bridge.set_arrays(model, bridge.get_arrays(model))
        hosted = [bridge.view(bridge.wrap(model, host)) for host in ("nnx", "equinox")]
        for other in (again, *hosted):
            assert all(
                a is b for a, b in zip(jax.tree.leaves(other), jax.tree.leaves(model), strict=True)
            )
        y, grads = jax.jit(lambda m, x: (m(x), bridge.grad(lambda m: (m(x) ** 2).sum())(m)))(
            model, x
        )
    close(y, example.run(example.weights, X, False)[0])
    if kind is AxisType.Auto and not importlib.util.find_spec("jax.experimental.shard_alike"):
        grads = bridge.grad(lambda m: (m(x) ** 2).sum())(model)  # Under jit, the compiler chooses.
    placed_alike(grads, bridge.get_arrays(model))
    jax.jit(lambda m: jax.tree.map(jnp.negative, m), donate_argnums=0)(model)
    assert all(array.is_deleted() for array in jax.tree.leaves(model))


@several
@pytest.mark.parametrize("name", FRAMEWORKS)
def test_shard_map(name):
    def gradients(model, x):
        return bridge.grad(lambda m: (m(x) ** 2).sum())(model)

    model = SPECIMENS[name].plain().model()
    mapped = jax.shard_map(gradients, mesh=mesh_of(), in_specs=(P(), P("data")), out_specs=P())
    close(jax.jit(mapped)(model, X), gradients(model, X))


@several
def test_own_metadata_rules_and_memory_kinds():
    mesh, ones = mesh_of(), nn.initializers.ones
    logical = nn.Dense(4, kernel_init=nn.with_logical_partitioning(ones, ("embed", "mlp"))).init(
        KEY, X
    )
    with nn.logical_axis_rules([("mlp", "model")]):
        assert bridge.get_arrays(bridge.shard(logical, mesh))["kernel"].sharding.spec == P(
            None, "model"
        )
    with jax.set_mesh(mesh):
        module = nnx.Linear(
            4, 4, kernel_init=nnx.with_partitioning(ones, ("data", None)), rngs=nnx.Rngs(0)
        )
    found = bridge.shardings(bridge.view(module), mesh, [("b*", P("model")), ("bias", P("data"))])
    assert (found["kernel"].value.spec, found["bias"].value.spec) == (P("data", None), P("model"))
    host = NamedSharding(mesh, P(), memory_kind="pinned_host")
    edited = bridge.set_arrays(bridge.device_put(bridge.view(module), host), {"bias": np.ones(4)})
    assert {a.sharding for a in jax.tree.leaves(edited)} == {host}


@several
@pytest.mark.parametrize(
    ("spec", "message"),
    [
        (P("rows"), "'w'.*'rows'"),
        (P(None, "data"), "Dimension 1 of 'w'"),
        (P(None, None, "data"), "'w'.*3 axes"),
    ],
)
def test_bad_specs_are_refused_before_anything_moves(spec, message):
    model = {"a": X, "w": normal(0, 4, 6)}
    with jax.transfer_guard("disallow_explicit"), refuses(message):
        bridge.shard(model, mesh_of(), {"w": spec})


@several
@pytest.mark.parametrize("suffix", ["safetensors", "orbax", "msgpack", "npz"])
def test_a_checkpoint_from_one_mesh_loads_on_another(suffix, tmp_path):
    tree = {"w": normal(0, 8, 8), "wide": normal(1, 4, 2048), "key": jax.random.split(KEY, 4)}
    bridge.save(tmp_path / f"a.{suffix}", bridge.shard(tree, mesh_of(), {"w": P("data")}))
    target = bridge.shard(
        jax.eval_shape(lambda: tree),
        mesh_of(shape=(2, 4)),
        {"w*": P("data", "model"), "key": P("model")},
    )
    loaded = bridge.load(tmp_path / f"a.{suffix}", into=target)
    close(loaded, tree, 0)
    placed_alike(loaded, target)


@several
@pytest.mark.parametrize("kind", [AxisType.Auto, AxisType.Explicit])
def test_port_and_plans_on_sharded_arrays(kind):
    def split(w, x):
        return jnp.tanh(x @ w["a"].T) * (x @ w["b"].T)

    def fused(w, x):
        a, b = jnp.split(x @ w["ab"], 2, -1)
        return jnp.tanh(a) * b

    mesh, weights = mesh_of(kind), {"a": normal(1, 4, 4), "b": normal(2, 4, 4)}
    source = bridge.shard(bridge.view(split, weights), mesh, {"*": P("model")})
    abstract = bridge.view(fused, {"ab": jax.ShapeDtypeStruct((4, 8), "float32")})
    target = bridge.shard(abstract, mesh_of(shape=(2, 4)), {"ab": P(None, "model")})
    ported, expected = bridge.port(source, target, X), jnp.concatenate(list(weights.values())).T
    close([ported.model, ported.plan.apply(source)], [expected] * 2, 0)
    placed_alike(ported.model, target)
    state = ported.plan.apply_optimizer(
        optax.trace(0.9).init(weights)._replace(trace=bridge.get_arrays(source))
    )
    assert not state.trace["ab"].is_fully_replicated
    close(
        ported.plan.inverse().apply(bridge.shard(ported.model, mesh, {"ab": P(None, "data")})),
        weights,
        0,
    )


def test_port_between_devices():
    old, new = SPECIMENS["haiku"].stateful(), SPECIMENS["nnx"].stateful()
    first, last = jax.devices("cpu")[1], jax.devices()[-1]
    model = bridge.port(
        bridge.device_put(old.model(), first),
        bridge.device_put(new.model(), last),
        jax.device_put(X, first),
    ).model
    assert {device for array in jax.tree.leaves(model) for device in array.devices()} == {last}
    close(model.eval()(np.asarray(X)), old.run(old.weights, X, False)[0])


@pytest.mark.skipif(
    jax.default_backend() != "cpu", reason="the processes would share one accelerator"
)
def test_two_processes_train_save_and_survive_a_death(tmp_path):
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    script = pathlib.Path(__file__).parents[1] / "distributed_worker.py"
    workers = [
        subprocess.Popen(
            [sys.executable, script, str(port), str(i), tmp_path], stderr=subprocess.PIPE, text=True
        )
        for i in (0, 1)
    ]
    try:
        errors = workers[1].communicate(timeout=180)[1]
        assert workers[1].returncode == 17, errors
        with contextlib.suppress(subprocess.TimeoutExpired):
            workers[0].wait(2)  # Time enough to commit the broken save, if it were going to.
    finally:
        for worker in workers:
            worker.kill()
            worker.communicate()
    from distributed_worker import build, train

    expected = train(build())
    for name in ("run.orbax", "run.safetensors"):
        close(bridge.load(tmp_path / name, into=build()), expected)
