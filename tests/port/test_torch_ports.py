"""Ports between PyTorch and the others, judged by both models' own outputs on new inputs."""

import inspect

import equinox as eqx
import flax.linen as linen
import haiku as hk
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from helpers import KEY

import bridge
from bridge._cli.main import main

torch = pytest.importorskip("torch")

import torch.nn.functional as F
from torch import nn
from torch_helpers import Lambda, close, floats, randomised

IMAGE = floats(0, 2, 4, 4, 4)


def last(x):
    return x.permute(0, 2, 3, 1).numpy()


def convnet(seed=0, stride=1):
    layers = nn.Conv2d(4, 4, 3, stride, 1), nn.BatchNorm2d(4), nn.ReLU(), nn.Flatten()
    return randomised(nn.Sequential(*layers, nn.Linear(64 // stride**2, 4)), seed).eval()


def flat(x):
    return x.reshape(len(x), -1)


def in_nnx(stride=1):
    rngs = nnx.Rngs(0)
    layers = nnx.Conv(4, 4, (3, 3), stride, rngs=rngs), nnx.BatchNorm(4, momentum=0.9, rngs=rngs)
    return bridge.view(
        nnx.Sequential(*layers, nnx.relu, flat, nnx.Linear(64 // stride**2, 4, rngs=rngs))
    )


def in_linen():
    layers = linen.Conv(4, (3, 3)), linen.BatchNorm(True), linen.relu, flat, linen.Dense(4)
    module = linen.Sequential(layers)
    return bridge.view(module, module.init(KEY, last(IMAGE)))


def in_haiku():
    def forward(x, is_training):
        x = hk.BatchNorm(True, True, 0.9)(hk.Conv2D(4, 3)(x), is_training)
        return hk.Linear(4)(flat(jax.nn.relu(x)))

    net = hk.transform_with_state(forward)
    return bridge.view(net, *net.init(KEY, last(IMAGE), True))


def in_equinox():
    def build():
        start = eqx.nn.Lambda(lambda x: jnp.moveaxis(x, -1, 0))
        norm = eqx.nn.BatchNorm(4, "batch", mode="batch")
        middle = eqx.nn.Lambda(lambda x: jax.nn.relu(x).ravel())
        conv, dense = eqx.nn.Conv2d(4, 4, 3, padding=1, key=KEY), eqx.nn.Linear(64, 4, key=KEY)
        return eqx.nn.Sequential([start, conv, norm, middle, dense])

    return bridge.view(*eqx.nn.make_with_state(build)(), batched=True)


@pytest.mark.parametrize("twin", [in_nnx, in_linen, in_haiku, in_equinox])
def test_there_and_back(twin):
    module, x = convnet(), floats(1, 3, 4, 4, 4)
    there = bridge.port(module, twin(), IMAGE, target_args=(last(IMAGE),))
    close(there.model.eval()(last(x)), module(x))
    assert any("unbiased" in note for note in there.report.notes)
    back = bridge.port(there.model, convnet(1), last(IMAGE), target_args=(IMAGE,)).model.unwrap()
    assert isinstance(back, nn.Sequential)
    close(back(x), module(x))


def test_a_plan_fills_a_module_on_meta_from_a_file(tmp_path):
    module = convnet()
    torch.save(module.state_dict(), tmp_path / "model.pt")
    plan = bridge.port(convnet().to("meta"), in_nnx(), IMAGE, target_args=(last(IMAGE),)).plan
    model = bridge.load(tmp_path / "model.pt", into=in_nnx(), plan=plan)
    close(model.eval()(last(IMAGE)), module(IMAGE))
    back = bridge.port(model, convnet().to("meta"), last(IMAGE), target_args=(IMAGE,))
    close(back.model.unwrap()(IMAGE), module(IMAGE))


def test_training_the_source_afterwards_changes_no_result():
    module = convnet()
    expected, ported = (
        module(IMAGE),
        bridge.port(module, in_nnx(), IMAGE, target_args=(last(IMAGE),)),
    )
    applied = [ported.plan.apply(given) for given in (module, module.state_dict())]
    randomised(module, 1)
    for model in (ported.model, *(bridge.set_arrays(in_nnx(), each) for each in applied)):
        close(model.eval()(last(IMAGE)), expected)


def test_a_tied_state_dict_goes_through_a_plan(tmp_path):
    module = nn.Sequential(nn.Embedding(4, 4), nn.Tanh(), nn.Linear(4, 4, bias=False))
    module[2].weight, ids = module[0].weight, np.array([0, 3, 1])
    twin = bridge.view(lambda w, i: jnp.tanh(w["t"].T[i]) @ w["t"], {"t": jnp.ones((4, 4))})
    plan = bridge.port(module, twin, ids).plan
    torch.save(module.state_dict(), tmp_path / "m.pt")
    loaded = bridge.load(tmp_path / "m.pt", into=twin, plan=plan)
    for model in (loaded, bridge.set_arrays(twin, plan.apply(module.state_dict()))):
        close(model(ids), module(torch.tensor(ids)))


def test_same_padding_is_not_padding_one():
    with pytest.raises(bridge.PortError) as caught:
        bridge.port(convnet(stride=2), in_nnx(2), IMAGE, target_args=(last(IMAGE),))
    assert caught.value.report.first_divergence.kind == "padding"


def test_the_unbiased_variance_shows_in_training():
    module = convnet()
    ported = bridge.port(module, in_nnx(), IMAGE, target_args=(last(IMAGE),)).model
    report = bridge.compare(module, ported, IMAGE, target_args=(last(IMAGE),), mode="train")
    assert not report.ok and "unbiased" in report.first_divergence.cause


def test_dropout_and_gradients_compare():
    module = randomised(nn.Sequential(nn.Linear(4, 4), nn.Dropout(0.25), nn.Linear(4, 4)))
    x, rngs = floats(1, 8, 4), nnx.Rngs(0)

    def twin(rate):
        first, second = (nnx.Linear(4, 4, rngs=rngs) for _ in range(2))
        return bridge.port(
            module, nnx.Sequential(first, nnx.Dropout(rate, rngs=rngs), second), x
        ).model

    assert bridge.compare(module, twin(0.25), x, mode="train", grads=True).ok
    assert not bridge.compare(module, twin(0.5), x, mode="train").ok


def test_an_lstms_two_biases_become_one():
    def recurrent(seed):
        module = Lambda(lambda m, x: m.lstm(x)[0])
        module.lstm = nn.LSTM(4, 4, batch_first=True)
        return randomised(module, seed)

    module, x, new, rngs = recurrent(0), floats(1, 2, 3, 4), floats(2, 2, 7, 4), nnx.Rngs(0)
    there = bridge.port(module, nnx.RNN(nnx.OptimizedLSTMCell(4, 4, rngs=rngs), rngs=rngs), x).model
    close(there(new.numpy(), key=KEY), module(new))
    back = bridge.port(there, recurrent(1), x).model.unwrap()
    close(back(new), module(new))
    assert back.lstm.bias_ih_l0.any() != back.lstm.bias_hh_l0.any()


def test_a_bidirectional_lstm():
    module, x, new = Lambda(lambda m, x: m.lstm(x)[0]), floats(1, 2, 3, 4), floats(2, 2, 7, 4)
    module.lstm = nn.LSTM(4, 4, batch_first=True, bidirectional=True)
    twin = linen.Bidirectional(*(linen.RNN(linen.OptimizedLSTMCell(4)) for _ in range(2)))
    ported = bridge.port(module, bridge.view(twin, twin.init(KEY, x.numpy())), x).model
    close(twin.apply(ported.unwrap(), new.numpy()), module(new))


def leaky(m, x):
    return F.leaky_relu(x @ m.a) @ m.b


def plain(w, x):
    return jax.nn.relu(x @ w[0]) @ w[1]


def test_a_refusal_has_the_users_line():
    module, twin = (
        Lambda(leaky, a=floats(1, 4, 4), b=floats(2, 4, 4)),
        bridge.view(plain, [np.ones((4, 4), "float32")] * 2),
    )
    with pytest.raises(bridge.PortError) as caught:
        bridge.port(module, twin, floats(3, 2, 4))
    assert f"{__file__}:{inspect.getsourcelines(leaky)[1] + 1}" in str(caught.value)
    assert caught.value.report.first_divergence.kind == "activation"


def test_the_last_check_runs_pytorch_itself():
    def two_faced(m, x):
        return F.relu(x @ m.a) @ m.b * (1 if torch.compiler.is_exporting() else 2)

    module, twin = (
        Lambda(two_faced, a=floats(1, 4, 4), b=floats(2, 4, 4)),
        bridge.view(plain, [np.ones((4, 4), "float32")] * 2),
    )
    with pytest.raises(bridge.PortError, match="though their graphs agree"):
        bridge.port(module, twin, floats(3, 2, 4))


def test_the_command_ports_a_pytorch_file(tmp_path):
    (tmp_path / "models.py").write_text(
        "import torch\nfrom flax import nnx\n"
        "def old(): return torch.nn.Linear(4, 4, device='meta')\n"
        "def new(): return nnx.Linear(4, 4, rngs=nnx.Rngs(0))\n"
    )
    torch.save((module := nn.Linear(4, 4)).state_dict(), tmp_path / "old.pth")
    builders = [f"{tmp_path}/models.py:{name}" for name in ("old", "new")]
    files = ["--weights", f"{tmp_path}/old.pth", "--output", f"{tmp_path}/new.safetensors"]
    assert main(["port", *builders, "--input", "2,4", *files]) == 0
    close(bridge.load(tmp_path / "new.safetensors")["kernel"], module.weight.T)


def test_an_output_that_vanishes_is_not_refused():
    old, rngs = nn.Sequential(*(nn.Linear(16, 16, bias=False) for _ in range(3))), nnx.Rngs(0)
    for i, layer in enumerate(old):
        layer.weight.data = 2e-13 * floats(i, 16, 16)
    new = nnx.Sequential(*(nnx.Linear(16, 16, use_bias=False, rngs=rngs) for _ in range(3)))
    ported = bridge.port(old, new, floats(3, 2, 16))
    for i, layer in enumerate(old):
        assert np.array_equal(ported.model[f"layers.{i}.kernel"].value, layer.weight.detach().T)
