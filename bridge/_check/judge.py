"""Whether two values differ by more than rounding can explain.

Each element is judged by itself, against how far it moves when the arithmetic and the rounded
constants before it are disturbed. So a large neighbour hides nothing, and cancellation, a tie or a
literal in bfloat16 raises no alarm.
"""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable, Iterator, Mapping, Sequence

import numpy as np

from bridge._check.pair import Cut, Pair
from bridge._check.weights import Point
from bridge._graph import kernels
from bridge._graph.evaluate import Array, Disturbance, Links, Run, is_fill
from bridge._graph.nodes import Node
from bridge._graph.normal import rounding_of
from bridge._graph.outputs import as_numbers, errors_between, typical_size

# Relative differences under this need no closer look.
_NEGLIGIBLE = 1e-11
# No float type that models use has a smaller normal number.
_UNDERFLOW = 1e-38
# Each result is moved by up to this, which is a thousand times float64's rounding.
_JITTER = 1e-13
_COARSEST_JITTER = 3e-5  # With the margin below, two rounding steps of bfloat16.
# An element may differ by this many times what the jitter moved it.
_JITTER_MARGIN = 300
# Likewise for rounded constants. A literal is moved both ways, and an array only at random.
_SCALAR_MARGIN, _ARRAY_MARGIN = 1.5, 4
# More rounded literals than this are disturbed together, as the elements of an array are.
_DISTURBED_ALONE = 6
# Operations that round nothing, and so keep a tie a tie.
_EXACT = frozenset(
    {"select_n", "max", "min", "clamp", "neg", "abs", "sign", "floor", "ceil", "round", "draw"}
    | {"reduce_max", "reduce_min", "reduce_window_max", "reduce_window_min", "apply"}
    | {"convert_element_type", "iota", "cast", "sort", "top_k", "scatter", "while"}
)

Values = list[tuple[Array, Array]]  # For each cut: the source's, and the target's.


@dataclasses.dataclass(frozen=True)
class Trial:
    """One evaluation of some cuts.

    Attributes:
        nodes: The source's and the target's nodes that are evaluated.
        given: Values for the segment's free inputs.
        links: Without them, each model runs by itself from its inputs.
        is_extreme: Whether values are so large or small that one spelling may overflow.
    """

    pair: Pair
    cuts: Sequence[Cut]
    nodes: tuple[Sequence[Node], ...]
    point: Point
    given: Mapping[Node, Array] = dataclasses.field(default_factory=dict)
    links: Links | None = None
    lenient: bool = False
    is_extreme: bool = False

    def start(
        self,
        given: Mapping[Node, Array] | None = None,
        disturb: Disturbance | None = None,
    ) -> Run:
        return self.pair.run(
            self.point, self.lenient, {**self.given, **(given or {})}, self.links, disturb
        )

    def read(self, run: Run) -> Values:
        return [
            (
                cut.layout.apply(as_numbers(run.value(cut.source))),
                as_numbers(run.compute(cut.target)),
            )
            for cut in self.cuts
        ]


@dataclasses.dataclass(frozen=True)
class Verdict:
    """For each cut, the two values and where they differ; and the largest such error."""

    run: Run
    values: Values
    wrong: list[Array]
    error: float

    @property
    def differs(self) -> bool:
        return self.error > 0


def judge(trial: Trial) -> Verdict:
    run = trial.start()
    with np.errstate(all="ignore"):
        values = trial.read(run)
        gaps = [_gaps(theirs, ours, trial.is_extreme or trial.lenient) for theirs, ours in values]
        allowed = [
            _NEGLIGIBLE * (np.abs(theirs) + typical_size(theirs) / 10) + _UNDERFLOW
            for theirs, _ in values
        ]

        def wrong() -> list[Array]:
            # Nothing excuses a NaN, but an element whose allowance is NaN is unknown.
            return [np.isinf(gap) | (gap > limit) for gap, limit in zip(gaps, allowed, strict=True)]

        if trial.pair.is_outside_tables(run):
            gaps = [np.zeros_like(gap) for gap in gaps]
        allowances = _allowances(trial, run, values)
        while any(each.any() for each in wrong()) and (more := next(allowances, None)):
            allowed = [a + b for a, b in zip(allowed, more, strict=True)]
        found = wrong()
    errors = [
        float(errors_between(ours, theirs)[where].max())
        for (theirs, ours), where in zip(values, found, strict=True)
        if where.any()
    ]
    return Verdict(run, values, found, max(errors, default=0.0))


def _gaps(theirs: Array, ours: Array, may_overflow: bool) -> Array:
    gaps = np.abs(ours - theirs)
    if np.isfinite(gaps).all():
        return np.asarray(gaps)
    # Where the source has no number, the point is outside its domain.
    is_excused = ~np.isfinite(theirs) | may_overflow
    return np.where(np.isfinite(gaps), gaps, np.where(is_excused, 0, np.inf))


