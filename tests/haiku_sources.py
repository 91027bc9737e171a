"""Haiku models to translate. Each uses some constructs that the others do not."""

import dataclasses
import functools

import haiku as hk
import jax
import jax.numpy as jnp


def digits(x, is_training):
    """A plain function."""
    x = hk.Conv2D(4, 3, with_bias=False)(x)
    x = hk.BatchNorm(True, True, 0.9)(x, is_training)
    x = hk.max_pool(jax.nn.relu(x), (1, 2, 2, 1), (1, 2, 2, 1), "SAME")
    head = hk.Sequential([hk.Flatten(), hk.Linear(12), jax.nn.relu, hk.Linear(3)])
    if is_training:
        x = hk.dropout(hk.next_rng_key(), 0.25, x)
    return head(x)


def layer_norm(x):
    return hk.LayerNorm(axis=-1, create_scale=True, create_offset=True)(x)


@dataclasses.dataclass
class Transformer(hk.Module):
    heads: int
    num_layers: int
    width: int
    rate: float = 0.1
    name: str | None = None

    def __call__(self, tokens, is_training):
        embed = hk.Embed(13, self.width, w_init=hk.initializers.TruncatedNormal(0.02))
        table = hk.get_parameter("positions", [64, self.width], init=hk.initializers.RandomNormal())
        x = embed(tokens) + table[: tokens.shape[1]]
        mask = jnp.tril(jnp.ones((1, 1, x.shape[1], x.shape[1]), bool))
        init = hk.initializers.VarianceScaling(2 / self.num_layers)
        rate = self.rate if is_training else 0.0

        def block(x):
            h = layer_norm(x)
            attend = hk.MultiHeadAttention(self.heads, 4, w_init=init, model_size=self.width)
            x = x + hk.dropout(hk.next_rng_key(), rate, attend(h, h, h, mask))
            return x + hk.nets.MLP([2 * self.width, self.width])(layer_norm(x))

        x = hk.layer_stack(self.num_layers)(hk.remat(block))(x)
        return layer_norm(x) @ embed.embeddings.T


def transformer(tokens, is_training=False):
    return Transformer(heads=2, num_layers=3, width=8)(tokens, is_training)


class Encoder(hk.Module):
    def __init__(self, widths, config, name=None):
        super().__init__(name=name)
        conv = functools.partial(hk.Conv2D, kernel_shape=3, stride=2)
        self.convs = [conv(width, name=f"conv_{i}") for i, width in enumerate(widths)]
        self.norm = hk.BatchNorm(**config)

    def __call__(self, x, is_training):
        for conv in self.convs:
            x = jax.nn.relu(conv(x))
        return self.norm(x, is_training)


class Autoencoder(hk.Module):
    """Its parts are made outside, and handed to it."""

    def __init__(self, encoder, project, quantizer, decoder):
        super().__init__()
        self.encoder, self.project = encoder, project
        self.quantizer, self.decoder = quantizer, decoder

    def __call__(self, x, is_training):
        codes = self.quantizer(self.project(self.encoder(x, is_training)), is_training)
        return self.decoder(codes["quantize"]), codes["loss"]


def autoencoder(widths, quantizer_cls, **options):
    def forward(x, is_training):
        config = {"create_scale": True, "create_offset": True, "decay_rate": 0.9}
        encoder = Encoder(widths, config)
        project = hk.Conv2D(5, 1)
        quantizer = quantizer_cls(5, 7, 0.25, **options)
        decoder = hk.Conv2DTranspose(3, 4, stride=4)
        return Autoencoder(encoder, project, quantizer, decoder)(x, is_training)

    return forward


class Counter(hk.Module):
    def __call__(self, x, is_training):
        mean = hk.get_state("mean", [x.shape[-1]], init=jnp.zeros)
        if is_training:
            hk.set_state("mean", 0.9 * mean + 0.1 * x.mean((0, 1)))
        return x - mean


def recurrent(x, is_training):
    core = hk.LSTM(6)
    x = Counter()(x, is_training)
    x, _ = hk.dynamic_unroll(core, x, core.initial_state(x.shape[0]), time_major=False)
    return hk.BatchApply(hk.Linear(2, w_init=hk.initializers.RandomUniform(-0.5, 0.25)))(x)


def channels_first(x):
    x = hk.Conv1D(3, 2, data_format="NCW")(hk.Linear(4)(x))
    return hk.GroupNorm(1, data_format="NCW")(x)


def mixer(x, is_training):
    """Channels come first, options come in a dict, and the widths come in a comprehension."""
    options = {"stride": 2, "with_bias": False, "w_init": hk.initializers.RandomNormal(0.3)}
    x = hk.Conv1D(4, 2, **options)(hk.Conv1D(5, 1, data_format="NCW")(x))
    return hk.Sequential([hk.Linear(2 * size) for size in (3, 4)])(x)


class Towers(hk.Module):
    """Layers of one name are one layer."""

    def __init__(self, depth=2, groups=2):
        super().__init__()
        self.depth, self.groups = depth, groups

    def block(self, x, group):
        return x + hk.Linear(4, name=f"ffn{group}")(jnp.tanh(x))

    def tower(self, x, name):
        return hk.Linear(4, name=name)(x)

    def __call__(self, x):
        x = self.tower(x, "query") * self.tower(x, "document")
        for i in range(self.depth):
            x = self.block(x, i % self.groups)
        return x


def towers(x):
    return Towers()(x)


def deep_towers(x):
    return Towers(5, 3)(x)


class Cycle(hk.Module):
    """Its names come again only from the tenth layer on, which is deeper than any trace goes."""

    def __init__(self, depth=2):
        super().__init__()
        self.depth = depth

    def block(self, x, group):
        return x + hk.Linear(x.shape[-1], name=f"ffn{group}")(jnp.tanh(x))

    def __call__(self, x):
        for i in range(self.depth):
            slot = i % 9
            x = self.block(x, slot) * hk.get_parameter(f"gain{slot}", [4], init=jnp.ones)
        return x


def cycle(x):
    return Cycle()(x)


def deep_cycle(x):
    return Cycle(11)(x)


class Tied(hk.Module):
    """Two values of its method's argument give one name."""

    def block(self, x, i):
        return hk.Linear(4, name=f"ffn{i % 9}")(x)

    def __call__(self, x):
        for i in range(2):
            x = jnp.tanh(self.block(x, i))
        return x


def tied(x):
    return Tied()(hk.Linear(4)(x))


class Wave(hk.Module):
    """Its format is a setting, its padding is a function, and its bias keeps its own shape."""

    def __init__(self, width, data_format="NWC"):
        super().__init__()
        self.width, self.data_format = width, data_format

    def __call__(self, x):
        if self.data_format not in ("NWC", "NCW"):
            raise ValueError(self.data_format)
        conv = hk.Conv1D(self.width, 3, rate=2, padding=hk.pad.causal, data_format=self.data_format)
        return hk.Bias(bias_dims=[-1])(conv(x))


def wave(x):
    return Wave(4)(x)
