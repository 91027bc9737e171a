"""Port SmolLM2-135M-Instruct, from its file's list of layers into a scanned and fused NNX model."""

import resource
import sys

import jax
import jax.numpy as jnp
from flax import nnx
from huggingface_hub import hf_hub_download
from smollm import DEPTH, HEAD, REPOSITORY, Decoder, angles, continued
from tokenizers import Tokenizer

import bridge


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


def answer(model, question):
    prompt = f"<|im_start|>user\n{question}<|im_end|>\n<|im_start|>assistant\n"
    return words.decode(continued(model, words.encode(prompt).ids, 28))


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
