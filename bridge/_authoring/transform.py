"""Turning a function that uses scoped parameters and state into pure functions."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Mapping
from typing import Generic, NamedTuple, ParamSpec, TypeVar

import jax
import jax.numpy as jnp

from bridge._authoring.frame import Frame, current, next_rng_key, running, store_state
from bridge._authoring.scoped_dict import ScopedDict
from bridge._core.errors import BridgeTypeError
from bridge._core.leaves import describe, is_array
from bridge._core.types import Array, PyTree

T = TypeVar("T")
P = ParamSpec("P")
Rng = Array | int | None  # A key or a seed.
Values = Mapping[str, PyTree] | None  # By full key.


class Init(NamedTuple, Generic[T]):
    fn_val: T
    params: ScopedDict


class Apply(NamedTuple, Generic[T]):
    fn_val: T


class InitWithState(NamedTuple, Generic[T]):
    fn_val: T
    params: ScopedDict
    states: ScopedDict


class ApplyWithState(NamedTuple, Generic[T]):
    fn_val: T
    states: ScopedDict


def _values(given: Values, what: str) -> dict[str, PyTree]:
    if given is not None and not isinstance(given, Mapping):
        raise BridgeTypeError(
            f"{what} must be the mapping that init returned as `.{what}`, not {describe(given)}."
        )
    # A copy of every container, since Params and dicts in it could be changed in place.
    return jax.tree.map(lambda leaf: leaf, dict((given or {}).items()))


def _key(rng: Rng) -> Array | None:
    if isinstance(rng, int):
        return jax.random.key(rng)
    is_valid = rng is None or is_array(rng)
    if not is_valid:
        raise BridgeTypeError(f"rng must be a key, a seed or None, not {describe(rng)}.")
    return rng


def _run(f: Callable[P, T], frame: Frame, /, *args: P.args, **kwargs: P.kwargs) -> T:
    with running(frame):
        return f(*args, **kwargs)


@dataclasses.dataclass(frozen=True)
class Transformed(Generic[P, T]):
    """What `transform` returns."""

    function: Callable[P, T]

    def init(self, rng: Rng, /, *args: P.args, **kwargs: P.kwargs) -> Init[T]:
        frame = Frame({}, None, _key(rng), initialising=True)
        return Init(_run(self.function, frame, *args, **kwargs), ScopedDict(frame.params))

    def apply(self, params: Values, rng: Rng, /, *args: P.args, **kwargs: P.kwargs) -> Apply[T]:
        frame = Frame(_values(params, "params"), None, _key(rng), initialising=False)
        return Apply(_run(self.function, frame, *args, **kwargs))


@dataclasses.dataclass(frozen=True)
class TransformedWithState(Generic[P, T]):
    """What `transform_with_state` returns."""

    function: Callable[P, T]

    def init(self, rng: Rng, /, *args: P.args, **kwargs: P.kwargs) -> InitWithState[T]:
        frame = Frame({}, {}, _key(rng), initialising=True)
        value = _run(self.function, frame, *args, **kwargs)
        return InitWithState(value, ScopedDict(frame.params), ScopedDict(frame.states))

    def apply(
        self, params: Values, states: Values, rng: Rng, /, *args: P.args, **kwargs: P.kwargs
    ) -> ApplyWithState[T]:
        frame = Frame(
            _values(params, "params"), _values(states, "states"), _key(rng), initialising=False
        )
        return ApplyWithState(_run(self.function, frame, *args, **kwargs), ScopedDict(frame.states))


def transform(f: Callable[P, T]) -> Transformed[P, T]:
    """Make `f` pure.

    Returns:
        Two functions: `init(rng, ...)` gives `(fn_val, params)`, and `apply(params, rng, ...)`
        gives `(fn_val,)`.

    Examples:
        >>> net = context.transform(lambda x: x * context.get_parameter("w", init=2.0))
        >>> _, params = net.init(None, 1.0)
        >>> float(net.apply(params, None, 3.0).fn_val)
        6.0
    """
    return Transformed(f)


def transform_with_state(f: Callable[P, T]) -> TransformedWithState[P, T]:
    """Make `f` pure, with state.

    Returns:
        Two functions: `init(rng, ...)` gives `(fn_val, params, states)`, with the state as it
        stands after `f` ran, and `apply(params, states, rng, ...)` gives `(fn_val, states)`.

    Examples:
        >>> def count():
        ...     context.set_state("steps", context.get_state("steps", init=0) + 1)
        >>> net = context.transform_with_state(count)
        >>> _, params, states = net.init(None)
        >>> int(net.apply(params, states, None).states["steps"])
        2
    """
    return TransformedWithState(f)


def scan(
    f: Callable[[PyTree, PyTree], tuple[PyTree, PyTree]],
    init: PyTree,
    xs: PyTree = None,
    length: int | None = None,
    reverse: bool = False,
    unroll: int | bool = 1,
) -> tuple[PyTree, PyTree]:
    """`jax.lax.scan`, with the context's state carried through and fresh keys at each step.

    Returns:
        The last carry and the stacked outputs.

    Raises:
        BridgeError: It is called outside `init` and `apply`.

    Examples:
        >>> def add(carry, x):
        ...     context.set_state("total", context.get_state("total") + x)
        ...     return carry, None
        >>> def forward(xs):
        ...     context.get_state("total", init=0.0)
        ...     context.scan(add, None, xs)
        >>> float(context.transform_with_state(forward).init(None, jnp.arange(4.0)).states["total"])
        6.0
    """
    outer = current("scan")
    outer.collect()
    rng = None if outer.rng is None else next_rng_key()

    def step(carry: PyTree, x: PyTree) -> tuple[PyTree, PyTree]:
        value, states, count = carry
        key = None if rng is None else jax.random.fold_in(rng, count)
        states = None if states is None else dict(states)
        frame = Frame(outer.params, states, key, outer.initialising, outer)
        with running(frame):
            value, y = f(value, x)
        return (value, frame.states, count + 1), y

    start = jnp.zeros((), jnp.uint32)
    if outer.initialising:  # The carry must already hold the state that the first step creates.
        one = jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape[1:], x.dtype), xs)
        jax.eval_shape(lambda x: step((init, outer.states, start), x)[0][2], one)
    (value, states, _), ys = jax.lax.scan(
        step, (init, outer.states, start), xs, length, reverse, unroll
    )
    for key, state in (states or {}).items():
        store_state(outer, key, state)
    return value, ys
