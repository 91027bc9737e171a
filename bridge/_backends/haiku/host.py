"""Any model as a Haiku module."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import haiku as hk
import jax

from bridge._core.errors import BridgeAttributeError, BridgeValueError
from bridge._core.inside import arrays_of
from bridge._core.leaves import dtype_of, shape_of
from bridge._core.model import Model
from bridge._core.path import parse_leniently, write
from bridge._core.protocol import Place
from bridge._core.types import Leaf, PyTree, RandomKeys
from bridge._core.wrap import Guest

_REMEDY = "Give apply a key, or wrap model.eval()."


class HaikuWrapper(hk.Module):
    """Runs another framework's model on parameters that are named by its paths.

    Attributes:
        mode: `"train"`, `"eval"`, or `None` to run the model as it was given.
    """

    def __init__(self, get_model: Callable[[], Model], name: str | None) -> None:
        model = get_model()  # Haiku prints its modules' arguments, and a model's table is long.
        super().__init__(name=name or "wrapped")
        self._guest = Guest(model)
        self._carried = arrays_of(model)
        self.mode = model.mode
        if hk.running_init():  # Now, since Haiku cannot create them inside hk.scan.
            self._arrays()

    def _arrays(self) -> dict[int, Leaf]:
        arrays: dict[int, Leaf] = {}
        for i in self._guest.stored:
            name, value = self._guest.names[i], self._carried[i]
            get = (
                hk.get_parameter if self._guest.entries[i].collection == "params" else hk.get_state
            )
            # Without an initialiser, Haiku cannot quietly make up missing state.
            init = functools.partial(_constant, value) if hk.running_init() else None
            try:
                arrays[i] = get(name, shape_of(value), dtype_of(value), init=init)
            except ValueError as error:
                raise BridgeValueError(
                    f"Cannot read the wrapped model's {name!r} from the Haiku module "
                    f"{self.module_name!r} ({error}). Give apply the params and state that init "
                    "returned; a model with state needs hk.transform_with_state."
                ) from error
        return arrays

    def _added(self) -> dict[Place, Leaf]:
        """The state that an earlier call has made."""
        prefix, own = f"{self.module_name}/", self._guest.structure.layout.index
        names = (name.removeprefix(prefix) for name in self.state_dict())
        parsed = {name: parse_leniently(name) for name in names if name not in own}
        return {
            (path, collection): hk.get_state(name)
            for name, (path, collection) in parsed.items()
            if collection is not None
        }

    def _run(
        self, method: str | None, /, *args: object, key: RandomKeys | None = None, **kwargs: object
    ) -> Any:
        model = self._guest.extended(self._guest.model(self._arrays(), self.mode), self._added())
        key = hk.maybe_next_rng_key() if key is None else key
        output, after = self._guest.call(model, method, args, kwargs, key, _REMEDY)
        written = self._guest.written(model, after, can_add=True)
        for i, value in written.own.items():
            hk.set_state(self._guest.names[i], value)
        if not hk.running_init():  # Whose state is that from before any call.
            for (path, collection), value in written.added.items():
                hk.set_state(write(path, collection), value)
        return output

    def __call__(self, *args: object, **kwargs: Any) -> Any:
        return self._run(None, *args, **kwargs)

    def method(self, name: str) -> Callable[..., Any]:
        """Another entry point of the wrapped model."""
        return functools.partial(self._run, name)

    def __getattr__(self, name: str) -> Callable[..., Any]:
        if not name.startswith("_") and "_guest" in vars(self) and name in self._guest.methods:
            return self.method(name)
        raise BridgeAttributeError(f"The wrapped model has no method {name!r}.")


def _constant(value: PyTree, shape: object, dtype: object) -> jax.Array:
    return value


def host(model: Model, name: str | None) -> HaikuWrapper:
    try:
        hk.running_init()
    except ValueError as error:
        raise BridgeValueError(
            "A Haiku wrapper is a Haiku module: call bridge.wrap(model, 'haiku') inside the "
            "function that you pass to hk.transform."
        ) from error
    return HaikuWrapper(lambda: model, name)
