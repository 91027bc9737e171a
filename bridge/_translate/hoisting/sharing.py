"""Haiku gives weights of one name to all who ask, so a computed name may tie them."""

from __future__ import annotations

import ast
import itertools
from collections.abc import Mapping
from typing import NamedTuple

from bridge._translate.hoisting.program import Scope, Site
from bridge._translate.hoisting.sites import arguments
from bridge._translate.hoisting.syntax import (
    COMPREHENSIONS,
    last_name,
    literal,
    parameters,
    stored,
)

# They give one result for several values.
_FOLDING_OPERATORS = (ast.Mod, ast.FloorDiv, ast.Div, ast.BitAnd, ast.RShift)
_FOLDING_FUNCTIONS = ("min", "max", "abs", "round", "bool", "divmod", "floor", "ceil")


class _Reading(NamedTuple):
    """Of an expression: the loops or arguments that it depends on, and those that it tells."""

    read: frozenset[ast.AST] = frozenset()
    told: frozenset[ast.AST] = frozenset()


def _only(node: ast.AST) -> _Reading:
    return _Reading(frozenset({node}), frozenset({node}))


def _folds(scope: Scope, node: ast.AST) -> bool:
    if isinstance(node, ast.BinOp):
        is_format = any(isinstance(v, str) for v in [literal(node.left), *scope.values(node.left)])
        return isinstance(node.op, _FOLDING_OPERATORS) and not is_format
    if isinstance(node, ast.Call):
        return last_name(node) in _FOLDING_FUNCTIONS
    return isinstance(node, ast.Compare | ast.BoolOp)


def _reading(scope: Scope, node: ast.AST, names: Mapping[str, _Reading]) -> _Reading:
    if isinstance(node, ast.Name):
        if node.id in names or node.id not in scope.assigned:
            return names.get(node.id, _Reading())
        names = {**names, node.id: _Reading()}
        parts = choices = [_reading(scope, value, names) for value in scope.assigned[node.id]]
    else:
        parts = [_reading(scope, child, names) for child in ast.iter_child_nodes(node)]
        choices = parts[1:] if isinstance(node, ast.IfExp) else []
    read = frozenset().union(*(part.read for part in parts))
    if choices:
        return _Reading(read, frozenset.intersection(*(choice.told for choice in choices)))
    if _folds(scope, node):
        return _Reading(read)
    return _Reading(read, frozenset().union(*(part.told for part in parts)))


def _counters(site: Site) -> dict[str, _Reading]:
    """The names that change with each turn of a loop around the site."""
    found: dict[str, _Reading] = {}
    for outer in reversed(list(site.scope.ancestors(site.node))):
        for loop in outer.generators if isinstance(outer, COMPREHENSIONS) else [outer]:
            if isinstance(loop, ast.For | ast.While | ast.comprehension):
                targets = [] if isinstance(loop, ast.While) else [loop.target]
                targets += [n.target for n in ast.walk(loop) if isinstance(n, ast.AugAssign)]
                found |= {name: _only(loop) for target in targets for name in stored(target)}
    return found


def may_repeat(site: Site, name: ast.expr) -> bool:
    """Whether a parameter may have one name in two turns of a loop."""
    reading = _reading(site.scope, name, _counters(site))
    values = [(step.activation, value) for step, value in site.scope.samples(name)]
    return reading.read != reading.told or len(set(values)) < len(values)


def _layer_names(method: Scope) -> list[ast.expr]:
    named = (arguments(site).named for site in method.sites.values() if site.kind == "layer")
    return [given["name"] for given in named if "name" in given]


def _passed(site: Site) -> dict[str, _Reading]:
    counters = _counters(site)
    return {n: _reading(site.scope, value, counters) for n, value in arguments(site).named.items()}


def may_share(site: Site) -> bool:
    """Whether two calls of a method may ask for one layer, in a trace or in any configuration."""
    calls = (m for s in site.scope.sites.values() if s.units == site.units for m in s.made)
    runs = ((made.step.activation, made.activation) for made in calls)
    seen = [(caller, run.made[0].key) for caller, run in runs if run and run.made]
    seen = [pair for pair in seen if pair[1] is not None]
    if len(set(seen)) < len(seen):
        return True
    method = site.units[0].scopes[0]
    # Elsewhere, Haiku numbers a name that comes again.
    decorators = map(last_name, getattr(method.node, "decorator_list", ()))
    if not method.is_method or "transparent" in decorators:
        return False
    passed = _passed(site)
    readings = (_reading(method, name, passed) for name in _layer_names(method))
    return any(reading.read != reading.told for reading in readings)


def sharing_key(site: Site) -> list[ast.expr]:
    """The call's static arguments, if calls share all layers when those are equal, else none."""
    unit = site.units[0]
    method = unit.scopes[0]
    calls = [other for other in site.scope.sites.values() if other.units == site.units]
    static = [a for a in parameters(method.node) if a.arg not in {"self", *unit.moving}]
    names = [arg.arg for arg in static]
    if not method.is_method or any(inner.kind != "layer" for inner in method.sites.values()):
        return []
    if any(call.transforms or not arguments(call).named.keys() >= set(names) for call in calls):
        return []
    passed = _passed(site)
    changing = {arg for arg in static if passed[arg.arg].read}
    given = {arg.arg: _only(arg) for arg in static}
    if not all(changing <= _reading(method, name, given).told for name in _layer_names(method)):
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
