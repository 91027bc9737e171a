"""Comparing a view with eager PyTorch."""

import copy

import jax
import numpy as np
import torch

import bridge


class Lambda(torch.nn.Module):
    """Calls `function(self, ...)`. The keywords are its parameters."""

    def __init__(self, function, /, **parameters):
        super().__init__()
        self.function = function
        for name, value in parameters.items():
            self.register_parameter(name, torch.nn.Parameter(value))

    def forward(self, *args, **kwargs):
        return self.function(self, *args, **kwargs)


def floats(seed, *shape):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed))


def randomised(module, seed=0):
    """With noise on every float, since zeros and ones hide mistakes."""
    generator = torch.Generator().manual_seed(seed)
    for name, tensor in module.state_dict().items():
        if tensor.is_floating_point():
            noise = torch.randn(tensor.shape, generator=generator) * 0.1
            tensor += noise.abs() if name.endswith("running_var") else noise
    return module


def numbers(value):
    if torch.is_tensor(value):
        value = value.detach().resolve_conj()
        return (value.float() if value.dtype == torch.bfloat16 else value).numpy()
    value = np.asarray(value)
    return value.astype("float32") if value.dtype.kind == "V" else value


def close(found, expected, tolerance=1e-4):
    expected = torch.utils._pytree.tree_leaves(jax.tree.leaves(expected))
    for ours, theirs in zip(jax.tree.leaves(found), expected, strict=True):
        ours, theirs = numbers(ours), numbers(theirs)
        assert (ours.shape, ours.dtype.kind) == (theirs.shape, theirs.dtype.kind)
        if ours.dtype.kind in "fc":
            np.testing.assert_allclose(ours, theirs, rtol=tolerance, atol=tolerance)
        else:
            np.testing.assert_array_equal(ours, theirs)


def agree(module, *args, **kwargs):
    found = jax.jit(lambda m: m(*args, **kwargs))(bridge.view(module))
    close(found, module(*copy.deepcopy(args), **kwargs))


def gradients_agree(module, *args):
    """Of the first output, for the weights and for the first argument if it is a float."""
    x, *rest = args
    x = x.clone().requires_grad_(x.is_floating_point())
    output = jax.tree.leaves(module(x, *rest))[0]
    weights = floats(9, *output.shape)
    (output * weights).sum().backward()

    def loss(model, x):
        y = jax.tree.leaves(model(x, *rest))[0]
        return (y * weights.numpy()).sum(), y

    model = bridge.view(module)
    if list(module.parameters()):
        found, y = jax.jit(bridge.grad(loss, has_aux=True))(model, numbers(x))
    else:
        found, (_, y) = {}, jax.jit(loss)(model, numbers(x))
    close(y, output)
    for path, parameter in module.named_parameters():
        close(
            found[path], torch.zeros_like(parameter) if parameter.grad is None else parameter.grad
        )
    if x.grad is not None:
        close(jax.jit(jax.grad(lambda x: loss(model, x)[0]))(numbers(x)), x.grad)
