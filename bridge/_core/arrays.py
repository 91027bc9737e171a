"""Reading and replacing a model's arrays by path."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike

from bridge._core import param
from bridge._core.errors import BridgeTypeError, BridgeValueError
from bridge._core.foreign import as_array
from bridge._core.leaves import NUMBERS, describe, dtype_of, is_array, place, placement_of, shape_of
from bridge._core.model import Model
from bridge._core.path import Keys
from bridge._core.select import Collections, Selector, select
from bridge._core.types import Leaf, NativeModel
from bridge._core.view import as_model

M = TypeVar("M")


def get_arrays(
    model: Model | NativeModel,
    collection: Collections = None,
    *,
    where: Selector | None = None,
    exclude: Selector | None = None,
) -> dict[str, jax.Array | Any]:  # With `Any`, a NumPy or abstract array needs no cast.
    """The selected arrays by path.

    Args:
        model: A `Model`, or any object that `view` takes alone.
        collection: A name or several; `None` is all.
        where: A glob, a compiled regex, a `Param` or Variable class, a predicate of
            `(path, param)`, or a list of these. A glob or regex that matches nothing is an error.
        exclude: The same, for arrays to leave out. Matching nothing is a warning.

    Returns:
        The arrays themselves, not copies, in the model's order.

    Raises:
        ValueError: A selector matches nothing, or cannot be read.

    Examples:
        >>> layer = nnx.Linear(4, 2, rngs=nnx.Rngs(0))
        >>> list(bridge.get_arrays(layer, "params", exclude="bias"))
        ['kernel']
    """
    viewed, _ = as_model(model)
    names, arrays = viewed._layout.names, viewed._arrays
    chosen = select(viewed._layout, arrays, collection, where, exclude)
    if len(chosen) == len(arrays):
        return dict(zip(names, arrays, strict=True))
    return {names[i]: arrays[i] for i in chosen}


def narrowed(name: str, value: np.ndarray, dtype: DTypeLike) -> np.ndarray:
    """`value` in `dtype`; an error where that loses more than precision."""
    if value.dtype == dtype:
        return value
    lost = value.dtype.kind == "c" and np.dtype(dtype).kind != "c"
    with np.errstate(all="ignore"):
        result = value.real.astype(dtype) if lost else value.astype(dtype)
        if jnp.issubdtype(dtype, jnp.inexact):
            lost = lost or bool(np.any(np.isfinite(value) & ~np.isfinite(result)))
        else:
            lost = lost or not np.array_equal(result, value)
    if lost:
        raise BridgeValueError(
            f"{name!r} holds {value.dtype} values that do not fit in {np.dtype(dtype)}. "
            "Use a wider dtype (64-bit ones need jax_enable_x64), or change the values."
        )
    return result


def _checked(name: str, old: Leaf, new: object, strict: bool) -> Leaf:
    new = as_array(param.get(new))
    if not (is_array(new) or isinstance(new, NUMBERS)):
        raise BridgeTypeError(
            f"{name!r} takes an array, not {describe(new)}. Give each array by its own path; "
            "to put other values in a model's place, use map_arrays."
        )
    if strict and (shape_of(new), dtype_of(new)) != (shape_of(old), dtype_of(old)):
        raise BridgeValueError(
            f"{name!r} is {describe(old)} in the model, but the new array is {describe(new)}. "
            "Reshape or cast it, or pass strict=False to change the model's array."
        )
    if isinstance(new, jax.Array | jax.ShapeDtypeStruct):
        return new
    # A copy, since a CPU array may share the memory of the NumPy array that it is made from.
    host = narrowed(name, np.array(new), dtype_of(new))
    sharding = placement_of(old)
    if sharding is not None and host.shape != shape_of(old):
        try:
            sharding.shard_shape(host.shape)
        except (ValueError, IndexError) as error:
            raise BridgeValueError(
                f"{name!r} of shape {host.shape} cannot take the placement of the array that it "
                f"replaces ({error}). Place it yourself with jax.device_put."
            ) from error
    return place(host, sharding)


def set_arrays(model: M, arrays: Mapping[Any, Any], *, strict: bool = True) -> M:
    """A copy of `model` with some or all of its arrays replaced.

    A host array takes the placement of the array that it replaces.

    Args:
        model: A `Model`, or any object that `view` takes alone.
        arrays: New arrays by path. An unknown path is a `ValueError`.
        strict: Whether another shape or dtype is a `ValueError` too.

    Returns:
        An object of the same kind as `model`.

    Raises:
        ValueError: A path is unknown, or an array does not fit.
        TypeError: A value is no array.

    Examples:
        >>> layer = nnx.Linear(4, 2, rngs=nnx.Rngs(0))
        >>> bridge.set_arrays(layer, {"bias": jnp.ones(2)}).bias[...].tolist()
        [1.0, 1.0]
    """
    if not isinstance(arrays, Mapping):
        raise BridgeTypeError(
            f"set_arrays takes a mapping from paths to arrays, not a {type(arrays).__name__}. "
            "bridge.get_arrays gives one."
        )
    viewed, restore = as_model(model)
    layout, old_arrays = viewed._layout, viewed._arrays
    index, result = layout.index, list(old_arrays)
    respelt: dict[int, str | Keys] = {}  # The first other spelling given for each array.
    for path, new in arrays.items():
        i = index.get(path)
        if i is None:
            i = layout.position(path)
            other = respelt.setdefault(i, path)
            other = layout.names[i] if layout.names[i] in arrays else other
            if arrays[other] is not new and not _equal(arrays[other], new):
                raise BridgeValueError(
                    f"{other!r} and {path!r} are one array, but were given different values. "
                    "Give it once."
                )
        old = old_arrays[i]
        if new is old:
            continue
        try:
            # Equal arrays usually share one abstract value, which is far cheaper to compare.
            # Asking whether they have one costs more than trying.
            if new.aval is old.aval and type(new) is type(old):  # type: ignore[union-attr]
                result[i] = new
                continue
        except AttributeError:
            pass
        result[i] = _checked(layout.names[i], old, new, strict)
    return restore(Model(viewed._structure, result))


def _equal(a: object, b: object) -> bool:
    try:
        return shape_of(a) == shape_of(b) and bool(np.all(a == b))
    except TypeError:  # Traced values cannot be compared.
        return False


def map_arrays(
    fn: Callable[[str, Any], object],
    model: M,
    collection: Collections = None,
    *,
    where: Selector | None = None,
    exclude: Selector | None = None,
) -> M:
    """A copy of `model` with each selected array replaced by `fn(path, array)`, unchecked.

    For Optax masks and labels, map over `get_arrays(model, "params")`.

    Returns:
        An object of the same kind as `model`.

    Raises:
        ValueError: A selector matches nothing, or cannot be read.

    Examples:
        >>> layer = nnx.Linear(4, 2, rngs=nnx.Rngs(0))
        >>> bridge.map_arrays(lambda path, w: w.astype("bfloat16"), layer).kernel.dtype
        dtype(bfloat16)
    """
    viewed, restore = as_model(model)
    arrays: list[object] = list(viewed._arrays)
    for i in select(viewed._layout, viewed._arrays, collection, where, exclude):
        arrays[i] = fn(viewed._layout.names[i], arrays[i])
    return restore(Model(viewed._structure, arrays))
