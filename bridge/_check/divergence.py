"""Where two graphs part, at a point where their outputs differ."""

from __future__ import annotations

from collections.abc import Collection, Sequence

from bridge._check.cuts import Cuts
from bridge._check.findings import Difference, LayerError, Stretch
from bridge._graph.nodes import Kind, Node, ancestors, consumers_in, descendants, in_order, unmoved


def first_difference(cuts: Cuts, error: float) -> Difference:
    """From the last shared values to the first layer, or output, that the other model lacks."""
    pair = cuts.pair
    # The outputs first: state that differs after them is only a consequence.
    wrong = [cut for cut in cuts.ends if cut.error > max(1e-9, min(error, 1) / 1e3)]
    state = {ends[1]: path for path, ends in pair.state.items()}
    wrong = [cut for cut in wrong if cut.target not in state] or wrong[:1]
    paired = {node for cut in cuts.ends for node in cut[:2]}
    ends = [
        [cut[side] for cut in wrong]
        or [
            n
            for n in (*graph.outputs.values(), *(e[side] for e in pair.state.values()))
            if n not in paired
        ]
        or list(graph.outputs.values())
        for side, graph in enumerate(pair.graphs)
    ]
    ours = _stretches(ends[1], cuts.links)[0]
    twins = [cuts.links[node][0] for node in ours.start]

    def distance(stretch: Stretch) -> int:
        """How many of the target's latest shared values this one does not start from."""
        return next(
            (i for i, twin in enumerate(reversed(twins)) if twin in stretch.start), len(twins)
        )

    theirs = min(_stretches(ends[0], cuts.sources), key=distance)
    return Difference(theirs, ours, pair, cuts.point, error, True, cuts.run, state.get(ends[1][0]))


def _stretches(ends: Sequence[Node], shared: Collection[Node]) -> list[Stretch]:
    """One for each layer or end that has no equal, but comes after none such."""
    region = [n for n in ancestors(ends, shared.__contains__) if n not in shared]
    later: set[Node] = set()
    found = []
    for node in region:
        if not later.isdisjoint(node.inputs):
            later.add(node)
        elif node.is_layer or node in ends:
            later.add(node)
            nodes = ancestors([node], shared.__contains__)
            start = tuple(each for each in nodes if each in shared)
            found.append(Stretch(tuple(each for each in nodes if each not in shared), start))
    return found


def layer_errors(cuts: Cuts, difference: Difference | None) -> tuple[LayerError, ...]:
    """Each matrix at its first use. From a difference on, the error is that of the outputs."""
    nodes = cuts.pair.nodes[1]
    consumers = consumers_in(nodes)
    failing: set[Node] = set()
    if difference is not None:
        failing = {n for n in difference.target.nodes if Kind.DATA in n.kind} or set(
            difference.target.start[-1:]
        )
        for node in nodes:
            if not failing.isdisjoint(node.inputs) and node.op != "input":
                failing.update(
                    [node] if any(x in failing and x.op != "input" for x in node.inputs) else []
                )
    found: dict[Node, LayerError] = {}
    for node in (node for node in nodes if node.is_layer):
        matrix = next(each for each in node.inputs if each.kind is Kind.WEIGHTS)
        if node in failing and difference is not None:
            if matrix not in found or found[matrix].source is not None:
                found[matrix] = LayerError(node, None, difference.error)
        elif matrix not in found:
            after = (
                [node]
                if node in cuts.inner
                else descendants(node, consumers, lambda n: n not in cuts.inner)
            )
            if cut := next((cuts.inner[each] for each in after if each in cuts.inner), None):
                found[matrix] = LayerError(node, _layer_before(cut.source), cut.error)
    return tuple(sorted(found.values(), key=lambda layer: layer.target.number))


def _layer_before(node: Node) -> Node:
    layers = (
        [each for each in ancestors([node], lambda n: n.is_layer) if each.is_layer]
        if not node.is_layer
        else []
    )
    return in_order(layers)[-1] if layers else unmoved(node)
