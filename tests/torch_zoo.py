"""Transformers' architectures, tiny, with random weights and an input for each."""

import torch
import transformers as hf
from torch_helpers import floats, randomised

SIZES = {"hidden_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2}
TEXT = {**SIZES, "intermediate_size": 32, "vocab_size": 48, "max_position_embeddings": 40}
DECODER = {**TEXT, "num_key_value_heads": 1, "head_dim": 8, "pad_token_id": 0}
VISION = {**SIZES, "intermediate_size": 32, "image_size": 16, "patch_size": 4}
TWO_SIDED = {
    "vocab_size": 48,
    "d_model": 16,
    "pad_token_id": 0,
    **{
        f"{side}_{name}": size
        for side in ("encoder", "decoder")
        for name, size in (("layers", 2), ("attention_heads", 2), ("ffn_dim", 32))
    },
}
T5 = {"vocab_size": 48, "d_model": 16, "d_kv": 8, "d_ff": 32, "num_layers": 2, "num_heads": 2}
WAVES = {
    **SIZES,
    "intermediate_size": 32,
    "conv_dim": (8, 8),
    "conv_kernel": (4, 3),
    "conv_stride": (3, 2),
    "num_conv_pos_embeddings": 4,
    "num_conv_pos_embedding_groups": 2,
}


def text(seed=0, length=6):
    ids = torch.randint(3, 48, (2, length), generator=torch.Generator().manual_seed(seed))
    mask = torch.ones_like(ids)
    mask[1, -2:] = 0
    return {"input_ids": ids, "attention_mask": mask}


def two_texts(seed=0):
    return {**text(seed), "decoder_input_ids": text(seed + 1, 5)["input_ids"]}


def image(seed=0):
    return {"pixel_values": floats(seed, 2, 3, 16, 16)}


def waves(seed=0):
    return {"input_values": floats(seed, 2, 64)}


def spectra(seed=0):
    return {"input_features": floats(seed, 2, 8, 12), "decoder_input_ids": text(seed)["input_ids"]}


# By class: its configuration, and what it takes.
ARCHITECTURES = {
    "BertForMaskedLM": (TEXT, text),
    "RobertaModel": (TEXT, text),
    "AlbertModel": ({**TEXT, "embedding_size": 8}, text),
    "ElectraModel": ({**TEXT, "embedding_size": 8}, text),
    "DistilBertModel": (
        {"vocab_size": 48, "dim": 16, "n_layers": 2, "n_heads": 2, "hidden_dim": 32},
        text,
    ),
    "DebertaV2Model": (
        {**TEXT, "relative_attention": True, "position_buckets": 4, "pos_att_type": ["c2p", "p2c"]},
        text,
    ),
    "RoFormerModel": (TEXT, text),
    "MPNetModel": (TEXT, text),
    "GPT2LMHeadModel": (TEXT, text),
    "GPTNeoXForCausalLM": (TEXT, text),
    "OPTForCausalLM": ({**TEXT, "ffn_dim": 32, "word_embed_proj_dim": 16}, text),
    "LlamaForCausalLM": (DECODER, text),
    "MistralForCausalLM": ({**DECODER, "sliding_window": 3}, text),
    "Qwen3ForCausalLM": (DECODER, text),
    "Gemma2ForCausalLM": ({**DECODER, "sliding_window": 3}, text),
    "Phi3ForCausalLM": (DECODER, text),
    "MambaForCausalLM": (
        {"vocab_size": 48, "hidden_size": 16, "num_hidden_layers": 2, "use_cache": False},
        text,
    ),
    "OlmoeForCausalLM": ({**TEXT, "num_experts": 4, "num_experts_per_tok": 2}, text),
    "Llama4ForCausalLM": ({**DECODER, "num_local_experts": 4, "intermediate_size_mlp": 32}, text),
    "T5ForConditionalGeneration": (T5, two_texts),
    "BartForConditionalGeneration": (TWO_SIDED, two_texts),
    "ViTForImageClassification": (VISION, image),
    "Dinov2Model": (VISION, image),
    "SwinModel": (
        {
            "image_size": 16,
            "patch_size": 2,
            "embed_dim": 8,
            "depths": [2, 1],
            "num_heads": [2, 2],
            "window_size": 4,
        },
        image,
    ),
    "ResNetForImageClassification": (
        {"embedding_size": 8, "hidden_sizes": [8, 16], "depths": [1, 2]},
        image,
    ),
    "ConvNextModel": ({"num_stages": 2, "hidden_sizes": [8, 16], "depths": [1, 1]}, image),
    "MobileNetV2Model": ({"depth_multiplier": 0.25}, image),
    "SegformerForSemanticSegmentation": (
        {
            "num_encoder_blocks": 2,
            "depths": [1, 1],
            "sr_ratios": [2, 1],
            "hidden_sizes": [8, 16],
            "num_attention_heads": [1, 2],
            "decoder_hidden_size": 8,
        },
        image,
    ),
    "Wav2Vec2ForCTC": (WAVES, waves),
    "HubertModel": (WAVES, waves),
    "WhisperForConditionalGeneration": (
        {**TWO_SIDED, "num_mel_bins": 8, "max_source_positions": 6},
        spectra,
    ),
}


def build(name, **changes):
    kind = getattr(hf, name)
    torch.manual_seed(0)
    return randomised(kind(kind.config_class(**ARCHITECTURES[name][0] | changes))).eval()
