"""Which values are known only when the model is called, and how those reach each layer.

Linen makes its layers in each call, so it may hand a constructor `train`, or a mask. In NNX the
call of the layer has to carry that value.
"""

from __future__ import annotations

import ast
import functools
from collections.abc import Iterable

from bridge._core.modes import MODE_FLAGS
from bridge._translate.edits import reads
from bridge._translate.hoisting.facts import holds_arrays
from bridge._translate.hoisting.program import Program, Scope, Site, Unit
from bridge._translate.hoisting.sites import arguments, survey, targets, used_sites
from bridge._translate.hoisting.syntax import (
    COMPREHENSIONS,
    Function,
    is_name,
    last_name,
    mutated,
    own_attribute,
    parameters,
    stored,
    targets_of,
)
from bridge._translate.hoisting.units import fields_of

MEASURES = ("shape", "ndim", "dtype", "size")


def is_measure(node: ast.AST) -> bool:
    """Whether it asks an array, or a list of them, for its size or type."""
    if isinstance(node, ast.Call):
        return last_name(node) in ("len", "shape", "ndim") and len(node.args) == 1
    return isinstance(node, ast.Attribute) and node.attr in MEASURES and not own_attribute(node)


def mode_fields(unit: Unit | None) -> set[str]:
    return {name for name in fields_of(unit) if name in MODE_FLAGS} if unit else set()


def is_dynamic(scope: Scope, node: ast.AST, or_modal: bool = False) -> bool:
    """Whether a value depends on the call. A mode that is kept as a field counts if `or_modal`."""
    if isinstance(node, ast.Name):
        home = scope.home_of(node.id)
        if home is None or (home is not scope and scope.role == "layer"):
            return scope.role == "layer" and scope.unit is not None and node.id in scope.unit.moving
        return node.id in home.dynamic or (or_modal and node.id in home.modal)
    if is_measure(node):
        return False
    if (name := own_attribute(node)) is not None:
        owners = list(scope.owner.lineage()) if scope.owner else []
        if any(name in unit.moving for unit in owners) or name == "variables":
            return True
        if or_modal and name in mode_fields(scope.owner):
            return True
        sites = (s.sites.get(value) for s, value in scope.assignments(node))
        return any(site is not None and site.kind != "layer" for site in sites)
    if isinstance(node, Function):
        inner = scope.program.scopes[node]
        is_dropped = inner.role in ("factory", "layer")
        free = (ast.Name(name) for name in reads(node) - inner.locals)
        return not is_dropped and any(is_dynamic(scope, name, or_modal) for name in free)
    if node in scope.sites:
        return scope.sites[node].kind not in ("layer", "reference")
    if isinstance(node, ast.Call):
        if scope.kind_of(node) in ("key", "context") or used_sites(scope, node.func, node):
            return True
        if is_factory_partial(scope, node):
            return False
    return any(is_dynamic(scope, child, or_modal) for child in ast.iter_child_nodes(node))


def is_sized(scope: Scope, node: ast.AST, seen: set[ast.AST] | None = None) -> bool:
    """Whether a value comes from an array's batch size or length, which a call may change."""
    seen = set() if seen is None else seen
    if node in seen or node in scope.sites:
        return False
    seen.add(node)
    if isinstance(node, ast.Subscript) and is_measure(node.value):
        return ast.unparse(node.slice) != "-1" and is_sized(scope, node.value, seen)
    if is_measure(node):
        return last_name(node) in ("shape", "size") and any(
            is_dynamic(scope, n) for n in ast.iter_child_nodes(node)
        )
    if isinstance(node, ast.Name) and (home := scope.home_of(node.id)) is not None:
        if is_dynamic(scope, node):  # It goes with the call as it is.
            return False
        for statement in (
            n for n in home.nodes if isinstance(n, ast.Assign) and node.id in stored(n)
        ):
            names = stored(statement.targets[0])
            is_width = len(names) > 1 and is_measure(statement.value) and names[-1] == node.id
            if not is_width and is_sized(home, statement.value, seen):
                return True
        return False
    return any(is_sized(scope, child, seen) for child in ast.iter_child_nodes(node))


def is_factory_partial(scope: Scope, node: ast.AST) -> bool:
    if not (isinstance(node, ast.Call) and scope.resolve(node.func) is functools.partial):
        return False
    functions = [getattr(value, "func", None) for value in scope.values(node)]
    found = targets(scope, node) or functions
    is_class = scope.program.dialect.is_module_class
    return any(is_class(t) or getattr(t, "role", "") == "factory" for t in found)


