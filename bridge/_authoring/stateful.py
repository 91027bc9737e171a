"""Modules that keep no state themselves, and find their part of one state tree."""

from __future__ import annotations

import copy
import dataclasses
import functools
import inspect
from collections.abc import Callable, Sequence
from typing import Any, Concatenate, ParamSpec, Self, TypeVar

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from bridge._authoring.dataclass import is_struct, partition
from bridge._authoring.setter import set_at
from bridge._authoring.state import Address, State
from bridge._core.errors import BridgeTypeError, BridgeValueError
from bridge._core.static import Static, fingerprint
from bridge._core.types import Array

C = TypeVar("C", bound=type)
S = TypeVar("S")
T = TypeVar("T")
P = ParamSpec("P")
# Picks members of a stack: a number, which may be traced, or any other index of one axis.
Index = ArrayLike | slice
_BOOKKEEPING = ("_addresses", "_stacked")


class Stateful:
    """A module whose `setup` makes its state, and whose methods take and return it.

    Examples:
        >>> class Counter(stateful.Stateful):
        ...     def setup(self, key):
        ...         return stateful.State(total=jnp.zeros(()))
        ...     def add(self, state, x):
        ...         return state.replace(total=state.total + x)
        >>> counter = Counter()
        >>> float(counter.add(counter.init(), 2.0).total)
        2.0
    """

    # Not annotated, so that they never become the fields of a dataclass.
    _struct_carried = _BOOKKEEPING
    _addresses = ()  # type: tuple[Address, ...]
    _stacked = None  # type: tuple[int, int] | None

    def setup(self, key: Any) -> State:  # A key or `None`; an override may say which it takes.
        """This module's own initial state. Override it."""
        return State()

    def init(
        self, key: Array | None = None, no_state: bool = False, re_init: bool = False
    ) -> State | Any:
        """Set up this module and all below it, and return the state tree.

        Children go by sorted name, each with a key split off, and the parent goes last.

        Args:
            key: The random key, or `None` if no `setup` needs one.
            no_state: Only tell the modules their places, for a state that was loaded.
            re_init: Make a fresh state for this module's place in the tree that it is part of.

        Returns:
            The state tree, or `None` with `no_state`.

        Raises:
            ValueError: One module is in the tree twice, or two children have one name.
            TypeError: A `setup` returns no `State`.
        """
        if not (re_init and self._addresses):
            _assign(self, type(self).__qualname__, (), {})
        return None if no_state else _set_up(self, key)

    def parallel_init(self, key: Array | None, num_copies: int) -> State:
        """A state with a leading axis of `num_copies`, for `jax.vmap`.

        Raises:
            ValueError: As for `init`.
            TypeError: As for `init`.
        """
        self.init(no_state=True)
        return _set_up_many(lambda each: _set_up(self, each), key, num_copies)

    @classmethod
    def stack(cls, modules: Sequence[Self], axis: int = 0) -> Self:
        """One module that holds the arrays of `modules`, stacked along `axis`.

        Raises:
            TypeError: They are not all of one `struct.dataclass` class.
            ValueError: A static field differs between them.
        """
        if not modules or not all(is_struct(m) and type(m) is type(modules[0]) for m in modules):
            raise BridgeTypeError(
                "Stateful.stack takes one or more modules of one bridge.struct.dataclass class."
            )
        kind: type = type(modules[0])
        for name in partition(kind)[1]:
            if len({fingerprint(getattr(m, name), by_equality=True) for m in modules}) > 1:
                raise BridgeValueError(
                    f"Cannot stack modules whose static field {name!r} differs. Annotate it as "
                    "jax.Array, or keep the modules in a list."
                )
        columns = zip(*map(jax.tree.leaves, modules), strict=True)
        stacked = jax.tree.unflatten(
            jax.tree.structure(modules[0]), [jnp.stack(c, axis) for c in columns]
        )
        object.__setattr__(stacked, "_addresses", ())
        object.__setattr__(stacked, "_stacked", (len(modules), axis))
        return stacked

    def __len__(self) -> int:
        if self._stacked is None:
            raise BridgeTypeError(f"This {type(self).__name__} is not a stack, so has no length.")
        return self._stacked[0]

    def __bool__(self) -> bool:
        return True


