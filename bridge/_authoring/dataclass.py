"""Frozen dataclasses whose annotations decide which fields are pytree data."""

from __future__ import annotations

import dataclasses
import functools
import inspect
from collections.abc import Callable, Iterable, Mapping
from typing import Any, Self, TypeVar, dataclass_transform, overload

import jax
import numpy as np

from bridge._authoring.annotations import LOCAL_NAMES, is_data
from bridge._authoring.setter import set_at, with_fields
from bridge._core.errors import BridgeTypeError, BridgeValueError
from bridge._core.path import as_path
from bridge._core.static import ATOMS, Static
from bridge._core.types import PyTree

T = TypeVar("T")

# A class may list attributes here that are not fields, yet must survive a transform.
CARRIED = "_struct_carried"


class _IncomparableError(BridgeTypeError, BridgeValueError):
    pass


def field(
    *, static: bool | None = None, nested: bool = False, stack: bool = False, **kwargs: Any
) -> Any:
    """A dataclass field. Other keywords are those of `dataclasses.field`.

    Args:
        static: Overrides the annotation's choice between static and data.
        nested: In a `Stateful`, the field holds a list of modules.
        stack: In a `Stateful`, the field holds stacked modules.

    Examples:
        >>> class World(struct.PyTreeNode):
        ...     gravity: float = struct.field(static=False, default=9.8)
        >>> jax.tree.leaves(World())
        [9.8]
    """
    marks = {"static": static, "nested": nested, "stack": stack}
    return dataclasses.field(metadata={**marks, **(kwargs.pop("metadata", None) or {})}, **kwargs)


def is_struct(obj: object) -> bool:
    return LOCAL_NAMES in vars(type(obj))


@functools.cache
def partition(cls: type) -> tuple[tuple[str, ...], tuple[str, ...]]:
    """The data and static field names. Read on first use, when forward references resolve."""
    data: list[str] = []
    static: list[str] = []
    for each in dataclasses.fields(cls):
        try:
            (data if is_data(each, cls) else static).append(each.name)
        except (NameError, AttributeError) as error:
            raise BridgeTypeError(
                f"Cannot read the annotation of {cls.__name__}.{each.name} ({error}). Import that "
                "name at run time, or mark the field with field(static=True) or static=False."
            ) from error
    return tuple(data), tuple(static)


def _check_comparable(obj: object, name: str, value: object) -> None:
    if type(value) in ATOMS or isinstance(value, np.ndarray | set):
        return
    for leaf in jax.tree.leaves(value):
        snapshotted = isinstance(leaf, np.ndarray | set) or dataclasses.is_dataclass(leaf)
        if isinstance(leaf, jax.Array) or (type(leaf).__hash__ is None and not snapshotted):
            remedy = (
                "Annotate it as jax.Array, or use field(static=False)."
                if isinstance(leaf, jax.Array)
                else "Give that class a __hash__, or use a tuple, dict or dataclass."
            )
            raise _IncomparableError(
                f"The static field {type(obj).__name__}.{name} holds a {type(leaf).__name__}, "
                f"which cannot be compared. {remedy}"
            )


def _static_part(obj: object) -> Static:
    cls: type = type(obj)
    values = {name: getattr(obj, name) for name in partition(cls)[1]}
    for name, value in values.items():
        _check_comparable(obj, name, value)
    values.update({name: getattr(obj, name) for name in getattr(obj, CARRIED, ())})
    return Static(tuple(values.items()), by_equality=True)


