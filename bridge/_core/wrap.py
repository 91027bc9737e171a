"""`wrap`, and what every host shares: a host stores the arrays, and a `Guest` runs them."""

from __future__ import annotations

from collections.abc import Callable, Collection, Mapping, Sequence
from functools import cached_property
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from bridge._core import calling
from bridge._core.errors import BridgeTypeError, BridgeValueError, MissingKeyError, listing
from bridge._core.layout import Entry
from bridge._core.leaves import describe, is_array, is_key, is_traced, shape_of, spec_of
from bridge._core.model import Model
from bridge._core.path import Key, Keys
from bridge._core.protocol import Place
from bridge._core.registry import host_named
from bridge._core.static import Keyed
from bridge._core.structure import make_structure
from bridge._core.types import Array, Leaf, NativeModel, PyTree, RandomKeys
from bridge._core.view import view


def wrap(
    model: Model | NativeModel, framework: str, *, name: str | None = None, rngs: object = None
) -> NativeModel:
    """A native module of `framework` that runs `model`'s own code on the host's weights.

    Args:
        model: A `Model`, or any object that `view` takes alone. The wrapper starts in its mode.
        framework: `"nnx"`, `"linen"`, `"haiku"`, `"equinox"` or `"torch"`. For Equinox, a model
            with state gives `(module, state)`. For Haiku, call this inside `hk.transform`.
        name: The module's name in Linen and Haiku.
        rngs: For NNX, the `nnx.Rngs` that the wrapper draws its keys from.

    Returns:
        The module.

    Raises:
        ValueError: There is no such framework.
        ImportError: It is not installed.
        TypeError: `model` cannot be viewed, or `rngs` is given for another framework than NNX.

    Examples:
        >>> layer = nnx.Linear(4, 2, rngs=nnx.Rngs(0))
        >>> module, x = bridge.wrap(layer, "linen"), jnp.ones(4)
        >>> bool((module.apply(module.init(jax.random.key(0), x), x) == layer(x)).all())
        True
    """
    if rngs is not None and framework != "nnx":
        raise BridgeTypeError(
            f"rngs= is for NNX. A {framework} wrapper gets keys when it is called."
        )
    return host_named(framework)._host(view(model), name, rngs)


class Written(NamedTuple):
    """The arrays that a call wrote.

    Attributes:
        own: By position, those that the guest had when it was wrapped.
        added: Those that this call or an earlier one made.
    """

    own: dict[int, Leaf]
    added: dict[Place, Leaf]


