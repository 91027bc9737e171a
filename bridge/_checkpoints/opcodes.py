"""A pickle's opcodes, followed here. Nothing that a file names is imported or run."""

from __future__ import annotations

import dataclasses
import itertools
import pickletools
from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from bridge._checkpoints.stored import Source, check_count, dtype_named

# What a pickle's instructions build, unchecked: plain data, `Global`, `Span` and `StandIn`.
# Using it as what it is not raises, and `stored.reading` reports that as a damaged file.
Unpickled: TypeAlias = Any

_OPCODES = {ord(op.code): op for op in pickletools.opcodes}
_LONG_BYTES = {"BINBYTES": 4, "BINBYTES8": 8, "BYTEARRAY8": 8}
_CONSTANTS = {"NONE": None, "NEWTRUE": True, "NEWFALSE": False}
_EMPTY = {"EMPTY_LIST": list, "EMPTY_SET": list, "EMPTY_DICT": dict, "EMPTY_TUPLE": tuple}
NUMPY = (
    "numpy",
    "numpy.core.multiarray",
    "numpy._core.multiarray",
    "numpy.core.numeric",
    "numpy._core.numeric",
)


class Global(NamedTuple):
    module: str
    name: str


class Span(NamedTuple):
    """Bytes that are left in the file."""

    offset: int
    size: int


@dataclasses.dataclass(eq=False)
class StandIn:
    """An object of any class, holding only what the file gave it."""

    kind: Global
    args: tuple[Unpickled, ...]
    state: Unpickled = None
    items: dict[Hashable, Unpickled] = dataclasses.field(default_factory=dict)
    elements: list[Unpickled] = dataclasses.field(default_factory=list)


def _hashable(key: Unpickled, depth: int = 0) -> Hashable:
    """A dict's key as a number or text. Hashing nested tuples can take exponential time."""
    if isinstance(key, StandIn):
        if key.kind.module in NUMPY and key.kind.name == "scalar":
            return _scalar(*key.args)
        fields = key.state.values() if isinstance(key.state, dict) else ()
        key = (*key.args, *fields)  # Such as an enum member, or a frozen dataclass.
    if isinstance(key, tuple | list):
        if depth > 1:
            return "?"
        return "/".join(str(_hashable(part, depth + 1)) for part in key[:16])
    return key.decode("utf-8", "backslashreplace") if isinstance(key, bytes) else key


def _scalar(dtype: Unpickled, data: Unpickled = b"") -> Hashable:
    if isinstance(data, StandIn):  # Protocol 2 has bytes as text.
        data = (data.args or ("",))[0].encode("latin-1")
    return _hashable(np.frombuffer(data, dtype_in(dtype)).item()) if data else ""


def assign(mapping: dict[Hashable, Unpickled], pairs: Iterable[Sequence[Unpickled]]) -> None:
    for key, value in pairs:
        name = first = _hashable(key)
        for repeat in itertools.count(1):  # Keys that print alike must not hide each other.
            if name not in mapping:
                break
            name = f"{first}~{max(repeat, len(mapping))}"
        mapping[name] = value


def _call(function: object, args: object) -> StandIn:
    if not isinstance(function, Global) or type(args) is not tuple:
        return StandIn(Global("", ""), ())
    if function.name == "_reconstructor" and args and isinstance(args[0], Global):
        return StandIn(args[0], args[2] if type(args[2]) is tuple else args[2:])
    return StandIn(function, args)


def run(source: Source, persistent: Callable[[Unpickled], Unpickled] | None = None) -> Unpickled:
    """The next pickle in `source`. `persistent` gives what it refers to outside itself."""
    stack: list[Unpickled] = []
    marks: list[int] = []
    memo: dict[int, Unpickled] = {}

    def pop(count: int | None = None) -> list[Unpickled]:
        """The top `count` items, or those since the last mark."""
        start = marks.pop() if count is None else len(stack) - count
        if start < 0:
            raise ValueError("an instruction lacks its operands")
        taken, stack[start:] = stack[start:], []
        return taken

    for step in itertools.count():
        check_count(step // 50)
        check_count(len(stack) + len(marks))
        op = _OPCODES[source.read(1)[0]]
        name = op.name
        if name in _LONG_BYTES:
            size = int.from_bytes(source.read(_LONG_BYTES[name]), "little")
            stack.append(Span(source.skip(size), size))
            continue
        arg: Unpickled = op.arg.reader(source) if op.arg else None  # type: ignore[arg-type]
        if name == "STOP":
            return stack.pop()
        if name in ("PROTO", "FRAME", "READONLY_BUFFER"):
            continue
        if name == "MARK":
            marks.append(len(stack))
        elif name in ("MEMOIZE", "PUT", "BINPUT", "LONG_BINPUT"):
            memo[len(memo) if arg is None else arg] = stack[-1]
        elif name in ("GET", "BINGET", "LONG_BINGET", "DUP"):
            stack.append(stack[-1] if arg is None else memo[arg])
        elif name in ("POP", "POP_MARK"):
            pop(1 if name == "POP" else None)
        elif name in _CONSTANTS or name in _EMPTY:
            stack.append(_EMPTY[name]() if name in _EMPTY else _CONSTANTS[name])
        elif name.startswith("TUPLE"):
            stack.append(tuple(pop(int(name[5:]) if name[5:] else None)))
        elif name in ("LIST", "FROZENSET"):
            stack.append(pop())
        elif name in ("APPEND", "APPENDS", "ADDITEMS"):
            items = pop(1 if name == "APPEND" else None)
            sequence = stack[-1].elements if isinstance(stack[-1], StandIn) else stack[-1]
            sequence.extend(items)
        elif name in ("DICT", "SETITEM", "SETITEMS"):
            items = pop(2 if name == "SETITEM" else None)
            if name == "DICT":
                stack.append({})
            mapping = stack[-1].items if isinstance(stack[-1], StandIn) else stack[-1]
            assign(mapping, zip(items[::2], items[1::2], strict=True))
        elif name in ("GLOBAL", "STACK_GLOBAL"):
            parts = pop(2) if arg is None else arg.split(" ", 1)
            if not all(isinstance(part, str) for part in parts):
                raise ValueError("a class's name is not text")
            stack.append(Global(*parts))
        elif name in ("REDUCE", "NEWOBJ", "NEWOBJ_EX"):
            stack.append(_call(*pop(3 if name == "NEWOBJ_EX" else 2)[:2]))
        elif name == "BUILD":
            (state,) = pop(1)
            stack[-1].state = state
        elif name == "BINPERSID" and persistent:
            stack.append(persistent(*pop(1)))
        elif op.arg and not op.stack_before and op.stack_after[0].name != "any":
            stack.append(arg)  # A number, text or short bytes.
        else:
            raise ValueError(
                f"it uses the instruction {name}, which needs the program that wrote it"
            )


def dtype_in(node: Unpickled) -> np.dtype:
    code = node.args[0]
    if isinstance(code, Global):
        return dtype_named(
            code.name
            if code.module.partition(".")[0] in ("ml_dtypes", "numpy", "jaxlib", "jax")
            else None
        )
    if not (isinstance(code, str) and code[0] in "biufcOUSV" and code[1:].isdigit()):
        raise ValueError("it holds an array of an unknown dtype")
    dtype = (
        dtype_named("bfloat16") if code == "V2" else np.dtype(code[0] if code[0] == "O" else code)
    )
    return dtype.newbyteorder(">") if node.state and node.state[1] == ">" else dtype
