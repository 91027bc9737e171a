"""Public models to translate. Each function returns a model, its example, and further options."""

import functools
import importlib

import jax
import jax.numpy as jnp
import numpy as np

import bridge

rng = np.random.default_rng(0)


def floats(*shape):
    return jnp.asarray(rng.standard_normal(shape), jnp.float32)


def tokens(length=6):
    return jnp.asarray(rng.integers(3, 40, (2, length)), jnp.int32)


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
    init = functools.partial(module.init, **options.get("kwargs", {}))
    return (
        bridge.view(module, filled(jax.eval_shape(init, jax.random.key(0), *args))),
        args,
        options,
    )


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
        "i": lambda: floats(2 if is_small else 1, size, size, 3),
    }
    args = tuple(made[letter]() for letter in inputs)
    options = {"examples": [(args, {"init_cache": True})]} if decodes else {}
    return linen(getattr(code, module)(config), *args, **options)


def _haiku_resnet():
    import haiku as hk

    return haiku(lambda x, is_training: hk.nets.ResNet18(10)(x, is_training), floats(2, 64, 64, 3))


def _haiku_resnet50():
    import haiku as hk

    def forward(x, is_training):
        return hk.nets.ResNet50(10, resnet_v2=True)(x, is_training)

    return haiku(forward, floats(2, 64, 64, 3))


def _haiku_mobilenet():
    import haiku as hk

    def forward(x, is_training):
        return hk.nets.MobileNetV1(num_classes=10)(x, is_training)

    return haiku(forward, floats(2, 65, 65, 3))


def _hf(*args, **settings):
    return functools.partial(transformer, *args, **settings)


RESNET = {"embedding_size": 8, "hidden_sizes": [16, 32], "depths": [2, 1]}
TUNED = {
    "bert": _hf("bert", "FlaxBertForMaskedLMModule", "BertConfig", "tmzpn"),
    "gpt2": _hf("gpt2", "FlaxGPT2LMHeadModule", "GPT2Config", "tmp", decodes=True),
    "llama": _hf("llama", "FlaxLlamaForCausalLMModule", "LlamaConfig", "tmp", decodes=True),
    "vit": _hf("vit", "FlaxViTForImageClassificationModule", "ViTConfig", "i"),
    "resnet": _hf(
        "resnet", "FlaxResNetForImageClassificationModule", "ResNetConfig", "i", **RESNET
    ),
    "hk.ResNet18": _haiku_resnet,
    "hk.ResNet50": _haiku_resnet50,
    "hk.MobileNetV1": _haiku_mobilenet,
    "bert-base": _hf("bert", "FlaxBertModule", "BertConfig", "tmzpn", is_small=False),
    "bart": _hf("bart", "FlaxBartForConditionalGenerationModule", "BartConfig", "tmtmpp"),
    "albert": _hf(
        "albert", "FlaxAlbertForMaskedLMModule", "AlbertConfig", "tmzp", embedding_size=16
    ),
    "bloom": _hf("bloom", "FlaxBloomForCausalLMModule", "BloomConfig", "tm"),
    "beit": _hf(
        "beit",
        "FlaxBeitForImageClassificationModule",
        "BeitConfig",
        "i",
        use_relative_position_bias=True,
    ),
    "regnet": _hf(
        "regnet",
        "FlaxRegNetForImageClassificationModule",
        "RegNetConfig",
        "i",
        **RESNET,
        groups_width=8,
    ),
    "distilbert": _hf("distilbert", "FlaxDistilBertForMaskedLMModule", "DistilBertConfig", "tm"),
}


def _diffusers_vae():
    from diffusers import FlaxAutoencoderKL

    module = FlaxAutoencoderKL(
        down_block_types=("DownEncoderBlock2D",) * 2,
        up_block_types=("UpDecoderBlock2D",) * 2,
        block_out_channels=(8, 16),
        norm_num_groups=4,
    )
    return linen(module, floats(2, 3, 8, 8))


def _diffusers_unet():
    from diffusers import FlaxUNet2DConditionModel

    module = FlaxUNet2DConditionModel(
        down_block_types=("CrossAttnDownBlock2D", "DownBlock2D"),
        up_block_types=("UpBlock2D", "CrossAttnUpBlock2D"),
        block_out_channels=(32, 64),
        layers_per_block=1,
        attention_head_dim=4,
        cross_attention_dim=12,
    )
    return linen(module, floats(2, 4, 8, 8), jnp.array([3, 7]), floats(2, 5, 12))


def _jax_resnet(name):
    import jax_resnet

    return linen(getattr(jax_resnet, name)(n_classes=10), floats(2, 32, 32, 3))


def _flaxmodels(name, **settings):
    import flaxmodels

    module = getattr(flaxmodels, name)(pretrained=None, normalize=False, **settings)
    return linen(module, floats(2, 32, 32, 3))


# These need the extra `corpus`.
TUNED |= {
    "diffusers.vae": _diffusers_vae,
    "jax_resnet.ResNet18": functools.partial(_jax_resnet, "ResNet18"),
    "flaxmodels.ResNet18": functools.partial(_flaxmodels, "ResNet18", num_classes=10),
}
# The last batch, which no rule was written for.
UNSEEN = {
    "roberta": _hf(
        "roberta", "FlaxRobertaForSequenceClassificationModule", "RobertaConfig", "tmzpn"
    ),
    "electra": _hf(
        "electra", "FlaxElectraForPreTrainingModule", "ElectraConfig", "tmzp", embedding_size=16
    ),
    "gptj": _hf(
        "gptj", "FlaxGPTJForCausalLMModule", "GPTJConfig", "tmp", decodes=True, rotary_dim=4
    ),
    "gemma": _hf("gemma", "FlaxGemmaForCausalLMModule", "GemmaConfig", "tmp", decodes=True),
    "opt": _hf("opt", "FlaxOPTForCausalLMModule", "OPTConfig", "tmp", word_embed_proj_dim=16),
    "roformer": _hf("roformer", "FlaxRoFormerForMaskedLMModule", "RoFormerConfig", "tmzn"),
    "pegasus": _hf("pegasus", "FlaxPegasusModule", "PegasusConfig", "tmtmpp"),
    "dinov2": _hf("dinov2", "FlaxDinov2ForImageClassificationModule", "Dinov2Config", "i"),
    "clip": _hf("clip", "FlaxCLIPVisionModule", "CLIPVisionConfig", "i"),
    "flaxmodels.VGG16": functools.partial(_flaxmodels, "VGG16", include_head=False),
    "diffusers.unet": _diffusers_unet,
}
MODELS = TUNED | UNSEEN
