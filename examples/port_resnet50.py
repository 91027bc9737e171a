"""Port Haiku's own ResNet-50, with its batch statistics, to a channels-first Equinox model."""

import equinox as eqx
import haiku as hk
import jax
import numpy as np

import bridge

key = jax.random.key(0)


class ConvNorm(eqx.Module):
    conv: eqx.nn.Conv2d
    norm: eqx.nn.BatchNorm

    def __init__(self, into, out, size, stride=1):
        self.conv = eqx.nn.Conv2d(into, out, size, stride, "SAME", use_bias=False, key=key)
        self.norm = eqx.nn.BatchNorm(out, "batch", momentum=0.9, mode="batch")

    def __call__(self, x, state):
        return self.norm(self.conv(x), state)


class Bottleneck(eqx.Module):
    steps: list
    shortcut: ConvNorm | None

    def __init__(self, into, out, stride):
        self.steps = [
            ConvNorm(into, out // 4, 1),
            ConvNorm(out // 4, out // 4, 3, stride),
            ConvNorm(out // 4, out, 1),
        ]
        self.shortcut = ConvNorm(into, out, 1, stride) if into != out else None

    def __call__(self, x, state):
        y = x
        for i, step in enumerate(self.steps):
            y, state = step(jax.nn.relu(y) if i else y, state)
        x, state = self.shortcut(x, state) if self.shortcut else (x, state)
        return jax.nn.relu(x + y), state


class ResNet50(eqx.Module):
    stem: ConvNorm
    blocks: list
    head: eqx.nn.Linear

    def __init__(self):
        self.stem, self.blocks, into = ConvNorm(3, 64, 7, 2), [], 64
        for count, out, stride in ((3, 256, 1), (4, 512, 2), (6, 1024, 2), (3, 2048, 2)):
            for i in range(count):
                self.blocks.append(Bottleneck(into, out, 1 if i else stride))
                into = out
        self.head = eqx.nn.Linear(into, 1000, key=key)

    def __call__(self, x, state):
        x, state = self.stem(x, state)
        # Equinox's own pooling has no SAME, and any fixed padding differs from it on some sizes.
        x = jax.lax.reduce_window(
            jax.nn.relu(x), -np.inf, jax.lax.max, (1, 3, 3), (1, 2, 2), "SAME"
        )
        for block in self.blocks:
            x, state = block(x, state)
        return self.head(x.mean((1, 2))), state


rng = np.random.default_rng(0)
x = rng.standard_normal((2, 64, 64, 3), np.float32)
net = hk.transform_with_state(lambda x, is_training: hk.nets.ResNet50(1000)(x, is_training))
old = bridge.view(net, *jax.eval_shape(lambda: net.init(key, x, True)))


def drawn(path, spec):
    """Random weights, since a fresh ResNet's head and last scales are zero."""
    if old[path].collection != "params":
        return np.zeros(spec.shape, spec.dtype)
    spread = np.prod(spec.shape[:-1]) ** -0.5 if path.endswith(".w") else 0.1
    return (rng.normal(0.5 * path.endswith("scale"), spread, spec.shape)).astype(spec.dtype)


_, old = jax.jit(lambda model: model.train().apply(x))(bridge.map_arrays(drawn, old))
target = bridge.view(*eqx.filter_eval_shape(eqx.nn.make_with_state(ResNet50)), batched=True)
ported = bridge.port(old, target, x, target_args=(x.transpose(0, 3, 1, 2),), strict=True)
print(ported.report)

other, run = rng.standard_normal(x.shape, np.float32), jax.jit(lambda model, x: model.eval()(x))
np.testing.assert_allclose(
    run(ported.model, other.transpose(0, 3, 1, 2)), run(old, other), atol=1e-3
)
