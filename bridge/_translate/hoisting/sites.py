"""Finding the expressions that make layers, and the calls that use them."""

from __future__ import annotations

import ast
import functools
from collections.abc import Mapping

from bridge._translate.hoisting.dialect import no_counterpart
from bridge._translate.hoisting.facts import Made, Step
from bridge._translate.hoisting.inlining import inlined
from bridge._translate.hoisting.program import Scope, Site, Unit
from bridge._translate.hoisting.syntax import (
    Arguments,
    Function,
    bind,
    is_name,
    is_super_call,
    literal,
    own_attribute,
    parameters,
    positional_names,
    targets_of,
)
from bridge._translate.hoisting.tracing import unwrapped
from bridge._translate.hoisting.units import fields_of
from bridge._translate.source import MISSING

TRANSFORMS = ("scan", "vmap", "remat", "jit")
Target = type | Scope


def survey(scope: Scope) -> Scope:
    """Find the scope's sites, and with them its role."""
    if scope.role:
        return scope
    scope.role = "plain"  # While a function that calls itself is looked at.
    for child in scope.children:
        survey(child)
    for node in scope.nodes:
        if (site := _site(scope, node)) is not None:
            scope.sites[node] = site
            scope.program.makers.update({made.key: site for made in site.made if made.key})
    for site in list(scope.sites.values()):
        if site.kind == "reference":
            _widen(site)
    scope.role = _role(scope)
    if scope.role in ("layer", "factory"):
        scope.unit = scope.program.function_unit(scope)
    return scope


def survey_unit(unit: Unit) -> Unit:
    for member in unit.lineage():
        for scope in member.scopes:
            survey(scope)
    return unit


def _role(scope: Scope) -> str:
    dialect, sites = scope.program.dialect, scope.sites.values()
    is_haiku = dialect.constructor == "__init__"
    if scope.is_method and (
        scope.name == dialect.constructor or (is_haiku and scope.name == "__post_init__")
    ):
        return "constructor"
    if not sites:
        is_free = scope.owner is None and scope.parent is None
        draws = any(scope.kind_of(n) == "key" for n in scope.nodes if isinstance(n, ast.Call))
        return "layer" if is_free and draws and not is_initializer(scope) else "plain"
    if scope.activations:
        is_factory = any(dialect.holds_modules(a.result) for a in scope.activations)
        is_factory |= all(_runs_in_constructor(a.caller, scope) for a in scope.activations)
    else:
        called = {node.func for node in scope.nodes if isinstance(node, ast.Call)}
        returned = [n.value for n in [*scope.nodes, *scope.body] if isinstance(n, ast.Return)]
        is_factory = not called & scope.sites.keys() and any(
            value in scope.sites or any(v in scope.sites for _, v in scope.assignments(value))
            for value in returned
            if value is not None
        )
    if is_factory and any(site.kind == "layer" for site in sites):
        return "factory"
    shares = scope.is_method and not dialect.makes_anew(scope.node, None)
    only_state = scope.is_method and all(site.kind in ("cache", "state") for site in sites)
    return "method" if shares or only_state else "layer"


def _runs_in_constructor(caller: Step | None, scope: Scope) -> bool:
    name = getattr(caller.activation.node, "name", "") if caller else ""
    return name == scope.program.dialect.constructor


def is_initializer(scope: Scope) -> bool:
    """Whether a function has the signature of one of Haiku's initializers."""
    names = [arg.arg for arg in parameters(scope.node) if arg.arg != "self"]
    if scope.program.dialect.constructor != "__init__":
        return False
    if (
        len(names) == 2
        and names[0] in ("shape", "s", "_")
        and names[1] in ("dtype", "d", "t", "_", "__")
    ):
        return True
    keyword = scope.source.parents[scope.node]
    return isinstance(keyword, ast.keyword) and (keyword.arg or "").endswith("init")


def _site(scope: Scope, node: ast.AST) -> Site | None:
    if isinstance(node, ast.Call):
        kind = scope.kind_of(node)
        if kind in ("param", "state"):
            first = literal(node.args[0]) if node.args else None
            is_cache = kind == "state" and own_attribute(node.func) and first == "cache"
            return Site(node, scope, "cache" if is_cache else kind)
        if kind == "dropout" and node.args and scope.kind_of(node.args[0]) == "key":
            return Site(node, scope, "dropout")
        return _call_site(scope, node)
    if not isinstance(node, ast.Name | ast.Lambda | ast.Attribute):
        return None
    parent = scope.source.parents[node]
    is_callee = getattr(parent, "func", None) is node or isinstance(parent, ast.Attribute)
    is_named = bool(targets_of(parent))
    is_bound = isinstance(parent, ast.Call) and scope.resolve(parent.func) is functools.partial
    if is_callee or is_named or (is_bound and targets_of(scope.source.parents[parent])):
        return None
    layers = [t for t in targets(scope, node) if isinstance(t, Scope) and t.role == "layer"]
    if not layers or not layers[0].unit:
        return None
    site = Site(node, scope, "reference", [layers[0].unit])
    for step in scope.steps(node):
        later = (a for a in layers[0].activations if a.time > step.time)
        if (activation := next(later, None)) is not None:
            site.made.append(Made(node, step, None, None, activation, activation.key))
    return site


