"""The wrapping cases on the bridges that Flax and Haiku ship, beside bridge's own wrappers.

Each wrapper is brought to one form: its host's weights and state, and a training call on them.
"""

from __future__ import annotations

import traceback
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import numpy as np

import bridge
from bridge.testing._assertions import assert_close, require
from bridge.testing._built_in import SPECIMENS
from bridge.testing._specimen import Example

Pair = tuple[Any, Any]


class Hosted(NamedTuple):
    params: Any
    state: Any
    train: Callable[[Any, Any], Pair]  # From params and state to the output and the new state.
    forgetful: Callable[[], Any] | None = None  # A training call that has nowhere to put state.


def _in_linen(module: Any, variables: Any, *args: Any) -> Hosted:
    def train(params: Any, state: Any) -> Pair:
        return module.apply({"params": params, **state}, *args, mutable=list(state))

    state = {name: tree for name, tree in variables.items() if name != "params"}
    return Hosted(variables["params"], state, train, lambda: module.apply(variables, *args))


def _in_nnx(module: Any, *args: Any, **kwargs: Any) -> Hosted:
    from flax import nnx

    parts: Any = nnx.split(module, nnx.Param, ...)
    graph, params, state = parts

    def train(params: Any, state: Any) -> Pair:
        copy = nnx.merge(graph, *jax.tree.map(lambda leaf: leaf, (params, state)))
        return copy(*args, **kwargs), nnx.state(copy, nnx.BatchStat)

    return Hosted(params, state, train)


def _in_haiku(forward: Callable[[], Any]) -> Hosted:
    import haiku as hk

    net = hk.transform_with_state(forward)
    params, state = net.init(jax.random.key(0))
    return Hosted(params, state, lambda params, state: net.apply(params, state, None))


def _in_torch(module: Any, x: Any) -> Hosted:
    import torch

    def train(params: Any, state: Any) -> Pair:
        module.load_state_dict({**params, **state})
        y = module(torch.tensor(np.asarray(x))).detach().numpy()
        return y, [buffer.numpy() for buffer in module.buffers()]

    return Hosted(dict(module.named_parameters()), dict(module.named_buffers()), train)


def _to_nnx(example: Example) -> Hosted:
    from flax import nnx

    module = nnx.bridge.ToNNX(example.view[0], rngs=nnx.Rngs(0)).lazy_init(example.x)
    for tree in example.weights.values():
        nnx.update(module, tree)
    return _in_nnx(module, example.x, True, mutable=["batch_stats"])


def _to_linen(example: Example) -> Hosted:
    from flax import nnx

    module = nnx.bridge.ToLinen(type(example.weights))
    kinds = {"params": nnx.Param, "batch_stats": nnx.BatchStat}
    variables = {
        name: nnx.to_pure_dict(nnx.state(example.weights, kind)) for name, kind in kinds.items()
    }
    return _in_linen(module, variables, example.x)


def _haiku_as_linen(example: Example) -> Hosted:
    from haiku.experimental import flax

    def nest(tree: Any) -> Any:
        from flax.traverse_util import unflatten_dict

        return unflatten_dict(
            {(*module.split("/"), n): v for module in tree for n, v in tree[module].items()}
        )

    variables = {"params": nest(example.weights[0]), "state": nest(example.weights[1])}
    return _in_linen(flax.Module(example.view[0]), variables, example.x, True)


def _lifted(example: Example) -> Hosted:
    from haiku.experimental import flax

    hosted = _in_haiku(lambda: flax.lift(example.view[0], name="guest")(example.x, True))
    own = [jax.tree.leaves(example.weights[name]) for name in ("params", "batch_stats")]
    params, state = (
        jax.tree.unflatten(jax.tree.structure(tree), leaves)
        for tree, leaves in zip(hosted, own, strict=False)
    )
    return hosted._replace(params=params, state=state)


PEERS: dict[tuple[str, str], tuple[str, Callable[[Example], Hosted]]] = {
    ("linen", "nnx"): ("nnx.bridge.ToNNX", _to_nnx),
    ("nnx", "linen"): ("nnx.bridge.ToLinen", _to_linen),
    ("haiku", "linen"): ("hk.experimental.flax.Module", _haiku_as_linen),
    ("linen", "haiku"): ("hk.experimental.flax.lift", _lifted),
}


def _ours(host: str, example: Example) -> Hosted:
    model, x = example.model().train(), example.x
    if host == "haiku":
        return _in_haiku(lambda: bridge.wrap(model, host)(x))
    wrapper = bridge.wrap(model, host)
    if host == "linen":
        return _in_linen(wrapper, wrapper.init(jax.random.key(0), x), x)
    if host == "nnx":
        return _in_nnx(wrapper, x)
    if host == "torch":
        return _in_torch(wrapper, x)

    def train(module: Any, state: Any) -> Pair:
        return module(x, jax.tree.map(lambda leaf: leaf, state))

    return Hosted(wrapper[0], wrapper[1], train, lambda: wrapper[0](x))


def _step(hosted: Hosted, example: Example) -> None:
    (y, state), (expected, after) = (
        hosted.train(hosted.params, hosted.state),
        example.run(example.weights, example.x, True),
    )
    assert_close(y, expected)
    own = bridge.get_arrays(_viewed(example, after), "batch_stats")
    found = jax.tree.leaves(state)
    require(
        all(
            any(a.shape == b.shape and np.allclose(a, b, atol=1e-5) for b in found)
            for a in own.values()
        ),
        "State differs.",
    )


def _viewed(example: Example, weights: Any) -> Any:
    if example.as_tree is not None:
        return bridge.set_arrays(example.model(), weights)
    return bridge.view(*weights, backend="haiku") if example.model().backend == "haiku" else weights


def _refused(action: Callable[[], Any]) -> str:
    """An error that this file raised itself is a fault here, and no refusal."""
    try:
        action()
    except Exception as error:
        if traceback.extract_tb(error.__traceback__)[-1].filename == __file__:
            raise
        return "refused"
    return "SILENT"


def _without_arrays(tree: Any) -> Any:
    return (
        {}
        if isinstance(tree, dict)
        else jax.tree.map(lambda x: None if hasattr(x, "shape") else x, tree)
    )


def behaviours(guest: str, host: str, peer: bool) -> list[str]:
    """A training step's result, then what missing weights and unstorable state do."""
    example = SPECIMENS[guest].stateful()  # type: ignore[misc]
    hosted = PEERS[guest, host][1](example) if peer else _ours(host, example)
    _step(hosted, example)
    missing = _refused(lambda: hosted.train(_without_arrays(hosted.params), hosted.state))
    return ["equal", missing, _refused(hosted.forgetful) if hosted.forgetful else "n/a"]