def _children(module: Stateful) -> dict[str, Stateful]:
    stacks: set[str] = set()
    if dataclasses.is_dataclass(module):
        stacks = {field.name for field in dataclasses.fields(module) if field.metadata.get("stack")}
    found: dict[str, Stateful] = {}
    for name, value in vars(module).items():
        members = enumerate(value) if type(value) in (list, tuple) else [("", value)]
        for suffix, member in members:
            if not isinstance(member, Stateful):
                continue
            if found.setdefault(f"{name}{suffix}", member) is not member:
                raise BridgeValueError(
                    f"{type(module).__name__} has two children called '{name}{suffix}'. Rename one."
                )
            if name in stacks and member._stacked is None:  # It was built under jax.vmap.
                leaves = jax.tree.leaves(member) if is_struct(member) else []
                if not leaves or not jnp.ndim(leaves[0]):
                    raise BridgeValueError(
                        f"The field {name!r} is marked stack, but holds one module. "
                        "Fill it with Stateful.stack(modules)."
                    )
                object.__setattr__(member, "_stacked", (len(leaves[0]), 0))
    return dict(sorted(found.items()))


def _assign(module: Stateful, root: str, path: tuple[str, ...], seen: dict[int, str]) -> None:
    here = ".".join((root, *path))
    if seen.setdefault(id(module), here) != here:
        raise BridgeValueError(
            f"One {type(module).__name__} is both {seen[id(module)]} and {here}, so its state "
            "would be ambiguous. Make a second instance."
        )
    address = Address(root, path, type(module).__qualname__)
    # Under another root it keeps its place, so that the state of that tree still serves.
    earlier = (each for each in module._addresses if each.root != root)
    object.__setattr__(module, "_addresses", (address, *earlier))
    for name, child in _children(module).items():
        _assign(child, root, (*path, name), seen)


def _set_up_many(
    function: Callable[..., State], key: Array | None, count: int, *modules: Stateful
) -> State:
    keys = None if key is None else jax.random.split(key, count)
    axes = [module._stacked[1] for module in modules if module._stacked]
    return jax.vmap(function, (0, *axes), axis_size=count)(keys, *modules)


def _single(module: Stateful) -> Stateful:
    member = copy.copy(module)
    object.__setattr__(member, "_stacked", None)
    return member


def _set_up(module: Stateful, key: Array | None) -> State:
    if module._stacked is not None:
        return _set_up_many(lambda k, m: _set_up(_single(m), k), key, len(module), module)
    children = {}
    for name, child in _children(module).items():
        key, child_key = (None, None) if key is None else jax.random.split(key)
        children[name] = _set_up(child, child_key)
    state = module.setup(key)
    if dataclasses.is_dataclass(state):
        state = State(state)
    if not isinstance(state, State):
        raise BridgeTypeError(
            f"{type(module).__name__}.setup must return a State, not a {type(state).__name__}."
        )
    return state._with(_children=children, _owner=module._addresses[0])


def locate(module: Stateful, state: object) -> tuple[tuple[str, ...], State]:
    """The path from `state` to the module's own part, and that part."""
    if not isinstance(state, State):
        raise BridgeTypeError(
            f"{type(module).__name__} takes a State first, not a {type(state).__name__}."
        )
    top = state._owner
    for address in module._addresses:
        if top and address.root == top.root and address.path[: len(top.path)] == top.path:
            path, part = address.path[len(top.path) :], state
            for name in path:
                part = part._children.get(name, part)
            if part._owner == address:
                return path, part
    place = ".".join(module._addresses[0].path) if module._addresses else ""
    cause = (
        f"it belongs to {top.kind if top else 'no module'}"
        if module._addresses
        else "the module has not been initialised"
    )
    raise BridgeValueError(
        f"This state has no part for the module {type(module).__name__}{place and f' ({place})'}: "
        f"{cause}. Use the state that init() of its top module returned; for a loaded state, "
        "call init(no_state=True) first."
    )


def split_result(result: object, name: str) -> tuple[tuple[object, ...], State]:
    *aux, state = result if isinstance(result, tuple) and result else (result,)
    if not isinstance(state, State):
        raise BridgeTypeError(f"{name} must return a State or (*aux, state), last of all a State.")
    return tuple(aux), state


