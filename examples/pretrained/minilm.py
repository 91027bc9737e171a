"""all-MiniLM-L6-v2 written twice: in Equinox, filled from its file, and in NNX with fused QKV."""

import equinox as eqx
import jax
import jax.numpy as jnp
from flax import nnx
from huggingface_hub import hf_hub_download
from tokenizers import Tokenizer

import bridge

REPOSITORY = "sentence-transformers/all-MiniLM-L6-v2"
WIDTH, HEADS, DEPTH, WORDS, EPSILON = 384, 12, 6, 30522, 1e-12


def tokenise(sentences):
    tokenizer = Tokenizer.from_file(hf_hub_download(REPOSITORY, "tokenizer.json"))
    rows = [tokenizer.encode(sentence).ids for sentence in sentences]
    rows = [[token for token in row if token] for row in rows]  # 0 is the padding token.
    tokens = jnp.array([row + [0] * (max(map(len, rows)) - len(row)) for row in rows])
    return tokens, tokens != 0


def pooled(x, mask):
    total = (x * mask[..., None]).sum(-2)
    return total / jnp.linalg.norm(total, axis=-1, keepdims=True)


class Layer(eqx.Module):
    attention: eqx.nn.MultiheadAttention
    norms: list
    up: eqx.nn.Linear
    down: eqx.nn.Linear

    def __init__(self, key):
        biases = {f"use_{name}_bias": True for name in ("query", "key", "value", "output")}
        self.attention = eqx.nn.MultiheadAttention(HEADS, WIDTH, key=key, **biases)
        self.norms = [eqx.nn.LayerNorm(WIDTH, EPSILON) for _ in range(2)]
        self.up = eqx.nn.Linear(WIDTH, 4 * WIDTH, key=key)
        self.down = eqx.nn.Linear(4 * WIDTH, WIDTH, key=key)

    def __call__(self, x, mask):
        x = jax.vmap(self.norms[0])(x + self.attention(x, x, x, jnp.tile(mask, (len(x), 1))))
        return jax.vmap(lambda x: self.norms[1](x + self.down(jax.nn.gelu(self.up(x), False))))(x)


class Encoder(eqx.Module):
    word: jax.Array
    position: jax.Array
    token_type: jax.Array
    norm: eqx.nn.LayerNorm
    layers: list

    def __init__(self, key):
        self.word, self.position, self.token_type = (jnp.zeros((n, WIDTH)) for n in (WORDS, 512, 2))
        self.norm = eqx.nn.LayerNorm(WIDTH, EPSILON)
        self.layers = [Layer(key) for _ in range(DEPTH)]

    def __call__(self, tokens, mask):
        x = jax.vmap(self.norm)(
            self.word[tokens] + self.position[: len(tokens)] + self.token_type[0]
        )
        for layer in self.layers:
            x = layer(x, mask)
        return pooled(x, mask)


def pretrained():
    """The file has no JAX code to port from, so its names are mapped here."""
    file = bridge.load(hf_hub_download(REPOSITORY, "model.safetensors"))
    inside = {f"attention.{n}_proj": f"attention.self.{n}" for n in ("query", "key", "value")}
    inside |= {"attention.output_proj": "attention.output.dense", "up": "intermediate.dense"}
    inside |= {
        "down": "output.dense",
        "norms.0": "attention.output.LayerNorm",
        "norms.1": "output.LayerNorm",
    }
    names = {
        f"layers.{i}.{a}": f"encoder.layer.{i}.{b}" for i in range(DEPTH) for a, b in inside.items()
    }
    names["norm"] = "embeddings.LayerNorm"
    arrays = {
        f"{a}.{leaf}": file[f"{b}.{leaf}"] for a, b in names.items() for leaf in ("weight", "bias")
    }
    arrays |= {
        n: file[f"embeddings.{n}_embeddings.weight"] for n in ("word", "position", "token_type")
    }
    model = bridge.view(eqx.filter_eval_shape(Encoder, jax.random.key(0)), batched=True)
    return bridge.set_arrays(model, arrays).eval()


class NnxBlock(nnx.Module):
    def __init__(self, rngs):
        self.vqk = nnx.LinearGeneral(WIDTH, (HEADS, 3, WIDTH // HEADS), rngs=rngs)
        self.mix = nnx.LinearGeneral((HEADS, WIDTH // HEADS), WIDTH, axis=(-2, -1), rngs=rngs)
        self.ln_b, self.ln_a = (nnx.LayerNorm(WIDTH, epsilon=EPSILON, rngs=rngs) for _ in range(2))
        self.fc2, self.fc1 = (
            nnx.Linear(4 * WIDTH, WIDTH, rngs=rngs),
            nnx.Linear(WIDTH, 4 * WIDTH, rngs=rngs),
        )

    def __call__(self, x, mask):
        v, q, k = jnp.unstack(self.vqk(x), axis=-2)
        x = self.ln_a(x + self.mix(jax.nn.dot_product_attention(q, k, v, mask=mask[:, None, None])))
        return self.ln_b(x + self.fc2(nnx.gelu(self.fc1(x), approximate=False)))


class NnxEncoder(nnx.Module):
    def __init__(self, rngs):
        self.tables = nnx.List([nnx.Embed(n, WIDTH, rngs=rngs) for n in (2, 512, WORDS)])
        self.ln = nnx.LayerNorm(WIDTH, epsilon=EPSILON, rngs=rngs)
        self.stack = nnx.List([NnxBlock(rngs) for _ in range(DEPTH)])

    def __call__(self, tokens, mask):
        indices = jnp.zeros_like(tokens), jnp.arange(tokens.shape[1])[None], tokens
        x = self.ln(sum(table(index) for table, index in zip(self.tables, indices, strict=True)))
        for block in self.stack:
            x = block(x, mask)
        return pooled(x, mask)
