"""One node's operator, applied to the tensors that its arguments stand for."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
import torch
from torch.fx import GraphModule, Node

from bridge._backends.torch import integers, schemas, tensors
from bridge._backends.torch.decomposing import decomposed
from bridge._backends.torch.lines import Line, at
from bridge._backends.torch.memory import Cell, View, read, with_gradient_of
from bridge._backends.torch.operators import Site, Unsupported, lowering_of
from bridge._backends.torch.operators.table import Array, cast
from bridge._backends.torch.padding import Padding, is_padded
from bridge._backends.torch.schemas import Argument, Operator, like_of, mapped
from bridge._backends.torch.views import is_identity, shares_memory, update_for
from bridge._core.errors import MissingKeyError
from bridge._core.types import Shape

# A node's value is a `Cell`, a list of values, a graph, or a constant.
Value: TypeAlias = Any
Arrays = Mapping[Node, Array]
_NUMBER_TYPES: dict[type, torch.dtype] = {
    **dict.fromkeys((int, torch.SymInt), torch.int64),
    **dict.fromkeys((float, torch.SymFloat), torch.float64),
    **dict.fromkeys((bool, torch.SymBool), torch.bool),
}


class Keys:
    """A new key for each random operator."""

    def __init__(self, key: jax.Array | None) -> None:
        self._key, self._count = key, 0

    def draw(self, line: Line | None) -> jax.Array:
        if self._key is None:
            raise MissingKeyError(
                f"The model draws random numbers{at(line)}, but has no key for them. Pass "
                "key=jax.random.key(0), or use model.eval() if the randomness is dropout."
            )
        self._count += 1
        return jax.random.fold_in(self._key, self._count)


@dataclasses.dataclass(frozen=True)
class Setting:
    """What a whole run shares; then the user's line, and whether autograd is off there."""

    keys: Keys
    padding: Padding
    is_read: bool
    bounds: integers.Bounds = dataclasses.field(default_factory=integers.Bounds)
    line: Line | None = None
    is_detached: bool = False


def _type_of(like: object) -> torch.dtype:
    return like.dtype if isinstance(like, torch.Tensor) else _NUMBER_TYPES[type(like)]


