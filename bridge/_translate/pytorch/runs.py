"""Running the model and its other configurations, to record them and to find one to test with."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Sequence

import jax
import numpy as np
import torch

from bridge._translate.draft import Example, Problem, Untranslatable
from bridge._translate.pytorch import varying
from bridge._translate.pytorch.instrument import watched
from bridge._translate.pytorch.program import Program
from bridge._translate.pytorch.recipes.building import Recipe
from bridge._translate.pytorch.recipes.fingerprint import cheaply, quietly
from bridge._translate.pytorch.recording import Facts, Recorder

_MOST_FLAGS = 8
_MOST_CHANGES = 6


def _tensors(example: Example, device: torch.device) -> Example:
    def convert(value: object) -> object:
        if isinstance(value, jax.ShapeDtypeStruct):
            value = np.zeros(value.shape, value.dtype)
        if isinstance(value, np.ndarray | jax.Array):
            array = np.array(value)
            is_float = jax.numpy.issubdtype(array.dtype, np.floating)
            value = torch.from_numpy(array.astype(np.float32) if is_float else array)
            value = value.long() if value.dtype is torch.int32 else value
        return value.detach().clone().to(device) if isinstance(value, torch.Tensor) else value

    return Example(*jax.tree.map(convert, tuple(example)))


def runnable(
    recipe: Recipe, like: torch.nn.Module, made: dict[int, torch.nn.Module] | None = None
) -> torch.nn.Module:
    with cheaply(like, is_for_running=True):
        return recipe.make(made)


def _run(model: torch.nn.Module, example: Example) -> None:
    device = next((each.device for each in model.parameters()), torch.device("cpu"))
    args, kwargs = _tensors(example, device)
    with quietly(), torch.no_grad(), device:
        model(*args, **kwargs)


def recorded(
    program: Program, recipe: Recipe, old: torch.nn.Module, examples: Sequence[Example]
) -> Facts:
    recorder = Recorder(program.parent)
    others = itertools.islice(varying.others(recipe, program, recorder.facts), _MOST_FLAGS)
    with watched(program.functions(), recorder, recorder.nodes):
        for each in itertools.chain([recipe], others):
            try:
                model = runnable(each, old, made := dict[int, torch.nn.Module]())
            except Exception:
                if each is recipe:
                    raise
                continue
            recorder.built(model, made)
            for is_training, example in itertools.product((False, True), examples):
                try:
                    with recorder.calling(model):
                        _run(model.train(is_training), example)
                except Exception as error:
                    if each is recipe and not is_training:
                        raise Untranslatable(_failure(program, error, recipe)) from error
            if each is recipe:
                recorder.facts.reached = set(+recorder.facts.counts)
    return recorder.facts


def _failure(program: Program, error: Exception, recipe: Recipe) -> Problem:
    sources = {each.source.path: each.source for each in program.definitions.values()}
    said = str(error).strip().partition("\n")[0].rstrip(".")
    reason = f"PyTorch raises {type(error).__name__} on the example: {said}"
    problem, trace = (
        Problem(recipe.cls.__module__, 0, recipe.cls.__name__, reason),
        error.__traceback__,
    )
    while trace is not None:
        if source := sources.get(trace.tb_frame.f_code.co_filename):
            line = trace.tb_lineno
            problem = Problem(source.path, line, source.lines[line - 1].strip(), reason)
        trace = trace.tb_next
    return problem


def _single_axes(model: torch.nn.Module, example: Example) -> dict[str, int]:
    """For each layer, how many axes of its output have one element."""
    found: dict[str, int] = {}

    def note(name: str, module: object, args: object, output: object) -> None:
        found[name] = list(getattr(output, "shape", ())).count(1)

    for name, module in model.named_modules():
        module.register_forward_hook(functools.partial(note, name))
    _run(model.eval(), example)
    return found


def other_sizes(
    recipe: Recipe, old: torch.nn.Module, program: Program, example: Example
) -> dict[varying.Setting, object]:
    """Other values for several sizes, with which the example still runs."""
    sizes: dict[varying.Setting, object] = {}
    before = _single_axes(runnable(recipe, old), example)
    for setting, value in itertools.islice(
        varying.resized(recipe, program.used), 3 * _MOST_CHANGES
    ):
        other = varying.changed(recipe, setting, value)
        try:
            after = _single_axes(runnable(other, old), example)
        except Exception:  # The sizes do not fit together.
            continue
        if any(count > before.get(name, count) for name, count in after.items()):
            continue  # An axis of one element hides mistakes.
        recipe, sizes[setting] = other, value
        if len(sizes) == _MOST_CHANGES:
            break
    return sizes