def _register(cls: type) -> None:
    def flatten(obj: object) -> tuple[list[PyTree], Static]:
        return [getattr(obj, name) for name in partition(cls)[0]], _static_part(obj)

    def flatten_with_keys(
        obj: object,
    ) -> tuple[list[tuple[jax.tree_util.GetAttrKey, PyTree]], Static]:
        children, static = flatten(obj)
        keys = map(jax.tree_util.GetAttrKey, partition(cls)[0])
        return list(zip(keys, children, strict=True)), static

    def unflatten(static: Static, children: Iterable[PyTree]) -> object:
        obj: object = object.__new__(cls)
        for name, value in (*zip(partition(cls)[0], children, strict=True), *static.get()):
            object.__setattr__(obj, name, value)
        return obj

    jax.tree_util.register_pytree_with_keys(cls, flatten_with_keys, unflatten, flatten)


def _enclosing_names() -> dict[str, object]:
    frame = inspect.currentframe()
    while frame and (
        frame.f_globals.get("__name__") in (__name__, "abc")
        or frame.f_code.co_name == "__init_subclass__"
    ):
        frame = frame.f_back
    if frame is None:
        return {}
    # Only what an annotation could name, so that the class keeps no caller's arrays alive.
    return {
        name: value
        for name, value in frame.f_locals.items()
        if inspect.ismodule(value)
        or isinstance(value, type)
        or type(value).__module__ in ("typing", "types")
    }


def _replace(self: T, **updates: object) -> T:
    """A copy with the given fields replaced."""
    return with_fields(self, updates)


@overload
def dataclass(cls: type[T], /, **kwargs: bool) -> type[T]: ...
@overload
def dataclass(**kwargs: bool) -> Callable[[type[T]], type[T]]: ...
@dataclass_transform(frozen_default=True, field_specifiers=(field, dataclasses.field))
def dataclass(cls: Any = None, /, **kwargs: Any) -> Any:
    """Make a class a frozen pytree dataclass with `replace(**updates)`.

    A field is data if `jax.Array` or a `Param` occurs in its annotation, and static otherwise.
    Keywords are those of `dataclasses.dataclass`.

    Returns:
        The class, or without one a decorator.

    Raises:
        TypeError: When an instance is flattened: an annotation cannot be read, or a static field
            cannot be compared.

    Examples:
        >>> @struct.dataclass
        ... class Body:
        ...     mass: jax.Array
        >>> float(Body(jnp.ones(())).replace(mass=jnp.array(2.0)).mass)
        2.0
    """
    if cls is None:
        return functools.partial(dataclass, **kwargs)
    if LOCAL_NAMES in vars(cls):
        return cls
    cls = dataclasses.dataclass(cls, **{**kwargs, "frozen": True})
    setattr(cls, LOCAL_NAMES, _enclosing_names())
    if not hasattr(cls, "replace"):
        cls.replace = _replace
    _register(cls)
    return cls


@dataclass_transform(frozen_default=True, field_specifiers=(field, dataclasses.field))
class PyTreeNode:
    """Subclass this for a frozen pytree dataclass, as `dataclass` makes.

    Examples:
        >>> class Body(struct.PyTreeNode):
        ...     mass: jax.Array
        ...     name: str
        >>> len(jax.tree.leaves(Body(jnp.ones(()), "link")))
        1
    """

    def __init_subclass__(cls, **kwargs: bool) -> None:
        super().__init_subclass__()
        dataclass(cls, **kwargs)

    def replace(self, **updates: object) -> Self:
        """A copy with the given fields replaced.

        Raises:
            TypeError: There is no such field.
        """
        return _replace(self, **updates)

    @classmethod
    def fields(cls) -> tuple[dataclasses.Field[Any], ...]:
        """The dataclass's fields."""
        return dataclasses.fields(cls)  # type: ignore[arg-type]

    def tree_replace(self, params: Mapping[str, object]) -> Self:
        """A copy with the value at each path replaced. Checks no types or shapes.

        Through a list, the rest of the path goes to each element: a list or tuple of values is
        dealt out by position, and anything else goes to all.

        Raises:
            ValueError: A path leads nowhere, or a list gets another number of values than it has.
        """
        node = self
        for path, value in params.items():
            node = set_at(node, tuple(as_path(path)), value)
        return node
