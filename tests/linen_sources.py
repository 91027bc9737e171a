"""Linen models to translate. Each uses some constructs that the others do not."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp


class Growing(nn.Module):
    widths: tuple = (16, 32)

    @nn.compact
    def __call__(self, x):
        for w in self.widths:
            x = jnp.concatenate([x, nn.relu(nn.Dense(w)(x))], -1)  # grow
        return nn.Dense(10, name="head")(x)


class Digits(nn.Module):
    """Convolutions, then a flatten."""

    channels: int = 4
    rate: float = 0.25

    @nn.compact
    def __call__(self, x, train: bool = False):
        x = nn.Conv(features=self.channels, kernel_size=(3, 3), use_bias=False)(x)
        x = nn.BatchNorm(use_running_average=not train, momentum=0.9)(x)
        x = nn.avg_pool(nn.relu(x), window_shape=(2, 2), strides=(2, 2))
        x = x.reshape((x.shape[0], -1))  # flatten
        x = nn.relu(nn.Dense(12)(x))
        x = nn.Dropout(self.rate, deterministic=not train)(x)
        return nn.Dense(3)(x)


def residual(x, width, time):
    """Two convolutions, with the time added between them."""
    h = nn.Conv(width, (3, 3))(nn.silu(nn.GroupNorm(2)(x)))
    h = h + nn.Dense(width)(time)[:, None, None]
    h = nn.Conv(width, (3, 3))(nn.silu(h))
    if x.shape[-1] != width:
        x = nn.Conv(width, (1, 1))(x)
    return x + h


class UNet(nn.Module):
    widths: tuple = (4, 8)
    num_blocks: int = 1

    @nn.compact
    def __call__(self, x, t):
        channels = x.shape[-1]
        time = nn.Dense(2 * self.widths[0])(jnp.stack([jnp.sin(t), jnp.cos(t)], -1))
        h = nn.Conv(self.widths[0], (3, 3), name="stem")(x)
        skips = [h]
        # Down.
        for level, width in enumerate(self.widths):
            for _ in range(self.num_blocks):
                h = residual(h, width, time)
                skips.append(h)
            if level < len(self.widths) - 1:
                h = nn.Conv(width, (3, 3), strides=2, name=f"down_{level}")(h)
                skips.append(h)
        # Up.
        for level, width in reversed(list(enumerate(self.widths))):
            for _ in range(self.num_blocks + 1):
                h = residual(jnp.concatenate([h, skips.pop()], axis=-1), width, time)
            if level:
                h = nn.ConvTranspose(width, (2, 2), strides=(2, 2), name=f"up_{level}")(h)
        return nn.Conv(channels, (1, 1), name="out")(h)


@dataclasses.dataclass(frozen=True)
class Config:
    vocab: int = 13
    width: int = 8
    heads: int = 2
    num_layers: int = 3
    length: int = 64
    rate: float = 0.1
    decode: bool = False


class Block(nn.Module):
    config: Config
    deterministic: bool

    @nn.compact
    def __call__(self, x, mask):
        config = self.config
        attend = nn.MultiHeadDotProductAttention(config.heads, decode=config.decode)
        x = x + attend(nn.LayerNorm()(x), mask=mask)
        init = nn.with_partitioning(nn.initializers.normal(0.3), (None, "model"))
        h = nn.Dense(4 * config.width, kernel_init=init, name="up")(nn.LayerNorm()(x))
        h = nn.Dropout(config.rate)(nn.gelu(h), deterministic=self.deterministic)
        return x + nn.Dense(x.shape[-1], name="down")(h), None


class Scanned(nn.Module):
    config: Config

    @nn.compact
    def __call__(self, tokens, train: bool = False):
        config = self.config
        embed = nn.Embed(config.vocab, config.width)
        x = embed(tokens)
        table = self.param("positions", nn.initializers.normal(0.02), (config.length, config.width))
        x = x + table[: tokens.shape[1]]
        mask = None if config.decode else nn.make_causal_mask(tokens)
        stack = nn.scan(
            nn.remat(Block, prevent_cse=False),
            variable_axes={"params": 0, "cache": 0},
            split_rngs={"params": True, "dropout": True},
            in_axes=nn.broadcast,
            length=config.num_layers,
            metadata_params={nn.PARTITION_NAME: None},
        )
        x, _ = stack(config, deterministic=not train, name="blocks")(x, mask)
        return embed.attend(nn.LayerNorm()(x))


class Unit(nn.Module):
    filters: int
    conv: Any
    norm: Any
    act: Callable
    strides: tuple = (1, 1)

    @nn.compact
    def __call__(self, x):
        y = self.conv(self.filters, (3, 3), self.strides)(x)
        y = self.act(self.norm()(y))
        y = self.conv(self.filters, (3, 3))(y)
        y = self.norm(scale_init=nn.initializers.zeros_init())(y)
        if x.shape != y.shape:
            x = self.conv(self.filters, (1, 1), self.strides, name="conv_proj")(x)
            x = self.norm(name="norm_proj")(x)
        return self.act(x + y)


class Factories(nn.Module):
    """Layers are handed down as `partial`s, one of which has the mode in it."""

    stage_sizes: tuple = (1, 1)
    unit_cls: Any = Unit
    filters: int = 4
    conv: Any = nn.Conv

    @nn.compact
    def __call__(self, x, train: bool = True):
        conv = functools.partial(self.conv, use_bias=False)
        norm = functools.partial(nn.BatchNorm, use_running_average=not train, momentum=0.9)
        x = nn.relu(norm(name="bn_init")(conv(self.filters, (3, 3), name="conv_init")(x)))
        for i, size in enumerate(self.stage_sizes):
            for j in range(size):
                strides = (2, 2) if i > 0 and j == 0 else (1, 1)
                x = self.unit_cls(self.filters * 2**i, conv, norm, nn.relu, strides=strides)(x)
        return nn.Dense(3)(jnp.mean(x, axis=(1, 2)))


class Doubled(nn.Dense):
    gain: float = 2.0

    def __call__(self, x):
        return self.gain * super().__call__(x)


class Centred(nn.Dense):
    def param(self, name, *args, **kwargs):
        value = super().param(name, *args, **kwargs)
        return value - value.mean(0) if name == "kernel" else value


class Stack(nn.Module):
    sizes: tuple

    def setup(self):
        self.layers = [nn.Dense(size) for size in self.sizes]
        self.scale = self.param("scale", nn.initializers.ones, (self.sizes[-1],))

    def __call__(self, x):
        for layer in self.layers:
            x = jnp.tanh(layer(x))
        return x * self.scale


class Assorted(nn.Module):
    """State, noise, a sown value, an ensemble, a subclass, and a table as long as the input."""

    width: int = 6

    @nn.compact
    def __call__(self, x, train: bool = False):
        _, length, features = x.shape
        x = x + self.param("positions", nn.initializers.normal(0.5), (length, features))
        mean = self.variable("batch_stats", "mean", jnp.zeros, (features,))
        if train and not self.is_initializing():
            mean.value = 0.9 * mean.value + 0.1 * x.mean((0, 1))
            x = x + 0.1 * jax.random.normal(self.make_rng("noise"), x.shape)
        x = nn.Sequential([Doubled(self.width), nn.relu, Centred(5)])(x - mean.value)
        self.sow("intermediates", "hidden", x)
        heads = nn.vmap(
            Stack, {"params": 0}, {"params": True}, in_axes=None, out_axes=0, axis_size=2
        )
        return heads((self.width, 7))(x)


class Recurrent(nn.Module):
    hidden: int = 6

    @nn.compact
    def __call__(self, x):
        x = nn.RNN(nn.GRUCell(self.hidden))(x)
        scan = nn.scan(
            nn.OptimizedLSTMCell,
            variable_broadcast="params",
            split_rngs={"params": False},
            in_axes=1,
            out_axes=1,
        )
        zeros = jnp.zeros((x.shape[0], 5))
        _, x = scan(5)((zeros, zeros), x)
        return nn.Dense(2)(x)


class Derived(nn.Module):
    """`setup` computes with parameters, and a convolution runs on the result."""

    sizes: tuple = (6, 8)

    def setup(self):
        self.conv = nn.Conv(self.sizes[0], (2,), use_bias=False)
        shape = (2, 4, self.conv.features)
        direction = self.param("direction", nn.initializers.normal(0.5), shape)
        self.gain = jnp.exp(self.param("gain", nn.initializers.zeros, (self.sizes[0],)))
        self.kernel = self.gain * direction / jnp.linalg.norm(direction, axis=(0, 1))
        self.head = nn.Sequential([nn.Dense(size) for size in self.sizes])

    def __call__(self, x):
        return self.head(self.conv.apply({"params": {"kernel": self.kernel}}, x))


class Pyramid(nn.Module):
    """Each stage has a table as long as its input. Nothing reads the last two side layers."""

    depth: int = 2

    @nn.compact
    def __call__(self, x):
        side = x
        for _ in range(self.depth):
            x = Stage()(x + side[:, : x.shape[1]])[:, ::2]
            side = nn.Dense(x.shape[-1])(nn.Dense(x.shape[-1])(side))
        return x


class Stage(nn.Module):
    @nn.compact
    def __call__(self, x):
        table = self.param("table", nn.initializers.normal(0.5), (x.shape[1], x.shape[-1]))
        return jnp.tanh(x + table)


class Skipping(nn.Module):
    """The call says which of the named layers run."""

    @nn.compact
    def __call__(self, x, start=0):
        for i in range(3):
            if i < start:
                continue
            x = x + nn.Dense(x.shape[-1], name=f"in_{i}")(x)
        return x


@jax.custom_vjp
def clipped(x):
    return x


clipped.defvjp(lambda x: (x, None), lambda _, g: (jnp.clip(g, -0.1, 0.1),))


class Sampling(nn.Module):
    """It draws in both modes, has its own derivative, and scans a function over a stack."""

    width: int = 24

    @nn.compact
    def __call__(self, x):
        x = clipped(nn.RNN(nn.OptimizedLSTMCell(self.width))(x))
        x = x + jax.random.normal(self.make_rng("params"), x.shape)
        scan = nn.scan(
            lambda layer, x, _: (jnp.tanh(layer(x)), None),
            variable_axes={"params": 0},
            split_rngs={"params": True},
            length=2,
        )
        return scan(nn.Dense(self.width), x, None)[0]


class Conditional(nn.Module):
    """Widths in branches that are off by default. A label needs an input of its own."""

    hidden: int = 4
    both_ways: bool = False
    classes: int = 0

    def setup(self):
        self.encoder = Encoder(self.hidden, self.both_ways)
        self.inner = nn.Dense(self.hidden)
        self.decoder = nn.Dense(3)
        if self.classes:
            self.label = nn.Embed(self.classes, 2)

    def __call__(self, x, labels=None):
        z = self.inner(self.encoder(x))
        if self.classes:
            z = jnp.concatenate([z, self.label(labels)], -1)
        return self.decoder(jnp.tanh(z))


class Encoder(nn.Module):
    hidden: int
    both_ways: bool

    @nn.compact
    def __call__(self, x):
        if self.both_ways:
            x = jnp.tile(nn.Dense(self.hidden)(x), 2)
        return nn.Dense(5)(x)


class Chosen(nn.Module):
    """A setting chooses among stock layers that take different options."""

    is_plain: bool = False

    @nn.compact
    def __call__(self, x, train=False):
        batch_norm = functools.partial(nn.BatchNorm, use_running_average=not train)
        norm = nn.LayerNorm if self.is_plain else batch_norm
        cell = nn.LSTMCell if self.is_plain else nn.GRUCell
        return cell(5, kernel_init=nn.initializers.orthogonal())(
            (jnp.ones((2, 5)),) * 2 if self.is_plain else jnp.ones((2, 5)), norm()(x)
        )[1]


class Gated(nn.Module):
    hidden: int = 4
    gated: bool = False

    @nn.compact
    def __call__(self, x):
        h = nn.Dense(self.hidden * (2 if self.gated else 1))(x)
        h = nn.glu(h) if self.gated else nn.gelu(h)
        h = nn.RMSNorm()(h) if self.gated else nn.LayerNorm()(h)
        return nn.Dense(3)(h)


class Local(nn.Module):
    @nn.compact
    def __call__(self, x):
        x = nn.Dense(4)(x)
        return nn.ConvLocal(3, (2,))(x)


class Pooling(nn.Module):
    """Its shortcut is needed when a convolution or a pool has a stride."""

    width: int = 4
    stride: int = 2
    pools: bool = False

    @nn.compact
    def __call__(self, x):
        h = nn.Conv(self.width, (3,), strides=1 if self.pools else self.stride)(x)
        if self.pools:
            h = nn.avg_pool(h, (self.stride,), (self.stride,))
        if x.shape != h.shape:
            x = nn.Conv(self.width, (1,), strides=self.stride, name="shortcut")(x)
        return x + h
