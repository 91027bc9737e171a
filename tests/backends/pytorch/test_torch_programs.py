"""What is beyond single operators: shared memory, wide integers, branches and uneven lengths."""

import jax
import numpy as np
import pytest

import bridge

torch = pytest.importorskip("torch")

import torch.nn.functional as F
from torch import nn
from torch_helpers import Lambda, agree, close, floats, gradients_agree, randomised

X, W = floats(0, 6, 4), floats(1, 4, 4)
VIEWS = {
    "slice": lambda y: y[1:5],
    "strided slice": lambda y: y[:, 1::2],
    "row": lambda y: y[-2],
    "reshaped": lambda y: y.view(3, 8)[1],
    "transposed": lambda y: y.T[1:3],
    "permuted": lambda y: y.view(2, 3, 4).permute(2, 0, 1)[1],
    "diagonal": lambda y: y.diagonal(1),
    "unbound": lambda y: y.unbind(1)[2],
    "chunk": lambda y: y.chunk(2, -1)[1],
    "as strided": lambda y: y.as_strided((2, 2), (5, 1), 3),
    "moved": lambda y: y.view(2, 3, 4).movedim(0, 2)[..., 1],
    "a copy by reshape": lambda y: y.T.reshape(-1),
    "no copy by contiguous": lambda y: y.contiguous().float(),
    "dropout in eval": lambda y: F.dropout(y, training=False),
}


@pytest.mark.parametrize("look", VIEWS.values(), ids=VIEWS)
def test_a_write_through_a_view_shows_in_every_other(look):
    def function(m, x):
        y = x @ m.w
        earlier, view = y[2:, 1:], look(y)
        view.mul_(3).add_(1)
        y[0] = x[1]
        return torch.cat([each.flatten() for each in (y, earlier, view)])

    module = Lambda(function, w=W)
    with torch.no_grad():
        agree(module, X)


def test_gradients_through_writes():
    def function(m, x):
        y = torch.zeros(6, 8)
        y[:, 0::2], y[:, 1::2] = torch.sin(x @ m.w), torch.cos(x)
        y[y > 0.5] = 0.25
        y[1:3].mul_(-2)
        return y.unsqueeze_(0).transpose_(1, 2)

    gradients_agree(Lambda(function, w=W), X)


def test_out_arguments():
    def function(m, x):
        y = torch.empty(2, 6, 4)
        torch.add(x, 2, out=y[0])
        torch.cumsum(x, 0, out=y[1])
        return y

    agree(Lambda(lambda m, x: function(m, x.detach())), X)


IDS = torch.tensor([[7, 90_001, 2**31 - 1], [2**30, 2**30, 2**30]])
PRIMES = torch.tensor([2_654_435_761, 805_459_861, 3])
WIDE = {
    "hash": lambda i: (i * 2_654_435_761) % 4,
    "constants": lambda i: ((i * PRIMES).sum(-1) ^ (i[:, 0] << 33)) % 4,
    "sum": lambda i: i.sum(-1) // 2**30,
    "running sum": lambda i: i.cumsum(-1) // 2**30,
    "addition": lambda i: (i + i) // 2**30,
    "power": lambda i: (i**2 >> 60).clamp(max=3),
    "comparison": lambda i: (i * i > 2**40).long() + (i < 2**40),
    "sentinel": lambda i: i.masked_fill(i == 7, torch.iinfo(torch.int64).max).argmax(-1),
    "from floats": lambda i: (i.float() * 4).long() // 2**32,
    "to floats": lambda i: ((i * 2**20).float() / 2**50).long(),
    "sorted": lambda i: (i * PRIMES).sort(-1).values.max(-1).values % 4,
}


@pytest.mark.parametrize("function", WIDE.values(), ids=WIDE)
def test_integers_have_64_bits(function):
    module = Lambda(lambda m, i: m.w[function(i)], w=W)
    gradients_agree(module, IDS)
    model, twice = bridge.view(module), np.stack([IDS.numpy()] * 2)
    close(jax.jit(jax.vmap(model))(twice)[1], module(IDS))


def test_integers_that_cannot_leave_in_32_bits():
    module = Lambda(lambda m, i: i * 2**20)
    with pytest.raises(bridge.BridgeError, match="The output holds.*jax_enable_x64"):
        bridge.view(module)(IDS)
    for large in (IDS * 4, IDS.numpy() * 4):
        with pytest.raises(bridge.BridgeError, match="An argument holds.*jax_enable_x64"):
            bridge.view(module)(large)
    with jax.enable_x64():
        close(bridge.view(module)(IDS), module(IDS))


