"""The running transform's parameters, state and keys, and the functions that reach them."""

from __future__ import annotations

import contextlib
import contextvars
import dataclasses
import functools
import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import TypeVar

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike

from bridge._authoring.scoped_dict import full_key
from bridge._core.calling import batch_traces
from bridge._core.errors import BridgeTypeError, BridgeValueError, MissingKeyError, nearest
from bridge._core.jaxprs import Trace, at_trace, current_trace, is_batched
from bridge._core.leaves import NUMBERS, is_array, shape_of
from bridge._core.param import BaseParam
from bridge._core.rehearsing import holding, rehearsing
from bridge._core.types import Array, PyTree, TreeDef

T = TypeVar("T")
ShapeLike = int | Sequence[int]

_ABSENT = object()


@dataclasses.dataclass
class Frame:
    """One run of a transformed function, or of a `scan` body inside it."""

    params: dict[str, PyTree]
    states: dict[str, PyTree] | None  # None under `transform`, which has no state.
    rng: Array | None
    initialising: bool
    parent: Frame | None = None
    trace: Trace = dataclasses.field(default_factory=current_trace)
    draws: Iterator[int] = dataclasses.field(default_factory=itertools.count)
    adopted: dict[str, Callable[[], None]] = dataclasses.field(default_factory=dict)

    def root(self) -> Frame:
        return self.parent.root() if self.parent else self

    def collect(self) -> None:
        """Take in what adopted models have written in place."""
        for read_back in self.adopted.values():
            read_back()


_frame: contextvars.ContextVar[Frame | None] = contextvars.ContextVar("frame", default=None)
_scopes: contextvars.ContextVar[tuple[str, ...]] = contextvars.ContextVar("scopes", default=())


@contextlib.contextmanager
def running(frame: Frame) -> Iterator[None]:
    scopes = _scopes.get() if frame.parent else ()
    # A transform's own state is returned rather than marked anywhere, so it runs in earnest.
    rehearsal = rehearsing.get() and frame.parent is not None
    with holding(_frame, frame), holding(_scopes, scopes), holding(rehearsing, rehearsal):
        yield
        frame.collect()


current_or_none = _frame.get


def current(action: str) -> Frame:
    frame = _frame.get()
    if frame is None:
        raise BridgeValueError(
            f"No context available. {action} works only inside a function that runs through "
            "bridge.context.transform or transform_with_state, by its init or apply."
        )
    return frame


def key_for(name: str) -> str:
    if not isinstance(name, str):
        raise BridgeTypeError(f"A name is a string, not {name!r}.")
    return full_key(_scopes.get(), name)


@contextlib.contextmanager
def scope(name: str) -> Iterator[None]:
    """Nest names under `name`, as `with scope(name):` or as a function's decorator.

    Raises:
        BridgeError: It is entered outside `init` and `apply`.

    Examples:
        >>> def forward():
        ...     with context.scope("dense"):
        ...         context.get_parameter("w", init=1.0)
        >>> list(context.transform(forward).init(None).params.keys())
        ['dense.w']
    """
    current(f"scope({name!r})")
    with holding(_scopes, (*_scopes.get(), str(name))):
        yield


def _shapes(value: PyTree) -> str:
    return str(jax.tree.map(lambda leaf: list(shape_of(leaf)), value))


def _create(frame: Frame, shape: ShapeLike | None, dtype: DTypeLike | None, init: object) -> PyTree:
    root = frame.root()
    # At the transform's own level, so that a value first met inside scan or vmap can leave it.
    with at_trace(root.trace), holding(_frame, root):
        if callable(init) and not isinstance(init, BaseParam):
            value = init() if shape is None and dtype is None else init(shape, dtype)
        elif is_array(init) or isinstance(init, NUMBERS):
            value = jnp.asarray(init, dtype)
            if shape is not None and not value.ndim:
                value = jnp.broadcast_to(value, shape)
        else:
            value = init
        return jax.tree.map(lambda x: jnp.asarray(x) if isinstance(x, NUMBERS) else x, value)


def states_of(frame: Frame, key: str) -> dict[str, PyTree]:
    if frame.states is None:
        raise BridgeValueError(f"{key!r} is state, so use transform_with_state, not transform.")
    return frame.states


def fetch(
    frame: Frame,
    what: str,
    key: str,
    shape: ShapeLike | None,
    dtype: DTypeLike | None,
    init: object,
) -> PyTree:
    """The parameter or state at a full key, created if this is its first use in `init`."""
    store = frame.params if what == "parameter" else states_of(frame, key)
    if key not in store:
        if not frame.initialising or init is _ABSENT:
            remedy = "Give init=." if frame.initialising else "Pass apply all that init returned."
            raise BridgeValueError(f"There is no {what} {key!r}. {remedy} {nearest(key, store)}")
        value = _create(frame, shape, dtype, init)
        enclosing: Frame | None = frame
        while enclosing is not None:
            (enclosing.params if what == "parameter" else states_of(enclosing, key))[key] = value
            enclosing = enclosing.parent
    value = store[key]
    if shape is None and (is_array(init) or isinstance(init, NUMBERS)):
        shape = shape_of(init)
    if shape is not None and (is_array(value) or isinstance(value, NUMBERS)):
        wanted = (shape,) if isinstance(shape, int) else tuple(shape)
        if shape_of(value) != wanted:
            remedy = (
                "Give each its own name or scope, and check its init."
                if frame.initialising
                else "Pass the values that init made for this function and input."
            )
            raise BridgeValueError(
                f"The {what} {key!r} has shape {shape_of(value)}, but is asked for as {wanted}. "
                f"{remedy}"
            )
    # A copy of the containers, so that the caller cannot change the stored ones.
    return jax.tree.map(lambda leaf: leaf, value) if isinstance(value, dict | list) else value


