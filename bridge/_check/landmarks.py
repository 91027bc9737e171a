"""The sizes of an axis at which two models are most likely to part."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from bridge._graph import kernels
from bridge._graph.nodes import Kind, Node, literals_of

Sides = Sequence[Sequence[Node]]

# Primes, so that no width is a multiple of them. The first is past a window of 8,192.
_FAR, _FAR_FOR_TABLES = 8219, 4111
# Where the program grows with the axis, as a loop in Python does, tracing must stay quick.
_FAR_FOR_LOOPS = 37
SHORTEST_THINNED = 23
_LONGEST = 2**20 + 2
_MOST_LIMITS = 6
_LIMITING = (*kernels.COMPARISONS, "max", "min", "clamp", "rem")


class Traits(NamedTuple):
    """How the graphs change with an axis.

    Attributes:
        has_positions: Whether anything tells its positions apart or mixes them, unlike a batch's.
        has_strides: Whether some window moves in steps, so that parity can matter.
        is_patched: Whether its size must be a multiple of something, as of a patch.
        has_tables: Whether NumPy builds an array that grows with its square.
        has_loops: Whether the number of operations grows with it.
    """

    has_positions: bool
    has_strides: bool
    is_patched: bool
    has_tables: bool
    has_loops: bool


def _marks(sides: Sides, size: int) -> Counter[str]:
    """Counts the operations that treat an axis of this size as more than a batch."""
    found: Counter[str] = Counter()
    having = {node for side in sides for node in side if size in node.shape}
    for node in (node for side in sides for node in side):
        if node not in having and having.isdisjoint(node.inputs):
            continue
        axes = node.shape.count(size)
        if node.op == "iota":
            found["counts"] += node.shape[node.params["dimension"]] == size
        elif node.op == "constant":
            found["counts"] += axes
            found["table"] += axes > 1
        elif node.op in ("slice", "dynamic_slice") and Kind.DATA not in node.kind:
            found["counts"] += axes > node.inputs[0].shape.count(size)
        elif node.op.startswith(("cum", "sort", "rev")):
            found["mixes"] += axes
        elif node.op != "reshape":
            found["mixes"] += any(x.shape.count(size) > axes for x in node.inputs)
    return found


def _windows(sides: Sides) -> list[tuple[list[int], int]]:
    """For each convolution or pooling, the sizes that it moves over and its longest step."""
    found = []
    for node in (node for side in sides for node in side if "window_strides" in node.params):
        shape, params = node.inputs[0].shape, node.params
        if node.op == "conv_general_dilated":
            sizes = [shape[axis] for axis in params["dimension_numbers"][0][2:]]
        else:
            sizes = [
                n
                for n, k in zip(shape, params.get("window_dimensions", shape), strict=True)
                if k > 1
            ]
        found.append((sizes, max(params["window_strides"], default=1)))
    return found


def traits_of(before: Sides, after: Sides, size: int, larger: int) -> Traits:
    """From the graphs at the example's `size` and at a `larger` one."""
    # What had the larger size by chance at the example's shapes does not count.
    marks = _marks(after, larger) - _marks(before, larger)
    is_windowed = _windows(before) != _windows(after)
    has_strides = is_windowed and any(step > 1 for _, step in _windows(after))
    old, new = (sum(map(len, sides)) for sides in (before, after))
    # JAX leaves out many small steps where an axis has the size 1.
    has_loops = new > (1.3 * old if size == 1 else old + 2 * (larger - size))
    is_patched = size > 1 and larger == 2 * size
    return Traits(
        bool(marks) or has_loops or is_windowed,
        has_strides,
        is_patched,
        bool(marks["table"]),
        has_loops,
    )


def small_sizes(traits: Traits, size: int, larger: int) -> list[int]:
    sizes = [larger, 1]
    if traits.has_strides and not traits.is_patched:
        # Halved again and again, one stays even and the other odd.
        power = min(64, max(8, 1 << (size - 1).bit_length()))
        sizes += [power, power + 1]
    return [n for n in dict.fromkeys(sizes) if n != size]


def far_size(traits: Traits, size: int, larger: int) -> int | None:
    """Long enough for a window that NumPy or an `if` applies, and that leaves no literal."""
    far = _FAR_FOR_LOOPS if traits.has_loops else _FAR_FOR_TABLES if traits.has_tables else _FAR
    if traits.has_strides and not traits.has_loops:
        return None  # An image.
    far = -(-far // size) * size if traits.is_patched else far
    return far if far > larger else None


def limits_of(sides: Sides, above: int) -> list[int]:
    """The whole numbers that positions or lengths are compared with, in order."""
    found: set[float] = set()
    for node in (node for side in sides for node in side):
        if Kind.WEIGHTS in node.kind or node.size < 2:
            continue
        is_integer = not node.is_float and node.op in ("add", "sub", "div")
        if node.kind is Kind.CONSTANT and (is_integer or node.op in _LIMITING):
            found.update(abs(number) for number in literals_of(node))
    return sorted(int(n) for n in found if max(above, 2) <= n < _LONGEST and n == int(n))


def _table_lengths(sides: Sides, size: int) -> Iterator[int]:
    """Of the tables from which the first `size` rows are read."""
    for node in (node for side in sides for node in side):
        if node.op in ("slice", "dynamic_slice", "gather") and size in node.shape:
            table = node.inputs[0]
            if Kind.DATA in table.kind or any(Kind.WEIGHTS in x.kind for x in node.inputs[1:]):
                continue
            if node.op != "gather":
                yield from (
                    n for n, read in zip(table.shape, node.shape, strict=True) if read == size < n
                )
            elif node.inputs[1].kind is Kind.CONSTANT:
                yield from (
                    table.shape[axis] for axis in node.params["dimension_numbers"].start_index_map
                )


def limit_sizes(sides: Sides, size: int, larger: int, far: int) -> list[int]:
    """Just past each limit, and on both sides of each table's end. The largest come first."""
    tables = set(_table_lengths(sides, larger))
    # The limits at other sizes include those sizes themselves.
    limits = [
        n
        for n in limits_of(sides, size)
        if n not in tables and abs(n - larger) > 1 and abs(n - far) > 1
    ]
    sizes = {(n + 2) | 1 for n in limits[-_MOST_LIMITS:]}
    for length in tables:
        sizes |= {length + 1, length - 1 if length % 2 == 0 else length}
    return sorted((n for n in sizes if larger < n <= _LONGEST), reverse=True)


def positions(sides: Sides, length: int) -> list[int]:
    """Those to keep of a long sequence: its ends, either side of each limit, and some between."""
    last = length - 1
    between = np.geomspace(3, max(3, last), 6).astype(int).tolist()
    kept = {0, 1, last - 1, last, *between}
    for limit in limits_of(sides, 2)[-_MOST_LIMITS:]:
        kept |= {limit - 1, limit, limit + 1}
    return sorted(n for n in kept if 0 <= n < length)
