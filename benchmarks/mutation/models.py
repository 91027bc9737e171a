"""Real architectures from installed packages, at small widths, as functions of flat weights."""

import functools
import importlib.util
import warnings
import zlib
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

WIDTH, WORDS = 16, 40
_rng = np.random.default_rng(0)
TOKENS = _rng.integers(3, WORDS, (2, 6)).astype("int32")
MASK = np.ones_like(TOKENS)


class Architecture(NamedTuple):
    """`forward(weights, *example)` returns a list of arrays. `sorts` has a word for each input."""

    forward: object
    weights: dict
    example: tuple
    sorts: tuple


def _flat(apply, tree, example, sorts, dtype):
    """Seeded weights of ordinary sizes, none of them zero or one."""
    leaves, structure = jax.tree_util.tree_flatten_with_path(tree)
    weights = {}
    for keys, spec in leaves:
        name = jax.tree_util.keystr(keys, simple=True, separator="/")
        rng, last = np.random.default_rng(zlib.crc32(name.encode())), name.rpartition("/")[2]
        if sum(size > 1 for size in spec.shape) > 1:
            fan_in = 1 if "embed" in name.lower() and spec.ndim == 2 else spec.size / spec.shape[-1]
            value = rng.normal(0, fan_in**-0.5, spec.shape)
        elif "var" in name or last in ("scale", "weight"):
            value = rng.uniform(0.6, 1.4, spec.shape)
        else:
            value = rng.normal(0, 0.2, spec.shape)
        weights[name] = value.astype(dtype)

    def forward(flat, *inputs):
        return jax.tree.leaves(
            apply(structure.unflatten([flat[name] for name in weights]), *inputs)
        )

    example = tuple(
        x.astype(dtype) if sort == "real" else x for x, sort in zip(example, sorts, strict=True)
    )
    return Architecture(forward, weights, example, sorts)


def _image(*shape):
    return np.random.default_rng(1).standard_normal(shape, np.float32)


def _transformers(name, head, dtype, **settings):
    import transformers

    transformers.logging.set_verbosity_error()
    config = getattr(transformers, f"{name}Config")(**settings)
    model = getattr(transformers, f"Flax{name}{head}")(
        config, dtype=jnp.dtype(dtype), _do_init=False
    )
    example, sorts = (TOKENS, MASK), ("token", "mask")
    if name in ("ViT", "ResNet"):
        example, sorts = (_image(2, 3, 8, 8) if name == "ViT" else _image(2, 3, 16, 16),), ("real",)

    def apply(params, *inputs):
        if name == "Bart":
            return model(*inputs, decoder_input_ids=inputs[0], params=params)[0]
        return model(*inputs, params=params)[0]

    return _flat(apply, model.params_shape_tree, example, sorts, dtype)


def _haiku(build, x, dtype):
    import haiku as hk

    net = hk.transform_with_state(lambda x, is_training: build(hk)(x, is_training))
    params, state = jax.eval_shape(lambda: net.init(jax.random.key(0), x, True))

    def apply(tree, x):
        whole = {module: {**sums[module], **tree["state"][module]} for module in state}
        return net.apply(tree["params"], whole, None, x, False)[0]

    # Only training reads the running sums and counters, so they are not among the weights.
    sums = jax.tree.map(lambda spec: np.ones(spec.shape, spec.dtype), state)
    averages = {module: {"average": arrays["average"]} for module, arrays in state.items()}
    return _flat(apply, {"params": params, "state": averages}, (x,), ("real",), dtype)


def _zoo(kind, dtype, **settings):
    import equinox as eqx
    import eqx_zoo

    config = (eqx_zoo.Config if kind == "CausalLM" else eqx_zoo.EncoderConfig)(**settings)
    model = eqx.filter_eval_shape(
        getattr(eqx_zoo, kind), config, key=jax.random.key(0), dtype=dtype
    )
    arrays, rest = eqx.partition(model, lambda leaf: isinstance(leaf, jax.ShapeDtypeStruct))

    def apply(arrays, tokens, mask):
        whole = eqx.combine(arrays, rest)
        return jax.tree.leaves(whole(tokens, attention_mask=mask))[0]

    return _flat(apply, arrays, (TOKENS[0], MASK[0]), ("token", "mask"), dtype)


