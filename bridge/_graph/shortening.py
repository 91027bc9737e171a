"""Two graphs with the same repeats left out of both, so that work on a block is done once."""

from __future__ import annotations

from collections.abc import Hashable, Iterator
from typing import NamedTuple

from bridge._graph.blocks import Block, Sequenced
from bridge._graph.nodes import Graph, Kind, Node, work_of

# In nanoseconds of evaluation. Less is not worth leaving out.
_WORTH_DROPPING = 1.5e7


class Repeat(NamedTuple):
    """In one graph: blocks that were left out, and the equal one after them that stays.

    Attributes:
        kept: That one's activations, as the whole graph has them; likewise each of `dropped`.
        before: What the block before it hands on; `after` has the same values of its own.
    """

    kept: list[Node]
    dropped: list[list[Node]]
    before: list[Node]
    after: list[Node]

    def twins(self, block: list[Node]) -> dict[Node, Node]:
        """For each node of the kept block and of its weights, the same one of a dropped block."""
        found = dict(zip(self.kept, block, strict=True))
        pending = list(found.items())
        while pending:
            ours, theirs = pending.pop()
            for a, b in zip(ours.inputs, theirs.inputs, strict=True):
                if a.kind is Kind.WEIGHTS and a not in found:
                    found[a] = b
                    pending.append((a, b))
        return found


class Shortened(NamedTuple):
    """Each tuple is the source's, then the target's.

    Attributes:
        nodes: The node of these graphs for each of the whole graphs' that is not in them.
    """

    graphs: tuple[Graph, Graph]
    repeats: list[tuple[Repeat, Repeat]]
    nodes: dict[Node, Node]


def _marks(side: Sequenced) -> list[Hashable]:
    """For each position, how much of the weights comes before it."""
    found: list[Hashable] = []
    matrices = others = 0
    for node in side.nodes:
        found.append((matrices, others))
        if side.weights.isdisjoint(node.inputs):
            continue
        if node.is_layer:
            matrix = next(each for each in node.inputs if each in side.weights)
            matrices, others = matrices + matrix.size, 0
        else:
            others += 1
    return [*found, (matrices, others)]


def _chains(sides: tuple[Sequenced, Sequenced]) -> Iterator[list[tuple[Block, Block]]]:
    """Blocks in a row that hold the same part of the weights in both graphs, the longest first."""
    marks = [_marks(side) for side in sides]
    spans: list[dict[Hashable, Block]] = [{}, {}]
    for side, mark, found in zip(sides, marks, spans, strict=True):
        for block in side.blocks():
            found[mark[block.start], mark[block.start + block.length]] = block
    pairs = {(block, spans[1][span]) for span, block in spans[0].items() if span in spans[1]}

    def moved(pair: tuple[Block, Block], step: int) -> tuple[Block, Block]:
        a, b = (Block(start + step * length, length) for start, length in pair)
        return a, b

    chains = []
    for pair in sorted(pair for pair in pairs if moved(pair, -1) not in pairs):
        chains.append([pair])
        while moved(chains[-1][-1], 1) in pairs:
            chains[-1].append(moved(chains[-1][-1], 1))
    yield from sorted(chains, key=lambda chain: -(len(chain) - 1) * chain[0][0].length)


def shortened(graphs: tuple[Graph, Graph]) -> Shortened | None:
    """Of each run of equal blocks, the first and the last stay. `None` if that saves little."""
    sides = Sequenced(graphs[0]), Sequenced(graphs[1])
    taken: tuple[set[Node], set[Node]] = set(), set()
    dropped: tuple[list[Block], list[Block]] = [], []
    repeats = []
    for _, *middle in _chains(sides):
        runs = [[pair[i] for pair in middle] for i in (0, 1)]
        if not middle or not all(map(_can_drop, sides, runs, taken)):
            continue
        a, b = map(_repeat, sides, runs)
        repeats.append((a, b))
        for side, run, used, blocks in zip(sides, runs, taken, dropped, strict=True):
            start, length = run[0]
            used.update(side.nodes[start - length : start + (len(run) + 1) * length])
            blocks += run
    saved = sum(work_of(block) for pair in repeats for each in pair for block in each.dropped)
    if saved < _WORTH_DROPPING:
        return None
    (source, theirs), (target, ours) = map(Sequenced.without, sides, dropped)
    return Shortened((source, target), repeats, theirs | ours)


def _can_drop(side: Sequenced, run: list[Block], taken: set[Node]) -> bool:
    start, length = run[0]
    is_free = taken.isdisjoint(side.nodes[start - length : start + (len(run) + 1) * length])
    return is_free and all(map(side.is_closed, [Block(start - length, length), *run]))


def _repeat(side: Sequenced, run: list[Block]) -> Repeat:
    last = Block(run[-1].start + run[-1].length, run[-1].length)
    before, kept = side.carried(last), side.inside(last)
    earlier = side.inside(run[-1])
    after = [kept[earlier.index(node)] for node in before]
    return Repeat(kept, list(map(side.inside, run)), before, after)
