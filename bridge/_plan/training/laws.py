"""How a field of an optimizer's state changes when its weights are shifted or scaled.

It is found by running the optimizer. Where only states are given, what their classes leave
certain is used instead.
"""

from __future__ import annotations

import dataclasses
import functools
import math
from typing import Protocol

import jax.numpy as jnp
import numpy as np

from bridge._core.leaves import is_abstract, is_traced, to_host
from bridge._plan.training.pairing import Part
from bridge._plan.training.probe import Probe, Run, is_near
from bridge._plan.training.trees import Words

# Epsilons and weight decay bend a law by less than this. The next law is 40% away.
_BENT = 0.05
_POWERS = [n / 2 for n in range(-8, 9)]


@dataclasses.dataclass(frozen=True)
class Scaling:
    """With the weights times `s`, the field is `floor + (field - floor) * s**power`."""

    power: float
    floor: float = 0.0


class Laws(Protocol):
    """Each answer is about a field and one of the target's parameters. `None` is unknown."""

    assumed: set[str]  # The fields of which an answer is likely, but not certain.

    def holds_weights(self, part: Part, name: str) -> bool | None:
        """True if it is a copy of the weights, false if it does not depend on their offset."""

    def scaling(self, part: Part, name: str) -> Scaling | None: ...

    def sign(self, part: Part, name: str) -> int | None:
        """What it is multiplied by when the weights are negated."""

    def start(self, part: Part, name: str) -> float | None:
        """Its value before the first step, if that is one number."""


def _leaf(run: Run, keys: Words, name: str) -> np.ndarray:
    leaves = run.fields.get(keys, {}).get(name, {})
    return np.concatenate([np.zeros(0), *(leaf.ravel() for leaf in leaves.values())])


class Observed:
    """One parameter is changed at a time, so that a norm over all of them stays as it was."""

    def __init__(self, probe: Probe) -> None:
        self._probe = probe
        self.assumed: set[str] = set()
        self._tried: dict[tuple[Words, int], str] = {}
        self._shifted = functools.cache(lambda n: probe.edited({n: lambda w, g: (w + 1, g)}))
        self._halved = functools.cache(lambda n: probe.edited({n: lambda w, g: (w / 2, g * 2)}))
        self._negated = functools.cache(lambda n: probe.edited({n: lambda w, g: (-w, -g)}))

    def _stand_in(self, part: Part, name: str) -> str:
        """One run serves all of a field's parameters of one rank."""
        return self._tried.setdefault((part.keys, len(self._probe.shapes[name])), name)

    def holds_weights(self, part: Part, name: str) -> bool | None:
        name = self._stand_in(part, name)
        before, after = (
            _leaf(r, part.keys, name) for r in (self._probe.plain, self._shifted(name))
        )
        if not before.size:
            return None
        if is_near(after - before, np.ones_like(before), _BENT):
            return True
        return False if is_near(after, before, 1e-3) else None

    def scaling(self, part: Part, name: str) -> Scaling | None:
        name = self._stand_in(part, name)
        before, after = (_leaf(r, part.keys, name) for r in (self._probe.plain, self._halved(name)))
        floors = [0.0]
        if start := self.start(part, name):
            # Adagrad adds to its first value, which stays. RMSProp's fades, and is no floor.
            idle = self._probe.edited({name: lambda w, g: (w, g * 0)})
            if (_leaf(idle, part.keys, name) == start).all() and (before != start).any():
                floors = [start, 0.0]
        for floor in floors:
            for power in _POWERS if before.any() else ():
                if is_near((before - floor) / 2**power, after - floor, _BENT):
                    return Scaling(power, floor)
        return None

    def sign(self, part: Part, name: str) -> int | None:
        name = self._stand_in(part, name)
        before, after = (
            _leaf(r, part.keys, name) for r in (self._probe.plain, self._negated(name))
        )
        return next((sign for sign in (1, -1) if is_near(sign * before, after, _BENT)), None)

    def start(self, part: Part, name: str) -> float | None:
        values = np.unique(_leaf(self._probe.fresh, part.keys, name))
        return float(values[0]) if len(values) == 1 else None


