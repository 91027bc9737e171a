"""The protocol between the core and a framework."""

from __future__ import annotations

import dataclasses
import inspect
import itertools
from collections.abc import Callable, Collection, Hashable, Mapping, Sequence
from typing import Any, Generic, NamedTuple, TypeAlias, TypeVar

from bridge._core.errors import BridgeTypeError, MissingKeyError, listing
from bridge._core.layout import Entry
from bridge._core.path import Keys
from bridge._core.types import Array, Leaf, NativeModel, PyTree, RandomKeys

PROTOCOL_VERSION = 1

M = TypeVar("M")
Native: TypeAlias = tuple[NativeModel | PyTree, ...]  # What `view` was given: `(obj, *held)`.
Place = tuple[Keys, str]  # A path and its collection.
MeshAxes = str | Sequence[str] | None  # Those that one dimension of an array is split over.
_BASES = ("Module", "Pytree", "PyTreeNode", "Stateful", "dict", "list", "tuple", "object")


class Parts(NamedTuple):
    """A native model taken apart.

    Attributes:
        entries: One `Entry` for each array.
        arrays: The arrays, in the same order.
        static: All the rest; hashable, and equal for models that differ only in their arrays.

    Examples:
        >>> parts = bridge.Backend().split({"w": jnp.ones(2)})
        >>> parts.entries[0].path, parts.arrays[0].shape
        (('w',), (2,))
    """

    entries: Sequence[Entry]
    arrays: Sequence[Leaf]
    static: Hashable


@dataclasses.dataclass(frozen=True)
class Call:
    """One call of a model, as its backend receives it.

    Attributes:
        method: The entry point's name, or `None` for the default one.
        args: The positional arguments.
        kwargs: The keyword arguments, with the mode's flags added.
        key: A key, a dict of keys by stream, or `None`.
        mutable: The collections that the call may write, or `None` for all but `params`.

    Examples:
        >>> call = bridge.Call(None, (jnp.ones(2),), {}, key={"dropout": jax.random.key(0)})
        >>> call.stream("noise") is None
        True
    """

    method: str | None
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    key: RandomKeys | None = None
    mutable: frozenset[str] | None = None

    def stream(self, name: str = "dropout") -> Array | None:
        """The key that serves the stream `name`, or `None`."""
        if isinstance(self.key, Mapping):
            return self.key.get(name, self.key.get("default"))
        return self.key

    def single_key(self) -> Array | None:
        """The key for a framework that has only one stream, or `None`.

        Raises:
            ValueError: There are keys for several streams, and none is `"default"`.
        """
        if not isinstance(self.key, Mapping):
            return self.key
        if not self.key:
            return None
        if "default" in self.key or len(self.key) == 1:
            return self.key.get("default", next(iter(self.key.values())))
        raise MissingKeyError(
            f"This model has one random stream, but key= names {listing(self.key)}. "
            'Pass one key, or add "default".'
        )

    def gives(self, signature: inspect.Signature, name: str) -> bool:
        """Whether the caller gives the parameter `name`, by keyword or by position."""
        positional = [
            p.name
            for p in signature.parameters.values()
            if p.kind in (p.POSITIONAL_ONLY, p.POSITIONAL_OR_KEYWORD)
        ]
        return name in self.kwargs or name in positional[: len(self.args)]


class RunningStatistic(NamedTuple):
    """A moving average whose bookkeeping only training reads, for `Backend.statistics`.

    Attributes:
        value: The path of the array that evaluation reads.
        hidden: The path of the running sum, if it is stored with its start-up bias.
        counter: The path of the count of updates.
        first_time: The path of a flag that makes the next update discard the average.
        momentum: The weight of the old value, if evaluation needs it to correct `value`.

    Examples:
        >>> bridge.RunningStatistic("norm.average", hidden="norm.sum", counter="norm.steps").counter
        'norm.steps'
    """

    value: str
    hidden: str | None = None
    counter: str | None = None
    first_time: str | None = None
    momentum: float | None = None


