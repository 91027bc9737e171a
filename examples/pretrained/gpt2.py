"""distilgpt2 written twice: in Haiku under its file's names, and in NNX, scanned."""

import haiku as hk
import jax
import jax.numpy as jnp
from flax import nnx
from huggingface_hub import hf_hub_download
from tokenizers import Tokenizer

import bridge

REPOSITORY = "distilbert/distilgpt2"
WIDTH, HEADS, DEPTH, WORDS, POSITIONS = 768, 12, 6, 50257, 1024


def tokenizer():
    return Tokenizer.from_file(hf_hub_download(REPOSITORY, "tokenizer.json"))


def forward(tokens):
    def weights(name, *shape):
        with hk.name_scope(name):
            weight = hk.get_parameter("weight", shape, init=jnp.zeros)
            return (
                weight
                if name in ("wte", "wpe")
                else (weight, hk.get_parameter("bias", shape[-1:], init=jnp.zeros))
            )

    def dense(name, x, width):
        weight, bias = weights(name, x.shape[-1], width)
        return x @ weight + bias

    def norm(name, x):
        weight, bias = weights(name, WIDTH)
        return jax.nn.standardize(x, epsilon=1e-5) * weight + bias

    with hk.name_scope("transformer"):
        words = weights("wte", WORDS, WIDTH)
        x = words[tokens] + weights("wpe", POSITIONS, WIDTH)[: tokens.shape[1]]
        for i in range(DEPTH):
            with hk.name_scope(f"h_{i}"):
                normed = norm("ln_1", x)
                with hk.name_scope("attn"):
                    fused = dense("c_attn", normed, 3 * WIDTH).reshape(*tokens.shape, 3 * HEADS, -1)
                    mixed = jax.nn.dot_product_attention(*jnp.split(fused, 3, 2), is_causal=True)
                    x += dense("c_proj", mixed.reshape(x.shape), WIDTH)
                normed = norm("ln_2", x)
                with hk.name_scope("mlp"):
                    x += dense("c_proj", jax.nn.gelu(dense("c_fc", normed, 4 * WIDTH)), WIDTH)
        return norm("ln_f", x) @ words.T


def abstract():
    net = hk.transform(forward)
    return bridge.view(net, jax.eval_shape(net.init, jax.random.key(0), jnp.zeros((1, 2), int)))


def pretrained(into=None):
    # The file also holds each layer's causal mask, which the model computes.
    path = hf_hub_download(REPOSITORY, "model.safetensors")
    return bridge.load(path, into=into or abstract(), unexpected="ignore")


class Block(nnx.Module):
    def __init__(self, rngs):
        self.before_attention, self.before_mlp = (
            nnx.LayerNorm(WIDTH, epsilon=1e-5, rngs=rngs) for _ in range(2)
        )
        self.attention = nnx.MultiHeadAttention(
            HEADS, WIDTH, decode=False, keep_rngs=False, rngs=rngs
        )
        self.up, self.down = (
            nnx.Linear(WIDTH, 4 * WIDTH, rngs=rngs),
            nnx.Linear(4 * WIDTH, WIDTH, rngs=rngs),
        )

    def __call__(self, x):
        x += self.attention(self.before_attention(x), mask=nnx.make_causal_mask(x[..., 0]))
        return x + self.down(nnx.gelu(self.up(self.before_mlp(x))))


class Decoder(nnx.Module):
    def __init__(self, rngs):
        self.tokens, self.places = (nnx.Embed(n, WIDTH, rngs=rngs) for n in (WORDS, POSITIONS))
        self.blocks = nnx.vmap(lambda key: Block(nnx.Rngs(key)))(jax.random.split(rngs(), DEPTH))
        self.last = nnx.LayerNorm(WIDTH, epsilon=1e-5, rngs=rngs)

    def __call__(self, tokens):
        x = self.tokens(tokens) + self.places(jnp.arange(tokens.shape[1]))
        x = nnx.scan(lambda x, block: block(x), in_axes=(nnx.Carry, 0), out_axes=nnx.Carry)(
            x, self.blocks
        )
        return self.tokens.attend(self.last(x))


def abstract_decoder():
    return bridge.view(nnx.eval_shape(lambda: Decoder(nnx.Rngs(0))))
