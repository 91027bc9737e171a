"""One port, judged by what the two packages themselves compute."""

import traceback
import warnings

import jax
import numpy as np
from builders import build
from inputs import draw
from ports import CRASHES, PORTS, REFUSED, WRONG, Outcome

import bridge

# A report gives its warnings as sentences. The first phrase that is found names the kind.
_KINDS = {
    "at another shape": "shape",
    "a mask excludes": "masked positions",
    "no input was found to reach": "unreached values",
    "another epsilon": "epsilon",
    "another activation": "GELU form",
    "another fill value": "mask fill",
    "another precision": "precision",
    "not verified": "unverified",
    "no counterpart": "filled",
    "no place for": "dropped",
}


def _kinds(sentences):
    kinds = {next((_KINDS[key] for key in _KINDS if key in s), "other") for s in sentences}
    return ", ".join(sorted(kinds))


def _outputs(built, weights, inputs):
    """For each output, its values on three inputs that the port has not seen."""
    runs = [built.call(weights, *built.arrange(*draw(inputs, seed))) for seed in (1, 2, 3)]
    return [np.stack(each) for each in zip(*map(jax.tree.leaves, runs), strict=True)]


def _distance(expected, found):
    """The largest difference, as a share of how much the output changes with the input."""
    if [y.shape for y in expected] != [y.shape for y in found]:
        raise ValueError("The two builders' outputs have different shapes.")
    shares = [
        np.abs(y - z).max() / np.ptp(y, axis=0).max() for y, z in zip(expected, found, strict=True)
    ]
    return float(np.max(shares))


def attempt(port):
    """Only what `bridge.port` raises is an outcome. Any other error is the harness's own."""
    source, target = (build(name, port.model, port.inputs) for name in (port.source, port.target))
    theirs, ours = source.draw(1), target.draw(2)
    expected = _outputs(source, theirs, port.inputs)
    if not all(np.ptp(y, axis=0).max() > 1e-2 * np.abs(y).max() for y in expected):
        raise ValueError("The source's output is not finite, or hardly depends on its input.")
    if not _distance(expected, _outputs(target, ours, port.inputs)) > 2 * port.tolerance:
        raise ValueError("The target is not finite, or would pass with its own weights.")

    example, views = draw(port.inputs, 0), (source.view(theirs), target.view(ours))
    target_args = None if source.arrange is target.arrange else target.arrange(*example)
    try:
        with warnings.catch_warnings(action="ignore", category=bridge.BridgeWarning):
            ported = bridge.port(*views, *source.arrange(*example), target_args=target_args)
    except bridge.PortError as error:
        cause = getattr(error.report.first_divergence, "kind", "")
        return Outcome(REFUSED, cause, str(error))
    except Exception as error:
        return Outcome(CRASHES, type(error).__name__, traceback.format_exc())

    distance = _distance(expected, _outputs(target, ported.model.unwrap(), port.inputs))
    return Outcome(
        PORTS if distance <= port.tolerance else WRONG,
        _kinds(ported.report.warnings),
        "\n".join([f"The native outputs are {distance:.1e} apart.", *ported.report.warnings]),
    )
