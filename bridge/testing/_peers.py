"""The wrapping cases on the bridges that Flax and Haiku ship, beside bridge's own wrappers.

Each wrapper is brought to one form: its host's weights and state, and a training call on them.
"""

from __future__ import annotations

import os
import traceback
from collections.abc import Callable
from typing import TYPE_CHECKING, NamedTuple

import jax
import numpy as np

import bridge
from bridge._core.types import NativeModel, PyTree
from bridge.testing._assertions import assert_close, require
from bridge.testing._built_in import SPECIMENS
from bridge.testing._conformance import example_of
from bridge.testing._specimen import Example

if TYPE_CHECKING:
    import flax.linen
    import torch
    from flax import nnx

Result = tuple[PyTree, PyTree]  # The output and the new state.
_HARNESS = os.path.dirname(__file__) + os.sep


class Hosted(NamedTuple):
    params: PyTree
    state: PyTree
    train: Callable[[PyTree, PyTree], Result]  # Takes params and state.
    forgetful: Callable[[], object] | None = None  # A training call that has nowhere to put state.


def _in_linen(module: flax.linen.Module, variables: PyTree, *args: object) -> Hosted:
    def train(params: PyTree, state: PyTree) -> Result:
        return module.apply({"params": params, **state}, *args, mutable=list(state))

    state = {name: tree for name, tree in variables.items() if name != "params"}
    return Hosted(variables["params"], state, train, lambda: module.apply(variables, *args))


def _remove_empty_params(module: nnx.Module) -> None:
    """A weight that is `None` would crash our own layers, and so ask nothing of the bridge."""
    from flax import nnx

    for _, node in list(nnx.iter_graph(module)):
        children = node if isinstance(node, dict) else getattr(node, "__dict__", {})
        for name, child in list(children.items()):
            if isinstance(child, nnx.Param) and not jax.tree.leaves(child):
                del children[name]


def _in_nnx(module: nnx.Module, *args: object, **kwargs: object) -> Hosted:
    from flax import nnx

    parts: PyTree = nnx.split(module, nnx.Param, ...)
    graph, params, state = parts

    def train(params: PyTree, state: PyTree) -> Result:
        copy = nnx.merge(graph, *jax.tree.map(lambda leaf: leaf, (params, state)))
        _remove_empty_params(copy)
        return copy(*args, **kwargs), nnx.state(copy, nnx.BatchStat)

    return Hosted(params, state, train)


def _in_haiku(forward: Callable[[], jax.Array]) -> Hosted:
    import haiku as hk

    net = hk.transform_with_state(forward)
    params, state = net.init(jax.random.key(0))
    return Hosted(params, state, lambda params, state: net.apply(params, state, None))


def _in_torch(module: torch.nn.Module, x: jax.Array) -> Hosted:
    import torch

    def train(params: PyTree, state: PyTree) -> Result:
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

    def nest(tree: PyTree) -> PyTree:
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

    def train(module: PyTree, state: PyTree) -> Result:
        return module(x, jax.tree.map(lambda leaf: leaf, state))

    return Hosted(wrapper[0], wrapper[1], train, lambda: wrapper[0](x))


def _step(hosted: Hosted, example: Example, peer: bool) -> str:
    """A wrong answer fails the matrix if it is bridge's, and is only shown if it is a peer's."""
    y, state = hosted.train(hosted.params, hosted.state)
    expected, after = example.run(example.weights, example.x, True)
    own = bridge.get_arrays(_viewed(example, after), "batch_stats")
    found = jax.tree.leaves(state)
    try:
        assert_close(y, expected)
        for a in own.values():  # Each host names and orders its state in its own way.
            is_kept = any(a.shape == b.shape and np.allclose(a, b, atol=1e-5) for b in found)
            require(is_kept, "State differs.")
    except AssertionError:
        if not peer:
            raise
        return "differs"
    return "equal"


def _viewed(example: Example, weights: PyTree) -> NativeModel:
    if example.as_tree is not None:
        return bridge.set_arrays(example.model(), weights)
    return bridge.view(*weights, backend="haiku") if example.model().backend == "haiku" else weights


def _began_in_the_harness(error: BaseException) -> bool:
    """Whether this package's own code raised the error, or one that a bridge reworded as it."""
    frames = traceback.extract_tb(error.__traceback__)
    if frames and frames[-1].filename.startswith(_HARNESS):
        return True
    return error.__cause__ is not None and _began_in_the_harness(error.__cause__)


def _refused(action: Callable[[], object]) -> str:
    try:
        action()
    except Exception as error:
        if _began_in_the_harness(error):  # A fault here, and no refusal.
            raise
        return "refused"
    return "SILENT"


def _without_arrays(tree: PyTree) -> PyTree:
    if isinstance(tree, dict):
        return {}
    return jax.tree.map(lambda x: None if hasattr(x, "shape") else x, tree)


def behaviours(guest: str, host: str, peer: bool) -> list[str]:
    """A training step's result, then what missing weights and unstorable state do."""
    example = example_of(SPECIMENS[guest], "stateful")
    hosted = PEERS[guest, host][1](example) if peer else _ours(host, example)
    step = _step(hosted, example, peer)
    nothing = _without_arrays(hosted.params)  # Out here, where an error is no refusal.
    missing = _refused(lambda: hosted.train(nothing, hosted.state))
    return [step, missing, _refused(hosted.forgetful) if hosted.forgetful else "n/a"]
