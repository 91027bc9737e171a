"""Translating PyTorch. The written code is run against PyTorch itself."""

import ast
import copy
import dataclasses
import functools
import inspect
import types

import jax
import numpy as np
import pytest
from flax import nnx

torch = pytest.importorskip("torch")
pytest.importorskip("libcst")

import torch.nn.functional as F
from torch import nn
from torch_models import gpt, images, library, resnet, sequences

import bridge
from bridge._core.progress import Progress
from bridge._translate import pytorch
from bridge._translate.draft import Example
from bridge._translate.loading import imported
from bridge._translate.pytorch.recipes.arguments import arguments_of
from bridge._translate.verify import Verifier

pytestmark = pytest.mark.filterwarnings("error::bridge.BridgeWarning")


def floats(*shape):
    return torch.randn(*shape, generator=torch.Generator().manual_seed(sum(shape)))


def words(*shape):
    return torch.randint(1, 20, shape, generator=torch.Generator().manual_seed(sum(shape)))


def made(cls, *args):
    """Hides the call, whose text would give the arguments away."""
    torch.manual_seed(0)
    return cls(*args)


def drafted(model, *args):
    return pytorch.draft(bridge.view(model), [Example(args, {})], lambda **_: None)


def assert_agrees(new, old, *args):
    got = nnx.jit(lambda model, *args: model(*args))(new, *(each.numpy() for each in args))
    wanted = jax.tree.leaves(old(*(each.clone() for each in args)))
    for a, b in zip(jax.tree.leaves(got), wanted, strict=True):
        np.testing.assert_allclose(a, b.detach().numpy(), atol=1e-4, rtol=1e-4)


class Operators(nn.Module):
    def forward(self, x, index):
        y = x.clone()
        y[:, 0] = 1
        y[:, 1:3] *= 2
        y[y > 1] = 0
        y.clamp_(min=-1)
        y[0][1] = x[1, 0]
        top, where = x.max(dim=-1)
        parts = x.split([1, 3], dim=1)
        return (
            *(y, top, where, *parts, *x.chunk(3, -1), x.var(1), x.std(-1, unbiased=False)),
            *(x.flatten(1), (x + 1).unflatten(1, (2, 2)), x.gather(2, index), x.topk(2).values),
            *(F.gelu(x), F.normalize(x), F.softplus(x, 2), F.pad(x, (1, -1), value=3.0)),
            *(x[:, :1].expand(-1, 4, -1), x.repeat(2, 1, 1), x.squeeze(1), x.norm(dim=1)),
            *(F.layer_norm(x, (5,)), F.cross_entropy(x, index[:, 0], ignore_index=1)),
            *(F.smooth_l1_loss(x, y, beta=0.5), F.threshold(x, 0.1, 2.0), x.sigmoid().logit()),
            *(x.median(), *x.median(1, keepdim=True), x.median(-1).values),
            x.index_fill(-1, index[0, 0, :2], 3.0),
            *(2 / x.add(x, alpha=2).mul(3), x.sub(1).pow(2).sum((0, 2), keepdim=True)),
        )


class Spatial(nn.Module):
    def forward(self, x):
        x = F.avg_pool2d(x, 3, 1, 1, count_include_pad=False)
        a, b = x.chunk(2, 1)
        return (
            F.max_pool2d(x, 3, 2, ceil_mode=True),
            F.avg_pool2d(x, 3, 2, 1, ceil_mode=True),
            F.avg_pool2d(x, 4, 3, 1, ceil_mode=True, count_include_pad=False),
            F.unfold(x, (2, 3), dilation=2, padding=1, stride=(1, 2)),
            x.unfold(2, 3, 2),
            F.interpolate(x, size=(4, 9), mode="bicubic", antialias=True),
            F.adaptive_avg_pool2d(x, (3, 2)),
            F.interpolate(x, size=(9, 5)),
            F.interpolate(x, scale_factor=1.5, mode="bilinear"),
            F.interpolate(x, size=7, mode="bicubic", align_corners=True),
            F.pixel_unshuffle(F.pixel_shuffle(x, 2) * 2, 2),
            F.group_norm(F.pad(x, (1, 2, 0, 1), mode="reflect"), 2),
            F.max_pool2d(a.softmax(1) * b[:, :, :1] + x.mean(1, keepdim=True), 2),
            F.max_pool2d(x * torch.arange(4.0)[:, None, None] + torch.arange(6.0), 2),
            x.amax(-1),
            x.sum(1),
            x.permute(0, 3, 1, 2),
        )


