"""Translate PyTorch models, and print the time, the lines and the FLOPs beside the old model's.

python benchmarks/translation_pytorch.py [--brief] [NAME ...]

Lines are those that are not blank. The new side is all that is written. The old side is the
translated definitions, their configuration's class, and their files' headers and the imports that
they read. Transformers' base class, caches and masks count on the new side alone.
"""

import ast
import inspect
import pathlib
import sys
import time
import warnings
from unittest import mock

import jax
import torch
from translation_pytorch_models import MODELS

import bridge
from bridge._backends.torch.operators import convolutions
from bridge._core.progress import Progress
from bridge._translate.draft import Example
from bridge._translate.pytorch import draft


def flops(model, x):
    """Of a forward and backward pass in eval mode."""

    def loss(model, x):
        return jax.tree.leaves(model.eval().apply(x)[0])[0].sum()

    # The backend runs a small convolution as a product, in which XLA counts the padding too.
    with mock.patch.object(convolutions, "_MOST_TAPS", 0):
        step = jax.jit(bridge.grad(loss)).lower(model, jax.numpy.asarray(x.numpy()))
    return step.compile().cost_analysis()["flops"]


def count(lines):
    return sum(bool(line.strip()) for line in lines)


def replaced_lines(file, starts):
    """In one file: its header, the definitions that start on these lines, and their imports."""
    lines = pathlib.Path(file).read_text().splitlines()
    body = ast.parse("\n".join(lines)).body
    kept = [node for node in body if node.lineno in starts]
    read = {each.id for node in kept for each in ast.walk(node) if isinstance(each, ast.Name)}
    imports = [node for node in body if isinstance(node, ast.Import | ast.ImportFrom)]
    total = count(lines[: imports[0].lineno - 1]) if imports else 0
    for node in kept:
        first = min(each.lineno for each in [node, *getattr(node, "decorator_list", ())])
        total += count(lines[first - 1 : node.end_lineno])
    for node in imports:
        used = sum((each.asname or each.name).split(".")[0] in read for each in node.names)
        total += used + 2 if used and node.end_lineno > node.lineno else min(used, 1)
    return total


def lines(model, x, files):
    origins = draft(bridge.view(model), [Example((x,), {})], Progress("")).origins.values()
    places = {(each.file, each.first_line) for each in origins}
    if hasattr(config := getattr(model, "config", None), "to_dict"):
        places.add((inspect.getfile(type(config)), inspect.getsourcelines(type(config))[1]))
    old = sum(replaced_lines(f, {n for g, n in places if g == f}) for f in {f for f, _ in places})
    return sum(count(text.splitlines()) for text in files.values()), old


def measure(name, is_brief):
    torch.manual_seed(0)
    try:
        model, x = MODELS[name]()
    except ImportError as error:
        return f"{name:22} needs {error.name}"
    cpu, wall = time.process_time(), time.monotonic()
    try:
        done = bridge.translate(model.eval(), x)
    except bridge.TranslationError as error:
        return f"{name:22} refused: {error.problems[0]}"
    row = f"{name:22}{time.process_time() - cpu:7.0f}{time.monotonic() - wall:8.0f}"
    if not is_brief:
        new, old = lines(model, x, done.files)
        row += f"{new:6}{old:6}{new / old:7.2f}"
        row += f"{flops(done.model, x) / flops(bridge.view(model), x):8.3f}"
    return row


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    print(f"{'model':22}{'CPU s':>7}{'wall s':>8}{'new':>6}{'old':>6}{'lines':>7}{'FLOPs':>8}")
    for name in [n for n in sys.argv[1:] if n != "--brief"] or MODELS:
        print(measure(name, "--brief" in sys.argv), flush=True)