class Application:
    def __init__(
        self,
        node: Node,
        values: Mapping[Node, Value],
        setting: Setting,
        run: Callable[[GraphModule, Sequence[Cell]], Value],
    ) -> None:
        assert isinstance(node.target, Operator)
        self._written = node.target
        self._operator = schemas.out_of_place(self._written)
        self._arguments: tuple[Sequence[Argument], Mapping[str, Argument]] = node.args, node.kwargs
        self._cells = {each: values[each] for each in node.all_input_nodes}
        self._setting, self._run = setting, run
        self._is_several = isinstance(like_of(node), list | tuple)
        self._results = list(like_of(node)) if self._is_several else [like_of(node)]

    def result(self) -> Value:
        arrays = {node: read(cell) for node, cell in self._cells.items()}
        found = self._evaluate(arrays) if self._results else []
        given = schemas.named(self._written, *self._arguments)
        cells = [self._cells[given[name]] for name in schemas.destinations(self._written)]
        for cell, new in zip(cells, found, strict=False):
            old = cell.owner.read()
            cell.write(new)
            if self._setting.is_detached and jnp.issubdtype(old.dtype, jnp.inexact):
                cell.owner.write(with_gradient_of(cell.owner.read(), old))  # Autograd saw nothing.
        cells = cells or [self._cell(i, value, arrays) for i, value in enumerate(found)]
        return cells if self._is_several else cells[0]

    def _cell(self, position: int, value: Array | None, arrays: Arrays) -> Cell | None:
        like = self._results[position]
        base = next((each for each in self._cells if shares_memory(like_of(each), like)), None)
        if is_identity(self._operator, self._arguments[0]):
            base = self._arguments[0][0]
        if base is None or value is None:
            return None if value is None else Cell(value)

        def look(array: Array) -> Array:
            is_same_type = like_of(base).dtype == like.dtype  # Then it may be given positions.
            dtype = array.dtype if is_same_type else None
            seen = self._evaluate({**arrays, base: array}, dtype)[position]
            assert seen is not None
            return seen

        update = update_for(self._operator, self._bound(arrays.__getitem__)[0], like_of(base), like)
        return View(self._cells[base], value, look, update)

    def _bound(
        self, function: Callable[[Node], object]
    ) -> tuple[list[Argument], dict[str, Argument]]:
        return schemas.bound(self._operator, *mapped(function, self._arguments))

    def _evaluate(self, arrays: Arrays, dtype: np.dtype | None = None) -> list[Array | None]:
        """The results, in the types that PyTorch gives them unless `dtype` is given."""
        operator, results, setting = self._operator, self._results, self._setting
        (args, kwargs), likes = self._bound(arrays.__getitem__), self._bound(like_of)[0]
        first = next((_type_of(like) for like in results if like is not None), None)
        if first is None:
            raise Unsupported
        if is_padded((likes, results)):
            if schemas.name_of(operator) == "sym_size":
                return [setting.padding.real_sizes(likes[0])[args[1] % likes[0].ndim]]
            setting.padding.measure(operator, args, results)
            dim = mapped(like_of, schemas.named(operator, *self._arguments).get("dim"))
            args = setting.padding.prepared(operator, args, likes, dim, results)
        shapes = [setting.padding.shape(like) for like in results]
        types = [None if x is None else dtype or tensors.jax_type(_type_of(x)) for x in results]
        bound = setting.bounds.of_result(operator, args, kwargs) if first == torch.int64 else 0
        is_wide = integers.needs_64_bits(args, first, bound)
        if is_wide and first == torch.int64 and dtype is None:
            # Of several results, the later ones are positions, unless they are all parts of one.
            count = len(types) if shares_memory(likes[0], results[0]) else 1
            types[:count] = [np.dtype(np.int64)] * count
        site_type = next(each for each in types if each is not None)
        if not is_wide:
            args = jax.tree.map(lambda x: integers.for_floats(operator, x, site_type), args)
        site = Site(
            shapes, site_type, likes, lambda: setting.keys.draw(setting.line), setting.is_read
        )
        with integers.context(is_wide):
            found = self._lowered(site, args, kwargs, arrays)
            finished = [self._finished(*each) for each in zip(found, shapes, types, strict=True)]
        if first == torch.int64 and finished[0] is not None:
            setting.bounds.note(finished[0], bound)
        for position, new in site.written.items():
            cell = self._bound(self._cells.__getitem__)[0][position]
            cell.write(cast(new, cell.read().dtype))
        return finished

    def _lowered(
        self, site: Site, args: list[Argument], kwargs: dict[str, Argument], arrays: Arrays
    ) -> Sequence[Array]:
        if not any(map(math.prod, site.shapes)):
            return [jnp.zeros(shape, site.dtype) for shape in site.shapes]
        if (lowering := lowering_of(self._operator)) is not None:
            try:
                found = lowering(site, *args, **kwargs)
                return found if self._is_several else [found]
            except Unsupported as error:
                if error.args:
                    raise
        outs = schemas.destinations(self._written)
        given = self._arguments[0], {k: v for k, v in self._arguments[1].items() if k not in outs}
        graph = decomposed(self._operator, *given, self._setting.padding)
        if graph is None:
            raise Unsupported
        inputs: list[Cell] = []
        mapped(lambda node: inputs.append(Cell(arrays[node])), given)
        found = read(self._run(graph, inputs))
        return found if isinstance(found, list) else [found]

    def _finished(self, value: Array, shape: Shape, dtype: np.dtype | None) -> Array | None:
        if dtype is None:
            return None
        value = cast(value, dtype)
        if value.shape != shape:
            raise ValueError(f"The result has shape {value.shape}, and PyTorch's has {shape}.")
        return jax.lax.stop_gradient(value) if self._setting.is_detached else value
