"""The table's form. A rule has the signature of PyTorch's function, and returns the new text."""

from __future__ import annotations

import ast
import dataclasses
import enum
import functools
import inspect
from collections.abc import Callable, Mapping, Sequence
from typing import Protocol, TypeVar

from bridge._translate.pytorch.code import Code, Refused, default
from bridge._translate.source import MISSING


class Layout(enum.Enum):
    """How an operator bears on where the channels are."""

    FIRST = "It needs PyTorch's order."
    LAST = "It needs its input's channels last, and leaves them there."
    POINTWISE = "It works in either order."
    ALONG = "It works in either order, if `dim` is renumbered."
    REDUCING = "Likewise, and it may remove `dim`."


class Site(Protocol):
    """The call that a rule is translating.

    Attributes:
        is_last: Whether the operands have their channels last.
        picked: The item of the result that is used alone. A rule that returns only it clears this.
        count: Into how many names the result is unpacked.
        results: What is known of the call's values.
    """

    is_last: bool
    picked: int | None
    count: int | None
    results: Sequence[object]

    def helper(self, name: str) -> str:
        """Have a helper written, and return its name."""

    def rngs(self) -> str:
        """The `nnx.Rngs` that is at hand here."""

    def once(self, code: Code, name: str = "") -> Code:
        """Code that can be repeated without computing anything twice."""


@dataclasses.dataclass(frozen=True)
class Rule:
    write: Callable[..., str]
    layout: Layout = Layout.FIRST

    @functools.cached_property
    def signature(self) -> inspect.Signature:
        """That of PyTorch's function."""
        _, *parameters = inspect.signature(self.write).parameters.values()
        return inspect.Signature(
            [
                p.replace(default=p.default.literal) if isinstance(p.default, Code) else p
                for p in parameters
            ]
        )


# By parameter. `*args` has several.
Bound = dict[str, ast.expr | tuple[ast.expr, ...]]
Given = Mapping[str, Code | list[Code]]

RULES: dict[str, Rule] = {}
_Write = TypeVar("_Write", bound=Callable[..., str])
_SPELLINGS = {"axis": "dim", "keepdims": "keepdim", "tensor": "input", "tensors": "input"}
_SPELLINGS |= {"batch1": "a", "mat1": "a", "batch2": "b", "mat2": "b"}
# They say where a tensor is kept, not what it holds.
PLACEMENT = {"device", "requires_grad", "memory_format", "pin_memory", "non_blocking", "inplace"}


def rule(names: str, layout: Layout = Layout.FIRST) -> Callable[[_Write], _Write]:
    """A bare name stands for the method and for the functions in `torch` and `F`."""

    def add(write: _Write) -> _Write:
        RULES.update(dict.fromkeys(names.split(), Rule(write, layout)))
        return write

    return add


def rule_for(name: str) -> Rule | None:
    space, _, bare = name.partition(".")
    if name in RULES or space not in ("torch", "F", "Tensor", "special"):
        return RULES.get(name)
    return RULES.get(bare) or RULES.get(bare.removesuffix("_"))


def bind(found: Rule, args: Sequence[ast.expr], keywords: Sequence[ast.keyword]) -> Bound:
    """The node, or the tuple of nodes, that each parameter is given."""
    parameters, kwargs = found.signature.parameters, {}
    for keyword in keywords:
        if keyword.arg is None:
            raise Refused("write out the arguments that `**` passes")
        name = (
            keyword.arg if keyword.arg in parameters else _SPELLINGS.get(keyword.arg, keyword.arg)
        )
        if name not in PLACEMENT:
            kwargs[name] = keyword.value
    try:
        bound = found.signature.bind(*args, **kwargs).arguments
    except TypeError as error:
        raise Refused(f"this form of the call has no translation to NNX ({error})") from None
    if any(isinstance(each, ast.Starred) for each in bound.values()):
        raise Refused("write out the arguments that `*` passes")
    return dict(bound)


def apply(found: Rule, site: Site, given: Given) -> str:
    """Call a rule with code for each parameter, also for those that have their default."""
    args: list[Code] = []
    kwargs: dict[str, Code] = {}
    for name, parameter in found.signature.parameters.items():
        absent: Code | list[Code] = (
            [] if parameter.kind is parameter.VAR_POSITIONAL else default(parameter.default)
        )
        if isinstance(code := given.get(name, absent), list):
            args += code
            continue
        code.name = name
        if parameter.kind is parameter.KEYWORD_ONLY:
            kwargs[name] = code
        else:
            args.append(code)
    return found.write(site, *args, **kwargs)


def apply_guarded(found: Rule, site: Site, given: Given) -> tuple[str, list[str]]:
    """The text, and an `assert` for each option that had to be fixed at its only known value."""
    given, guards = dict(given), list[str]()
    while True:
        try:
            return apply(found, site, given), guards
        except Refused as error:
            code = given.get(error.argument)
            if not isinstance(code, Code) or code.literal is not MISSING:
                raise
            is_plain = all(isinstance(each, int | float | str | None) for each in code.values)
            if not is_plain or len(set(code.values)) != 1:
                raise
            value = code.values[0]
            given[error.argument] = Code(repr(value))
            test = (
                {True: f"{code:?}", False: f"not {code:+}"}.get(value)
                if isinstance(value, bool)
                else None
            )
            test = test or f"{code:+} {'is' if value is None else '=='} {value!r}"
            guards.append(f"assert {test}, {f'only {error.argument}={value} was translated'!r}")
