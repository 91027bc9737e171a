"""A Haiku method that names its layers by its arguments, and so may be asked for them twice."""

from __future__ import annotations

import ast
import itertools

from bridge._translate.hoisting.sites import arguments
from bridge._translate.hoisting.syntax import parameters
from bridge._translate.hoisting.units import Site


def sharing_key(site: Site) -> list[ast.expr]:
    """The call's static arguments, if calls share all layers when those are equal, else none."""
    unit = site.units[0]
    method = unit.scopes[0]
    calls = [other for other in site.scope.sites.values() if other.units == site.units]
    names = [a.arg for a in parameters(method.node) if a.arg not in {"self", *unit.moving}]
    if not method.is_method or any(inner.kind != "layer" for inner in method.sites.values()):
        return []
    if any(call.transforms or not arguments(call).named.keys() >= set(names) for call in calls):
        return []
    runs = [
        (
            made.step.activation,
            [run.steps[0].names.get(name) for name in names],
            {layer.key for layer in run.made if layer.activation is None} - {None},
        )
        for call in calls
        for made in call.made
        if (run := made.activation) is not None
    ]
    if not all(isinstance(value, int | str | None) for _, values, _ in runs for value in values):
        return []
    for (caller, values, layers), (other, theirs, made) in itertools.combinations(runs, 2):
        if caller is other and not (layers == made if values == theirs else not layers & made):
            return []
    return [arguments(site).named[name] for name in names]
