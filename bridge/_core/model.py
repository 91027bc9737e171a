"""`Model`: a flat tuple of arrays and one interned structure."""

from __future__ import annotations

import copy
import operator
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NoReturn

import jax
import numpy as np

from bridge._core import calling, display
from bridge._core.errors import BridgeAttributeError, BridgeError, BridgeValueError, listing
from bridge._core.garbage import uncollected
from bridge._core.layout import Layout
from bridge._core.lending import Loan, unwrapping
from bridge._core.param import Param, ReadOnlyParam
from bridge._core.path import Keys
from bridge._core.protocol import Native
from bridge._core.registry import backend_named
from bridge._core.rehearsing import holding
from bridge._core.static import Static
from bridge._core.structure import Options, Structure, make_structure
from bridge._core.types import Leaf, NativeModel, RandomKeys

# A real array, since NNX takes anything else in a plain container for a static value.
_PLACEHOLDER = np.zeros((), np.float32)
_PLACEHOLDER.flags.writeable = False


class Model:
    """Any framework's model as one immutable pytree of path-keyed arrays. Made by `view`.

    Examples:
        >>> model = bridge.view(nnx.BatchNorm(2, momentum=0.5, rngs=nnx.Rngs(0)))
        >>> y, model = model.train().apply(jnp.ones((4, 2)))
        >>> model["mean"].value.tolist(), model["mean"].collection
        ([0.5, 0.5], 'batch_stats')
    """

    __slots__ = ("__weakref__", "_arrays", "_structure")
    _arrays: tuple[Leaf, ...]
    _structure: Structure

    def __init__(self, structure: Structure, arrays: Iterable[object]) -> None:
        # Unchecked: JAX unflattens with `None`, axes or shardings where the arrays were.
        _set_structure(self, structure)
        _set_arrays(self, tuple(arrays))

    def __setattr__(self, name: str, value: object) -> NoReturn:
        raise BridgeAttributeError("A Model is immutable. Use bridge.set_arrays for a new one.")

    @property
    def _layout(self) -> Layout:
        return self._structure.layout

    @property
    def backend(self) -> str:
        """The name of the backend that read the model."""
        return self._structure.backend.name

    @property
    def mode(self) -> str | None:
        """`"train"`, `"eval"`, or `None` for a model that runs as it was given."""
        return self._structure.options.mode

    @property
    def collections(self) -> tuple[str, ...]:
        """The collections that hold at least one array, `params` first."""
        return tuple(sorted(self._layout.by_collection, key=lambda name: (name != "params", name)))

    def paths(self) -> list[str]:
        """The written path of every array. A tie is listed once."""
        return list(self._layout.names)

    def unwrap(self) -> NativeModel:
        """The native object again, with this model's arrays."""
        with holding(unwrapping, True), uncollected():
            return self._structure.backend.unwrap(self._structure.native(self._arrays))

    def apply(
        self, /, *args: object, key: RandomKeys | None = None, **kwargs: object
    ) -> tuple[Any, Model]:
        """Run the model, and keep what it writes.

        Returns:
            Its output, and a model that carries the new state.

        Raises:
            ValueError: The call needs a key and has none, or writes what it may not, or the model
                is abstract.
            TypeError: `key` is no random key, or the view has only weights.
        """
        result, _ = calling.run(self._structure, self._arrays, args, kwargs, key)
        after = Model(result.structure, result.arrays)
        if self._structure.options.listener is not None:
            self._structure.options.listener(self, after)
        return result.output, after

    def __call__(self, /, *args: object, key: RandomKeys | None = None, **kwargs: object) -> Any:
        """Run the model and return its output.

        Raises:
            ValueError: The call wrote state, which would be dropped; or as for `apply`.
            TypeError: As for `apply`.
        """
        result, dropped = calling.run(
            self._structure, self._arrays, args, kwargs, key, keep=lambda collection: False
        )
        if not dropped and len(result.arrays) == len(self) and result.structure != self._structure:
            dropped = ["a plain attribute"]
        if dropped:
            raise BridgeValueError(
                f"The call wrote state that would be dropped: {listing(dropped)}. Use "
                "`output, model = model.apply(...)` to keep it, or model.eval() to run without "
                "updates. Stored random streams stay as they are if you pass key=."
            )
        return result.output

    def train(self) -> Model:
        """The same weights in training mode."""
        return self._in_mode("train")

    def eval(self) -> Model:
        """The same weights in evaluation mode."""
        return self._in_mode("eval")

    def _in_mode(self, mode: str) -> Model:
        structure = self._structure
        if mode not in structure.derived:
            structure.derived[mode] = _switched(structure, mode)
        if structure.derived[mode] is not None:
            return Model(structure.derived[mode], self._arrays)
        backend, loan = structure.backend, Loan(self._layout, self._arrays)
        entries, arrays, static = backend.split(
            *backend.set_mode(structure.native(loan.arrays), mode)
        )
        options = structure.options._replace(mode=mode)
        return Model(make_structure(backend, static, entries, options), loan.settle(arrays))

    def method(self, name: str) -> Model:
        """The same weights, with the method `name` as the entry point."""
        method = None if name == "__call__" else str(name)
        return Model(self._structure.replace(method=method), self._arrays)

    def partial(self, /, **kwargs: object) -> Model:
        """The same weights, with keywords bound. They are static; a call's own keywords win."""
        bound = {**dict(self._structure.options.bound.get()), **kwargs}
        return Model(self._structure.replace(bound=Static(sorted(bound.items()))), self._arrays)

    def __getitem__(self, path: str | Keys) -> Param:
        """The array at `path`, as a read-only `Param`.

        Raises:
            KeyError: The path is unknown or ambiguous. It is a `ValueError` too.
        """
        position = self._layout.position(path)
        return ReadOnlyParam.of(self._layout.entries[position], self._arrays[position])

    def __contains__(self, path: object) -> bool:
        try:
            return self._layout.find(path) is not None
        except BridgeError:
            return False

    def __iter__(self) -> Iterator[str]:
        return iter(self._layout.names)

    def __len__(self) -> int:
        return len(self._arrays)

    def __bool__(self) -> bool:
        return True

    def __copy__(self) -> Model:
        return self

    def __deepcopy__(self, memo: dict[int, object]) -> Model:
        return Model(self._structure, copy.deepcopy(self._arrays, memo))

    def __reduce__(self) -> tuple[object, ...]:
        native = self._structure.native(self._arrays)
        return _unpickle, (self.backend, tuple(native), self._structure.options)

    def __repr__(self) -> str:
        return display.as_text(self._structure, self._arrays)

    def _repr_html_(self) -> str:
        return display.as_html(self._structure, self._arrays)

    def __treescope_repr__(
        self, path: str | None, subtree_renderer: Callable[..., object]
    ) -> object:
        from treescope import repr_lib

        arrays = dict(zip(self._layout.names, self._arrays, strict=True))
        return repr_lib.render_dictionary_wrapper(Model, arrays, path, subtree_renderer)


