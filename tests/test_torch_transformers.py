"""Transformers' PyTorch models, viewed, against eager PyTorch."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import bridge

torch = pytest.importorskip("torch")
hf = pytest.importorskip("transformers")

import torch_zoo as zoo
from torch_helpers import close, floats

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("error::bridge.BridgeWarning")]


def arrays(tensors):
    return {name: jnp.asarray(tensor.numpy()) for name, tensor in tensors.items()}


@pytest.mark.parametrize("name", zoo.ARCHITECTURES)
def test_an_architecture_runs_under_jit(name):
    module, inputs = zoo.build(name), zoo.ARCHITECTURES[name][1]()
    model = bridge.view(module)
    found, expected = jax.jit(lambda m, x: m(**x))(model, arrays(inputs)), module(**inputs)
    assert type(found) is type(expected) and list(found) == list(expected)
    assert expected[0].std() > 0.01
    for field, value in expected.items():
        if torch.is_tensor(value):
            close(getattr(found, field), value)
    assert all(path in model for path in module.state_dict())


@pytest.mark.parametrize(
    "name",
    [
        "BertForMaskedLM",
        "LlamaForCausalLM",
        "OlmoeForCausalLM",
        "T5ForConditionalGeneration",
        "ResNetForImageClassification",
        "SwinModel",
        "WhisperForConditionalGeneration",
    ],
)
def test_gradients_are_autograds(name):
    module, inputs = zoo.build(name), zoo.ARCHITECTURES[name][1]()
    output = module(**inputs)[0]
    weights = floats(5, *output.shape)
    (output * weights).sum().backward()
    loss = bridge.grad(lambda m: (m(**arrays(inputs))[0] * weights.numpy()).sum())
    found = jax.jit(loss)(bridge.view(module))
    assert set(found) == dict(module.named_parameters()).keys()
    for path, parameter in module.named_parameters():
        close(
            found[path], torch.zeros_like(parameter) if parameter.grad is None else parameter.grad
        )


def test_decoding_with_the_cache_that_a_call_returned():
    module, ids = zoo.build("LlamaForCausalLM"), zoo.text()["input_ids"]
    step = jax.jit(lambda m, ids, cache: m(ids, past_key_values=cache))
    model, cache, logits = bridge.view(module), None, []
    for part in (ids[:, :4], ids[:, 4:5], ids[:, 5:]):
        output = step(model, part.numpy(), cache)
        cache = output.past_key_values
        logits.append(output.logits)
    expected = module(ids)
    close(jnp.concatenate(logits, 1), expected.logits)
    close(cache.layers[1].keys, expected.past_key_values.layers[1].keys)


def test_a_training_step_with_labels():
    module = zoo.build("GPT2LMHeadModel", attn_pdrop=0, embd_pdrop=0, resid_pdrop=0).train()
    inputs = zoo.text()
    inputs["labels"] = inputs["input_ids"].masked_fill(inputs["attention_mask"] == 0, -100)
    module(**inputs).loss.backward()
    found = bridge.grad(lambda m: m(**inputs).loss)(bridge.view(module))
    for path, parameter in module.named_parameters():
        close(found[path], parameter.grad)


def test_bfloat16():
    module, inputs = zoo.build("LlamaForCausalLM").bfloat16(), zoo.text()
    found = bridge.view(module)(**inputs).logits
    assert found.dtype == jnp.bfloat16
    expected = module(**inputs).logits.detach().float().numpy()
    np.testing.assert_allclose(found.astype("float32"), expected, atol=0.03)


def test_a_change_of_configuration_is_a_new_view():
    module, inputs = zoo.build("GPT2LMHeadModel"), zoo.text()
    before = bridge.view(module)
    module.config.use_cache = False
    assert "past_key_values" in before(**inputs)
    assert "past_key_values" not in bridge.view(module)(**inputs)
