"""What a backend is written with: its base class, the protocol's types, and helpers for calls."""

from __future__ import annotations

import inspect
from collections.abc import Callable
from typing import Any, TypeVar

from bridge._core.errors import BridgeAttributeError, BridgeTypeError, listing
from bridge._core.model import Model
from bridge._core.protocol import BaseBackend, Call, Native, Parts, RunningStatistic
from bridge._core.tree import Walker
from bridge._core.types import NativeModel, PyTree

__all__ = [
    "Backend",
    "Call",
    "Native",
    "Parts",
    "RunningStatistic",
    "entry_point",
    "signature_of",
    "with_key",
]

T = TypeVar("T")


class Backend(BaseBackend[Model]):
    """How to take apart, rebuild and call one framework's models.

    `native` is always the tuple of arguments that `bridge.view` was given, `(obj, *held)`.
    A subclass sets `name` and defines `accepts` and `call`. The defaults of the other methods
    suit a framework whose models are pytrees.

    Attributes:
        name: What `model.backend` reports and `backend=` takes.
        version: The version of this protocol that the backend was written for.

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

    def split(self, obj: NativeModel, *held: PyTree) -> Parts:
        """Take the model apart. By default the arrays are those of `held[0]`, else of `obj`.

        Raises:
            TypeError: More than one tree is held.
        """
        if len(held) > 1:
            raise BridgeTypeError(
                f"The {self.name} backend takes one tree of weights, not {len(held)}. If this is "
                "a Haiku function, pass it through hk.transform_with_state first."
            )
        walker = Walker()
        walker.notes["is for a function"] = bool(held)
        return walker.parts(
            [walker.constant(obj), walker.walk(*held)] if held else [walker.walk(obj)]
        )


def entry_point(obj: NativeModel, method: str | None) -> Callable[..., Any]:
    """The bound method `method` of `obj`; dots reach into its attributes."""
    function = obj
    for name in method.split(".") if method else ():
        function = getattr(function, name, None)
    if callable(function):
        return function
    if method is None:
        raise BridgeTypeError(
            f"This view of a {type(obj).__name__} has only weights, so it cannot be called. View "
            "them with their code, as in view(module, variables) or view(function, tree), or "
            "choose an entry point with model.method(name)."
        )
    methods = [n for n in dir(type(obj)) if n[0] != "_" and callable(getattr(type(obj), n))]
    raise BridgeAttributeError(
        f"{type(obj).__name__} has no method {method!r}. It has: {listing(methods)}."
    )


def signature_of(
    function: Callable[..., object], skip: int = 0, without: str = ""
) -> inspect.Signature:
    """The signature without its first `skip` parameters and the one named `without`."""
    bound = getattr(function, "__func__", None), getattr(function, "__self__", None)
    try:
        parameters = list(inspect.signature(function).parameters.values())
    except (TypeError, ValueError):
        if bound[0] is None:
            return inspect.Signature()
        parameters = list(inspect.signature(bound[0]).parameters.values())[1:]
    for _ in range(skip):
        if parameters and parameters[0].kind is not inspect.Parameter.VAR_POSITIONAL:
            del parameters[0]
    return inspect.Signature([p for p in parameters if p.name != without])


def with_key(signature: inspect.Signature, call: Call) -> dict[str, Any]:
    """The keywords for a function that takes its randomness as `key`."""
    if call.gives(signature, "key"):
        return call.kwargs
    parameter = signature.parameters.get("key")
    if parameter is not None:
        takes_key = call.key is not None or parameter.default is parameter.empty
    else:
        open_ended = any(p.kind is p.VAR_KEYWORD for p in signature.parameters.values())
        takes_key = open_ended and call.key is not None
    return {**call.kwargs, "key": call.single_key()} if takes_key else call.kwargs


def call_with_key(function: Callable[..., T], signature: inspect.Signature, call: Call) -> T:
    """Call a function that may take its randomness as `key`."""
    kwargs = with_key(signature, call)
    try:
        return function(*call.args, **kwargs)
    except TypeError as error:
        # `**kwargs` may hand the key on to a function that takes none.
        guessed = "key" in kwargs and "key" not in call.kwargs and "key" not in signature.parameters
        if not guessed or "unexpected keyword argument 'key'" not in str(error):
            raise
    return function(*call.args, **call.kwargs)
