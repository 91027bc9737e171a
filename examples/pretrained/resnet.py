"""ResNet-50 in NNX, with the channels last."""

import jax.numpy as jnp
from flax import nnx


def convolution(inputs, outputs, size, stride, rngs):
    return nnx.Sequential(
        nnx.Conv(
            inputs, outputs, (size, size), stride, padding=size // 2, use_bias=False, rngs=rngs
        ),
        nnx.BatchNorm(outputs, momentum=0.9, rngs=rngs),
    )


class Bottleneck(nnx.Module):
    def __init__(self, inputs, width, stride, rngs):
        self.body = nnx.Sequential(
            convolution(inputs, width, 1, 1, rngs),
            nnx.relu,
            convolution(width, width, 3, stride, rngs),
            nnx.relu,
            convolution(width, 4 * width, 1, 1, rngs),
        )
        self.skip = convolution(inputs, 4 * width, 1, stride, rngs) if inputs != 4 * width else None

    def __call__(self, x):
        return nnx.relu(self.body(x) + (x if self.skip is None else self.skip(x)))


class ResNet(nnx.Module):
    def __init__(self, rngs):
        self.stem, self.blocks, inputs = convolution(3, 64, 7, 2, rngs), nnx.List(), 64
        for stage, depth in enumerate((3, 4, 6, 3)):
            for number in range(depth):
                stride = 2 if stage and not number else 1
                self.blocks.append(Bottleneck(inputs, 64 * 2**stage, stride, rngs))
                inputs = 256 * 2**stage
        self.head = nnx.Linear(inputs, 1000, rngs=rngs)

    def __call__(self, x):
        x = nnx.max_pool(nnx.relu(self.stem(x)), (3, 3), (2, 2), ((1, 1), (1, 1)))
        for block in self.blocks:
            x = block(x)
        return self.head(jnp.mean(x, (1, 2)))
