"""Haiku's `nets` and recurrent cores."""

from functools import partial

import haiku as hk
from frameworks import from_haiku, from_haiku_with_state
from inputs import CLASSES, WIDTH


def _resnet(example, **settings):
    def forward(x, is_training):
        return hk.nets.ResNet((1, 1, 1, 1), CLASSES, **settings)(x, is_training)

    return from_haiku_with_state(forward, example)


resnet = partial(
    _resnet,
    bottleneck=False,
    channels_per_group=(64, 8, 8, 16),
    use_projection=(False, True, True, True),
)
resnet_v2 = partial(
    _resnet,
    resnet_v2=True,
    channels_per_group=(256, 16, 16, 32),
    initial_conv_config={"output_channels": 8},
)


def _unrolled(make, example):
    def forward(x):
        core = make(x)
        return hk.dynamic_unroll(core, x, core.initial_state(len(x)), time_major=False)[0]

    return from_haiku(forward, example)


stacked_lstm = partial(_unrolled, lambda x: hk.DeepRNN([hk.LSTM(6), hk.LSTM(4)]))
conv_lstm = partial(_unrolled, lambda x: hk.Conv2DLSTM(x.shape[2:-1], 4, 3))
gru = early_reset_gru = partial(_unrolled, lambda x: hk.GRU(4))


def mlp(example):
    return from_haiku(lambda x: hk.nets.MLP([WIDTH] * 3 + [CLASSES])(x), example)
