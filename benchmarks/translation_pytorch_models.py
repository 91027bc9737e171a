"""The models of translation_pytorch.py, at small sizes. Each entry makes a model and an example."""

import importlib
import pathlib
import sys

import torch

sys.path.append(str(pathlib.Path(__file__).parent.parent / "tests"))

from torch_models import gpt, resnet

TEXT = {"vocab_size": 50, "hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 4}
TEXT |= {"intermediate_size": 48, "max_position_embeddings": 32}


def images(size=32):
    return torch.randn(2, 3, size, size)


def words():
    return torch.randint(3, 40, (2, 6))


def made(path, *args, **kwargs):
    module, _, name = path.rpartition(".")
    return getattr(importlib.import_module(module), name)(*args, **kwargs)


def transformers(family, head="Model", **settings):
    return made(f"transformers.{family}{head}", made(f"transformers.{family}Config", **settings))


MODELS = {
    "gpt": lambda: (gpt.GPT(gpt.Config(16, 50, 2, 2, 32)), words()),
    "resnet": lambda: (resnet.ResNet(resnet.Basic, [1, 1, 1], 5, 8), images()),
    "torchvision-resnet18": lambda: (made("torchvision.models.resnet18"), images(64)),
    "transformers-gpt2": lambda: (
        transformers("GPT2", "LMHeadModel", vocab_size=50, n_embd=32, n_layer=2, n_head=4),
        words(),
    ),
    "transformers-resnet": lambda: (
        transformers("ResNet", embedding_size=8, hidden_sizes=[16, 32], depths=[1, 1]),
        images(),
    ),
    "transformers-bert": lambda: (transformers("Bert", **TEXT), words()),
    "transformers-llama": lambda: (transformers("Llama", "ForCausalLM", **TEXT), words()),
}

VIT = {"num_classes": 5, "dim": 16, "heads": 2}
# The front end was frozen before it first saw these.
UNSEEN = {
    "squeezenet": lambda: (made("torchvision.models.squeezenet1_1", num_classes=5), images(64)),
    "mobilenet-v2": lambda: (
        made(
            "torchvision.models.mobilenet_v2",
            width_mult=0.25,
            inverted_residual_setting=[[1, 16, 1, 1], [6, 24, 2, 2], [6, 32, 1, 2]],
        ),
        images(),
    ),
    "r2plus1d": lambda: (
        made("torchvision.models.video.r2plus1d_18"),
        torch.randn(2, 3, 4, 32, 32),
    ),
    "timm-cait": lambda: (
        made(
            "timm.models.cait.Cait", img_size=32, patch_size=8, embed_dim=16, depth=2, num_heads=2
        ),
        images(),
    ),
    "sep-vit": lambda: (
        made("vit_pytorch.sep_vit.SepViT", **VIT, depth=(1, 1), dim_head=8),
        images(56),
    ),
    "xcit": lambda: (
        made(
            "vit_pytorch.xcit.XCiT",
            **VIT,
            image_size=32,
            patch_size=8,
            depth=2,
            cls_depth=1,
            mlp_dim=24,
        ),
        images(),
    ),
    "mlp-mixer": lambda: (
        made(
            "mlp_mixer_pytorch.MLPMixer",
            image_size=32,
            channels=3,
            patch_size=8,
            dim=16,
            depth=2,
            num_classes=5,
        ),
        images(),
    ),
    "nin": lambda: (made("pytorchcv.model_provider.get_model", "nin_cifar10"), images()),
    "stablelm": lambda: (
        transformers("StableLm", "ForCausalLM", **TEXT, num_key_value_heads=2),
        words(),
    ),
    "convbert": lambda: (transformers("ConvBert", **TEXT, embedding_size=16), words()),
    "xglm": lambda: (
        transformers(
            "XGLM",
            "ForCausalLM",
            vocab_size=50,
            d_model=32,
            ffn_dim=48,
            num_layers=2,
            attention_heads=4,
        ),
        words(),
    ),
    "focalnet": lambda: (
        transformers("FocalNet", image_size=32, embed_dim=8, hidden_sizes=[8, 16], depths=[1, 1]),
        images(),
    ),
}
MODELS |= UNSEEN