_TEXT = {
    "vocab_size": WORDS,
    "hidden_size": WIDTH,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
}
_SIZED = {**_TEXT, "intermediate_size": WIDTH, "max_position_embeddings": 32}
_DECODER = {**_SIZED, "num_key_value_heads": 1}
_ZOO = {
    **_TEXT,
    **{"intermediate_size": WIDTH, "num_key_value_heads": 1, "head_dim": 8, "rms_norm_eps": 1e-6},
    **{
        "rope_theta": 1e4,
        "tie_word_embeddings": True,
        "attention_bias": False,
        "rope_scaling": None,
    },
}
_EXPERTS = {
    "num_experts": 4,
    "num_experts_per_tok": 2,
    "moe_intermediate_size": WIDTH,
    "moe_layers": (0, 1),
}
_HALF = {"layers": 1, "attention_heads": 2, "ffn_dim": WIDTH}
_BOTH_HALVES = {
    f"{half}_{key}": value for half in ("encoder", "decoder") for key, value in _HALF.items()
}
_of = functools.partial
BUILDERS = {
    "BERT": _of(_transformers, "Bert", "ForMaskedLM", **_SIZED),
    "RoBERTa": _of(_transformers, "Roberta", "ForSequenceClassification", **_SIZED),
    "GPT-2": _of(_transformers, "GPT2", "LMHeadModel", **_TEXT, n_positions=32),
    "Llama": _of(_transformers, "Llama", "ForCausalLM", **_DECODER),
    "Gemma": _of(_transformers, "Gemma", "ForCausalLM", **_DECODER, head_dim=8),
    "BART": _of(
        _transformers,
        "Bart",
        "Model",
        vocab_size=WORDS,
        d_model=WIDTH,
        max_position_embeddings=32,
        **_BOTH_HALVES,
    ),
    "ViT": _of(
        _transformers,
        "ViT",
        "ForImageClassification",
        **_TEXT,
        intermediate_size=WIDTH,
        image_size=8,
        patch_size=4,
    ),
    "ResNet": _of(
        _transformers,
        "ResNet",
        "ForImageClassification",
        embedding_size=8,
        hidden_sizes=[8, 16],
        depths=[1, 1],
        layer_type="basic",
    ),
    "Haiku ResNet": _of(
        _haiku,
        lambda hk: hk.nets.ResNet(
            (1, 1, 1, 1),
            8,
            resnet_v2=True,
            bottleneck=False,
            channels_per_group=(8, 8, 8, 8),
            strides=(1, 2, 1, 1),
            initial_conv_config={"output_channels": 8},
        ),
        _image(2, 16, 16, 3),
    ),
    "Haiku MLP": _of(
        _haiku,
        lambda hk: lambda x, _: hk.nets.MLP([WIDTH] * 5, activation=jax.nn.hard_swish)(x),
        _image(3, WIDTH),
    ),
}
# eqx-zoo needs Python 3.12.
if importlib.util.find_spec("eqx_zoo"):
    BUILDERS |= {
        "Qwen3 MoE": _of(
            _zoo,
            "CausalLM",
            architecture="Qwen3MoeForCausalLM",
            qk_norm=True,
            norm_topk_prob=True,
            **_ZOO,
            **_EXPERTS,
        ),
        "Equinox BERT": _of(
            _zoo,
            "Encoder",
            architecture="BertModel",
            type_vocab_size=2,
            layer_norm_eps=1e-12,
            **_SIZED,
        ),
    }


def build(name, dtype):
    with warnings.catch_warnings(action="ignore"):
        return BUILDERS[name](dtype=dtype)
