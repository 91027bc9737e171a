"""One exported call of a module, as a JAX function."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import NamedTuple, NoReturn

import jax
import numpy as np
import torch
from torch.export.graph_signature import InputKind

from bridge._backends.torch import integers, tensors
from bridge._backends.torch.applying import Keys, Setting, Value
from bridge._backends.torch.exporting import export
from bridge._backends.torch.interpreter import Interpreter
from bridge._backends.torch.losses import warn_of_losses, warn_of_lost_state
from bridge._backends.torch.memory import Cell, read
from bridge._backends.torch.operators import table
from bridge._backends.torch.operators.table import Array, cast
from bridge._backends.torch.padding import Padding
from bridge._backends.torch.running import Request, Run
from bridge._backends.torch.schemas import has_effects
from bridge._backends.torch.shell import Shell
from bridge._core.errors import BridgeValueError, listing
from bridge._core.leaves import is_traced, spec_of
from bridge._core.rehearsing import capturing, natively
from bridge._core.types import PyTree


class Outcome(NamedTuple):
    """What the graph gives.

    Attributes:
        outputs: The output's computed leaves, perhaps padded.
        sizes: For each, the real size of every padded axis.
        written: The new value of each weight that changed, by position.
        kept: What was left in plain attributes, by name.
        overflows: For each output that was worked out in 64 bits, whether it needed them.
    """

    outputs: list[Array]
    sizes: list[dict[int, Array]]
    written: dict[int, Array]
    kept: dict[str, Array]
    overflows: list[Array]


def _drop_dead_code(module: torch.fx.GraphModule) -> None:
    graphs = [each.graph for each in module.modules() if isinstance(each, torch.fx.GraphModule)]
    for node in (node for graph in graphs for node in graph.nodes):
        # When PyTorch cuts out an `autocast` region, a node can lose track of what reads it.
        for operand in node.all_input_nodes:
            operand.users.setdefault(node)
    for graph in graphs:
        graph.eliminate_dead_code(has_effects)


class Program:
    def __init__(self, shell: Shell, request: Request) -> None:
        self._shell, self._request = shell, request
        exported, self._observed = export(shell, request)
        self._graph = exported.graph_module
        _drop_dead_code(self._graph)
        lifted = [s for s in exported.graph_signature.input_specs if s.kind != InputKind.USER_INPUT]
        self._lifted = [self._literal(exported.constants.get(spec.target)) for spec in lifted]  # type: ignore[arg-type]
        self._inputs = self._graph.graph.find_nodes(op="placeholder")[len(lifted) :]
        self._likes = [
            node.meta["val"] if isinstance(node, torch.fx.Node) else node
            for node in self._graph.graph.output_node().args[0]
        ]
        self._compiled = jax.jit(self._interpret, static_argnums=3)
        warn_of_losses(shell, request, self._observed, self._graph.graph)

    def _literal(self, value: object) -> Array:
        if type(value) is not torch.Tensor or value.is_meta:
            raise BridgeValueError(
                f"{type(self._shell.hollow()[0]).__name__} does not export: it makes a tensor "
                "in a way that torch.export does not follow, such as torch.autograd.grad. Take "
                "that step out of the module, and write it in JAX."
            )
        return table.constant(tensors.to_constant(value).copy())

    def __call__(
        self, weights: Sequence[Array], data: Sequence[Array], key: jax.Array | None
    ) -> tuple[PyTree, dict[int, Array], dict[str, Array]]:
        """The output, the weights that changed, and the tensors that were left in attributes."""
        outcome = self._compiled(list(weights), list(data), key, capturing.get())
        if any(not is_traced(each) and each for each in outcome.overflows):
            tensors.check_fits("The output", np.array(2**31))
        outputs = [_unpadded(*each) for each in zip(outcome.outputs, outcome.sizes, strict=True)]
        if natively.get():
            specs = list(map(spec_of, outputs))
            outputs = jax.pure_callback(
                lambda *args: self._eager(specs, *args),
                specs,
                weights,
                data,
                vmap_method="sequential",
            )
        tree, fixed, remaining = self._observed.tree, self._observed.fixed, iter(outputs)
        leaves = [fixed[i] if i in fixed else next(remaining) for i in range(tree.num_leaves)]
        return tree.unflatten(leaves), outcome.written, outcome.kept

    def _interpret(
        self, weights: list[Array], data: list[Array], key: jax.Array | None, is_read: bool
    ) -> Outcome:
        slots, observed = self._shell.slots, self._observed
        if observed.custom_gradients:
            weights, data = _without_gradient(observed.custom_gradients)((weights, data))
        given = [
            w if slot.requires_grad else jax.lax.stop_gradient(w)
            for slot, w in zip(slots, weights, strict=True)
        ]
        inputs: list[Value] = [*given, *self._constants(), *data]  # None is for one never read.
        cells = list(map(Cell, inputs))
        interpreter = Interpreter(Setting(Keys(key), padding := Padding(), is_read))
        results = read(interpreter.run(self._graph, [*map(Cell, self._lifted), *cells]))
        count, first_kept = (
            observed.tree.num_leaves - len(observed.fixed),
            len(results) - len(observed.kept),
        )
        written = {i: cell.read() for i, cell in enumerate(cells) if cell.writes}
        written.update(zip(observed.replaced, results[count:first_kept], strict=True))
        warn_of_lost_state(
            [
                constant.slot.name
                for i, constant in enumerate(self._shell.constants, len(slots))
                if i in written and self._inputs[i].users
            ]
        )
        overflows = []

        def narrowed(value: Array) -> Array:
            if integers.is_wide(value) and integers.is_narrow():
                value, overflow = integers.narrowed(value)
                overflows.append(overflow)
            return value

        return Outcome(
            [narrowed(each) for each in results[:count]],
            [padding.real_sizes(like) for like in self._likes[:count]],
            {i: narrowed(value) for i, value in written.items() if i < len(slots)},
            dict(zip(observed.kept, results[first_kept:], strict=True)),
            overflows,
        )

    def _constants(self) -> list[Array | None]:
        constants, inputs = self._shell.constants, self._inputs[len(self._shell.slots) :]
        pairs = zip(constants, inputs, strict=False)
        if unknown := [c.slot.name for c, node in pairs if c.values is None and node.users]:
            raise BridgeValueError(
                f"The model reads {listing(unknown)}, which has no values, since it is on the meta "
                "device and not in the state_dict. Put only the weights on meta, as "
                "accelerate.init_empty_weights() does, or assign that tensor its values."
            )
        return [
            None if c.values is None else table.constant(tensors.as_constant(c.values))
            for c in constants
        ]

    def _eager(
        self, results: Sequence[jax.ShapeDtypeStruct], weights: list[Array], data: list[Array]
    ) -> list[np.ndarray]:
        """The outputs as PyTorch itself computes them."""
        shell, specs, cpu = self._shell, self._request.specs, torch.device("cpu")
        given = [
            slot.holding(tensors.lent(array, spec.dtype))
            if slot.is_parameter
            else tensors.to_tensor(array, spec.dtype, cpu)
            for slot, array, spec in zip(shell.slots, weights, specs, strict=False)
        ]
        given += [constant.tensor(cpu) for constant in shell.constants]
        given += [
            tensors.lent(x, spec.dtype) for x, spec in zip(data, specs[len(given) :], strict=True)
        ]
        has_fast_path = torch.backends.mha.get_fastpath_enabled()
        torch.backends.mha.set_fastpath_enabled(False)  # It gives other values for padding.
        try:
            with torch.no_grad(), torch.random.fork_rng([]):
                found, _ = Run(shell, self._request, given).call()
        except (IndexError, RuntimeError):  # Outside its domain, as NaN would say in JAX.
            return [np.full(like.shape, cast(np.nan, like.dtype)) for like in results]
        finally:
            torch.backends.mha.set_fastpath_enabled(has_fast_path)
        return [
            tensors.to_numpy(torch.as_tensor(value)).astype(like.dtype)
            for value, like in zip(found, results, strict=False)
        ]


def _unpadded(output: Array, sizes: dict[int, Array]) -> Array:
    if any(map(is_traced, sizes.values())):
        raise BridgeValueError(
            "The shape of the model's output depends on values, so it cannot be traced. Call it "
            "outside jit, or return a mask beside an output of fixed shape."
        )
    return output[tuple(slice(sizes.get(i)) for i in range(output.ndim))] if sizes else output


def _without_gradient(causes: Sequence[str]) -> Callable[[PyTree], PyTree]:
    """The identity, but an error to differentiate."""

    def refuse(*args: object) -> NoReturn:
        raise BridgeValueError(
            f"The model's gradient depends on {listing(dict.fromkeys(causes), 3)}, which "
            "torch.export leaves out. Write it with ordinary operators: `x + (f(x) - x).detach()` "
            "has the value of f(x) and the gradient of x. For checkpointing, set "
            "use_reentrant=False."
        )

    identity = jax.custom_jvp(lambda tree: tree)
    identity.defjvp(refuse)
    return identity
