"""Porting a model of which evaluation reads only a part.

`port` pairs arrays by what they do to the output. A head that only training runs, or a running
average that only training reads, has nothing to be paired by. A translation keeps the author's
order of calls and names, though, so here those decide. Training is verified afterwards.
"""

from __future__ import annotations

import contextlib
import difflib
import functools
import re
from collections.abc import Hashable, Iterator

import jax
from jax.extend.core import Var

from bridge._core.foreign import with_arrays
from bridge._core.inside import arrays_of, structure_of, switched
from bridge._core.leaves import is_abstract
from bridge._core.model import Model
from bridge._graph.function import Function, Inputs
from bridge._plan import steps as recipes
from bridge._plan.entries import slots
from bridge._plan.plan import Plan, entries_of
from bridge._port.filling import planned_arrays, planned_shapes
from bridge._port.port import port
from bridge._port.result import Ported, PortError
from bridge._translate.draft import Example

_OLD_WORDS = {
    "w": "kernel",
    "b": "bias",
    "offset": "bias",
    "dense": "linear",
    "embeddings": "embedding",
}


def plan_by_names(old: Model, new: Model) -> Plan | None:
    """A PyTorch model's attributes keep their names, which saves the search."""
    if old.backend != "torch":
        return None
    from bridge._translate.pytorch.counterparts import named_plan

    return named_plan(old, new)


def ported_with_unread(old: Model, new: Model, example: Example) -> Ported:
    if (named := plan_by_names(old, new)) is not None:
        with contextlib.suppress(PortError):
            return port(old, new, *example.args, kwargs=example.kwargs, plan=named)
    try:
        ported = port(old, new, *example.args, kwargs=example.kwargs)
    except PortError as error:
        if error.report.witness is None:
            for hints in filter(None, _hints(old, new, error.plan, example)):
                with contextlib.suppress(PortError):
                    return port(old, new, *example.args, kwargs=example.kwargs, hints=hints)
        raise
    if not (pairs := _pairs(old, new, ported.plan, example)):
        return ported
    plan, ours = ported.plan, slots(new)
    steps = entries_of(plan).steps | {
        path: [{"op": "source", "path": origin}] for path, origin in pairs.items()
    }
    plan = Plan(
        entries_of(plan).sources,
        {path: ours[path] for path in steps},
        steps,
        entries_of(plan).requirements,
    )
    fill = planned_shapes if any(map(is_abstract, arrays_of(old))) else planned_arrays
    report = ported.report
    report.warnings[:] = [
        w
        for w in report.warnings
        if not any(path in w for path in pairs) or "has no counterpart" not in w
    ]
    report.notes.append(
        f"Evaluation does not depend on {', '.join(pairs)}, so order and names paired those."
    )
    return Ported(Model(structure_of(new), fill(plan, old, new)), plan, report)


def _hints(old: Model, new: Model, plan: Plan, example: Example) -> Iterator[dict[str, str]]:
    yield _pairs(old, new, plan, example)
    yield _pairs(old, new, None, example)  # The search may also have placed some by a guess.


def _pairs(old: Model, new: Model, plan: Plan | None, example: Example) -> dict[str, str]:
    """For each array that the plan leaves out, the one unused old array that is most like it."""
    filled = entries_of(plan).steps if plan is not None else {}
    used = {path for steps in filled.values() for path in recipes.sources_of(steps)}
    theirs = {path: slot for path, slot in slots(old).items() if path not in used}
    ours = {p: s for p, s in slots(new).items() if p not in filled and s.collection != "rngs"}
    kinds: dict[Hashable, tuple[list[str], list[str]]] = {}
    for side, found in enumerate((theirs, ours)):
        for path, slot in found.items():
            kind = slot.shape, slot.dtype, slot.collection == "params", _words(path)[-1]
            kinds.setdefault(kind, ([], []))[side].append(path)
    first_reads = functools.cache(lambda side: _first_reads((old, new)[side], example))
    pairs: dict[str, str] = {}
    for alike in kinds.values():
        if len(alike[0]) == len(alike[1]) > 1:
            origins, paths = (_in_order(alike[side], first_reads(side)) for side in (0, 1))
            if origins and paths:
                pairs.update(zip(paths, origins, strict=True))
                continue
        pairs |= _by_name(*alike)
    return pairs


def _first_reads(model: Model, example: Example) -> dict[str, int]:
    """For each array that a training step reads, even in vain, when it first does."""
    inputs = Inputs(*with_arrays((example.args, example.kwargs)))
    function = Function(switched(model, "train"), inputs, jax.random.key(0))
    jaxpr = jax.make_jaxpr(function)(list(arrays_of(model)), inputs.arrays(), function.key).jaxpr
    paths = dict(zip(jaxpr.invars, model.paths(), strict=False))
    found: dict[str, int] = {}
    for time, equation in enumerate(jaxpr.eqns):
        for variable in equation.invars:
            if isinstance(variable, Var) and variable in paths:
                found.setdefault(paths[variable], time)
    return found


def _in_order(paths: list[str], times: dict[str, int]) -> list[str]:
    """Nothing, unless each is read at a time of its own."""
    by_time = {times[path]: path for path in paths if path in times}
    return [by_time[time] for time in sorted(by_time)] if len(by_time) == len(paths) else []


def _by_name(origins: list[str], paths: list[str]) -> dict[str, str]:
    pairs = {}
    for path in paths:
        scores = {
            origin: difflib.SequenceMatcher(None, _words(origin), _words(path)).ratio()
            for origin in origins
        }
        best = sorted(scores, key=scores.__getitem__, reverse=True)
        if best and (len(best) == 1 or scores[best[0]] > scores[best[1]]):
            pairs[path] = best[0]
    chosen = list(pairs.values())
    return {path: origin for path, origin in pairs.items() if chosen.count(origin) == 1}


def _words(path: str) -> list[str]:
    return [_OLD_WORDS.get(word, word) for word in re.findall(r"[a-z]+|\d+", path.lower())] or [""]
