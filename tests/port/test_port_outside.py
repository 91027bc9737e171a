"""Other packages' models. The corpus in benchmarks has many more."""

import jax
import jax.numpy as jnp
import pytest
from helpers import close, normal, randomised

import bridge

hf = pytest.importorskip("transformers")


@pytest.mark.slow
def test_a_narrow_resnet_ports_to_itself():
    config = hf.ResNetConfig(embedding_size=8, hidden_sizes=[8, 16], depths=[1, 1])
    net = hf.FlaxResNetModel(config, (1, 16, 16, 3))
    source = bridge.view(net.module, variables := randomised(net.params))
    blank = bridge.view(net.module, jax.tree.map(jnp.zeros_like, variables))
    ported = bridge.port(source, blank, normal(0, 2, 16, 16, 3), strict=True).model
    x = normal(1, 3, 16, 16, 3)
    close(net.module.apply(ported.unwrap(), x), net.module.apply(variables, x))
