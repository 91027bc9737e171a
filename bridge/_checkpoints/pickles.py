"""Pickles, read by following their opcodes here. Nothing that a file names is imported or run."""

from __future__ import annotations

import dataclasses
import itertools
import pickletools
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from bridge._checkpoints.stored import (
    MAX_ENTRIES,
    Source,
    Stored,
    check_count,
    check_depth,
    checked_shape,
    dtype_named,
)
from bridge._core.buffers import native_order
from bridge._core.path import Keys, as_key

_OPCODES = {ord(op.code): op for op in pickletools.opcodes}
_LONG_BYTES = {"BINBYTES": 4, "BINBYTES8": 8, "BYTEARRAY8": 8}
_CONSTANTS = {"NONE": None, "NEWTRUE": True, "NEWFALSE": False}
_EMPTY = {"EMPTY_LIST": list, "EMPTY_SET": list, "EMPTY_DICT": dict, "EMPTY_TUPLE": tuple}
_TORCH_MAGIC = 0x1950A86A20F9469CFC6C
_NUMPY = (
    "numpy",
    "numpy.core.multiarray",
    "numpy._core.multiarray",
    "numpy.core.numeric",
    "numpy._core.numeric",
)
_JAX_ARRAYS = ("_reconstruct_array", "reconstruct_device_array")
_MAPPINGS = ("FlatMapping", "FlatMap", "frozendict", "FrozenDict", "OrderedDict", "State")
_FIELDS = {"ScaleByAdamState": ("count", "mu", "nu"), "TraceState": ("trace",)}
TORCH = (
    "it is a PyTorch checkpoint; use the model's safetensors file, or save one with "
    "safetensors.torch.save_file"
)


class _Global(NamedTuple):
    module: str
    name: str


class _Span(NamedTuple):
    """Bytes that are left in the file."""

    offset: int
    size: int


@dataclasses.dataclass(eq=False)
class _StandIn:
    """An object of any class, holding only what the file gave it."""

    kind: _Global
    args: tuple[Any, ...]
    state: Any = None
    items: dict[Any, Any] = dataclasses.field(default_factory=dict)
    elements: list[Any] = dataclasses.field(default_factory=list)


def _hashable(key: Any, depth: int = 0) -> Any:
    """A dict's key as a number or text. Hashing nested tuples can take exponential time."""
    if isinstance(key, _StandIn):
        if key.kind.module in _NUMPY and key.kind.name == "scalar":
            return _scalar(*key.args)
        fields = key.state.values() if isinstance(key.state, dict) else ()
        key = (*key.args, *fields)  # Such as an enum member, or a frozen dataclass.
    if isinstance(key, tuple | list):
        if depth > 1:
            return "?"
        return "/".join(str(_hashable(part, depth + 1)) for part in key[:16])
    return key.decode("utf-8", "backslashreplace") if isinstance(key, bytes) else key


def _scalar(dtype: Any, data: Any = b"") -> Any:
    if isinstance(data, _StandIn):  # Protocol 2 has bytes as text.
        data = (data.args or ("",))[0].encode("latin-1")
    return _hashable(np.frombuffer(data, _dtype(dtype)).item()) if data else ""


def _assign(mapping: dict[Any, Any], pairs: Iterable[Sequence[Any]]) -> None:
    for key, value in pairs:
        name = first = _hashable(key)
        for repeat in itertools.count(1):  # Keys that print alike must not hide each other.
            if name not in mapping:
                break
            name = f"{first}~{max(repeat, len(mapping))}"
        mapping[name] = value


def _call(function: Any, args: Any) -> _StandIn:
    if not isinstance(function, _Global) or type(args) is not tuple:
        return _StandIn(_Global("", ""), ())
    if function.name == "_reconstructor" and args and isinstance(args[0], _Global):
        return _StandIn(args[0], args[2] if type(args[2]) is tuple else args[2:])
    return _StandIn(function, args)


def _run(source: Source) -> Any:
    stack: list[Any] = []
    marks: list[int] = []
    memo: dict[int, Any] = {}

    def pop(count: int | None = None) -> list[Any]:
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
            stack.append(_Span(source.skip(size), size))
            continue
        arg: Any = op.arg.reader(source) if op.arg else None  # type: ignore[arg-type]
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
            getattr(stack[-1], "elements", stack[-1]).extend(items)
        elif name in ("DICT", "SETITEM", "SETITEMS"):
            items = pop(2 if name == "SETITEM" else None)
            stack.extend([{}] * (name == "DICT"))
            mapping = stack[-1].items if isinstance(stack[-1], _StandIn) else stack[-1]
            _assign(mapping, zip(items[::2], items[1::2], strict=True))
        elif name in ("GLOBAL", "STACK_GLOBAL"):
            parts = pop(2) if arg is None else arg.split(" ", 1)
            if not all(isinstance(part, str) for part in parts):
                raise ValueError("a class's name is not text")
            stack.append(_Global(*parts))
        elif name in ("REDUCE", "NEWOBJ", "NEWOBJ_EX"):
            stack.append(_call(*pop(3 if name == "NEWOBJ_EX" else 2)[:2]))
        elif name == "BUILD":
            (state,) = pop(1)
            stack[-1].state = state
        elif op.arg and not op.stack_before and op.stack_after[0].name != "any":
            if arg == _TORCH_MAGIC:
                raise ValueError(TORCH)
            stack.append(arg)
        else:
            raise ValueError(
                f"it uses the instruction {name}, which needs the program that wrote it"
            )


