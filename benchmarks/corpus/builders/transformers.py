"""Transformers' Flax classes, called as its manual shows: `model(..., params=params)`."""

from functools import partial

import transformers
from frameworks import from_function
from inputs import (
    CLASSES,
    HEAD_WIDTH,
    HEADS,
    INNER,
    KV_HEADS,
    LAYERS,
    POSITIONS,
    WIDTH,
    WORDS,
    channels_first,
)

transformers.logging.set_verbosity_error()

_STACK = {"hidden_size": WIDTH, "num_hidden_layers": LAYERS, "num_attention_heads": HEADS}
_TEXT = {**_STACK, "vocab_size": WORDS, "max_position_embeddings": POSITIONS}
_ENCODER = {**_TEXT, "intermediate_size": INNER}
_DECODER = {**_ENCODER, "num_key_value_heads": KV_HEADS}
_HALVES = {
    f"{half}_{key}": value
    for half in ("encoder", "decoder")
    for key, value in {"layers": 1, "attention_heads": HEADS, "ffn_dim": INNER}.items()
}


def _first(model, *inputs, params):
    return model(*inputs, params=params)[0]


def _with_pooled(model, *inputs, params):
    return model(*inputs, params=params)[:2]


def _pooled(model, x, params):
    return model(x, params=params).pooler_output


def _patches(model, x, params):
    return model(x, params=params)[0][:, 1:]


def _decoded(model, x, tokens, params):
    return model(x, decoder_input_ids=tokens, params=params)[0]


def _built(name, head, call=_first, options=None, **settings):
    config = getattr(transformers, f"{name}Config")(**settings)
    model = getattr(transformers, f"Flax{name}{head}")(config, _do_init=False, **options or {})
    return from_function(
        lambda params, *inputs: call(model, *inputs, params=params), model.params_shape_tree
    )


def _vision(*args, **settings):
    return _built(*args, **settings)._replace(arrange=channels_first)


def _patched(example):
    size = example[0].shape[1]
    return {**_STACK, "image_size": size, "patch_size": size // 2}


def bert(example):
    return _built("Bert", "Model", options={"add_pooling_layer": False}, **_ENCODER)


def pooled_bert(example):
    return _built("Bert", "Model", _with_pooled, **_ENCODER)


def roberta(example):
    settings = {**_ENCODER, "type_vocab_size": 1, "layer_norm_eps": 1e-5}
    return _built("Roberta", "Model", options={"add_pooling_layer": False}, **settings)


def albert(example):
    return _built("Albert", "Model", _with_pooled, embedding_size=8, **_ENCODER)


def distilbert(example):
    return _built("DistilBert", "Model", hidden_dim=INNER, **_TEXT)


def gpt2(example):
    return _built("GPT2", "LMHeadModel", n_inner=INNER, **_TEXT)


def opt(example):
    return _built("OPT", "ForCausalLM", ffn_dim=INNER, **_TEXT)


def bloom(example):
    return _built("Bloom", "ForCausalLM", vocab_size=WORDS, **_STACK)


def llama(example):
    return _built("Llama", "ForCausalLM", **_DECODER)


def mistral(example, window=2):
    return _built("Mistral", "ForCausalLM", sliding_window=window, **_DECODER)


mistral_window_3 = partial(mistral, window=3)


def gemma(example):
    return _built("Gemma", "ForCausalLM", head_dim=HEAD_WIDTH, **_DECODER)


def bart(example):
    settings = {"vocab_size": WORDS, "d_model": WIDTH, "max_position_embeddings": POSITIONS}
    return _built("Bart", "Model", _decoded, **settings, **_HALVES)


def whisper(example):
    _, frames, mels = example[0].shape
    return _vision(
        "Whisper",
        "Model",
        _decoded,
        vocab_size=WORDS,
        d_model=WIDTH,
        num_mel_bins=mels,
        max_source_positions=frames // 2,
        max_target_positions=POSITIONS,
        **_HALVES,
    )


def clip_text(example):
    return _built("CLIPText", "Model", **_ENCODER)


def clip_vision(example):
    return _vision("CLIPVision", "Model", _pooled, intermediate_size=INNER, **_patched(example))


def vit(example):
    settings = {"intermediate_size": 2 * WIDTH, "layer_norm_eps": 1e-6, "num_labels": CLASSES}
    return _vision("ViT", "ForImageClassification", **settings, **_patched(example))


def dinov2(example, **settings):
    settings |= {"mlp_ratio": 2, "use_mask_token": False}
    return _vision("Dinov2", "Model", _patches, **settings, **_patched(example))


dinov2_swiglu = partial(dinov2, use_swiglu_ffn=True)


def _resnet(example, layer_type, stem, widths, depths):
    return _vision(
        "ResNet",
        "ForImageClassification",
        layer_type=layer_type,
        embedding_size=stem,
        hidden_sizes=widths,
        depths=depths,
        num_labels=CLASSES,
    )


resnet = partial(_resnet, layer_type="basic", stem=64, widths=[64, 8, 8, 16], depths=[1] * 4)
resnet18 = partial(resnet, widths=[64, 128, 256, 512], depths=[2] * 4)
bottleneck_resnet = partial(resnet, layer_type="bottleneck", widths=[256, 32], depths=[1, 2])


def regnet(example):
    settings = {"hidden_sizes": [8, 16, 32], "depths": [1, 1, 2], "groups_width": 4}
    return _vision("RegNet", "ForImageClassification", num_labels=CLASSES, **settings)
