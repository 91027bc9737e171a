"""Move a Haiku model to NNX one block at a time, with equal outputs at every stage."""

import haiku as hk
import jax
from flax import nnx

import bridge

x, rngs = jax.random.normal(jax.random.key(0), (2, 5, 8)), nnx.Rngs(0)


def haiku_model():
    attend = hk.MultiHeadAttention(2, 4, w_init=hk.initializers.VarianceScaling())
    blocks = {
        "attention": lambda x: x + attend(x, x, x),
        "mlp": hk.Sequential([hk.LayerNorm(-1, True, True), hk.nets.MLP([16, 8])]),
        "head": hk.Linear(3),
    }

    def whole(x):
        for block in blocks.values():
            x = block(x)
        return x

    return whole, {"whole": whole, **blocks}


class Attention(nnx.Module):
    def __init__(self):
        self.attend = nnx.MultiHeadAttention(2, 8, decode=False, rngs=rngs)

    def __call__(self, x):
        return x + self.attend(x)


net = hk.multi_transform(haiku_model)
old = bridge.view(net, net.init(jax.random.key(1), x))
rewritten = {
    "attention": Attention(),
    "mlp": nnx.Sequential(
        nnx.LayerNorm(8, epsilon=1e-5, rngs=rngs),
        nnx.Linear(8, 16, rngs=rngs),
        nnx.relu,
        nnx.Linear(16, 8, rngs=rngs),
    ),
    "head": nnx.Linear(8, 3, rngs=rngs),
}


def block(name, modules):
    """One block of the old model, with only its own weights."""
    params = {
        module: weights for module, weights in old.unwrap().items() if module.startswith(modules)
    }
    return bridge.view(net, params).method(name)


def check(stage):
    report = bridge.testing.assert_equivalent(old.method("whole"), new, x)
    print(f"{stage}: outputs agree to {report.max_error:.0e}")


blocks = {
    "attention": block("attention", "multi_head"),
    "mlp": block("mlp", ("layer_norm", "mlp")),
    "head": block("head", "linear"),
}
new = nnx.Sequential(*(bridge.wrap(model, "nnx") for model in blocks.values()))
check("Every block wrapped")
for i, (name, model) in enumerate(blocks.items()):
    new.layers[i] = bridge.port(model, rewritten[name], x).model.unwrap()
    check(f"{name} rewritten")
