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

VIT = {"image_size": 32, "patch_size": 8, "num_classes": 5, "dim": 16, "heads": 2, "mlp_dim": 24}
CVT = {"embed_dim": [8, 16, 16], "num_heads": [1, 2, 2], "depth": [1, 1, 1]}
# The front end was frozen before it first saw these.
UNSEEN = {
    "mc3": lambda: (
        made("torchvision.models.video.mc3_18", num_classes=5),
        torch.randn(2, 3, 2, 32, 32),
    ),
    "efficientnet-v2": lambda: (
        made(
            "torchvision.models.EfficientNet",
            inverted_residual_setting=[
                made("torchvision.models.efficientnet.FusedMBConvConfig", 4, 3, 2, 8, 16, 2)
            ],
            dropout=0.2,
        ),
        images(),
    ),
    "timm-convit": lambda: (
        made(
            "timm.models.convit.ConVit",
            img_size=32,
            patch_size=8,
            embed_dim=4,
            depth=2,
            num_heads=4,
            local_up_to_layer=1,
        ),
        images(),
    ),
    "patch-merger-vit": lambda: (
        made("vit_pytorch.vit_with_patch_merger.ViT", **VIT, depth=2),
        images(),
    ),
    "rotary-vit": lambda: (made("vit_pytorch.rvt.RvT", **VIT, depth=2), images()),
    "diaresnet": lambda: (
        made("pytorchcv.model_provider.get_model", "diaresnet20_cifar10"),
        images(),
    ),
    "granite": lambda: (transformers("Granite", "ForCausalLM", **TEXT), words()),
    "codegen": lambda: (
        transformers(
            "CodeGen",
            "ForCausalLM",
            vocab_size=50,
            n_embd=32,
            n_layer=2,
            n_head=4,
            rotary_dim=4,
            n_positions=32,
        ),
        words(),
    ),
    "roformer": lambda: (transformers("RoFormer", **TEXT), words()),
    "cvt": lambda: (transformers("Cvt", **CVT), images()),
}
MODELS |= UNSEEN
