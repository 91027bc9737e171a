"""Run after `pip install examples/stax_backend`, which is how bridge finds the backend."""

import jax
from jax.example_libraries import stax

from bridge.testing import Conformance, Example, Specimen


def dropout():
    """stax fixes its Dropout's mode at construction; this one follows the call."""
    (init, drop), (_, keep) = stax.Dropout(0.5), stax.Identity
    return init, lambda params, x, train=False, **kwargs: (drop if train else keep)(
        params, x, **kwargs
    )


def example(*middle):
    net = stax.serial(stax.Dense(4), *middle, stax.Tanh, stax.Dense(4))
    _, params = net[0](jax.random.key(0), (8, 4))
    return Example((net, params), params, lambda p, x, train: (net[1](p, x, train=train), p))


class TestStax(Conformance):
    specimen = Specimen("stax", plain=example, random=lambda: example(dropout()))
