"""One of the two models in a port, with all that the search needs to know of its structure."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Collection, Hashable, Iterator

from bridge._graph.nodes import Graph, Kind, Node, in_order
from bridge._match.layers import Layer, is_product
from bridge._match.slots import Site, Slot, Slots
from bridge._match.units import Piece, Unit, Vector, find_pieces
from bridge._match.views import Views

# How many operations tell one piece's future from another's.
_FUTURE = 12
_MERGES = ("add", "concatenate", "stack", "select_n", "scatter", "scatter-add")


def bits(mask: int) -> Iterator[int]:
    while mask:
        lowest = mask & -mask
        yield lowest.bit_length() - 1
        mask ^= lowest


class Side:
    """A graph, cut into pieces. A set of pieces is an integer, with one bit for each.

    The graph may lack some repeats of the `whole` one, whose views it still knows.

    Attributes:
        units: The set of the pieces that are units.
        owners: The unit of each bias.
        in_slot: The pieces in each slot.
        upstream: The pieces that each node depends on.
        depth: The most products with weights on any way to each node.
        layers: Each product with weights, in order, with its site if it has one.
        kinds: Equal for two pieces that have the same place in two blocks.
        siblings: For each piece, those that stand beside it and fare alike, as heads do.
    """

    def __init__(
        self, graph: Graph, whole: Graph, parameters: Collection[Hashable], summed: bool
    ) -> None:
        self.graph, self._parameters = graph, parameters
        outputs = list(graph.outputs.values())
        self.nodes = list(graph.nodes)
        weights = (n for n in whole.nodes if n.kind is Kind.WEIGHTS)
        self.views = Views(in_order({*self.nodes, *weights}))
        found = Slots(self.views, self.nodes, outputs)
        self.slots: list[Slot] = [*found.sites, *found.arrays]
        biases = list(filter(self.is_parameter, found.arrays))
        self.pieces = find_pieces(self.views, found, biases, set(outputs), summed)
        self.number = {piece: i for i, piece in enumerate(self.pieces)}
        self.units = sum(1 << i for i, piece in enumerate(self.pieces) if isinstance(piece, Unit))
        self.owners: dict[Piece, int] = {
            bias: 1 << i
            for i, piece in enumerate(self.pieces)
            for _, bias in (piece.biases if isinstance(piece, Unit) else ())
        }
        self.in_slot: dict[Slot, int] = defaultdict(int)
        self.upstream: dict[Node, int] = defaultdict(int)
        self.depth: dict[Node, int] = {}
        for i, piece in enumerate(self.pieces):
            for slot in piece.slots:
                self.in_slot[slot] |= 1 << i
            for node in piece.nodes:
                self.upstream[node] |= 1 << i
        for node in self.nodes:
            for each in node.inputs:
                self.upstream[node] |= self.upstream[each]
            self.depth[node] = max((self.depth[x] for x in node.inputs), default=0) + node.is_layer
        sites = {layer.use: (layer, site) for site in found.sites for layer in site.layers}
        self._sites = {use: site for use, (_, site) in sites.items()}
        self.layers: list[tuple[Layer, Site | None]] = [
            each for use in self.nodes for each in ([sites[use]] if use in sites else _other(use))
        ]
        futures = {piece: self._future(piece) for piece in self.pieces}
        self.kinds = {piece: (future, _start(piece)) for piece, future in futures.items()}
        beside: dict[Hashable, list[Piece]] = defaultdict(list)
        self.siblings: dict[Piece, list[Piece]] = {}
        for piece, future in futures.items():
            self.siblings[piece] = beside[future, self.depth.get(piece.anchor)]
            self.siblings[piece].append(piece)

    def is_parameter(self, slot: Slot) -> bool:
        return all(path in self._parameters or not isinstance(path, str) for path in slot.paths)

    def mask(self, pieces: Collection[Piece]) -> int:
        return sum(1 << self.number[piece] for piece in set(pieces))

    def units_before(self, piece: Piece) -> int:
        """The set of the units of the latest layer that leads to a piece."""
        node = piece.anchor
        while node.inputs and not node.is_layer:
            node = max(node.inputs, key=lambda each: (self.depth.get(each, 0), each.kind))
        return self.in_slot[self._sites[node]] if node in self._sites else 0

    def _future(self, piece: Piece) -> Hashable:
        """Its shape, and the operations on it until it is merged with what stands beside it."""
        bit = 1 << self.number[piece]
        names: list[tuple[str, int]] = []
        node = piece.nodes[0]
        use = piece.ends[0].use if isinstance(piece, Unit) else None
        while len(names) < _FUTURE and (use := use or next(iter(self.views.consumers[node]), None)):
            strangers = (x for x in use.inputs if not self.upstream[x] & bit)
            if use.op in _MERGES and any(x.kind is Kind.ACTIVATION for x in strangers):
                break
            if not use.moved and use.op not in _MERGES:
                names.append((use.op, use.inputs.index(node)))
            node, use = use, None
        return (
            piece.shape,
            piece.role if isinstance(piece, Vector) else piece.fate[:1],
            tuple(names),
        )


def _start(piece: Piece) -> int:
    if isinstance(piece, Unit):
        return int(next(iter(piece.terms.values()))[0])
    return 0 if piece.positions is None else int(piece.positions[0])


def _other(use: Node) -> list[tuple[Layer, Site | None]]:
    """A product whose matrix is tied, or computed from weights."""
    sides = (0, 1) if use.op == "dot_general" else (1,)
    found = [i for i in sides if is_product(use) and use.inputs[i].kind is Kind.WEIGHTS]
    return [(Layer(use, i), None) for i in found if use.inputs[1 - i].kind is not Kind.CONSTANT]
