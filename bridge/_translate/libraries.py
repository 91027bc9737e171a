"""The libraries that written code imports, where it copies everything else."""

from __future__ import annotations

import functools
import importlib
import pathlib
import sys
import types

import jax.numpy as jnp
import numpy as np

# Written code may use these names without the old source having imported them.
STANDARD_IMPORTS = {
    "nnx": "from flax import nnx",
    "struct": "from flax import struct",
    "jax": "import jax",
    "jnp": "import jax.numpy as jnp",
    "np": "import numpy as np",
    "math": "import math",
    "collections": "import collections",
    "functools": "import functools",
    "itertools": "import itertools",
    "dataclasses": "import dataclasses",
    "logging": "import logging",
    "partial": "from functools import partial",
    "einops": "import einops",
    "dot_product_attention_weights": (
        "from flax.nnx.nn.attention import dot_product_attention_weights"
    ),
    "promote_dtype": "from flax.nnx.nn.dtypes import promote_dtype",
    "canonicalize_dtype": "from flax.nnx.nn.dtypes import canonicalize_dtype",
    "spmd": "from flax.core import spmd",
    "Any": "from typing import Any",
    "Callable": "from collections.abc import Callable",
    "Sequence": "from collections.abc import Sequence",
}
# They come with Flax.
_WITH_FLAX = {"jax", "jaxlib", "numpy", "flax", "optax", "scipy", "ml_dtypes", "typing_extensions"}
# They work on JAX's arrays and know no framework, so an import of one stays.
OTHERS = {"einops", "chex", "jaxtyping"}
_PUBLIC = {
    "jax.nn": "jax.nn",
    "jax.nn.initializers": "nnx.initializers",
    "jax.numpy": "jnp",
    "jax.lax": "jax.lax",
    "jax.random": "jax.random",
    "jax.sharding": "jax.sharding",
    "flax.nnx": "nnx",
    "numpy": "np",
    "math": "math",
}


def is_library(module: str | None) -> bool:
    """Whether written code may import the module of this name."""
    top = (module or "").partition(".")[0]
    if (module or "").startswith(("flax.linen", "flax.core.lift", "flax.core.scope")):
        return False
    return top in sys.stdlib_module_names or top in _WITH_FLAX or top in OTHERS


@functools.cache
def _public_names() -> dict[int, str]:
    names: dict[int, str] = {}
    for module, prefix in _PUBLIC.items():
        for name, value in sorted(vars(importlib.import_module(module)).items()):
            if callable(value) and not name.startswith("_"):
                is_own_name = getattr(value, "__name__", None) == name
                known = names.get(id(value))
                if known is None or (is_own_name and known.rpartition(".")[0] == prefix):
                    names[id(value)] = f"{prefix}.{name}"
    return names


def public_name(value: object) -> str | None:
    """How written code names a function, class or dtype of JAX, NumPy or NNX."""
    if isinstance(value, np.dtype):
        name = "bool_" if value.name == "bool" else value.name
        return f"jnp.{name}" if hasattr(jnp, name) else None
    if isinstance(value, types.ModuleType):
        return _PUBLIC.get(value.__name__)
    return _public_names().get(id(value))


@functools.cache
def is_imported(module: str | None) -> bool:
    """Also an installed package that knows nothing of arrays' frameworks, such as a file reader."""
    top = (module or "").partition(".")[0]
    if is_library(module) or top in ("flax", "haiku", "torch"):
        return is_library(module)
    parts = [m for name, m in list(sys.modules.items()) if name.partition(".")[0] == top]
    if not parts or not _is_installed(vars(parts[0]).get("__file__") or ""):
        return False
    used = (v for part in parts for v in list(vars(part).values()) if type(v) is types.ModuleType)
    return not any(v.__name__.partition(".")[0] in ("jax", "flax", "haiku", "torch") for v in used)


def _is_installed(file: str) -> bool:
    """Also in a folder of its own, as by `pip install --target`."""
    folders = pathlib.Path(file).parents[:2] if file else ()
    return "-packages" in file or any(any(folder.glob("*.dist-info")) for folder in folders)


def comes_with_flax(module: str) -> bool:
    return is_library(module) and module.partition(".")[0] not in OTHERS
