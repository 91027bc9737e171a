"""KerasHub's backbones, on Keras's JAX backend."""

from functools import partial

import keras
import numpy as np
from frameworks import from_keras_layers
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
)
from keras_hub import models
from keras_hub.src.models.vae.vae_layers import VAEDecoder, VAEEncoder

_STACK = {"num_layers": LAYERS, "hidden_dim": WIDTH}
_TEXT = {**_STACK, "vocabulary_size": WORDS, "intermediate_dim": INNER}
_PLAIN = {**_TEXT, "num_heads": HEADS, "max_sequence_length": POSITIONS}
_GROUPED = {**_TEXT, "num_query_heads": HEADS, "num_key_value_heads": KV_HEADS}


def _patched(x):
    return {**_STACK, "num_heads": HEADS, "image_shape": x.shape[1:], "patch_size": x.shape[1] // 2}


def _text(tokens, mask=None, prefix=""):
    mask = keras.ops.ones_like(tokens) if mask is None else mask
    return {f"{prefix}token_ids": tokens, f"{prefix}padding_mask": mask}


def _hidden(kind, example, **settings):
    return from_keras_layers(lambda *inputs: kind(**settings)(_text(*inputs)), example)


def _logits(kind, example, **settings):
    def connect(*inputs):
        backbone = kind(**settings)
        return backbone.token_embedding(backbone(_text(*inputs)), reverse=True)

    return from_keras_layers(connect, example)


def _pooled(kind, example, **settings):
    def connect(tokens, mask=None, segments=None):
        segments = keras.ops.zeros_like(tokens) if segments is None else segments
        outputs = kind(**settings)({**_text(tokens, mask), "segment_ids": segments})
        return outputs["sequence_output"], outputs["pooled_output"]

    return from_keras_layers(connect, example)


pooled_bert = partial(_pooled, models.BertBackbone, **_PLAIN)
albert = partial(_pooled, models.AlbertBackbone, **_PLAIN, embedding_dim=8)
roberta = partial(_hidden, models.RobertaBackbone, **_PLAIN)
distilbert = partial(_hidden, models.DistilBertBackbone, **_PLAIN)
gpt2 = partial(_logits, models.GPT2Backbone, **_PLAIN)
opt = partial(_logits, models.OPTBackbone, **_PLAIN)
gpt_neox = partial(
    _hidden, models.GPTNeoXBackbone, **_PLAIN | {"num_heads": 2}, rotary_percentage=0.5
)
bloom = partial(
    _logits, models.BloomBackbone, **_TEXT | {"intermediate_dim": 4 * WIDTH}, num_heads=HEADS
)
llama = partial(_logits, models.LlamaBackbone, **_GROUPED)
mistral = mistral_window_3 = partial(_logits, models.MistralBackbone, **_GROUPED, sliding_window=3)
qwen2 = partial(_logits, models.QwenBackbone, **_GROUPED)
qwen3_moe = partial(
    _logits,
    models.Qwen3MoeBackbone,
    **_GROUPED,
    head_dim=HEAD_WIDTH,
    num_experts=4,
    top_k=2,
    norm_top_k_prob=True,
    moe_intermediate_dim=12,
)
# Gemma's `intermediate_dim` counts both the gate and the values.
gemma = partial(
    _logits, models.GemmaBackbone, **_GROUPED | {"intermediate_dim": 2 * INNER}, head_dim=HEAD_WIDTH
)
gemma2 = partial(
    gemma,
    use_post_ffw_norm=True,
    use_post_attention_norm=True,
    attention_logit_soft_cap=5.0,
    final_logit_soft_cap=30.0,
    use_sliding_window_attention=True,
    sliding_window_size=3,
)


def bart(example):
    def connect(tokens, decoded):
        inputs = _text(tokens, prefix="encoder_") | _text(decoded, prefix="decoder_")
        return models.BartBackbone(**_PLAIN | {"num_layers": 1})(inputs)["decoder_sequence_output"]

    return from_keras_layers(connect, example)


def whisper(example):
    _, frames, mels = example[0].shape

    def connect(features, tokens):
        backbone = models.WhisperBackbone(
            **_TEXT | {"num_layers": 1},
            num_heads=HEADS,
            num_mels=mels,
            max_encoder_sequence_length=frames,
            max_decoder_sequence_length=POSITIONS,
        )
        inputs = {"encoder_features": features, **_text(tokens, prefix="decoder_")}
        return backbone(inputs)["decoder_sequence_output"]

    return from_keras_layers(connect, example)


def clip_text(example):
    encoder = partial(models.CLIPTextEncoder, **_PLAIN, embedding_dim=WIDTH)
    return from_keras_layers(lambda tokens: encoder()({"token_ids": tokens}), example)


def clip_vision(example):
    def connect(x):
        encoder = models.CLIPVisionEncoder(**_patched(x), intermediate_dim=INNER)
        # They are all 0 until a checkpoint is loaded.
        positions = encoder.embedding.position_ids
        positions.assign(np.arange(positions.shape[1])[None])
        return encoder({"images": x})[:, 0]

    return from_keras_layers(connect, example, fixed=True)


def vit(example):
    def connect(x):
        backbone = models.ViTBackbone(**_patched(x), mlp_dim=2 * WIDTH)
        return models.ViTImageClassifier(backbone, CLASSES)(x)

    return from_keras_layers(connect, example, fixed=True)


def dinov2_swiglu(example):
    def connect(x):
        return models.DINOV2Backbone(
            **_patched(x),
            intermediate_dim=2 * WIDTH,
            use_mask_token=False,
            use_swiglu_ffn=True,
            position_embedding_shape=x.shape[1:],
        )({"images": x})[:, 1:]

    return from_keras_layers(connect, example, fixed=True)


def _classifier(kind, example, **settings):
    return from_keras_layers(
        lambda x: models.ImageClassifier(kind(**settings), CLASSES)(x), example
    )


# The package insists on 64 filters in the first stack.
bottleneck_resnet = partial(
    _classifier,
    models.ResNetBackbone,
    input_conv_filters=[64],
    input_conv_kernel_sizes=[7],
    stackwise_num_filters=[64, 8],
    stackwise_num_blocks=[1, 2],
    stackwise_num_strides=[1, 2],
    block_type="bottleneck_block",
)
resnet_d = partial(
    bottleneck_resnet,
    input_conv_filters=[8, 8, 16],
    input_conv_kernel_sizes=[3, 3, 3],
    block_type="bottleneck_block_vd",
)
resnet_v2 = partial(
    bottleneck_resnet,
    input_conv_filters=[8],
    stackwise_num_filters=[64, 4, 4, 8],
    stackwise_num_blocks=[1, 1, 1, 1],
    stackwise_num_strides=[1, 2, 2, 2],
    use_pre_activation=True,
)
densenet = partial(_classifier, models.DenseNetBackbone, stackwise_num_repeats=[1, 2, 1, 1])


# Its norms always have 32 groups.
def vae_encoder(example):
    return from_keras_layers(lambda x: VAEEncoder([32, 64], [1, 1], output_channels=8)(x), example)


def vae_decoder(example):
    return from_keras_layers(lambda z: VAEDecoder([64, 32], [2, 2])(z), example)
