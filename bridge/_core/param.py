"""Parameters as objects: mutable holders that are pytrees and act as their array."""

from __future__ import annotations

import copy
import operator
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from typing import Any, NoReturn, Self

import jax
import jax.numpy as jnp
import numpy as np
import numpy.typing as npt
from jax.typing import DTypeLike

from bridge._core.errors import (
    BridgeAttributeError,
    BridgeTypeError,
    BridgeValueError,
    PathError,
    listing,
)
from bridge._core.layout import Entry
from bridge._core.leaves import describe, dtype_of, is_array, shape_of
from bridge._core.path import collection_name
from bridge._core.static import Metadata
from bridge._core.types import Array, Shape

_VALUE_KEY = jax.tree_util.GetAttrKey("value")


def attributes_of(param: BaseParam) -> Metadata:
    """Everything on `param` but its value."""
    return Metadata({name: item for name, item in vars(param).items() if name != "_value"})


def rebuild(cls: type[BaseParam], attributes: Mapping[str, object], value: object) -> BaseParam:
    param = object.__new__(cls)
    vars(param).update(attributes, _value=value)
    return param


def _register(cls: type[BaseParam]) -> None:
    jax.tree_util.register_pytree_with_keys(
        cls,
        lambda p: (((_VALUE_KEY, p._value),), attributes_of(p)),
        lambda attributes, children: rebuild(cls, attributes, *children),
        lambda p: ((p._value,), attributes_of(p)),
    )


class BaseParam:
    """A mutable holder. Every subclass is a pytree with one child; other attributes are static.

    Examples:
        >>> isinstance(param.ParamDict({"e": jnp.ones(2)}), param.BaseParam)
        True
    """

    _value: Any = None

    def __init__(self, value: object = None) -> None:
        self._value = value

    def __init_subclass__(cls, **kwargs: object) -> None:
        super().__init_subclass__(**kwargs)
        _register(cls)

    @property
    def value(self) -> Any:
        """What the parameter holds."""
        return self._value

    @value.setter
    def value(self, value: object) -> None:
        self.set(value)

    def get(self) -> Any:
        """Return the value."""
        return self._value

    def set(self, value: object) -> Self:
        """Replace the value in place, and return this parameter."""
        self._value = get(value)
        return self

    def __bool__(self) -> NoReturn:
        raise BridgeTypeError(
            f"A {type(self).__name__} has no truth value. Test its `.value`, or use `is None`."
        )

    def __repr__(self) -> str:
        value = self._value
        if is_array(value):
            shape = ",".join(map(str, value.shape))
            return f"{type(self).__name__}([{shape}], {value.dtype})"
        return f"{type(self).__name__}({value!r})"


_register(BaseParam)


class ParamCache:
    """A marker to mix into a parameter class: its values are in the collection `cache`.

    Examples:
        >>> class Cache(param.Param, param.ParamCache):
        ...     pass
        >>> bridge.view({"last": Cache(jnp.ones(2))}).collections
        ('cache',)
    """


def collection_of(param: BaseParam) -> str:
    if isinstance(param, ParamCache):
        return "cache"
    return collection_name(getattr(param, "collection", "params"))


class Param(BaseParam):
    """A parameter that acts as its array in arithmetic, indexing, `jnp` and NumPy.

    Args:
        value: The array.
        init: Makes the parameter lazy: `param(shape, dtype)` runs `init(key, shape, dtype)` once.
        rngs: The key for `init`: a key, a seed, or a callable that returns a key.
        collection: The collection that a view lists it in.

    Examples:
        >>> w = bridge.Param(jnp.ones(2))
        >>> w *= 3
        >>> w.value.tolist()
        [3.0, 3.0]
    """

    # Above an array's own, so that `array * param` is left to `__rmul__`.
    __array_priority__ = 1000
    collection: str = "params"

    def __init__(
        self,
        value: object = None,
        *,
        init: Callable[..., Any] | None = None,
        rngs: int | Array | Callable[[], Array] | None = None,
        collection: str = "params",
    ) -> None:
        super().__init__(get(value))
        if isinstance(self, ParamCache):
            self.collection = "cache"
        elif collection_name(collection) != "params":
            self.collection = collection
        if init is not None and value is None:
            self._lazy = (init, rngs)

    @classmethod
    def from_value(cls, value: object, *, collection: str = "params") -> Self:
        """A parameter that holds `value`."""
        return cls(value, collection=collection)

    @property
    def initialized(self) -> bool:
        """Whether it has a value yet."""
        return self._value is not None

    @property
    def metadata(self) -> Mapping[str, Any]:
        """Its static attributes."""
        return Metadata({k: v for k, v in vars(self).items() if not k.startswith("_")})

    def __call__(self, shape: int | Sequence[int], dtype: DTypeLike = jnp.float32) -> jax.Array:
        """The value, created on first use and checked against `shape` and `dtype`.

        Raises:
            ValueError: It has another shape or dtype, or no value and no way to make one.
        """
        wanted = jax.ShapeDtypeStruct((shape,) if isinstance(shape, int) else shape, dtype)
        value = self._value if self.initialized else self._create(wanted.shape, dtype)
        if (shape_of(value), dtype_of(value)) != (wanted.shape, dtype_of(wanted)):
            raise BridgeValueError(
                f"This parameter is {describe(value)}, but was asked for as {describe(wanted)}. "
                "Use one Param for each shape and dtype."
            )
        if not self.initialized:
            self._value = value
            del self._lazy
        return value

    def _create(self, shape: Shape, dtype: DTypeLike) -> jax.Array:
        if "_lazy" not in vars(self):
            raise BridgeValueError("This Param is empty. Give it a value, or `init=`.")
        init, rngs = self._lazy
        if isinstance(rngs, int):
            key: Array | None = jax.random.key(rngs)
        else:
            key = rngs() if callable(rngs) else rngs
        try:
            return init(key, shape, dtype)
        except TypeError as error:
            if key is not None:
                raise
            raise BridgeValueError(
                f"This Param's `init` failed without a key ({error}). Pass `rngs=` to the Param."
            ) from error

    def __getattr__(self, name: str) -> Any:
        if not name.startswith("_") and hasattr(self._value, name):
            return getattr(self._value, name)
        raise BridgeAttributeError(f"{self!r} has no attribute {name!r}.")

    def __jax_array__(self) -> jax.Array:
        return jnp.asarray(self._value)

    def __array__(self, dtype: npt.DTypeLike | None = None, copy: bool | None = None) -> np.ndarray:
        return np.array(self._value, dtype) if copy else np.asarray(self._value, dtype)

    def __getitem__(self, index: object) -> Any:
        return self._value[get(index)]

    def __setitem__(self, index: object, value: object) -> None:
        self.set(jnp.asarray(self._value).at[get(index)].set(get(value)))

    def __len__(self) -> int:
        return len(self._value)

    def __iter__(self) -> Iterator[Any]:
        return iter(self._value)


