"""An Optax transformation's settings, measured at the run's step, against PyTorch's."""

from __future__ import annotations

import dataclasses
import math
from collections import defaultdict
from collections.abc import Iterator, Mapping
from typing import NamedTuple

import numpy as np

from bridge._core.errors import listing
from bridge._plan.training.probe import MOST_STEPS, Probe, observing
from bridge._plan.training.pytorch.filling import class_for
from bridge._plan.training.pytorch.reading import Held, Settings
from bridge._plan.training.routes import Route
from bridge._plan.training.trees import Words, tree_of

# Small enough that clipping stays idle: PyTorch does that outside its optimizer.
_GRADIENT = 1e-4
_SAME = 2e-3


class _Step(NamedTuple):
    """One element's update, and the state that it leaves, by the field's name."""

    update: float
    fields: dict[str, float]


@dataclasses.dataclass
class _Bench:
    probe: Probe
    counts: Mapping[Words, int]

    def steps(self, weight: float, *gradients: float) -> list[dict[str, _Step]]:
        """From empty moments. Each step is taken at the run's counts, and so at one rate."""
        probe, found = self.probe, []

        def filled(value: float) -> object:
            return probe.tree({name: np.full(shape, value) for name, shape in probe.shapes.items()})

        with observing():
            weights = filled(weight)
            state = probe.init(weights)
            for gradient in gradients:
                tree = tree_of(state)
                counts = {
                    leaf: leaf.value * 0 + self.counts[words]
                    for words, leaf in tree.leaves()
                    if words in self.counts
                }
                state = tree.rebuilt(counts)
                for _ in range(MOST_STEPS):
                    updates, state = probe.update(weights, filled(gradient), state)
                    gathering = (leaf for w, leaf in tree_of(state).leaves() if "mini_step" in w)
                    if not any(leaf.value for leaf in gathering):
                        break
                moved, fields = probe.values(updates), probe.fields(state)
                found.append({name: _first(name, moved[name], fields) for name in moved})
        return found


def _first(
    name: str, update: np.ndarray, fields: Mapping[Words, dict[str, dict[Words, np.ndarray]]]
) -> _Step:
    own = {keys[-1]: each[name][()] for keys, each in fields.items() if () in each.get(name, ())}
    return _Step(_mean(update), {key: _mean(value) for key, value in own.items()})


def _mean(value: np.ndarray) -> float:
    return float(np.real(value).astype(float).mean()) if value.size else math.nan


def differences(
    probe: Probe, counts: Mapping[Words, int], held: dict[str, Held], routes: dict[str, Route]
) -> Iterator[str]:
    bench = _Bench(probe, counts)
    plain, coasting = bench.steps(0, _GRADIENT, 0)
    (decaying,) = bench.steps(1, 0)
    faint = {size: bench.steps(0, size)[0] for size in {_faint(e.settings) for e in held.values()}}
    is_stepped = any(each.fields for each in held.values())
    found: dict[str, dict[str, None]] = defaultdict(dict)
    for name, route in routes.items():
        if name not in plain:
            continue
        for source in route.sources:
            if (each := held.get(source)) is None:
                if plain[name].update and not plain[name].fields:
                    found["it trains what PyTorch's does not hold"][name] = None
                continue
            if is_stepped and class_for(each) and not each.fields:
                continue  # Frozen in PyTorch, which is remarked on if it has a state here.
            steps = plain[name], decaying[name]
            if each.settings.b2 is None:
                causes = _of_sgd(each.settings, *steps, coasting[name])
            else:
                count = each.step or 0
                causes = _of_adam(each.settings, *steps, faint[_faint(each.settings)][name], count)
            for cause in causes:
                found[cause][name] = None
    for cause, names in found.items():
        yield f"The optimizer is not PyTorch's for {listing(names, 4)}: {cause}"


def _faint(settings: Settings) -> float:
    """A second gradient, near PyTorch's epsilon."""
    size = max(settings.eps, 1e-14)
    return size * 100 if 0.1 < size / _GRADIENT < 10 else size


def _compared(what: str, ours: float, theirs: float, margin: float | None = None) -> Iterator[str]:
    margin = _SAME * abs(theirs) if margin is None else margin
    if not abs(ours - theirs) <= margin:
        yield f"{what} is {ours:.4g}, and PyTorch's is {theirs:.4g}"


def _of_sgd(settings: Settings, plain: _Step, decaying: _Step, coasting: _Step) -> Iterator[str]:
    if not plain.update:
        yield from _compared("the learning rate at this step", 0, settings.lr)
        return
    trace = plain.fields.get("trace", _GRADIENT)
    if not math.isclose(trace, _GRADIENT, rel_tol=1e-2):
        yield "its trace sums something other than gradients, so the carried one does not fit it"
        return
    momentum = coasting.fields.get("trace", 0) / trace
    is_nesterov = coasting.update / plain.update < 0.9 * momentum
    boost = 1 + momentum if is_nesterov else 1
    rate = -plain.update / _GRADIENT / boost
    yield from _compared("the momentum", momentum, settings.b1, 0.05 * (1 - settings.b1))
    if momentum and is_nesterov != settings.is_nesterov:
        yield "only one of them has Nesterov's momentum"
    yield from _compared("the learning rate at this step", rate, settings.lr)
    total = -decaying.update / rate
    coupled = decaying.fields.get("trace", total)
    yield from _of_decay(settings, coupled, 0 if coupled else total)


def _of_adam(
    settings: Settings, plain: _Step, decaying: _Step, faint: _Step, count: int
) -> Iterator[str]:
    if not {"mu", "nu"} <= plain.fields.keys():
        return
    sizes = _GRADIENT, _faint(settings)
    theirs = settings.b1, settings.b2 or 0.0
    ours = [1 - plain.fields["mu"] / _GRADIENT, 1 - plain.fields["nu"] / _GRADIENT**2]
    for i in range(2):
        # The moments may be stored in 16 bits.
        causes = list(_compared(f"b{i + 1}", ours[i], theirs[i], 0.01 * (1 - theirs[i])))
        yield from causes
        ours[i] = ours[i] if causes else theirs[i]
    if not all(0 <= each < 1 for each in ours):
        return
    if not (plain.update and faint.update):
        yield from _compared("the learning rate at this step", 0, settings.lr)
        return
    # An update is -rate * mean * g / (root * g + eps), so two sizes of g give the rate and eps.
    mean, square = ((1 - each) / (1 - each ** (count + 1)) for each in ours)
    a, b = (-mean * g / step.update for g, step in zip(sizes, (plain, faint), strict=True))
    rate = math.sqrt(square) * (sizes[0] - sizes[1]) / (a - b) if a != b else math.inf
    eps = b * rate - math.sqrt(square) * sizes[1]
    yield from _compared("the learning rate at this step", rate, settings.lr)
    yield from _compared("eps", eps, settings.eps, 0.02 * max(settings.eps, sizes[1] / 100))
    coupled = decaying.fields["mu"] / (1 - ours[0])
    yield from _of_decay(settings, coupled, 0 if coupled else -decaying.update / rate)


def _of_decay(settings: Settings, coupled: float, decoupled: float) -> Iterator[str]:
    yield from _compared(
        "weight decay", coupled + decoupled, settings.weight_decay, 0.01 * settings.weight_decay
    )
    if settings.weight_decay and (coupled if settings.is_decoupled else decoupled):
        kinds = ["added to the gradient", "decoupled, as in AdamW"]
        if settings.is_decoupled is not None:
            ours, theirs = kinds if coupled else reversed(kinds)
            yield f"weight decay is {ours}, and PyTorch's is {theirs}"
