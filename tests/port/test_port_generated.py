import os

import pytest
from architectures import WIDTH, build, draw, with_fault
from helpers import close, normal

import bridge

X = normal(0, 2, 4, WIDTH)


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:another fill value")  # Twins spell their masks differently.
@pytest.mark.parametrize("seed", range(int(os.environ.get("BRIDGE_ARCHITECTURES", "8"))))
def test_a_twin_ports_and_a_faulty_twin_does_not(seed):
    blocks = draw(seed)
    (old, source), (new, target) = build(blocks, 2 * seed), build(blocks, 2 * seed + 1)
    ported = bridge.port(source, target, X)
    x = normal(1, 2, 4, WIDTH)
    close(new(ported.model.unwrap(), x), old(source.unwrap(), x), 2e-4)
    with pytest.raises(bridge.PortError):
        bridge.port(source, build(with_fault(blocks, seed), 2 * seed + 1)[1], X)
