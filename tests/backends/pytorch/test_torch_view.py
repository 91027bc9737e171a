"""A viewed PyTorch module against eager PyTorch and autograd."""

import copy
import dataclasses
import inspect
import pickle
import random
import subprocess
import sys
import threading

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import KEY

import bridge

torch = pytest.importorskip("torch")

from torch import nn
from torch_helpers import Lambda, agree, close, floats, gradients_agree, randomised

X = floats(0, 8, 4)


def net():
    return randomised(nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4), nn.Tanh(), nn.Linear(4, 4)))


def test_nothing_imports_pytorch_unasked():
    code = "import bridge, sys; bridge.view({'w': __import__('numpy').ones(2)})\n"
    code += "import bridge.testing; assert 'torch' not in sys.modules"
    subprocess.run([sys.executable, "-c", code], check=True)


def test_paths_are_the_state_dicts():
    module = net()
    module[0].register_buffer("steps", torch.tensor(3))
    module[0].register_buffer("scratch", torch.ones(2), persistent=False)
    model = bridge.view(module)
    assert model.paths() == list(module.state_dict())
    collections = [model[path].collection for path in ("0.weight", "1.running_var", "0.steps")]
    assert collections == ["params", "batch_stats", "state"]
    back = model.unwrap()
    torch.testing.assert_close(back.state_dict(), module.state_dict(), rtol=0, atol=0)
    torch.testing.assert_close(back[0].scratch, module[0].scratch)
    assert type(back[0].weight) is nn.Parameter and back[0].weight.requires_grad


@pytest.mark.parametrize("kind", [np.asarray, jnp.asarray, torch.as_tensor])
def test_any_kind_of_array_is_an_input(kind):
    module = net().eval()
    found = bridge.view(module)(kind(X.numpy()))
    assert isinstance(found, jax.Array)
    close(found, module(X))


def test_a_view_shares_memory_and_changes_nothing():
    module = net()
    before, random = copy.deepcopy(module.state_dict()), torch.get_rng_state()
    model = bridge.view(module)
    assert model["0.weight"].value.unsafe_buffer_pointer() == module[0].weight.data_ptr()
    model.eval()(X)
    unwrapped = model.apply(X)[1].unwrap()
    unwrapped(X).sum().backward()
    torch.optim.SGD(unwrapped.parameters(), 1.0).step()
    jax.jit(lambda m: jax.tree.map(lambda a: a + 1, m), donate_argnums=0)(model)
    torch.testing.assert_close(module.state_dict(), before, rtol=0, atol=0)
    assert module.training and module[0].weight.grad is None
    assert torch.equal(torch.get_rng_state(), random)


@pytest.mark.parametrize(
    "norm",
    [
        lambda: nn.BatchNorm2d(4, momentum=0.3),
        lambda: nn.BatchNorm2d(4, affine=False, track_running_stats=False),
        lambda: nn.InstanceNorm2d(4, affine=True, track_running_stats=True),
        lambda: nn.utils.parametrizations.spectral_norm(nn.Conv2d(4, 4, 1)),
        lambda: nn.utils.spectral_norm(nn.Conv2d(4, 4, 1)),
        lambda: nn.utils.parametrizations.weight_norm(nn.Conv2d(4, 4, 1)),
    ],
)
def test_training_updates_buffers_as_pytorch_does(norm):
    module = randomised(norm())
    model = bridge.view(copy.deepcopy(module))
    for seed in range(2):
        x = floats(seed, 3, 4, 4, 4)
        found, model = jax.jit(bridge.Model.apply)(model, x.numpy())
        close(found, module(x))
    close(bridge.get_arrays(model), dict(module.state_dict()))
    close(model.eval()(x), module.eval()(x))


class Codebook(nn.Module):
    def __init__(self):
        super().__init__()
        for name in ("assigned", "through_data", "sliced", "data_set"):
            self.register_buffer(name, floats(1, 4))

    def forward(self, x):
        self.assigned = 0.9 * self.assigned + x.mean(0)
        self.through_data.data.mul_(0.9).add_(x[0], alpha=0.1)
        self.sliced[1::2] += x[1, :2]
        self.data_set.data = x[2] * 2
        return x * self.assigned + self.through_data + self.sliced * self.data_set


def test_every_way_to_write_a_buffer():
    module = Codebook()
    found, model = bridge.view(Codebook()).apply(X)
    close(found, module(X))
    close(bridge.get_arrays(model), dict(module.state_dict()))