@pytest.mark.parametrize(
    ("cls", "args"),
    [(Operators, (floats(2, 4, 5), words(2, 4, 5) % 4)), (Spatial, (floats(2, 4, 6, 6),))],
)
def test_operators_compute_what_pytorchs_do(cls, args):
    draft = drafted(cls(), *args)
    assert not draft.problems
    assert_agrees(imported(draft.files).build(nnx.Rngs(0)), cls(), *args)


class Small(nn.Module):
    def __init__(self, width, scale=None):
        super().__init__()
        self.conv = nn.Conv1d(3, width, 3)  # no padding
        self.head = nn.Linear(width, 2)
        self.scale = scale

    def forward(self, x):
        x = self.conv(x).relu()
        if self.scale is not None:
            x = x * self.scale
        return self.head(x.mean(-1))


def test_a_model_is_translated_with_its_comments_and_what_was_not_reached():
    old = made(Small, 5).eval()
    result = bridge.translate(old, floats(2, 3, 6))
    assert_agrees(result.model.unwrap(), old, floats(4, 3, 9))
    text = "".join(result.files.values())
    assert "# no padding" in text
    assert "import torch" not in text
    assert any("x = x * self.scale" in each for each in result.report.scope.not_reached)


class Aliased(nn.Module):
    def forward(self, x):
        y = x * 2
        row = y[0]
        row += 1  # refused
        return y


class AliasedByALayer(nn.Module):
    def __init__(self):
        super().__init__()
        self.relu = nn.ReLU(inplace=True)

    def forward(self, x):
        x = x * 2
        y = self.relu(x)  # refused
        return x + y


class AliasedUnderAnotherFlag(nn.Module):
    def __init__(self, has_norm=True):
        super().__init__()
        self.norm = nn.LayerNorm(3) if has_norm else nn.Identity()
        self.relu = nn.ReLU(inplace=True)

    def forward(self, x):
        return x + self.relu(self.norm(x))  # refused


class Branching(nn.Module):
    def forward(self, x):
        if x.sum() > 0:  # refused
            return x
        return -x


class Unreached(nn.Module):
    def forward(self, x, is_odd=False):
        if is_odd:
            return torch.special.airy_ai(x)  # refused
        return x


@pytest.mark.parametrize(
    ("cls", "reason"),
    [
        (Aliased, "alias"),
        (AliasedByALayer, "alias"),
        (AliasedUnderAnotherFlag, "alias"),
        (Branching, "reads a tensor's value"),
        (Unreached, "no translation"),
    ],
)
def test_a_refusal_names_the_line_and_has_the_draft(cls, reason):
    lines, first = inspect.getsourcelines(cls)
    with pytest.raises(bridge.TranslationError, match=reason) as caught:
        bridge.translate(cls(), floats(2, 3))
    assert "# refused" in lines[caught.value.line - first]
    assert f"class {cls.__name__}(nnx.Module)" in "".join(caught.value.files.values())


@pytest.mark.slow
def test_layers_that_were_replaced_later_are_replaced_in_build():
    old = made(Small, 5)
    old.head = nn.Sequential(nn.Tanh(), nn.Linear(5, 7))
    result = bridge.translate(old.eval(), floats(2, 3, 6))
    assert_agrees(result.model.unwrap(), old, floats(4, 3, 9))
    assert "model.head = nnx.Sequential(" in result.files["__init__.py"]
    assert any("sets them afterwards: head" in note for note in result.report.notes)


class Coder(nn.Module):
    def __init__(self, is_doubled=False):
        super().__init__()
        self.down, self.up = nn.Conv1d(3, 4, 1), nn.Conv1d(4, 3, 1)
        self.is_doubled = is_doubled
        for weight in self.down.parameters():
            weight.requires_grad = False

    def encode(self, x):
        return self.down(x)

    def forward(self, x):
        x = self.up(self.encode(x))
        if not self.is_doubled:
            return x
        return 2 * x


@pytest.mark.slow
def test_public_methods_keep_their_layout_and_frozen_weights_are_tagged():
    old, x = made(Coder).eval(), floats(2, 3, 4)
    result = bridge.translate(old, x)
    new = result.model.unwrap()
    np.testing.assert_allclose(new.encode(x.numpy()), old.encode(x), atol=1e-5)
    assert list(nnx.state(new, nnx.All(nnx.Param, nnx.Not("frozen")))) == ["up"]
    assert any("frozen in the old model" in note for note in result.report.notes)
    assert not old.down.weight.requires_grad
    assert any("return 2 * x" in each for each in result.report.scope.not_reached)


