"""The two halves of Diffusers' Flax autoencoder."""

import diffusers
from diffusers.models.vae_flax import FlaxDecoder, FlaxEncoder
from frameworks import from_linen

diffusers.logging.set_verbosity_error()

_SIZES = {"block_out_channels": (32, 64), "layers_per_block": 1}


def vae_encoder(example):
    blocks = ("DownEncoderBlock2D",) * 2
    return from_linen(FlaxEncoder(out_channels=8, down_block_types=blocks, **_SIZES), example)


def vae_decoder(example):
    return from_linen(FlaxDecoder(up_block_types=("UpDecoderBlock2D",) * 2, **_SIZES), example)
