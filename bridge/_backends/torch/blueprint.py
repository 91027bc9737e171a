"""Any Python object without its tensors: compared by value, and built again around other ones.

Pickle's protocol is how objects say what they are made of, so a pickler takes the copy. Its bytes
never leave the process.
"""

from __future__ import annotations

import io
import pickle
import types
import weakref
from collections.abc import Callable, Sequence
from typing import Any

import torch

from bridge._core.static import Keyed

_SHARED = (type, types.FunctionType, types.ModuleType, types.CodeType, types.CellType)
_ATOMS = frozenset({type(None), bool, int, float, str, bytes, tuple, list, dict, set})


class Blueprint(Keyed):
    """An object with a numbered hole for each tensor."""

    __slots__ = ("_data", "_shared")

    def __init__(self, data: bytes, shared: Sequence[object]) -> None:
        super().__init__((data, *map(id, shared)))
        self._data, self._shared = data, shared

    def build(self, fillings: Sequence[object]) -> Any:
        def find(number: int) -> object:
            # Holes count up from 0, and shared objects down from -1.
            return fillings[number] if number >= 0 else self._shared[~number]

        unpickler = pickle.Unpickler(io.BytesIO(self._data))
        unpickler.persistent_load = find  # type: ignore[method-assign,assignment]
        return unpickler.load()


def take_apart(
    obj: object, is_hole: Callable[[object], bool], first: Sequence[object] = ()
) -> tuple[Blueprint, list[Any]]:
    """The blueprint and what was in its holes, which begins with `first`."""
    pickler = _Pickler(data := io.BytesIO(), is_hole, first)
    pickler.dump(obj)
    return Blueprint(data.getvalue(), pickler.shared), pickler.fillings


def _update(obj: object, attributes: dict[str, object]) -> None:
    vars(obj).update(attributes)


def _fill(cell: types.CellType, contents: tuple[object]) -> None:
    (cell.cell_contents,) = contents


def _with_closure(like: types.FunctionType, cells: tuple[types.CellType, ...]) -> object:
    function = types.FunctionType(like.__code__, like.__globals__, like.__name__, None, cells)
    function.__qualname__ = like.__qualname__
    return function


def _set_defaults(
    function: types.FunctionType,
    state: tuple[tuple[object, ...] | None, dict[str, object] | None, dict[str, object]],
) -> None:
    function.__defaults__, function.__kwdefaults__, attributes = state
    vars(function).update(attributes)


def _new_cell() -> types.CellType:
    return types.CellType()


def _refers_to_a_model(value: object, depth: int = 0) -> bool:
    """Whether a copy must not share `value`, since it leads back to the original's tensors."""
    if isinstance(value, torch.nn.Module | torch.Tensor):
        return True
    inner: Sequence[object] = ()
    if isinstance(value, types.FunctionType):
        defaults = *(value.__defaults__ or ()), *(value.__kwdefaults__ or {}).values()
        inner = *(value.__closure__ or ()), *defaults
    elif isinstance(value, types.CellType) and value != types.CellType():
        inner = (value.cell_contents,)
    elif isinstance(value, types.MethodType):
        inner = (value.__self__,)
    elif isinstance(value, list | tuple | dict):
        items = value.values() if isinstance(value, dict) else value
        # A list of tensors is where a hook keeps what it saw, and its owner wants to go on seeing.
        inner = [item for item in items if not isinstance(item, torch.Tensor)]
    return depth < 8 and any(_refers_to_a_model(each, depth + 1) for each in inner)


class _Original:
    """A function that is to be shared, although the pickler is copying it."""

    def __init__(self, function: types.FunctionType) -> None:
        self.function = function


class _Pickler(pickle.Pickler):
    def __init__(
        self, file: io.BytesIO, is_hole: Callable[[object], bool], first: Sequence[object]
    ) -> None:
        super().__init__(file, protocol=4)
        self.fillings = list(first)
        self.shared: list[object] = []
        self._is_hole = is_hole
        self._numbers = {id(each): i for i, each in enumerate(first)}

    def persistent_id(self, obj: object) -> int | None:
        if type(obj) in _ATOMS:
            return None
        if isinstance(obj, _Original):
            self.shared.append(obj.function)
            return ~(len(self.shared) - 1)
        if id(obj) not in self._numbers:
            if self._is_hole(obj):
                self._numbers[id(obj)] = len(self.fillings)
                self.fillings.append(obj)
            elif self._is_shared(obj):
                self._numbers[id(obj)] = ~len(self.shared)
                self.shared.append(obj)
        return self._numbers.get(id(obj))

    def _is_shared(self, obj: object) -> bool:
        if isinstance(obj, weakref.ref):
            return not _refers_to_a_model(obj())
        if isinstance(obj, _SHARED):
            return not _refers_to_a_model(obj)
        if isinstance(obj, torch.nn.Module):
            return False
        try:
            return isinstance(obj.__reduce_ex__(4), str)  # The name of a global.
        except Exception:  # A lock, a file, or another thing that cannot be copied.
            return True

    def reducer_override(self, obj: object) -> Any:
        if isinstance(obj, torch.nn.Module):
            # Not by its own `__getstate__`, which may refuse, or leave things out.
            return object.__new__, (type(obj),), vars(obj), None, None, _update
        if isinstance(obj, weakref.ref):
            return weakref.ref, (obj(),)
        if isinstance(obj, types.MethodType):
            return types.MethodType, (obj.__func__, obj.__self__)
        if isinstance(obj, types.CellType):
            return _new_cell, (), (obj.cell_contents,), None, None, _fill
        if isinstance(obj, types.FunctionType):
            state = obj.__defaults__, obj.__kwdefaults__, vars(obj)
            return (
                _with_closure,
                (_Original(obj), obj.__closure__),
                state,
                None,
                None,
                _set_defaults,
            )
        return NotImplemented
