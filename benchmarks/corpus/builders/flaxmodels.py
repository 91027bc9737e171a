"""flaxmodels' classifiers, which have fixed sizes."""

import flaxmodels
from frameworks import from_linen
from inputs import CLASSES

_PLAIN = {"output": "logits", "pretrained": None, "normalize": False}


def resnet18(example):
    return from_linen(flaxmodels.ResNet18(num_classes=CLASSES, **_PLAIN), example, train=False)


def vgg16(example):
    return from_linen(flaxmodels.VGG16(include_head=False, **_PLAIN), example, train=False)
