"""Where the same optimizer, with its state carried, will still train the target differently."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Iterator

import numpy as np

from bridge._core.errors import listing
from bridge._core.types import Shape
from bridge._plan.training.pairing import Part
from bridge._plan.training.probe import EXTREMES, Probe, Regime, Run, Unobservable, is_near
from bridge._plan.training.routes import Route, copies
from bridge._plan.training.trees import Words

# Above float32's rounding, also after Muon's iterations. A decay of 1e-4 is found apart.
_SAME = 2e-3
_MASK_REMEDY = "For the source's choice, make the mask with plan.apply_labels"


def of_the_plan(routes: dict[str, Route]) -> Iterator[str]:
    if scaled := [n for n, r in routes.items() if any(abs(scale) != 1 for scale in r.scales)]:
        yield f"The plan scales {listing(scaled)}, so one learning rate now means another step"
    if summed := [n for n, r in routes.items() if "add" in r.ops and len(r.sources) > 1]:
        yield f"{listing(summed)} is a sum of weights, and trains at another rate than they did"
    if untied := copies(routes):
        yield f"{listing(untied)} were one array in the source, and will now train apart"


def of_the_state(root: Part, routes: dict[str, Route]) -> Iterator[str]:
    """What is likely, going by the state's classes, when the optimizer cannot be run."""
    parts = list(root.walk())
    is_hidden = any(
        part.node.optax_class == "MaskedState" and not any(each.theirs for each in part.walk())
        for part in parts
    )
    reranked = [
        name
        for name, route in routes.items()
        if any(len(shape) != len(route.shape) for shape in route.sources.values())
    ]
    if is_hidden and reranked:
        yield (
            f"The optimizer has a mask, and {listing(reranked)} has another rank in the target. A "
            "mask that depends on shape, such as ndim > 1 for weight decay, picks other weights. "
            f"{_MASK_REMEDY}; optimizer= has it checked"
        )
    for part in parts:
        if part.owner is None and part.ours and _is_all_square(part, routes):
            yield (
                f"The optimizer's {part.name} is not one of Optax's, and is taken to hold a value "
                "for each weight. Give optimizer= to have that checked"
            )
        if part.owner == "MuonState":
            ours = (routes[name] for name in part.ours or () if name in routes)
            if names := [r.name for r in ours if any(s != r.shape for s in r.sources.values())]:
                yield f"Muon's step depends on a matrix's shape, and {listing(names)} has another"


def _is_all_square(part: Part, routes: dict[str, Route]) -> bool:
    """A preconditioner of a square matrix has the matrix's shape too."""
    ours = (routes[name] for name in part.ours or () if name in routes)
    matrices = [route for route in ours if len(route.shape) > 1]
    is_moved = any(not route.is_in_place for route in matrices)
    return is_moved and all(len(set(route.shape)) == 1 for route in matrices)