def test_an_index_out_of_range_gives_nan():
    found = bridge.view(nn.Embedding(4, 4))(np.array([3, 4]))
    assert np.isnan(found).all(-1).tolist() == [False, True]


def experts(m, x):
    gates, chosen = (x @ m.w).softmax(-1).topk(2)
    y = torch.zeros_like(x)
    for expert in range(4):
        token, place = torch.where(chosen == expert)
        y.index_add_(0, token, F.gelu(F.linear(x[token], m.e[expert])) * gates[token, place, None])
    return y


def masked_experts(m, x):
    chosen, y = (x @ m.w).argmax(-1), x.clone()
    for expert in range(4):
        y[chosen == expert] = F.layer_norm(x[chosen == expert] @ m.e[expert], (4,))
    return y


UNEVEN = {
    "experts by index": experts,
    "experts by mask": masked_experts,
    "mean": lambda m, x: (x @ m.w)[x > 0].log1p().nan_to_num().mean() * x,
    "only valid values are used": lambda m, x: (x[x > 0].sqrt() * m.w[0, 0]).sum() * x,
    "count": lambda m, x: x @ m.w * x.nonzero()[:, 0][:].shape[0],
}


@pytest.mark.parametrize("function", UNEVEN.values(), ids=UNEVEN)
def test_lengths_that_depend_on_values(function):
    gradients_agree(Lambda(function, w=W.abs() / 8, e=floats(2, 4, 4, 4)), X)


@pytest.mark.parametrize(
    "function",
    [
        lambda m, x: x[x > 0].softmax(0).sum(),
        lambda m, x: x[x > 0].cumsum(0).sum(),
        lambda m, x: x[x > 0].flip(0).sum(),
        lambda m, x: (x[x[:, 0] > 0].T @ x[x[:, 0] > 0]).sum(),
        lambda m, x: torch.zeros((x > 0).sum().item()).sum(),
    ],
)
def test_padding_never_leaks(function):
    with pytest.raises(bridge.BridgeError, match="depends on values.*test_torch_programs.py"):
        bridge.view(Lambda(function))(X)


def test_an_output_whose_length_depends_on_values():
    module = Lambda(lambda m, x: (x[x > 0], x.gt(0).nonzero(), x.masked_select(x[0] < 0)))
    close(bridge.view(module)(X), module(X))
    with pytest.raises(bridge.BridgeError, match="outside jit"):
        jax.jit(bridge.view(module))(X.numpy())


@pytest.mark.filterwarnings("ignore:The .grad attribute")  # PyTorch's own `cond` reads it.
@pytest.mark.parametrize("sign", [1, -1])
def test_cond(sign):
    def function(m, x):
        return torch.cond(x.sum() > 0, lambda y: y.sin() * 2, lambda y: y.cos(), (x @ m.w,))

    gradients_agree(Lambda(function, w=W), sign * X)


def test_while_loop():
    def function(m, x):
        start = torch.tensor(0), x.detach().abs()
        return torch.while_loop(lambda i, y: y.sum() < 100, lambda i, y: (i + 1, y * 2), start)

    agree(Lambda(function), X)


def test_experts_in_groups():
    def function(m, x):
        ends = torch.tensor([1, 1, 4, 6], dtype=torch.int32)
        return torch._grouped_mm(x, m.e.transpose(1, 2), ends)

    gradients_agree(Lambda(function, e=floats(2, 4, 4, 4)), X)


def test_vmap():
    def function(m, x):
        inner = torch.vmap(lambda row, column: (row * column).sum() + row[0], (None, 1))
        return torch.vmap(inner, (0, None))(x, m.w)

    gradients_agree(Lambda(function, w=W), X)


def test_autocast():
    module = Lambda(lambda m, x: torch.autocast("cpu")(F.linear)(x, m.w), w=W)
    found = bridge.view(module)(X)
    assert found.dtype == "bfloat16"
    close(found, module(X), 1e-2)


def test_a_region_of_autocast_that_reads_only_its_argument_s_type():
    @torch.autocast("cpu", enabled=False)
    def tables(m, like):
        angles = m.w[None].to(like) * like.shape[-1]
        return angles.sin(), angles.cos()

    def forward(m, x):
        sin, cos = tables(m, (x @ m.w)[:, 1:])
        return x @ (sin + cos)

    gradients_agree(Lambda(forward, w=W), X)


