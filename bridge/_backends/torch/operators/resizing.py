"""Interpolation. Each axis is resized apart, with the weights that PyTorch's own kernel uses."""

from __future__ import annotations

import functools
from collections.abc import Sequence

import jax.numpy as jnp
import numpy as np
import torch

from bridge._backends.torch.operators.table import Array, Site, Unsupported, constant, lowers
from bridge._backends.torch.schemas import Argument


def _weights(
    name: str, old: Sequence[int], new: Sequence[int], axis: int, settings: Sequence[Argument]
) -> np.ndarray:
    """For each new position along an axis, the share of each old one.

    The other axes are cut short. The kernels look at whether those change, so that is kept.
    """

    def shortened(setting: Argument) -> Argument:
        if not isinstance(setting, list):
            return setting
        stays, grows = (2, 3) if isinstance(setting[0], int) else (1.0, 1.5)  # Sizes, or factors.
        others = (stays if a == b else grows for a, b in zip(old, new, strict=True))
        return [setting[i] if i == axis else other for i, other in enumerate(others)]

    size, others = old[axis], [2] * (len(old) - 1)
    impulses = torch.eye(size, dtype=torch.float32, device="cpu")
    impulses = impulses.reshape(size, 1, size, *[1] * len(others)).expand(-1, -1, -1, *others)
    with torch.autocast("cpu", enabled=False):
        resize = getattr(torch.ops.aten, name).vec
        responses = resize(impulses.movedim(2, 2 + axis).contiguous(), *map(shortened, settings))
    return responses.movedim(2 + axis, 1).reshape(size, new[axis], -1)[..., 0].T.numpy()


def _resize(name: str, site: Site, x: Array, *settings: Argument) -> Array:
    if "nearest" not in name and x.dtype.kind in "iu":  # Its own kernel rounds after each axis.
        raise Unsupported
    sizes = x.shape[2:]
    for axis in range(2, x.ndim):
        weights = _weights(name, sizes, site.shape[2:], axis - 2, settings)
        taps = max(1, np.count_nonzero(weights, axis=1).max())
        sources = np.argsort(weights == 0, axis=1, kind="stable")[:, :taps]
        shares = np.take_along_axis(weights, sources, 1)
        times = len(weights) // x.shape[axis]
        if not (shares == 1).all():
            shape = (*shares.shape, *[1] * (x.ndim - axis - 1))
            factors = constant(shares.reshape(shape))
            parts = site.widened(jnp.take(x, sources, axis)) * site.widened(factors)
            x = jnp.sum(parts, axis + 1)
        elif np.array_equal(sources[:, 0], np.repeat(np.arange(x.shape[axis]), times)):
            x = jnp.repeat(x, times, axis) if times > 1 else x
        else:
            x = jnp.take(x, sources[:, 0], axis)
    return x


_MODES = "nearest1d nearest2d nearest3d linear1d bilinear2d trilinear3d bicubic2d"
_PRIVATE_MODES = "nearest_exact1d nearest_exact2d nearest_exact3d bilinear2d_aa bicubic2d_aa"
for _prefix, _modes in (("upsample_", _MODES), ("_upsample_", _PRIVATE_MODES)):
    for _mode in _modes.split():
        lowers(f"{_prefix}{_mode}.vec")(functools.partial(_resize, _prefix + _mode))
