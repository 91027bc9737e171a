"""ATen's operators against eager PyTorch, on PyTorch's own samples."""

import copy
import itertools
import pathlib
import re

import jax
import numpy as np
import pytest
from helpers import KEY

import bridge

torch = pytest.importorskip("torch")
pytest.importorskip("expecttest")

import torchgen
from torch.testing._internal.common_methods_invocations import op_db
from torch_helpers import Lambda, close, floats

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore")]
aten = torch.ops.aten
SAMPLES = {".".join(filter(None, (op.name, op.variant_test_name))): op for op in op_db}


def core_operators():
    listing = pathlib.Path(torchgen.__file__).parent / "packaged/ATen/native/native_functions.yaml"
    entries = listing.read_text().split("\n- func: ")
    return {
        re.match(r"\w+", each)[0] for each in entries if re.search(r"\n  tags:.*\bcore\b", each)
    }


# Where PyTorch files an operator's samples under another name, or under several.
FILED_UNDER = {
    "_adaptive_avg_pool2d": "nn.functional.adaptive_avg_pool2d",
    "_adaptive_avg_pool3d": "nn.functional.adaptive_avg_pool3d",
    "_cdist_forward": "cdist",
    "_embedding_bag": "nn.functional.embedding_bag",
    "_fft_c2r": "fft.irfft fft.irfftn",
    "_fft_r2c": "fft.rfft fft.rfftn fft.fftn",
    "_local_scalar_dense": "item",
    "_log_softmax": "log_softmax",
    "_pdist_forward": "nn.functional.pdist",
    "_softmax": "softmax",
    "_to_copy": "float int bool half",
    "alias": "alias_copy",
    "col2im": "nn.functional.unfold",
    "convolution": " ".join(
        f"nn.functional.conv{t}{n}d" for t in ("", "_transpose") for n in "123"
    ),
    "div": "div.no_rounding_mode div.trunc_rounding div.floor_rounding",
    "index": "__getitem__",
    "max": "max.reduction_with_dim max.reduction_no_dim max.binary",
    "min": "min.reduction_with_dim min.reduction_no_dim min.binary",
    "max_pool2d_with_indices": "nn.functional.max_pool2d nn.functional.max_pool1d",
    "max_pool3d_with_indices": "nn.functional.max_pool3d",
    "native_group_norm": "nn.functional.group_norm",
    "scatter_reduce": " ".join(
        f"scatter_reduce.{r}" for r in ("sum", "prod", "mean", "amin", "amax")
    ),
    "squeeze": "squeeze squeeze.multiple",
    "upsample_bilinear2d": "nn.functional.interpolate.bilinear",
    "upsample_nearest2d": "nn.functional.interpolate.nearest",
    **{f"reflection_pad{n}d": "nn.functional.pad.reflect" for n in "123"},
    **{
        f"replication_pad{n}d": "nn.functional.pad.replicate nn.functional.pad.replicate_negative"
        for n in "123"
    },
}
BEYOND_THE_CORE = """
    all argsort baddbmm bucketize chunk cummax cumprod einsum eye index_add index_copy index_fill
    histc kthvalue linalg.cholesky linalg.det linalg.inv linalg.slogdet linalg.solve
    linalg.solve_triangular linalg.vector_norm linspace logsumexp masked_fill masked_select matmul
    median roll searchsorted stack std std_mean take tril triu unbind unfold var_mean
"""
LAYERS = """
    adaptive_max_pool2d batch_norm bilinear cosine_similarity cross_entropy glu hardsigmoid
    hardswish instance_norm interpolate.bicubic layer_norm linear mish normalize one_hot
    pad.circular pixel_shuffle prelu relu6 rms_norm scaled_dot_product_attention silu softplus
"""

