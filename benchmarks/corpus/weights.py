"""Seeded weights of ordinary sizes. A package's own zeros and ones would hide a wrong port."""

import re

import jax
import jax.numpy as jnp
import numpy as np

_POSITIVE = re.compile(r"(^|[/_])(var|variance|scale|gamma|weight|lambda1)($|[/_.])")
_TABLE = re.compile(r"embeddings?(/weight)?$|embed_tokens|embedder|token$")


def _array(rng, name, shape, outputs_first):
    sizes = [size for size in shape if size > 1]
    if len(sizes) < 2 or name.endswith("bias"):
        is_positive = _POSITIVE.search(name) and not name.endswith(("bias", "beta"))
        return rng.uniform(0.6, 1.4, shape) if is_positive else rng.normal(0, 0.2, shape)
    if len(sizes) == 2 and len(shape) < 4 and _TABLE.search(name):
        return rng.normal(0, 1, shape)
    fan_in = np.prod(sizes) / sizes[0 if outputs_first and len(shape) != 3 else -1]
    # Without the gain, a deep stack of rectified convolutions forgets its input.
    gain = 2 if len(shape) == 4 else 1
    return rng.standard_normal(shape, np.float32) * (gain / fan_in) ** 0.5


def randomised(tree, seed, outputs_first=False):
    """`tree` with new values for its float arrays, which may be abstract."""
    rng = np.random.default_rng(seed)

    def draw(keys, leaf):
        if not hasattr(leaf, "shape") or not jnp.issubdtype(leaf.dtype, jnp.floating):
            return leaf
        name = jax.tree_util.keystr(keys, simple=True, separator="/").lower()
        return jax.device_put(_array(rng, name, leaf.shape, outputs_first).astype(leaf.dtype))

    return jax.tree_util.tree_map_with_path(draw, tree)
