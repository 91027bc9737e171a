"""Equimo's vision models."""

from equimo.vision import models
from frameworks import from_equinox
from inputs import CLASSES, HEADS, LAYERS, WIDTH, channels_first


def _logits(model, x):
    return model(x, inference=True)


def _built(kind, call, **settings):
    built = from_equinox(lambda key: kind(act_layer="exactgelu", key=key, **settings), call)
    return built._replace(arrange=channels_first)


def _transformer(example, call, **settings):
    size = example[0].shape[1]
    settings |= {"img_size": size, "patch_size": size // 2, "in_channels": 3, "reg_tokens": 0}
    settings |= {"dim": WIDTH, "num_heads": HEADS, "depths": [LAYERS], "mlp_ratio": 2, "eps": 1e-6}
    return _built(models.VisionTransformer, call, **settings)


def vit(example):
    return _transformer(example, _logits, global_pool="token", num_classes=CLASSES)


def dinov2(example):
    def patches(model, x):
        return model.forward_features(x, inference=True)["x_norm_patchtokens"]

    return _transformer(example, patches, init_values=1.0, num_classes=None)


def convnext(example):
    sizes = {"depths": [1, 1, 2, 1], "dims": [8, 12, 16, 20], "num_classes": CLASSES}
    return _built(models.ConvNeXt, _logits, **sizes)