def _dtype(node: Any) -> np.dtype[Any]:
    code = node.args[0]
    if isinstance(code, _Global):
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


class _Reader:
    def __init__(self, source: Source) -> None:
        self.source, self.visits = source, itertools.count()

    def array(
        self, keys: Keys, shape: Any, dtype: Any, fortran: Any, data: Any
    ) -> Iterator[Stored]:
        dtype = _dtype(dtype)
        if dtype.kind == "O":  # Its elements are more of this pickle, so they are inert too.
            yield from self.leaves(data[0] if shape == () else data, keys, len(keys) + 1)
        elif dtype.kind in "US":
            return
        elif isinstance(data, _Span):
            yield self.source.array(keys, data.offset, data.size, shape, dtype, bool(fortran))
        else:
            data = (
                (data.args or ("",))[0] if isinstance(data, _StandIn) else data
            )  # Protocol 2 has bytes as text.
            flat = np.frombuffer(data.encode("latin-1") if isinstance(data, str) else data, dtype)
            yield Stored.of(
                keys,
                native_order(flat.reshape(checked_shape(shape), order="F" if fortran else "C")),
            )

    def leaves(self, node: Any, keys: Keys, depth: int) -> Iterator[Stored]:
        check_depth(depth // 2)
        if next(self.visits) > min(2 * MAX_ENTRIES, 10_000 + 4 * self.source.size):
            raise ValueError("it repeats its parts more often than any checkpoint does")
        if isinstance(node, _StandIn):
            yield from self._object(node, keys, depth + 1)
        elif type(node) in (dict, list, tuple):
            for key, child in node.items() if isinstance(node, dict) else enumerate(node):
                yield from self.leaves(child, (*keys, as_key(key)), depth + 2)
        elif isinstance(node, bool | float) or (isinstance(node, int) and abs(node) < 2**63):
            yield Stored.of(keys, node)

    def _object(self, node: _StandIn, keys: Keys, depth: int) -> Iterator[Stored]:
        (module, name), args, state = node.kind, node.args, node.state
        if module.partition(".")[0] == "torch":
            raise ValueError(TORCH)
        if module in _NUMPY and name == "_reconstruct":
            yield from self.array(keys, *state[-4:])
        elif module in _NUMPY and name == "_frombuffer":
            yield from (
                self.array(keys, args[2], args[1], args[3] == "F", args[0])
                if len(args) == 4
                else self._permuted(keys, *args)
            )
        elif module in _NUMPY and name == "scalar":
            yield from self.array(keys, (), args[0], False, args[1])
        elif module.startswith("jax") and name in _JAX_ARRAYS:
            yield from self.array(keys, *args[2][-4:])  # The dict after it holds nothing of use.
        elif module.startswith("jax") and name == "PRNGKeyArray":
            impl = next(part for part in state["_impl"].args if isinstance(part, str))
            for item in self.leaves(state["_base_array"], keys, depth):
                yield dataclasses.replace(item, key_impl=impl)
        elif not (module in _NUMPY and name == "dtype"):
            for child_keys, child in self._fields(node):
                for item in self.leaves(child, (*keys, *child_keys), depth + 1):
                    item.is_optimizer |= module.startswith("optax")
                    yield item

    def _permuted(
        self, keys: Keys, data: Any, dtype: Any, shape: Any, _: Any, axes: Any
    ) -> Iterator[Stored]:
        return (
            Stored.of(keys, item.read().transpose(axes))
            for item in self.array(keys, shape, dtype, False, data)
        )

    @staticmethod
    def _fields(node: _StandIn) -> Iterator[tuple[Keys, Any]]:
        name = node.kind.name
        if name in _MAPPINGS and len(node.args) == 1:
            mapping = node.args[0]
            if type(mapping) is list:
                _assign(mapping := {}, node.args[0])
            yield (), mapping
        elif name in _FIELDS and len(node.args) == len(_FIELDS[name]):
            yield (), dict(zip(_FIELDS[name], node.args, strict=True))
        else:
            yield (), node.args
        yield from (((), node.items), ((), node.elements))
        for state in node.state if type(node.state) is tuple else (node.state,):
            for key, value in state.items() if isinstance(state, dict) else [("_mapping", state)]:
                if key in ("_mapping", "_dict", "_storage", "raw_value", "_raw_value"):
                    yield (), value
                elif key not in ("_hash", "_var_metadata", "_trace_state"):
                    yield (as_key(key),), value


def read(source: Source, keys: Keys = (), required: bool = True) -> list[Stored]:
    found = list(_Reader(source).leaves(_run(source), keys, 0))
    if required and not found:
        raise ValueError("it holds no arrays")
    return found