def test_state_that_is_not_in_the_state_dict_is_warned_of():
    class Counting(nn.Module):
        def __init__(self):
            super().__init__()
            self.calls, self.total = 0, torch.zeros(4)

        def forward(self, x):
            self.calls += 1
            self.total += x[0]
            return x * self.calls + self.total

    with pytest.warns(bridge.BridgeWarning, match="not in the state_dict") as caught:
        bridge.view(module := Counting())(X)
    assert ["calls" in str(caught[0].message), "total" in str(caught[1].message)] == [True, True]
    assert module.calls == 0 and not module.total.any()


def first_or_appended(m, x):
    m.cache = x if m.cache is None else torch.cat([m.cache, x])
    return m.cache.sum(0)


def listed(m, x):
    m.seen.append(x.detach())
    return sum(m.seen)


def into_argument(m, x, cache):
    cache["keys"][0] = x[0]
    return x + 1


def into_dict(m, x, cache):
    cache["values"] = x * 2
    return x + 1


@pytest.mark.parametrize(
    ("function", "cause"),
    [
        (first_or_appended, "changes cache"),
        (listed, "changes seen"),
        (into_argument, "changes one of its arguments"),
        (into_dict, "changes one of its arguments"),
        (lambda m, x: x * np.random.rand(), "numpy.random"),
        (lambda m, x: x * random.random(), "numpy.random"),
    ],
)
def test_what_a_pure_function_cannot_do_is_warned_of(function, cause):
    module = Lambda(function)
    module.cache, module.seen = None, []
    extra = [{"keys": torch.zeros(2, 4)}] if function.__code__.co_argcount == 3 else []
    with pytest.warns(bridge.BridgeWarning, match=cause):
        bridge.view(module)(X, *extra)


def test_attributes_that_are_only_written_or_hold_no_data():
    def function(m, x):
        m.table = torch.arange(4.0) if m.table is None else m.table
        m.penalty = (y := x @ m.w).square().mean()
        return y + m.table

    module = Lambda(function, w=floats(1, 4, 4))
    module.table = None
    fresh = bridge.view(lambda m, x: m(x).sum() + m.penalty, module)
    module(2 * X)  # Leaves a penalty that is not this call's.
    used = bridge.view(lambda m, x: m(x).sum() + m.penalty, module)
    (module(X).sum() + module.penalty).backward()
    for model in (fresh, used):
        close(bridge.grad(lambda m: m(X))(model)["w"], module.w.grad)


def test_a_hook_on_a_parameters_gradient_is_never_lost_in_silence():
    module = nn.Linear(4, 4)
    module.weight.register_hook(torch.neg)
    with pytest.raises(bridge.BridgeError, match="a hook on the gradient of weight"):
        bridge.grad(lambda m: m(X).sum())(bridge.view(module))


def test_a_write_to_a_parameter_is_refused():
    module = Lambda(lambda m, x: x @ m.w.data.clamp_(-0.1, 0.1), w=floats(1, 4, 4))
    with pytest.raises(bridge.BridgeError, match="never creates or changes a parameter"):
        bridge.view(module)(X)


def test_ties_stay_tied():
    module = randomised(nn.Sequential(nn.Embedding(4, 4), nn.Linear(4, 4, bias=False)))
    module[1].weight = module[0].weight
    model = bridge.view(module)
    assert model.paths() == ["0.weight"] and "1.weight" in model
    gradients_agree(module, torch.tensor([0, 3, 3]))
    back = model.unwrap()
    assert back[0].weight is back[1].weight


def test_a_modules_own_train_keeps_its_layers_frozen():
    class Frozen(nn.Sequential):
        def train(self, mode=True):
            super().train(mode)
            self[1].eval()
            return self

    module = Frozen(*net()).eval()
    close(bridge.view(module).train()(X), module.train()(X))


def test_a_train_that_merges_an_adapter():
    class Merging(nn.Linear):
        def __init__(self):
            super().__init__(4, 4)
            self.delta, self.merged = nn.Parameter(floats(1, 4, 4)), False

        def train(self, mode=True):
            if self.merged == mode:
                self.weight.data += -self.delta if mode else self.delta
                self.merged = not mode
            return super().train(mode)

        def forward(self, x):
            return super().forward(x) + (0 if self.merged else x @ self.delta.T)

    module = Merging()
    model = bridge.view(module).eval()
    assert not module.merged
    close([model(X), model.train()(X)], [module(X)] * 2)


@pytest.mark.parametrize("layer", [nn.Dropout, nn.Dropout2d])
def test_dropout_takes_a_key(layer):
    model, x = bridge.view(nn.Sequential(layer(0.25), layer(0.2))), jnp.ones((64, 64, 2, 2))
    y = model(x, key=KEY)
    np.testing.assert_allclose(np.unique(y), [0, 1 / 0.6], rtol=1e-6)
    assert abs((y != 0).mean() - 0.6) < 0.03
    assert (y == y[..., :1, :1]).all() == (layer is nn.Dropout2d)
    close(model.eval()(x), x)
    with pytest.raises(bridge.BridgeError, match=r"dropout.py:\d+, but has no key"):
        model(x)


