"""A seeded generator of architectures, each written twice with other names, order and layouts."""

import random

import jax
import jax.numpy as jnp
import numpy as np

import bridge

WIDTH = 8
ACTIVATIONS = {"relu": jax.nn.relu, "tanh": jnp.tanh, "silu": jax.nn.silu, "gelu": jax.nn.gelu}
KINDS = ["dense", "norm", "rms", "attention", "gated", "conv", "lstm", "parallel"]


def draw(seed):
    rng = random.Random(seed)
    return [
        {
            "kind": rng.choice(KINDS),
            "activation": rng.choice(list(ACTIVATIONS)),
            "epsilon": 1e-5,
            "heads": 2,
            "shared_keys": rng.random() < 0.4,
            "rotary": rng.random() < 0.5,
            "padding": (1, 1),
        }
        for _ in range(rng.randint(2, 5))
    ]


def with_fault(blocks, seed):
    rng = random.Random(seed)
    i = rng.randrange(len(blocks))
    block = blocks[i]
    # A norm undoes the rescaling by which another epsilon in the norm before it would show.
    hidden = all(b["kind"] in ("norm", "rms") for b in blocks[i : i + 2])
    if rng.random() < 0.2 or block["kind"] == "lstm" or (hidden and i + 1 < len(blocks)):
        return blocks[:i] + blocks[i + 1 :]
    other = rng.choice([name for name in ACTIVATIONS if name != block["activation"]])
    faults = {
        "norm": {"epsilon": 0.1},
        "rms": {"epsilon": 0.1},
        "attention": {"heads": 4},
        "conv": {"padding": (2, 0)},
    }
    return [
        *blocks[:i],
        {**block, **faults.get(block["kind"], {"activation": other})},
        *blocks[i + 1 :],
    ]


