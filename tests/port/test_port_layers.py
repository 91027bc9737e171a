"""Stock layers of every framework, ported in every direction that the matrix lists."""

import itertools

import pytest

from bridge.testing._layers import LAYERS, cell

FRAMEWORKS = ["haiku", "linen", "nnx", "equinox"]
# The matrix runs all twelve directions. Here each framework is a source once and a target once.
RING = list(zip(FRAMEWORKS, FRAMEWORKS[1:] + FRAMEWORKS[:1], strict=True))
CANNOT = {
    ("GRU", "haiku", "linen"): "recurrent cell",
    ("GRU", "equinox", "haiku"): "recurrent cell",
    ("GRU", "linen", "nnx"): "hn.bias",
    ("RMSNorm", "equinox", "haiku"): "no place for bias",
    ("Average pool", "equinox", "haiku"): "pooling",
}


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::bridge.BridgeWarning")  # `cell` reads them in the report.
@pytest.mark.parametrize(("source", "target"), RING)
@pytest.mark.parametrize("layer", LAYERS)
def test_layer(layer, source, target):
    found = cell(layer, source, target)
    if (layer, source, target) in CANNOT:
        assert found.startswith("cannot") and CANNOT[layer, source, target] in found, found
    else:
        assert found.startswith("ports"), found


@pytest.mark.parametrize("pair", sorted(set(itertools.permutations(FRAMEWORKS, 2)) - set(RING)))
def test_transposed_convolution_in_the_other_directions(pair):
    assert cell("ConvTranspose", *pair).startswith("ports")
