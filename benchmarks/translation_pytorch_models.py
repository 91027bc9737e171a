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
    "torchvision-googlenet": lambda: (
        made("torchvision.models.googlenet", aux_logits=False, init_weights=False),
        images(64),
    ),
    "torchvision-r2plus1d": lambda: (
        made("torchvision.models.video.r2plus1d_18"),
        torch.randn(2, 3, 4, 32, 32),
    ),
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

VIT = {"depth": 2, "num_classes": 5, "dim": 16, "heads": 2, "mlp_dim": 24}
SWIN = {"patch_size": [2, 4, 4], "embed_dim": 8, "depths": [2], "num_heads": [2]}
TIMM = {"img_size": 32, "patch_size": 8, "embed_dim": 16, "depth": 2, "num_heads": 2}
# The front end was frozen before it first saw these.
UNSEEN = {
    "video-swin": lambda: (
        made("torchvision.models.video.SwinTransformer3d", **SWIN, window_size=[2, 2, 2]),
        torch.randn(2, 3, 8, 16, 16),
    ),
    "timm-beit": lambda: (made("timm.models.beit.Beit", **TIMM), images()),
    "vit-3d": lambda: (
        made(
            "vit_pytorch.vit_3d.ViT",
            image_size=16,
            image_patch_size=8,
            frames=4,
            frame_patch_size=2,
            **VIT,
        ),
        torch.randn(2, 3, 4, 16, 16),
    ),
    "qk-norm-vit": lambda: (
        made("vit_pytorch.simple_vit_with_qk_norm.SimpleViT", image_size=32, patch_size=8, **VIT),
        images(),
    ),
    "permutator": lambda: (
        made(
            "mlp_mixer_pytorch.Permutator",
            image_size=32,
            patch_size=8,
            dim=16,
            depth=2,
            num_classes=5,
            segments=4,
        ),
        images(),
    ),
    "se-resnet": lambda: (
        made("pytorchcv.model_provider.get_model", "seresnet20_cifar10"),
        images(),
    ),
    "cohere": lambda: (transformers("Cohere", "ForCausalLM", **TEXT, eos_token_id=2), words()),
    "biogpt": lambda: (transformers("BioGpt", "ForCausalLM", **TEXT), words()),
    "ernie": lambda: (transformers("Ernie", **TEXT), words()),
    "siglip": lambda: (transformers("SiglipVision", **TEXT, image_size=32, patch_size=8), images()),
}
MODELS |= UNSEEN
