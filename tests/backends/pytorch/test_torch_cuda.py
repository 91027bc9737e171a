"""PyTorch models on a GPU, judged by their own results on the CPU, where nothing rounds early."""

import copy

import jax
import numpy as np
import optax
import pytest
from flax import nnx

import bridge

torch = pytest.importorskip("torch")

from torch import nn
from torch_helpers import close, floats, randomised
from torch_models import gpt

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs PyTorch on a GPU")

IMAGE = floats(0, 2, 64, 4, 4)
LAST = IMAGE.permute(0, 2, 3, 1).numpy()


def convnet(seed=0):
    torch.manual_seed(seed)
    layers = nn.Conv2d(64, 64, 3, 1, 1), nn.BatchNorm2d(64), nn.ReLU(), nn.Flatten()
    return randomised(nn.Sequential(*layers, nn.Linear(1024, 64)), seed).eval()


def twin():
    rngs = nnx.Rngs(0)
    layers = nnx.Conv(64, 64, (3, 3), rngs=rngs), nnx.BatchNorm(64, momentum=0.9, rngs=rngs)
    return nnx.Sequential(
        *layers, nnx.relu, lambda x: x.reshape(len(x), -1), nnx.Linear(1024, 64, rngs=rngs)
    )


def is_on_the_gpu(module):
    return all(tensor.is_cuda for tensor in module.state_dict().values())


def test_a_view_runs_and_unwraps_to_the_gpu():
    model = bridge.view(convnet().cuda())
    close(jax.jit(lambda m: m(IMAGE.cuda()))(model), convnet()(IMAGE))
    assert is_on_the_gpu(model.unwrap())


def test_a_port_there_and_back():
    old = convnet().cuda()
    with jax.default_matmul_precision(None):
        new = bridge.port(old, twin(), IMAGE.cuda(), target_args=(LAST,), strict=True).model
        back = bridge.port(new, convnet(1).cuda(), LAST, target_args=(IMAGE.cuda(),), strict=True)
    close(new.eval().unwrap()(LAST), convnet()(IMAGE))
    module = back.model.unwrap()
    assert is_on_the_gpu(old) and is_on_the_gpu(module)
    close(module.cpu()(IMAGE).detach().numpy(), convnet()(IMAGE))


def test_a_run_on_the_gpu_resumes_in_optax():
    old = convnet().cuda()
    adam = torch.optim.Adam(old.parameters(), lr=1e-3)
    old(IMAGE.cuda()).square().sum().backward()
    adam.step()
    ported = bridge.port(old, twin(), IMAGE.cuda(), target_args=(LAST,))
    fresh = nnx.Optimizer(ported.model.unwrap(), optax.adam(1e-3), wrt=nnx.Param)
    resumed = ported.plan.apply_optimizer(adam, into=fresh, source=old)
    expected = adam.state[old[0].weight]["exp_avg"].cpu().permute(2, 3, 1, 0)
    close(resumed.opt_state[0].mu["layers"][0]["kernel"][...], expected, 0)


def test_a_jax_model_trains_inside_pytorch_on_the_gpu():
    layer, x = nnx.Linear(64, 64, rngs=nnx.Rngs(0)), floats(1, 64, 64)
    hosted = bridge.wrap(layer, "torch").cuda()
    y = hosted(x.cuda())
    y.square().sum().backward()
    expected = nnx.grad(lambda layer: (layer(x.numpy()) ** 2).sum())(layer)["kernel"][...]
    (kernel,) = (each for each in hosted.parameters() if each.ndim == 2)
    assert y.is_cuda and kernel.grad.is_cuda
    np.testing.assert_allclose(kernel.grad.cpu(), expected, atol=1e-3)


def test_a_model_on_the_gpu_is_translated():
    pytest.importorskip("libcst")
    torch.manual_seed(0)
    old = gpt.GPT(gpt.Config(16, 40, 1, 2, 16)).eval()
    tokens = torch.randint(1, 20, (2, 6))
    with jax.default_matmul_precision(None):
        new = bridge.translate(copy.deepcopy(old).cuda(), tokens.cuda()).model
    close(new(tokens.numpy()), old(tokens))
