"""Recurrent cells, and layers of them as scans."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp

from bridge._backends.torch.operators.products import affine
from bridge._backends.torch.operators.random import dropped
from bridge._backends.torch.operators.table import Array, Site, lowers

Carry = tuple[Array, ...]  # The hidden state, and an LSTM's cell.


class Weights(NamedTuple):
    input: Array
    hidden: Array
    input_bias: Array | None = None
    hidden_bias: Array | None = None
    projection: Array | None = None

    def products(self, x: Array, h: Array) -> tuple[Array, Array]:
        return affine(x, self.input, self.input_bias), affine(h, self.hidden, self.hidden_bias)


Step = Callable[[Weights, Carry, Array], Carry]


def _lstm(weights: Weights, carry: Carry, x: Array) -> Carry:
    i, f, g, o = jnp.split(jnp.add(*weights.products(x, carry[0])), 4, -1)
    cell = jax.nn.sigmoid(f) * carry[1] + jax.nn.sigmoid(i) * jnp.tanh(g)
    h = jax.nn.sigmoid(o) * jnp.tanh(cell)
    return h if weights.projection is None else affine(h, weights.projection, None), cell


def _gru(weights: Weights, carry: Carry, x: Array) -> Carry:
    (xr, xz, xn), (hr, hz, hn) = (jnp.split(p, 3, -1) for p in weights.products(x, carry[0]))
    reset, keep = jax.nn.sigmoid(xr + hr), jax.nn.sigmoid(xz + hz)
    return ((1 - keep) * jnp.tanh(xn + reset * hn) + keep * carry[0],)


def _plain(activation: Callable[[Array], Array], weights: Weights, carry: Carry, x: Array) -> Carry:
    return (activation(jnp.add(*weights.products(x, carry[0]))),)


def _carry(state: Array | Sequence[Array]) -> Carry:
    return tuple(state) if isinstance(state, Sequence) else (state,)


def _cell(step: Step, site: Site, x: Array, state: Array, *weights: Array) -> Array | Carry:
    carry = step(Weights(*weights), _carry(state), x)
    return carry if len(carry) > 1 else carry[0]


def _layers(
    step: Step,
    site: Site,
    x: Array,
    state: Array | Sequence[Array],
    parameters: Sequence[Array],
    has_biases: bool,
    depth: int,
    dropout: float,
    is_training: bool,
    is_bidirectional: bool,
    is_batch_first: bool,
) -> list[Array]:
    directions = 2 if is_bidirectional else 1
    each = len(parameters) // (depth * directions)

    def scan(number: int, x: Array) -> tuple[Carry, Array]:
        own = [site.cast(p) for p in parameters[number * each : (number + 1) * each]]
        weights = Weights(*(own if has_biases else [*own[:2], None, None, *own[2:]]))

        def advance(carry: Carry, x: Array) -> tuple[Carry, Array]:
            carry = step(weights, carry, x)
            return carry, carry[0]

        start = tuple(site.cast(part[number]) for part in _carry(state))
        return jax.lax.scan(advance, start, x, reverse=number % directions == 1)

    x, ends = site.cast(jnp.swapaxes(x, 0, 1) if is_batch_first else x), []
    for layer in range(depth):
        x = dropped(site, x, dropout) if layer and is_training else x
        results = [scan(layer * directions + direction, x) for direction in range(directions)]
        ends += [end for end, _ in results]
        x = jnp.concatenate([outputs for _, outputs in results], -1)
    return [
        jnp.swapaxes(x, 0, 1) if is_batch_first else x,
        *map(jnp.stack, zip(*ends, strict=True)),
    ]


_STEPS: dict[str, Step] = {
    "lstm": _lstm,
    "gru": _gru,
    "rnn_tanh": functools.partial(_plain, jnp.tanh),
    "rnn_relu": functools.partial(_plain, jax.nn.relu),
}
for _name, _step in _STEPS.items():
    lowers(f"{_name}_cell")(functools.partial(_cell, _step))
    lowers(f"{_name}.input")(functools.partial(_layers, _step))
