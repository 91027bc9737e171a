"""Whether what holds for a block holds for its repeats too, so that they need no check."""

from __future__ import annotations

from collections.abc import Hashable

import numpy as np

from bridge._check.cuts import Cuts
from bridge._check.findings import LayerError
from bridge._check.subject import Subject
from bridge._graph.addresses import moved_addresses
from bridge._graph.evaluate import Run
from bridge._graph.nodes import Kind, Node, only_moves
from bridge._graph.shortening import Repeat, Shortened
from bridge._plan import steps as recipes
from bridge._plan.addresses import Addresses, origin_of
from bridge._plan.factored import Part
from bridge._plan.infer import FOLLOWED, addresses_of, members_of
from bridge._plan.plan import entries_of
from bridge._plan.steps import Steps


class _Unlike(Exception):
    pass


class _Places:
    """Where in the source's arrays the plan has each view of either model's weights."""

    def __init__(self, subject: Subject) -> None:
        assert subject.plan is not None
        self._steps, self._theirs = (
            entries_of(subject.plan).steps,
            set(subject.graphs[0].weights.values()),
        )
        self._members = {path: members_of(steps) for path, steps in self._steps.items()}
        self._shapes = {path: leaf.shape for path, leaf in subject.graphs[0].weights.items()}
        self._carried = {path for s in self._steps.values() for path in recipes.sources_of(s)}
        required = (
            path for s, _ in entries_of(subject.plan).requirements for path in recipes.sources_of(s)
        )
        self._carried.difference_update(required)
        self._found: dict[Node, Addresses] = {}

    def of(self, node: Node) -> Addresses:
        if node not in self._found:
            self._found[node] = self._new(node)
        return self._found[node]

    def _new(self, node: Node) -> Addresses:
        indices = node.inputs[len(node.moved) :]
        if node.op == "cast":
            return self.of(node.inputs[0])
        if node.op == "slice" and (member := self._member(node)) is not None:
            return self._followed(member).reshape(node.shape)
        if node.moved and all(each.kind is Kind.CONSTANT for each in indices):
            return moved_addresses(
                node, list(map(self.of, node.moved)), list(map(Run().value, indices))
            )
        if node.op != "weight":
            raise _Unlike
        path = node.params["path"]
        steps = [{"op": "source", "path": path}] if node in self._theirs else self._steps.get(path)
        return self._followed(steps)

    def _member(self, node: Node) -> Steps | None:
        """The recipe of one layer of a stacked array, which spares following all the others'."""
        (stack,) = node.inputs
        if stack.op != "weight" or stack in self._theirs or node.shape != (1, *stack.shape[1:]):
            return None
        members = self._members.get(stack.params["path"])
        return members[node.params["start_indices"][0]] if members else None

    def _followed(self, steps: Steps | None) -> Addresses:
        # An array that counts with its own values may hold others in each block.
        if steps is None or not self._carried.issuperset(recipes.sources_of(steps)):
            raise _Unlike
        if any(step["op"] not in FOLLOWED for step in recipes.walk(steps)):
            raise _Unlike
        return addresses_of(steps, self._shapes)


def is_plan_repeated(subject: Subject, short: Shortened) -> bool:
    """Whether one renaming of the source's weights takes both kept blocks to each dropped pair."""
    places = _Places(subject)
    try:
        for pair in short.repeats:
            for blocks in zip(pair[0].dropped, pair[1].dropped, strict=True):
                renamed: dict[Hashable, tuple[Hashable, int]] = {}
                for repeat, block in zip(pair, blocks, strict=True):
                    for ours, theirs in _entries(repeat, block):
                        _rename(places.of(ours), places.of(theirs), renamed)
    except _Unlike:
        return False
    return True


