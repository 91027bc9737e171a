"""SmolLM2-135M in NNX, with scanned layers and fused projections."""

import jax
import jax.numpy as jnp
from flax import nnx

REPOSITORY = "HuggingFaceTB/SmolLM2-135M-Instruct"
WIDTH, HIDDEN, HEADS, SHARED, HEAD, DEPTH, WORDS = 576, 1536, 9, 3, 64, 30, 49152


def angles(length):
    return (jnp.arange(length)[:, None] / 1e5 ** (jnp.arange(0, HEAD, 2) / HEAD))[:, None]


class Block(nnx.Module):
    def __init__(self, rngs):
        plain = {"use_bias": False, "rngs": rngs}
        self.first, self.second = (nnx.RMSNorm(WIDTH, epsilon=1e-5, rngs=rngs) for _ in range(2))
        self.qkv = nnx.LinearGeneral(WIDTH, (HEADS + 2 * SHARED, HEAD), **plain)
        self.out = nnx.LinearGeneral((HEADS, HEAD), WIDTH, axis=(-2, -1), **plain)
        self.wide = nnx.Linear(WIDTH, 2 * HIDDEN, **plain)
        self.narrow = nnx.Linear(HIDDEN, WIDTH, **plain)

    def __call__(self, x):
        cos, sin = jnp.cos(angles(x.shape[1])), jnp.sin(angles(x.shape[1]))

        def turned(y):
            a, b = jnp.split(y, 2, -1)
            return jnp.concatenate([a * cos - b * sin, b * cos + a * sin], -1)

        q, k, v = jnp.split(self.qkv(self.first(x)), [HEADS, HEADS + SHARED], 2)
        x += self.out(jax.nn.dot_product_attention(turned(q), turned(k), v, is_causal=True))
        up, gate = jnp.split(self.wide(self.second(x)), 2, -1)
        return x + self.narrow(up * nnx.silu(gate))


class Decoder(nnx.Module):
    def __init__(self, rngs):
        self.tokens = nnx.Embed(WORDS, WIDTH, rngs=rngs)
        self.blocks = nnx.vmap(lambda key: Block(nnx.Rngs(key)))(jax.random.split(rngs(), DEPTH))
        self.last = nnx.RMSNorm(WIDTH, epsilon=1e-5, rngs=rngs)

    def __call__(self, tokens):
        layers = nnx.scan(lambda x, block: block(x), in_axes=(nnx.Carry, 0), out_axes=nnx.Carry)
        return self.tokens.attend(self.last(layers(self.tokens(tokens), self.blocks)))


def continued(model, start, length):
    """The likeliest tokens after `start`, until there are `length` in all."""
    tokens, run = jnp.array([start + [0] * (length - len(start))]), jax.jit(lambda m, x: m(x))
    for i in range(len(start), length):
        tokens = tokens.at[0, i].set(run(model, tokens)[0, i - 1].argmax())
    return tokens[0, len(start) :].tolist()