SEQUENCE = floats(2, 3, 5, 4)
DEEP = {"num_layers": 2, "bidirectional": True, "batch_first": True}
LAYERS = {
    "LSTM": lambda: nn.LSTM(4, 4, **DEEP),
    "LSTM with a projection": lambda: nn.LSTM(4, 4, 2, bias=False, proj_size=3),
    "GRU": lambda: nn.GRU(4, 4, **DEEP),
    "RNN": lambda: nn.RNN(4, 4, **DEEP),
    "RNN with ReLU": lambda: nn.RNN(4, 4, nonlinearity="relu", bias=False),
    "encoder": lambda: nn.TransformerEncoderLayer(4, 2, 8, batch_first=True),
}


@pytest.mark.parametrize("make", LAYERS.values(), ids=LAYERS)
@pytest.mark.filterwarnings("ignore:LSTM with projections")
def test_sequence_layers(make):
    module = randomised(make()).eval()
    agree(module, SEQUENCE)
    gradients_agree(module, SEQUENCE)


@pytest.mark.parametrize("width", [2, 64])  # Wide ones are run as matrix products.
@pytest.mark.parametrize(
    "settings",
    [
        {"kernel_size": 1, "stride": 2, "padding": 1},
        {"kernel_size": (3, 2), "stride": (2, 3), "padding": (0, 2), "dilation": (1, 2)},
        {"kernel_size": 2, "padding": "same", "padding_mode": "circular"},
    ],
)
def test_convolutions(width, settings):
    gradients_agree(nn.Conv2d(4, width, **settings), floats(3, 1, 4, 6, 7))


@pytest.mark.parametrize("scale", [0.4, 1.02, 2, 2.1])
@pytest.mark.parametrize("mode", ["nearest", "nearest-exact", "bilinear", "bicubic"])
def test_interpolation(mode, scale):
    settings = {"mode": mode, "antialias": scale < 1 and mode.startswith("bi")}
    module = Lambda(lambda m, x: F.interpolate(x, scale_factor=scale, **settings))
    # Where the size stays, PyTorch's bicubic gradient is not that of its own output.
    (agree if (mode, scale) == ("bicubic", 1.02) else gradients_agree)(
        module, floats(3, 1, 2, 5, 32)
    )


def test_pytorchs_own_checks_of_values_do_not_stop_the_export():
    def function(m, x):
        mask = nn.Transformer.generate_square_subsequent_mask(5)
        y = x if torch.rand([]) < 0.0 else m.encoder(x, mask)
        return torch.distributions.Normal(y, y.exp()).log_prob(x)

    module = Lambda(function)
    layer = nn.TransformerEncoderLayer(4, 2, 8, batch_first=True)
    module.encoder = randomised(nn.TransformerEncoder(layer, 1))
    torch.distributions.Distribution.set_default_validate_args(True)  # torch.compile turns it off.
    gradients_agree(module.eval(), SEQUENCE)
    with pytest.raises(ValueError, match="scale"):
        torch.distributions.Normal(0, -1)


@pytest.mark.parametrize("cell", [nn.LSTMCell, nn.GRUCell, nn.RNNCell])
def test_cells(cell):
    state = (floats(3, 6, 4), floats(4, 6, 4)) if cell is nn.LSTMCell else floats(3, 6, 4)
    gradients_agree(cell(4, 4), X, state)


@pytest.mark.parametrize("additive", [False, True])
def test_attention_with_a_query_that_sees_nothing(additive):
    mask = floats(5, 5, 5) > -0.5
    mask[2] = False
    mask = floats(6, 5, 5).masked_fill(~mask, -torch.inf) if additive else mask
    module = Lambda(lambda m, x, mask: F.scaled_dot_product_attention(x @ m.w, x, x, mask), w=W)
    gradients_agree(module, SEQUENCE, mask)


@pytest.mark.parametrize(
    "function",
    [
        torch.abs,
        torch.relu,
        F.relu6,
        F.leaky_relu,
        F.elu,
        lambda x: x.clamp(0, 6),
        lambda x: x.clamp_min(0),
        lambda x: x.norm(dim=1),
        lambda x: x.std(1),
        lambda x: x.max(1).values,
        lambda x: x.amax(1),
        lambda x: F.max_pool1d(x, 2),
        lambda x: F.embedding(torch.tensor([0, 1, 1, 2]), x, 2, scale_grad_by_freq=True),
    ],
)
def test_gradients_at_kinks_and_ties(function):
    x = torch.tensor([[0.0, 0, 0, 0], [6, 6, -1, 2], [1, 0, 7, 7]])
    gradients_agree(Lambda(lambda m, x: function(x)), x)