def test_a_draw_that_nothing_reads_needs_no_key():
    agree(Lambda(lambda m, x: (torch.rand([]), x * 2)[1]), X)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_narrow_floats(dtype):
    module = net().eval().to(dtype)
    model = bridge.view(module)
    found = model(X.to(dtype))
    assert str(found.dtype) == str(model["0.weight"].dtype) == str(dtype).removeprefix("torch.")
    close(found.astype("float32"), module(X.to(dtype)).float(), 2e-2)
    torch.testing.assert_close(model.unwrap().state_dict(), module.state_dict(), rtol=0, atol=0)


def test_float64_is_kept_exactly(tmp_path):
    module = randomised(net().double().eval())
    module[0].weight.data += 1e-12
    bridge.save(tmp_path / "m.safetensors", module)
    back = bridge.load(tmp_path / "m.safetensors", into=net().double())
    torch.testing.assert_close(back.state_dict(), module.state_dict(), rtol=0, atol=0)
    close(bridge.view(module)(X), module(X.double()))
    with jax.enable_x64():
        close(bridge.view(module)(X.double()), module(X.double()), 1e-13)


def test_keywords_methods_and_outputs():
    @dataclasses.dataclass
    class Result:
        scores: torch.Tensor
        name: str

    class Model(nn.Module):
        def __init__(self):
            super().__init__()
            self.encoder = net().eval()

        def forward(self, x, *, scale=1.0, extra=None):
            y = self.encoder(x) * scale + (0 if extra is None else extra["bias"])
            return {"result": Result(y, "y"), "best": y.max(-1), "none": None}

        def decode(self, x):
            return -self.encoder[0](x)

    module = Model()
    model = bridge.view(module)
    found = jax.jit(lambda m, b: m(X, scale=2.0, extra={"bias": b}))(model, X[0].numpy())
    expected = module(X, scale=2.0, extra={"bias": X[0]})
    close([found["result"].scores, *found["best"]], [expected["result"].scores, *expected["best"]])
    assert (found["result"].name, found["none"]) == ("y", None)
    close(found["best"].indices, expected["best"].indices)
    close(model.method("decode")(X), module.decode(X))
    close(model.method("encoder.0")(X), module.encoder[0](X))
    with pytest.raises(AttributeError, match="no method 'encode'"):
        model.method("encode")(X)


def test_a_module_inside_a_function():
    module = net()

    def function(m, x):
        return m["net"](x) + m["net"][3](x) @ m["w"] + m["net"][0].bias

    tree = {"net": module, "w": floats(1, 4, 4)}
    model = bridge.view(function, tree)
    found, after = bridge.view(function, copy.deepcopy(tree)).apply(X.numpy())
    close(found, function(tree, X))
    torch.testing.assert_close(after.unwrap()["net"].state_dict(), module.state_dict())
    close(model.eval()(X.numpy()), function({**tree, "net": module.eval()}, X))


def test_closures_and_hooks_follow_the_weights():
    class Closing(nn.Module):
        def __init__(self):
            super().__init__()
            self.layer, self.lock = nn.Linear(4, 4), threading.Lock()
            self.steps = [lambda x: self.layer(x), lambda x, layer=self.layer: layer(x)]
            self.register_forward_hook(lambda _, args, y: y + self.layer.bias)

        def forward(self, x):
            return self.steps[1](self.steps[0](x))

    other = randomised(Closing())
    model = bridge.set_arrays(bridge.view(Closing()), other.state_dict())
    close([model(X), model.unwrap()(X)], [other(X)] * 2)


def test_a_parameter_from_outside_the_module_is_refused():
    scope = {"outside": nn.Linear(4, 4)}
    with pytest.raises(bridge.BridgeError, match="not inside it"):
        bridge.view(Lambda(eval("lambda m, x: outside(x)", scope)))(X)


def test_equal_modules_compile_once_and_changed_ones_again():
    module = nn.Sequential(nn.Linear(4, 4), nn.LeakyReLU(0.1))
    module.scale = torch.ones(4)
    first = jax.tree.structure(bridge.view(module))
    assert jax.tree.structure(bridge.view(randomised(module))) == first
    module[1].negative_slope = 0.5
    agree(module, X)
    second = jax.tree.structure(bridge.view(module))
    module.scale[0] = 2
    assert len({first, second, jax.tree.structure(bridge.view(module))}) == 3


def test_a_view_can_be_pickled():
    module = net().eval()
    close(pickle.loads(pickle.dumps(bridge.view(module)))(X), module(X))


