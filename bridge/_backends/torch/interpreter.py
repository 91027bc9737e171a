"""Running an exported graph with JAX's operations."""

from __future__ import annotations

import dataclasses
import math
import operator as python
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import torch
from jax import lax
from torch.fx import GraphModule, Node

from bridge._backends.torch import control, integers, schemas, tensors
from bridge._backends.torch.decomposing import decomposed
from bridge._backends.torch.lines import Line, at, caller_at
from bridge._backends.torch.memory import Cell, View, with_gradient_of
from bridge._backends.torch.operators import Site, Unsupported, lowering_of
from bridge._backends.torch.operators.table import Array, cast
from bridge._backends.torch.padding import Padding, is_padded
from bridge._backends.torch.schemas import Operator
from bridge._backends.torch.views import update_for
from bridge._backends.torch.watching import is_detached, line_of
from bridge._core.errors import BridgeError, BridgeValueError, MissingKeyError

# A node's value is a `Cell`, a list of values, a graph, or a constant.
Value = Any
# What Python does with numbers that were read from tensors, where its own operators cannot.
_ON_NUMBERS: dict[Any, Callable[..., Any]] = {
    torch.sym_float: lambda x: jnp.asarray(x, float),
    torch.sym_int: lambda x: jnp.asarray(x).astype(int),
    math.trunc: lambda x: jnp.asarray(x).astype(int),
    math.floor: lambda x: jnp.floor(x).astype(int),
    math.ceil: lambda x: jnp.ceil(x).astype(int),
    torch.sym_max: jnp.maximum,
    torch.sym_min: jnp.minimum,
    torch.sym_not: jnp.logical_not,
    torch.sym_ite: jnp.where,
    torch.sym_sqrt: jnp.sqrt,
    torch.sym_sum: sum,
}
_NUMBER_TYPES = {
    torch.SymInt: torch.int64,
    torch.SymFloat: torch.float64,
    torch.SymBool: torch.bool,
    int: torch.int64,
    float: torch.float64,
    bool: torch.bool,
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


def read(values: Any) -> Any:
    return jax.tree.map(lambda each: each.read() if isinstance(each, Cell) else each, values)


def _like(node: Node) -> Any:
    return node.meta.get("val")


def _type_of(like: Any) -> torch.dtype:
    return like.dtype if isinstance(like, torch.Tensor) else _NUMBER_TYPES[type(like)]


def _mapped(function: Callable[[Node], Any], arguments: Any) -> Any:
    """With plain lists, which JAX can look into."""
    if isinstance(arguments, Node):
        return function(arguments)
    if isinstance(arguments, list | tuple):
        return [_mapped(function, each) for each in arguments]
    if isinstance(arguments, Mapping):
        return {name: _mapped(function, each) for name, each in arguments.items()}
    return arguments


@dataclasses.dataclass(frozen=True)
class Interpreter:
    """Runs graphs. Each node gets a copy that knows its line, and whether gradients pass."""

    keys: Keys
    padding: Padding = dataclasses.field(default_factory=Padding)
    line: Line | None = None
    is_detached: bool = False

    def run(self, graph: GraphModule, inputs: Sequence[Value]) -> Value:
        values: dict[Node, Value] = {}
        remaining = iter(inputs)
        for node in graph.graph.nodes:
            if node.op == "placeholder":
                values[node] = next(remaining)
            elif node.op == "get_attr":
                found = python.attrgetter(node.target)(graph)
                values[node] = Cell(tensors.to_constant(found)) if torch.is_tensor(found) else found
            elif node.op == "output":
                return _mapped(values.__getitem__, node.args[0])
            else:
                here = dataclasses.replace(
                    self,
                    line=line_of(node) or self.line,
                    is_detached=self.is_detached or is_detached(node),
                )
                values[node] = here._checked(node, values)
        raise AssertionError("A graph ends with its output.")

    def _checked(self, node: Node, values: Mapping[Node, Value]) -> Value:
        try:
            return caller_at(self.line)(lambda: self._call(node, values))
        except BridgeError:
            raise
        except Exception as error:
            detail = str(error) if isinstance(error, Unsupported) else "with these arguments"
            operator = " ".join(filter(None, (str(node.target), detail)))
            raise BridgeValueError(
                f"bridge cannot run {operator} in JAX. The model uses it{at(self.line)}. Write "
                "that line with other operators."
            ) from (None if isinstance(error, Unsupported) else error)

    def _call(self, node: Node, values: Mapping[Node, Value]) -> Value:
        target: Any = node.target
        if isinstance(target, Operator):
            return self._operator(node, target, values)
        args = _mapped(values.__getitem__, node.args)
        if target is python.getitem:
            return args[0][args[1]]
        if not isinstance(target, torch._ops.HigherOrderOperator):
            return Cell(_ON_NUMBERS.get(target, target)(*read(args)))
        if target.name() == "wrap_with_set_grad_enabled":
            return dataclasses.replace(self, is_detached=not args[0]).run(args[1], args[2:])
        if target.name() == "wrap_with_autocast":  # Each result's type says what it did.
            return self.run(args[4], args[5:])
        return [Cell(x) for x in control.lower(target.name(), self._run_on_arrays, read(args))]

    def _run_on_arrays(self, graph: GraphModule, arrays: Sequence[Array]) -> list[Array]:
        cells = [Cell(x) if hasattr(x, "dtype") else x for x in arrays]
        return jax.tree.leaves(read(self.run(graph, cells)))  # type: ignore[no-any-return]

    def _operator(self, node: Node, operator: Operator, values: Mapping[Node, Value]) -> Value:
        given = schemas.named(operator, node.args, node.kwargs)
        cells = {each: values[each] for each in node.all_input_nodes}
        arrays, twin = read(list(cells.values())), schemas.out_of_place(operator)
        arrays = dict(zip(cells, arrays, strict=True))
        result = self._evaluate(node, twin, arrays, cells)
        if destinations := [cells[given[name]] for name in schemas.destinations(operator)]:
            for cell, new in zip(destinations, jax.tree.leaves(result), strict=True):
                self._write(cell, new)
            return destinations if isinstance(result, list) else destinations[0]

        def cell(position: int | None, value: Array, like: Any) -> Cell | None:
            base = next((each for each in cells if _shares_memory(_like(each), like)), None)
            if base is None:
                return None if value is None else Cell(value)

            def look(array: Array) -> Array:
                again = self._evaluate(node, twin, {**arrays, base: array}, cells, array.dtype)
                return again if position is None else again[position]

            args = schemas.bound(twin, *_mapped(arrays.__getitem__, (node.args, node.kwargs)))[0]
            return View(cells[base], value, look, update_for(twin, args, _like(base), like))

        if isinstance(result, list):
            return [cell(i, x, _like(node)[i]) for i, x in enumerate(result)]
        return cell(None, result, _like(node))

    def _write(self, cell: Cell, new: Array) -> None:
        is_hidden = self.is_detached and jnp.issubdtype(new.dtype, jnp.inexact)
        cell.write(with_gradient_of(new, cell.read()) if is_hidden else new)

    def _evaluate(
        self,
        node: Node,
        operator: Operator,
        arrays: Mapping[Node, Any],
        cells: Mapping[Node, Value],
        dtype: Any = None,
    ) -> Array | list[Array]:
        """The operator's results, in the types that PyTorch gives them, unless `dtype` is given."""
        args, kwargs = schemas.bound(
            operator, *_mapped(arrays.__getitem__, (node.args, node.kwargs))
        )
        likes = schemas.bound(operator, *_mapped(_like, (node.args, node.kwargs)))[0]
        is_several = isinstance(_like(node), list | tuple)
        results = list(_like(node)) if is_several else [_like(node)]
        present = [like for like in results if like is not None]
        if not present:
            if is_several:
                return []
            raise Unsupported
        if is_padded((likes, results)):
            if schemas.name_of(operator) == "sym_size":
                return self.padding.real_sizes(likes[0]).get(args[1] % likes[0].ndim)
            self.padding.measure(operator, args, results)
            dim = schemas.named(operator, node.args, node.kwargs).get("dim")
            args = self.padding.prepared(operator, args, likes, _mapped(_like, dim), results)
        shapes = [self.padding.shape(like) for like in results]
        types = [None if x is None else dtype or tensors.jax_type(_type_of(x)) for x in results]
        is_wide = integers.needs_64_bits(operator, [args, kwargs], _type_of(present[0]))
        if is_wide and _type_of(present[0]) == torch.int64 and dtype is None:
            types[0] = jnp.dtype("int64")
        first_type = next(each for each in types if each is not None)
        if not is_wide:
            args = jax.tree.map(lambda x: integers.for_floats(operator, x, first_type), args)
        site = Site(shapes, first_type, likes, lambda: self.keys.draw(self.line))
        with integers.context(is_wide):
            found = self._lowered(node, operator, site, args, kwargs, arrays)
            found = list(found) if is_several else [found]
            found = [
                None if to is None else self._finished(x, shape, to)
                for x, shape, to in zip(found, shapes, types, strict=True)
            ]
        for position, new in site.written.items():
            cell = cells[schemas.bound(operator, node.args, node.kwargs)[0][position]]
            cell.write(cast(new, cell.read().dtype))
        return found if is_several else found[0]

    def _lowered(
        self,
        node: Node,
        operator: Operator,
        site: Site,
        args: list[Any],
        kwargs: dict[str, Any],
        arrays: Mapping[Node, Any],
    ) -> Any:
        if not any(map(math.prod, site.shapes)):
            nothing = [jnp.zeros(shape, site.dtype) for shape in site.shapes]
            return nothing if isinstance(_like(node), list | tuple) else nothing[0]
        if (lowering := lowering_of(operator)) is not None:
            try:
                return lowering(site, *args, **kwargs)
            except Unsupported as error:
                if error.args:
                    raise
        outs = schemas.destinations(node.target) if node.target is not operator else []  # type: ignore[arg-type]
        given = node.args, {name: x for name, x in node.kwargs.items() if name not in outs}
        graph = None if is_padded(site.likes) else decomposed(operator, *given)
        if graph is None:
            raise Unsupported
        inputs: list[Cell] = []
        _mapped(lambda each: inputs.append(Cell(arrays[each])), given)
        result = read(self.run(graph, inputs))
        is_boxed = isinstance(result, list) and not isinstance(_like(node), list | tuple)
        return result[0] if is_boxed else result

    def _finished(self, value: Array, shape: tuple[int, ...], dtype: Any) -> Array:
        value = cast(value, dtype)
        if value.shape != shape:
            raise ValueError(f"The result has shape {value.shape}, and PyTorch's has {shape}.")
        return lax.stop_gradient(value) if self.is_detached else value


def _shares_memory(a: Any, b: Any) -> bool:
    are_tensors = isinstance(a, torch.Tensor) and isinstance(b, torch.Tensor)
    return are_tensors and a.untyped_storage() is b.untyped_storage()
