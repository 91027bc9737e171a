"""Penzai's transformers, whose arrays have named axes."""

import jax
import jax.numpy as jnp
from frameworks import from_function
from inputs import HEAD_WIDTH, HEADS, INNER, KV_HEADS, LAYERS, WIDTH, WORDS
from penzai import pz
from penzai.models.transformer.variants import gpt_neox as neox
from penzai.models.transformer.variants import llamalike_common as llamalike

_SIZES = {
    "embedding_dim": WIDTH,
    "mlp_hidden_dim": INNER,
    "num_decoder_blocks": LAYERS,
    "vocab_size": WORDS,
    "parameter_dtype": jnp.float32,
    "activation_dtype": jnp.float32,
}


def _built(model, axis):
    unbound, params = pz.unbind_params(model, freeze=True)

    def apply(params, tokens):
        output = pz.bind_variables(unbound, params.values())(pz.nx.wrap(tokens, "batch", "seq"))
        return output.unwrap("batch", "seq", axis)

    return from_function(apply, {param.label: param for param in params})


def _llamalike(**settings):
    config = llamalike.LlamalikeTransformerConfig(
        num_kv_heads=KV_HEADS,
        query_head_multiplier=HEADS // KV_HEADS,
        projection_dim=HEAD_WIDTH,
        **_SIZES,
        **settings,
    )
    return _built(llamalike.build_llamalike_transformer(config, jax.random.key(0)), "vocabulary")


def llama(example):
    return _llamalike(mlp_variant="swiglu", tie_embedder_and_logits=False, use_layer_stack=True)


def gemma2(example):
    return _llamalike(
        mlp_variant="geglu_approx",
        tie_embedder_and_logits=True,
        use_post_attn_norm=True,
        use_post_ffw_norm=True,
        attn_logits_soft_cap=5.0,
        final_logit_softcap=30.0,
        attention_type=(
            llamalike.AttentionTypeSlidingWindowCausal(3),
            llamalike.AttentionTypeGlobalCausal(),
        ),
    )


def gpt_neox(example):
    config = neox.GPTNeoXTransformerConfig(
        num_attention_heads=2,
        projection_dim=WIDTH // 2,
        activation_fn="gelu_approx",
        rope_subset_size=WIDTH // 4,
        rope_wavelength=10_000,
        layernorm_epsilon=1e-5,
        **_SIZES,
    )
    model = neox.build_gpt_neox_transformer(config, jax.random.key(0))
    # Its twin has no head of its own, so the output is the last hidden state.
    headless = pz.select(model).at(lambda m: m.body.sublayers[-1]).remove_from_parent()
    return _built(headless, "embedding")
