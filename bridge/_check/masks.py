"""Differences that stay at the positions that a mask excludes."""

from __future__ import annotations

import itertools
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from bridge._check.judge import Verdict
from bridge._check.pair import Pair
from bridge._graph import kernels
from bridge._graph.domains import Sort, is_wrap
from bridge._graph.evaluate import Array, wide_dtype
from bridge._graph.nodes import Kind, Node, scalar_of, unmoved


class Mask(NamedTuple):
    """A mask that is an input, or a comparison of one, such as `tokens != 0`."""

    node: Node
    position: int  # Of the source's input.
    kept: float  # Its value where it excludes nothing.


def masks_of(pair: Pair) -> list[Mask]:
    """Only those that both models read: to ignore a mask is to be another function."""
    found = [[mask for node in side if (mask := _mask(pair, node))] for side in pair.nodes]
    shared = {mask.position for mask in found[0]} & {mask.position for mask in found[1]}
    return [mask for side in found for mask in side if mask.position in shared]


def _mask(pair: Pair, node: Node) -> Mask | None:
    is_comparison = node.op in kernels.COMPARISONS and not is_wrap(node)
    operands = [unmoved(each) for each in node.inputs] if is_comparison else [node]
    leaves = [each for each in operands if each.kind is not Kind.CONSTANT]
    position = pair.position(leaves[0]) if len(leaves) == 1 else None
    if position is None or pair.domains[position].sort is not (
        Sort.INTEGER if is_comparison else Sort.MASK
    ):
        return None
    if not is_comparison:
        return Mask(node, position, pair.domains[position].high)
    if node.op in ("eq", "ne"):
        is_one_hot = all(scalar_of(each) is None for each in operands)
        return None if is_one_hot else Mask(node, position, node.op == "ne")
    # A longer length, or a token above the padding, excludes less.
    return Mask(node, position, (node.op in ("gt", "ge")) == (operands[0] is leaves[0]))


def nothing_excluded(pair: Pair) -> dict[Node, Array]:
    """Values for the masks with which they keep every position."""
    return {
        mask.node: np.full(mask.node.shape, mask.kept, wide_dtype(mask.node.dtype))
        for mask in masks_of(pair)
    }


def is_excluded(pair: Pair, verdict: Verdict) -> bool:
    """Whether every element that differs is at a position that some mask excludes."""
    values = {mask: verdict.run.value(mask.node) != mask.kept for mask in masks_of(pair)}
    # Only a mask by which both models exclude as much: otherwise it is the mask that differs.
    ours = {(m.position, out.mean()) for m, out in values.items() if m.node not in pair.in_source}
    excluded = [
        out
        for m, out in values.items()
        if m.node in pair.in_source and (m.position, out.mean()) in ours
    ]
    return all(
        any(
            not (wrong & ~spread).any()
            for each in excluded
            for spread in _spreads(each, wrong.shape)
        )
        for wrong in verdict.wrong
        if wrong.any()
    )


def _spreads(excluded: Array, shape: tuple[int, ...]) -> Iterator[Array]:
    """Each way to lay a mask over an output. Along an axis that it lacks, all must be out."""
    excluded = excluded.squeeze()
    axes = range(excluded.ndim)
    for kept in (
        c for count in range(excluded.ndim + 1) for c in itertools.combinations(axes, count)
    ):
        reduced = np.asarray(excluded.all(tuple(axis for axis in axes if axis not in kept)))
        for places in itertools.permutations(range(len(shape)), len(kept)):
            if tuple(shape[place] for place in places) == reduced.shape:
                sizes = [size if axis in places else 1 for axis, size in enumerate(shape)]
                yield reduced.transpose(np.argsort(places)).reshape(sizes)
