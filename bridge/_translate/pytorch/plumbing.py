"""Transformers as a framework. Its loading, caching and dispatch are not part of a model.

Each of its pieces that a model's code calls has a short helper, of the same name, in its place.
"""

from __future__ import annotations

import copy
import inspect
import sys
from typing import TypeVar

import torch

_Value = TypeVar("_Value")
_HELPERS = {
    "modeling_utils": ("PreTrainedModel",),
    "activations": ("ACT2FN", "get_activation"),
    "pytorch_utils": ("apply_chunking_to_forward",),
    "masking_utils": ("create_causal_mask", "create_sliding_window_causal_mask"),
    "modeling_attn_mask_utils": ("_prepare_4d_attention_mask", "_prepare_4d_causal_attention_mask"),
    "modeling_rope_utils": ("ROPE_INIT_FUNCTIONS",),
    "cache_utils": ("Cache", "DynamicCache", "EncoderDecoderCache"),
    "utils.generic": ("can_return_tuple", "check_model_inputs", "torch_int"),
}
_BUILT_IN = {"torch_int": "int"}
# Every kernel computes the same attention, and this one is written out in the model's own file.
_KERNEL = "eager"
_PLAIN_BASES = {"GenerationMixin", "GradientCheckpointingLayer", "ModuleUtilsMixin"}


def _is_theirs(value: object) -> bool:
    home = getattr(value, "__module__", None)
    return isinstance(home, str) and home.startswith("transformers.") and ".models." not in home


def helper_for(value: object) -> str | None:
    for module, names in _HELPERS.items():
        held = getattr(sys.modules.get(f"transformers.{module}"), "__dict__", {})
        for name in names:
            if name in held and held[name] is value:
                return _BUILT_IN.get(name, name)
    return "nnx.Module" if is_plain_base(value) else None


def is_plain_base(value: object) -> bool:
    """A base class that adds nothing to what a call computes."""
    return isinstance(value, type) and _is_theirs(value) and value.__name__ in _PLAIN_BASES


def is_note(decorator: object) -> bool:
    """A decorator for documents, deprecations or other kernels."""
    return _is_theirs(decorator)


def is_never(function: object) -> bool:
    """A question about what is installed or tracing, such as `is_flash_attn_available()`."""
    if not (callable(function) and _is_theirs(function)):
        return False
    if not inspect.isfunction(function := inspect.unwrap(function)):
        return False
    is_about_setup = any(word in function.__module__ for word in ("import_utils", "integrations"))
    is_plain = is_about_setup or not inspect.signature(function).parameters
    return function.__name__.startswith("is_") and is_plain


def is_pretrained(cls: type) -> bool:
    return any(helper_for(base) == "PreTrainedModel" for base in cls.__mro__)


def _is_pretrained(model: torch.nn.Module) -> bool:
    return is_pretrained(type(model))


def settings(model: torch.nn.Module) -> dict[str, object]:
    """By attribute, the choices of a kernel that do not change the function."""
    if not any(map(_is_pretrained, model.modules())):
        return {}
    kernels: dict[str, object] = dict.fromkeys(
        ("_attn_implementation", "attn_implementation"), _KERNEL
    )
    flags = ("gradient_checkpointing", "model_parallel", "is_compileable")
    return kernels | dict.fromkeys(flags, False)


def with_plain_kernel(value: _Value) -> _Value:
    if not hasattr(value, "_attn_implementation") or isinstance(value, torch.nn.Module):
        return value
    value = copy.deepcopy(value)
    setattr(value, "_attn_implementation", _KERNEL)  # noqa: B010  (It has no public setter.)
    return value


def called(model: torch.nn.Module) -> set[str]:
    """The methods that the helpers call."""
    names = {"_init_weights", "base_model_prefix", "get_input_embeddings", "get_output_embeddings"}
    return names if any(map(_is_pretrained, model.modules())) else set()


def is_activation(cls: type) -> bool:
    return cls.__module__ == "transformers.activations"


def is_activations(table: object) -> bool:
    return helper_for(table) == "ACT2FN"


def is_other_cache(value: object) -> bool:
    is_cache = isinstance(value, type) and any(helper_for(b) == "Cache" for b in value.__mro__)
    return is_cache and _is_theirs(value) and not helper_for(value)
