"""Weights and inputs on which a wrong port cannot pass for a right one."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from bridge._core.leaves import dtype_of, is_key, place, placement_of, to_host
from bridge._port.machine import write
from bridge._port.side import Side
from bridge._port.sites import Vector
from bridge._port.trace import Inputs

_CHUNK = 2**22


def fill_with_probes(side: Side, arrays: Sequence[Any], gentle: bool) -> None:
    """Seeded weights that keep activations near 1. `gentle` stays close to the real ones."""
    machine, rng = side.machine, np.random.default_rng(0)
    # In a deep stack, full-size branches and biases make all positions alike, and then
    # attention no longer depends on its queries and keys.
    damping = min(1.0, (3 / max(1, sum(site.is_summed for site in side.sites))) ** 0.5)
    shift = 0.2 * damping

    def draw(
        addresses: np.ndarray, affine: tuple[float, float], mean: float, spread: float
    ) -> None:
        step = max(1, _CHUNK * len(addresses) // addresses.size)
        for start in range(0, len(addresses), step):
            part = addresses[start : start + step]
            part = part if part.min() >= 0 else part[part >= 0]
            noise = (rng.random(part.shape, np.float32) - 0.5) * (spread * 12**0.5)
            write(machine.store, part, (noise + (mean - affine[1])) / affine[0])

    for leaf, array in zip(side.graph.leaves, arrays, strict=True):
        if leaf in machine.start:
            region = machine.region(leaf)
            region[...] = to_host(array)
            if leaf.size > 2**18 and not gentle and not machine.formulas:
                continue  # A matrix or table, which is drawn afresh below.
            spread = (
                (0.2 if gentle else 0.5) * float(np.abs(region.flat[:4096]).mean() or 0.2)
                if leaf.size
                else 0
            )
            region += (rng.random(leaf.shape, np.float32) * spread).astype(np.float32)
    for unit in () if gentle else side.units:
        if not isinstance(unit, Vector):
            for bias in unit.biases:
                draw(bias.addresses, bias.affine, 0, shift)
        elif unit.role in ("added", "subtracted"):
            addresses = machine.addresses(unit.extents[0]).squeeze()
            draw(addresses.ravel(), unit.affine, 0, shift if addresses.ndim < 2 else 0.6)
        elif unit.role in ("multiplied", "under a root"):
            draw(machine.addresses(unit.extents[0]).ravel(), unit.affine, 1, 0.25)
    for site in () if gentle else side.sites:
        if not any(leaf in machine.formulas for leaf in machine.leaves_at(site.matrix()[[0, -1]])):
            spread = site.rows**-0.5 * (damping if site.is_summed else 1)
            draw(machine.addresses(site.view), site.view.affine, 0, spread)
    for leaf, formula in machine.formulas.items():
        machine.region(leaf)[...] = machine.compute(formula)


def _relation(ours: np.ndarray, theirs: np.ndarray) -> Callable[[np.ndarray], np.ndarray] | None:
    """How the target's input is the source's in another layout, if it is."""
    if ours.size != theirs.size:
        return None
    same = tuple(range(theirs.ndim))
    channel_moves = [(*same[:i], same[-1], *same[i:-1]) for i in (1, 0) if theirs.ndim > 1 + i]
    orders = [same, *channel_moves, *(itertools.permutations(same) if theirs.ndim < 7 else ())]
    for reshaped, axes in itertools.product((False, True), orders):
        moved = theirs.transpose(axes)
        if (reshaped or moved.squeeze().shape == ours.squeeze().shape) and np.array_equal(
            moved.reshape(ours.shape).astype(ours.dtype), ours
        ):
            return lambda new: new.transpose(axes).reshape(ours.shape).astype(ours.dtype)
    return None


def _resampled(
    value: np.ndarray, is_first: bool, rng: np.random.Generator, gain: float
) -> np.ndarray:
    """New values of the same sort. Masks, lengths and positions are left as they are."""
    if not value.size:
        return value
    if jnp.issubdtype(value.dtype, jnp.integer) and is_first and value.ndim:
        return rng.integers(
            min(value.min(), 0) if np.ptp(value) == 0 else value.min(),
            max(int(value.max()), 1),
            value.shape,
            endpoint=True,
        ).astype(value.dtype)
    if not jnp.issubdtype(value.dtype, jnp.floating):
        return value
    wide = value.astype(np.float32)
    levels = len(np.unique(wide.flat[:4096]))
    is_mask = levels <= 2 and value.size > 2 and wide.any() and not is_first
    if is_mask or not np.isfinite(wide).all() or (value.size == 1 and not is_first):
        return value
    new = wide.mean() + gain * (wide.std() or 1) * rng.standard_normal(value.shape)
    return np.asarray(np.abs(new) if wide.min() > 0 and levels > 1 else new).astype(value.dtype)


class Examples:
    """Makes new inputs like the given one, in the layout that each model takes."""

    def __init__(self, source: Inputs, target: Inputs) -> None:
        self.given = source, target
        self._source = [None if is_key(x) else to_host(x) for x in source.arrays()]
        self._links: dict[int, tuple[int, Callable[[np.ndarray], np.ndarray]]] = {}
        self.transposed = False
        unrelated = False
        for i, array in enumerate(target.arrays()):
            if is_key(array):
                continue
            ours, taken = to_host(array), {j for j, _ in self._links.values()}
            for j in sorted(range(len(self._source)), key=lambda j: (j in taken, j != i)):
                theirs = self._source[j]
                if theirs is not None and (relation := _relation(ours, theirs)):
                    self._links[i] = j, relation
                    self.transposed |= ours.shape != theirs.shape or not np.array_equal(
                        ours, theirs
                    )
                    break
            else:
                unrelated |= i == 0 or bool(
                    jnp.issubdtype(ours.dtype, jnp.floating) and np.ptp(ours.astype(np.float32)) > 0
                )
        self.transposed |= unrelated
        self.can_vary = bool(self._links) and not unrelated

    def fresh(self, seed: int, gain: float = 1.0) -> tuple[Inputs, Inputs]:
        if not self.can_vary:
            return self.given
        rng, linked = np.random.default_rng(seed), {j for j, _ in self._links.values()}
        new = {
            j: _resampled(x, j == 0, rng, gain)
            for j, x in enumerate(self._source)
            if x is not None and j in linked
        }
        source, target = self.given
        ours = {i: relation(new[j]) for i, (j, relation) in self._links.items()}
        return _with(source, new), _with(target, ours)


def _with(inputs: Inputs, new: dict[int, np.ndarray]) -> Inputs:
    def like(value: np.ndarray, old: Any) -> Any:
        return (
            place(value.astype(dtype_of(old)), placement_of(old))
            if isinstance(old, jax.Array)
            else value
        )

    return inputs.with_arrays(
        like(new[i], old) if i in new else old for i, old in enumerate(inputs.arrays())
    )
