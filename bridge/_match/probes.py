"""Weights on which a wrong assignment is unlikely to pass for a right one."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from bridge._core.leaves import to_host
from bridge._match.machine import write
from bridge._match.side import Side
from bridge._match.sites import Vector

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
