"""Weights on which a wrong assignment is unlikely to pass for a right one."""

from __future__ import annotations

from collections.abc import Hashable, Mapping, Sequence

import numpy as np

from bridge._core.leaves import is_abstract, to_host
from bridge._core.types import Leaf
from bridge._graph.evaluate import stored
from bridge._graph.lowrank import LARGE, random_array
from bridge._graph.nodes import Node, stays_factored
from bridge._match.side import Side
from bridge._match.slots import Site, Slot
from bridge._match.units import Unit, Vector


def _spreads(side: Side) -> dict[Slot, tuple[float, float]]:
    """The mean and the deviation that keep activations near 1, for the slots with a known role."""
    units = [piece for piece in side.pieces if isinstance(piece, Unit)]
    branches = {site for unit in units if unit.is_branch for site in unit.terms}
    # In a deep stack, full-size branches and biases make all positions alike, and then
    # attention no longer depends on its queries and keys.
    damping = min(1.0, (3 / max(1, len(branches))) ** 0.5)
    found: dict[Slot, tuple[float, float]] = {
        site: (0, site.rows**-0.5 * (damping if site in branches else 1))
        for site in side.slots
        if isinstance(site, Site)
    }
    for vector in (piece for piece in side.pieces if isinstance(piece, Vector)):
        is_table = len(vector.shape) > 1
        if vector.role in ("added", "subtracted"):
            found[vector.slot] = 0, 0.6 if is_table else 0.2 * damping
        elif vector.role == "under a root" or (vector.role == "multiplied" and not is_table):
            found[vector.slot] = 1, 0.25
    return found


def probes(
    side: Side, more: Sequence[Node], arrays: Mapping[str, Leaf], gentle: bool
) -> dict[Hashable, np.ndarray]:
    """Seeded arrays by path, for the side's leaves and some `more`.

    With `gentle`, all stay close to the model's own `arrays`.
    """
    rng = np.random.default_rng(0)
    spreads: dict[Hashable, tuple[float, float]] = {}
    for slot, (mean, deviation) in _spreads(side).items():
        scale, offset = slot.used
        for path in slot.paths:
            spreads.setdefault(path, ((mean - offset) / scale, deviation / abs(scale)))

    def probe(leaf: Node, path: str) -> np.ndarray:
        own = arrays.get(path)
        own = None if is_abstract(own) else own
        if not leaf.is_float:
            return (
                rng.integers(0, 8, leaf.shape).astype(leaf.dtype) if own is None else to_host(own)
            )
        if own is not None and leaf.size < LARGE and (gentle or path not in spreads):
            value = stored(to_host(own))
            size = float(np.abs(np.nan_to_num(value, posinf=0, neginf=0)).mean()) or 0.2
            return value + rng.random(leaf.shape) * (0.2 if gentle else 0.5) * size
        usual = (0, max(leaf.shape) ** -0.5) if len(leaf.shape) > 1 else (0.6, 0.15)
        is_factored = stays_factored(leaf, side.views.consumers)
        mean, deviation = spreads.get(path, usual)
        value = random_array(rng, leaf.shape, mean, deviation, is_factored)
        return value + 1j * np.flip(value) if leaf.dtype.kind == "c" else value

    leaves = dict.fromkeys([*(node for node in side.nodes if node.op == "weight"), *more])
    return {leaf.params["path"]: probe(leaf, leaf.params["path"]) for leaf in leaves}
