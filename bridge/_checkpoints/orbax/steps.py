"""Finding the trees under a folder: the step that its own library picks, and that step's items."""

from __future__ import annotations

import re
import warnings
from collections import defaultdict

from bridge._checkpoints.orbax.folder import COMMITTED, STEP, Folder, is_msgpack
from bridge._core.errors import BridgeValueError, BridgeWarning, listing, printable
from bridge._core.path import Keys
from bridge._core.places import Place, children_of, name_of
from bridge._core.urls import Url

_NUMBER = r"[-+]?(?:\d+(?:\.\d*)?|\.\d+)(?:[eE][-+]?\d+)?"
# A manager's steps are whole numbers. Flax's are any numbers, and always have a prefix.
_STEP_NAME = re.compile(rf"\d+|(?P<prefix>.+_){_NUMBER}", re.ASCII | re.DOTALL)
_TEMPORARY = re.compile(r".*orbax-checkpoint-tmp.*|\..*\.tmp|checkpoint_tmp|.*_gda", re.DOTALL)
_MANAGER, _PADDED, _FLAX = "", "0", "checkpoint_"  # The series that are not just a prefix.


def _children(folder: Place) -> dict[Place, bool]:
    found = children_of(folder)
    return {child: found[child] for child in found if not _TEMPORARY.fullmatch(child.name)}


def items_in(folder: Place) -> dict[Keys, Place]:
    """The trees of one step: the folder itself, or those in it by their names."""
    if Folder(folder).is_tree():
        return {(): folder}
    items = [
        child
        for child, is_folder in _children(folder).items()
        if is_folder and Folder(child).is_tree()
    ]
    return {(item.name,) if len(items) > 1 else (): item for item in items}


def _is_checkpoint(place: Place) -> bool:
    return bool(items_in(place)) if place.is_dir() else is_msgpack(place)


def _holds_checkpoints(place: Place) -> bool:
    return _is_checkpoint(place) or any(
        _STEP_NAME.fullmatch(child.name) and _is_checkpoint(child) for child in _children(place)
    )


def _natural(step: Place) -> list[str | float]:
    """Flax's order, in which the numbers in a name count by their values."""
    parts = re.split(f"({_NUMBER})", step.name)
    return [float(part) if i % 2 else part for i, part in enumerate(parts)]


def _series_among(children: dict[Place, bool]) -> dict[str, list[Place]]:
    """The steps by their prefixes, the latest first."""
    found = defaultdict(list)
    for child, is_folder in children.items():
        if (match := _STEP_NAME.fullmatch(child.name)) and (is_folder or match["prefix"]):
            found[match["prefix"] or _MANAGER].append(child)
    # A manager pads all of its steps to one length, or sees none that is padded.
    names = {step: step.name for step in found.get(_MANAGER, ())}
    padded = [step for step, name in names.items() if name != str(int(name))]
    if padded and min(map(len, names.values())) < len(padded[0].name):
        found[_MANAGER], found[_PADDED] = [step for step in names if step not in padded], padded
    return {
        prefix: sorted(steps, key=_natural)[::-1]
        for prefix, steps in found.items()
        if any(map(_holds_checkpoints, steps))
    }


def _latest(steps: list[Place]) -> Place:
    """A save on disk has its name only once it is whole. In a bucket, a last file says so."""
    for step in steps:
        if not step.is_dir():
            return step
        folder = Folder(step)
        if not folder.is_unfinished() and (not isinstance(step, Url) or folder.has(COMMITTED)):
            return step
    # They were copied there from a disk, or none is whole.
    return steps[0]


def _ambiguous(folder: Place, choices: list[Place]) -> BridgeValueError:
    return BridgeValueError(
        f"{name_of(folder)} holds several series of checkpoints: "
        f"{listing(choice.name for choice in choices)}. Name the one to read, such as "
        f"{name_of(choices[0])}."
    )


def latest_step(folder: Place) -> Place:
    """The step that a `CheckpointManager` or Flax restores from `folder`, or else `folder`.

    It is a file where Flax wrote its steps as msgpack.
    """
    own = Folder(folder)
    if own.is_unfinished():
        raise BridgeValueError(
            f"{name_of(folder)} holds no checkpoint, as the save to it did not finish. Save it "
            "again."
        )
    if own.is_tree() or own.has(STEP):
        return folder
    children = _children(folder)
    series = _series_among(children)
    if not series:
        return folder
    latest = {prefix: _latest(steps) for prefix, steps in series.items()}
    # Unless it is told another prefix, each library sees only its own.
    defaults = [prefix for prefix in series if prefix in (_MANAGER, _FLAX)] or list(series)
    if len(defaults) > 1:
        raise _ambiguous(folder, list(latest.values()))
    step, rivals = latest[defaults[0]], list(latest.values())
    if defaults == [_FLAX]:  # Flax takes whatever sorts last, even `checkpoint_best`.
        named = [child for child in children if child.name.startswith(_FLAX)]
        rivals += [c for c in named if not _STEP_NAME.fullmatch(c.name) and _is_checkpoint(c)]
        step = max((rival for rival in rivals if rival in named), key=_natural)
    if others := [rival.name for rival in rivals if rival != step]:
        warnings.warn(
            f"{name_of(folder)}: reading {printable(step.name)}, as "
            f"{'Flax' if defaults == [_FLAX] else 'a CheckpointManager'} would, and not "
            f"{listing(others)}. To choose, add the step's name to the path.",
            BridgeWarning,
            stacklevel=4,
        )
    if step.is_dir() and not Folder(step).is_tree() and (inner := latest_step(step)) != step:
        if len(runs := series[defaults[0]]) > 1:  # They are runs, such as `seed_0` and `seed_1`.
            raise _ambiguous(folder, runs)
        return inner
    return step
