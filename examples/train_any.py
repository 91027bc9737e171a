"""One unchanged training loop for a model from each of the four frameworks. Runs offline."""

import equinox as eqx
import flax.linen as nn
import haiku as hk
import jax
import jax.numpy as jnp
import optax
from flax import nnx

import bridge


def images_and_labels():
    """Noise, with a bright top half in one class."""
    labels = jnp.arange(16) % 2
    noise = jax.random.normal(jax.random.key(0), (16, 8, 8, 3))
    return noise.at[:, :4].add(labels[:, None, None, None]), labels


def train(name, model, x, labels, steps=20):
    optimizer = optax.adam(2e-3)

    def loss(model, key):
        logits, model = model.apply(x, key=key)
        return optax.softmax_cross_entropy_with_integer_labels(logits, labels).mean(), model

    @jax.jit
    def step(model, opt_state, key):
        (value, model), grads = bridge.value_and_grad(loss, has_aux=True)(model, key)
        updates, opt_state = optimizer.update(grads, opt_state)
        params = optax.apply_updates(bridge.get_arrays(model, "params"), updates)
        return bridge.set_arrays(model, params), opt_state, value

    model, opt_state, losses = model.train(), optimizer.init(bridge.get_arrays(model, "params")), []
    for key in jax.random.split(jax.random.key(1), steps):
        model, opt_state, value = step(model, opt_state, key)
        losses.append(float(value))
    print(f"{name}: loss {losses[0]:.3f} -> {losses[-1]:.3f}, collections {model.collections}")
    assert losses[-1] < losses[0] / 2
    return model.eval()


class LinenNet(nn.Module):
    @nn.compact
    def __call__(self, x, train):
        x = nn.relu(nn.BatchNorm(not train)(nn.Conv(8, (3, 3))(x)))
        return nn.Dense(2)(nn.Dropout(0.1)(x.reshape(len(x), -1), not train))


def main():
    (x, labels), key, rngs = images_and_labels(), jax.random.key(2), nnx.Rngs(0)
    resnet = hk.transform_with_state(lambda x, is_training: hk.nets.ResNet18(2)(x, is_training))
    layers = [nnx.Conv(3, 8, (3, 3), rngs=rngs), nnx.BatchNorm(8, rngs=rngs), nnx.relu]
    layers += [lambda x: x.reshape(len(x), -1), nnx.Linear(512, 2, rngs=rngs)]
    mlp = eqx.nn.Sequential(
        [eqx.nn.Lambda(jnp.ravel), eqx.nn.Dropout(0.1), eqx.nn.MLP(192, 2, 64, 1, key=key)]
    )
    models = {
        "Haiku ResNet-18": bridge.view(
            resnet, *jax.jit(resnet.init, static_argnums=2)(key, x, True)
        ),
        "NNX": bridge.view(nnx.Sequential(*layers)),
        "Linen": bridge.view(LinenNet(), LinenNet().init(key, x, False)),
        "Equinox": bridge.view(mlp, batched=True),
    }
    for name, model in models.items():
        train(name, model, x, labels)


if __name__ == "__main__":
    main()
