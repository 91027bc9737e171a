"""What the checker found, in terms of nodes and values. `_explain` puts it into words."""

from __future__ import annotations

import dataclasses
import enum
from collections.abc import Mapping
from typing import NamedTuple

from bridge._check.pair import Pair
from bridge._check.weights import Point
from bridge._graph.evaluate import Run
from bridge._graph.nodes import Node
from bridge._graph.outputs import Pairing

Shapes = Mapping[int, tuple[int, ...]]  # Of the source's inputs, by position.


class Cause(enum.StrEnum):
    """Why two models differ, in one stable word."""

    ACTIVATION = "activation"
    AXIS = "axis"
    BRANCH = "branch"
    CONSTANT = "constant"
    DROPOUT = "dropout"
    EPSILON = "epsilon"
    GRADIENT = "gradient"
    HEADS = "heads"
    LAYER = "layer"
    LIMIT = "limit"
    MASK = "mask"
    NORMALISATION = "normalisation"
    OPERATION = "operation"
    OUTPUTS = "outputs"
    PADDING = "padding"
    POOLING = "pooling"
    POSITIONS = "positions"
    PRECISION = "precision"
    RECURRENCE = "recurrence"
    ROUNDING = "rounding"
    SCALE = "scale"
    STATE = "state"
    STATISTICS = "statistics"
    UNVERIFIED = "unverified"
    WEIGHTS = "weights"


class Stretch(NamedTuple):
    """One model's part in a difference.

    Attributes:
        nodes: In order, from the last values that both models compute to the first that differs.
        start: Those last values.
    """

    nodes: tuple[Node, ...]
    start: tuple[Node, ...]


@dataclasses.dataclass(frozen=True)
class Difference:
    """Two stretches that start from equal values and end in different ones.

    Attributes:
        pair: The graphs that they are from.
        twins: The source's node for each of the target's at a cut.
        point: Inputs and weights on which the models' outputs differ, if any were found.
        error: How far apart the outputs are there.
        is_ordinary: Whether they differ on ordinary values, and not only on some.
        values: Gives the value of any node where they differ.
        state: The path of the target's state, if it is that which differs and not an output.
    """

    source: Stretch
    target: Stretch
    pair: Pair
    twins: Mapping[Node, Node]
    point: Point | None
    error: float
    is_ordinary: bool
    values: Run
    state: str | None = None


class Setting(NamedTuple):
    """A difference that is only one of degree: an epsilon, a GELU's form, a fill or a type."""

    cause: Cause
    source: Node | None
    target: Node | None
    theirs: str
    ours: str


class OtherShape(NamedTuple):
    """The models differ on inputs of these shapes, the smallest found along `axis` of one."""

    shapes: Shapes
    size: int
    difference: Difference


class Excluded(NamedTuple):
    """The models differ only at positions that a mask excludes; there, by these two values."""

    difference: Difference
    theirs: float
    ours: float


class Unreached(NamedTuple):
    """A branch that nothing took, and on which the models would differ."""

    node: Node
    is_in_source: bool


class Unconfirmed(NamedTuple):
    """A difference for intermediate values that no inputs and weights were found to give."""

    difference: Difference


class Unread(NamedTuple):
    """Parameters that no output depends on."""

    paths: tuple[str, ...]
    is_in_source: bool


Remark = Setting | OtherShape | Excluded | Unreached | Unconfirmed | Unread


class LayerError(NamedTuple):
    """A product with weights, or a difference after the last. Without `source`, it has no equal."""

    target: Node
    source: Node | None
    error: float


@dataclasses.dataclass(frozen=True)
class Findings:
    """The checker's answer.

    Attributes:
        difference: Why the models are not one function, if they are not.
        remarks: What is short of that, but not nothing.
        outputs: Which output is which, and in what layout.
        error: The largest relative difference of the outputs, in float64, at the ordinary point.
        identical: How many segments are the same expression in both models.
        tested: How many agreed only in tests.
        repeated: How many blocks are repeats of one that was checked.
        shapes: The other shapes at which the models agree.
        skipped_shapes: Those that both models take, but that were too costly to evaluate.
        one_sided_shapes: Some that the source takes, and the target does not.
        has_values: Whether the source gave numbers, and not NaN, at some point.
    """

    difference: Difference | None = None
    remarks: tuple[Remark, ...] = ()
    layers: tuple[LayerError, ...] = ()
    outputs: tuple[Pairing, ...] = ()
    error: float = 0.0
    identical: int = 0
    tested: int = 0
    repeated: int = 0
    shapes: tuple[Shapes, ...] = ()
    skipped_shapes: tuple[Shapes, ...] = ()
    one_sided_shapes: tuple[Shapes, ...] = ()
    has_values: bool = True
