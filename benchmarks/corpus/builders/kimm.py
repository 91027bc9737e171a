"""Keras Image Models. Its base classes are used, since the public ones have fixed sizes."""

from functools import partial

from frameworks import from_keras
from inputs import CLASSES, HEADS, LAYERS, WIDTH
from kimm._src.models.convnext import ConvNeXt
from kimm._src.models.densenet import DenseNet
from kimm._src.models.mobilenet_v2 import MobileNetV2
from kimm._src.models.regnet import RegNet
from kimm._src.models.vision_transformer import VisionTransformer


def _built(kind, example, **settings):
    settings |= {"include_preprocessing": False, "classifier_activation": None}
    return from_keras(lambda: kind(input_shape=example[0].shape[1:], classes=CLASSES, **settings))


convnext = partial(_built, ConvNeXt, depths=[1, 1, 2, 1], hidden_channels=[8, 12, 16, 20])
densenet = partial(_built, DenseNet, num_blocks=[1, 2, 1, 1])
mobilenet_v2 = partial(_built, MobileNetV2, width=0.25)
# These make stages of width 8, 16 and 32, with 1, 1 and 2 blocks.
regnet = partial(_built, RegNet, w0=8, wa=8, wm=2, group_size=4, depth=4, se_ratio=0.25)


def vit(example):
    sizes = {"embed_dim": WIDTH, "depth": LAYERS, "num_heads": HEADS, "mlp_ratio": 2}
    return _built(VisionTransformer, example, patch_size=example[0].shape[1] // 2, **sizes)
