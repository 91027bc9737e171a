"""JAX models inside PyTorch, against their own frameworks and against PyTorch's own layers."""

import copy
import dataclasses
import io

import equinox as eqx
import flax.linen as nn
import haiku as hk
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from helpers import KEY, close, normal, randomised, refuses

import bridge

torch = pytest.importorskip("torch")
X = normal(0, 3, 4)
PARAMS = {"w": normal(1, 4, 4), "b": normal(2, 4)}


def tensor(array, learns=False):
    return torch.tensor(np.asarray(array), requires_grad=learns)


def array(value):
    return value.detach().numpy()


def layer(params, x):
    return jnp.tanh(x @ params["w"] + params["b"])


def hosted(function=layer, params=PARAMS):
    return bridge.wrap(bridge.view(function, params), "torch")


class Native(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.w, self.b = (torch.nn.Parameter(tensor(PARAMS[name])) for name in "wb")

    def forward(self, x):
        return torch.tanh(x @ self.w + self.b)


def linen():
    net = nn.Sequential([nn.Dense(4), nn.tanh, nn.Dense(4)])
    return randomised(net.init(KEY, X)), net.apply, lambda w: bridge.view(net, w)


def haiku():
    net = hk.without_apply_rng(hk.transform(lambda x: hk.nets.MLP([4, 4])(x)))
    return randomised(net.init(KEY, X)), net.apply, lambda w: bridge.view(net, w)


def equinox():
    net = eqx.nn.Linear(4, 4, key=KEY)
    return net, lambda w, x: jax.vmap(w)(x), lambda w: bridge.view(w, batched=True)


def flax_nnx():
    graph, state = nnx.split(nnx.Linear(4, 4, rngs=nnx.Rngs(0)))
    return (
        randomised(state),
        lambda w, x: nnx.merge(graph, w)(x),
        lambda w: bridge.view(nnx.merge(graph, w)),
    )


@pytest.mark.parametrize("make", [linen, haiku, equinox, flax_nnx])
def test_outputs_and_gradients_are_the_framework_s_own(make):
    weights, apply, view = make()
    module, x = bridge.wrap(view(weights), "torch"), tensor(X, True)
    y = module(x)
    (y**2).sum().backward()
    of_weights, of_x = jax.grad(lambda w, x: (apply(w, x) ** 2).sum(), (0, 1))(weights, X)
    close((array(y), array(x.grad)), (apply(weights, X), of_x))
    with torch.no_grad():
        for parameter in module.parameters():
            parameter.copy_(parameter.grad)
    close(bridge.get_arrays(bridge.view(module)), bridge.get_arrays(view(of_weights)))


def test_it_trains_inside_a_larger_module_as_a_native_layer_does():
    def trained(middle):
        torch.manual_seed(0)
        layers = torch.nn.Linear(4, 4), middle, torch.nn.ReLU(), middle
        net = torch.nn.Sequential(*layers)
        optimizer = torch.optim.AdamW(net.parameters(), 0.05)
        for _ in range(4):
            optimizer.zero_grad(set_to_none=False)
            for x in (X, -X):
                (net(tensor(x)) - 1).square().mean().backward()
            torch.nn.utils.clip_grad_norm_(net.parameters(), 0.5)
            optimizer.step()
        return {name: array(value) for name, value in net.state_dict().items()}

    close(trained(hosted()), trained(Native()))


def test_training_changes_no_jax_array_and_compiles_once():
    traces = []

    def counted(params, x):
        traces.append(x)
        return layer(params, x)

    params = jax.tree.map(jnp.array, PARAMS)
    module = hosted(counted, params)
    optimizer, viewed = torch.optim.SGD(module.parameters(), 0.1), bridge.view(module)
    for step in range(3):
        with jax.no_tracing(step > 0):
            module(tensor(X + step)).sum().backward()
        optimizer.step()
    assert len(traces) == 1 and not np.allclose(array(module.w), PARAMS["w"])
    close((params, viewed.unwrap()), (PARAMS, PARAMS), 0)


def test_a_change_in_place_before_backward_is_refused_only_if_it_matters():
    module, x = hosted(), tensor(X, True)
    y = module(x)
    with torch.no_grad():
        module.w += 1
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        y.sum().backward()
    module = hosted()
    y = module(x)
    with torch.no_grad():
        module.b += 1
    y.mul_(2).sum().backward()
    close(array(x.grad), jax.grad(lambda x: 2 * layer(PARAMS, x).sum())(X))


def test_gradients_that_are_equal_do_not_share_memory():
    module = hosted(lambda p, x: p["a"] + p["b"] + x, {"a": X, "b": -X})
    x, cotangent = tensor(X, True), torch.ones(3, 4)
    module(x).backward(cotangent)
    module.a.grad.mul_(0)
    assert module.b.grad.eq(1).all() and x.grad.eq(1).all() and cotangent.eq(1).all()


class Net(nnx.Module):
    def __init__(self, rate=0.0):
        rngs = nnx.Rngs(0)
        self.linear, self.norm = nnx.Linear(4, 4, rngs=rngs), nnx.BatchNorm(4, rngs=rngs)
        self.again, self.dropout = self.linear, nnx.Dropout(rate, rngs=rngs)

    def encode(self, x):
        return self.norm(self.linear(x))

    def __call__(self, x):
        return self.dropout(self.again(self.encode(x)))


def test_statistics_are_buffers_and_ties_are_stored_once():
    net = Net()
    module = bridge.wrap(net, "torch")
    assert {name for name, _ in module.named_buffers()} == {"norm.mean", "norm.var"}
    assert len(list(module.parameters())) == 4
    first = module(tensor(X))
    with torch.no_grad():
        second = module(tensor(2 * X))
    third = module.eval().encode(tensor(X))
    module.train()(tensor(X))
    (first.sum() + third.sum()).backward()
    assert not second.requires_grad
    expected = [net(X), net(2 * X)]
    net.eval()
    expected.append(net.encode(X))
    net.train()
    net(X)
    close(list(map(array, (first, second, third))), expected)
    back = bridge.view(module).unwrap()
    assert back.again is back.linear
    close(back.norm.mean[...], net.norm.mean[...])


def test_dropout_follows_pytorch_s_generator_and_backward_sees_its_mask():
    module, x = bridge.wrap(nnx.Dropout(0.5, rngs=nnx.Rngs(0)), "torch"), torch.ones(64)
    torch.manual_seed(1)
    first, second = module(x.requires_grad_()), module(x)
    torch.manual_seed(1)
    assert torch.equal(module(x), first) and not torch.equal(first, second)
    first.sum().backward()
    assert torch.equal(x.grad, first)
    before = torch.get_rng_state()
    assert torch.equal(module(x, key=KEY), module(x, key=KEY))
    assert torch.equal(module.eval()(x), x) and torch.equal(torch.get_rng_state(), before)


def test_a_model_that_is_random_in_evaluation_gets_keys_too():
    module = hosted(lambda p, x, key: layer(p, x) + jax.random.normal(key, x.shape)).eval()
    assert not torch.equal(module(tensor(X)), module(tensor(X)))
    close(array(module(tensor(X), key=KEY)), layer(PARAMS, X) + jax.random.normal(KEY, X.shape))


def test_recomputation_gives_the_same_gradients():
    from torch.utils.checkpoint import checkpoint

    found = []
    for call in (lambda m, x: m(x), lambda m, x: checkpoint(m, x, use_reentrant=False)):
        module, x = bridge.wrap(Net(0.5), "torch"), tensor(X, True)
        torch.manual_seed(0)
        call(module, x).square().sum().backward()
        found.append(array(x.grad))
    close(*found)


@dataclasses.dataclass
class Batch:
    ids: object
    shift: object


def test_keywords_nested_outputs_and_integers():
    def lookup(params, batch, *, square, name):
        y = params["w"][batch.ids] + batch.shift
        y = y**2 if square else y
        return {name: (y, y.argmax(-1)), "steep": jnp.sqrt(0 * y), "note": "text", "none": None}

    module, shift = hosted(lookup), tensor(X, True)
    found = module(Batch(torch.tensor([3, 0, 3]), shift), square=True, name="y")
    w = tensor(PARAMS["w"], True)
    expected = (w[[3, 0, 3]] + shift.detach()) ** 2
    (found["y"][0].sum() + expected.sum()).backward()
    assert torch.equal(found["y"][1], expected.argmax(-1)) and found["y"][1].dtype == torch.int64
    assert (found["note"], found["none"]) == ("text", None)
    close(array(module.w.grad), array(w.grad))
    close(array(shift.grad), 2 * (PARAMS["w"][np.array([3, 0, 3])] + X))
    with refuses("need 64 bits"):
        module(Batch(torch.tensor([2**40]), shift), square=False, name="y")


def test_custom_gradients_scans_and_complex_numbers():
    @jax.custom_vjp
    def reversed_gradient(x):
        return x

    reversed_gradient.defvjp(lambda x: (x, None), lambda _, g: (-g,))

    def net(params, x):
        step = jax.checkpoint(lambda x, _: (reversed_gradient(layer(params, x)), None))
        return jax.lax.scan(step, x, length=3)[0]

    module = hosted(net)
    module(tensor(X)).sum().backward()
    close(array(module.w.grad), jax.grad(lambda p: net(p, X).sum())(PARAMS)["w"])

    z = (X + 1j * X[::-1]).astype("complex64")
    module, twin = hosted(lambda p, x: p["z"] ** 2 * x, {"z": z}), tensor(z, True)
    for y in (module(tensor(X)), twin**2 * tensor(X)):
        (y + 1j).abs().sum().backward()
    close(array(module.z.grad), array(twin.grad))


def test_other_float_types():
    module, x = hosted().to(torch.bfloat16), tensor(X).bfloat16()
    y = module(x)
    y.sum().backward()
    narrow = jax.tree.map(lambda each: jnp.asarray(each, "bfloat16"), (PARAMS, X))
    assert y.dtype == module.w.grad.dtype == torch.bfloat16
    close(array(y.float()), jax.jit(layer)(*narrow).astype("float32"))
    assert bridge.view(module).unwrap()["w"].dtype == jnp.bfloat16
    wide = tensor(X).double().requires_grad_()
    hosted()(wide).sum().backward()
    close(array(wide.grad.float()), jax.grad(lambda x: layer(PARAMS, x).sum())(X))
    with refuses("jax_enable_x64"):
        hosted().double()(wide)
    with jax.enable_x64(True):
        assert torch.autograd.gradcheck(hosted().double(), wide)


def test_copies_and_files():
    module = bridge.wrap(nnx.Linear(4, 4, rngs=nnx.Rngs(0)), "torch")
    expected, duplicate = module(tensor(X)), copy.deepcopy(module)
    torch.nn.init.zeros_(duplicate.kernel)
    assert torch.equal(module(tensor(X)), expected) and not duplicate(tensor(X)).any()
    duplicate.load_state_dict(module.state_dict())
    assert torch.equal(duplicate(tensor(X)), expected)
    torch.save(hosted(), file := io.BytesIO())
    file.seek(0)
    close(array(torch.load(file, weights_only=False)(tensor(X))), layer(PARAMS, X))


def test_an_abstract_model_is_on_the_meta_device():
    module = hosted(layer, jax.eval_shape(lambda: PARAMS))
    with refuses("meta device"):
        module(tensor(X))
    module.load_state_dict(Native().state_dict(), assign=True)
    close(array(module(tensor(X))), layer(PARAMS, X))


def test_names_that_pytorch_has_taken_and_stored_keys():
    params = {"training": {"type": X, "a.b": 2 * X, "a_b": 3 * X}, "seed": KEY, "list": [4 * X]}

    def total(p, x):
        return sum(p["training"].values()) + p["list"][0] + jax.random.normal(p["seed"], x.shape)

    module = hosted(total, params)
    names = {"training_.type_", "training_.a_b_", "training_.a_b", "seed", "list.0"}
    assert set(module.state_dict()) == names
    close(array(module(tensor(X))), total(params, X))
    close(bridge.view(module).unwrap(), params, 0)


def test_a_second_derivative_is_refused():
    x = tensor(X, True)
    with refuses("create_graph=True"):
        torch.autograd.grad(hosted()(x).sum(), x, create_graph=True)


def test_a_view_of_a_larger_module_has_the_weights_but_does_not_run():
    net = torch.nn.Sequential(bridge.wrap(Net(), "torch"), torch.nn.Tanh())
    model = bridge.view(net).eval()
    close(bridge.get_arrays(model), {k: array(v) for k, v in net.state_dict().items()})
    with pytest.raises(bridge.BridgeError, match="holds a wrapped JAX model"):
        model(X)


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_pytorch_s_other_transforms_are_refused():
    module, x, forward = hosted(), tensor(X), torch.autograd.forward_ad
    for transformed in (torch.func.vmap(module), torch.func.grad(lambda x: module(x).sum())):
        with refuses("supports only backward", TypeError):
            transformed(x)
    with forward.dual_level(), refuses("supports only backward", TypeError):
        module(forward.make_dual(x, x))
    with refuses("exported or traced", TypeError):
        torch.jit.trace(module, x)


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:The .grad attribute")  # The compiler's own look at its inputs.
def test_a_compiled_parent_runs_it():
    nets = [torch.nn.Sequential(Native(), middle, Native()) for middle in (hosted(), Native())]
    for net in nets:
        torch.compile(net, backend="aot_eager")(tensor(X)).sum().backward()
    close(*(array(net[0].w.grad) for net in nets))