def jitter(size: Callable[[Node], float], seed: int, sign: float = 1) -> Disturbance:
    """Moves each element of each result by up to `size` of itself, as rounding would."""
    rng = np.random.default_rng(seed)

    def disturb(node: Node, value: Array, operands: Sequence[Array]) -> Array:
        if not size(node):
            return value
        # A mask's fill is the same number wherever it is.
        noise = sign * rng.uniform(-1, 1, value.shape) * ~is_fill(value)
        if node.op in ("add", "sub", "mul") and size(node) <= _JITTER:
            # Sums and products of short numbers are exact, and a tie among them is a real one.
            noise = noise * ~functools.reduce(np.logical_and, map(is_short, operands))
        if node.op in ("add", "sub") and size(node) <= _JITTER:
            noise = noise * ((operands[0] != 0) & (operands[1] != 0))
        is_exact = node.op in kernels.PRODUCTS and all(map(_is_all_short, operands))
        if is_exact and size(node) <= _JITTER:
            return value
        moved = value * (1 + size(node) * noise)
        # Near the bottom of the range, an exponential has few digits left.
        return np.asarray(moved + 1e-300 * np.abs(noise) if node.op == "exp" else moved)

    return disturb


def _is_all_short(value: Array) -> bool:
    # The first few settle it for most arrays, which spares a pass over them.
    is_likely = isinstance(value, np.ndarray) and is_short(value.flat[:4]).all()
    return bool(is_likely and is_short(value).all())


def is_short(value: Array) -> Array:
    """Where a value has so few binary digits that sums and products of such are exact."""
    return np.asarray((np.abs(value) < 256) & (np.round(value * 256) == value * 256))


def own_rounding(node: Node) -> float:
    """How far the model's own arithmetic may move a result."""
    is_exact = node.op in _EXACT and node.op not in ("cast", "convert_element_type", "iota")
    return 0.0 if is_exact else rounding_of(node.dtype)


def _jitter_sizes(trial: Trial) -> Callable[[Node], float]:
    """An operation that runs in the model's own types rounds its operands as coarsely."""
    nodes = (node for side in trial.nodes for node in side)
    tied = (n for n in nodes if kernels.keeps_own_types(n.op, n.origin.equation))
    types = {each.dtype for node in tied for each in node.inputs if each.is_float}
    size = max((_JITTER, *(min(2 * rounding_of(dtype), _COARSEST_JITTER) for dtype in types)))

    def size_at(node: Node) -> float:
        return 0.0 if (node.inputs[0] if node.op == "result" else node).op in _EXACT else size

    return size_at


def _allowances(trial: Trial, run: Run, values: Values) -> Iterator[list[Array]]:
    """What each source of rounding adds to the difference that an element may show."""

    def moved_by(runs: Iterator[Run], margin: float, shared: float = 0.0) -> list[Array]:
        """`shared` of the usual movement is granted to all, since one element can miss by luck."""
        samples = [
            [
                _shift(a, c) + _shift(b, d)
                for (a, b), (c, d) in zip(values, trial.read(each), strict=True)
            ]
            for each in runs
        ]
        largest = [functools.reduce(np.maximum, each) for each in zip(*samples, strict=True)]
        return [margin * (each + shared * typical_size(each)) for each in largest]

    def jittered(seed: int) -> list[Array]:
        # Both ways, so that a tie is broken by one of them.
        runs = (trial.start(disturb=jitter(_jitter_sizes(trial), seed, sign)) for sign in (1, -1))
        return moved_by(runs, _JITTER_MARGIN)

    yield jittered(0)
    slack = trial.pair.slack(*trial.nodes)
    alone = [node for node in slack if node.size == 1 and node.op == "constant"]
    alone = alone if len(alone) <= _DISTURBED_ALONE else []
    for node in alone:
        runs = (
            trial.start({node: run.value(node) * np.float64(1 + sign * slack[node])})
            for sign in (1, -1)
        )
        yield moved_by(runs, _SCALAR_MARGIN, 0.05)
    if together := [node for node in slack if node not in alone]:
        rng = np.random.default_rng(0)
        shaken = (
            {node: _shaken(node, run.value(node), slack[node], rng) for node in together}
            for _ in range(3)
        )
        yield moved_by(map(trial.start, shaken), _ARRAY_MARGIN, 1.0)
    yield jittered(1)


def _shift(before: Array, after: Array) -> Array:
    return np.where(before == after, 0, np.abs(after - before))


def _shaken(node: Node, value: Array, slack: float, rng: np.random.Generator) -> Array:
    # An entry of a table of sines is off by as much near zero as anywhere.
    floor = (
        typical_size(value) * (slack - rounding_of(node.dtype))
        if node.op == "constant" and node.size > 1
        else 0
    )
    signs = rng.integers(0, 2, value.shape, np.int8) * 2 - 1
    return np.asarray(value + signs * (np.abs(value) * np.float64(slack) + floor * (value != 0)))


def judge_models(
    pair: Pair, ends: Sequence[Cut], point: Point, is_extreme: bool = False
) -> Verdict:
    """The whole models, each run by itself. Other epsilons and GELU forms are not a difference."""
    trial = Trial(pair, ends, pair.nodes, point, lenient=pair.lenient, is_extreme=is_extreme)
    verdict = judge(trial)
    has_settings = any(
        n.op == "gelu_gate" or n.params.get("role") == "epsilon"
        for side in pair.nodes
        for n in side
    )
    if verdict.differs and has_settings:
        other = judge(dataclasses.replace(trial, lenient=not pair.lenient))
        is_finite = np.isfinite(verdict.error)
        return other if not other.differs and (is_finite or pair.lenient) else verdict
    return verdict
