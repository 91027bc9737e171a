"""The specimens of the built-in backends: dense, an optional middle layer, tanh, dense."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial

import jax
import jax.numpy as jnp

from bridge import Param, context, stateful, struct
from bridge._core.types import PyTree
from bridge.testing import _torch
from bridge.testing._specimen import Example, Specimen, normal, randomised

# The output, and the weights or state afterwards.
Result = tuple[jax.Array, PyTree]


def _nnx(middle: str | None = None) -> Example:
    from flax import nnx

    class Net(nnx.Module):
        def __init__(self, rngs: nnx.Rngs) -> None:
            self.layers = nnx.List([nnx.Linear(4, 4, rngs=rngs) for _ in range(2)])
            self.norm = nnx.BatchNorm(4, momentum=0.9, rngs=rngs) if middle == "norm" else None
            self.drop = nnx.Dropout(0.5, rngs=rngs) if middle == "drop" else None

        def __call__(self, x: jax.Array) -> jax.Array:
            x = self.layers[0](x)
            x = self.norm(x) if self.norm else x
            x = self.drop(x) if self.drop else x
            return self.layers[1](jnp.tanh(x))

    def run(net: Net, x: jax.Array, train: bool) -> Result:
        net = jax.tree.map(lambda leaf: leaf, net)  # A copy, since a call changes it.
        if train:
            net.train()
        else:
            net.eval()
        return net(x), net

    net = randomised(Net(nnx.Rngs(0)))
    return Example((net,), net, run)


def _nnx_tied() -> Example:
    from flax import nnx

    class Tied(nnx.Module):
        def __init__(self) -> None:
            self.first = self.second = nnx.Param(normal(0, 4, 4))

        def __call__(self, x: jax.Array) -> jax.Array:
            return x @ self.first[...] @ self.second[...]

    return Example((net := Tied(),), net, lambda net, x, train: (net(x), net))


def _linen(middle: str | None = None) -> Example:
    import flax.linen as nn

    class Net(nn.Module):
        @nn.compact
        def __call__(self, x: jax.Array, train: bool = False) -> jax.Array:
            x = nn.Dense(4)(x)
            x = nn.BatchNorm(not train, momentum=0.9)(x) if middle == "norm" else x
            x = nn.Dropout(0.5)(x, not train) if middle == "drop" else x
            return nn.Dense(4)(jnp.tanh(x))

    def run(variables: PyTree, x: jax.Array, train: bool) -> Result:
        y, written = Net().apply(variables, x, train, mutable=["batch_stats"])
        return y, {**variables, **written}

    variables = randomised(Net().init(jax.random.key(0), normal(0, 8, 4)))
    return Example((Net(), variables), variables, run)


def _haiku(middle: str | None = None) -> Example:
    import haiku as hk

    def forward(x: jax.Array, is_training: bool = False) -> jax.Array:
        x = hk.Linear(4)(x)
        x = hk.BatchNorm(True, True, 0.9)(x, is_training) if middle == "norm" else x
        x = hk.dropout(hk.next_rng_key(), 0.5, x) if middle == "drop" and is_training else x
        return hk.Linear(4)(jnp.tanh(x))

    def run(weights: PyTree, x: jax.Array, train: bool) -> Result:
        y, state = net.apply(*weights, None, x, train)
        return y, (weights[0], state)

    net = hk.transform_with_state(forward)
    weights = randomised(net.init(jax.random.key(0), normal(0, 8, 4), True))
    return Example((net, *weights), weights, run)


def _equinox(middle: str | None = None) -> Example:
    import equinox as eqx

    def build() -> eqx.nn.Sequential:
        keys = jax.random.split(jax.random.key(0))
        first, last = (eqx.nn.Linear(4, 4, key=key) for key in keys)
        middles: dict[str | None, list[Callable[..., object]]] = {
            "norm": [eqx.nn.BatchNorm(4, "batch", momentum=0.9, mode="batch")],
            "drop": [eqx.nn.Dropout(0.5)],
        }
        return eqx.nn.Sequential([first, *middles.get(middle, []), eqx.nn.Lambda(jnp.tanh), last])

    def run(weights: PyTree, x: jax.Array, train: bool) -> Result:
        if middle != "norm":
            return jax.vmap(eqx.nn.inference_mode(weights, not train))(x), weights
        net, state = jax.tree.map(lambda leaf: leaf, weights)  # A call uses up its State.
        switched = eqx.nn.inference_mode(net, not train)
        y, state = jax.vmap(switched, (0, None), (0, None), "batch")(x, state)
        return y, (net, state)

    weights = randomised(eqx.nn.make_with_state(build)() if middle == "norm" else build())
    view = weights if middle == "norm" else (weights,)
    return Example(view, weights, run, options={"batched": True})


def _equinox_tied() -> Example:
    import equinox as eqx

    class Tied(eqx.Module):
        shared: eqx.nn.Shared

        def __call__(self, x: jax.Array) -> jax.Array:
            first, second = self.shared()
            return x @ first @ second

    net = Tied(eqx.nn.Shared((normal(0, 4, 4), normal(1, 4, 4)), lambda t: t[1], lambda t: t[0]))
    return Example((net,), net, lambda net, x, train: (net(x), net))


def _by_hand(
    weights: Sequence[jax.Array],
    x: jax.Array,
    middle: str | None,
    train: bool,
    mean: PyTree,
    key: Callable[[], PyTree],
) -> Result:
    """The same network for the backends that have no layers. Returns the new mean too."""
    x = x @ weights[0]
    if middle == "norm":
        x, mean = (x - x.mean(0), 0.9 * mean + 0.1 * x.mean(0)) if train else (x - mean, mean)
    if middle == "drop" and train:
        x = 2 * x * jax.random.bernoulli(key(), 0.5, x.shape)
    return jnp.tanh(x) @ weights[1], mean


def _weights() -> list[jax.Array]:
    return [normal(2, 4, 4) / 2, normal(3, 4, 4) / 2]


def _in_params(middle: str | None, as_method: bool) -> Example:
    def forward(
        tree: PyTree, x: jax.Array, train: bool = False, key: jax.Array | None = None
    ) -> jax.Array:
        weights, mean = (tree.weights, tree.mean) if as_method else (tree["weights"], tree["mean"])
        y, new = _by_hand(weights, x, middle, train, mean.value, lambda: key)
        mean.set(new)
        return y

    class Net(struct.PyTreeNode):
        weights: list[jax.Array]
        mean: Param
        __call__ = forward

    def run(tree: PyTree, x: jax.Array, train: bool) -> Result:
        tree = jax.tree.map(lambda leaf: leaf, tree)
        return forward(tree, x, train), tree

    mean = Param(normal(4, 4) if middle == "norm" else None, collection="batch_stats")
    tree = Net(_weights(), mean) if as_method else {"weights": _weights(), "mean": mean}
    return Example((tree,) if as_method else (forward, tree), tree, run)


def _function(middle: str | None = None) -> Example:
    return _in_params(middle, as_method=False)


def _struct(middle: str | None = None) -> Example:
    return _in_params(middle, as_method=True)


def _function_tied() -> Example:
    def forward(tree: PyTree, x: jax.Array) -> jax.Array:
        return x @ tree[0].value @ tree[1].value

    tree = [Param(normal(0, 4, 4))] * 2
    return Example((forward, tree), tree, lambda tree, x, train: (forward(tree, x), tree))


def _context(middle: str | None = None) -> Example:
    def forward(x: jax.Array, train: bool = False) -> jax.Array:
        with context.scope("dense"):
            weights = context.get_parameter("weights", init=_weights)
        mean = context.get_state("mean", init=lambda: normal(4, 4)) if middle == "norm" else None
        y, mean = _by_hand(weights, x, middle, train, mean, context.next_rng_key)
        if middle == "norm":
            context.set_state("mean", mean)
        return y

    def run(weights: PyTree, x: jax.Array, train: bool) -> Result:
        y, states = net.apply(weights[0], weights[1], None, x, train)
        return y, (weights[0], states)

    net = context.transform_with_state(forward)
    weights = tuple(net.init(None, normal(0, 8, 4))[1:])
    return Example((net, *weights), weights, run)


def _stateful(middle: str | None = None) -> Example:
    class Net(stateful.Stateful):
        def setup(self, key: jax.Array | None) -> stateful.State:
            mean = normal(4, 4) if middle == "norm" else None
            return stateful.State(weights=[Param(w) for w in _weights()], mean=mean)

        def __call__(
            self,
            state: stateful.State,
            x: jax.Array,
            train: bool = False,
            key: jax.Array | None = None,
        ) -> Result:
            weights = [w.value for w in state.weights]
            y, mean = _by_hand(weights, x, middle, train, state.mean, lambda: key)
            return y, state.replace(mean=mean)

    state = (net := Net()).init()
    return Example((net, state), state, net.__call__)


def _specimen(
    backend: str, make: Callable[..., Example], tied: Callable[[], Example] | None = None
) -> Specimen:
    return Specimen(backend, make, partial(make, "norm"), partial(make, "drop"), tied)


SPECIMENS = {
    "nnx": _specimen("nnx", _nnx, _nnx_tied),
    "linen": _specimen("linen", _linen),
    "haiku": _specimen("haiku", _haiku),
    "equinox": _specimen("equinox", _equinox, _equinox_tied),
    "torch": _specimen("torch", _torch.example, _torch.tied),
    "function": _specimen("function", _function, _function_tied),
    "struct": _specimen("pytree", _struct),
    "context": _specimen("context", _context),
    "stateful": _specimen("stateful", _stateful),
}
