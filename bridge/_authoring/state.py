"""The state tree of `Stateful` modules."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Iterable, Mapping
from typing import NamedTuple, NoReturn

import jax

from bridge._authoring.dataclass import is_struct, partition
from bridge._authoring.setter import with_fields
from bridge._core.errors import BridgeAttributeError, BridgeTypeError, MissingFieldError, listing
from bridge._core.static import Static
from bridge._core.types import PyTree


class Address(NamedTuple):
    """Where a module sits in a tree of modules."""

    root: str
    path: tuple[str, ...]
    kind: str


class State:
    """An immutable pytree of one module's fields and its children's states.

    Made from keywords or from one dataclass instance, and read as `s.x` or `s["x"]`.

    Examples:
        >>> state = stateful.State(steps=1)
        >>> state.replace(steps=2).steps, state["steps"]
        (2, 1)
    """

    __slots__ = ("_callbacks", "_children", "_fields", "_owner", "_record")
    _fields: dict[str, PyTree]
    _children: dict[str, State]
    _callbacks: tuple[tuple[Callable[..., object], PyTree], ...]  # With `(args, kwargs)`.
    _owner: Address | None
    _record: type | None  # The dataclass that the fields came from.

    def __init__(self, instance: object = None, /, **fields: PyTree) -> None:
        if instance is not None:
            if fields or not dataclasses.is_dataclass(instance):
                raise BridgeTypeError("A State takes keywords or one dataclass instance.")
            fields = {f.name: getattr(instance, f.name) for f in dataclasses.fields(instance)}
        record = None if instance is None else type(instance)
        self._fill(_fields=fields, _children={}, _callbacks=(), _owner=None, _record=record)

    def _fill(self, **slots: object) -> State:
        for name, value in slots.items():
            object.__setattr__(self, name, value)
        return self

    def _with(self, **slots: object) -> State:
        current = {name: getattr(self, name) for name in self.__slots__}
        return object.__new__(State)._fill(**{**current, **slots})

    def _instance(self) -> object:
        assert self._record is not None
        return with_fields(object.__new__(self._record), self._fields)

    def __getitem__(self, name: str) -> PyTree:
        if name in self._fields:
            return self._fields[name]
        if self._record is not None and isinstance(name, str) and hasattr(self._record, name):
            return getattr(self._instance(), name)
        hint = " It is a child: use get_child_state." if name in self._children else ""
        raise MissingFieldError(
            f"This State has no field {name!r}. It has: {listing(self._fields)}.{hint} "
            "To run a child module's method on its own state, wrap the method in use_state."
        )

    def __getattr__(self, name: str) -> PyTree:
        if name.startswith("__") or name in State.__slots__:
            raise AttributeError(name)
        return self[name]

    def __contains__(self, name: str) -> bool:
        return name in self._fields

    def __setattr__(self, name: str, value: object) -> NoReturn:
        raise _ImmutableError(f"A State is immutable. Use state.replace({name}=...).")

    __setitem__ = __setattr__

    def replace(self, /, **fields: PyTree) -> State:
        """A copy with the given fields set.

        Raises:
            BridgeError: The state was made from a dataclass that has no such field.
        """
        if self._record is not None:
            with_fields(self._instance(), fields)  # Refuses a field that the dataclass lacks.
        return self._with(_fields={**self._fields, **fields})

    update = replace

    def has_child(self, name: str) -> bool:
        """Whether there is a child state called `name`."""
        return name in self._children

    def get_child_state(self, name: str) -> State:
        """The state of the child module `name`.

        Raises:
            KeyError: There is no such child.
        """
        if name not in self._children:
            raise MissingFieldError(
                f"This State has no child {name!r}. It has: {listing(self._children)}."
            )
        return self._children[name]

    def replace_child(self, name: str, child_state: State) -> State:
        """A copy with the state of the child `name` replaced.

        Raises:
            KeyError: There is no such child.
        """
        owner = self.get_child_state(name)._owner
        child = child_state if child_state._owner else child_state._with(_owner=owner)
        return self._with(_children={**self._children, name: child})

    def query_state(self, name: str) -> State:
        """The state at a dotted path of children, such as `"middle.leaf"`.

        Raises:
            KeyError: One of them is not there.
        """
        state = self
        for key in name.split("."):
            state = state.get_child_state(key)
        return state

    def index(self, index: object) -> State:
        """One member of a stacked or batched state."""
        return jax.tree.map(lambda leaf: leaf[index], self)

    def register_callback(
        self, fn: Callable[..., object], /, *args: PyTree, **kwargs: PyTree
    ) -> State:
        """A copy that carries a call of `fn` out of `jit`, for `execute_callbacks`."""
        return self._with(_callbacks=(*self._callbacks, (fn, (args, kwargs))))

    def execute_callbacks(self) -> State:
        """Run the registered callbacks in order, and return a copy without them."""
        for fn, (args, kwargs) in self._callbacks:
            fn(*args, **kwargs)
        children = {name: child.execute_callbacks() for name, child in self._children.items()}
        return self._with(_callbacks=(), _children=children)

    def __reduce__(self) -> tuple[object, ...]:
        return _restore, ({name: getattr(self, name) for name in self.__slots__},)

    def __repr__(self) -> str:
        items = (f"{k}={v!r}" for k, v in (*self._fields.items(), *self._children.items()))
        return f"State({', '.join(items)})"


class _ImmutableError(BridgeAttributeError, TypeError):
    pass


def _restore(slots: Mapping[str, object]) -> State:
    return object.__new__(State)._fill(**slots)


def _flatten_with_keys(
    state: State,
) -> tuple[list[tuple[jax.tree_util.GetAttrKey, PyTree]], Static]:
    is_partitioned = state._record is not None and is_struct(state._instance())
    static = partition(state._record)[1] if is_partitioned else ()
    data = sorted(name for name in state._fields if name not in static)
    children = sorted(state._children)
    key = jax.tree_util.GetAttrKey
    items = [(key(name), state._fields[name]) for name in data]
    items += [(key(name), state._children[name]) for name in children]
    items.append((key("callbacks"), tuple(arguments for _, arguments in state._callbacks)))
    constants = tuple((name, state._fields[name]) for name in static)
    functions = tuple(fn for fn, _ in state._callbacks)
    rest = (tuple(data), tuple(children), constants, functions, state._owner, state._record)
    return items, Static(rest, by_equality=True)


def _unflatten(static: Static, flat: Iterable[PyTree]) -> State:
    data, children, constants, functions, owner, record = static.get()
    *values, arguments = flat
    return object.__new__(State)._fill(
        _fields=dict(zip(data, values, strict=False)) | dict(constants),
        _children=dict(zip(children, values[len(data) :], strict=True)),
        _callbacks=tuple(zip(functions, arguments, strict=True)) if functions else (),
        _owner=owner,
        _record=record,
    )


jax.tree_util.register_pytree_with_keys(State, _flatten_with_keys, _unflatten)
