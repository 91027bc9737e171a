"""Between addresses and steps: following a recipe, and finding a short one for given addresses."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence

import numpy as np

from bridge._core.types import Shape
from bridge._plan import steps as recipes
from bridge._plan.addresses import Addresses, Origin, is_everywhere
from bridge._plan.factored import Part, axes_of
from bridge._plan.steps import Steps
from bridge._plan.strides import loops_of, strided

FOLLOWED = frozenset({*recipes.MOVES, "scale", "shift"})
# Beyond this many pieces along an axis, a list of positions is shorter.
_MAX_PIECES = 256


def addresses_of(steps: Steps, shapes: Mapping[str, Shape]) -> Addresses:
    """Where a recipe takes each element from. All its operations must be among `FOLLOWED`."""
    found = Addresses((), [])
    for step in steps:
        op = step["op"]
        arguments = {name: value for name, value in step.items() if name not in ("op", "inputs")}
        if op == "source":
            found = Addresses.of_array(step["path"], shapes[step["path"]])
        elif op in ("full", "constant"):
            found = Addresses.of_number(step.get("value", np.nan), tuple(step["shape"]))
        elif op in ("scale", "shift"):
            found = found.scaled(step["value"]) if op == "scale" else found.scaled(1, step["value"])
        else:
            inputs = [addresses_of(inner, shapes) for inner in step.get("inputs", ())]
            found = recipes.FUNCTIONS[op](np, inputs or found, **arguments)
    return found


def members_of(steps: Steps) -> list[Steps] | None:
    """A recipe for each position along the first axis, if the recipe stacks them."""
    if len(steps) != 1 or steps[0]["op"] not in ("stack", "concatenate"):
        return None
    op, axis, inputs = steps[0]["op"], steps[0]["axis"], steps[0]["inputs"]
    if op == "stack":
        return inputs if axis == 0 else None
    stacks = [members for each in inputs if (members := members_of(each))]
    if axis < 1 or len(stacks) < len(inputs):
        return None
    rows = zip(*stacks, strict=True)
    return [[{"op": "concatenate", "axis": axis - 1, "inputs": list(row)}] for row in rows]


def _source(name: Hashable) -> Steps:
    return [{"op": "source", "path": name}]


def steps_for(addresses: Addresses, start: Callable[[Hashable], Steps] = _source) -> Steps:
    """A recipe that gives these elements, and zeros where there is none.

    `start` has the steps that give an origin's array, from its name.
    """
    shape = list(addresses.shape)
    count = next((i + 1 for i, part in enumerate(addresses.parts) if is_everywhere(part)), None)
    addresses = Addresses(shape, addresses.parts[:count])
    origins = addresses.origins or [Origin(None)]
    if len(origins) > 1 or (addresses.parts and not addresses.is_whole()):
        return _in_pieces(addresses, *_borders(addresses), start)
    (origin,) = origins
    if origin.name is None:
        return [{"op": "full", "shape": shape, "value": float(origin.offset)}]
    lines = _lines(addresses)
    if lines is None:
        axis, cuts = _borders(addresses)
    elif (steps := strided(*lines, origin.shape)) is not None:
        return _affine([*start(origin.name), *steps], origin)
    else:
        axis, cuts = _irregular(lines[1])
        _, firsts, order = np.unique(lines[1][axis], return_index=True, return_inverse=True)
        is_shuffled = loops_of(lines[1][axis][firsts]) and not loops_of(lines[1][axis])
        if is_shuffled and len(cuts) > 16 and _period(addresses, axis) is None:
            inner = steps_for(addresses.taken(axis, firsts), start)
            return [*inner, {"op": "take", "axis": axis, "indices": order.tolist()}]
    if 0 < len(cuts) < _MAX_PIECES or _period(addresses, axis):
        return _in_pieces(addresses, axis, cuts, start)
    picked: Steps = [
        {"op": "reshape", "shape": [-1]},
        {"op": "take", "axis": 0, "indices": addresses.dense().ravel().tolist()},
        {"op": "reshape", "shape": shape},
    ]
    return _affine([*start(origin.name), *picked], origin)


def _affine(steps: Steps, origin: Origin) -> Steps:
    if origin.scale != 1:
        steps.append({"op": "scale", "value": float(origin.scale)})
    if origin.offset != 0:
        steps.append({"op": "shift", "value": float(origin.offset)})
    return steps


def _edge(addresses: Addresses, axis: int) -> np.ndarray:
    """The positions along one axis, from the first element."""
    return addresses[tuple(slice(None) if i == axis else 0 for i in range(addresses.ndim))].dense()


def _lines(addresses: Addresses) -> tuple[int, list[np.ndarray]] | None:
    """The first position and each axis's steps from it, if every position is a sum of those."""
    first = int(addresses[(0,) * addresses.ndim].dense())
    lines = [_edge(addresses, axis) - first for axis in range(addresses.ndim)]
    factors = [
        line.reshape([-1 if i == axis else 1 for i in range(addresses.ndim + 1)])
        for axis, line in enumerate(lines)
    ]
    whole = Part(None, (np.full((1,) * (addresses.ndim + 1), first), *factors))
    return (first, lines) if addresses.agrees_with(whole) else None


