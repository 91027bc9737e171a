"""PyTorch's operators for branches and loops, which take graphs or functions."""

from __future__ import annotations

from collections.abc import Callable, Sequence

import jax.numpy as jnp
import torch
from jax import lax
from torch.fx import GraphModule

from bridge._backends.torch import integers
from bridge._backends.torch.operators import Unsupported
from bridge._backends.torch.operators.table import Array, as_index
from bridge._backends.torch.schemas import Argument, name_of

Run = Callable[[GraphModule, Sequence[Array]], list[Array]]


def _cond(
    run: Run, test: Array, yes: GraphModule, no: GraphModule, operands: list[Array]
) -> list[Array]:
    return lax.cond(
        jnp.reshape(test, ()) != 0, lambda: run(yes, operands), lambda: run(no, operands)
    )


def _while(
    run: Run, test: GraphModule, body: GraphModule, start: list[Array], fixed: list[Array]
) -> list[Array]:
    return lax.while_loop(
        lambda carry: jnp.reshape(run(test, [*carry, *fixed])[0], ()),
        lambda carry: run(body, [*carry, *fixed]),
        list(map(jnp.asarray, start)),
    )


def _scan(
    run: Run, body: GraphModule, start: list[Array], xs: list[Array], fixed: list[Array]
) -> list[Array]:
    def step(carry: list[Array], x: list[Array]) -> tuple[list[Array], list[Array]]:
        results = run(body, [*carry, *x, *fixed])
        return results[: len(carry)], results[len(carry) :]

    carry, ys = lax.scan(step, start, xs)
    return [*carry, *ys]


def _map(run: Run, body: GraphModule, xs: list[Array], fixed: list[Array]) -> list[Array]:
    return _scan(run, body, [], xs, fixed)


_LOOPS: dict[str, Callable[..., list[Array]]] = {
    "while_loop": _while,
    "scan": _scan,
    "map_impl": _map,
}


def _is_random(graph: GraphModule) -> bool:
    operators = (
        node
        for each in graph.modules()
        for node in each.graph.nodes  # type: ignore[union-attr]
        if torch.Tag.nondeterministic_seeded in getattr(node.target, "tags", ())
    )
    return any(not name_of(n.target).endswith("dropout") or n.args[2] for n in operators)


def lower(name: str, run: Run, args: list[Argument]) -> Array | list[Array]:
    def narrow(value: Array) -> Array:  # Every branch and step must give the same types.
        is_wide = integers.is_wide(value) and integers.is_narrow()
        return integers.narrowed(value)[0] if is_wide else value

    def run_narrow(graph: GraphModule, arrays: Sequence[Array]) -> list[Array]:
        return [narrow(each) for each in run(graph, arrays)]

    if name == "flat_apply" and args[2].endswith(".ModIndex"):  # PyTorch's indexing under vmap.
        return jnp.asarray(args[3]).at[tuple(map(as_index, args[4:]))].get(mode="fill")
    if name == "cond":
        return _cond(run_narrow, *args)
    if name not in _LOOPS:
        raise Unsupported
    if any(_is_random(each) for each in args if isinstance(each, GraphModule)):
        raise Unsupported("with random numbers in its body")
    args = [list(map(narrow, each)) if isinstance(each, list) else each for each in args]
    return _LOOPS[name](run_narrow, *args)
