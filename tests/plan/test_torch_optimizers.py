"""A PyTorch run goes on in Optax, with the losses that PyTorch itself goes on to."""

import copy
import functools
import warnings

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx
from flax.training.train_state import TrainState
from helpers import close, normal, refuses

import bridge

torch = pytest.importorskip("torch")
DEPTH, WIDTH, STEPS = 12, 4, 3
X = normal(0, 8, WIDTH)


class Old(torch.nn.Module):
    def __init__(self, depth=DEPTH):
        super().__init__()
        torch.manual_seed(0)
        self.layers = torch.nn.ModuleList(torch.nn.Linear(WIDTH, WIDTH) for _ in range(depth))
        self.gate, self.up = (torch.nn.Linear(WIDTH, WIDTH, bias=False) for _ in range(2))

    def forward(self, x):
        for layer in self.layers:
            x = x + torch.tanh(layer(x)) / 2
        return torch.tanh(self.gate(x)) * self.up(x)


class New(nnx.Module):
    def __init__(self, depth=DEPTH):
        rngs = nnx.Rngs(0)
        self.blocks = nnx.List([nnx.Linear(WIDTH, WIDTH, rngs=rngs) for _ in range(depth)])
        self.fused = nnx.Linear(WIDTH, 2 * WIDTH, use_bias=False, rngs=rngs)

    def __call__(self, x):
        for block in self.blocks:
            x = x + jnp.tanh(block(x)) / 2
        gate, up = jnp.split(self.fused(x), 2, -1)
        return jnp.tanh(gate) * up


@functools.cache
def ported(depth):
    return bridge.port(Old(depth), New(depth), X)


def batch(step):
    return np.array(normal(10 + step, 2, *X.shape))


def in_torch(module, optimizer, steps=range(STEPS), scheduler=None):
    losses = []
    for step in steps:
        x, goal = torch.tensor(batch(step))
        optimizer.zero_grad()
        (loss := (module(x) - goal).square().mean()).backward()
        optimizer.step()
        if scheduler:
            scheduler.step()
        losses.append(loss.item())
    return losses


@nnx.jit
def loss_and_gradients(model, x, goal):
    return nnx.value_and_grad(lambda m: jnp.mean((m(x) - goal) ** 2))(model)


def in_optax(model, optimizer, steps):
    losses = []
    for step in steps:
        loss, gradients = loss_and_gradients(model, *batch(step))
        optimizer.update(model, gradients)
        losses.append(float(loss))
    return losses


def moved(module, tx):
    first = ported(len(module.layers))
    weights = jax.tree.map(jnp.array, first.plan.apply(module))
    model = bridge.set_arrays(first.model, weights).unwrap()
    return first.plan, model, nnx.Optimizer(model, tx, wrt=nnx.Param)


def check_resumes(module, optimizer, tx, scheduler=None, state=None, **options):
    plan, model, fresh = moved(module, tx)
    resumed = plan.apply_optimizer(optimizer if state is None else state, into=fresh, **options)
    assert resumed.step[...] == STEPS
    later = range(STEPS, STEPS + 4)
    expected = in_torch(module, optimizer, later, scheduler)  # It updates its state in place.
    np.testing.assert_allclose(in_optax(model, resumed, later), expected, rtol=2e-5)


def said_of(module, optimizer, tx, **options):
    plan, _, fresh = moved(module, tx)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", bridge.BridgeWarning)
        plan.apply_optimizer(optimizer, into=fresh, source=module, **options)
    return " ".join(str(each.message) for each in caught)


def trained(kind="AdamW", depth=1, **settings):
    module = Old(depth)
    optimizer = getattr(torch.optim, kind)(module.parameters(), **{"lr": 0.01, **settings})
    in_torch(module, optimizer)
    return module, optimizer


def coupled(tx):
    return optax.chain(optax.add_decayed_weights(0.1), tx)


ADAMW = optax.adamw(0.01, weight_decay=0.01)
PAIRS = {
    "adam": ("Adam", {"betas": (0.8, 0.95), "eps": 1e-4}, optax.adam(0.01, 0.8, 0.95, 1e-4)),
    "adam with decay": ("Adam", {"weight_decay": 0.1}, coupled(optax.adam(0.01))),
    "adamw": ("AdamW", {"weight_decay": 0.1}, optax.adamw(0.01, weight_decay=0.1)),
    "amsgrad": ("Adam", {"amsgrad": True, "betas": (0.9, 0.01)}, optax.amsgrad(0.01, b2=0.01)),
    "sgd": ("SGD", {}, optax.sgd(0.01)),
    "momentum": ("SGD", {"momentum": 0.9, "weight_decay": 0.1}, coupled(optax.sgd(0.01, 0.9))),
    "nesterov": ("SGD", {"momentum": 0.9, "nesterov": True}, optax.sgd(0.01, 0.9, True)),
}


