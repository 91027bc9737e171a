"""Equinox's own composite modules."""

import equinox as eqx
from frameworks import from_equinox
from inputs import CLASSES, HEADS, WIDTH


def mlp(example):
    return from_equinox(
        lambda key: eqx.nn.MLP(example[0].shape[-1], CLASSES, WIDTH, 3, key=key),
        lambda model, x: model(x),
    )


def cross_attention(example):
    settings = {f"use_{part}_bias": True for part in ("query", "key", "value", "output")}
    return from_equinox(
        lambda key: eqx.nn.MultiheadAttention(HEADS, WIDTH, key=key, **settings),
        lambda model, x, memory: model(x, memory, memory),
    )
