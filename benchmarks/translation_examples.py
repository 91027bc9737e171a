"""Making a model to translate, with its example and further options."""

import importlib

import jax
import jax.numpy as jnp
import numpy as np

import bridge

rng = np.random.default_rng(0)


def floats(*shape):
    return jnp.asarray(rng.standard_normal(shape), jnp.float32)


def tokens(length=6, count=40):
    return jnp.asarray(rng.integers(3, count, (2, length)), jnp.int32)


def filled(shapes):
    """Weights that are nowhere zero or one, and of a size that keeps activations in range."""

    def draw(array):
        if not jnp.issubdtype(array.dtype, jnp.floating):
            return jnp.full(array.shape, 10**4, array.dtype)
        if (fan_in := int(np.prod(array.shape[:-1]))) > 1:
            return jnp.asarray(rng.standard_normal(array.shape, np.float32) / fan_in**0.5)
        return jnp.asarray(rng.uniform(0.3, 0.7, array.shape), array.dtype)

    return jax.tree.map(draw, shapes)


def linen(module, *args, **options):
    def init(key):
        return module.init(key, *args, **options.get("kwargs", {}))

    variables = filled(jax.eval_shape(init, jax.random.key(0)))
    tables = variables.keys() - {"params", "batch_stats"}  # Indices and masks have to be true ones.
    if tables:
        variables |= jax.jit(lambda key: {n: init(key)[n] for n in tables})(jax.random.key(0))
    return bridge.view(module, variables), args, options


def haiku(function, *args):
    import haiku as hk

    net = hk.transform_with_state(function)
    shapes = jax.eval_shape(lambda: net.init(jax.random.key(0), *args, True))
    return bridge.view(net, *filled(shapes)), args, {}


SMALL = {
    ("hidden_size", "n_embd", "d_model", "dim", "embedding_size"): 32,
    (
        "num_hidden_layers",
        "n_layer",
        "n_layers",
        "num_layers",
        "encoder_layers",
        "decoder_layers",
    ): 2,
    ("num_attention_heads", "n_head", "n_heads", "num_heads", "attention_heads"): 4,
    ("encoder_attention_heads", "decoder_attention_heads"): 4,
    ("num_key_value_heads",): 2,
    ("head_dim", "rotary_dim"): 8,
    ("intermediate_size", "hidden_dim", "ffn_dim", "encoder_ffn_dim", "decoder_ffn_dim"): 48,
    ("vocab_size",): 50,
    ("max_position_embeddings", "n_positions"): 128,
    ("image_size",): 16,
    ("patch_size",): 8,
}


def transformer(family, module, config, inputs, decodes=False, is_small=True, **settings):
    """One of Transformers' Flax modules. `inputs` has a letter for each argument."""
    code = importlib.import_module(f"transformers.models.{family}.modeling_flax_{family}")
    cls = getattr(code, config)
    small = {n: size for names, size in SMALL.items() for n in names if n in vars(cls())}
    config = cls(**(small if is_small else {}) | settings)
    size = getattr(config, "image_size", 32)
    made = {
        "t": tokens,
        "m": lambda: jnp.ones((2, 6), jnp.int32),
        "z": lambda: jnp.zeros((2, 6), jnp.int32),
        "p": lambda: jnp.tile(jnp.arange(6), (2, 1)),
        "n": lambda: None,
        "s": lambda: floats(2, 100),
        "f": lambda: floats(2, config.num_mel_bins, 2 * config.max_source_positions),
        "i": lambda: floats(2 if is_small else 1, size, size, 3),
    }
    args = tuple(made[letter]() for letter in inputs)
    options = {"examples": [(args, {"init_cache": True})]} if decodes else {}
    return linen(getattr(code, module)(config), *args, **options)
