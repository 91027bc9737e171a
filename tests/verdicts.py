"""Small models for the checker's tests, and the three verdicts that it can give."""

import re
import warnings

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import normal

import bridge

WIDTH = 8
X = normal(0, 3, WIDTH)
TOKENS = jnp.array([[3, 1, 4, 2], [2, 5, 1, 6]])


def pair(source, target, dtype="float32", scale=0.3, **shapes):
    """Two models of the same weights. The target has other names, and stores each transposed."""
    weights = {
        name: (scale * normal(i + 1, *shape)).astype(dtype)
        for i, (name, shape) in enumerate(shapes.items())
    }

    def renamed(stored, *args):
        return target({name: stored[f"new_{name}"].T for name in weights}, *args)

    stored = {f"new_{name}": array.T for name, array in weights.items()}
    return bridge.view(source, weights), bridge.view(renamed, stored)


def mlps(first, second, dtype="float32"):
    def around(between):
        return lambda w, x: between(x @ w["a"] + w["bias"]) @ w["b"]

    return pair(
        around(first), around(second), dtype, a=(WIDTH, WIDTH), bias=(WIDTH,), b=(WIDTH, WIDTH)
    )


def attend(w, x, mask=None, rotate=lambda x: x, fill=-1e9):
    q, k, v = rotate(x @ w["q"]), rotate(x @ w["k"]), x @ w["v"]
    logits = q @ k.mT / WIDTH**0.5
    logits = logits if mask is None else jnp.where(mask, logits, fill)
    return x + jax.nn.softmax(logits) @ v @ w["o"]


def attentions(source, target, dtype="float32", **more):
    return pair(source, target, dtype, **dict.fromkeys("qkvo", (WIDTH, WIDTH)), **more)


def _reports(source, target, args, options):
    """`compare`'s and `port`'s, each with the warnings that it raised."""
    for call in (bridge.compare, bridge.port):
        with warnings.catch_warnings(record=True, action="always") as caught:
            try:
                result = call(source, target, *args, **options)
            except bridge.PortError as error:
                result = error
        assert call is bridge.compare or result.report.ok == isinstance(result, bridge.Ported)
        raised = [str(w.message) for w in caught if w.category is bridge.BridgeWarning]
        yield getattr(result, "report", result), raised


def agree(source, target, *args, **options):
    for report, raised in _reports(source, target, args, options):
        assert report.ok and not report.warnings and not raised, report
    return report


def warn(pattern, source, target, *args, **options):
    for report, raised in _reports(source, target, args, options):
        assert report.ok and raised == report.warnings, report
        assert len(raised) == 1 and re.search(pattern, raised[0]), report
    with pytest.raises(bridge.PortError, match=pattern):
        bridge.port(source, target, *args, strict=True, **options)
    return report


def differ(kind, source, target, *args, **options):
    for report, _ in _reports(source, target, args, options):
        found = report.first_divergence
        assert not report.ok and found.kind == kind, report
        assert found.source_line and found.target_line, report
        assert_shows(report.witness, source, target)
    return report


def assert_shows(witness, source, target):
    """The models themselves give different outputs on the witness."""
    if witness.arrays is not None:
        source = bridge.set_arrays(source, witness.arrays)
        target = bridge.set_arrays(target, witness.target_arrays)
    run = jax.jit(lambda model, args: jax.tree.leaves(model.eval()(*args)))
    results = zip(run(source, witness.args), run(target, witness.target_args), strict=True)
    assert any(
        a.shape != b.shape or not np.allclose(np.float32(a), np.float32(b), 1e-4, 1e-30)
        for a, b in results
    )
