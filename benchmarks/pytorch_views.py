"""Viewed PyTorch models beside their NNX twins, and the cost of porting them. Downloads two models.

pytorch.py [resnet] [smollm]
"""

import pathlib
import sys

sys.path.insert(0, str(pathlib.Path(__file__).parents[1] / "examples" / "pretrained"))

import jax
import numpy as np
import resnet
import smollm
import torch
import transformers
from flax import nnx
from measure import ratio, show, timed

import bridge

RNG = np.random.default_rng(0)


def images(batch, size):
    x = RNG.standard_normal((batch, 3, size, size), "float32")
    return x, np.ascontiguousarray(x.transpose(0, 2, 3, 1))


def tokens(batch, length):
    return (RNG.integers(0, 1000, (batch, length), "int32"),) * 2


def convolutional():
    module = transformers.ResNetForImageClassification.from_pretrained("microsoft/resnet-50")
    return module, resnet.ResNet, images(1, 64), images(4, 224)


def decoder():
    load = transformers.AutoModelForCausalLM.from_pretrained
    module = load(smollm.REPOSITORY, dtype=torch.float32, use_cache=False)
    return module, smollm.Decoder, tokens(1, 5), tokens(2, 128)


def compiled(model, x):
    run = jax.jit(lambda m, x: jax.tree.leaves(m(x)))
    return lambda: jax.block_until_ready(run(model, x))


def measure(name, module, twin, example, batch):
    target = nnx.eval_shape(lambda: twin(nnx.Rngs(0)))
    seconds, ported = timed(
        lambda: bridge.port(module, target, example[0], target_args=example[1:])
    )
    jax.clear_caches()
    module.is_another = True  # So that it is exported anew.
    models = bridge.view(module), ported.model.eval()
    baseline, _ = timed(lambda: [compiled(*each)() for each in zip(models, example, strict=True)])
    show(
        f"{name}: port / exporting, compiling and running both",
        seconds / baseline,
        f"at most 10 ({seconds:.0f} s)",
    )
    runs = [compiled(*each) for each in zip(models, batch, strict=True)]
    show(f"{name}: the view's forward pass / its twin's", ratio(*runs, 9), "at most 1.2")


bridge.view(torch.nn.Linear(2, 2))(np.ones(2, "float32"))  # So that imports are not measured.
for name, build in {"resnet": convolutional, "smollm": decoder}.items():
    if name in sys.argv[1:] or not sys.argv[1:]:
        measure(name, *build())
