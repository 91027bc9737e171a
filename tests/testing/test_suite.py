"""The suite and the matrix must be able to fail."""

import dataclasses

import jax
import pytest
from helpers import normal, refuses

import bridge
from bridge._cli.main import main
from bridge.testing import Conformance, Example, Specimen
from bridge.testing._conformance import FEATURES


@dataclasses.dataclass(frozen=True)
class Chain:
    fault: str | None

    def run(self, weights, x):
        return jax.numpy.tanh(x @ weights[0]) @ weights[1]


class ChainBackend(bridge.Backend):
    name = "chain"

    def accepts(self, obj, *held):
        return isinstance(obj, Chain)

    def split(self, obj, *held):
        parts = super().split(obj, *held)
        return parts._replace(arrays=parts.arrays[::-1]) if obj.fault == "order" else parts

    def call(self, native, call):
        chain, weights = native
        weights = jax.lax.stop_gradient(weights) if chain.fault == "gradient" else weights
        return chain.run(weights, *call.args), native


@pytest.mark.parametrize(
    ("fault", "failing"),
    [(None, []), ("order", ["round_trip", "outputs", "gradients"]), ("gradient", ["gradients"])],
)
def test_a_broken_backend_fails_the_suite(fault, failing):
    bridge.register_backend(ChainBackend)
    chain, weights = Chain(fault), [normal(0, 4, 4), normal(1, 4, 4)]

    class Suite(Conformance):
        specimen = Specimen(
            "chain",
            lambda: Example((chain, weights), weights, lambda w, x, train: (chain.run(w, x), w)),
        )

    for case in ("round_trip", "outputs", "gradients"):
        if case in failing:
            with pytest.raises((AssertionError, bridge.BridgeError)):
                getattr(Suite(), f"test_{case}")()
        else:
            getattr(Suite(), f"test_{case}")()


def test_a_backend_for_another_protocol_version():
    with refuses("version 2"):
        bridge.register_backend(type("Future", (ChainBackend,), {"version": 2}))


def test_the_matrix_shows_crashes_and_notices_changes(tmp_path, monkeypatch, capsys):
    path = tmp_path / "matrix.md"
    assert main(["matrix", "--only", "ties", "-o", str(path)]) == 0
    path.write_bytes(
        path.read_text().replace("Python 3", "Python 9").replace("\n", "\r\n").encode("utf-8-sig")
    )
    assert main(["matrix", "--only", "ties", "--check", str(path)]) == 0
    for error, shown in (
        (ZeroDivisionError(), "FAILS: ZeroDivisionError"),
        (ModuleNotFoundError(name="flax"), "not run: flax"),
    ):

        def crash(specimen, error=error):
            raise error

        monkeypatch.setitem(FEATURES, "ties", crash)
        assert main(["matrix", "--only", "ties", "--check", str(path)]) == 1
        assert shown in capsys.readouterr().out