def _entries(repeat: Repeat, block: list[Node]) -> set[tuple[Node, Node]]:
    """The arrays, and the slices of arrays, that the two blocks read in the same place."""
    found, seen = set(), set()
    pending = list(zip(repeat.kept, block, strict=True))
    while pending:
        ours, theirs = pending.pop()
        for pair in zip(ours.inputs, theirs.inputs, strict=True):
            if pair[0].kind is not Kind.WEIGHTS or pair in seen:
                continue
            seen.add(pair)
            if pair[0].op not in ("weight", "slice"):
                pending.append(pair)
            elif pair[0].is_float or pair[0] is not pair[1]:
                found.add(pair)
    return found


def _rename(
    ours: Addresses, theirs: Addresses, renamed: dict[Hashable, tuple[Hashable, int]]
) -> None:
    if len(ours.parts) != len(theirs.parts):
        raise _Unlike
    for a, b in zip(ours.parts, theirs.parts, strict=True):
        here, there = origin_of(a), origin_of(b)
        new = there.name, _shift(a, b)
        is_alike = here.scale == there.scale and here.offset == there.offset
        if not is_alike or (here.name is None) != (there.name is None):
            raise _Unlike
        if here.name is not None and renamed.setdefault(here.name, new) != new:
            raise _Unlike


def _shift(a: Part, b: Part) -> int:
    """How far the second part's positions are from the first's, if that is one number."""
    total = sum(f.item() for f in b.factors if f.size == 1) - sum(
        f.item() for f in a.factors if f.size == 1
    )
    ours, theirs = (
        sorted((f for f in part.factors if f.size > 1), key=np.shape) for part in (a, b)
    )
    if list(map(np.shape, ours)) != list(map(np.shape, theirs)):
        raise _Unlike
    for x, y in zip(ours, theirs, strict=True):
        if np.array_equal(x, y):
            continue
        gaps = (y - x)[x >= 0]
        if not np.array_equal(x >= 0, y >= 0) or gaps.min() != gaps.max():
            raise _Unlike
        total += int(gaps[0])
    return int(total)


def are_joined_alike(cuts: Cuts, short: Shortened) -> bool:
    """Whether the models share what enters each kept block and what leaves it, in the same way."""

    def behind(node: Node, is_cut: set[Node]) -> tuple[Node, int]:
        node, steps = short.nodes.get(node, node), 0
        while node not in is_cut and only_moves(node):
            node, steps = node.inputs[0], steps + 1
        return node, steps

    def joins(theirs: list[Node], ours: list[Node]) -> list[Hashable] | None:
        sources = [behind(node, set(cuts.sources)) for node in theirs]
        found: list[Hashable] = []
        for node, steps in (behind(each, set(cuts.inner)) for each in ours):
            cut = cuts.inner.get(node)
            twins = [(i, n) for i, (x, n) in enumerate(sources) if cut and x is cut.source]
            if cut is None or not twins or cut.layout.order is not None:
                return None
            found.append((twins[0], steps, cut.layout.grid, cut.layout.axes))
        return found if len(theirs) == len(ours) else None

    return all(
        (before := joins(source.before, target.before)) is not None
        and before == joins(source.after, target.after)
        for source, target in short.repeats
    )


def with_repeats(layers: tuple[LayerError, ...], short: Shortened) -> tuple[LayerError, ...]:
    """A layer of a kept block stands for the same layer of each block that was left out."""
    is_dropped = {x for pair in short.repeats for each in pair for b in each.dropped for x in b}
    whole = {new: old for old, new in short.nodes.items() if old not in is_dropped}
    found = [
        LayerError(whole.get(target, target), source and whole.get(source, source), error)
        for target, source, error in layers
    ]
    for source, target in short.repeats:
        kept = [layer for layer in found if layer.target in set(target.kept)]
        for theirs, ours in zip(source.dropped, target.dropped, strict=True):
            twins = dict(zip(source.kept + target.kept, theirs + ours, strict=True))
            found += [LayerError(twins[t], s and twins.get(s, s), error) for t, s, error in kept]
    return tuple(sorted(found, key=lambda layer: layer.target.number))
