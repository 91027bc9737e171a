"""The arrays in a pickle, found among stand-ins for its objects."""

from __future__ import annotations

import dataclasses
import itertools
from collections.abc import Iterator

import numpy as np

from bridge._checkpoints.opcodes import NUMPY, Span, StandIn, Unpickled, assign, dtype_in, run
from bridge._checkpoints.stored import (
    MAX_ENTRIES,
    Source,
    Stored,
    Unsupported,
    check_depth,
    checked_shape,
)
from bridge._core.buffers import native_order
from bridge._core.path import Keys, as_key

_JAX_ARRAYS = ("_reconstruct_array", "reconstruct_device_array")
_MAPPINGS = ("FlatMapping", "FlatMap", "frozendict", "FrozenDict", "OrderedDict", "State")
_FIELDS = {"ScaleByAdamState": ("count", "mu", "nu"), "TraceState": ("trace",)}


class Walk:
    """Over what `run` made of a pickle in `source`."""

    def __init__(self, source: Source) -> None:
        self.source, self.visits = source, itertools.count()

    def array(
        self, keys: Keys, shape: Unpickled, dtype: Unpickled, fortran: object, data: Unpickled
    ) -> Iterator[Stored]:
        dtype = dtype_in(dtype)
        if dtype.kind == "O":  # Its elements are more of this pickle, so they are inert too.
            yield from self.leaves(data[0] if shape == () else data, keys, len(keys) + 1)
        elif dtype.kind in "US":
            return
        elif isinstance(data, Span):
            yield self.source.array(keys, data.offset, data.size, shape, dtype, bool(fortran))
        else:
            if isinstance(data, StandIn):  # Protocol 2 has bytes as text.
                data = (data.args or ("",))[0]
            flat = np.frombuffer(data.encode("latin-1") if isinstance(data, str) else data, dtype)
            yield Stored.of(
                keys,
                native_order(flat.reshape(checked_shape(shape), order="F" if fortran else "C")),
            )

    def leaves(self, node: Unpickled, keys: Keys, depth: int) -> Iterator[Stored]:
        check_depth(depth // 2)
        if next(self.visits) > min(2 * MAX_ENTRIES, 10_000 + 4 * self.source.size):
            raise ValueError("it repeats its parts more often than any checkpoint does")
        if isinstance(node, StandIn):
            yield from self.inside(node, keys, depth + 1)
        elif type(node) in (dict, list, tuple):
            for key, child in node.items() if isinstance(node, dict) else enumerate(node):
                yield from self.leaves(child, (*keys, as_key(key)), depth + 2)
        elif isinstance(node, bool | float) or (isinstance(node, int) and abs(node) < 2**63):
            yield Stored.of(keys, node)

    def inside(self, node: StandIn, keys: Keys, depth: int) -> Iterator[Stored]:
        (module, name), args, state = node.kind, node.args, node.state
        if module in ("torch._utils", "torch._tensor", "torch.storage"):
            raise Unsupported(
                "it holds PyTorch tensors, but torch.save did not write it. If you trust it, load "
                "it with pickle and save that with torch.save"
            )
        if module in NUMPY and name == "_reconstruct":
            yield from self.array(keys, *state[-4:])
        elif module in NUMPY and name == "_frombuffer":
            yield from (
                self.array(keys, args[2], args[1], args[3] == "F", args[0])
                if len(args) == 4
                else self._permuted(keys, *args)
            )
        elif module in NUMPY and name == "scalar":
            yield from self.array(keys, (), args[0], False, args[1])
        elif module.startswith("jax") and name in _JAX_ARRAYS:
            yield from self.array(keys, *args[2][-4:])  # The dict after it holds nothing of use.
        elif module.startswith("jax") and name == "PRNGKeyArray":
            impl = next(part for part in state["_impl"].args if isinstance(part, str))
            for item in self.leaves(state["_base_array"], keys, depth):
                yield dataclasses.replace(item, key_impl=impl)
        elif not (module in NUMPY and name == "dtype"):
            for child_keys, child in self._fields(node):
                for item in self.leaves(child, (*keys, *child_keys), depth + 1):
                    item.is_optimizer |= module.startswith("optax")
                    yield item

    def _permuted(
        self,
        keys: Keys,
        data: Unpickled,
        dtype: Unpickled,
        shape: Unpickled,
        _: object,
        axes: Unpickled,
    ) -> Iterator[Stored]:
        return (
            Stored.of(keys, item.read().transpose(axes))
            for item in self.array(keys, shape, dtype, False, data)
        )

    @staticmethod
    def _fields(node: StandIn) -> Iterator[tuple[Keys, Unpickled]]:
        name = node.kind.name
        if name in _MAPPINGS and len(node.args) == 1:
            mapping = node.args[0]
            if type(mapping) is list:
                assign(mapping := {}, node.args[0])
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
    found = list(Walk(source).leaves(run(source), keys, 0))
    if required and not found:
        raise ValueError("it holds no arrays")
    return found