def get_parameter(
    name: str, shape: ShapeLike | None = None, dtype: DTypeLike | None = None, *, init: object
) -> PyTree:
    """The parameter `name` of the current scope, created on its first use in `init`.

    `init` is a constant, or is called as `init(shape, dtype)`, or as `init()` when both are
    `None`. The value may be a pytree.

    Raises:
        BridgeError: It is called outside `init` and `apply`, or `apply` lacks the parameter.

    Examples:
        >>> net = context.transform(lambda: context.get_parameter("w", (2,), init=jnp.ones))
        >>> net.init(None).params["w"].tolist()
        [1.0, 1.0]
    """
    frame = current(f"get_parameter({name!r})")
    return fetch(frame, "parameter", key_for(name), shape, dtype, init)


def get_state(
    name: str,
    shape: ShapeLike | None = None,
    dtype: DTypeLike | None = None,
    *,
    init: object = _ABSENT,
) -> PyTree:
    """The state `name` of the current scope. Created as `get_parameter` creates.

    Raises:
        BridgeError: As for `get_parameter`, or the transform has no state.

    Examples:
        >>> net = context.transform_with_state(lambda: context.get_state("steps", init=3))
        >>> int(net.init(None).states["steps"])
        3
    """
    return fetch(current(f"get_state({name!r})"), "state", key_for(name), shape, dtype, init)


def _check_level(frame: Frame, action: str, value: PyTree = None) -> None:
    trace = current_trace()
    if trace is frame.trace:
        return
    outer, inner = batch_traces.get()
    if outer is frame.trace and inner is trace and not any(map(is_batched, jax.tree.leaves(value))):
        return  # A batched view shares its state, so a value for the whole batch may leave it.
    raise BridgeValueError(
        f"{action} inside a JAX transform such as jax.lax.scan, cond, vmap or jit, which cannot "
        "carry the change out. Use bridge.context.scan, or do it outside the transform."
    )


def store_state(frame: Frame, key: str, value: PyTree) -> None:
    states = states_of(frame, key)
    if key not in states:
        raise BridgeValueError(
            f"There is no state {key!r} to set. Create it with get_state. {nearest(key, states)}"
        )
    treedef: TreeDef
    old, old_treedef = jax.tree.flatten(states[key])
    new, treedef = jax.tree.flatten(value)
    if treedef != old_treedef or list(map(shape_of, old)) != list(map(shape_of, new)):
        raise BridgeValueError(
            f"The state {key!r} has the structure and shapes {_shapes(states[key])}, but the new "
            f"value has {_shapes(value)}. State keeps the structure that it was created with."
        )
    if not rehearsing.get():
        _check_level(frame, f"The state {key!r} is set", value)
        states[key] = treedef.unflatten(jnp.asarray(x) if type(x) in NUMBERS else x for x in new)


def set_state(name: str, value: PyTree) -> None:
    """Replace an existing state with a value of the same structure.

    Raises:
        BridgeError: The state does not exist, or has another structure.

    Examples:
        >>> def count():
        ...     context.set_state("steps", context.get_state("steps", init=0) + 1)
        >>> int(context.transform_with_state(count).init(None).states["steps"])
        1
    """
    store_state(current(f"set_state({name!r})"), key_for(name), value)


def next_rng_key() -> jax.Array:
    """A fresh key, derived from the one that `init` or `apply` was given.

    Raises:
        BridgeError: No key was given.

    Examples:
        >>> net = context.transform(lambda: jax.random.normal(context.next_rng_key(), (2,)))
        >>> net.init(jax.random.key(0)).fn_val.shape
        (2,)
    """
    frame = current("next_rng_key()")
    if frame.rng is None:
        raise MissingKeyError(
            "next_rng_key() has no key to draw from. Give init or apply a key; a view takes key=."
        )
    if rehearsing.get():
        return jnp.asarray(frame.rng)
    _check_level(frame, "next_rng_key() is called")
    return jax.random.fold_in(frame.rng, next(frame.draws))


def wrap_random(f: Callable[..., T]) -> Callable[..., T]:
    """Pass `f` a fresh key first, so that `init=wrap_random(jax.random.normal)` works.

    Returns:
        A function with the other arguments of `f`.

    Examples:
        >>> init = context.wrap_random(jax.random.normal)
        >>> net = context.transform(lambda: context.get_parameter("w", (2,), init=init))
        >>> net.init(jax.random.key(0)).params["w"].shape
        (2,)
    """

    @functools.wraps(f)
    def with_key(*args: object, **kwargs: object) -> T:
        if len(args) == 2 and args[1] is None:
            args = args[:1]  # No dtype was asked for, so `f` keeps its own default.
        return f(next_rng_key(), *args, **kwargs)

    return with_key
