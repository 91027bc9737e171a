import contextlib
import pathlib

import jax
import pytest

import bridge
from bridge.testing._assertions import assert_close as close
from bridge.testing._specimen import normal, randomised

KEY = jax.random.key(0)
FIXTURES = pathlib.Path(__file__).parent / "fixtures"

__all__ = ["FIXTURES", "KEY", "close", "normal", "randomised", "refuses", "slow"]


@contextlib.contextmanager
def refuses(match, builtin=ValueError):
    """An error that is both a BridgeError and the built-in type, with `match` in its message."""
    with pytest.raises(builtin, match=match) as caught:
        yield caught
    assert isinstance(caught.value, bridge.BridgeError), caught.value


def slow(*values):
    """A case of a parametrised test that the quick run leaves out."""
    return pytest.param(*values, marks=pytest.mark.slow)
