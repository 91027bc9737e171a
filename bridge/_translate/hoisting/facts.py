"""What the traces saw."""

from __future__ import annotations

import ast
import dataclasses
import functools
import types
from collections import defaultdict
from collections.abc import Hashable, Mapping
from typing import TypeAlias, TypeGuard

import jax
import numpy as np

from bridge._core.types import Array, NativeModel
from bridge._translate.hoisting.syntax import Function, last_name
from bridge._translate.source import MISSING

# The width of an array, or its sizes along several axes.
Size: TypeAlias = int | tuple[int, ...]


@dataclasses.dataclass(eq=False)
class Activation:
    """One run of one function.

    Attributes:
        key: Equal in all traces of one configuration: for a method, that of its module.
        caller: The step that was running when it began.
        is_altered: A call in it got other arguments than its source says, so it proves nothing.
    """

    node: Function
    caller: Step | None
    module: NativeModel
    namespace: dict[str, object]
    key: Hashable = None
    steps: list[Step] = dataclasses.field(default_factory=list)
    current: dict[int, Step] = dataclasses.field(default_factory=dict)
    made: list[Made] = dataclasses.field(default_factory=list)
    result: object = None
    attributes: dict[str, object] = dataclasses.field(default_factory=dict)
    is_altered: bool = False
    time: int = 0


@dataclasses.dataclass(eq=False)
class Step:
    """One run of one statement, with the local names before it and the values within it."""

    node: ast.AST
    activation: Activation
    names: dict[str, object]
    time: int
    values: dict[ast.AST, object] = dataclasses.field(default_factory=dict)
    callees: dict[ast.AST, object] = dataclasses.field(default_factory=dict)
    made: dict[ast.AST, Made] = dataclasses.field(default_factory=dict)

    def value(self, node: ast.AST | str) -> object:
        """What an expression was, or would have been, at this step. Else `MISSING`."""
        if not isinstance(node, str) and node in self.values:
            return self.values[node]
        items = node.elts if isinstance(node, ast.Tuple | ast.List) else None
        if items is not None and not any(isinstance(item, ast.Starred) for item in items):
            return tuple(map(self.value, items))
        if isinstance(node, ast.Name) and node.id in self.names:
            return self.names[node.id]
        code = _compiled(node)
        if code is None:
            return MISSING
        try:
            return eval(code, self.activation.namespace, self.names)
        except Exception:  # It has no meaning here.
            return MISSING


_PURE = {"len", "int", "min", "max", "sum", "round", "abs", "tuple", "list", "bool", "prod", "get"}


@functools.lru_cache(maxsize=8192)
def _compiled(node: ast.AST | str) -> types.CodeType | None:
    """`None` if running it again could change something."""
    try:
        tree = ast.parse(node if isinstance(node, str) else ast.unparse(node), mode="eval")
    except SyntaxError:
        return None
    for inner in ast.walk(tree):
        if isinstance(inner, ast.Call) and last_name(inner) not in _PURE:
            return None
    return compile(tree, "<expression>", "eval")


@dataclasses.dataclass(eq=False)
class Made:
    """One layer, or one run of a function of the model, and the call that made it."""

    node: ast.AST
    step: Step
    value: object
    callee: object = None
    activation: Activation | None = None
    key: Hashable = None


@dataclasses.dataclass(eq=False)
class Use:
    """One call of a layer."""

    module: NativeModel
    method: str
    arguments: dict[str, object]
    step: Step | None
    time: int
    output: object = None
    key: Hashable = None

    @property
    def has_input(self) -> bool:
        return any(map(is_array, self.arguments.values()))

    @property
    def input(self) -> Array:
        return next(value for value in self.arguments.values() if is_array(value))


class Facts:
    """All traces together, by node and by layer."""

    def __init__(self) -> None:
        self.activations: dict[ast.AST, list[Activation]] = defaultdict(list)
        self.steps: dict[ast.AST, list[Step]] = defaultdict(list)
        self.made: dict[ast.AST, list[Made]] = defaultdict(list)
        self.uses: dict[Hashable, list[Use]] = defaultdict(list)
        self.modules: dict[Hashable, NativeModel] = {}
        self.keys: dict[int, Hashable] = {}  # By the `id` of a layer, which its facts keep alive.
        self.origins: dict[Hashable, tuple[ast.AST, type]] = {}  # Where each layer was made.
        self.reached: set[ast.AST] = set()

    def first_use(self, made: Made) -> Use | None:
        """In the trace that made it, or else in another of the same configuration."""
        uses = [use for use in self.uses.get(made.key, ()) if use.has_input]
        later = (use for use in uses if use.time > made.step.time)
        return next(later, uses[0] if uses else None)


def is_array(value: object) -> TypeGuard[Array]:
    return isinstance(value, jax.Array | jax.core.Tracer | np.ndarray)


def holds_arrays(value: object) -> bool:
    if isinstance(value, list | tuple):
        return any(map(holds_arrays, value))
    if isinstance(value, Mapping):
        return any(map(holds_arrays, value.values()))
    return is_array(value)


def width_of(value: object) -> int | None:
    """The size of an array's last axis."""
    if not is_array(value):
        return None
    return value.shape[-1] if value.shape else 1


def first_width(value: object) -> int | None:
    """The width of a result, or of the first array in it."""
    while isinstance(value, list | tuple | Mapping) and value:
        value = next(iter(value.values())) if isinstance(value, Mapping) else value[0]
    return width_of(value)


def widths_in(value: object) -> int | tuple[object, ...] | None:
    return tuple(map(widths_in, value)) if isinstance(value, list | tuple) else width_of(value)
