"""Checkpoints: the target's values that should be the source's too, once all before is filled."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from bridge._graph import outputs
from bridge._graph.nodes import Node
from bridge._match.features import Overlap, Profile, overlaps, whole_overlap
from bridge._match.layers import Layer
from bridge._match.products import Location
from bridge._match.side import Side
from bridge._match.slots import Site
from bridge._match.state import Models, State

# A matrix that is used at every step of a loop is checked at this many.
_CHECKED_USES = 3
# How many of the source's latest products stay candidates after all their weights have a place.
_RECENT = 8
# With more features than this, parts of an input are looked for only if the whole is not found.
_WIDE = 256


class Checkpoint(NamedTuple):
    """The input of a product with weights, or an output."""

    node: Node
    layer: Layer | None = None
    site: Site | None = None
    output: str | None = None


class Reading(NamedTuple):
    """How far a checkpoint's value is from the source's nearest, and where that is read."""

    error: float
    located: dict[Site, Location]


def checkpoints_of(side: Side) -> list[Checkpoint]:
    found = [
        Checkpoint(layer.input, layer, site)
        for layer, site in side.layers
        if site is None or layer in site.layers[:_CHECKED_USES]
    ]
    return found + [Checkpoint(node, output=name) for name, node in side.graph.outputs.items()]


class Checker:
    """Compares checkpoints with the source's values.

    Attributes:
        saw_non_finite: Whether the source gave something other than numbers.
    """

    def __init__(self, models: Models, transposed: bool) -> None:
        self._models, self._transposed = models, transposed
        self._theirs = [point for point in checkpoints_of(models.source) if point.layer]
        self._rivals: tuple[int, list[Checkpoint]] = -1, []
        self._profiles: dict[Hashable, tuple[list[np.ndarray], Profile | None]] = {}
        self.saw_non_finite = False

    def rivals(self, point: Checkpoint, state: State) -> list[Checkpoint]:
        """The source's values that `point` could be: all products before them have a place."""
        source, unused = self._models.source, self._models.unused
        if point.layer is None:
            theirs = source.graph.outputs
            names = outputs.counterparts(
                point.output or "", self._models.target.graph.outputs, theirs
            )
            ends = [Checkpoint(theirs[name], output=name) for name in names]
            return [p for p in ends if not unused(source.upstream[p.node] & source.units, state)]
        if self._rivals[0] != state.used & source.units:
            waiting = unused(source.units, state)
            ready = [p for p in self._theirs if not source.upstream[p.node] & waiting]
            self._rivals = state.used & source.units, ready
        ready = self._rivals[1]
        location = state.located.get(point.site) if point.site else None
        twins = location.rows if location else ()

        def is_open(other: Checkpoint) -> bool:
            assert other.layer is not None
            if other.site is None:
                return bool(source.upstream[other.layer.matrix] & ~state.used)
            is_shared = len(other.site.layers) > 1
            return (
                is_shared or other.site in twins or bool(source.in_slot[other.site] & ~state.used)
            )

        return [*filter(is_open, ready[:-_RECENT]), *ready[-_RECENT:]]

    def read(self, point: Checkpoint, state: State, tolerance: float) -> Reading:
        source = self._models.source
        rivals = [
            other
            for other in self.rivals(point, state)
            if not self._models.unused(source.upstream[other.node], state)
        ]
        theirs, ours = self._models.at(state)
        if point.layer is not None:
            if max(point.node.shape) > _WIDE:
                whole = self._locate(point, rivals, tolerance, whole_overlap)
                if whole.error <= tolerance:
                    return whole
            return self._locate(point, rivals, tolerance, overlaps)
        values = [outputs.as_numbers(theirs.value(other.node)) for other in rivals]
        self.saw_non_finite |= any(bool(np.isnan(value).any()) for value in values)
        errors = (
            outputs.best_layout(ours.value(point.node), value, self._transposed)[1]
            for value in values
            if not (value.size and np.isnan(value).all())
        )
        return Reading(min(errors, default=np.inf), {})

    def _profile(self, side: int, layers: Sequence[Layer], as_patches: bool) -> Profile | None:
        """Of all these uses together. It is kept for as long as their inputs stay the same."""
        first = layers[0]
        values = [self._models.values[side].value(layer.input) for layer in layers]
        geometry = first.use.params.get("dimension_numbers"), first.side, first.spare
        key = first.input, len(layers), first.use if as_patches else geometry
        old = self._profiles.get(key)
        if old is None or any(a is not b for a, b in zip(old[0], values, strict=True)):
            parts = [
                layer.patches(np.asarray(value)) if as_patches else layer.features(value)
                for layer, value in zip(layers, values, strict=True)
            ]
            whole = [part for part in parts if part is not None]
            profile = Profile(np.concatenate(whole)) if whole else None
            self.saw_non_finite |= side == 0 and profile is not None and not profile.is_finite
            self._profiles[key] = old = values, profile
        return old[1]

    def _pairs(
        self, point: Checkpoint, other: Checkpoint
    ) -> Iterator[tuple[bool, bool, Profile, Profile]]:
        """Whether each side's profile is of patches, and the two, in each way that can match."""
        assert point.layer is not None and other.layer is not None
        uses = [([point.layer], [other.layer])]
        if point.site and other.site and len(point.site.layers) != len(other.site.layers):
            uses.append((point.site.layers, other.site.layers))  # One runs all steps at once.
        windows = point.layer.window, other.layer.window
        forms = [(False, False)]
        if min(windows) == 1 < max(windows):
            forms.append((windows[0] > 1, windows[1] > 1))
        for ours, theirs in uses:
            for a, b in forms:
                here, there = self._profile(1, ours, a), self._profile(0, theirs, b)
                if here is not None and there is not None:
                    yield a, b, here, there

    def _locate(
        self,
        point: Checkpoint,
        rivals: list[Checkpoint],
        tolerance: float,
        compare: Callable[[Profile, Profile, float], list[Overlap]],
    ) -> Reading:
        layer = point.layer
        assert layer is not None
        plain = self._profile(1, [layer], False)
        assert plain is not None
        if self._models.target.upstream[point.node] and not plain.live.any():
            # Wrong weights before a ReLU can silence it, and that confirms nothing.
            profiles = (self._profile(0, [other.layer], False) for other in rivals if other.layer)
            if all(profile is None or profile.live.any() for profile in profiles):
                return Reading(np.inf, {})
        # Features that are zero here, as a first recurrent state is, need no counterpart.
        errors = {False: np.where(plain.live, np.inf, 0.0)}
        rows: dict[Site, list[tuple[np.ndarray, np.ndarray]]] = defaultdict(list)
        known: dict[tuple[Profile, Profile], list[Overlap]] = {}
        for other in rivals:
            assert other.layer is not None
            for as_patches, their_patches, ours, theirs in self._pairs(point, other):
                if (ours, theirs) not in known:
                    known[ours, theirs] = compare(ours, theirs, tolerance)
                if not (found := known[ours, theirs]):
                    continue
                worst = errors.setdefault(as_patches, np.where(ours.live, np.inf, 0.0))
                for each in found:
                    worst[each.ours] = np.minimum(worst[each.ours], each.error)
                windows = (
                    1 if as_patches else layer.window,
                    1 if their_patches else other.layer.window,
                )
                if other.site is None or windows[0] != windows[1] or other.site in rows:
                    continue
                is_grouped = max(layer.groups, other.layer.groups) > 1
                cells = np.arange(windows[0])[:, None]
                rows[other.site] = [
                    ((cells * len(ours) + a).ravel(), (cells * len(theirs) + b).ravel())
                    for a, b, _ in (() if is_grouped else found)
                ]
        error = min(float(each.max(initial=0)) for each in errors.values())
        is_first = point.site is not None and layer == point.site.layers[0]
        return Reading(error, {point.site: Location(rows)} if point.site and is_first else {})
