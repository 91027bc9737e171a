"""`view`: from a native object to a `Model`."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Mapping
from typing import Any

from bridge._core.errors import BridgeTypeError, BridgeValueError
from bridge._core.garbage import uncollected
from bridge._core.model import Model
from bridge._core.path import collection_name
from bridge._core.protocol import BaseBackend
from bridge._core.registry import active_backends, backend_named
from bridge._core.select import Collections, Selector, collection_names, matching
from bridge._core.static import Static
from bridge._core.structure import Options, make_structure
from bridge._core.types import NativeModel, PyTree


def _is_linen_variables(mapping: Mapping[object, object]) -> bool:
    return ("params" in mapping or "batch_stats" in mapping) and all(
        isinstance(key, str) and isinstance(value, Mapping) for key, value in mapping.items()
    )


def _is_haiku_params(mapping: Mapping[object, object]) -> bool:
    return any(isinstance(key, str) and "/" in key for key in mapping) and all(
        isinstance(key, str)
        and isinstance(module, Mapping)
        and not any(isinstance(value, Mapping | list | tuple) for value in module.values())
        for key, module in mapping.items()
    )


def _backend_for(obj: NativeModel, held: tuple[PyTree, ...]) -> BaseBackend:
    found = next((b for b in active_backends() if b.accepts(obj, *held)), None)
    if found is None:
        raise BridgeTypeError(
            f"bridge cannot view a {type(obj).__name__} with {len(held)} more argument(s). View an "
            "NNX, Equinox or PyTorch module, a Linen module with its variables, a Haiku function "
            "after hk.transform with its params, a function with a tree, or a pytree of arrays."
        )
    if found.name == "pytree" and isinstance(obj, Mapping):
        if _is_linen_variables(obj):
            return backend_named("linen")
        if _is_haiku_params(obj):
            return backend_named("haiku")
    return found


@uncollected()
def _split(backend: BaseBackend, obj: NativeModel, held: tuple[PyTree, ...]) -> Model:
    entries, arrays, static = backend.split(obj, *held)
    if len(entries) != len(arrays):
        raise BridgeValueError(
            f"The {backend.name} backend gave {len(entries)} entries for {len(arrays)} arrays. "
            "Its `split` must give one entry for each."
        )
    return Model(make_structure(backend, static, entries, Options()), arrays)


def _move(model: Model, collections: Mapping[Selector, str]) -> Model:
    structure, layout = model._structure, model._layout
    original = {(path, new): old for (path, old), new in structure.options.moved}
    entries = [e._replace(collection=original.get(e[:2], e.collection)) for e in layout.entries]
    moves = {}
    for selector, name in reversed(list(collections.items())):  # The first match wins.
        for i in matching(selector, layout, model._arrays, range(len(model))):
            moves[entries[i][:2]] = collection_name(name)
    moved = frozenset((dict(structure.options.moved) | moves).items())
    options = structure.options._replace(moved=moved)
    return Model(
        make_structure(structure.backend, structure.static, entries, options), model._arrays
    )


def view(
    obj: NativeModel,
    *held: PyTree,
    batched: bool = False,
    in_axes: PyTree = 0,
    axis_name: Hashable = "batch",
    modes: Mapping[str, Mapping[str, object]] | None = None,
    mutable: Collections = None,
    collections: Mapping[Any, str] | None = None,
    backend: str | None = None,
) -> Model:
    """See any framework's model as a `Model`. Copies no array and changes nothing.

    Args:
        obj: An NNX, Linen, Equinox or PyTorch module, a transformed Haiku or `bridge.context`
            function, a `Stateful`, a function of a tree, a pytree, a wrapper or a `Model`.
        *held: The weights and state, where the framework keeps them apart from the code.
        batched: Map a one-example model over a batch.
        in_axes: With `batched`, the batch axis of each positional argument, as in `jax.vmap`.
        axis_name: With `batched`, the name of the batch axis.
        modes: Keywords to pass in each mode, as `{"train": {...}, "eval": {...}}`.
        mutable: The only collections that a call may write.
        collections: Moves the arrays that each selector picks to another collection.
        backend: The backend's name, where the object alone leaves the choice open.

    Returns:
        The model, which is a pytree and can be called.

    Raises:
        TypeError: No backend takes these arguments.
        ValueError: An option is wrong, or the object holds itself.

    Examples:
        >>> layer = nnx.Linear(4, 2, rngs=nnx.Rngs(0))
        >>> bridge.view(layer).paths()
        ['bias', 'kernel']
    """
    if isinstance(obj, Model):
        if held or backend not in (None, obj.backend):
            raise BridgeTypeError(
                "A Model already has its weights and backend. Use bridge.set_arrays to change "
                "weights, or view model.unwrap() with another backend."
            )
        model = obj
    elif backend is not None:
        model = _split(backend_named(backend), obj, held)
    else:
        found = _backend_for(obj, held)
        model = found._guest(obj, *held) or _split(found, obj, held)

    changes: dict[str, Any] = {}
    if batched:
        changes.update(batched=True, in_axes=Static(in_axes), axis_name=axis_name)
    if modes is not None:
        if not set(modes) <= {"train", "eval"} or not all(
            isinstance(keywords, Mapping) for keywords in modes.values()
        ):
            raise BridgeValueError(
                f'modes= takes {{"train": {{keyword: value}}, "eval": {{...}}}}, not {modes!r}.'
            )
        changes["modes"] = Static({mode: dict(modes[mode]) for mode in sorted(modes)})
    if mutable is not None and mutable is not True:
        changes["mutable"] = frozenset(collection_names(mutable or ()))
        if "params" in changes["mutable"]:
            raise BridgeValueError("A call never changes a parameter: take params out of mutable=.")
    if changes:
        model = Model(model._structure.replace(**changes), model._arrays)
    return _move(model, collections) if collections else model


def as_model(obj: NativeModel) -> tuple[Model, Callable[[Model], NativeModel]]:
    """`obj` as a model, and the way back to the kind of object that it is."""
    if isinstance(obj, Model):
        return obj, lambda model: model
    return _split(_backend_for(obj, ()), obj, ()), Model.unwrap
