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
VIT |= {"image_size": 32, "patch_size": 8}
GROUPED = {**TEXT, "num_key_value_heads": 2, "pad_token_id": 0, "eos_token_id": 2}
TIMM = {"img_size": 32, "patch_size": 8, "num_classes": 5}
# The front end was frozen before it first saw these.
UNSEEN = {
    "nemotron": lambda: (transformers("Nemotron", "ForCausalLM", **GROUPED), words()),
    "persimmon": lambda: (transformers("Persimmon", "ForCausalLM", **TEXT), words()),
    "megatron-bert": lambda: (transformers("MegatronBert", **TEXT), words()),
    "splinter": lambda: (transformers("Splinter", **TEXT), words()),
    "ijepa": lambda: (transformers("IJepa", **TEXT, image_size=32, patch_size=8), images()),
    "torchvision-vit": lambda: (
        made("torchvision.models.VisionTransformer", 32, 8, 2, 2, 16, 24),
        images(),
    ),
    "register-vit": lambda: (
        made("vit_pytorch.simple_vit_with_register_tokens.SimpleViT", **VIT),
        images(),
    ),
    "residual-vit": lambda: (
        made("vit_pytorch.simple_vit_with_value_residual.SimpleViT", **VIT),
        images(),
    ),
    "ror": lambda: (made("pytorchcv.model_provider.get_model", "ror3_56_cifar10"), images()),
    "timm-deit": lambda: (
        made(
            "timm.models.deit.VisionTransformerDistilled",
            **TIMM,
            embed_dim=16,
            depth=2,
            num_heads=2,
        ),
        images(),
    ),
}
MODELS |= UNSEEN
