"""How far apart rounding leaves two equal models, which depth and conditioning magnify."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterator, Mapping, Sequence

import numpy as np

from bridge._check import masks
from bridge._check.judge import Trial, Values, jitter, judge_models, own_rounding
from bridge._check.pair import Pair, cuts_at_outputs
from bridge._check.subject import Subject
from bridge._check.weights import Point, own_weights
from bridge._core.types import Leaf
from bridge._graph.evaluate import Array, stored
from bridge._graph.outputs import Pairing, error_between, errors_between
from bridge._graph.statistics import settled

Arrays = tuple[Sequence[Leaf], Sequence[Leaf]]  # The source's and the target's, in their own order.

# Real rounding may move an output by this many times what simulated rounding did.
_NOISE_MARGIN = 6
_KNOWN_MARGIN = 1.5
# Where a fill or an excluded position changes an output by more, it is not compared.
_KNOWN_TO_DIFFER = 0.1
_SAMPLES = 2


class Simulation:
    """Both graphs on real weights and one input, with masks' fills as they are written."""

    def __init__(
        self,
        subject: Subject,
        outputs: Sequence[Pairing],
        arrays: Arrays,
        inputs: Mapping[int, Array],
    ) -> None:
        theirs, ours = (
            dict(zip(function.model.paths(), settled(function.model, side), strict=True))
            for function, side in zip(subject.functions, arrays, strict=True)
        )
        self.subject = dataclasses.replace(
            subject, arrays=(theirs, ours), plan=None, with_state=False
        )
        self.point = Point(inputs, own_weights(self.subject))
        pair = Pair(self.subject, subject.graphs, subject.domains)
        fills = {
            node: stored(node.params["value"])
            for node in (*pair.nodes[0], *pair.nodes[1])
            if node.params.get("role") == "fill"
        }
        self._trial = Trial(pair, cuts_at_outputs(pair, outputs), pair.nodes, self.point, fills)
        self._exact = self._trial.read(self._trial.start())

    def differs(self, tolerance: float) -> bool:
        """Whether the graphs differ here by more than a warning covers, rounding apart."""
        if all(error_between(ours, theirs) <= tolerance for theirs, ours in self._exact):
            return False
        pair = self._trial.pair
        verdict = judge_models(pair, self._trial.cuts, self.point, is_extreme=True)
        return verdict.error > tolerance and not masks.is_excluded(pair, verdict)

    def allowances(self, found: Values, is_warned_of: bool) -> Iterator[tuple[float, float]]:
        """The error in what the models gave, and how much is explained, after each simulated run.

        If a difference of degree `is_warned_of`, its effect is explained too.
        """
        known = [errors_between(b, a if is_warned_of else b) for a, b in self._exact]
        moved = [np.zeros_like(each) for each in known]
        for seed in range(_SAMPLES):
            noisy = self._trial.read(self._trial.start(disturb=jitter(own_rounding, seed)))
            error = allowance = 0.0
            for i, (theirs, ours) in enumerate(found):
                for exact, rounded in zip(self._exact[i], noisy[i], strict=True):
                    moved[i] = np.maximum(moved[i], errors_between(rounded, exact))
                counts = (known[i] < _KNOWN_TO_DIFFER) & np.isfinite(moved[i])
                explained = _KNOWN_MARGIN * known[i] + _NOISE_MARGIN * moved[i]
                error = max(error, float(errors_between(ours, theirs).max(initial=0, where=counts)))
                allowance = max(allowance, float(explained.max(initial=0, where=counts)))
            yield error, allowance