def use_state(func: Callable[..., T], index: Index | None = None) -> Callable[..., T]:
    """Make a method take and return the whole state tree, while it sees only its module's part.

    Args:
        func: A bound method `(state, ...)`, or a function `(module, state, ...)`. It returns a
            state or `(*aux, state)`.
        index: Runs one member of a stack.

    Returns:
        A function with the arguments and results of `func`, but with the whole tree as its state.

    Raises:
        ValueError: When that is called: the tree has no part for the module, or the stack has no
            such member.
        TypeError: When that is called: `func` is given or returns no `State`.

    Examples:
        >>> class Counter(stateful.Stateful):
        ...     def setup(self, key):
        ...         return stateful.State(total=jnp.zeros(()))
        ...     def add(self, state, x):
        ...         return state.replace(total=state.total + x)
        >>> parent = stateful.Stateful()
        >>> parent.counter = Counter()
        >>> state = stateful.use_state(parent.counter.add)(parent.init(), 2.0)
        >>> float(state.query_state("counter").total)
        2.0
    """
    bound = isinstance(getattr(func, "__self__", None), Stateful)
    function = func.__func__ if bound else func  # type: ignore[attr-defined]

    @functools.wraps(function)
    def on_own_part(module: Stateful, state: State, /, *args: object, **kwargs: object) -> Any:
        path, whole = locate(module, state)
        part = whole._with(_callbacks=())
        if index is not None:
            module, part = _member(module, index), part.index(index)
        result = function(module, part, *args, **kwargs)
        aux, new = split_result(result, getattr(function, "__qualname__", "The method"))
        callbacks = new._callbacks
        if new._owner is None:  # A fresh State replaces the fields only.
            new = new._with(_owner=whole._owner, _children=part._children)
        new = new._with(_callbacks=())
        if index is not None:
            stack = whole._with(_callbacks=())
            new = jax.tree.map(lambda all_, one: all_.at[index].set(one), stack, new)
        updated = set_at(state, path, new._with(_callbacks=whole._callbacks))
        updated = updated._with(_callbacks=(*state._callbacks, *callbacks))
        return (*aux, updated) if isinstance(result, tuple) else updated

    return functools.partial(on_own_part, func.__self__) if bound else on_own_part  # type: ignore[attr-defined]


def _member(module: Stateful, index: Index) -> Stateful:
    count = len(module)
    if isinstance(index, int) and not -count <= index < count:
        raise _MemberError(f"There is no member {index} in a stack of {count}.")
    assert module._stacked is not None
    axis = module._stacked[1]
    return _single(jax.tree.map(lambda leaf: jnp.moveaxis(leaf, axis, 0)[index], module))


class _MemberError(BridgeValueError, IndexError):
    pass


def jit_method(method: Callable[Concatenate[S, P], T]) -> Callable[Concatenate[S, P], T]:
    """Compile a method with `self` static, unless it is a pytree dataclass.

    Returns:
        The compiled method, with the same signature.

    Examples:
        >>> class Counter(stateful.Stateful):
        ...     def setup(self, key):
        ...         return stateful.State(total=jnp.zeros(()))
        ...     @stateful.jit_method
        ...     def add(self, state, x):
        ...         return state.replace(total=state.total + x)
        >>> counter = Counter()
        >>> float(counter.add(counter.init(), 2.0).total)
        2.0
    """
    traced = jax.jit(method)

    @functools.partial(jax.jit, static_argnums=0)
    def fixed(static: Static, /, *args: P.args, **kwargs: P.kwargs) -> T:
        return method(static.get(), *args, **kwargs)

    @functools.wraps(method)
    def compiled(self: S, /, *args: P.args, **kwargs: P.kwargs) -> T:
        if is_struct(self):
            return traced(self, *args, **kwargs)
        return fixed(Static(self), *args, **kwargs)

    return compiled


def jit_class(cls: C) -> C:
    """Apply `jit_method` to each public method that the class defines.

    Returns:
        The same class, changed in place.

    Examples:
        >>> @stateful.jit_class
        ... class Counter(stateful.Stateful):
        ...     def setup(self, key):
        ...         return stateful.State(total=jnp.zeros(()))
        ...     def add(self, state, x):
        ...         return state.replace(total=state.total + x)
        >>> counter = Counter()
        >>> float(counter.add(counter.init(), 2.0).total)
        2.0
    """
    for name, member in list(vars(cls).items()):
        public = not name.startswith("_") or name == "__call__"
        if inspect.isfunction(member) and public and name not in ("init", "replace"):
            setattr(cls, name, jit_method(member))
    return cls