def _codes(addresses: Addresses, axis: int, by_origin: bool) -> np.ndarray:
    """A number for each position along an axis, which changes where other parts are present."""
    groups = addresses.layers().values() if by_origin else ()
    layers = [layer.parts for layer in groups] or [(part,) for part in addresses.parts]
    marks = np.random.default_rng(0).integers(1, 2**40, len(layers))
    codes = np.zeros(addresses.shape[axis], np.int64)
    for mark, parts in zip(marks, layers, strict=True):
        is_present = np.any([addresses.presence(part, axis) for part in parts], 0)
        if not is_present.all():  # A mark at every position tells none from another.
            np.add(codes, mark, out=codes, where=is_present)
    return codes


def _borders(addresses: Addresses) -> tuple[int, list[int]]:
    """An axis, and where along it one origin ends, else one part, else each position."""
    for by_origin in (True, False):
        options = [
            (axis, (np.flatnonzero(np.diff(_codes(addresses, axis, by_origin))) + 1).tolist())
            for axis in range(addresses.ndim)
        ]
        if found := [option for option in options if option[1]]:
            return min(found, key=lambda option: len(option[1]))
    factors = (factor for part in addresses.parts for factor in part.factors)
    tangled = {axis for axes in map(axes_of, factors) if len(axes) > 1 for axis in axes}
    axis = min(sorted(tangled), key=addresses.shape.__getitem__)
    return axis, list(range(1, addresses.shape[axis]))


def _irregular(lines: list[np.ndarray]) -> tuple[int, list[int]]:
    """An axis, and where along it the steps stop being even."""
    for axis, line in enumerate(lines):
        if loops_of(line) is not None:
            continue
        size = len(line)
        for count in (n for n in range(2, min(size // 3, 16) + 1) if size % n == 0):
            if all(loops_of(piece) is not None for piece in np.split(line, count)):
                return axis, list(range(size // count, size, size // count))
        return axis, (
            np.flatnonzero(np.diff(line) != np.median(np.diff(line)).round()) + 1
        ).tolist()
    # Each axis is even, but they do not fit one grid.
    axis = min((i for i, line in enumerate(lines) if len(line) > 1), key=lambda i: len(lines[i]))
    outer = (loops_of(lines[axis]) or [])[0].size
    return axis, list(range(0, len(lines[axis]), len(lines[axis]) // outer))[1:]


def _period(addresses: Addresses, axis: int) -> int | None:
    """The length of a pattern that repeats along an axis, as interleaved pieces do."""
    size, line, codes = addresses.shape[axis], _edge(addresses, axis), _codes(addresses, axis, True)
    is_uniform = codes.min() == codes.max()
    for period in (p for p in range(2, size // 2 + 1) if size % p == 0):
        repeats = (codes[period:] == codes[:-period]).all()
        is_even = not np.diff(line.reshape(-1, period), 2, axis=0).any()
        if repeats and is_even and (size // period > 2 or not is_uniform):
            return period
    return None


def _in_pieces(
    addresses: Addresses, axis: int, cuts: list[int], start: Callable[[Hashable], Steps]
) -> Steps:
    shape = addresses.shape
    if len(cuts) > 4 and (period := _period(addresses, axis)):
        folded = addresses.reshape(*shape[:axis], -1, period, *shape[axis + 1 :])
        return [*steps_for(folded, start), {"op": "reshape", "shape": list(shape)}]
    starts = [0, *cuts]
    presences = np.stack([addresses.presence(part, axis) for part in addresses.parts])
    in_piece = np.logical_or.reduceat(presences, starts, axis=1).T
    pieces = []
    for low, high, are_in in zip(starts, [*cuts, shape[axis]], in_piece, strict=True):
        parts = itertools.compress(addresses.parts, are_in)
        pieces.append(Addresses(shape, parts).taken(axis, slice(low, high)))
    if len(pieces) == shape[axis]:
        members = [piece.squeeze([axis]) for piece in pieces]
        return [{"op": "stack", "axis": axis, "inputs": list(_of_members(members, start))}]
    return [{"op": "concatenate", "axis": axis, "inputs": [steps_for(p, start) for p in pieces]}]


def _of_members(members: list[Addresses], start: Callable[[Hashable], Steps]) -> Iterator[Steps]:
    """The layers of a stack mostly differ in their origins' names alone, and share one recipe."""
    solved: Addresses | None = None
    pattern: Steps = []
    for member in members:
        names = list(dict.fromkeys(origin.name for origin in member.origins))
        numbered = _numbered(member, names)
        if solved is None or not _are_equal(numbered.parts, solved.parts):
            solved, pattern = numbered, steps_for(numbered)
        yield _started(pattern, names, start)


def _numbered(addresses: Addresses, names: list[Hashable]) -> Addresses:
    return addresses.retagged(
        lambda origin: (
            origin if origin.name is None else origin._replace(name=names.index(origin.name))
        )
    )


def _are_equal(ours: Sequence[Part], theirs: Sequence[Part]) -> bool:
    return len(ours) == len(theirs) and all(
        a.tag == b.tag
        and len(a.factors) == len(b.factors)
        and all(map(np.array_equal, a.factors, b.factors))
        for a, b in zip(ours, theirs, strict=True)
    )


def _started(pattern: Steps, names: list[Hashable], start: Callable[[Hashable], Steps]) -> Steps:
    """A recipe whose sources are numbers, with the steps for each of `names` in their place."""
    steps: Steps = []
    for step in pattern:
        if step["op"] == "source":
            steps += start(names[step["path"]])
        elif "inputs" in step:
            steps.append({**step, "inputs": [_started(s, names, start) for s in step["inputs"]]})
        else:
            steps.append(dict(step))
    return steps