def _add_operators() -> None:
    def unary(function: Callable[..., object]) -> Callable[..., object]:
        return lambda self, *args: function(self._value, *map(get, args))

    def reflected(function: Callable[..., object]) -> Callable[..., object]:
        return lambda self, other: function(get(other), self._value)

    def in_place(function: Callable[..., object]) -> Callable[..., object]:
        return lambda self, other: self.set(function(self._value, get(other)))

    arithmetic = "add sub mul matmul truediv floordiv mod pow lshift rshift and or xor"
    for name in arithmetic.split():
        function = getattr(operator, f"__{name}__")
        setattr(Param, f"__{name}__", unary(function))
        setattr(Param, f"__r{name}__", reflected(function))
        setattr(Param, f"__i{name}__", in_place(function))
    for name in ("eq", "ne", "lt", "le", "gt", "ge", "neg", "pos", "abs", "invert", "index"):
        setattr(Param, f"__{name}__", unary(getattr(operator, name)))
    builtins: tuple[Callable[..., object], ...] = (divmod, round, float, int, complex)
    for function in builtins:
        setattr(Param, f"__{function.__name__}__", unary(function))
    Param.__rdivmod__ = reflected(divmod)  # type: ignore[attr-defined]


_add_operators()


class ParamDict(BaseParam):
    """A parameter that holds a dict of values. After `set(None)` it reads as empty.

    Examples:
        >>> bridge.view({"p": param.ParamDict({"e": jnp.ones(2)})}).paths()
        ['p.e']
    """

    def __init__(self, value: Mapping[Any, Any] | None = None) -> None:
        super().__init__(None if value is None else dict(value))

    def __getitem__(self, key: Hashable) -> Any:
        if key not in self:
            raise PathError(f"This ParamDict has no key {key!r}. It has: {listing(self)}.")
        return self._value[key]

    def __setitem__(self, key: Hashable, value: object) -> None:
        self._value = {**(self._value or {}), key: get(value)}

    def __contains__(self, key: Hashable) -> bool:
        return key in (self._value or {})

    def __iter__(self) -> Iterator[Any]:
        return iter(self._value or {})

    def __len__(self) -> int:
        return len(self._value or {})

    def get(self, key: Hashable = None, default: object = None) -> Any:
        """The value at `key`, or `default`; with no key, the whole dict."""
        values = self._value or {}
        return values if key is None else values.get(key, default)


class ReadOnlyParam(Param):
    """What `model[path]` and a predicate see."""

    @classmethod
    def of(cls, entry: Entry, value: object) -> Param:
        param = object.__new__(cls)
        vars(param).update(_value=value, _metadata=entry.metadata, collection=entry.collection)
        return param

    @property
    def metadata(self) -> Mapping[str, Any]:
        return vars(self)["_metadata"]

    def __getattr__(self, name: str) -> Any:
        metadata = vars(self).get("_metadata", {})
        return metadata[name] if name in metadata else super().__getattr__(name)

    def __setattr__(self, name: str, value: object) -> NoReturn:
        raise _ReadOnlyError("A model's Param is read-only. Use bridge.set_arrays for a new model.")

    def __copy__(self) -> Param:
        return Param(copy.copy(self._value), collection=self.collection)

    def __repr__(self) -> str:
        return repr(Param(self._value))


class _ReadOnlyError(BridgeAttributeError, TypeError):
    pass


def get(x: object) -> Any:
    """The value of a parameter; anything else as it is.

    Examples:
        >>> float(param.get(param.Param(jnp.array(2.0)))), param.get(3)
        (2.0, 3)
    """
    return x.get() if isinstance(x, BaseParam) else x


def set(obj: object, x: object) -> Any:
    """Update `obj` and return it if it is a parameter; otherwise return `get(x)`.

    Examples:
        >>> w = param.Param(jnp.array(2.0))
        >>> param.set(w, jnp.array(5.0)) is w, float(w.value)
        (True, 5.0)
    """
    return obj.set(get(x)) if isinstance(obj, BaseParam) else get(x)
