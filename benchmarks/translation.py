"""Translate public models, and print the time, the lines and the FLOPs beside the old model's.

python benchmarks/translation.py [NAME ...]
"""

import sys
import time
import warnings

import jax
from translation_models import MODELS

import bridge
from bridge._core.progress import Progress
from bridge._translate.draft import Example
from bridge._translate.hoisting.front import draft


def flops(model, args):
    """Of a forward and backward pass in eval mode."""

    def loss(model, args):
        return sum(y.sum() for y in jax.tree.leaves(model.eval().apply(*args)[0]))

    step = jax.jit(bridge.grad(loss)).lower(model, args)
    return step.compile().cost_analysis()["flops"]


def lines(model, args, files):
    """Those of the written package, over those of the definitions that it was made from."""
    origins = draft(model, [Example(args, {})], Progress("")).origins.values()
    old = sum(bool(line.strip()) for origin in set(origins) for line in origin.lines)
    return sum(bool(line.strip()) for text in files.values() for line in text.splitlines()) / old


def main(names, is_brief):
    warnings.simplefilter("ignore")
    print(f"{'model':22}{'CPU s':>7}{'wall s':>8}{'lines':>7}{'FLOPs':>8}")
    for name in names:
        try:
            model, args, options = MODELS[name]()
        except ImportError as error:
            print(f"{name:22} needs {error.name}")
            continue
        cpu, wall = time.process_time(), time.monotonic()
        try:
            done = bridge.translate(model, *args, **options)
        except bridge.TranslationError as error:
            print(f"{name:22} refused: {error.problems[0]}", flush=True)
            continue
        row = f"{name:22}{time.process_time() - cpu:7.0f}{time.monotonic() - wall:8.0f}"
        if not is_brief:
            row += f"{lines(model, args, done.files):7.2f}"
            row += f"{flops(done.model, args) / flops(model, args):8.3f}"
        print(row, flush=True)


if __name__ == "__main__":
    main([n for n in sys.argv[1:] if n != "--brief"] or list(MODELS), "--brief" in sys.argv)
