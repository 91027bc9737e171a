"""jax-resnet's Linen models."""

from functools import partial

import jax_resnet
from frameworks import from_linen
from inputs import CLASSES

import bridge


def _built(example, block, **settings):
    module = jax_resnet.ResNet(block, n_classes=CLASSES, **settings)
    # It has no flag for training: it trains whenever its statistics may be written.
    return from_linen(module, example)._replace(
        view=lambda variables: bridge.view(module, variables, mutable=False)
    )


resnet = partial(
    _built, block=jax_resnet.ResNetBlock, stage_sizes=[1] * 4, hidden_sizes=[64, 8, 8, 16]
)
resnet10 = partial(resnet, hidden_sizes=[64, 128, 256, 512])
resnet_d = partial(
    _built,
    block=jax_resnet.ResNetDBottleneckBlock,
    stem_cls=partial(jax_resnet.ResNetDStem, stem_width=8),
    stage_sizes=[1, 2],
    hidden_sizes=[64, 8],
)
