"""eqx-zoo's encoders and decoders, configured as from a checkpoint's `config.json`."""

from functools import partial

import eqx_zoo
import jax
from frameworks import from_equinox
from inputs import HEADS, INNER, KV_HEADS, LAYERS, POSITIONS, WIDTH, WORDS

_SIZES = {
    "vocab_size": WORDS,
    "hidden_size": WIDTH,
    "intermediate_size": INNER,
    "num_hidden_layers": LAYERS,
    "num_attention_heads": HEADS,
    "num_key_value_heads": KV_HEADS,
    "max_position_embeddings": POSITIONS,
    "rms_norm_eps": 1e-6,
}


def _encoder(name, example, **settings):
    config = eqx_zoo.EncoderConfig.from_hf({"architectures": [name], **_SIZES, **settings})
    return from_equinox(
        lambda key: eqx_zoo.Encoder(config, key=key), lambda model, *inputs: model(*inputs)
    )


def _causal(name, **settings):
    config = eqx_zoo.Config.from_hf({"architectures": [name], **_SIZES, **settings})
    return lambda key: eqx_zoo.CausalLM(config, key=key)


def _logits(model, tokens, mask=None):
    return model(tokens, attention_mask=mask)[0]


bert = partial(_encoder, "BertModel")
roberta = partial(_encoder, "RobertaModel", type_vocab_size=1, pad_token_id=1, layer_norm_eps=1e-5)


def llama(example):
    return from_equinox(_causal("LlamaForCausalLM"), _logits)


def qwen2(example):
    return from_equinox(_causal("Qwen2ForCausalLM", tie_word_embeddings=True), _logits)


def qwen3_moe(example):
    experts = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 12}
    # JAX cannot vmap its `ragged_dot`, so the examples run in turn.
    return from_equinox(
        _causal("Qwen3MoeForCausalLM", norm_topk_prob=True, **experts),
        lambda model, tokens: jax.lax.map(partial(_logits, model), tokens),
        batched=False,
    )
