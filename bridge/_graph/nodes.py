"""The graph: one node for each value that a model computes."""

from __future__ import annotations

import dataclasses
import enum
import functools
import itertools
import math
import operator
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax.extend.core import JaxprEqn
from jax.typing import ArrayLike, DTypeLike

from bridge._core import jaxprs
from bridge._graph import kernels, lowrank
from bridge._graph.axes import Params, depth_of

# Shared by all graphs, so that any two nodes can be put in an order in which they can run.
_numbers = itertools.count()
# Nanoseconds for a call of a kernel, an element that it writes or reads, and a term of a product.
_CALL, _WRITE, _READ, _TERM = 15_000, 3, 2, 0.1


class Kind(enum.IntFlag):
    """What a value depends on."""

    CONSTANT = 0
    DATA = 1
    WEIGHTS = 2
    ACTIVATION = DATA | WEIGHTS


_KINDS = tuple(map(Kind, range(4)))


class Origin(NamedTuple):
    """Where in the user's program a value is made.

    Attributes:
        equations: Its equation in the jaxpr, then each one around that.
        steps: The step of each loop around it, outermost first.
    """

    equations: tuple[JaxprEqn, ...] = ()
    steps: tuple[int, ...] = ()

    @property
    def line(self) -> str | None:
        return jaxprs.source_line(self.equations)

    @property
    def equation(self) -> JaxprEqn | None:
        return self.equations[0] if self.equations else None


@dataclasses.dataclass(eq=False, slots=True, repr=False)
class Node:
    """One value.

    `op` is the name of a JAX primitive or one of these: the leaves `input`, `weight` and
    `constant`; `cast`, between two float types; `result`, one of a primitive's several results;
    `gelu_gate` and `draw`, which the normal form brings in; `pick`, from thinning; and `apply`,
    which runs a function of NumPy arrays.

    `dtype` is the model's own. For random keys it is JAX's key type, and for a primitive with
    several results it is `None`.
    """

    op: str
    inputs: tuple[Node, ...]
    params: Params
    shape: tuple[int, ...]
    dtype: np.dtype
    origin: Origin = Origin()  # noqa: RUF009
    kind: Kind = Kind.CONSTANT
    number: int = 0
    is_float: bool = False

    def __post_init__(self) -> None:
        self.is_float = isinstance(self.dtype, np.dtype) and is_inexact(self.dtype)
        self.renumber()

    def renumber(self) -> None:
        """Put this node after all others, and take its kind from its inputs."""
        self.number = next(_numbers)
        if self.inputs:
            bits = 0
            for each in self.inputs:  # As plain integers, since flags are slow to combine.
                bits |= int(each.kind)
            self.kind = _KINDS[bits]

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def moved(self) -> tuple[Node, ...]:
        """The operands whose values a layout operation moves."""
        return self.inputs[: kernels.LAYOUT[self.op]] if self.op in kernels.LAYOUT else ()

    @property
    def is_layer(self) -> bool:
        """Whether this is a product of weights with something that depends on the input."""
        return (
            (self.op in kernels.PRODUCTS or self.op.startswith("ragged_dot"))
            and self.kind is Kind.ACTIVATION
            and any(each.kind is Kind.WEIGHTS for each in self.inputs)
        )

    def __repr__(self) -> str:
        return f"<{self.op} {self.dtype}{list(self.shape)} #{self.number}>"


@functools.cache
def is_inexact(dtype: np.dtype) -> bool:
    return dtype.kind in "fc" or (dtype.kind == "V" and bool(jnp.issubdtype(dtype, jnp.floating)))


def constant(value: ArrayLike, dtype: DTypeLike | None = None, origin: Origin = Origin()) -> Node:  # noqa: B008
    value = np.asarray(value)
    return Node(
        "constant", (), {"value": value}, value.shape, np.dtype(dtype or value.dtype), origin
    )


class Loop(NamedTuple):
    """The code of a `while` whose length depends on values: its own small graph."""

    arguments: tuple[Node, ...]
    goes_on: Node
    carried: tuple[Node, ...]