def free_names(scope: Scope) -> list[str]:
    """What a function that becomes a class reads from around it: local names, and `self.names`."""
    names: dict[str, None] = {}
    for node in (inner for statement in scope.body for inner in ast.walk(statement)):
        if isinstance(node, ast.Name) and node.id != "self" and node.id not in scope.locals:
            is_closed = node.id in closed_over(scope)
            if scope.home_of(node.id) is None and not is_closed:
                continue
            inner = [t for t in targets(scope, node) if getattr(t, "role", "") == "layer"]
            for other in inner:
                if isinstance(other, Scope) and other is not scope and other.parent is not None:
                    names.update(dict.fromkeys(free_names(other)))
            if not inner:
                names[node.id] = None
        elif (name := own_attribute(node)) and scope.owner is not None:
            method = scope.owner.method(name)
            if method is not None and method.role == "layer" and method is not scope:
                names.update(dict.fromkeys(free_names(method)))
            elif method is not scope and not scope.program.dialect.kind_of(None, name):
                names[f"self.{name}"] = None
    return list(names)


def closed_over(scope: Scope) -> list[str]:
    """The settings that a top function of the model took from the function that defined it."""
    if scope.node is not scope.program.entry:
        return []
    closure = getattr(scope.definition.namespace, "maps", [{}])[0]
    return [
        name
        for name, value in closure.items()
        if not callable(value) and type(value).__name__ != "module"
    ]


def settle(program: Program) -> None:
    """Repeat until nothing more proves to be dynamic."""

    def size() -> int:
        scopes, units = program.scopes.values(), program.units.values()
        return len(program.scopes) + sum(
            [len(s.dynamic) + len(s.modal) + sum(map(len, s.carried.values())) for s in scopes]
            + [len(u.moving) + sum(map(len, u.carried.values())) for u in units]
        )

    before = -1
    while before != (before := size()):
        for scope in list(program.scopes.values()):
            survey(scope)
        for scope in list(program.scopes.values()):
            if scope.role != "plain" or scope.parent is not None:
                _taint(scope)
            for site in scope.sites.values():
                _pass_on(site)


def _taint(scope: Scope) -> None:
    names = [arg.arg for arg in parameters(scope.node) if arg.arg != "self"]
    if scope.role == "layer" and scope.unit is not None:
        for activation in scope.activations:
            given = activation.steps[0].names
            scope.unit.moving |= {n for n in names if holds_arrays(given.get(n)) or n in MODE_FLAGS}
        scope.dynamic |= scope.unit.moving.intersection(names)
    elif scope.role in ("method", "plain"):
        scope.dynamic.update(names)
    for node in scope.nodes:
        for found, or_modal in ((scope.dynamic, False), (scope.modal, True)):
            found.update(_tainted_by(scope, node, or_modal))
        for target in targets_of(node):
            if flags := carried_by(scope, vars(node)["value"]):
                scope.carried.setdefault(ast.unparse(target), {}).update(flags)


def _tainted_by(scope: Scope, node: ast.AST, or_modal: bool) -> Iterable[str]:
    if isinstance(node, ast.For | ast.comprehension):
        return _tainted_targets(scope, node.target, node.iter, or_modal)
    if isinstance(node, ast.FunctionDef):
        return [node.name] if is_dynamic(scope, node, or_modal) else []
    if isinstance(node, ast.Expr) and is_dynamic(scope, node.value, or_modal):
        call = node.value
        given = call.args if isinstance(call, ast.Call) else []
        is_filled = any(is_dynamic(scope, argument, or_modal) for argument in given)
        return mutated(node) - {"self"} if is_filled else []
    if isinstance(node, ast.NamedExpr) and is_dynamic(scope, node.value, or_modal):
        return [node.target.id]
    names = []
    for target in targets_of(node):
        if is_dynamic(scope, vars(node)["value"], or_modal):
            names += [*stored(target), *mutated(target) - {"self"}]
        elif vars(node)["value"] not in scope.sites:
            tests = [n.test for n in scope.ancestors(node) if isinstance(n, ast.If)]
            if any(is_dynamic(scope, test, or_modal) for test in tests):
                names += [n for n in stored(target) if len(scope.assigned.get(n, ())) > 1]
    return names


def _tainted_targets(scope: Scope, target: ast.expr, items: ast.expr, or_modal: bool) -> list[str]:
    if isinstance(items, ast.Call) and isinstance(target, ast.Tuple):
        if is_name(items.func, "enumerate") and len(target.elts) == 2:
            return _tainted_targets(scope, target.elts[1], items.args[0], or_modal)
        if is_name(items.func, "zip") and len(target.elts) == len(items.args):
            pairs = zip(target.elts, items.args, strict=True)
            return [name for t, i in pairs for name in _tainted_targets(scope, t, i, or_modal)]
    return stored(target) if is_dynamic(scope, items, or_modal) else []


