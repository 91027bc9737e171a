"""Two decoders of Llama's shape: a list of layers, and a scanned one with fused projections."""

import dataclasses

import jax
import jax.numpy as jnp
from flax import nnx


@dataclasses.dataclass(frozen=True)
class Shape:
    layers: int = 32
    width: int = 4096
    hidden: int = 14336
    heads: int = 32
    shared_heads: int = 8
    words: int = 128256
    base: float = 500_000.0
    dtype: str = "bfloat16"

    @property
    def head(self):
        return self.width // self.heads


SHAPES = {"8B": Shape(), "70B": Shape(80, 8192, 28672, 64)}


def _linear(shape, into, out, rngs):
    return nnx.Linear(into, out, use_bias=False, param_dtype=shape.dtype, rngs=rngs)


def _norm(shape, rngs):
    return nnx.RMSNorm(shape.width, epsilon=1e-5, param_dtype=shape.dtype, rngs=rngs)


def _angles(shape, length):
    rates = shape.base ** (-jnp.arange(0, shape.head, 2) / shape.head)
    return (jnp.arange(length)[:, None] * rates)[:, None]


class Layer(nnx.Module):
    def __init__(self, shape, activation, rngs):
        self.shape, self.activation = shape, activation
        narrow = shape.shared_heads * shape.head
        self.before_attention, self.before_mlp = _norm(shape, rngs), _norm(shape, rngs)
        self.q, self.o = (_linear(shape, shape.width, shape.width, rngs) for _ in "qo")
        self.k, self.v = (_linear(shape, shape.width, narrow, rngs) for _ in "kv")
        self.gate, self.up = (_linear(shape, shape.width, shape.hidden, rngs) for _ in "gu")
        self.down = _linear(shape, shape.hidden, shape.width, rngs)

    def __call__(self, x, cos, sin):
        def rotated(y):
            first, second = jnp.split(y, 2, -1)
            return (y * cos + jnp.concatenate([-second, first], -1) * sin).astype(y.dtype)

        h = self.before_attention(x)
        q, k, v = (
            f(h).reshape(*x.shape[:2], -1, self.shape.head) for f in (self.q, self.k, self.v)
        )
        y = jax.nn.dot_product_attention(rotated(q), rotated(k), v, is_causal=True)
        x = x + self.o(y.reshape(x.shape))
        h = self.before_mlp(x)
        return x + self.down(self.activation(self.gate(h)) * self.up(h))


class Listed(nnx.Module):
    """With `odd`, the layer of that index has another activation."""

    def __init__(self, shape, rngs, odd=None):
        self.shape = shape
        self.words = nnx.Embed(shape.words, shape.width, param_dtype=shape.dtype, rngs=rngs)
        self.layers = nnx.List(
            Layer(shape, nnx.gelu if i == odd else nnx.silu, rngs) for i in range(shape.layers)
        )
        self.norm, self.head = _norm(shape, rngs), _linear(shape, shape.width, shape.words, rngs)

    def __call__(self, tokens):
        x, angles = self.words(tokens), jnp.tile(_angles(self.shape, tokens.shape[1]), 2)
        cos, sin = jnp.cos(angles), jnp.sin(angles)
        for layer in self.layers:
            x = layer(x, cos, sin)
        return self.head(self.norm(x))


class Fused(nnx.Module):
    """It stores each matrix as `[out, in]`."""

    def __init__(self, shape, rngs):
        def matrix(out, into):
            return nnx.Param(jax.random.normal(rngs(), (out, into), shape.dtype) / into**0.5)

        self.shape = shape
        self.first, self.second = _norm(shape, rngs), _norm(shape, rngs)
        self.qkv = matrix((shape.heads + 2 * shape.shared_heads) * shape.head, shape.width)
        self.out = matrix(shape.width, shape.width)
        self.wide, self.narrow = (
            matrix(2 * shape.hidden, shape.width),
            matrix(shape.width, shape.hidden),
        )

    def __call__(self, x):
        shape, angles = self.shape, _angles(self.shape, x.shape[1])

        def rotated(y):
            a, b = jnp.split(y, 2, -1)
            cos, sin = jnp.cos(angles), jnp.sin(angles)
            return jnp.concatenate([a * cos - b * sin, b * cos + a * sin], -1).astype(y.dtype)

        heads = (self.first(x) @ self.qkv[...].T).reshape(*x.shape[:2], -1, shape.head)
        q, k, v = jnp.split(heads, [shape.heads, shape.heads + shape.shared_heads], 2)
        y = jax.nn.dot_product_attention(rotated(q), rotated(k), v, is_causal=True)
        x = x + y.reshape(x.shape) @ self.out[...].T
        up, gate = jnp.split(self.second(x) @ self.wide[...].T, 2, -1)
        return x + (up * nnx.silu(gate)) @ self.narrow[...].T


class Scanned(nnx.Module):
    def __init__(self, shape, rngs):
        self.table = nnx.Embed(shape.words, shape.width, param_dtype=shape.dtype, rngs=rngs)
        keys = jax.random.split(rngs(), shape.layers)
        self.blocks = nnx.vmap(lambda key: Fused(shape, nnx.Rngs(key)))(keys)
        self.last, self.logits = _norm(shape, rngs), _linear(shape, shape.width, shape.words, rngs)

    def __call__(self, tokens):
        step = nnx.scan(lambda x, block: block(x), in_axes=(nnx.Carry, 0), out_axes=nnx.Carry)
        return self.logits(self.last(step(self.table(tokens), self.blocks)))


def abstract(shape, odd=None):
    """The source and the target, without weights."""
    return (
        nnx.eval_shape(lambda: Listed(shape, nnx.Rngs(0), odd)),
        nnx.eval_shape(lambda: Scanned(shape, nnx.Rngs(0))),
    )
