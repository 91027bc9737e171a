"""Flax's own composite modules."""

import jax
from flax import linen, nnx
from frameworks import Built, from_linen
from inputs import HEADS, KV_HEADS, WIDTH
from weights import randomised

import bridge


def bidirectional_lstm(example):
    both = linen.RNN(linen.OptimizedLSTMCell(4)), linen.RNN(linen.LSTMCell(4))
    return from_linen(linen.Bidirectional(*both), example)


def gru(example):
    return from_linen(linen.RNN(linen.GRUCell(4)), example)


def grouped_attention(example):
    settings = {"num_kv_heads": KV_HEADS, "decode": False}
    graph, shapes = nnx.split(
        nnx.eval_shape(lambda: nnx.MultiHeadAttention(HEADS, WIDTH, rngs=nnx.Rngs(0), **settings))
    )
    return Built(
        lambda seed: nnx.merge(graph, randomised(shapes, seed)),
        bridge.view,
        jax.jit(lambda module, x, memory: module(x, memory)),
    )
