"""Porting a model of which evaluation reads only a part.

`port` pairs arrays by what they do to the output. A head that only training runs, or a running
average that only training reads, has nothing to be paired by. A translation keeps the author's
names, though, so here those decide. Training is verified afterwards.
"""

from __future__ import annotations

import difflib
import re

from bridge._core.inside import arrays_of, structure_of
from bridge._core.leaves import is_abstract
from bridge._core.model import Model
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


def ported_with_unread(old: Model, new: Model, example: Example) -> Ported:
    try:
        ported = port(old, new, *example.args, kwargs=example.kwargs)
    except PortError as error:
        if error.report.witness is not None or not (pairs := _pairs(old, new, error.plan)):
            raise
        try:
            return port(old, new, *example.args, kwargs=example.kwargs, hints=pairs)
        except PortError:
            raise error from None
    if not (pairs := _pairs(old, new, ported.plan)):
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
    report.notes.append(f"Only training reads these, which are filled by name: {', '.join(pairs)}.")
    return Ported(Model(structure_of(new), fill(plan, old, new)), plan, report)


def _pairs(old: Model, new: Model, plan: Plan) -> dict[str, str]:
    """For each array that the plan leaves out, the one unused old array that is most like it."""
    used = {path for steps in entries_of(plan).steps.values() for path in recipes.sources_of(steps)}
    theirs = {path: slot for path, slot in slots(old).items() if path not in used}
    ours = {
        p: s
        for p, s in slots(new).items()
        if p not in entries_of(plan).steps and s.collection != "rngs"
    }
    pairs = {}
    for path, slot in ours.items():
        scores = {
            origin: difflib.SequenceMatcher(None, _words(origin), _words(path)).ratio()
            for origin, other in theirs.items()
            if (other.shape, other.dtype) == (slot.shape, slot.dtype)
            if (other.collection == "params") == (slot.collection == "params")
            if _words(origin)[-1] == _words(path)[-1]
        }
        best = sorted(scores, key=scores.__getitem__, reverse=True)
        if best and (len(best) == 1 or scores[best[0]] > scores[best[1]]):
            pairs[path] = best[0]
    origins = list(pairs.values())
    return {path: origin for path, origin in pairs.items() if origins.count(origin) == 1}


def _words(path: str) -> list[str]:
    return [_OLD_WORDS.get(word, word) for word in re.findall(r"[a-z]+|\d+", path.lower())] or [""]
