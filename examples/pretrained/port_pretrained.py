"""Port MiniLM and distilgpt2 into separately written NNX models, with no table of names."""

import gpt2
import jax
import jax.numpy as jnp
import minilm
import numpy as np
from flax import nnx

import bridge

run = jax.jit(lambda model, *args: model(*args))

old = minilm.pretrained()
target = nnx.eval_shape(lambda: minilm.NnxEncoder(nnx.Rngs(0)))
ported = bridge.port(
    old, target, *minilm.tokenise(["An example to port with.", "A shorter one."]), strict=True
)
print(ported.report)
unseen = minilm.tokenise(
    ["Neither model has met this rather longer sentence about lighthouses before."]
)
np.testing.assert_allclose(run(ported.model, *unseen), run(old, *unseen), atol=1e-5)


def greedy(model, prompt, length=20):
    start = words.encode(prompt).ids
    tokens = jnp.array([start + [0] * (length - len(start))])
    for i in range(len(start), length):
        tokens = tokens.at[0, i].set(run(model, tokens)[0, i - 1].argmax())
    return words.decode(tokens[0].tolist())


old, words = gpt2.pretrained(), gpt2.tokenizer()
ported = bridge.port(
    old,
    gpt2.abstract_decoder(),
    jnp.array([words.encode("An example to port with.").ids]),
    strict=True,
)
print(ported.report)
texts = [greedy(model, "The lighthouse keeper said") for model in (old, ported.model)]
print(texts)
assert texts[0] == texts[1]
