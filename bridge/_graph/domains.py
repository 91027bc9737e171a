"""What values each input can take, judged from the example and from how the models use it."""

from __future__ import annotations

import dataclasses
import enum
import math
from collections.abc import Mapping, Sequence

import numpy as np

from bridge._graph import kernels
from bridge._graph.evaluate import stored
from bridge._graph.examples import Examples
from bridge._graph.function import Inputs
from bridge._graph.nodes import (
    Graph,
    Kind,
    Node,
    ancestors,
    consumers_in,
    literals_of,
    only_moves,
    scalar_of,
    unmoved,
)

_CURVES = ("sin", "cos", "exp", "tanh", "logistic", "square", "integer_pow", "pow", "sqrt")
# Past what eight bits hold, and what bfloat16 and float16 count exactly.
_LARGE_INTEGERS = (255, 257, 1001, 4099)


class Sort(enum.Enum):
    REAL = enum.auto()
    MASK = enum.auto()
    INTEGER = enum.auto()


@dataclasses.dataclass(frozen=True)
class Domain:
    """The values of one input.

    Attributes:
        low: An integer's least value; what a mask holds where it excludes; a real's usual mean.
        high: An integer's greatest value; what a mask holds elsewhere; a real's usual spread.
        literals: The numbers that the models compare an integer with.
        rare: Values outside that range that it may hold too: a marker such as -100, a large count,
            or NaN where a model looks for it.
        is_positive: Whether a real is positive throughout the example.
        is_length: Whether an integer is compared with positions, or added to them.
    """

    sort: Sort
    low: float
    high: float
    literals: tuple[int, ...] = ()
    rare: tuple[float, ...] = ()
    is_positive: bool = False
    is_length: bool = False

    def typical(self, rng: np.random.Generator, shape: tuple[int, ...]) -> np.ndarray:
        """Values like the example's. A mask has holes, but leaves something of every row."""
        if self.sort is Sort.REAL:
            values = self.low + self.high * rng.standard_normal(shape)
            return np.asarray(np.abs(values) if self.is_positive else values)
        if self.sort is Sort.INTEGER:
            return np.asarray(rng.integers(int(self.low), int(self.high), shape, endpoint=True))
        kept = np.asarray(rng.random(shape) < 0.75)
        for axis in (axis for axis, size in enumerate(shape) if size > 1):
            kept |= ~kept.any(axis, keepdims=True)
        return self.mask(kept)

    def mask(self, kept: np.ndarray) -> np.ndarray:
        return np.where(kept, self.high, self.low)

    def without_holes(self, values: np.ndarray) -> np.ndarray:
        """The same input, but excluding nothing: a full mask or length, and no padding token."""
        if self.sort is Sort.MASK or self.is_length:
            return np.full_like(values, self.high)
        if self.sort is Sort.REAL:
            return values
        others = (n for n in range(int(self.high), int(self.low), -1) if n not in self.literals)
        return np.where(np.isin(values, self.literals), next(others, int(self.high)), values)


