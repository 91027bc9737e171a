"""The time and memory of a port. Downloads distilgpt2."""

import pathlib
import sys

sys.path.insert(0, str(pathlib.Path(__file__).parents[1] / "examples" / "pretrained"))

import gpt2
import jax
import jax.numpy as jnp
import numpy as np
from measure import memory, show, timed

import bridge


def compile_and_run(model, x):
    return jax.jit(lambda m: m(x))(model).block_until_ready()


source, tokens = gpt2.pretrained(), jnp.arange(100, 108)[None]
weights = sum(array.nbytes for array in jax.tree.leaves(source))
seconds, ported = timed(lambda: bridge.port(source, gpt2.abstract_decoder(), tokens))
show(
    "distilgpt2: peak memory / (4 x weights + 1 GB)",
    memory("VmHWM") / (4 * weights + 1e9),
    "at most 1",
)
jax.clear_caches()
baseline, _ = timed(lambda: [compile_and_run(model, tokens) for model in (source, ported.model)])
show(
    "distilgpt2: port / compiling and running both",
    seconds / baseline,
    f"at most 10 ({seconds:.1f} s)",
)


def deep(layers, transposed):
    def forward(weights, x):
        for w in weights:
            y = jax.nn.standardize(x) * w["scale"]
            q, k, v = jnp.split(y @ (w["qkv"].T if transposed else w["qkv"]), 3, -1)
            x += jax.nn.softmax(q @ k.mT / 4) @ v @ w["out"]
        return x

    rng = np.random.default_rng(0)
    shapes = {"scale": (16,), "qkv": (48, 16) if transposed else (16, 48), "out": (16, 16)}
    weights = [
        {n: rng.normal(0, 0.2, s).astype("float32") for n, s in shapes.items()}
        for _ in range(layers)
    ]
    return bridge.view(forward, weights)


x = jax.random.normal(jax.random.key(0), (2, 4, 16))
_, few, many = (
    timed(lambda n=n: bridge.port(deep(n, False), deep(n, True), x))[0] for n in (2, 10, 100)
)
show("100 attention layers / 10", many / few, "at most 12")
