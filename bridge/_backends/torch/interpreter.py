"""Running an exported graph with JAX's operations."""

from __future__ import annotations

import dataclasses
import functools
import math
import operator
from collections.abc import Callable, Iterable, Iterator, Sequence

import jax
import jax.numpy as jnp
import torch
from torch.fx import GraphModule, Node

from bridge._backends.torch import control, tensors, watching
from bridge._backends.torch.applying import Application, Setting, Value
from bridge._backends.torch.lines import Line, at, caller_at
from bridge._backends.torch.memory import Cell, read
from bridge._backends.torch.operators import Unsupported
from bridge._backends.torch.operators.table import Array, constant
from bridge._backends.torch.schemas import VMAP_END, VMAP_START, Operator, mapped
from bridge._core.errors import BridgeError, BridgeValueError

Values = dict[Node, Value]
# What Python does with numbers that were read from tensors, where its own operators cannot.
_ON_NUMBERS: dict[object, Callable[..., Array]] = {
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


def _name(node: Node) -> str:
    return getattr(node.target, "__name__", "")


@dataclasses.dataclass(frozen=True)
class Interpreter:
    setting: Setting

    def run(self, graph: GraphModule, inputs: Sequence[Value]) -> Value:
        """The value of the graph's output."""
        values: Values = dict(zip(graph.graph.find_nodes(op="placeholder"), inputs, strict=True))
        for node in graph.graph.find_nodes(op="get_attr"):
            found = operator.attrgetter(node.target)(graph)
            if torch.is_tensor(found):
                found = Cell(constant(tensors.to_constant(found)))
            values[node] = found
        self._run_nodes((each for each in graph.graph.nodes if each.op == "call_function"), values)
        return mapped(values.__getitem__, graph.graph.output_node().args[0])

    def _with(self, line: Line | None = None, is_detached: bool | None = None) -> Interpreter:
        """With whichever of the two is known."""
        old = self.setting
        is_detached = old.is_detached if is_detached is None else is_detached
        return Interpreter(dataclasses.replace(old, line=line or old.line, is_detached=is_detached))

    def _run_nodes(self, nodes: Iterable[Node], values: Values) -> None:
        remaining = iter(nodes)
        for node in remaining:
            here = self._with(line=watching.line_of(node), is_detached=watching.is_detached(node))
            if _name(node) == VMAP_START:
                step = functools.partial(here._vmap, node, list(_inside_vmap(remaining)), values)
            else:
                step = functools.partial(here._call, node, values)
            try:
                values[node] = caller_at(here.setting.line)(step)
            except BridgeError:
                raise
            except Exception as error:
                is_expected = isinstance(error, Unsupported)
                name = str(node.target) if isinstance(node.target, Operator) else _name(node)
                detail = str(error) if is_expected else "with these arguments"
                raise BridgeValueError(
                    f"bridge cannot run {f'{name} {detail}'.strip()} in JAX. The model uses it"
                    f"{at(here.setting.line)}. Write that line with other operators."
                ) from (None if is_expected else error)

    def _call(self, node: Node, values: Values) -> Value:
        target = node.target
        if isinstance(target, Operator):
            return Application(node, values, self.setting, self.run).result()
        args = mapped(values.__getitem__, node.args)
        if target is operator.getitem:
            return args[0][args[1]]
        if not isinstance(target, torch._ops.HigherOrderOperator):
            is_known = target in _ON_NUMBERS or getattr(operator, _name(node), None) is target
            if isinstance(target, str) or not is_known:
                raise Unsupported
            return Cell(_ON_NUMBERS.get(target, target)(*read(args)))
        if target.name() == "wrap_with_set_grad_enabled":
            return self._with(is_detached=not args[0]).run(args[1], args[2:])
        if target.name() == "wrap_with_autocast":  # Each result's type says what it did.
            return self.run(args[4], args[5:])
        return jax.tree.map(Cell, control.lower(target.name(), self._run_on_arrays, read(args)))

    def _run_on_arrays(self, graph: GraphModule, arrays: Sequence[Array]) -> list[Array]:
        cells = [Cell(x) if hasattr(x, "dtype") else x for x in arrays]
        return jax.tree.leaves(read(self.run(graph, cells)))

    def _vmap(self, start: Node, nodes: list[tuple[Node, bool]], values: Values) -> None:
        """`torch.vmap` leaves its body in the graph, between nodes that add and remove the axis."""
        size, randomness = start.args
        if randomness == "different":
            raise Unsupported("with different random numbers for each example")
        own = [node for node, is_own in nodes if is_own]
        inputs = [node for node in own if _name(node) == "_add_batch_dim"]
        outputs = [node for node in own if _name(node) == "_remove_batch_dim"]
        body = [node for node, _ in nodes if node not in inputs and node not in outputs]

        def operand(node: Node) -> Node:
            assert isinstance(node.args[0], Node)
            return node.args[0]

        def one(*arrays: Array) -> list[Array]:
            inner = {**values, **dict(zip(inputs, map(Cell, arrays), strict=True))}
            self._run_nodes(body, inner)
            return [inner[operand(node)].read() for node in outputs]

        axes = tuple(node.args[1] for node in inputs), [node.args[3] for node in outputs]
        results = jax.vmap(one, *axes, axis_size=size)(*(values[operand(n)].read() for n in inputs))  # type: ignore[arg-type]
        values.update(zip(outputs, map(Cell, results), strict=True))


def _inside_vmap(nodes: Iterator[Node]) -> Iterator[tuple[Node, bool]]:
    """The nodes up to the end of a vmap, and whether each is outside any inner one."""
    depth = 0
    for node in nodes:
        if _name(node) == VMAP_START:
            depth += 1
        elif _name(node) == VMAP_END:
            depth -= 1
        if depth < 0:
            return
        yield node, depth == 0
