"""The suite and the matrix must be able to fail."""

import dataclasses

import jax
import pytest
from helpers import normal, refuses

import bridge
from bridge._cli.main import main
from bridge.testing import Conformance, Example, Specimen, _built_in, _layers, _peers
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


def test_a_crash_in_the_harness_is_no_refusal():
    def in_a_specimen():
        _built_in._by_hand(None, normal(0, 8, 4), None, False, None, None)

    def reworded():
        try:
            in_a_specimen()
        except TypeError as error:
            raise ValueError("The bridge's own words.") from error

    for action, error in ((in_a_specimen, TypeError), (reworded, ValueError)):
        with pytest.raises(error):
            _peers._refused(action)
    assert _peers._refused(lambda: bridge.view(len)) == "refused"


def test_a_crash_beside_another_bridge_fails_the_matrix(tmp_path, monkeypatch):
    monkeypatch.setitem(_peers.PEERS, ("nnx", "linen"), ("broken", lambda example: 1 / 0))
    path = tmp_path / "matrix.md"
    assert main(["matrix", "--only", "nnx in linen, broken", "-o", str(path)]) == 1
    assert "FAILS: ZeroDivisionError" in path.read_text()


def test_a_layer_that_cannot_run_is_no_refused_port(monkeypatch):
    def broken(kind, settings, x):
        return bridge.view(lambda w, x: x @ w, normal(0, 3, 3))

    monkeypatch.setitem(_layers.BUILDERS, "linen", broken)
    with pytest.raises((TypeError, ValueError), match="dot_general"):
        _layers.cell("Linear", "nnx", "linen")
