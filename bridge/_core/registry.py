"""Finding the backend for an object, without importing any framework to do so."""

from __future__ import annotations

import importlib
import importlib.metadata
import sys
import threading
import warnings
from collections.abc import Iterator
from types import ModuleType

from bridge._core.errors import (
    BridgeImportError,
    BridgeTypeError,
    BridgeValueError,
    BridgeWarning,
    listing,
)
from bridge._core.protocol import PROTOCOL_VERSION, BaseBackend

# name: (where it is defined, the module whose objects it serves, the extra that installs that)
_BUILT_IN = {
    "nnx": ("bridge._backends.nnx", "flax.nnx", "flax"),
    "haiku": ("bridge._backends.haiku", "haiku", "haiku"),
    "linen": ("bridge._backends.linen", "flax.core", "flax"),
    "context": ("bridge._backends.context", "bridge.context", None),
    "stateful": ("bridge._backends.stateful", "bridge.stateful", None),
    "equinox": ("bridge._backends.equinox", "equinox", "equinox"),
    "torch": ("bridge._backends.torch", "torch", "torch"),
    "function": ("bridge._backends.plain", "bridge", None),
    "paths": ("bridge._backends.plain", "bridge", None),
    "pytree": ("bridge._backends.plain", "bridge", None),
}
_loaded: dict[str, BaseBackend] = {}
_registered: dict[str, BaseBackend] = {}
_plugins_lock = threading.RLock()
_plugins_read = False


def require(module: str, extra: str | None) -> ModuleType:
    """Import an optional dependency, or say how to install it."""
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise BridgeImportError(
            f"This needs {module}, which could not be imported ({error}). "
            f'Install it with: pip install "jax-bridge[{extra}]"'
        ) from error


def register_backend(backend: BaseBackend | type[BaseBackend]) -> None:
    """Add a framework, as a `Backend` or its class.

    It is asked before the built-in ones, and replaces one added by its name.

    Raises:
        TypeError: It is no `Backend`, or has no name.
        ValueError: It is for another protocol version, or has a built-in name.

    Examples:
        >>> class Scale:
        ...     pass
        >>> class ScaleBackend(bridge.Backend):
        ...     name = "scale"
        ...     def accepts(self, obj, *held):
        ...         return isinstance(obj, Scale)
        ...     def call(self, native, call):
        ...         return native[1]["by"] * call.args[0], native
        >>> bridge.register_backend(ScaleBackend)
        >>> float(bridge.view(Scale(), {"by": jnp.array(2.0)})(3.0))
        6.0
    """
    instance = backend() if isinstance(backend, type) else backend
    if not isinstance(instance, BaseBackend) or not isinstance(
        getattr(instance, "name", None), str
    ):
        raise BridgeTypeError(f"Expected a bridge.Backend that has a `name`, got {backend!r}.")
    if instance.version != PROTOCOL_VERSION:
        raise BridgeValueError(
            f"The backend {instance.name!r} is written for protocol version {instance.version}, "
            f"but this bridge has version {PROTOCOL_VERSION}. Upgrade the older of the two."
        )
    if instance.name in _BUILT_IN:
        raise BridgeValueError(f"{instance.name!r} is a built-in backend. Choose another name.")
    _registered[instance.name] = instance


def _read_plugins() -> None:
    global _plugins_read
    with _plugins_lock:
        if _plugins_read:
            return
        _plugins_read = True
        for plugin in importlib.metadata.entry_points(group="bridge.backends"):
            try:
                register_backend(plugin.load())
            except Exception as error:  # One broken package must not disable the other backends.
                message = f"The bridge backend {plugin.name!r} could not be loaded: {error}"
                warnings.warn(message, BridgeWarning, stacklevel=2)


def backend_named(name: str) -> BaseBackend:
    if name in _BUILT_IN:
        if name not in _loaded:
            module = importlib.import_module(_BUILT_IN[name][0])
            _loaded.setdefault(name, module.BACKENDS[name])
        return _loaded[name]
    _read_plugins()
    if name not in _registered:
        known = listing([*_BUILT_IN, *_registered], limit=50)
        raise BridgeValueError(f"There is no backend named {name!r}. There are: {known}.")
    return _registered[name]


def active_backends() -> Iterator[BaseBackend]:
    """The added backends, newest first, then the built-in ones whose framework is imported."""
    _read_plugins()
    yield from reversed(list(_registered.values()))
    for name, (_, framework, _) in _BUILT_IN.items():
        if sys.modules.get(framework) is not None:
            yield backend_named(name)


def host_named(name: str) -> BaseBackend:
    if name in _BUILT_IN:
        require(*_BUILT_IN[name][1:])
    return backend_named(name)