class Author:
    """Makes the same arbitrary choices on every run with one seed."""

    def __init__(self, seed, weights):
        self.rng, self.values, self.weights = (
            random.Random(seed),
            np.random.default_rng(seed),
            weights,
        )

    def either(self):
        return self.rng.random() < 0.5

    def weight(self, *shape, mean=0.0):
        name, axes = f"w{self.rng.getrandbits(40)}", self.rng.sample(range(len(shape)), len(shape))
        if name not in self.weights:
            value = self.values.normal(mean, 0.3, [shape[i] for i in axes])
            self.weights[name] = value.astype(np.float32)
        return jnp.transpose(self.weights[name], np.argsort(axes))

    def dense(self, x, width=WIDTH):
        return x @ self.weight(x.shape[-1], width) + self.weight(width)

    def several(self, x, widths):
        """Projections of one input: apart, fused in any order, or interleaved."""
        order, style = self.rng.sample(range(len(widths)), len(widths)), self.rng.randrange(3)
        sizes = [widths[i] for i in order]
        if style == 0:
            parts = [self.dense(x, size) for size in sizes]
        elif style == 1 or len(set(sizes)) > 1:
            parts = jnp.split(self.dense(x, sum(sizes)), np.cumsum(sizes)[:-1], -1)
        else:
            mixed = self.dense(x, sum(sizes)).reshape(
                *x.shape[:-1], self.rng.choice([2, WIDTH]), len(sizes), -1
            )
            parts = [mixed[..., i, :].reshape(*x.shape[:-1], -1) for i in range(len(sizes))]
        return [parts[order.index(i)] for i in range(len(widths))]

    def rotate(self, x, by_halves):
        half = x.shape[-1] // 2
        angles = (np.arange(x.shape[1])[:, None] / 3.0 ** np.arange(half))[:, None].astype(
            "float32"
        )
        cos, sin, a, b = np.cos(angles), np.sin(angles), x[..., :half], x[..., half:]
        if by_halves:
            return jnp.concatenate([a * cos - b * sin, b * cos + a * sin], -1)
        return x * np.tile(cos, 2) + jnp.concatenate([-b, a], -1) * np.tile(sin, 2)

    def attention(self, x, block):
        size, narrow = WIDTH // block["heads"], WIDTH // 2 if block["shared_keys"] else WIDTH
        q, k, v = (
            y.reshape(*x.shape[:2], -1, size) for y in self.several(x, [WIDTH, narrow, narrow])
        )
        if block["rotary"]:
            style = self.either()
            q, k = self.rotate(q, style), self.rotate(k, style)
        if self.either():
            y = jax.nn.dot_product_attention(q, k, v, is_causal=True)
        else:
            k, v = (jnp.repeat(y, WIDTH // narrow, 2) for y in (k, v))
            logits = jnp.einsum("bqhd,bkhd->bhqk", q / size**0.5, k)
            y = jnp.einsum(
                "bhqk,bkhd->bqhd", jax.nn.softmax(jnp.where(np.tri(x.shape[1]), logits, -1e9)), v
            )
        return self.dense(y.reshape(x.shape))

    def lstm(self, x):
        order, shift, style = (
            self.rng.sample(range(4), 4),
            float(self.either()),
            self.rng.randrange(3),
        )
        bias = self.weight(4 * WIDTH)
        if style == 0:
            both = self.weight(2 * WIDTH, 4 * WIDTH)
        else:
            into, back = self.weight(WIDTH, 4 * WIDTH), self.weight(WIDTH, 4 * WIDTH)
            second = self.weight(4 * WIDTH) if self.either() else 0.0

        def step(carry, x):
            h, c = carry
            if style == 0:
                gates = jnp.concatenate([h, x] if order[0] % 2 else [x, h], -1) @ both + bias
            else:
                gates = (x if style == 2 else x @ into + bias) + (h @ back + second)
            i, f, g, o = (jnp.split(gates, 4, -1)[n] for n in order)
            c = jax.nn.sigmoid(f + shift) * c + jax.nn.sigmoid(i) * jnp.tanh(g)
            h = jax.nn.sigmoid(o) * jnp.tanh(c)
            return (h, c), h

        steps = (x @ into + bias if style == 2 else x).swapaxes(0, 1)
        return jax.lax.scan(step, (jnp.zeros_like(x[:, 0]),) * 2, steps)[1].swapaxes(0, 1)

    def block(self, x, block):
        kind, act = block["kind"], ACTIVATIONS[block["activation"]]
        if kind in ("norm", "rms"):
            centred = x - x.mean(-1, keepdims=True) if kind == "norm" else x
            variance = (centred**2).mean(-1, keepdims=True) + block["epsilon"]
            scale = 1 + self.weight(WIDTH) if self.either() else self.weight(WIDTH, mean=1)
            y = (
                centred * (jax.lax.rsqrt(variance) * scale)
                if self.either()
                else centred / jnp.sqrt(variance) * scale
            )
            return y + self.weight(WIDTH) if kind == "norm" else y
        if kind == "gated":
            gate, up = self.several(x, [WIDTH, WIDTH])
            return x + self.dense(act(gate) * up)
        if kind == "conv":
            kernel = self.weight(3, WIDTH, WIDTH)
            kernel = kernel[::-1] if self.either() else kernel
            y = jax.lax.conv_general_dilated(
                x, kernel, (1,), [block["padding"]], dimension_numbers=("NWC", "WIO", "NWC")
            )
            return act(y + self.weight(WIDTH))
        if kind == "parallel":
            if self.either():
                return x + self.attention(x, block) + self.dense(act(self.dense(x)))
            return self.dense(act(self.dense(x))) + self.attention(x, block) + x
        if kind == "attention":
            return x + self.attention(x, block)
        return self.lstm(x) if kind == "lstm" else act(self.dense(x))


def build(blocks, seed):
    def forward(weights, x):
        author = Author(seed, weights)
        for block in blocks:
            x = author.block(x, block)
        return author.dense(x)

    weights = {}
    jax.eval_shape(lambda x: forward(weights, x), jnp.zeros((2, 4, WIDTH)))
    return jax.jit(forward), bridge.view(forward, jax.device_put(weights))
