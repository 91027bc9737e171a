"""An operator that has no lowering, in terms of others, by PyTorch's own decompositions."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Mapping, Sequence

import torch
from torch._decomp import decomposition_table
from torch._subclasses import FakeTensorMode
from torch.fx.experimental.proxy_tensor import make_fx
from torch.fx.experimental.symbolic_shapes import ShapeEnv

from bridge._backends.torch.exporting import tracing
from bridge._backends.torch.padding import Padding, is_padded
from bridge._backends.torch.schemas import Argument, Operator, like_of, mapped

_graphs: dict[Hashable, torch.fx.GraphModule | None] = {}


def _definition(operator: Operator) -> Callable[..., object] | None:
    if operator.has_kernel_for_dispatch_key(torch._C.DispatchKey.CompositeImplicitAutograd):
        return operator.decompose
    return decomposition_table.get(operator)


def decomposed(
    operator: Operator, args: Sequence[Argument], kwargs: Mapping[str, Argument], padding: Padding
) -> torch.fx.GraphModule | None:
    """A graph that takes the values of the nodes among the arguments, in their order."""
    nodes: list[torch.fx.Node] = []
    mapped(nodes.append, (args, kwargs))
    likes = list(map(like_of, nodes))
    definition = _definition(operator)
    if definition is None or not all(isinstance(like, torch.Tensor) for like in likes):
        return None
    specs = tuple((padding.shape(x), None if is_padded(x) else x.stride(), x.dtype) for x in likes)
    key = operator, specs, repr(mapped(lambda _: ..., (args, kwargs)))

    def call(*given: torch.Tensor) -> object:
        remaining = iter(given)
        filled = mapped(lambda _: next(remaining), (args, kwargs))
        result = definition(*filled[0], **filled[1])
        return list(result) if isinstance(result, tuple) else result

    if key not in _graphs:
        with tracing():
            with FakeTensorMode(
                allow_non_fake_inputs=True, shape_env=ShapeEnv(), static_shapes=True
            ):
                example = [
                    torch.empty(shape, dtype=dtype)
                    if strides is None
                    else torch.empty_strided(shape, strides, dtype=dtype)
                    for shape, strides, dtype in specs
                ]
            try:
                graph = make_fx(call, tracing_mode="fake")(*example)
            except Exception:  # It covers only some arguments, or needs their values.
                graph = None
        is_circular = graph is not None and any(n.target is operator for n in graph.graph.nodes)
        _graphs[key] = None if is_circular else graph
    return _graphs[key]
