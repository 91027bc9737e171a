"""Moving averages: setting the counters and running sums that only training reads."""

from __future__ import annotations

from bridge._core.inside import has_unbiased_variance
from bridge._core.leaves import is_abstract, shape_of, to_host
from bridge._core.model import Model
from bridge._core.types import Shape
from bridge._graph.statistics import SETTLED, aligned, statistics_of
from bridge._plan import steps as recipes
from bridge._plan.steps import Steps


def _source(path: str | None) -> Steps:
    return [{"op": "source", "path": path}]


def _corrected(
    op: str, steps: Steps, counter: Steps, shapes: tuple[Shape, Shape], momentum: float
) -> Steps:
    if shapes[0]:  # A stack has a counter for each layer.
        counter = [*counter, {"op": "reshape", "shape": aligned(*shapes)}]
    return [{"op": op, "momentum": float(momentum), "inputs": [steps, counter]}]


def _substituted(steps: Steps, replacements: dict[str, Steps]) -> Steps:
    first = steps[0]
    if "inputs" in first:
        return [
            {**first, "inputs": [_substituted(inner, replacements) for inner in first["inputs"]]},
            *steps[1:],
        ]
    return [*replacements.get(first.get("path", ""), [first]), *steps[1:]]


def complete(recipes_by_path: dict[str, Steps], source: Model, target: Model) -> list[str]:
    """Extend recipes that were found for settled averages to averages as stored. Returns notes."""
    theirs, raw, notes = statistics_of(source), dict(recipes_by_path), []
    averages = {
        name: _corrected(
            "debias",
            _source(name),
            _source(s.counter),
            (shape_of(source[s.counter].value), shape_of(source[name].value)),
            s.momentum,
        )
        for name, s in theirs.items()
        if s.momentum is not None and s.counter is not None
    }
    recipes_by_path.update({name: _substituted(steps, averages) for name, steps in raw.items()})
    carried = set()
    for name, ours in statistics_of(target).items():
        if name not in raw:
            continue
        origins = recipes.sources_of(raw[name])
        twin = theirs.get(origins[0]) if len(origins) == 1 else None
        for field, constant in (("first_time", 0), ("counter", SETTLED)):
            path, their_path = getattr(ours, field), getattr(twin, field, None)
            if path is not None:
                shape = shape_of(target[path].value)
                copied = their_path is not None and shape_of(source[their_path].value) == shape
                recipes_by_path[path] = (
                    _source(their_path)
                    if copied
                    else [{"op": "full", "shape": list(shape), "value": constant}]
                )
        if ours.first_time is not None:
            notes.append(
                "The target normalises with its running statistics in training too, so it can "
                "equal a model that uses batch statistics in eval only."
            )
        if ours.counter is None or ours.hidden is None:
            continue
        counter = recipes_by_path[ours.counter]
        if twin is None or counter[0]["op"] == "full":
            recipes_by_path[ours.hidden] = recipes_by_path[name]
            continue
        carried.add(twin.value)
        if ours.momentum is None or ours.momentum == twin.momentum:
            recipes_by_path[ours.hidden] = _substituted(
                raw[name], {twin.value: _source(twin.hidden)}
            )
        else:  # From the average, so that eval is right even if the two momenta differ.
            shapes = shape_of(target[ours.counter].value), shape_of(target[name].value)
            recipes_by_path[name] = _corrected(
                "rebias", recipes_by_path[name], counter, shapes, ours.momentum
            )
    counts = (source[s.counter].value for n, s in theirs.items() if s.counter and n not in carried)
    if any(is_abstract(count) or to_host(count).min() < 1000 for count in counts):
        notes.append(
            "The source corrects its running statistics for the few updates that they have had, "
            "and the target does not. They are equal now, and drift apart a little in further "
            "training."
        )
    is_carried = any(target[name].collection == "batch_stats" for name in raw)
    if is_carried and has_unbiased_variance(source) != has_unbiased_variance(target):
        notes.append(
            "In training, PyTorch updates a running variance with the unbiased estimate, n / (n - "
            "1) times what the other model uses for n values. The statistics are equal now, and "
            "drift apart by up to that factor in further training."
        )
    return list(dict.fromkeys(notes))
