"""A sharded step beside hand-written JAX, and the memory of a load over two processes."""

import functools
import json
import re
import socket
import sys
import tempfile

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as P
from measure import cost, ratio, result_of, show, start

import bridge

SHAPES = [jax.ShapeDtypeStruct((2500, 2000), "float32")] * 40


def step_cost():
    import haiku as hk

    mesh, x = Mesh(jax.devices(), ("model",)), np.ones((64, 256), "float32")
    net = hk.transform(lambda x: hk.nets.MLP([256] * 8)(x))
    params = net.init(jax.random.key(0), x)
    model = bridge.shard(bridge.view(net, params), mesh, {"**.w": P(None, "model")})
    params = jax.tree.map(
        lambda a: jax.device_put(a, NamedSharding(mesh, P(None, "model") if a.ndim == 2 else P())),
        params,
    )

    def keeping(tree):
        return functools.partial(jax.jit, out_shardings=jax.tree.map(lambda a: a.sharding, tree))

    @keeping(model)
    def ours(model):
        grads = bridge.grad(lambda m: jnp.square(m(x)).mean())(model)
        return bridge.map_arrays(lambda path, a: a - 0.1 * grads[path], model)

    @keeping(params)
    def theirs(params):
        grads = jax.grad(lambda p: jnp.square(net.apply(p, None, x)).mean())(params)
        return jax.tree.map(lambda a, g: a - 0.1 * g, params, grads)

    calls = (ours, model), (theirs, params)
    pattern = r" (all-reduce|all-gather|reduce-scatter|all-to-all|collective-permute)\("
    found = [sorted(re.findall(pattern, f.lower(tree).compile().as_text())) for f, tree in calls]
    value = ratio(
        *(lambda f=f, tree=tree: jax.block_until_ready(f(tree)) for f, tree in calls), 41, 2
    )
    show(
        "sharded step / hand-written",
        value,
        f"at most 1.05; same {len(found[0])} collectives: {found[0] == found[1]}",
    )


def load_in_process(address, number, folder, suffix):
    jax.distributed.initialize(
        address,
        2,
        int(number),
        cluster_detection_method="deactivate",
        coordinator_bind_address=address,
    )
    target = bridge.shard(SHAPES, Mesh(jax.devices(), ("all",)), {"*": P("all")})
    bridge.load(f"{folder}/warm.{suffix}")
    print(json.dumps(cost(lambda: bridge.load(f"{folder}/a.{suffix}", into=target))))


def load_cost(suffix, folder):
    arrays = [np.random.default_rng(0).random(SHAPES[0].shape, "float32")] * len(SHAPES)
    bridge.save(f"{folder}/a.{suffix}", arrays)
    bridge.save(f"{folder}/warm.{suffix}", [np.ones(2)])
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{probe.getsockname()[1]}"
    processes = [start(address, number, folder, suffix) for number in (0, 1)]
    peak = max(result_of(process)[1] for process in processes)
    show(
        f"{suffix}: peak memory of each of two processes / weights",
        peak / sum(a.nbytes for a in arrays),
        "at most 0.65",
    )


if sys.argv[1:]:
    load_in_process(*sys.argv[1:])
else:
    jax.config.update("jax_num_cpu_devices", 8)
    step_cost()
    for suffix in ("safetensors", "orbax"):
        with tempfile.TemporaryDirectory() as folder:
            load_cost(suffix, folder)