@pytest.mark.parametrize("name", PAIRS)
def test_twelve_square_layers_resume_with_pytorch_s_losses(name):
    kind, settings, tx = PAIRS[name]
    module, optimizer = trained(kind, DEPTH, **settings)
    options = {"step": STEPS} if kind == "SGD" else {}
    check_resumes(module, optimizer, tx, source=module, **options)


def grouped(parameters):
    """In an order that is not the module's."""
    items = list(parameters)[::-1]
    is_matrix = [(each[1] if type(each) is tuple else each).ndim > 1 for each in items]
    groups = ([p for p, m in zip(items, is_matrix, strict=True) if m == k] for k in (False, True))
    return [{"params": next(groups), "weight_decay": 0.0}, {"params": next(groups)}]


@pytest.mark.parametrize("given", ["module", "names", "state_dict", "compiled", "file"])
def test_groups_and_a_schedule(tmp_path, given):
    module, options, state = Old(3), {}, None
    prefix = "_orig_mod" if given == "compiled" else ""
    parameters = module.parameters() if given == "module" else module.named_parameters(prefix)
    optimizer = torch.optim.AdamW(grouped(parameters), 0.02, weight_decay=0.1)
    scheduler = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, 9)
    in_torch(module, optimizer, scheduler=scheduler)
    if given == "module":
        options = {"source": module}
    elif given == "state_dict":
        state = optimizer.state_dict()
    elif given == "file":
        saved = {"model": module.state_dict(), "optimizer": optimizer.state_dict()}
        torch.save(saved, tmp_path / "run.pt")
        state = bridge.load(tmp_path / "run.pt")
        options = {"source": [n for g in optimizer.param_groups for n in g["param_names"]]}
    tx = optax.chain(
        optax.clip_by_global_norm(100.0),
        optax.adamw(
            optax.cosine_decay_schedule(0.02, 9),
            weight_decay=0.1,
            mask=lambda params: jax.tree.map(lambda w: w.ndim > 1, params),
        ),
    )
    check_resumes(module, optimizer, tx, scheduler, state, **options)


def test_order_alone_is_never_trusted():
    module, optimizer = trained()
    plan, _, fresh = moved(module, ADAMW)
    for state, source in ((optimizer, None), (optimizer.state_dict(), module)):
        with refuses("does not name its parameters.*with source="):
            plan.apply_optimizer(state, into=fresh, source=source)
    with refuses("not a copy"):
        plan.apply_optimizer(optimizer, into=fresh, source=copy.deepcopy(module))
    names = [name for name, _ in module.named_parameters()]
    for wrong, cause in (
        (names[1:], "has 3 names"),
        (names[::-1], "has the shape"),
        ([names[0]] * 4, "more than once"),
        ([f"other.{name}" for name in names], "the plan's source lacks"),
    ):
        with refuses(cause):
            plan.apply_optimizer(optimizer, into=fresh, source=wrong)


def test_shapes_that_all_differ_need_no_names(tmp_path):
    module, new = torch.nn.Linear(WIDTH, WIDTH), nnx.Linear(WIDTH, WIDTH, rngs=nnx.Rngs(0))
    optimizer = torch.optim.Adam([module.bias, module.weight], 0.01)
    in_torch(module, optimizer)
    torch.save(optimizer.state_dict(), tmp_path / "optimizer.pt")
    plan, params = bridge.port(module, new, X).plan, {"kernel": X[:4], "bias": X[0]}
    into = TrainState.create(apply_fn=None, params=params, tx=optax.adam(0.01))
    for state in (optimizer, bridge.load(tmp_path / "optimizer.pt")):
        found = plan.apply_optimizer(state, into=into)
        assert found.step == found.opt_state[0].count == STEPS
        close(
            found.opt_state[0].nu["kernel"], optimizer.state[module.weight]["exp_avg_sq"].numpy().T
        )
        close(plan.apply_optimizer(state, into=into.opt_state), found.opt_state)


@pytest.mark.parametrize("is_held", [True, False])
def test_frozen_parameters_have_no_state(is_held):
    module = Old(2)
    module.layers[0].requires_grad_(False)
    parameters = [p for p in module.parameters() if is_held or p.requires_grad]
    optimizer = torch.optim.AdamW(parameters, 0.01)
    in_torch(module, optimizer)
    assert "no state for layers.0.bias, layers.0.weight" in said_of(module, optimizer, ADAMW)
    plan, model, _ = moved(module, ADAMW)
    labels = {"layers.0": "frozen"}
    labels = plan.apply_labels(labels, into=nnx.state(model, nnx.Param), default="trained")
    tx = optax.partition({"frozen": optax.set_to_zero(), "trained": ADAMW}, labels)
    check_resumes(module, optimizer, tx, source=module)


