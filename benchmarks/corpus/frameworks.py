"""How each framework's models are given weights, viewed, and called without bridge."""

from collections.abc import Callable
from typing import NamedTuple

import equinox as eqx
import haiku as hk
import jax
import jax.numpy as jnp
import numpy as np
from weights import randomised

import bridge


class Built(NamedTuple):
    """One package's model.

    Attributes:
        draw: Gives native weights for a seed, in the form that `unwrap` returns.
        view: Gives bridge's view of the model with such weights.
        call: Runs the model on such weights and inputs, through its own package alone.
        arrange: Puts the corpus's inputs into the layout that the model takes.
    """

    draw: Callable
    view: Callable
    call: Callable
    arrange: Callable = lambda *inputs: inputs


def from_function(apply, shapes):
    return Built(
        lambda seed: randomised(shapes, seed), lambda tree: bridge.view(apply, tree), jax.jit(apply)
    )


def from_linen(module, example, **flags):
    shapes = jax.eval_shape(lambda *x: module.init(jax.random.key(0), *x, **flags), *example)
    return Built(
        lambda seed: randomised(shapes, seed),
        lambda variables: bridge.view(module, variables),
        jax.jit(lambda variables, *x: module.apply(variables, *x, **flags)),
    )


def from_haiku(forward, example):
    net = hk.without_apply_rng(hk.transform(forward))
    shapes = jax.eval_shape(net.init, jax.random.key(0), *example)
    return Built(
        lambda seed: randomised(shapes, seed),
        lambda params: bridge.view(net, params),
        jax.jit(net.apply),
    )


def from_haiku_with_state(forward, example):
    net = hk.transform_with_state(forward)
    shapes = jax.eval_shape(lambda *x: net.init(jax.random.key(0), *x, True), *example)

    def draw(seed):
        params, state = randomised(shapes, seed)
        # As after long training, when an average and its running sum are equal.
        for ema in state.values():
            ema.update(hidden=ema["average"], counter=jnp.int32(10**5))
        return params, state

    return Built(
        draw,
        lambda held: bridge.view(net, *held),
        jax.jit(lambda held, *x: net.apply(*held, None, *x, False)[0]),
    )


class _Called(eqx.Module):
    """A module with the corpus's calling convention."""

    inner: eqx.Module
    call: Callable = eqx.field(static=True)

    def __call__(self, *inputs):
        return self.call(self.inner, *inputs)


def from_equinox(make, call, batched=True):
    """`make(key)` gives a module. `call(module, *inputs)` runs it, on one example if `batched`."""
    shapes = _Called(eqx.filter_eval_shape(make, jax.random.key(0)), call)
    return Built(
        lambda seed: randomised(shapes, seed, outputs_first=True),
        lambda module: bridge.view(module, batched=batched),
        eqx.filter_jit(lambda module, *x: (jax.vmap(module) if batched else module)(*x)),
    )


def from_keras(make):
    """`make()` gives a Keras model whose inputs are in the corpus's order."""
    import keras

    keras.utils.clear_session(free_memory=False)  # Layers are numbered from 0 again.
    model = make()
    # Seeds and lists of positions are variables too, and stay as they are.
    weights = [v for v in model.weights if v.dtype == "float32"]
    # Keras lets two weights share a path.
    names = {id(v): f"{i:03}_{v.path.replace('/', '_')}" for i, v in enumerate(weights)}
    shapes = {names[id(v)]: jax.ShapeDtypeStruct(v.shape, v.dtype) for v in weights}

    def apply(tree, *inputs):
        values = (
            [tree[names[id(v)]] if id(v) in names else v.value for v in group]
            for group in (model.trainable_variables, model.non_trainable_variables)
        )
        inputs = list(inputs) if inputs[1:] else inputs[0]
        return model.stateless_call(*values, inputs, training=False)[0]

    def call(tree, *inputs):
        for variable in weights:
            # Keras's compiled step takes over its variables' buffers, so it is given a copy.
            variable.assign(np.array(tree[names[id(variable)]]))
        return model.predict_on_batch(list(inputs) if inputs[1:] else inputs[0])

    return from_function(apply, shapes)._replace(call=call)


def from_keras_layers(connect, example, fixed=False):
    """`connect(*inputs)` calls Keras layers or models on symbolic inputs.

    Lengths and image sizes stay open unless they are `fixed`, so that bridge can try others.
    """
    import keras

    def symbolic(x):
        open_axes = () if fixed else (1, 2) if x.ndim == 4 else (1,)
        shape = [None if axis in open_axes else x.shape[axis] for axis in range(1, x.ndim)]
        return keras.Input(shape, dtype=x.dtype.name)

    def make():
        inputs = [symbolic(x) for x in example]
        return keras.Model(inputs if inputs[1:] else inputs[0], connect(*inputs))

    return from_keras(make)
