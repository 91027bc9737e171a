"""Public models to translate. Each entry returns a model, its example, and further options.

A model whose package is missing is skipped. The extra `corpus` has diffusers, flaxmodels and
jax-resnet; the others were installed with `pip install --no-deps`.
"""

import functools
import importlib
import pathlib
import sys

import haiku as hk
import jax
import jax.numpy as jnp
from translation_examples import floats, haiku, linen, tokens, transformer

sys.path.insert(0, str(pathlib.Path(__file__).parents[1] / "tests"))
import haiku_sources
import linen_sources

jax.random.KeyArray = jax.Array  # Older packages have this name in their annotations.


def hf(*args, **settings):
    return functools.partial(transformer, *args, **settings)


def named(path):
    module, _, name = path.rpartition(".")
    return getattr(importlib.import_module(module), name)


def of_images(path, *args, size=32, **settings):
    return lambda: linen(named(path)(*args, **settings), floats(2, size, size, 3))


def resnet18(x, is_training):
    return hk.nets.ResNet18(10)(x, is_training)


def resnet50(x, is_training):
    return hk.nets.ResNet50(10, resnet_v2=True)(x, is_training)


def mobilenet(x, is_training):
    return hk.nets.MobileNetV1(num_classes=10)(x, is_training)


def vq_vae():
    forward = haiku_sources.autoencoder((4, 6), hk.nets.VectorQuantizerEMA, decay=0.9)
    return haiku(forward, floats(2, 8, 8, 3))


def diffusers_vae():
    module = named("diffusers.FlaxAutoencoderKL")(
        down_block_types=("DownEncoderBlock2D",) * 2,
        up_block_types=("UpDecoderBlock2D",) * 2,
        block_out_channels=(8, 16),
        norm_num_groups=4,
    )
    return linen(module, floats(2, 3, 8, 8))


def diffusers_unet():
    module = named("diffusers.FlaxUNet2DConditionModel")(
        down_block_types=("CrossAttnDownBlock2D", "DownBlock2D"),
        up_block_types=("UpBlock2D", "CrossAttnUpBlock2D"),
        block_out_channels=(32, 64),
        layers_per_block=1,
        attention_head_dim=4,
        cross_attention_dim=12,
    )
    return linen(module, floats(2, 4, 8, 8), jnp.array([3, 7]), floats(2, 5, 12))


def mlp(x, is_training):
    rate, key = (0.2, hk.next_rng_key()) if is_training else (None, None)
    return hk.nets.MLP([8, 12, 3])(x, rate, key)


def conv_lstm(x, is_training):
    core = hk.Conv2DLSTM(x.shape[2:-1], 4, 3)
    return hk.static_unroll(core, x, core.initial_state(x.shape[1]))[0]


def botnet():
    config = named("bottleneck_transformer_flax.botnet.BoTNetConfig")
    settings = config((1, 1, 1, 1), num_classes=5, num_heads=2, head_dim=32, initial_filters=8)
    return linen(named("bottleneck_transformer_flax.botnet.BoTNet")(settings), floats(2, 64, 64, 3))


def vanilla_transformer():
    module = named("vtransformer.model.Transformer")(512, 512, 50, 60, 32, 1, 1, 64, 64, 24)
    return linen(module, tokens(), tokens(), jnp.ones(6))


def big_bird():
    code = importlib.import_module("transformers.models.big_bird.modeling_flax_big_bird")
    sizes = {"hidden_size": 16, "intermediate_size": 24, "max_position_embeddings": 64}
    counts = {"num_hidden_layers": 1, "num_attention_heads": 2, "num_random_blocks": 1}
    config = code.BigBirdConfig(vocab_size=50, block_size=2, **sizes, **counts)
    ids = tokens(24)
    places = jnp.tile(jnp.arange(24), (2, 1))
    return linen(code.FlaxBigBirdModule(config), ids, ids * 0 + 1, ids * 0, places, None)


