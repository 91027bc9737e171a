"""Train a Haiku model, then port its weights to NNX and to Equinox. Runs offline."""

import equinox as eqx
import haiku as hk
import jax
import jax.numpy as jnp
from flax import nnx
from train_any import images_and_labels, train

import bridge

key = jax.random.key(0)


def haiku_net(x, is_training):
    x = hk.Conv2D(8, 3, stride=2, padding=[(1, 1), (1, 1)])(x)
    x = jax.nn.relu(hk.BatchNorm(True, True, 0.9)(x, is_training))
    x = jax.nn.relu(hk.Linear(16)(hk.Flatten()(x)))
    return hk.Linear(2)(jax.nn.relu(hk.Linear(16)(x)))


class NnxNet(nnx.Module):
    def __init__(self, rngs):
        self.stem = nnx.Conv(3, 8, (3, 3), strides=2, padding=1, rngs=rngs)
        self.norm = nnx.BatchNorm(8, momentum=0.9, rngs=rngs)
        self.mlp = nnx.List([nnx.Linear(128, 16, rngs=rngs), nnx.Linear(16, 16, rngs=rngs)])
        self.head = nnx.Linear(16, 2, rngs=rngs)

    def __call__(self, x):
        x = nnx.relu(self.norm(self.stem(x))).reshape(len(x), -1)
        for layer in self.mlp:
            x = nnx.relu(layer(x))
        return self.head(x)


def equinox_net():
    """Equinox takes one example, channels first, so its flatten has another order."""
    nn, relu = eqx.nn, eqx.nn.Lambda(jax.nn.relu)
    stem = [nn.Conv2d(3, 8, 3, 2, 1, key=key), nn.BatchNorm(8, "batch", momentum=0.9, mode="batch")]
    return nn.Sequential([*stem, relu, nn.Lambda(jnp.ravel), nn.MLP(128, 2, 16, 2, key=key)])


x, labels = images_and_labels()
net = hk.transform_with_state(haiku_net)
old = train("Haiku", bridge.view(net, *net.init(key, x, True)), x, labels)

print("\n== Haiku to NNX ==")
print(bridge.port(old, NnxNet(nnx.Rngs(0)), x).report)

print("\n== Haiku to Equinox ==")
target = bridge.view(*eqx.nn.make_with_state(equinox_net)(), batched=True)
ported = bridge.port(old, target, x, target_args=(x.transpose(0, 3, 1, 2),))
print(ported.report, ported.plan, sep="\n\n")
