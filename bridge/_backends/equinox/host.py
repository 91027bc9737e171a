"""Any model as an Equinox module."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp

from bridge._core.errors import BridgeAttributeError, BridgeTypeError, BridgeValueError
from bridge._core.inside import arrays_of
from bridge._core.leaves import dtype_of, is_key
from bridge._core.model import Model
from bridge._core.path import Key, Keys
from bridge._core.tree import Builder, Scope, Walker
from bridge._core.types import Leaf, PyTree, RandomKeys
from bridge._core.wrap import Guest, find, nest

_REMEDY = "Pass key= to the call, or use eqx.nn.inference_mode."


@jax.tree_util.register_pytree_with_keys_class
class Weights:
    """One level of a wrapped model's weights, read by attribute or by index."""

    def __init__(self, children: dict[Key, PyTree]) -> None:
        self._children = children

    def __getitem__(self, key: Key) -> PyTree:
        return self._children[key]

    def __getattr__(self, name: str) -> PyTree:
        # eqx.nn.inference_mode would overwrite anything that answers to `inference`.
        if name != "inference" and name in vars(self).get("_children", ()):
            return self._children[name]
        raise BridgeAttributeError(f"The wrapped model has no weights called {name!r} here.")

    def __repr__(self) -> str:
        return eqx.tree_pformat(self._children)

    def tree_flatten_with_keys(
        self,
    ) -> tuple[list[tuple[jax.tree_util.DictKey, PyTree]], tuple[Key, ...]]:
        children = [(jax.tree_util.DictKey(key), child) for key, child in self._children.items()]
        return children, tuple(self._children)

    @classmethod
    def tree_unflatten(cls, keys: tuple[Key, ...], children: Iterable[PyTree]) -> Weights:
        return cls(dict(zip(keys, children, strict=True)))


class _Initial:
    """An initial state that `eqx.nn.State` can read, but that filters do not take for a weight."""

    def __init__(self, value: Leaf) -> None:
        self._value = value

    def __jax_array__(self) -> Leaf:
        return _strong(self._value)


class _AsGiven(eqx.Module):
    """The value of `inference` until a mode is set. `inference_mode` cannot replace a `None`."""


def _strong(value: Leaf) -> Leaf:
    """`State.set` refuses a value whose weak typing differs from the old one's."""
    return value if is_key(value) else jnp.asarray(value, dtype_of(value))


@functools.lru_cache(maxsize=256)
def _places(guest: Guest) -> dict[int, Keys]:
    return guest.places()


class EquinoxWrapper(eqx.nn.StatefulLayer):
    """Runs another framework's model on array leaves that are nested by its keys."""

    weights: Weights
    inference: bool | _AsGiven
    guest: Guest = eqx.field(static=True)

    def is_stateful(self) -> bool:
        return any(self.guest.entries[i].collection != "params" for i in self.guest.stored)

    def _bridge_guest(self, state: eqx.nn.State | None = None) -> Model:
        if self.is_stateful() and not isinstance(state, eqx.nn.State):
            raise BridgeTypeError(
                "The wrapped model has state. Give the State too: module(x, state), or "
                "bridge.view(module, state)."
            )
        arrays = {}
        for i, keys in _places(self.guest).items():
            leaf = find(self.weights, keys)
            try:
                arrays[i] = (
                    state.get(leaf)
                    if state is not None and isinstance(leaf, eqx.nn.StateIndex)
                    else leaf
                )
            except KeyError:
                raise BridgeValueError(
                    f"The State has no entry for {self.guest.names[i]!r}. Use the one that wrap "
                    "returned, or build the whole model with eqx.nn.make_with_state."
                ) from None
        if isinstance(self.inference, _AsGiven):
            return self.guest.model(arrays, None)
        return self.guest.model(arrays, "eval" if self.inference else "train")

    def _run(
        self, method: str | None, /, *args: object, key: RandomKeys | None = None, **kwargs: Any
    ) -> Any:
        state = None
        if isinstance(kwargs.get("state"), eqx.nn.State):
            state = kwargs.pop("state")
        elif states := [arg for arg in args if isinstance(arg, eqx.nn.State)]:
            state, args = states[0], tuple(arg for arg in args if arg is not states[0])
        model = self._bridge_guest(state)
        output, after = self.guest.call(model, method, args, kwargs, key, _REMEDY)
        written = self.guest.written(model, after).own
        if state is None:
            return output
        for i, value in written.items():
            state = state.set(find(self.weights, _places(self.guest)[i]), _strong(value))
        return output, state

    def __call__(self, *args: object, **kwargs: Any) -> Any:
        return self._run(None, *args, **kwargs)

    def method(self, name: str) -> Callable[..., Any]:
        """Another entry point of the wrapped model."""
        return eqx.Partial(self._run, name)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or name in ("weights", "guest", "inference"):
            raise AttributeError(name)
        return self.method(name) if name in self.guest.methods else getattr(self.weights, name)

    @staticmethod
    def _bridge_rule(walker: Walker, wrapper: EquinoxWrapper, path: Keys, scope: Scope) -> Builder:
        """Inside a larger model, the weights keep their collections, and `weights` is no key."""
        collections = {
            k: wrapper.guest.entries[i].collection for i, k in _places(wrapper.guest).items()
        }

        def visit(keys: Keys, node: PyTree) -> Builder:
            if isinstance(node, Weights):
                return walker.node(node, lambda key, child: visit((*keys, key), child))
            return walker.walk(node, (*path, *keys), Scope(collections.get(keys)))

        return walker.node(wrapper, lambda key, child: visit((), child))


def host(model: Model) -> EquinoxWrapper | tuple[EquinoxWrapper, eqx.nn.State]:
    guest = Guest(model)
    leaves = []
    for i, keys in _places(guest).items():
        value, is_weight = arrays_of(model)[i], guest.entries[i].collection == "params"
        leaves.append((keys, value if is_weight else eqx.nn.StateIndex(_Initial(value))))
    inference = _AsGiven() if model.mode is None else model.mode == "eval"
    module = EquinoxWrapper(Weights(nest(leaves, Weights)), inference, guest)
    return (module, eqx.nn.State(module)) if module.is_stateful() else module