class Guest(Keyed):
    """A model without its weights. Hashable, so that a host can keep it as a static value."""

    def __init__(self, model: Model, *, store_streams: bool = False) -> None:
        self.structure = model._structure
        self.stores_streams = store_streams
        self.entries = model._layout.entries
        self.names = model._layout.names
        self._shapes = tuple(map(shape_of, model._arrays))
        # A host that has its own keys reseeds stored streams on every call, so need not keep them.
        self._streams = {
            i: spec_of(array) if is_traced(array) else array
            for i, (entry, array) in enumerate(zip(self.entries, model._arrays, strict=True))
            if entry.collection == "rngs" and "tag" in entry.metadata and not store_streams
        }
        self.stored = [i for i in range(len(self.entries)) if i not in self._streams]
        super().__init__((self.structure, self._shapes, store_streams))

    def __deepcopy__(self, memo: object) -> Guest:
        return self

    def __repr__(self) -> str:
        return f"<{self.structure.backend.name} model of {len(self.entries)} arrays>"

    @cached_property
    def methods(self) -> list[str]:
        derived = self.structure.derived
        if "methods" not in derived:
            native = self.structure.native(
                [jax.ShapeDtypeStruct(s, "float32") for s in self._shapes]
            )
            derived["methods"] = self.structure.backend._methods(native)
        return list(derived["methods"])

    def places(
        self, reserved: Collection[str] = (), *, by_collection: bool = False
    ) -> dict[int, Keys]:
        """Where each stored array goes in the host's tree: its own keys, unless those clash."""

        def text(entry: Entry, keys: Keys) -> tuple[str | None, ...]:
            return (entry.collection if by_collection else None, *map(str, keys))

        wanted = {i: self.entries[i].path or ("value",) for i in self.stored}
        wanted = {i: (f"{k[0]}_", *k[1:]) if k[0] in reserved else k for i, k in wanted.items()}
        # No array may lie at a place that is on the way to another. Parameters choose first.
        taken = {text(self.entries[i], k[:n]) for i, k in wanted.items() for n in range(len(k))}
        for i in sorted(wanted, key=lambda i: self.entries[i].collection != "params"):
            while text(self.entries[i], wanted[i]) in taken:
                wanted[i] = (*wanted[i][:-1], f"{wanted[i][-1]}_{self.entries[i].collection}")
            taken.add(text(self.entries[i], wanted[i]))
        return wanted

    def model(self, arrays: Mapping[int, Leaf], mode: str | None) -> Model:
        """The original kind of model, with the host's arrays."""
        if missing := [self.names[i] for i in self.stored if arrays.get(i) is None]:
            raise BridgeValueError(
                f"The host lacks the wrapped model's {listing(missing)}. A wrapper never falls "
                "back on initial values: give it every collection, as it was when it was "
                "initialised."
            )
        streams = {i: _placeholder(array) for i, array in self._streams.items()}
        complete = {**streams, **arrays}
        model = Model(self.structure, [complete[i] for i in range(len(self.entries))])
        if mode not in (None, "train", "eval"):
            raise BridgeValueError(f'A wrapper\'s mode is "train", "eval" or None, not {mode!r}.')
        return model if mode in (None, model.mode) else model._in_mode(str(mode))

    def call(
        self,
        model: Model,
        method: str | None,
        args: tuple[object, ...],
        kwargs: dict[str, object],
        key: RandomKeys | None,
        key_remedy: str,
        writable: Callable[[str], bool] = lambda collection: True,
    ) -> tuple[Any, Model]:
        """Call the model. Returns its output and the model afterwards, which may hold more."""
        for i in self.structure.layout.by_collection.get("params", ()):
            array = model._arrays[model._layout.index[self.names[i]]]
            if shape_of(array) != self._shapes[i]:
                raise BridgeValueError(
                    f"The wrapped model's {self.names[i]!r} has shape {self._shapes[i]}, but the "
                    f"host holds {describe(array)}. Restore it, or map over the extra axis."
                )
        structure = (model if method is None else model.method(method))._structure
        unstored = {"rngs"} if self._streams and key is None else set()
        try:
            result, dropped = calling.run(
                structure,
                model._arrays,
                args,
                kwargs,
                key,
                keep=lambda c: c not in unstored and writable(c),
            )
            if any(
                name in self.names and self.names.index(name) in self._streams for name in dropped
            ):
                raise MissingKeyError
        except MissingKeyError as error:
            raise MissingKeyError(
                f"The wrapped model draws random numbers, but has no key. {key_remedy}"
            ) from error
        if dropped:
            layout = result.structure.layout
            collections = {layout.entries[layout.index[name]].collection for name in dropped}
            raise BridgeValueError(
                f"The wrapped model wrote {listing(dropped)}, but that collection is immutable. "
                f"Pass mutable={sorted(collections)} to apply, or run it in eval mode."
            )
        if result.structure is structure:
            return result.output, Model(model._structure, result.arrays)
        after = result.structure.replace(method=model._structure.options.method)
        return result.output, Model(after, result.arrays)

    def extended(self, model: Model, added: Mapping[Place, Leaf]) -> Model:
        """`model` with state that a call has made, where its keys are enough to put it back."""
        if not added:
            return model
        structure = model._structure
        native = structure.backend._with_state(structure.native(model._arrays), added)
        entries, arrays, static = structure.backend.split(*native)
        return Model(make_structure(structure.backend, static, entries, structure.options), arrays)

    def written(self, before: Model, after: Model, *, can_add: bool = False) -> Written:
        """What the host must store after a call. With `can_add`, it takes new arrays too."""
        if before._layout.entries is self.entries and after._structure is before._structure:
            changed = (i for i in self.stored if after._arrays[i] is not before._arrays[i])
            return Written({i: after._arrays[i] for i in changed}, {})
        old, new = _by_place(before), _by_place(after)
        made: dict[Place, Leaf] = {
            (tuple(map(str, p[0])), p[1]): new[p] for p in new.keys() - old.keys()
        }
        if self.extended(before, made if can_add else {})._structure is not after._structure:
            names = [name for name in after if name not in before._layout.index]
            raise BridgeValueError(
                "The call changed what the wrapped model holds "
                f"({listing(names or ['an attribute'])}), which only an NNX host can store. Call "
                "`_, model = model.apply(...)` once before wrapping."
            )
        positions = {entry[:2]: i for i, entry in enumerate(self.entries)}
        fresh = {place: array for place, array in new.items() if array is not old.get(place)}
        return Written(
            {positions[place]: array for place, array in fresh.items() if place in positions},
            {place: array for place, array in fresh.items() if place not in positions},
        )


def _by_place(model: Model) -> dict[Place, Leaf]:
    pairs = zip(model._layout.entries, model._arrays, strict=True)
    return {(entry.path, entry.collection): array for entry, array in pairs}


def _placeholder(array: Leaf) -> Array:
    if is_array(array) and not isinstance(array, jax.ShapeDtypeStruct):
        return array
    if is_key(array):
        return jnp.broadcast_to(jax.random.key(0), array.shape)
    return jnp.zeros(array.shape, array.dtype)


def nest(
    items: Sequence[tuple[Keys, object]], build: Callable[[dict[Key, PyTree]], PyTree]
) -> dict[Key, PyTree]:
    """Pairs of keys and value as a tree, each level below the top made by `build`."""
    groups: dict[Key, list[tuple[Keys, object]]] = {}
    for keys, value in items:
        groups.setdefault(keys[0], []).append((keys[1:], value))
    return {
        key: build(nest(group, build)) if group[0][0] else group[0][1]
        for key, group in groups.items()
    }


def find(tree: PyTree, keys: Keys) -> PyTree:
    """The value at `keys`, or `None`."""
    try:
        for key in keys:
            tree = tree[key]
    except (LookupError, TypeError):
        return None
    return tree
