"""Transformers' PyTorch models, viewed, against eager PyTorch."""

import warnings

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import bridge

torch = pytest.importorskip("torch")
hf = pytest.importorskip("transformers")

import torch_zoo as zoo
from torch_helpers import close, floats

pytestmark = pytest.mark.slow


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


def flax_twin(name, config):
    """The Linen model that Transformers has under the same name, with only shapes for weights."""
    twin = getattr(hf, f"Flax{name}")(config, _do_init=False)
    return bridge.view(
        lambda params, **inputs: twin(**inputs, params=params), twin.params_shape_tree
    )


TWINS = [
    "BertForMaskedLM",
    "RobertaModel",
    "AlbertModel",
    "DistilBertModel",
    "GPT2LMHeadModel",
    "OPTForCausalLM",
    "LlamaForCausalLM",
    "ViTForImageClassification",
    "ResNetForImageClassification",
    "WhisperForConditionalGeneration",
]


@pytest.mark.parametrize("name", TWINS)
def test_an_architecture_ports_to_its_flax_twin_and_back(name):
    # Some twins fill a mask with another number, or differ where it hides everything.
    warnings.filterwarnings("ignore", ".*(fill value|a mask excludes)", bridge.BridgeWarning)
    module, make_inputs = zoo.build(name, use_cache=False), zoo.ARCHITECTURES[name][1]
    there = bridge.port(module, flax_twin(name, module.config), kwargs=make_inputs()).model
    blank = bridge.map_arrays(lambda _, array: 0 * array, bridge.view(module), "params")
    back = bridge.port(there, blank, kwargs=make_inputs()).model.unwrap()
    inputs = make_inputs(7)
    close([there(**arrays(inputs))[0], back(**inputs)[0]], [module(**inputs)[0]] * 2)


def test_a_cache_that_only_pytorch_returns_is_a_warning():
    module, inputs = zoo.build("GPT2LMHeadModel", attn_implementation="eager"), zoo.text()
    with pytest.warns(bridge.BridgeWarning, match="Only the source returns past_key_values"):
        ported = bridge.port(
            module,
            flax_twin("GPT2LMHeadModel", module.config),
            kwargs={"input_ids": inputs["input_ids"]},
        )
    close(ported.model(input_ids=inputs["input_ids"].numpy())[0], module(inputs["input_ids"])[0])


def test_twins_that_differ_are_refused():
    module = zoo.build("MistralForCausalLM", use_cache=False)  # Flax's window is one longer.
    twin, inputs = flax_twin("MistralForCausalLM", module.config), zoo.text()
    with pytest.raises(bridge.PortError, match="another mask"):
        bridge.port(module, twin, kwargs=inputs)