X, IMAGE, VECTOR = floats(0, 4, 4), floats(1, 2, 4, 6, 6), floats(2, 4)
POOLED, INDICES = aten.max_pool2d_with_indices(IMAGE, [3, 3], [2, 2], [1, 1])
GROUP = aten.native_group_norm(IMAGE, VECTOR, VECTOR, 2, 4, 36, 2, 1e-5)
LAYER = aten.native_layer_norm(X, [4], VECTOR, VECTOR, 1e-5)
ALL = [True] * 3
# For the operators that have no samples, or none that reach them by this name.
BY_HAND = {
    "_adaptive_avg_pool2d_backward": (floats(3, 2, 4, 4, 3), IMAGE),
    "_native_batch_norm_legit_no_training": (
        IMAGE,
        VECTOR,
        VECTOR,
        VECTOR,
        VECTOR.exp(),
        0.1,
        1e-5,
    ),
    "_embedding_bag": (X, torch.tensor([0, 3, 3, 1]), torch.tensor([0, 1, 1])),
    "avg_pool2d_backward": (POOLED, IMAGE, [3, 3], [2, 2], [1, 1], False, False, None),
    "col2im": (floats(3, 2, 8, 9), [4, 4], [2, 2], [1, 1], [0, 0], [1, 1]),
    "convolution_backward": (
        POOLED,
        IMAGE,
        floats(3, 4, 2, 3, 3),
        [4],
        [2, 2],
        [1, 1],
        [1, 1],
        False,
        [0, 0],
        2,
        ALL,
    ),
    "copy": (X, torch.arange(4)),
    "embedding_dense_backward": (X, torch.tensor([0, 3, 3, 1]), 5, 1, True),
    "max_pool2d_with_indices_backward": (
        POOLED,
        IMAGE,
        [3, 3],
        [2, 2],
        [1, 1],
        [1, 1],
        False,
        INDICES,
    ),
    "native_dropout": (X, 0.5, False),
    "native_group_norm": (IMAGE, VECTOR, VECTOR, 2, 4, 36, 2, 1e-5),
    "native_group_norm_backward": (IMAGE.sin(), IMAGE, *GROUP[1:], VECTOR, 2, 4, 36, 2, ALL),
    "native_layer_norm_backward": (X.sin(), X, [4], *LAYER[1:], VECTOR, VECTOR, ALL),
    "resize_": (X, [2, 3]),
    "sym_is_contiguous": (X,),
    "sym_numel": (X,),
    "sym_size": (IMAGE, 2),
    "sym_storage_offset": (X,),
    "sym_stride": (IMAGE, 1),
}
# Each one's size and moments are checked, since its values cannot be.
UNSPECIFIED = {
    "empty": lambda: torch.empty(64, 64) * 0,
    "empty_strided": lambda: torch.empty_strided((64, 64), (1, 64)).zero_(),
    "rand": lambda: torch.rand(64, 64),
    "randn": lambda: torch.randn(64, 64),
    "randperm": lambda: torch.randperm(4096) / 4096,
    "randint": lambda: torch.randint(2, 5, (64, 64)),
    "bernoulli": lambda: torch.bernoulli(torch.full((64, 64), 0.2)),
    "bernoulli_": lambda: torch.empty(64, 64).bernoulli_(0.2),
    "normal_": lambda: torch.empty(64, 64).normal_(1, 0.5),
    "uniform_": lambda: torch.empty(64, 64).uniform_(1, 2),
    "multinomial": lambda: torch.multinomial(torch.tensor([0.1, 0.2, 0.7]), 4096, True),
    "gumbel_softmax": lambda: torch.nn.functional.gumbel_softmax(X[0].expand(4096, 4))[:, 0],
    "native_dropout": lambda: aten.native_dropout(torch.ones(64, 64), 0.2, True)[0],
}


def sample_names(operator):
    own = [name for name in (operator, f"nn.functional.{operator}") if name in SAMPLES]
    return FILED_UNDER[operator].split() if operator in FILED_UNDER else own[:1]


CORE = core_operators()
NAMES = sorted(
    {
        name
        for operator in CORE - UNSPECIFIED.keys() - {"resize_"}
        for name in sample_names(operator)
    }
    | {*BEYOND_THE_CORE.split(), *(f"nn.functional.{name}" for name in LAYERS.split())}
)


def test_every_core_operator_has_a_case():
    assert len(CORE) > 150
    assert not [op for op in CORE if not (sample_names(op) or op in BY_HAND or op in UNSPECIFIED)]


def calls_of(name, dtype, count):
    torch.manual_seed(0)
    samples = itertools.islice(SAMPLES[name].sample_inputs("cpu", dtype), 400)
    # Dropout is random, `max_norm` writes to the weights, and a tensor's slice needs its values.
    kept = [
        ((s.input, *s.args), s.kwargs)
        for s in samples
        if not s.kwargs.get("dropout_p")
        and s.kwargs.get("max_norm") is None
        and s.kwargs.get("num_classes") != -1
    ]
    return [kept[i] for i in np.random.default_rng(0).permutation(len(kept))[:count]]


@pytest.mark.parametrize("name", NAMES)
def test_samples(name):
    operator = SAMPLES[name]
    counts = {torch.float32: 6, torch.int64: 2, torch.bool: 1}
    types = [dtype for dtype in counts if dtype in operator.supported_dtypes("cpu")]
    if name in ("topk", "kthvalue", "median"):  # Which of equal values is picked is left open.
        types = types[:1]
    calls = [call for dtype in types for call in calls_of(name, dtype, counts[dtype])]
    assert calls
    module = Lambda(lambda m, calls: [operator(*args, **kwargs) for args, kwargs in calls])
    close(bridge.view(module)(calls), module(copy.deepcopy(calls)))


@pytest.mark.parametrize("name", BY_HAND)
def test_operators_without_samples(name):
    def function(m, *args):
        result = getattr(aten, name)(*args)
        return result[0] if name == "_embedding_bag" else result  # The rest is PyTorch's scratch.

    args = BY_HAND[name]
    close(
        bridge.view(Lambda(function))(*args),
        function(None, *copy.deepcopy(args)),
    )


@pytest.mark.parametrize("name", UNSPECIFIED)
def test_random_operators(name):
    torch.manual_seed(0)
    expected = UNSPECIFIED[name]().nan_to_num().numpy()
    found = jax.jit(lambda m: m(key=KEY))(bridge.view(Lambda(lambda m: UNSPECIFIED[name]())))
    assert (found.shape, found.dtype.kind) == (expected.shape, expected.dtype.kind)
    np.testing.assert_allclose(
        [found.mean(), found.std()], [expected.mean(), expected.std()], atol=0.06
    )