class BaseBackend(Generic[M]):
    """What the core asks of a backend. `M` is `Model`, which is built on this.

    Every backend derives from `Backend`, which adds what needs the rest of the core.
    """

    name: str
    version: int = PROTOCOL_VERSION

    def accepts(self, obj: object, *held: PyTree) -> bool:
        """Whether `bridge.view(obj, *held)` is for this backend."""
        raise NotImplementedError

    def split(self, obj: NativeModel, *held: PyTree) -> Parts:
        """Return the model's arrays, an entry for each, and all the rest."""
        raise NotImplementedError

    def merge(self, static: Any, arrays: Sequence[Leaf]) -> Native:
        """Rebuild `native` from `Parts.static` and arrays, as fresh objects."""
        return tuple(static.build(arrays))

    def unwrap(self, native: Native) -> NativeModel:
        """What `model.unwrap()` returns: by default what was held, else the object."""
        return native[-1] if len(native) <= 2 else native[1:]

    def signature(self, native: Native, method: str | None) -> inspect.Signature | None:
        """The signature of an entry point as the caller sees it, for finding a mode flag."""
        return None

    def call(self, native: Native, call: Call) -> tuple[Any, Native]:
        """Run the model, which may be changed in place. Return its output and the new `native`."""
        raise NotImplementedError

    def set_mode(self, native: Native, mode: str) -> Native:
        """Set the switches that the model stores, for `"train"` or `"eval"`."""
        return native

    def statistics(self, model: M) -> Sequence[RunningStatistic]:
        """The model's moving averages that have more to them than their value."""
        return ()

    # The rest serves the built-in backends, and may change between releases.

    # Whether `set_mode` reaches every layer, so that a model needs no flag.
    _stores_mode = False

    def _frozen_flags(self, native: Native, mode: str) -> Collection[str]:
        """The flags that some layer keeps against `mode`, and that a keyword would override."""
        return ()

    def _predicate(
        self, selector: object, entries: Sequence[Entry]
    ) -> Callable[[Entry, Leaf], object] | None:
        """If `selector` is one of this framework's filters: its test of an entry and an array."""
        return None

    def _rule(self, kind: type) -> Callable[..., Any] | None:
        """The `tree.Rule` that walks this framework's objects where they are inside any tree."""
        return None

    def _step_counts(self, model: M) -> Collection[str]:
        """The paths of arrays that only count training steps, which a port has no need to fill."""
        return ()

    def _unbiased_variances(self, model: M) -> Collection[str]:
        """The paths of running variances that training updates with the unbiased estimate."""
        return ()

    def _as_array(self, value: object) -> Leaf | None:
        """`value` as an array, if it is this framework's own kind of tensor; else `None`."""
        return None

    def _optimizer_state(self, optimizer: object, module: object) -> Mapping[str, Any] | None:
        """If `optimizer` is this framework's own: its state, with the names that `module` gives."""
        return None

    def _arrays_if_unchanged(self, native: Native) -> Sequence[Leaf] | None:
        """After a call: the arrays, if it is quick to see that nothing else has changed."""
        return None

    def _with_state(self, native: Native, added: Mapping[Place, Leaf]) -> Native:
        """`native` with more arrays, if it needs only their places to hold them; else as it is."""
        return native

    def _write_back(self, old: NativeModel, new: NativeModel) -> None:
        """Copy the state of `new` into the mutable model `old`."""

    def _host(self, model: M, name: str | None, rngs: object) -> NativeModel:
        raise BridgeTypeError(
            f"The {self.name} backend cannot host a model. Use nnx, linen, haiku, equinox or torch."
        )

    def _methods(self, native: Native) -> list[str]:
        """The entry points that a wrapper offers beside the default one."""
        own = itertools.takewhile(lambda c: c.__name__ not in _BASES, type(native[0]).__mro__)
        members = {name: member for cls in own for name, member in vars(cls).items()}
        return sorted(n for n, m in members.items() if callable(m) and n[0] != "_" and n != "setup")

    def _axis_rules(self) -> Sequence[tuple[str, MeshAxes]]:
        """The framework's active mapping from logical axis names to mesh axes."""
        return ()

    def _guest(self, obj: NativeModel, *held: PyTree) -> M | None:
        """The model inside `obj`, if `obj` is a wrapper."""
        return None
