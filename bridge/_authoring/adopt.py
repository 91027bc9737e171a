"""Adopting any framework's weights into the running context."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Mapping
from typing import TypeVar

from bridge._authoring.frame import (
    Frame,
    current,
    current_or_none,
    fetch,
    key_for,
    scope,
    store_state,
)
from bridge._core.inside import arrays_of, layout_of, structure_of
from bridge._core.leaves import shape_of
from bridge._core.model import Model
from bridge._core.types import Leaf, NativeModel
from bridge._core.view import as_model, view

T = TypeVar("T")


def _as_model(external: NativeModel) -> tuple[Model, Callable[[Model], NativeModel]]:
    def is_two_levels(tree: object) -> bool:
        return isinstance(tree, Mapping) and all(isinstance(m, Mapping) for m in tree.values())

    is_pair = type(external) is tuple and len(external) == 2 and all(map(is_two_levels, external))
    if is_pair and view(external[1]).backend == "haiku":
        # As a plain pytree, the state in Haiku's (params, state) would be trained.
        return view(*external, backend="haiku"), Model.unwrap
    return as_model(external)


def _store_changes(frame: Frame, stem: str, model: Model, known: dict[str, Leaf]) -> None:
    for name, entry, value in zip(
        model.paths(), layout_of(model).entries, arrays_of(model), strict=True
    ):
        if entry.collection != "params" and known.get(name) is not value:
            store_state(frame, stem + name, value)
            known[name] = value


def convert_external_params(external_params: T, prefix: str) -> T:
    """Register a model's weights under `prefix`, and return it holding the context's values.

    Its `params` become parameters and all else becomes state. State goes back to the context
    by itself from an NNX module, and from `apply` of a `Model`. Where a framework returns new
    state instead, pass that to `set_external_state`.

    Raises:
        BridgeError: It is called outside `init` and `apply`, or `apply` lacks one of the weights.

    Examples:
        >>> layer = nnx.Linear(4, 2, rngs=nnx.Rngs(0))
        >>> net = context.transform(lambda x: context.convert_external_params(layer, "dense")(x))
        >>> sorted(net.init(None, jnp.ones(4)).params.keys())
        ['dense.bias', 'dense.kernel']
    """
    frame = current("convert_external_params")
    model, restore = _as_model(external_params)
    with scope(prefix):
        stem = key_for("")
    # If the prefix was adopted before, what that copy has written comes first.
    frame.adopted.pop(stem, lambda: None)()
    arrays = []
    for name, entry, value in zip(
        model.paths(), layout_of(model).entries, arrays_of(model), strict=True
    ):
        what = "parameter" if entry.collection == "params" else "state"
        if what == "state" and frame.states is None and entry.collection != "batch_stats":
            arrays.append(value)  # Without state these stay constants; a write is an error.
        else:
            arrays.append(fetch(frame, what, stem + name, shape_of(value), None, value))
    known = dict(zip(model.paths(), arrays, strict=True))
    if isinstance(external_params, Model):
        return Model(structure_of(model).replace(listener=_StoreState(stem)), arrays)  # type: ignore[return-value]
    adopted = restore(Model(structure_of(model), arrays))
    frame.adopted[stem] = lambda: _store_changes(frame, stem, _as_model(adopted)[0], known)
    return adopted


def set_external_state(external: NativeModel, prefix: str) -> None:
    """Store the state of a model that was adopted under `prefix`. Its parameters are ignored.

    `external` is of the kind that was adopted; of Linen variables, the updated collections do.

    Raises:
        ValueError: Nothing was adopted under `prefix`.

    Examples:
        >>> norm, x = flax.linen.BatchNorm(False, momentum=0.5), jnp.ones((4, 1))
        >>> start = norm.init(jax.random.key(0), x)
        >>> def forward(x):
        ...     variables = context.convert_external_params(start, "norm")
        ...     y, written = norm.apply(variables, x, mutable="batch_stats")
        ...     context.set_external_state(written, "norm")
        >>> context.transform_with_state(forward).init(None, x).states["norm.mean"].tolist()
        [0.5]
    """
    frame = current("set_external_state")
    is_linen = isinstance(external, Mapping) and all(
        isinstance(v, Mapping) for v in external.values()
    )
    model = view(external, backend="linen") if is_linen else _as_model(external)[0]
    with scope(prefix):
        _store_changes(frame, key_for(""), model, {})


@dataclasses.dataclass(frozen=True)
class _StoreState:
    """Hears of each `apply` of an adopted `Model`."""

    stem: str

    def __call__(self, before: Model, after: Model) -> None:
        if (frame := current_or_none()) is not None:
            known = dict(zip(before.paths(), arrays_of(before), strict=True))
            _store_changes(frame, self.stem, after, known)