class Comparison:
    """Runs the optimizer with parameters laid out as the source had them, and as the target has.

    `sized` has the true shapes if the model is small enough, and `small` never.
    """

    def __init__(self, sized: Probe, small: Probe, routes: dict[str, Route]) -> None:
        self._sized, self._small = sized, small
        self._routes = {n: r for n, r in routes.items() if r.sources and n in small.shapes}
        self._rearranged = {
            name: route
            for name, route in self._routes.items()
            if route.is_whole and not route.is_in_place
        }

    def _as_source(self, name: str, value: np.ndarray) -> np.ndarray:
        route = self._rearranged[name]
        shape = route.sources[route.source]
        if route.axes is not None:
            long = [axis for axis in route.axes if axis is not None and shape[axis] != 1]
            value = np.flip(value, route.flipped).squeeze().transpose(np.argsort(long))
            sizes = iter(value.shape)
            return value.reshape([1 if n == 1 else next(sizes) for n in shape])
        if self._sized.is_shrunk:  # Only the rank can be kept.
            kept = [*value.shape, *[1] * len(shape)][: len(shape) - 1]
            return value.reshape([*kept, -1])
        return value.reshape(shape)

    @functools.cached_property
    def _in_source_layout(self) -> Run:
        return self._laid_out_as_source(self._sized)

    def _laid_out_as_source(self, probe: Probe) -> Run:
        def edit(name: str, *values: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
            return self._as_source(name, values[0]), self._as_source(name, values[1])

        return probe.edited({n: functools.partial(edit, n) for n in self._rearranged})

    def is_elementwise(self, keys: Words, name: str) -> bool:
        """False if a field has its parameter's shape, but does not follow its elements."""
        if name not in self._rearranged:
            return True
        runs = self._sized.plain, self._in_source_layout
        ours, theirs = (run.fields.get(keys, {}).get(name, {}).get(()) for run in runs)
        if ours is None or theirs is None or ours.shape != self._sized.shapes[name]:
            return True
        moved = self._as_source(name, ours)
        if moved.shape != theirs.shape or is_near(moved, theirs, _SAME):
            return True
        # It may follow them and still differ, since what goes into it does, as under a mask.
        change = np.abs(self._marked.fields[keys][name][()].astype(float) - ours).ravel()
        marked = 1 % change.size
        return bool(change[marked] >= 1.2 * np.delete(change, marked).max(initial=0))

    @functools.cached_property
    def _marked(self) -> Run:
        """With one element of each gradient turned round and made far the largest."""

        def edit(weight: np.ndarray, gradient: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
            gradient = gradient.copy()
            gradient.flat[1 % gradient.size] *= -30
            return weight, gradient

        return self._sized.edited(dict.fromkeys(self._rearranged, edit))

    def remarks(self) -> Iterator[str]:
        if decayed := self._decayed_otherwise():
            yield (
                f"A mask that depends on shape picks other weights after the port: weight decay "
                f"reaches {listing(decayed)} on one side only. {_MASK_REMEDY}"
            )
        if names := [name for name in self._moved_otherwise() if name not in decayed]:
            yield (
                f"The optimizer's step depends on how an array is laid out, so {listing(names)} "
                "will not train as in the source"
            )
        if names := self._coupled():
            yield (
                f"The optimizer treats each array as a whole, and the plan joins or splits "
                f"{listing(names)}, which will not train as in the source"
            )
        if names := self._offset():
            yield (
                f"The plan shifts {listing(names)}, and the optimizer's step depends on a weight's "
                "value, as weight decay does. They will not train as in the source"
            )

    def _moved_otherwise(self) -> list[str]:
        if not self._rearranged:
            return []
        runs = [(Regime(), self._sized.plain, self._in_source_layout)]
        for probe in _extremes(self._sized):
            with contextlib.suppress(Unobservable):
                runs.append((probe.regime, probe.plain, self._laid_out_as_source(probe)))
        return [
            name
            for name in self._rearranged
            if any(
                _differ(self._as_source(name, ours.moved[name]), theirs.moved[name], regime)
                for regime, ours, theirs in runs
            )
        ]

    def _idle(self, probe: Probe, shapes: dict[str, tuple[int, ...]], at: float = 1.0) -> Run:
        """With no gradient, only decay moves a weight."""

        def edit(name: str, *_: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
            return np.full(shapes[name], at), np.zeros(shapes[name])

        return probe.edited({name: functools.partial(edit, name) for name in shapes})

    def _decayed_otherwise(self) -> list[str]:
        probe = self._sized
        found: dict[str, None] = {}
        theirs = {
            name: sorted(set(route.sources.values()) - {route.shape})
            for name, route in self._routes.items()
        }
        turns = max(map(len, theirs.values()), default=0)
        ours = self._idle(probe, probe.shapes).moved if turns else {}
        for turn in range(turns):
            shapes = {n: probe.sized(each[turn]) for n, each in theirs.items() if turn < len(each)}
            moved = self._idle(probe, probe.shapes | shapes).moved
            found |= {n: None for n in shapes if _moves(moved[n]) != _moves(ours[n])}
        return list(found)

    def _coupled(self) -> list[str]:
        """The regrouped parameters that move otherwise in pieces than as a whole."""
        small = self._small
        cuts = {
            name: axes
            for name, route in self._routes.items()
            if route.is_regrouped and (axes := _seams(route))
        }
        if not cuts:
            return []
        can_cut, found = self._can_cut(list(cuts)), set()
        for probe in (small, *_extremes(small)):
            with contextlib.suppress(Unobservable):
                if not can_cut:
                    found |= _swayed(probe, list(cuts))
                    continue
                whole, cut = probe.plain.moved, small.varied(probe.regime, cuts).plain.moved
                found |= {name for name in cuts if _differ(whole[name], cut[name], probe.regime)}
        return [name for name in cuts if name in found]

    def _can_cut(self, names: list[str]) -> bool:
        """A mask that reads paths may fail on a list of pieces, or pick others."""
        try:
            listed = self._small.varied(Regime(), dict.fromkeys(names, ())).plain
        except Unobservable:
            return False
        return all(is_near(listed.moved[n], self._small.plain.moved[n], 1e-6) for n in names)

    def _offset(self) -> list[str]:
        names = [name for name, route in self._routes.items() if "shift" in route.ops]
        if not names:
            return []
        probe = self._small
        idle = self._idle(probe, probe.shapes).moved
        after = probe.edited({name: lambda w, g: (w + 1, g) for name in names}).moved
        return [
            name
            for name in names
            if _moves(idle[name]) or not is_near(after[name], probe.plain.moved[name], _SAME)
        ]


def _extremes(probe: Probe) -> Iterator[Probe]:
    for regime in EXTREMES:
        with contextlib.suppress(Unobservable):
            yield probe.varied(regime)


def _differ(ours: np.ndarray, theirs: np.ndarray, regime: Regime) -> bool:
    if regime != Regime():
        # Some optimizers overflow out here, and some take an update as a difference of weights.
        gap = np.abs(ours - theirs).max(initial=0)
        if not np.isfinite(gap) or gap < 1e-6 * regime.weights:
            return False
    return not is_near(ours, theirs, _SAME)


def _seams(route: Route) -> Shape:
    """The axes along which a parameter is joined or split; all, if it is rearranged too."""
    long = tuple(axis for axis, size in enumerate(route.shape) if size > 1)
    shapes = route.sources.values()
    is_plain = route.ops <= {"source", "concatenate", "part", "scale", "shift"}
    if not is_plain or any(len(shape) != len(route.shape) for shape in shapes):
        return long
    return tuple(i for i in long if any(shape[i] != route.shape[i] for shape in shapes)) or long


def _swayed(probe: Probe, names: list[str]) -> set[str]:
    """The parameters whose first element moves otherwise when the rest change."""

    def edit(weight: np.ndarray, gradient: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        others = np.arange(weight.size).reshape(weight.shape) > 0
        return np.where(others, 3 * weight, weight), np.where(others, 0, gradient)

    before, found = probe.plain.moved, set()
    # Some optimizers couple all the arrays, which no regrouping changes. The rest show that.
    for half in filter(None, (names[::2], names[1::2])):
        after = probe.edited(dict.fromkeys(half, edit)).moved
        change = {n: _change(before[n].flat[0], after[n].flat[0]) for n in probe.shapes}
        common = max((change[n] for n in probe.shapes if n not in half), default=0.0)
        found |= {name for name in half if change[name] > _SAME + 4 * common}
    return found


def _moves(update: np.ndarray) -> bool:
    return bool(np.nan_to_num(update).any())


def _change(before: float, after: float) -> float:
    return abs(after - before) / max(abs(before), abs(after)) if before != after else 0.0