# The slots' own setters, which get past `__setattr__`.
_set_structure = Model._structure.__set__  # type: ignore[misc,attr-defined]
_set_arrays = Model._arrays.__set__  # type: ignore[misc,attr-defined]


def _switched(structure: Structure, mode: str) -> Structure | None:
    """`structure` in `mode`, or `None` if switching needs the arrays or changes them."""
    backend, count = structure.backend, len(structure.layout.entries)
    try:
        native = backend.set_mode(structure.native([_PLACEHOLDER] * count), mode)
        _, arrays, static = backend.split(*native)
    except Exception:  # The user's own switch. With the real arrays, it works or says why not.
        return None
    if len(arrays) != count or any(array is not _PLACEHOLDER for array in arrays):
        return None
    return structure.replace(static=static, mode=mode)


def _unpickle(name: str, native: Native, options: Options) -> Model:
    backend = backend_named(name)
    entries, arrays, static = backend.split(*native)
    return Model(make_structure(backend, static, entries, options), arrays)


def _flatten_with_keys(model: Model) -> tuple[list[tuple[jax.tree_util.DictKey, Leaf]], Structure]:
    keys = map(jax.tree_util.DictKey, model._layout.names)
    return list(zip(keys, model._arrays, strict=True)), model._structure


jax.tree_util.register_pytree_with_keys(
    Model, _flatten_with_keys, Model, operator.attrgetter("_arrays", "_structure")
)
