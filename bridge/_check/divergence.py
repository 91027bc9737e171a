"""Where two graphs part, at a point where their outputs differ."""

from __future__ import annotations

from collections.abc import Collection, Sequence

from bridge._check.cuts import Cuts
from bridge._check.findings import Difference, LayerError, Stretch
from bridge._graph.nodes import Kind, Node, ancestors, consumers_in, descendants


def first_difference(cuts: Cuts, error: float) -> Difference:
    """From the last shared values to the first layer, or output, that the other model lacks."""
    pair = cuts.pair
    state = {ends[1]: path for path, ends in pair.state.items()}
    wrong = [cut for cut in cuts.ends if cut.error > max(1e-9, min(error, 1) / 1e3)]
    # The outputs first: state that differs after them is only a consequence.
    wrong = [cut for cut in wrong if cut.target not in state] or wrong[:1]
    ends = (
        [cut.source for cut in wrong] or _unpaired(cuts, 0),
        [cut.target for cut in wrong] or _unpaired(cuts, 1),
    )
    ours = _stretches(ends[1], cuts.links)[0]
    twins = [cuts.links[node][0] for node in ours.start]

    def distance(stretch: Stretch) -> int:
        """How many of the target's latest shared values this one does not start from."""
        return next(
            (i for i, twin in enumerate(reversed(twins)) if twin in stretch.start), len(twins)
        )

    theirs = min(_stretches(ends[0], cuts.sources), key=distance)
    return Difference(
        theirs, ours, pair, cuts.twins, cuts.point, error, True, cuts.run, state.get(ends[1][0])
    )


def _unpaired(cuts: Cuts, side: int) -> list[Node]:
    """The outputs and state that have no counterpart; else all the outputs."""
    outputs = list(cuts.pair.graphs[side].outputs.values())
    paired = {node for cut in cuts.ends for node in (cut.source, cut.target)}
    ends = [*outputs, *(nodes[side] for nodes in cuts.pair.state.values())]
    return [node for node in ends if node not in paired] or outputs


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
    consumers, failing = consumers_in(nodes), _affected(difference, nodes)
    found: dict[Node, LayerError] = {}
    for node in (node for node in nodes if node.is_layer):
        matrix = next(each for each in node.inputs if each.kind is Kind.WEIGHTS)
        if difference is not None and node in failing:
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
    layers = sorted(found.values(), key=lambda layer: layer.target.number)
    if difference is not None and all(layer.source is not None for layer in layers):
        layers.append(LayerError(difference.target.nodes[-1], None, difference.error))
    return tuple(layers)


def _affected(difference: Difference | None, nodes: Sequence[Node]) -> set[Node]:
    """The end of the target's stretch, and all that is computed from it."""
    found = set(difference.target.nodes[-1:] if difference else ())
    for node in nodes:
        if not found.isdisjoint(node.inputs):
            found.add(node)
    return found


def _layer_before(node: Node) -> Node:
    layers = [each for each in ancestors([node], lambda n: n.is_layer) if each.is_layer]
    return layers[-1] if layers else node
