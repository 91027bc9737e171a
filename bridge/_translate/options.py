"""Calling both models alike, and in either mode."""

from __future__ import annotations

from bridge._core.inside import arrays_of, structure_of
from bridge._core.model import Model
from bridge._core.modes import MODE_FLAGS, positional_names
from bridge._core.view import view
from bridge._translate.draft import Example


def dressed(model: Model, like: Model) -> Model:
    """`model`, with the entry point and the keywords of `like`."""
    given = structure_of(like).options
    names = ("method", "bound", "batched", "in_axes", "axis_name", "modes")
    return Model(
        structure_of(model).replace(**{n: getattr(given, n) for n in names}), arrays_of(model)
    )


def without_mode(model: Model, example: Example) -> Example:
    """The example without its mode flags, so that both modes are traced and verified."""
    structure = structure_of(model)
    if structure.options.modes is not None:
        return example
    native = structure.native(arrays_of(model))
    signature = structure.backend.signature(native, structure.options.method)
    if signature is None:
        return example
    args, names = list(example.args), positional_names(signature)
    kwargs = dict(example.kwargs)
    flags = [i for i, name in enumerate(names[: len(args)]) if name in MODE_FLAGS]
    if flags and len(args) <= len(names):
        kwargs = dict(zip(names[flags[0] :], args[flags[0] :], strict=False)) | kwargs
        del args[flags[0] :]
    named = signature.parameters.keys() & MODE_FLAGS.keys()
    return Example(
        tuple(args), {n: v for n, v in kwargs.items() if n not in named or not isinstance(v, bool)}
    )


def without_cache(model: Model) -> Model:
    """A decoding cache is not among the weights: the new model makes its own."""
    if model.backend != "linen" or "cache" not in model.collections:
        return model
    *code, variables = structure_of(model).native(arrays_of(model))
    return dressed(view(*code, {n: tree for n, tree in variables.items() if n != "cache"}), model)