def controlnet():
    module = named("diffusers.FlaxControlNetModel")(
        down_block_types=("CrossAttnDownBlock2D",),
        block_out_channels=(32,),
        layers_per_block=1,
        attention_head_dim=4,
        cross_attention_dim=12,
        conditioning_embedding_out_channels=(4, 8),
    )
    args = floats(2, 4, 4, 4), jnp.array([3, 7]), floats(2, 5, 12), floats(2, 3, 8, 8)
    return linen(module, *args)


def skip_rnn(x, is_training):
    core = hk.deep_rnn_with_skip_connections([hk.VanillaRNN(6), hk.VanillaRNN(4)])
    return hk.dynamic_unroll(core, x, core.initial_state(x.shape[1]))[0]


def griffin_block():
    module = named("recurrentgemma.jax.modules.RecurrentBlock")(8, 2)
    return linen(module, floats(2, 6, 8), jnp.tile(jnp.arange(6), (2, 1)))


def masked_autoencoder():
    module = named("jvt.MAE")(jax.random.PRNGKey(0), 8, 0.5, 1, 16, 2, 24, 1, 8, 2, 12)
    return linen(module, floats(2, 32, 32, 3))


def quantizer(x, is_training):
    return hk.nets.VectorQuantizer(4, 9, 0.25)(hk.Linear(4)(x), is_training)


def disentangled_rnn():
    from disentangled_rnns.library import disrnn

    config = disrnn.DisRnnConfig(latent_size=3, update_net_n_layers=1, choice_net_n_layers=1)

    def forward(x, is_training):
        core = disrnn.HkDisentangledRNN(config)
        return hk.dynamic_unroll(core, x, core.initial_state(x.shape[1]))

    return haiku(forward, floats(4, 3, 2))


def local_attention():
    module = named("recurrentgemma.jax.modules.LocalAttentionBlock")(16, 2, 4)
    return linen(module, floats(2, 6, 16), jnp.tile(jnp.arange(6), (2, 1)))


def griffin():
    common = importlib.import_module("recurrentgemma.common")
    kinds = common.TemporalBlockType
    module = named("recurrentgemma.jax.modules.ResidualBlock")(16, 24, 2, 4, kinds.ATTENTION)
    return linen(module, floats(2, 6, 16), jnp.tile(jnp.arange(6), (2, 1)))


def residual_mlp():
    cls = named("disentangled_rnns.library.disrnn.ResMLP")
    return haiku(lambda x, is_training: cls(5, 3, 2, 6)(x), floats(2, 5))


def cross_attention():
    module = named("flax_gated_linear_rnn.attention.MultiHeadCrossAttention")(8, 8, 2)
    return linen(module, floats(2, 5, 8), floats(2, 7, 8))


def reset_core(x, is_training):
    core = hk.ResetCore(hk.GRU(6))
    return hk.dynamic_unroll(core, (x, x[..., 0] > 1), core.initial_state(x.shape[1]))[0]


def vanilla_rnn(x, is_training):
    core = hk.VanillaRNN(6, double_bias=False)
    return hk.static_unroll(core, x, core.initial_state(x.shape[1]))[0]


def skipping_rnn(x, is_training):
    core = hk.deep_rnn_with_skip_connections([hk.LSTM(6), hk.GRU(4)])
    return hk.dynamic_unroll(core, x, core.initial_state(x.shape[1]))[0]


def volume_lstm(x, is_training):
    core = hk.Conv3DLSTM(x.shape[2:-1], 3, 3)
    return hk.dynamic_unroll(core, x, core.initial_state(x.shape[1]))[0]


def resnet_v2(x, is_training):
    sizes = {"channels_per_group": (8, 16, 16, 32), "resnet_v2": True}
    return hk.nets.ResNet((1, 1, 1, 1), 10, **sizes)(x, is_training)


