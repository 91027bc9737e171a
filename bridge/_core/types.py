"""Names for the kinds of values that every package passes around."""

from collections.abc import Mapping
from typing import Any, Protocol, TypeAlias

import jax
import numpy as np

Shape: TypeAlias = tuple[int, ...]
Number: TypeAlias = bool | int | float | complex

# An array that has values, or stands for them in a trace.
Array: TypeAlias = jax.Array | np.ndarray
# What a model holds at a path. An abstract model has only shapes and dtypes.
Leaf: TypeAlias = jax.Array | np.ndarray | jax.ShapeDtypeStruct

# What `key=` takes: one random key, or one for each stream.
RandomKeys: TypeAlias = Array | Mapping[str, Array]


class Shaped(Protocol):
    """An array, or anything that describes one, such as an array still in its file."""

    @property
    def shape(self) -> Shape: ...

    @property
    def dtype(self) -> np.dtype: ...


# Python's types cannot describe these, so their names are for the reader alone.
# Containers that JAX can flatten, nested to any depth, with anything in them.
PyTree: TypeAlias = Any
# A model as its own framework has it, such as an `nnx.Module`. Only its backend looks inside.
NativeModel: TypeAlias = Any
# What `json.loads` made of a file. It is unchecked, so its reader reports any error in using it.
Json: TypeAlias = Any
# A `jax.tree_util.PyTreeDef`, which JAX declares in a way that mypy cannot use.
TreeDef: TypeAlias = Any
