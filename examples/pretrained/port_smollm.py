"""Port SmolLM2-135M-Instruct, from its file's list of layers into a scanned and fused NNX model."""

import resource
import sys

import jax
import jax.numpy as jnp
from flax import nnx
from huggingface_hub import hf_hub_download
from tokenizers import Tokenizer

import bridge

REPOSITORY = "HuggingFaceTB/SmolLM2-135M-Instruct"
WIDTH, HIDDEN, HEADS, SHARED, HEAD, DEPTH, WORDS = 576, 1536, 9, 3, 64, 30, 49152


def angles(length):
    return (jnp.arange(length)[:, None] / 1e5 ** (jnp.arange(0, HEAD, 2) / HEAD))[:, None]


def as_published(w, tokens):
    """A plain function of the file's arrays, under their own names."""
    turns = jnp.tile(angles(tokens.shape[1]), 2)

    def dense(name, x):
        return x @ w[f"{name}.weight"].T

    def norm(name, x):
        return x * jax.lax.rsqrt((x**2).mean(-1, keepdims=True) + 1e-5) * w[f"{name}.weight"]

    def turned(x):
        return x * jnp.cos(turns) + jnp.roll(x, HEAD // 2, -1) * signs * jnp.sin(turns)

    signs = jnp.repeat(jnp.array([-1.0, 1.0]), HEAD // 2)
    x = w["model.embed_tokens.weight"][tokens]
    for layer in (f"model.layers.{i}" for i in range(DEPTH)):
        h = norm(f"{layer}.input_layernorm", x)
        q, k, v = (
            dense(f"{layer}.self_attn.{name}_proj", h).reshape(*tokens.shape, -1, HEAD)
            for name in "qkv"
        )
        mixed = jax.nn.dot_product_attention(turned(q), turned(k), v, is_causal=True)
        x += dense(f"{layer}.self_attn.o_proj", mixed.reshape(x.shape))
        h = norm(f"{layer}.post_attention_layernorm", x)
        gate, up = (dense(f"{layer}.mlp.{name}_proj", h) for name in ("gate", "up"))
        x += dense(f"{layer}.mlp.down_proj", jax.nn.silu(gate) * up)
    return dense("model.embed_tokens", norm("model.norm", x))


class Block(nnx.Module):
    def __init__(self, rngs):
        plain = {"use_bias": False, "rngs": rngs}
        self.first, self.second = (nnx.RMSNorm(WIDTH, epsilon=1e-5, rngs=rngs) for _ in range(2))
        self.qkv = nnx.LinearGeneral(WIDTH, (HEADS + 2 * SHARED, HEAD), **plain)
        self.out = nnx.LinearGeneral((HEADS, HEAD), WIDTH, axis=(-2, -1), **plain)
        self.wide = nnx.Linear(WIDTH, 2 * HIDDEN, **plain)
        self.narrow = nnx.Linear(HIDDEN, WIDTH, **plain)

    def __call__(self, x):
        cos, sin = jnp.cos(angles(x.shape[1])), jnp.sin(angles(x.shape[1]))

        def turned(y):
            a, b = jnp.split(y, 2, -1)
            return jnp.concatenate([a * cos - b * sin, b * cos + a * sin], -1)

        q, k, v = jnp.split(self.qkv(self.first(x)), [HEADS, HEADS + SHARED], 2)
        x += self.out(jax.nn.dot_product_attention(turned(q), turned(k), v, is_causal=True))
        up, gate = jnp.split(self.wide(self.second(x)), 2, -1)
        return x + self.narrow(up * nnx.silu(gate))


class Decoder(nnx.Module):
    def __init__(self, rngs):
        self.tokens = nnx.Embed(WORDS, WIDTH, rngs=rngs)
        self.blocks = nnx.vmap(lambda key: Block(nnx.Rngs(key)))(jax.random.split(rngs(), DEPTH))
        self.last = nnx.RMSNorm(WIDTH, epsilon=1e-5, rngs=rngs)

    def __call__(self, tokens):
        layers = nnx.scan(lambda x, block: block(x), in_axes=(nnx.Carry, 0), out_axes=nnx.Carry)
        return self.tokens.attend(self.last(layers(self.tokens(tokens), self.blocks)))


def answer(model, question, length=28):
    prompt = f"<|im_start|>user\n{question}<|im_end|>\n<|im_start|>assistant\n"
    start = words.encode(prompt).ids
    tokens, run = jnp.array([start + [0] * (length - len(start))]), jax.jit(lambda m, x: m(x))
    for i in range(len(start), length):
        tokens = tokens.at[0, i].set(run(model, tokens)[0, i - 1].argmax())
    return words.decode(tokens[0, len(start) :].tolist())


words = Tokenizer.from_file(hf_hub_download(REPOSITORY, "tokenizer.json"))
file = bridge.load(hf_hub_download(REPOSITORY, "model.safetensors"))
old = bridge.view(as_published, {name: jnp.asarray(file[name], "float32") for name in file})
target = nnx.eval_shape(lambda: Decoder(nnx.Rngs(0)))

ported = bridge.port(old, target, jnp.array([words.encode("An example.").ids]), strict=True)
print(ported.report)

texts = [answer(model, "What is a lighthouse for?") for model in (old, ported.model)]
print(texts)
assert texts[0] == texts[1] and "light" in texts[0]

weights = sum(array.nbytes for array in jax.tree.leaves(old))
peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (
    1 if sys.platform == "darwin" else 1024
)
print(f"Peak memory: {peak / 1e9:.2f} GB, for {weights / 1e9:.2f} GB of weights.")
assert peak < 4 * weights + 1e9 or jax.default_backend() != "cpu"