def _widen(site: Site) -> None:
    """A function in `layer_stack(n)(remat(function))` is one site with all of that."""
    scope, node = site.scope, site.node
    around: list[tuple[str, ast.expr]] = []
    while isinstance(call := scope.source.parents[node], ast.Call) and call.args[:1] == [node]:
        if scope.kind_of(call) == "remat":
            around.insert(0, ("remat", call))
        elif scope.kind_of(call.func) == "stack" and isinstance(call.func, ast.Call):
            del scope.sites[site.node]
            site.node, site.transforms = call, [("stack", call.func), *around]
            scope.sites[call] = site
            return
        else:
            return
        node = call


def _call_site(scope: Scope, call: ast.Call) -> Site | None:
    program = scope.program
    if is_super_call(call, program.dialect.constructor) or only_gives_a_carry(scope, call):
        return None
    found = [*targets(scope, call.func), *_as_targets(scope, scope.callees(call))]
    found = list(dict.fromkeys(found))
    site = Site(call, scope, "layer", made=program.facts.made.get(call, []))
    for target in found:
        if isinstance(target, Scope):
            if target.role in ("layer", "factory") and target.unit is not None:
                site.units.append(target.unit)
                if target.role == "layer":
                    site.kind = "function"
                    decorators = getattr(target.node, "decorator_list", ())
                    site.transforms = [
                        ("stack", d) for d in decorators if target.kind_of(d) == "stack"
                    ]
        elif (stock := program.dialect.stock(target)) is not None:
            if not stock.is_function:
                site.stock, site.cls = site.stock or stock, site.cls or target
                site.others += [] if stock is site.stock else [stock]
        elif program.dialect.is_foreign(target):
            scope.refuse(call, no_counterpart(target))
        else:
            site.units.append(survey_unit(program.class_unit(target)))
            site.cls = site.cls or target
    if not (site.units or site.stock):
        return None
    if site.kind == "layer":
        site.transforms = _transforms(scope, call.func, call)
    return site


def targets(scope: Scope, node: ast.AST, depth: int = 0) -> list[Target]:
    """The module classes and the functions that an expression may stand for."""
    if depth > 6:
        return []

    def of(*nodes: ast.AST) -> list[Target]:
        return [found for inner in nodes for found in targets(scope, inner, depth + 1)]

    if isinstance(node, ast.Lambda):
        return [survey(scope.program.scopes[node])] if node in scope.program.scopes else []
    if isinstance(node, ast.IfExp):
        return of(node.body, node.orelse)
    if isinstance(node, ast.BoolOp):
        return of(*node.values)
    if isinstance(node, ast.Call):
        node = inlined(scope, node)
        inner = node.args[:1] or [k.value for k in node.keywords if k.arg == "target"]
        if scope.resolve(node.func) is functools.partial:
            return of(*inner)
        is_transform = scope.kind_of(node) in TRANSFORMS
        return [t for t in of(*inner) if isinstance(t, type)] if is_transform else []
    if isinstance(node, ast.Subscript):
        table = scope.resolve(node.value)
        if isinstance(node.value, ast.Dict):
            return of(*node.value.values)
        return _as_targets(scope, list(table.values())) if isinstance(table, Mapping) else []
    if (value := scope.resolve(node)) is not MISSING:
        return _as_targets(scope, [value])
    found = [t for s, v in scope.assignments(node) for t in targets(s, v, depth + 1)]
    if isinstance(node, ast.Name) and (home := scope.home_of(node.id)) is not None:
        named = (c for c in home.children if getattr(c.node, "name", "") == node.id)
        return [*found, *map(survey, named)]
    if (name := own_attribute(node)) and scope.owner is not None:
        if (method := scope.owner.method(name)) is not None:
            return [survey(method)]
        if name in (fields := fields_of(scope.owner)):
            found += _as_targets(scope, [fields[name].default])
    return found


def _as_targets(scope: Scope, values: list[object]) -> list[Target]:
    found: list[Target] = []
    for value in {id(v): v for v in map(unwrapped, values)}.values():
        if scope.program.dialect.is_module_class(value):
            found.append(scope.program.dialect.written_class(value))
        elif (function := scope.program.scope_of(value)) is not None:
            is_marked = function.is_method or getattr(function.node, "decorator_list", None)
            if is_marked or not hasattr(
                value, "__wrapped__"
            ):  # Else its site is where it was wrapped.
                found.append(survey(function))
    return found


