"""The old model in the forms that verification compares the new one with."""

from __future__ import annotations

from collections.abc import Callable
from typing import cast

import torch

from bridge._core.model import Model
from bridge._core.view import view
from bridge._translate.pytorch.recipes.building import Recipe
from bridge._translate.pytorch.recipes.fingerprint import quietly
from bridge._translate.pytorch.weights import BATCH_NORMS


def fresh(recipe: Recipe, seed: int) -> Model:
    with quietly(), torch.device("cpu"):
        torch.default_generator.manual_seed(seed)
        return view(recipe.make())


def is_meta(value: object) -> bool:
    return isinstance(value, torch.Tensor) and value.is_meta


def with_constants(module: torch.nn.Module, recipe: Recipe) -> torch.nn.Module:
    """A model on `meta`, with the values of the tensors that are outside its `state_dict`."""
    saved = {id(each) for each in module.state_dict(keep_vars=True).values()}
    lacking = [
        (path, name)
        for path, child in module.named_modules()
        for name, value in (*vars(child).items(), *child.named_buffers(recurse=False))
        if is_meta(value) and id(value) not in saved
    ]
    if not lacking:
        return module

    def to_meta(owner: object, name: str, weight: torch.nn.Parameter) -> torch.nn.Parameter | None:
        return None if weight.is_meta else torch.nn.Parameter(weight.to("meta"))

    # PyTorch's annotation forgets that a hook may return a weight.
    hook = cast(Callable[..., None], to_meta)
    with torch.nn.modules.module.register_module_parameter_registration_hook(hook), quietly():
        real = recipe.make()
    for path, name in lacking:
        setattr(module.get_submodule(path), name, getattr(real.get_submodule(path), name))
    return module


def _norms(module: torch.nn.Module) -> list[torch.nn.Module]:
    return [m for m in module.modules() if isinstance(m, BATCH_NORMS)]


def _rescaling(scale: Callable[[torch.Tensor, float], object]) -> Callable[..., None]:
    """A hook that applies Bessel's correction to a running variance, with `scale`."""

    def hook(norm: torch.nn.BatchNorm2d, args: tuple[torch.Tensor, ...], *output: object) -> None:
        if norm.training and norm.running_var is not None:
            count = args[0].numel() // args[0].shape[1]
            scale(norm.running_var, count / max(count - 1, 1))

    return hook


def frozen(module: torch.nn.Module) -> list[str]:
    weights = module.named_parameters()
    return [name for name, w in weights if w.is_floating_point() and not w.requires_grad]


def for_mode(old: Model, mode: str) -> Model:
    """Without two differences that the report notes, so that all else must agree.

    NNX's running variance is the biased one, and its weights are frozen by the optimizer.
    """
    module = old.unwrap()
    norms = _norms(module) if mode == "train" else []
    if not (norms or frozen(module)):
        return old
    for norm in norms:
        # The old value and the batch's then have the same factor, which is taken out again.
        norm.register_forward_pre_hook(_rescaling(torch.Tensor.mul_))
        norm.register_forward_hook(_rescaling(torch.Tensor.div_))
    for name in frozen(module):
        module.get_parameter(name).requires_grad_()
    return view(module)