@dataclasses.dataclass(frozen=True, eq=False)
class Graph:
    """One call of a model, at one set of shapes.

    Attributes:
        inputs: A leaf for each array among the arguments.
        weights: A leaf for each of the model's arrays, by path.
        outputs: By their path in what the call returns.
        state: The arrays that the call writes, by path.
        callbacks: Branches that call back into Python, as error checks do, and are left out.
        has_checks: Whether the model calls `checkify.check`.
    """

    inputs: tuple[Node, ...]
    weights: Mapping[str, Node]
    outputs: Mapping[str, Node]
    state: Mapping[str, Node]
    callbacks: tuple[Origin, ...] = ()
    has_checks: bool = False

    @property
    def roots(self) -> list[Node]:
        return [*self.outputs.values(), *self.state.values()]

    @functools.cached_property
    def nodes(self) -> Sequence[Node]:
        """All that the outputs depend on, in order."""
        return tuple(ancestors(self.outputs.values()))


def ancestors(roots: Iterable[Node], stop: Callable[[Node], bool] | None = None) -> list[Node]:
    """`roots` and all they depend on, in order, not looking behind nodes where `stop` holds."""
    seen = set(roots)
    pending = list(seen)
    while pending:
        node = pending.pop()
        if stop is None or not stop(node):
            for each in node.inputs:
                if each not in seen:
                    seen.add(each)
                    pending.append(each)
    return in_order(seen)


def in_order(nodes: Iterable[Node]) -> list[Node]:
    return sorted(nodes, key=operator.attrgetter("number"))


def consumers_in(nodes: Sequence[Node]) -> dict[Node, list[Node]]:
    found: dict[Node, list[Node]] = defaultdict(list)
    for node in nodes:
        for each in dict.fromkeys(node.inputs) if len(node.inputs) > 1 else node.inputs:
            found[each].append(node)
    return found


def descendants(
    start: Node, consumers: Mapping[Node, list[Node]], through: Callable[[Node], bool]
) -> list[Node]:
    """What uses `start`, in order, looking further only past nodes where `through` holds."""
    seen: set[Node] = set()
    pending = [start]
    while pending:
        for each in consumers.get(pending.pop(), ()):
            if each not in seen:
                seen.add(each)
                if through(each):
                    pending.append(each)
    return in_order(seen)


def only_moves(node: Node) -> bool:
    """Whether the node's values are those of its first operand, in other places or types."""
    return node.op == "cast" or len(node.moved) == 1


def unmoved(node: Node) -> Node:
    """The value behind any casts and changes of layout."""
    while only_moves(node):
        node = node.inputs[0]
    return node


def scalar_of(node: Node) -> float | None:
    """The number, if the node is one real literal or a spread of one."""
    node = unmoved(node)
    while node.op == "convert_element_type" and node.is_float:
        node = unmoved(node.inputs[0])
    value = node.params["value"] if node.op == "constant" else None
    if not isinstance(value, np.ndarray) or value.size != 1 or value.dtype.kind == "c":
        return None
    return float(value.flat[0])


def literals_of(node: Node) -> list[float]:
    return [number for each in node.inputs if (number := scalar_of(each)) is not None]


def work_of(nodes: Iterable[Node]) -> float:
    """Roughly how many nanoseconds it takes to evaluate `nodes` once."""
    total = 0.0
    for node in nodes:
        total += _CALL
        if node.inputs and node.op not in kernels.VIEWS:
            total += _WRITE * node.size
        if node.op in kernels.PRODUCTS:
            terms = node.size * depth_of(node.op, node.params, node.inputs[1].shape)
            total += _READ * sum(each.size for each in node.inputs) + _TERM * terms
    return total


def first_uses(graph: Graph) -> dict[Node, int]:
    """The weights that some output depends on, each with the number of the node that reads it."""
    found: dict[Node, int] = {}
    for node in graph.nodes:
        for each in node.inputs:
            if each.op == "weight":
                found.setdefault(each, node.number)
    return found


def stays_factored(leaf: Node, consumers: Mapping[Node, list[Node]]) -> bool:
    """Whether all that is computed from a matrix alone, at its size, is sums and products of it."""

    def is_as_large(node: Node) -> bool:
        return node.kind is Kind.WEIGHTS and node.size >= lowrank.LARGE

    if leaf.size < lowrank.LARGE or leaf.dtype.kind == "c":
        return False
    uses = [use for use in descendants(leaf, consumers, is_as_large) if use.kind is Kind.WEIGHTS]
    return all(use.op in kernels.FACTORED or use.op in kernels.LAYOUT for use in uses)
