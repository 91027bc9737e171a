"""Names for the kinds of values that every package passes around."""

from typing import Any, TypeAlias

import jax
import numpy as np

Shape: TypeAlias = tuple[int, ...]
Number: TypeAlias = bool | int | float | complex

# An array that has values, or stands for them in a trace.
Array: TypeAlias = jax.Array | np.ndarray
# What a model holds at a path. An abstract model has only shapes and dtypes.
Leaf: TypeAlias = jax.Array | np.ndarray | jax.ShapeDtypeStruct

# Python's types cannot describe these two, so their names are for the reader alone.
# Containers that JAX can flatten, nested to any depth, with anything in them.
PyTree: TypeAlias = Any
# A model as its own framework has it, such as an `nnx.Module`. Only its backend looks inside.
NativeModel: TypeAlias = Any