def carried_by(scope: Scope, node: ast.AST) -> dict[str, ast.expr | str]:
    """The flags that a factory was given, and that its layers must now get when they are called."""
    if isinstance(node, ast.Name):
        home = scope.home_of(node.id)
        if scope.role == "layer" and scope.unit is not None and node.id in scope.unit.carried:
            return {flag: flag for flag in sorted(scope.unit.carried[node.id])}
        named = [
            c for c in (home.children if home else ()) if getattr(c.node, "name", "") == node.id
        ]
        found = dict(home.carried.get(node.id, {})) if home else {}
        return found | (carried_by(scope, named[0].node) if named else {})
    if (name := own_attribute(node)) and scope.owner is not None:
        return {f: f for unit in scope.owner.lineage() for f in sorted(unit.carried.get(name, ()))}
    if isinstance(node, Function) and scope.program.scopes[node].role == "factory":
        sites = scope.program.scopes[node].sites.values()
        return {flag: value for site in sites for flag, value in site.passed.items()}
    if isinstance(node, ast.IfExp):
        return carried_by(scope, node.body) | carried_by(scope, node.orelse)
    if isinstance(node, ast.Call) and scope.kind_of(node) and node.args:
        return carried_by(scope, node.args[0])
    if not (isinstance(node, ast.Call) and is_factory_partial(scope, node)):
        return {}
    flags = carried_by(scope, node.args[0])
    classes = [t for t in targets(scope, node) if isinstance(t, type)]
    functions = (getattr(value, "func", None) for value in scope.values(node))
    classes += [function for function in functions if isinstance(function, type)]
    is_own = scope.program.dialect.stock
    units = [scope.program.class_unit(cls) for cls in classes if not is_own(cls)]
    return flags | _handed(scope, {k.arg: k.value for k in node.keywords if k.arg}, units)


def _handed(
    scope: Scope, named: dict[str, ast.expr], units: list[Unit], sized: Iterable[str] = ()
) -> dict[str, ast.expr | str]:
    """Of the arguments for the constructors of `units`, what has to go with each call."""
    passed: dict[str, ast.expr | str] = {}
    for name, value in named.items():
        if (is_dynamic(scope, value) or name in sized) and name != "name":
            passed[name] = value
            for unit in units:
                unit.moving.add(name)
        elif flags := carried_by(scope, value):
            passed |= flags
            for unit in units:
                unit.carried.setdefault(name, set()).update(flags)
    return passed


def _pass_on(site: Site) -> None:
    scope = site.scope
    if site.kind not in ("layer", "function", "reference"):
        return
    named = arguments(site).named
    if site.kind != "layer":
        unit = site.units[0]
        free = {n: ast.parse(n, mode="eval").body for n in free_names(unit.scopes[0])}
        if site.kind == "reference":
            unit.moving.update(arg.arg for arg in parameters(unit.scopes[0].node))
        given = {**named, **{name.removeprefix("self."): node for name, node in free.items()}}
        sized = [name for name, node in given.items() if is_sized(scope, node)]
        found = _handed(scope, given, site.units, sized)
        site.passed = {k: v for k, v in found.items() if k not in given}
        return
    assert isinstance(site.node, ast.Call)
    site.passed = carried_by(scope, site.node.func)
    if site.stock is not None:
        site.passed |= {flag: named[flag] for flag in site.stock.flags if flag in named}
    else:
        arrays = [
            n for n, v in named.items() if is_sized(scope, v) and holds_arrays(scope.values(v))
        ]
        site.passed |= _handed(scope, named, [unit for unit in site.units if unit.cls], arrays)
    for outer in scope.ancestors(site.node):
        if outer in scope.sites and scope.sites[outer].kind == "layer":
            if not any(site.node is getattr(n, "func", None) for n in ast.walk(outer)):
                dynamic = {k: v for k, v in site.passed.items() if _moves(scope, v)}
                scope.sites[outer].viewed |= dynamic
        elif not isinstance(outer, (ast.expr, ast.keyword, *COMPREHENSIONS)):
            break


def _moves(scope: Scope, value: ast.expr | str) -> bool:
    return isinstance(value, str) or is_dynamic(scope, value)


def measured_array(node: ast.expr) -> ast.expr:
    return node.args[0] if isinstance(node, ast.Call) else vars(node)["value"]


def measures_an_input(scope: Scope, node: ast.expr) -> bool:
    return is_measure(node) and is_dynamic(scope, measured_array(node))