def test_a_parameter_that_started_late_is_warned_of():
    module = Old(1)
    optimizer = torch.optim.AdamW(module.parameters(), 0.01)
    module.layers.requires_grad_(False)
    in_torch(module, optimizer)
    module.layers.requires_grad_(True)
    in_torch(module, optimizer)
    assert "layers.0.weight had fewer updates" in said_of(module, optimizer, ADAMW)


def test_amsgrad_s_maximum_is_the_one_that_pytorch_divides_by():
    module, optimizer = trained("Adam", amsgrad=True)
    plan, _, fresh = moved(module, optax.amsgrad(0.01))
    with pytest.warns(bridge.BridgeWarning, match="corrects the bias after"):
        found = plan.apply_optimizer(optimizer, into=fresh, source=module)
    theirs = optimizer.state[module.layers[0].weight]["max_exp_avg_sq"].numpy().T
    close(found.opt_state[0].nu_max["blocks"][0]["kernel"][...], theirs / (1 - 0.999**STEPS))


OTHERS = {
    "b1 is 0.8, and PyTorch's is 0.9": optax.adamw(0.01, b1=0.8, weight_decay=0.01),
    "b2 is 0.99, and PyTorch's is 0.999": optax.adamw(0.01, b2=0.99, weight_decay=0.01),
    "eps is 1e-06, and PyTorch's is 1e-08": optax.adamw(0.01, eps=1e-6, weight_decay=0.01),
    "at this step is 0.007, and PyTorch's is 0.01": optax.adamw(
        optax.linear_schedule(0.01, 0, 10), weight_decay=0.01
    ),
    "weight decay is 0.0001, and PyTorch's is 0.01": optax.adamw(0.01),
    "weight decay is added to the gradient, and PyTorch's is decoupled": optax.chain(
        optax.add_decayed_weights(0.01), optax.adam(0.01)
    ),
}
OTHERS_OF_SGD = {
    "the momentum is 0.8": optax.sgd(0.01, 0.8),
    "Nesterov": optax.sgd(0.01, 0.9, True),
    "at this step is 0.1": optax.sgd(0.1, 0.9),
    "sums something other": optax.chain(optax.scale(-0.01), optax.trace(0.9)),
}


@pytest.mark.parametrize("cause", [*OTHERS, *OTHERS_OF_SGD])
def test_other_settings_are_warned_of(cause):
    run = trained() if cause in OTHERS else trained("SGD", momentum=0.9)
    said = said_of(*run, (OTHERS | OTHERS_OF_SGD)[cause], step=STEPS)
    assert cause in said and said.count("is not PyTorch's") == 1


def test_wrappers_get_their_counts():
    module, optimizer = trained()
    injected = optax.inject_hyperparams(optax.adamw)(
        lambda n: 0.01 * (n >= STEPS), weight_decay=0.01
    )
    assert not said_of(module, optimizer, injected)
    gathered = optax.MultiSteps(ADAMW, 2).gradient_transformation()
    plan, _, fresh = moved(module, gathered)
    state = plan.apply_optimizer(optimizer, into=fresh, source=module).opt_state
    assert (state.mini_step[...], state.gradient_step[...]) == (0, STEPS)


def test_what_cannot_be_carried_is_refused():
    module, optimizer = trained()
    plan, _, fresh = moved(module, ADAMW)
    for kind in ("RMSprop", "NAdam", "RAdam", "Adamax"):
        other, theirs = trained(kind)
        with refuses(f"{kind} cannot be carried", TypeError):
            plan.apply_optimizer(theirs, into=fresh, source=other)
        with refuses("cannot be carried", TypeError):
            plan.apply_optimizer(theirs.state_dict(), into=fresh)
    with refuses("dampening=0.5"):
        said_of(*trained("SGD", momentum=0.9, dampening=0.5), optax.sgd(0.01, 0.9))
    with refuses("Give step="):
        said_of(*trained("SGD"), optax.sgd(optax.linear_schedule(0.01, 0, 9)))
    averaged = optax.chain(ADAMW, optax.ema(0.9))
    twice = optax.chain(optax.scale_by_adam(), ADAMW)
    for tx in (optax.sgd(0.01), optax.lion(0.01), optax.amsgrad(0.01), averaged, twice):
        with refuses("The two optimizers differ"):
            said_of(module, optimizer, tx)
    assert "starts afresh" in said_of(module, optimizer, averaged, missing="keep")
    with refuses("Give into="):
        plan.apply_optimizer(optimizer, source=module)