class Steady(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.drop = nn.BatchNorm1d(3), nn.Dropout(0.5)

    def train(self, mode=True):
        super().train(mode)
        self.norm.eval()
        return self

    def forward(self, x):
        return self.drop(self.norm(x))


def test_an_authors_train_sets_both_modes():
    new = imported(drafted(Steady(), floats(2, 3)).files).build(nnx.Rngs(0))
    new.eval()
    assert new.drop.deterministic
    new.train()
    assert new.norm.use_running_average
    assert not new.drop.deterministic


def test_a_weight_that_was_added_later_is_refused():
    old = made(Small, 5)
    old.extra = nn.Parameter(floats(3))
    with pytest.raises(bridge.TranslationError, match="extra"):
        bridge.translate(old, floats(2, 3, 6))


def test_a_librarys_maker_gives_the_arguments_and_stops_at_the_constructor():
    old = getattr(library, "wide_" + "net")(classes=3)
    library.MADE.clear()
    text = drafted(old, floats(2, 3, 8, 8)).files["__init__.py"]
    assert 'Stage(width=6, depth=2, kind="gated")' in text
    assert "classes=3" in text
    assert not library.MADE


class Summed(nn.Module):
    def __init__(self, *branches):
        super().__init__()
        self.branches = nn.ModuleList(branches)

    def forward(self, x):
        return sum(each(x) for each in self.branches)


def test_layers_that_were_passed_one_by_one_are_passed_so_in_build():
    old = made(Summed, nn.Tanh(), nn.Softmax(-1))
    new = imported(drafted(old, floats(2, 3)).files).build(nnx.Rngs(0))
    assert_agrees(new, old, floats(4, 3))


def test_named_layers_keep_their_order_when_nnx_copies_them():
    old = made(library.Named, 11)
    new = nnx.clone(imported(drafted(old, floats(2, 3)).files).build(nnx.Rngs(0)))
    assert list(new) == list(old)
    assert_agrees(new["layer2"], old["layer2"], floats(2, 3))


class Halved(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, power):
        ctx.save_for_backward(x)
        ctx.power = power
        return x**power

    @staticmethod
    def backward(ctx, given):
        (x,) = ctx.saved_tensors
        return given * x * ctx.power / 2, None


class OwnGradient(nn.Module):
    def __init__(self, rate=0.0):
        super().__init__()
        self.linear, self.norm, self.drop = nn.Linear(3, 3), nn.BatchNorm1d(3), nn.Dropout(rate)

    def forward(self, x):
        return self.drop(Halved.apply(self.norm(self.linear(x)), 3))


@pytest.mark.slow
@pytest.mark.parametrize("rate", [0.0, 0.5])
def test_an_authors_backward_becomes_a_custom_gradient(rate):
    old, x = made(OwnGradient, rate).eval(), floats(4, 3).requires_grad_()
    result = bridge.translate(old, x.detach())
    assert any("gradients of the weights and inputs" in c.name for c in result.report.checks)
    (wanted,) = torch.autograd.grad(old(x).sum(), x)
    found = jax.jit(jax.grad(lambda x: result.model(x).sum()))(x.detach().numpy())
    np.testing.assert_allclose(found, wanted, rtol=1e-4, atol=1e-6)


class Reversed(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x.clone()

    @staticmethod
    def backward(ctx, given):
        return -given


class ReversedInput(nn.Module):
    def __init__(self):
        super().__init__()
        self.linear = nn.Linear(3, 3)

    def forward(self, x):
        return self.linear(Reversed.apply(x))


@pytest.mark.slow
def test_a_wrong_backward_is_refused_though_no_weight_is_before_it():
    old, x = made(ReversedInput), floats(2, 3)
    draft = drafted(old, x)
    verifier = functools.partial(Verifier, old=bridge.view(old), progress=Progress(""))
    assert verifier(draft).run([Example((x,), {})]).report.ok
    files = {name: text.replace("-given", "given") for name, text in draft.files.items()}
    with pytest.raises(bridge.TranslationError, match="gradients of the weights and inputs"):
        verifier(dataclasses.replace(draft, files=files)).run([Example((x,), {})])


class Detached(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.second = nn.Linear(3, 3), nn.Linear(3, 3)

    def forward(self, x):
        h = self.first(x)
        return self.second(h + 0.01 * h.detach())


@pytest.mark.slow
def test_a_draft_that_loses_a_small_detach_is_refused():
    old, x = made(Detached), floats(2, 3)
    draft = drafted(old, x)
    files = {name: text.replace("jax.lax.stop_gradient", "") for name, text in draft.files.items()}
    verifier = Verifier(dataclasses.replace(draft, files=files), bridge.view(old), Progress(""))
    with pytest.raises(bridge.TranslationError, match="the gradients do not"):
        verifier.run([Example((x,), {})])


def spread(tensor, bound):
    tensor.uniform_(-bound, bound)
    return tensor


class Filled(nn.Module):
    def __init__(self, has_bias=True):
        super().__init__()
        weight, bias = torch.zeros(40, 3), torch.zeros(40) if has_bias else None
        self.fill(weight, bias=bias)
        self.weight = nn.Parameter(weight)
        self.bias = None if bias is None else nn.Parameter(bias)

    def fill(self, weight, bias) -> None:
        spread(weight, 3.0)
        if bias is None:
            return
        bias[:] = 2

    def forward(self, x):
        return F.linear(x, self.weight, self.bias)


def test_a_function_that_fills_its_arguments_hands_them_back():
    package = imported(drafted(Filled(), floats(2, 3)).files)
    new = package.build(nnx.Rngs(0))
    assert 2.5 < abs(new.weight[...]).max() <= 3 and (new.bias[...] == 2).all()
    assert package.Filled(False, rngs=nnx.Rngs(0)).weight[...].std() > 1


class Optioned(nn.Module):
    def __init__(self, reduction="sum"):
        super().__init__()
        self.reduction = reduction

    def forward(self, x):
        return F.mse_loss(x, x.flip(0), reduction=self.reduction)


def test_an_option_that_is_fixed_at_its_value_is_asserted():
    draft = drafted(Optioned(), floats(2, 3))
    package = imported(draft.files)
    assert_agrees(package.build(nnx.Rngs(0)), Optioned(), floats(2, 3))
    assert any("assert self.reduction ==" in note for note in draft.notes)
    with pytest.raises(AssertionError, match="reduction=sum"):
        package.Optioned("mean", rngs=nnx.Rngs(0))(np.ones((2, 3)))


LLAMA = types.SimpleNamespace(
    vocabulary=30, dim=24, heads=4, kv_heads=2, hidden=40, eps=1e-5, depth=2, longest=20
)


@pytest.mark.parametrize(
    ("cls", "args"),
    [
        (images.UNet, (2, (4, 8), True)),
        (sequences.Tagger, (30, 6, 10, 5, nn.GRU, 2)),
        (sequences.Llama, (LLAMA,)),
    ],
)
def test_the_constructors_arguments_are_found(cls, args):
    assert tuple(arguments_of(made(cls, *args)).values()) == args


def test_the_old_model_is_left_as_it_was_and_the_text_is_repeatable():
    old = made(images.VAE, 4, 3)
    before, code = copy.deepcopy(old.state_dict()), images.VAE.forward.__code__
    seed = torch.get_rng_state()
    files = drafted(old, floats(3, 1, 8, 8)).files
    assert drafted(old, floats(3, 1, 8, 8)).files == files
    assert images.VAE.forward.__code__ is code
    assert torch.equal(torch.get_rng_state(), seed)
    torch.testing.assert_close(old.state_dict(), before)


def test_channels_move_only_at_the_ends():
    with torch.device("meta"):
        old = made(images.UNet, 2, (4, 8))
    text = drafted(old, floats(1, 2, 8, 8)).files["images.py"]
    calls = [n for n in ast.walk(ast.parse(text)) if isinstance(n, ast.Call)]
    assert [ast.unparse(n.func) for n in calls].count("jnp.moveaxis") == 2


# The class, its arguments, the example's shape and another one.
MODELS = {
    "gpt": (gpt.GPT, (gpt.Config(16, 40, 1, 2, 16),), words, (2, 6), (3, 9)),
    "resnet": (
        resnet.ResNet,
        (resnet.Basic, [1, 1, 1], 5, 4),
        floats,
        (2, 3, 32, 32),
        (1, 3, 45, 37),
    ),
    "vit": (images.ViT, (8, 4, 16, 2, 2, 2.5), floats, (2, 3, 8, 8), (3, 3, 8, 8)),
    "vae": (images.VAE, (4, 3), floats, (3, 1, 8, 8), (5, 1, 8, 8)),
    "tagger": (sequences.Tagger, (30, 6, 10, 5), words, (2, 4), (3, 9)),
    "llama": (sequences.Llama, (LLAMA,), words, (2, 6), (3, 9)),
}


@pytest.mark.slow
@pytest.mark.parametrize("name", MODELS)
def test_models_agree_at_another_shape(name):
    cls, args, draw, shape, other = MODELS[name]
    old = made(cls, *args).eval()
    with torch.no_grad():
        for each in old.parameters():
            each += 0.1 * floats(*each.shape)
    result = bridge.translate(old, draw(*shape))
    new = result.model.unwrap()
    new.eval()
    assert_agrees(new, old, draw(*other))
    assert any("other configuration" in note for note in result.report.notes)
