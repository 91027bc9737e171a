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
MAXVIT = {"input_size": (32, 32), "stem_channels": 8, "partition_size": 2, "head_dim": 8}
MAXVIT |= {"block_channels": [8, 16], "block_layers": [1, 1], "stochastic_depth_prob": 0.1}
PVT = {"image_size": 32, "num_encoder_blocks": 2, "depths": [1, 1], "hidden_sizes": [8, 16]}
PVT |= {"sequence_reduction_ratios": [2, 1], "patch_sizes": [4, 2], "strides": [4, 2]}
PVT |= {"num_attention_heads": [1, 2], "mlp_ratios": [2, 2]}
# The front end was frozen before it first saw these.
UNSEEN = {
    "maxvit": lambda: (made("torchvision.models.MaxVit", **MAXVIT), images()),
    "alexnet": lambda: (made("torchvision.models.alexnet", num_classes=5), images(64)),
    "convmixer": lambda: (
        made("timm.models.convmixer.ConvMixer", dim=16, depth=2, kernel_size=3, patch_size=4),
        images(),
    ),
    "small-data-vit": lambda: (
        made("vit_pytorch.vit_for_small_dataset.ViT", **VIT, depth=2),
        images(),
    ),
    "local-vit": lambda: (made("vit_pytorch.local_vit.LocalViT", **VIT, depth=2), images()),
    "preresnet": lambda: (
        made("pytorchcv.model_provider.get_model", "preresnet20_cifar10"),
        images(),
    ),
    "olmo2": lambda: (transformers("Olmo2", "ForCausalLM", **TEXT, eos_token_id=2), words()),
    "squeezebert": lambda: (transformers("SqueezeBert", **TEXT, embedding_size=32), words()),
    "mpt": lambda: (
        transformers(
            "Mpt", "ForCausalLM", vocab_size=50, d_model=32, n_heads=4, n_layers=2, max_seq_len=32
        ),
        words(),
    ),
    "pvt": lambda: (transformers("Pvt", **PVT), images()),
}
MODELS |= UNSEEN