class _Uses:
    """What is computed from one input and constants alone, and what that then meets."""

    def __init__(self, leaves: Sequence[Node], consumers: Mapping[Node, list[Node]]) -> None:
        self.own, self.meetings = set(leaves), set()
        pending = list(leaves)
        while pending:
            for node in consumers.get(pending.pop(), ()):
                if not all(x in self.own or x.kind is Kind.CONSTANT for x in node.inputs):
                    self.meetings.add(node)
                elif node not in self.own:
                    self.own.add(node)
                    pending.append(node)
        self.meetings -= self.own
        self.leaves = set(leaves)
        self.all = self.own | self.meetings

    def is_the_input(self, node: Node) -> bool:
        """Whether `node` holds the input's own values. Negative indices are wrapped on the way."""
        node = unmoved(node)
        if node.op == "convert_element_type" or (node.op == "select_n" and is_wrap(node.inputs[0])):
            return self.is_the_input(node.inputs[node.op == "select_n"])
        return node in self.leaves

    def table_lengths(self) -> list[int]:
        lengths = []
        for node in self.all:
            if node.op == "gather" and self.is_the_input(node.inputs[1]):
                axes = node.params["dimension_numbers"].start_index_map
                lengths += [node.inputs[0].shape[axis] for axis in axes[:1] if len(axes) == 1]
            elif node.op == "dynamic_slice":
                starts = zip(
                    node.inputs[1:], node.inputs[0].shape, node.params["slice_sizes"], strict=True
                )
                lengths += [n - size + 1 for start, n, size in starts if self.is_the_input(start)]
            elif node.op == "eq" and any(map(self.is_the_input, node.inputs)):  # One-hot.
                lines = (x for x in map(unmoved, node.inputs) if x.op == "iota")
                lengths += [line.shape[line.params["dimension"]] for line in lines]
        return lengths

    def meets_positions(self) -> bool:
        operands = (
            x
            for node in self.own
            if node.op in (*kernels.COMPARISONS, "add", "sub")
            and any(map(self.is_the_input, node.inputs))
            for x in node.inputs
        )
        return any(
            x.kind is Kind.CONSTANT and x.size > 1 and scalar_of(x) is None for x in operands
        )

    def is_tested(self) -> bool:
        """Whether it is scaled to a fill, or used for nothing but tests."""
        if any(x.params.get("role") == "fill" for n in self.own for x in map(unmoved, n.inputs)):
            return True
        return not any(
            x.is_float and self.is_the_input(x) and n.is_float and not only_moves(n)
            for n in self.all
            for x in n.inputs
        )

    def is_data(self) -> bool:
        """Whether it is used as numbers to compute with, and not as a mask."""
        own_floats = {node for node in self.own if node.is_float}
        if any(node.op in _CURVES for node in own_floats):
            return True
        return any(
            not own_floats.isdisjoint(node.inputs)
            and (
                node.op in ("add", "sub", "concatenate")
                or any(x.kind is Kind.WEIGHTS for x in node.inputs)
            )
            for node in self.meetings
        )

    def is_compared_with_itself(self) -> bool:
        """As the numbers of packed segments are, and a float that may be NaN."""
        tests = (node for node in self.own if node.op in kernels.COMPARISONS)
        return any(all(map(self.is_the_input, node.inputs)) for node in tests)

    def markers(self) -> list[int]:
        """The negative numbers that it is tested for."""
        tests = (
            n for n in self.own if n.op in ("eq", "ne") and any(map(self.is_the_input, n.inputs))
        )
        return [int(number) for node in tests for number in literals_of(node) if number < 0]

    def literals(self) -> list[int]:
        bounds = (
            node
            for node in self.own
            if node.op in (*kernels.COMPARISONS, "max", "min", "clamp", "rem")
        )
        numbers = (number for node in bounds for number in literals_of(node))
        return sorted({round(number) for number in numbers if math.isfinite(number)})


def is_wrap(node: Node) -> bool:
    """Whether `node` is the test for a negative index that `jax.numpy` puts before a lookup."""
    node = unmoved(node)
    return node.op == "lt" and not node.inputs[0].is_float and scalar_of(node.inputs[1]) == 0


def domains_of(examples: Examples, source: Graph, target: Graph) -> dict[int, Domain]:
    """The domain of each of the source's inputs that can be varied, by its position."""
    consumers = consumers_in(ancestors([*source.roots, *target.roots]))
    longest = max((size for node in source.inputs for size in node.shape), default=1)
    all_uses = {}
    for position in examples.shared:
        twins = [target.inputs[i] for i, link in examples.links.items() if link.source == position]
        all_uses[position] = _Uses([source.inputs[position], *twins], consumers)
    found, first = {}, _main_input(examples, all_uses)
    for position, uses in all_uses.items():
        example = stored(examples.arrays[0][position])
        if any(leaf.dtype == bool for leaf in uses.leaves):
            domain: Domain | None = _mask(example.astype(bool))
        elif all(leaf.is_float for leaf in uses.leaves):
            domain = _of_floats(example, uses, position == first)
        else:
            domain = _of_integers(example, uses, position == first, longest)
        if domain is not None and example.size:
            found[position] = domain
    return found


