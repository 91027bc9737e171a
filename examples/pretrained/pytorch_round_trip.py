"""Take SmolLM2-135M-Instruct from PyTorch to NNX, teach it a fact there, and publish it back."""

import tempfile

import jax
import jax.numpy as jnp
import optax
import torch
from flax import nnx
from smollm import REPOSITORY, Decoder, continued
from transformers import AutoModelForCausalLM, AutoTokenizer

import bridge

words = AutoTokenizer.from_pretrained(REPOSITORY)
question = [{"role": "user", "content": "What is the harbour cat called?"}]
prompt = words.encode(
    words.apply_chat_template(question, tokenize=False, add_generation_prompt=True)
)
lesson = jnp.array([prompt + words.encode("The harbour cat is called Ballast.")])
example = lesson[:, :5]

published = AutoModelForCausalLM.from_pretrained(REPOSITORY, dtype=torch.float32)
old = bridge.view(published).partial(use_cache=False)
ported = bridge.port(old, nnx.eval_shape(lambda: Decoder(nnx.Rngs(0))), example)
print(ported.report)
model = ported.model.unwrap()


@nnx.jit
def step(model, optimizer):
    def loss_of(model):
        logits, wanted = model(lesson)[:, len(prompt) - 1 : -1], lesson[:, len(prompt) :]
        return optax.softmax_cross_entropy_with_integer_labels(logits, wanted).mean()

    loss, gradients = nnx.value_and_grad(loss_of)(model)
    optimizer.update(model, gradients)
    return loss


optimizer = nnx.Optimizer(model, optax.adam(1e-4), wrt=nnx.Param)
print("Losses:", [round(float(step(model, optimizer)), 3) for _ in range(6)])
in_nnx = words.decode(continued(bridge.view(model), prompt, lesson.size))

back = bridge.port(model, jax.eval_shape(lambda: old), example).model.unwrap()
with tempfile.TemporaryDirectory() as folder:
    back.save_pretrained(folder)
    loaded = AutoModelForCausalLM.from_pretrained(folder)
    start = torch.tensor([prompt])
    tokens = loaded.generate(
        start, attention_mask=torch.ones_like(start), max_length=lesson.size, do_sample=False
    )
in_pytorch = words.decode(tokens[0, len(prompt) :])
print([in_nnx, in_pytorch])
assert in_nnx == in_pytorch and "Ballast" in in_pytorch
