"""A port with one mistake in the new code, and the page that shows where it is.

python examples/refused_port.py  # writes report.html
"""

import pathlib

import haiku as hk
import jax
from flax import nnx

import bridge

WIDTH, DEPTH = 16, 6


def forward(x):
    for i in range(DEPTH):
        h = hk.Linear(4 * WIDTH, name=f"up_{i}")(hk.LayerNorm(-1, True, True)(x))
        h = jax.nn.relu(h) if i < DEPTH // 2 else jax.nn.silu(h)
        x = x + hk.Linear(WIDTH, name=f"down_{i}")(h)
    return x


class Block(nnx.Module):
    def __init__(self, rngs):
        self.norm = nnx.LayerNorm(WIDTH, epsilon=1e-5, rngs=rngs)
        self.up = nnx.Linear(WIDTH, 4 * WIDTH, rngs=rngs)
        self.down = nnx.Linear(4 * WIDTH, WIDTH, rngs=rngs)

    def __call__(self, x):
        return x + self.down(nnx.relu(self.up(self.norm(x))))  # The later blocks need SiLU.


x = jax.random.normal(jax.random.key(0), (2, WIDTH))
net, rngs = hk.transform(forward), nnx.Rngs(0)
old = bridge.view(net, net.init(jax.random.key(1), x))
new = nnx.Sequential(*(Block(rngs) for _ in range(DEPTH)))
try:
    bridge.port(old, new, x)
except bridge.PortError as error:
    print(error)
    pathlib.Path("report.html").write_text(error.report.to_html(), encoding="utf-8")
else:
    raise SystemExit("The mistake was not found.")
