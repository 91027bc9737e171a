"""jaxonmodels' ResNet: Equinox, with a BatchNorm of its own."""

import equinox as eqx
import jax
from frameworks import Built
from inputs import CLASSES, channels_first
from jaxonmodels.models.resnet import BasicBlock, ResNet
from weights import randomised

import bridge


def resnet10(example):
    model, state = eqx.filter_eval_shape(
        eqx.nn.make_with_state(ResNet),
        BasicBlock,
        [1, 1, 1, 1],
        CLASSES,
        zero_init_residual=False,
        groups=1,
        width_per_group=64,
        replace_stride_with_dilation=None,
        key=jax.random.key(0),
    )

    def draw(seed):
        # The state holds each norm's mean and variance without names.
        leaves, structure = jax.tree.flatten(state)
        named = [{"var" if i % 2 else "mean": leaf} for i, leaf in enumerate(leaves)]
        module, named = randomised((model, named), seed, outputs_first=True)
        return module, structure.unflatten(jax.tree.leaves(named))

    @eqx.filter_jit
    def call(held, x):
        module, state = held
        return jax.vmap(lambda x: eqx.nn.inference_mode(module)(x, state)[0], axis_name="batch")(x)

    return Built(draw, lambda held: bridge.view(*held, batched=True), call, channels_first)
