"""Moving a low-rank term from the activations to the weights: `x @ (w + a @ b)`."""

from __future__ import annotations

import dataclasses
import itertools
from collections.abc import Iterator, Mapping
from typing import NamedTuple

from bridge._graph.axes import dot_axes
from bridge._graph.nodes import Graph, Kind, Node, constant, consumers_in, scalar_of
from bridge._match.plain import rewritten

Letters = tuple[int, ...]  # A name for each axis, as in `einsum`.


class _Factor(NamedTuple):
    node: Node
    letters: Letters


class _Term(NamedTuple):
    """`scale` times the product of an activation with some weights."""

    input: _Factor
    weights: tuple[_Factor, ...]
    scale: float = 1.0
    products: tuple[Node, ...] = ()


def _terms(node: Node, letters: Letters, fresh: Iterator[int]) -> Iterator[_Term]:
    """Each way to read a node as an earlier value times weights, the shortest first."""
    yield _Term(_Factor(node, letters), ())
    numbers = [scalar_of(each) for each in node.inputs]
    if node.op == "transpose":
        inner = dict(zip(node.params["permutation"], letters, strict=True))
        yield from _terms(node.inputs[0], tuple(inner[i] for i in sorted(inner)), fresh)
    elif node.op in ("mul", "div") and (numbers[1] or (numbers[0] and node.op == "mul")):
        number = numbers[1] or numbers[0] or 1.0
        for term in _terms(node.inputs[not numbers[1]], letters, fresh):
            yield term._replace(scale=term.scale * (number if node.op == "mul" else 1 / number))
    elif node.op == "dot_general" and node.is_layer:
        axes = [dot_axes(node.params, i, len(node.inputs[i].shape)) for i in (0, 1)]
        batch, summed = letters[: len(axes[0][0])], [next(fresh) for _ in axes[0][2]]
        free, named = iter(letters[len(batch) :]), []
        for own in axes:
            names = zip(
                itertools.chain(*own), [*batch, *(next(free) for _ in own[1]), *summed], strict=True
            )
            named.append(tuple(letter for _, letter in sorted(names)))
        side = int(node.inputs[1].kind is Kind.WEIGHTS)
        factor = _Factor(node.inputs[side], named[side])
        for term in _terms(node.inputs[1 - side], named[1 - side], fresh):
            if len(term.weights) < 2:
                yield term._replace(
                    weights=(*term.weights, factor), products=(*term.products, node)
                )


def _delta(plain: _Term, low: _Term) -> Node | None:
    """What the low-rank term adds to the plain one's matrix, if both read their input alike."""
    (matrix,), (a, b) = plain.weights, low.weights
    renamed = dict(zip(low.input.letters, plain.input.letters, strict=True))
    first, second = (tuple(renamed.get(letter, letter) for letter in x.letters) for x in (a, b))
    shared = [letter for letter in first if letter in second]
    batch = [letter for letter in shared if letter in matrix.letters]
    result = [*batch, *(letter for letter in (*first, *second) if letter not in shared)]
    kept = set(low.input.letters) & set(plain.input.letters)
    if sorted(result) != sorted(matrix.letters) or any(renamed[x] != x for x in kept):
        return None

    def paired(letters: list[int]) -> tuple[Letters, Letters]:
        return tuple(map(first.index, letters)), tuple(map(second.index, letters))

    like, sizes = matrix.node, dict(zip(matrix.letters, matrix.node.shape, strict=True))
    numbers = paired([letter for letter in shared if letter not in batch]), paired(batch)
    shape = tuple(sizes[letter] for letter in result)
    node = Node("dot_general", (a.node, b.node), {"dimension_numbers": numbers}, shape, like.dtype)
    order = {"permutation": tuple(map(result.index, matrix.letters))}
    node = Node("transpose", (node,), order, like.shape, like.dtype)
    if low.scale == plain.scale:
        return node
    return Node("mul", (node, constant(low.scale / plain.scale)), {}, like.shape, like.dtype)


def _summands(node: Node, consumers: Mapping[Node, list[Node]]) -> list[Node]:
    """The terms of a sum that nothing else uses, through the sums among them."""
    own = [x for x in node.inputs if len(consumers[x]) == 1 and x.shape == node.shape]
    return [each for x in own for each in (_summands(x, consumers) if x.op == "add" else [x])]


def folded(graph: Graph) -> Graph | None:
    """`None` if the graph has no low-rank term on its activations."""
    nodes = graph.nodes
    consumers, fresh = consumers_in(nodes), itertools.count()
    deltas: dict[Node, list[Node]] = {}
    dropped: set[Node] = set()
    for node in (node for node in nodes if node.op == "add" and node.kind is Kind.ACTIVATION):
        letters = tuple(next(fresh) for _ in node.shape)
        terms = [
            (x, term) for x in _summands(node, consumers) for term in _terms(x, letters, fresh)
        ]
        for (_, plain), (summand, low) in itertools.product(terms, terms):
            if (
                (len(plain.weights), len(low.weights)) == (1, 2)
                and plain.input.node is low.input.node
                and summand not in dropped
                and len(consumers[plain.products[0]]) == 1
                and (delta := _delta(plain, low)) is not None
            ):
                deltas.setdefault(plain.products[0], []).append(delta)
                dropped.add(summand)
    if not dropped:
        return None
    made: dict[Node, Node] = {}

    def copied(node: Node) -> Node:
        if node not in made and node.inputs:
            made[node] = dataclasses.replace(node, inputs=tuple(map(copied, node.inputs)))
        return made.get(node, node)

    def rule(node: Node, inputs: tuple[Node, ...]) -> Node | None:
        if node.op == "add" and not dropped.isdisjoint(node.inputs):
            kept = [new for old, new in zip(node.inputs, inputs, strict=True) if old not in dropped]
            if len(kept) == 1 and kept[0].shape == node.shape:
                return kept[0]
            zeros = [constant(0.0, node.dtype)] * (2 - len(kept))
            return dataclasses.replace(node, inputs=(*kept, *zeros))
        if node not in deltas:
            return None
        operands, side = list(inputs), int(node.inputs[1].kind is Kind.WEIGHTS)
        for delta in deltas[node]:
            matrix = operands[side]
            operands[side] = Node("add", (matrix, copied(delta)), {}, matrix.shape, matrix.dtype)
        return dataclasses.replace(node, inputs=tuple(operands))

    return rewritten(graph, rule)