def _main_input(examples: Examples, uses: Mapping[int, _Uses]) -> int:
    """The input that is data even if the example holds only ones: the first positional one.

    Keywords arrive sorted by name, so of those it is one that cannot be a mask, or else the one
    that the caller wrote first.
    """
    call = examples.given[0]
    if Inputs(call.args, {}).arrays():
        return 0
    for position, array in enumerate(examples.arrays[0]):
        if position in uses and (uses[position].table_lengths() or not _is_binary(stored(array))):
            return position
    written = Inputs(tuple(call.kwargs.values()), {}).arrays()
    return next((i for i, array in enumerate(call.arrays()) if array is written[0]), 0)


def _mask(example: np.ndarray) -> Domain:
    # An example that is false throughout marks what to leave out, as a padding mask may.
    return Domain(Sort.MASK, 0, 1) if example.any() else Domain(Sort.MASK, 1, 0)


def _is_binary(example: np.ndarray) -> bool:
    return bool(example.ndim and ((example == 0) | (example == 1)).all())


def _of_floats(example: np.ndarray, uses: _Uses, is_first: bool) -> Domain | None:
    if not example.size:
        return None
    if example.dtype.kind == "c":
        return Domain(Sort.REAL, 0, float(np.abs(example).mean()) or 1)
    # Zeros that are only multiplied are more often a first state than a mask.
    is_mask = uses.is_tested() or (example.any() and not uses.is_data())
    if not is_first and _is_binary(example) and is_mask:
        return _mask(example)
    fills = example <= -kernels.SMALLEST_FILL
    if fills.any() and (fills | (example == 0)).all():
        return Domain(Sort.MASK, max(float(example.min()), -1e30), 0)
    wide = example[~np.isnan(example)].astype(np.float64)
    if not wide.size or np.isinf(wide).any():
        return None
    spread = float(wide.std()) or (
        1.0 if example.size > 1 else 0.2 * abs(float(wide.mean())) or 0.2
    )
    is_positive = bool(wide.min() > 0) and (example.size == 1 or bool(wide.std()))
    is_finite = any(n.op == "is_finite" and uses.is_the_input(n.inputs[0]) for n in uses.own)
    rare = (np.nan,) if is_finite or uses.is_compared_with_itself() else ()
    return Domain(Sort.REAL, float(wide.mean()), spread, (), rare, is_positive)


def _of_integers(example: np.ndarray, uses: _Uses, is_first: bool, longest: int) -> Domain | None:
    if not example.size or any(node.op == "random_wrap" for node in uses.all):  # A raw key.
        return None
    least, greatest, literals = int(example.min()), int(example.max()), uses.literals()
    limits = [np.iinfo(leaf.dtype) for leaf in uses.leaves if not leaf.is_float]
    lowest, highest = max(each.min for each in limits), min(each.max for each in limits)
    low, rare = min(least, 0), uses.markers()
    if lengths := uses.table_lengths():
        low, high = 0, max(min(lengths) - 1, 0)
        rare += np.unique(example[example < 0]).astype(int).tolist()
    elif uses.meets_positions():  # A length or an offset.
        high = min(max(greatest, longest), highest)
        return Domain(Sort.INTEGER, min(least, 1), high, is_length=True)
    elif not is_first and _is_binary(example) and not uses.is_compared_with_itself():
        return _mask(example)
    elif highest < 2**8:  # Pixels, or quantised values.
        low, high = lowest, highest
    else:
        high = max(2 * greatest, 8, *(number + 2 for number in literals))
        # An integer that is only computed with is a count. One that picks something has an end.
        is_count = not any(
            n.op in ("gather", "dynamic_slice", "dynamic_update_slice", "while")
            or n.op.startswith("scatter")
            for n in uses.all
        )
        rare += [n for n in _LARGE_INTEGERS if is_count and n > high]
    high = min(high, highest)
    within = tuple(number for number in literals if low <= number <= high)
    return Domain(
        Sort.INTEGER,
        low,
        high,
        within,
        tuple(n for n in dict.fromkeys(rare) if lowest <= n <= highest),
    )
