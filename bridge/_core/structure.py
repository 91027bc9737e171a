"""Everything in a model but its arrays, interned so that equal views are one object."""

from __future__ import annotations

import threading
import weakref
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple

from bridge._core.layout import Entry, Layout
from bridge._core.path import Keys
from bridge._core.protocol import BaseBackend, Native
from bridge._core.static import Static
from bridge._core.types import Leaf

_NOTHING = Static(())


class Options(NamedTuple):
    """How a model is called."""

    mode: str | None = None
    method: str | None = None
    bound: Static = _NOTHING  # Pairs of keyword and value.
    batched: bool = False
    in_axes: Static = Static(0)
    axis_name: Hashable = "batch"
    modes: Static | None = None
    mutable: frozenset[str] | None = None
    moved: frozenset[tuple[tuple[Keys, str], str]] = frozenset()  # ((path, collection), new one)
    # Called with the models before and after each `apply`.
    listener: Callable[..., None] | None = None


class Structure:
    """Compared and hashed by identity, which keeps `jit` dispatch free of Python work."""

    __slots__ = ("__weakref__", "backend", "derived", "layout", "options", "static")

    def __init__(self, backend: BaseBackend, static: Hashable, layout: Layout, options: Options):
        self.backend = backend
        self.static = static
        self.layout = layout
        self.options = options
        # A cache, of whatever other modules work out from the structure alone.
        self.derived: dict[Hashable, Any] = {}

    def replace(self, *, static: Hashable = None, **options: Any) -> Structure:
        static = self.static if static is None else static
        return _intern(self.backend, static, self.layout, self.options._replace(**options))

    def native(self, arrays: Sequence[Leaf]) -> Native:
        return self.backend.merge(self.static, arrays)

    def __deepcopy__(self, memo: object) -> Structure:
        return self

    def __repr__(self) -> str:
        count, mode = len(self.layout.entries), self.options.mode
        return f"<{self.backend.name} model of {count} arrays, mode {mode}, {id(self):#x}>"


_layouts: weakref.WeakValueDictionary[Hashable, Layout] = weakref.WeakValueDictionary()
_structures: weakref.WeakValueDictionary[Hashable, Structure] = weakref.WeakValueDictionary()
_lock = threading.RLock()


def _intern(backend: BaseBackend, static: Hashable, layout: Layout, options: Options) -> Structure:
    with _lock:
        key = (id(backend), static, layout, options)
        return _structures.setdefault(key, Structure(backend, static, layout, options))


def make_structure(
    backend: BaseBackend, static: Hashable, entries: Sequence[Entry], options: Options
) -> Structure:
    if options.moved:
        moved = dict(options.moved)
        entries = [e._replace(collection=moved.get(e[:2], e.collection)) for e in entries]
    key = tuple(entries)
    with _lock:
        layout = _layouts.setdefault(key, Layout(key))
    return _intern(backend, static, layout, options)
