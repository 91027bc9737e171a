"""A model and one call of it, as a pure function of arrays."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterable, Iterator, Sequence

import jax
import jax.numpy as jnp
import numpy as np

from bridge._core import modes
from bridge._core.foreign import ForeignObject
from bridge._core.inside import arrays_of, structure_of
from bridge._core.leaves import is_array
from bridge._core.model import Model
from bridge._core.path import Keys, write
from bridge._core.rehearsing import holding
from bridge._core.tree import path_key
from bridge._core.types import Array, Leaf, PyTree, RandomKeys


@dataclasses.dataclass(frozen=True)
class Inputs:
    """The arguments of one call."""

    args: tuple[object, ...]
    kwargs: dict[str, object]

    def leaves(self) -> dict[str, object]:
        """Every leaf, array or not, under a name such as `argument 0` or `mask`."""
        found = {}
        for keys, leaf in jax.tree_util.tree_flatten_with_path((self.args, self.kwargs))[0]:
            is_keyword, *path = map(path_key, keys)
            found[write(tuple(path)) if is_keyword else f"argument {write(tuple(path))}"] = leaf
        return found

    def names(self) -> list[str]:
        return [name for name, leaf in self.leaves().items() if is_array(leaf)]

    def arrays(self) -> list[Leaf]:
        return [leaf for leaf in jax.tree.leaves((self.args, self.kwargs)) if is_array(leaf)]

    def with_arrays(self, arrays: Iterable[Leaf]) -> Inputs:
        remaining = iter(arrays)
        return Inputs(
            *jax.tree.map(lambda x: next(remaining) if is_array(x) else x, (self.args, self.kwargs))
        )


def named_arrays(tree: PyTree, prefix: Keys = ()) -> Iterator[tuple[str, Array]]:
    """The arrays in an output, which may hold dataclasses that are not pytrees."""
    for keys, leaf in jax.tree_util.tree_flatten_with_path(tree)[0]:
        path = (*prefix, *map(path_key, keys))
        if dataclasses.is_dataclass(leaf):
            yield from named_arrays(
                {f.name: getattr(leaf, f.name) for f in dataclasses.fields(leaf)}, path
            )
        elif is_array(leaf):
            yield write(path), concrete(leaf)


def _is_object(value: object) -> bool:
    return isinstance(value, ForeignObject)


def concrete(array: Leaf) -> Array:
    """A stand-in for an array that has only a shape."""
    if not isinstance(array, jax.ShapeDtypeStruct):
        return array
    if jnp.issubdtype(array.dtype, jax.dtypes.prng_key):
        return jnp.broadcast_to(jax.random.key(0), array.shape)
    return np.zeros(array.shape, array.dtype)


class Function:
    """A model as a pure function of its arrays, the input's arrays and a key.

    The names of what it returns are known once it has been called or traced.

    Attributes:
        objects: The outputs that are another framework's objects, such as a cache.
        skips_objects: Whether those are left out.
    """

    def __init__(self, model: Model, inputs: Inputs, key: RandomKeys) -> None:
        self.model, self.inputs, self.key = model, inputs, key
        self.output_names: list[str] = []
        self.state_names: list[str] = []
        self.objects: list[str] = []
        self.skips_objects = False

    def __call__(
        self, arrays: Sequence[Leaf], data: Sequence[Leaf], key: RandomKeys
    ) -> tuple[list[Array], list[Array]]:
        """The outputs, and the state that the call wrote."""
        inputs, model = self.inputs.with_arrays(data), Model(structure_of(self.model), arrays)
        kwargs = dict(inputs.kwargs)
        if "key" in kwargs:  # The model's own argument of that name.
            model = model.partial(key=kwargs.pop("key"))
        with jax.default_matmul_precision("highest"), holding(modes.unasked, True):
            output, after = model.apply(*inputs.args, key=key, **kwargs)
        parts = jax.tree_util.tree_flatten_with_path(output, _is_object)[0]
        self.objects = [write(map(path_key, keys)) for keys, part in parts if _is_object(part)]
        if self.skips_objects:
            output = jax.tree.map(
                lambda x: None if _is_object(x) else x, output, is_leaf=_is_object
            )
        outputs = dict(named_arrays(output))
        untouched = set(map(id, arrays))
        written = zip(after.paths(), arrays_of(after), strict=True)
        state = {path: concrete(array) for path, array in written if id(array) not in untouched}
        self.output_names, self.state_names = list(outputs), list(state)
        return list(outputs.values()), list(state.values())