# Tests hold these three tables to what Optax's optimizers do.
_WEIGHTS = {
    ("COCOBState", "init_particles"),
    ("DoGState", "init_params"),
    ("DoWGState", "init_params"),
    ("MadgradState", "x0"),
    ("MechanicState", "x0"),
    ("ProdigyState", "params0"),
    ("SAMState", "cache"),
    ("ScaleByDistanceOverGradientsState", "init_params"),
    ("ScaleByLBFGSState", "params"),
    ("ScheduleFreeState", "z"),
}
_NOT_FROM_ZERO = {
    ("COCOBState", "scale"),
    ("ScaleByDistanceOverGradientsState", "max_dist"),
    ("ScaleByRpropState", "step_sizes"),
    ("ScaleByRssState", "sum_of_squares"),
}
# The power of its input that a field of this name sums, in Adam, RMSProp, Adagrad and SGD.
_USUAL = {
    **dict.fromkeys(("mu", "m", "trace", "acc_grads"), 1),
    **dict.fromkeys(("nu", "v", "nu_max", "sum_of_squares"), 2),
}
_NORMALISED = {"ScaleByNovogradState", "ScaleBySM3State", "SophiaState"}
_SAMPLE = 4096


class Declared:
    """What the states alone say."""

    def __init__(self) -> None:
        self.assumed: set[str] = set()
        self._starts_uneven = functools.cache(_starts_uneven)
        self._sums_gradients = functools.cache(_sums_gradients)

    def _is_usual(self, part: Part) -> bool:
        if part.node.key in _USUAL:
            self.assumed.add(part.name)
        return part.node.key in _USUAL

    def holds_weights(self, part: Part, name: str) -> bool | None:
        if (part.owner, part.node.key) in _WEIGHTS or self._starts_uneven(part):
            return True
        if part.owner == "EmaState":  # Of the updates, or of the weights.
            return None
        return False if part.owner or self._is_usual(part) else None

    def scaling(self, part: Part, name: str) -> Scaling | None:
        if not (self._sums_gradients(part) and self._is_usual(part)):
            return None
        if part.owner != "ScaleByRssState":
            return Scaling(-_USUAL[part.node.key])
        # Adagrad adds to its first value, which only a fresh state shows.
        fresh = (part.ours or {}).get(name, {}).get(())
        if fresh is None or is_abstract(fresh.value):
            return None
        return Scaling(-2, float(jnp.min(fresh.value)))

    def sign(self, part: Part, name: str) -> int | None:
        return (-1) ** _USUAL[part.node.key] if self._is_usual(part) else None

    def start(self, part: Part, name: str) -> float | None:
        if (part.owner, part.node.key) in _NOT_FROM_ZERO:
            return None
        return 0.0 if part.owner or self._is_usual(part) else None


def _starts_uneven(part: Part) -> bool:
    """A fresh field that is not one number throughout is a copy of the weights."""
    leaves = [leaf.value for each in (part.ours or {}).values() for leaf in each.values()]
    real = (leaf for leaf in leaves if np.size(leaf) > 1 and not is_abstract(leaf))
    return any(jnp.min(leaf) != jnp.max(leaf) for leaf in real)


def _sums_gradients(part: Part) -> bool:
    """Whether nothing in the state suggests that the field sums something else."""
    if part.owner in _NORMALISED:
        return False
    *_, root = part, *part.above()
    for earlier in root.walk():
        if earlier is part.parent:
            break
        if earlier.theirs and not earlier.theirs.keys().isdisjoint(part.theirs or ()):
            return False  # Its input has been through another accumulator.
    chain = part.parent.parent if part.parent else None
    if chain and part.owner == "TraceState" and part.parent is not chain.children[0]:
        return False  # As in LARS.
    fields = part.beside()
    if part.owner in ("ScaleByAdamState", None) and {"mu", "nu"} <= fields.keys():
        return _is_like_adam(fields["mu"], fields["nu"])
    return True


def _is_like_adam(first: Part, second: Part) -> bool:
    """Adamax and ADOPT have Adam's class, but their `nu` is not the square of their `mu`."""
    samples = []
    for part in (first, second):
        leaves = [each[()].read() for _, each in sorted((part.theirs or {}).items())]
        if any(map(is_traced, leaves)):
            return False
        flat = (to_host(leaf.reshape(-1)[:: leaf.size // _SAMPLE + 1]) for leaf in leaves)
        samples.append(np.abs(np.concatenate(list(flat))).astype(float))
    mu, nu = samples
    if mu.shape != nu.shape or not nu.any():
        return not mu.any() and not nu.any()
    mu, nu = mu[(mu > 0) & (nu > 0)], nu[(mu > 0) & (nu > 0)]
    # Adamax keeps `mu` below about `nu`. Adam keeps it within a few times the root of `nu`.
    if not (mu > 2 * nu).any() or (mu > 20 * np.sqrt(nu)).any():
        return False
    x, y = np.log(nu) - np.log(nu).mean(), np.log(mu) - np.log(mu).mean()
    return math.isclose(x @ y, x @ x / 2, rel_tol=0, abs_tol=x @ x / 4)