def test_a_module_on_meta_is_abstract(tmp_path):
    module = net().eval()
    with torch.device("meta"):
        empty = net_without_noise().eval()
    model = bridge.view(empty)
    assert jax.eval_shape(lambda m: m(X), model).shape == (8, 4)
    assert model.unwrap()[0].weight.is_meta
    with pytest.raises(bridge.BridgeError, match="only a shape"):
        model(X)
    bridge.save(tmp_path / "m.safetensors", module.state_dict())
    close(bridge.load(tmp_path / "m.safetensors", into=empty)(X), module(X))


def net_without_noise():
    return nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4), nn.Tanh(), nn.Linear(4, 4))


def test_a_constant_on_meta_is_named():
    module = Lambda(lambda m, x: x * m.angles)
    module.register_buffer("angles", torch.ones(4, device="meta"), persistent=False)
    with pytest.raises(bridge.BridgeError, match="reads angles, which has no values"):
        bridge.view(module)(X)


@pytest.mark.parametrize(
    "function",
    [
        lambda m, x: x @ m.w + (x @ m.w).detach() ** 2,
        lambda m, x: x @ m.w + (x @ m.w).data ** 2,
        lambda m, x: x @ m.w + torch.no_grad()(torch.sin)(x @ m.w),
        lambda m, x: x @ m.w + torch.inference_mode()(torch.sin)(x @ m.w),
        lambda m, x: torch.no_grad()(torch.Tensor.round_)(y := x @ m.w + 1) * 0 + y * x,
        lambda m, x: torch.no_grad()(lambda y: y[:2].zero_().sum())(y := x @ m.w + 1) + y * x,
        lambda m, x: x @ m.w * (x @ m.w).max().item(),
        lambda m, x: torch.utils.checkpoint.checkpoint(torch.sin, x @ m.w, use_reentrant=False),
    ],
)
def test_gradients_stop_where_autograds_do(function):
    gradients_agree(Lambda(function, w=floats(1, 4, 4)), X)


def test_a_frozen_parameter_has_no_gradient():
    module = net().eval()
    module[0].requires_grad_(False)
    gradients_agree(module, X)
    model = bridge.view(module)
    assert not model.unwrap()[0].weight.requires_grad
    assert "0.weight" not in bridge.get_arrays(model, "params", where=lambda _, p: p.requires_grad)


class Reversing(torch.autograd.Function):
    @staticmethod
    def forward(context, x):
        return x

    @staticmethod
    def backward(context, gradient):
        return -gradient


def hooked(m, x):
    (y := x @ m.w).register_hook(torch.neg)
    return y


@pytest.mark.parametrize(
    ("function", "cause"),
    [(lambda m, x: Reversing.apply(x @ m.w), "Reversing.backward"), (hooked, "a hook")],
)
def test_a_custom_gradient_is_never_lost_in_silence(function, cause):
    module = Lambda(function, w=floats(1, 4, 4))
    agree(module, X)
    with pytest.raises(bridge.BridgeError, match=f"{cause}.* at .*test_torch_view.py"):
        bridge.grad(lambda m: m(X).sum())(bridge.view(module))


def branching(m, x):
    return x if x.sum() > 0 else -x


def leaving(m, x):
    return torch.as_tensor(x.detach().numpy())


def missing(m, x):
    return torch.linalg.eigvalsh(x.T @ x)


@pytest.mark.parametrize(
    ("function", "cause"),
    [(branching, "needs a tensor's values"), (leaving, "does not export"), (missing, "linalg_eig")],
)
def test_an_error_names_the_cause_and_the_line(function, cause, capfd):
    with pytest.raises(bridge.BridgeError, match=cause) as caught:
        bridge.view(Lambda(function))(X)
    assert f"{__file__}:{inspect.getsourcelines(function)[1] + 1}" in str(caught.value)
    assert not capfd.readouterr().err


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
@pytest.mark.parametrize(
    ("make", "remedy"),
    [
        (lambda: nn.LazyLinear(4), "Run the lazy module once"),
        (lambda: torch.jit.script(nn.Linear(4, 4)), "scripted from"),
        (lambda: Lambda(None, w=torch.eye(4).to_sparse()), "to_dense"),
    ],
)
def test_what_cannot_be_viewed(make, remedy):
    with pytest.raises(bridge.BridgeError, match=remedy):
        bridge.view(make())


def test_the_callers_modes_do_not_leak_in():
    module = net().eval()
    with torch.inference_mode(), torch.autocast("cpu"):
        model = bridge.view(module)
        found = model(X)
    close(found, module(X))
    assert bridge.grad(lambda m: m(X).sum())(model)["0.weight"].any()


def test_a_compiled_module():
    module = net().eval()
    close(bridge.view(torch.compile(module, backend="eager"))(X), module(X))