def _transforms(scope: Scope, node: ast.AST, before: ast.AST) -> list[tuple[str, ast.expr]]:
    """The `scan` and `vmap` that made a class. Other transforms are left where they are."""
    if isinstance(node, ast.Call):
        written, node = node, inlined(scope, node)
        kind = scope.kind_of(node)
        if kind not in TRANSFORMS and scope.resolve(node.func) is not functools.partial:
            return []
        inner = node.args[:1] or [k.value for k in node.keywords if k.arg == "target"]
        rest = [t for argument in inner for t in _transforms(scope, argument, written)]
        return [(kind, node), *rest] if kind in ("scan", "vmap") else rest
    if isinstance(node, ast.IfExp):
        if _transforms(scope, node.body, before) or _transforms(scope, node.orelse, before):
            scope.refuse(node, "a class that is scanned or mapped only sometimes needs two calls")
        return []
    around = set(scope.ancestors(before))
    earlier = [v for s, v in scope.assignments(node) if s is scope and _ends_before(v, before)]
    for value in reversed(earlier):
        found = _transforms(scope, value, value)
        statement = scope.source.parents[value]
        block = scope.source.parents[statement]
        siblings = next(
            b
            for b in (vars(block)["body"], vars(block).get("orelse", [statement]))
            if statement in b
        )
        if around.intersection(siblings):
            return found
        if found and block not in around:
            scope.refuse(value, "a class that is scanned or mapped only sometimes needs two calls")
    return []


def _ends_before(a: ast.AST, b: ast.AST) -> bool:
    return vars(a)["end_lineno"] < vars(b)["lineno"]


def used_sites(scope: Scope, callee: ast.AST, call: ast.AST | None = None) -> list[Site]:
    """The sites that made the layer which `callee` stands for."""
    if callee in scope.sites:
        site = scope.sites[callee]
        return [site] if site.kind in ("layer", "reference") else []
    assigned = [(survey(s), v) for s, v in scope.assignments(callee)]
    branches = [(s, b) for s, v in assigned for b in _branches(v)]
    found = [s.sites[v] for s, v in branches if v in s.sites]
    found = [site for site in found if site.kind in ("layer", "reference")]
    program = scope.program
    for value in scope.callees(call) if call else scope.values(callee):
        if (maker := program.makers.get(program.facts.keys.get(id(value)))) is not None:
            found.append(maker)
    return list(dict.fromkeys(found))


def _branches(node: ast.expr) -> list[ast.expr]:
    return [node.body, node.orelse] if isinstance(node, ast.IfExp) else [node]


def function_of(unit: Unit) -> Function:
    return unit.scopes[0].node


def arguments(site: Site) -> Arguments:
    """The arguments of the call that makes a layer."""
    if site.kind == "reference" or not isinstance(site.node, ast.Call):
        return Arguments({}, [], [], [])
    if site.cls is not None:
        names = positional_names(site.cls)
    else:
        args = function_of(site.units[0]).args
        names = [arg.arg for arg in [*args.posonlyargs, *args.args] if arg.arg != "self"]
    return bind(site.node, names[_preset_count(site.scope, site.node) :])


def _preset_count(scope: Scope, call: ast.Call) -> int:
    """How many positional arguments a `partial` has given already."""
    for callee in scope.callees(call):
        return len(callee.args) if isinstance(callee, functools.partial) else 0
    for home, value in [(scope, call.func), *scope.assignments(call.func)]:
        if isinstance(value, ast.Call) and home.resolve(value.func) is functools.partial:
            return len(value.args) - 1
    return 0


def only_value(scope: Scope, node: ast.expr) -> ast.expr:
    """What a local name stands for, if it is given nothing else."""
    values = scope.assigned.get(node.id, []) if isinstance(node, ast.Name) else []
    is_given = ast.unparse(node) in [arg.arg for arg in parameters(scope.node)]
    return values[0] if len(values) == 1 and not is_given else node


def only_gives_a_carry(scope: Scope, node: ast.AST) -> bool:
    """Whether `node` makes a stock cell of which only `initialize_carry` is used."""
    if not (isinstance(node, ast.Call) and isinstance(cls := scope.resolve(node.func), type)):
        return False
    if not (scope.program.dialect.stock(cls) and hasattr(cls, "num_feature_axes")):
        return False
    uses = [scope.source.parents[node]]
    if names := [t.id for t in targets_of(uses[0]) if isinstance(t, ast.Name)]:
        loads = (n for n in ast.walk(scope.node) if isinstance(getattr(n, "ctx", None), ast.Load))
        uses = [scope.source.parents[n] for n in loads if is_name(n, names[0])]
    is_plain = "carry_init" not in bind(node, []).named
    return is_plain and {getattr(use, "attr", "") for use in uses} == {"initialize_carry"}