def efficientnet():
    code = importlib.import_module("flaim.models.efficientnetv2")
    blocks = code.FusedMBConv, code.MBConv
    module = code.EfficientNetV2(blocks, (1, 1), (8, 16), (1, 2), (2, 2), head_conv_bn_act_dim=24)
    return linen(module, floats(2, 16, 16, 3))


RESNET = {"embedding_size": 8, "hidden_sizes": [16, 32], "depths": [2, 1]}
LISTED = {
    "bert": hf("bert", "FlaxBertForMaskedLMModule", "BertConfig", "tmzpn"),
    "gpt2": hf("gpt2", "FlaxGPT2LMHeadModule", "GPT2Config", "tmp", decodes=True),
    "llama": hf("llama", "FlaxLlamaForCausalLMModule", "LlamaConfig", "tmp", decodes=True),
    "vit": hf("vit", "FlaxViTForImageClassificationModule", "ViTConfig", "i"),
    "resnet": hf("resnet", "FlaxResNetForImageClassificationModule", "ResNetConfig", "i", **RESNET),
    "hk.ResNet18": lambda: haiku(resnet18, floats(2, 64, 64, 3)),
    "hk.MobileNetV1": lambda: haiku(mobilenet, floats(2, 65, 65, 3)),
    "hk.VQ-VAE": vq_vae,
    "compact-unet": lambda: linen(linen_sources.UNet(), floats(2, 8, 8, 3), floats(2)),
    "scanned": lambda: linen(linen_sources.Scanned(linen_sources.Config()), tokens(5, 13)),
}
WAV2VEC2 = {
    "conv_dim": (8, 12),
    "conv_stride": (5, 2),
    "conv_kernel": (10, 3),
    "num_conv_pos_embeddings": 8,
    "num_conv_pos_embedding_groups": 2,
    "do_stable_layer_norm": True,
    "feat_extract_norm": "layer",
}
NARROW = {"embedding_size": 16}
FLAXMODELS = {"pretrained": None, "normalize": False}
# Earlier batches. The rules were changed for what these showed, though a few are still refused.
TUNED = {
    "hk.ResNet50": lambda: haiku(resnet50, floats(2, 64, 64, 3)),
    "bert-base": hf("bert", "FlaxBertModule", "BertConfig", "tmzpn", is_small=False),
    "bart": hf("bart", "FlaxBartForConditionalGenerationModule", "BartConfig", "tmtmpp"),
    "albert": hf("albert", "FlaxAlbertForMaskedLMModule", "AlbertConfig", "tmzp", **NARROW),
    "bloom": hf("bloom", "FlaxBloomForCausalLMModule", "BloomConfig", "tm"),
    "beit": hf("beit", "FlaxBeitModule", "BeitConfig", "i", use_relative_position_bias=True),
    "regnet": hf("regnet", "FlaxRegNetModule", "RegNetConfig", "i", **RESNET, groups_width=8),
    "distilbert": hf("distilbert", "FlaxDistilBertForMaskedLMModule", "DistilBertConfig", "tm"),
    "roberta": hf("roberta", "FlaxRobertaForMaskedLMModule", "RobertaConfig", "tmzpn"),
    "electra": hf("electra", "FlaxElectraForPreTrainingModule", "ElectraConfig", "tmzp", **NARROW),
    "gptj": hf("gptj", "FlaxGPTJForCausalLMModule", "GPTJConfig", "tmp", True, rotary_dim=4),
    "gemma": hf("gemma", "FlaxGemmaForCausalLMModule", "GemmaConfig", "tmp", decodes=True),
    "opt": hf("opt", "FlaxOPTForCausalLMModule", "OPTConfig", "tmp", word_embed_proj_dim=16),
    "roformer": hf("roformer", "FlaxRoFormerForMaskedLMModule", "RoFormerConfig", "tmzn"),
    "pegasus": hf("pegasus", "FlaxPegasusModule", "PegasusConfig", "tmtmpp"),
    "dinov2": hf("dinov2", "FlaxDinov2ForImageClassificationModule", "Dinov2Config", "i"),
    "clip": hf("clip", "FlaxCLIPVisionModule", "CLIPVisionConfig", "i"),
    "whisper": hf("whisper", "FlaxWhisperModule", "WhisperConfig", "ftmp", max_source_positions=8),
    "wav2vec2": hf("wav2vec2", "FlaxWav2Vec2ForCTCModule", "Wav2Vec2Config", "s", **WAV2VEC2),
    "diffusers.vae": diffusers_vae,
    "diffusers.unet": diffusers_unet,
    "jax_resnet.ResNet18": of_images("jax_resnet.ResNet18", n_classes=10),
    "flaxmodels.ResNet18": of_images("flaxmodels.ResNet18", num_classes=10, **FLAXMODELS),
    "flaxmodels.VGG16": of_images("flaxmodels.VGG16", include_head=False, **FLAXMODELS),
    "flaim.ConvNeXt": of_images("flaim.models.convnext.ConvNeXt", (1, 2), (8, 16), n_classes=5),
    "flaim.Swin": of_images("flaim.models.swin.Swin", (2, 1), 8, (2, 4), window_size=4),
    "jvt.ViT": of_images("jvt.ViT", 8, 5, 16, 2, 2, 24),
    "xglm": hf("xglm", "FlaxXGLMForCausalLMModule", "XGLMConfig", "tmp"),
    "gpt_neo": hf(
        "gpt_neo",
        "FlaxGPTNeoForCausalLMModule",
        "GPTNeoConfig",
        "tmp",
        decodes=True,
        attention_types=[[["global", "local"], 1]],
        window_size=4,
    ),
    "hk.MLP": lambda: haiku(mlp, floats(2, 5)),
    "flaim.ConvMixer": of_images("flaim.models.convmixer.ConvMixer", 2, 8, 4, 3, n_classes=5),
    "flaim.PVTV2": of_images("flaim.models.pvtv2.PVTV2", (1, 1), (8, 16), (1, 2), (2, 1)),
    "jvt.DeiT": of_images("jvt.DeiT", 8, 5, 16, 2, 2, 24),
    "botnet": botnet,
    "rationalnets.RationalMLP": lambda: linen(
        named("rationalnets.RationalMLP")((8, 6, 2)), floats(2, 5)
    ),
    "long_range_models.S5": lambda: linen(
        named("long_range_models.S5Layer")(6, 8), floats(2, 5, 6)
    ),
    "jax_resnet.ResNeSt": of_images("jax_resnet.ResNeSt50Fast", stage_sizes=(1, 1), n_classes=10),
    "hk.Conv2DLSTM": lambda: haiku(conv_lstm, floats(3, 2, 5, 5, 3)),
    "vtransformer.Transformer": vanilla_transformer,
    "big_bird": big_bird,
    "marian": hf("marian", "FlaxMarianMTModule", "MarianConfig", "tmtmpp", decoder_vocab_size=50),
    "diffusers.controlnet": controlnet,
    "hk.DeepRNN": lambda: haiku(skip_rnn, floats(3, 2, 5)),
    "flaim.HorNet": of_images("flaim.models.hornet.HorNet", (1, 1), 8, (2, 3), n_classes=5),
    "flaim.NesT": of_images("flaim.models.nest.NesT", (1, 1), (8, 16), (2, 2), n_classes=5),
    "jvt.ConvPassViT": of_images("jvt.ConvPassViT", 8, 5, 16, 2, 2, 24, 4),
    "ablang_jax.Ablanx": lambda: linen(
        named("ablang_jax.model.Ablanx")(), tokens(6, 20), jnp.ones((2, 6))
    ),
    "flax_gated_linear_rnn.attention": lambda: linen(
        named("flax_gated_linear_rnn.attention.MultiHeadSelfAttention")(8, 8, 2, True),
        floats(2, 5, 8),
    ),
    "recurrentgemma.block": griffin_block,
    "mistral": hf("mistral", "FlaxMistralForCausalLMModule", "MistralConfig", "tmp", decodes=True),
    "clip-text": hf("clip", "FlaxCLIPTextModule", "CLIPTextConfig", "tmp"),
    "mbart": hf("mbart", "FlaxMBartForQuestionAnsweringModule", "MBartConfig", "tmtmpp"),
    "hk.VectorQuantizer": lambda: haiku(quantizer, floats(2, 3, 5)),
    "disentangled_rnns.DisRNN": disentangled_rnn,
    "flaim.ViT": of_images("flaim.models.vit.ViT", 2, 16, 2, 8, rel_pos_embed=True, n_classes=5),
    "flaim.RegNet": of_images("flaim.models.regnet.RegNet", (1, 1), (8, 16), 4, n_classes=5),
    "jax_resnet.ResNetD": of_images("jax_resnet.ResNetD18", stage_sizes=(1, 1), n_classes=10),
    "jvt.MAE": masked_autoencoder,
    "recurrentgemma.attention": local_attention,
    "blenderbot": hf("blenderbot", "FlaxBlenderbotModule", "BlenderbotConfig", "tmtmpp"),
    "xlm_roberta": hf("xlm_roberta", "FlaxXLMRobertaModule", "XLMRobertaConfig", "tmzpn"),
    "hk.ResetCore": lambda: haiku(reset_core, floats(3, 2, 5)),
    "disentangled_rnns.ResMLP": residual_mlp,
    "flaim.EfficientNetV2": efficientnet,
    "flaim.GCViT": of_images("flaim.models.gcvit.GCViT", (2,), 8, (2,), 2, (8,), n_classes=5),
    "flaim.MaxViT": of_images("flaim.models.maxvit.MaxViT", (1,), (16,), 8, 8, 8, n_classes=5),
    "flax_gated_linear_rnn.cross": cross_attention,
    "jax_resnet.ResNeXt": of_images("jax_resnet.ResNeXt50", stage_sizes=(1,), n_classes=10),
    "long_range_models.LRU": lambda: linen(
        named("long_range_models.LRULayer")(6, 8), floats(2, 5, 6)
    ),
    "recurrentgemma.residual": griffin,
}
# The last batch, which was drawn after the code was frozen.
UNSEEN = {
    "blenderbot_small": hf(
        "blenderbot_small", "FlaxBlenderbotSmallModule", "BlenderbotSmallConfig", "tmtmpp"
    ),
    "hk.VanillaRNN": lambda: haiku(vanilla_rnn, floats(3, 2, 5)),
    "flaim.CaiT": of_images("flaim.models.cait.Cait", 2, 16, 2, 8, 1, n_classes=5),
    "flaim.VAN": of_images("flaim.models.van.VAN", (1, 1), (8, 16), (2.0, 2.0), n_classes=5),
    "flaim.VGG": of_images("flaim.models.vgg.VGG", (8, "m", 16, "m"), True, n_classes=5),
    "hk.skip_connections": lambda: haiku(skipping_rnn, floats(3, 2, 5)),
    "flaim.ResNet": of_images("flaim.models.resnet.ResNet", (1, 1, 1, 1), n_classes=5),
    "jax_resnet.WideResNet": of_images("jax_resnet.WideResNet50", stage_sizes=(1,), n_classes=10),
    "hk.Conv3DLSTM": lambda: haiku(volume_lstm, floats(3, 2, 4, 4, 4, 2)),
    "hk.ResNet.v2": lambda: haiku(resnet_v2, floats(2, 32, 32, 3)),
}
GROUPS = {"listed": LISTED, "tuned": TUNED, "unseen": UNSEEN}
MODELS = LISTED | TUNED | UNSEEN
