"""The calls that make a layer, and the calls that use one."""

from __future__ import annotations

import ast
import dataclasses
import functools
from collections.abc import Callable, Hashable, Mapping

from bridge._translate.hoisting import flow, transforms
from bridge._translate.hoisting.dialect import Given, Unsupported
from bridge._translate.hoisting.printer import Printer
from bridge._translate.hoisting.printing import call_text
from bridge._translate.hoisting.program import Need, Scope, Site, Unit
from bridge._translate.hoisting.sites import arguments, function_of, used_sites
from bridge._translate.hoisting.syntax import (
    atom,
    defaults,
    inside,
    is_name,
    parameters,
    positional_names,
)
from bridge._translate.hoisting.units import fields_of

# The text of a width for a site, from its name, its value by layer, and the parameter it measures.
Width = Callable[[Site, str, Mapping[Hashable, object], str | None], str]


def construction(printer: Printer, site: Site, width: Width) -> str:
    if site.kind in ("param", "state", "cache"):
        make = printer.context.rules.variable(printer, site)[1]
        if make is None:
            raise Unsupported("this state is read before anything has made it")
        return make()
    assert isinstance(site.node, ast.expr)
    if site.kind == "dropout":
        given = arguments_of_dropout(site.node)
        options = {n: printer(v) for n, v in given.items() if n == "broadcast_dims"}
        return call_text("nnx.Dropout", [printer(given["rate"])], options, "rngs=rngs")
    if site.stock is not None and site.units:
        raise Unsupported("this makes a stock layer or one of the model's own. Use one kind here")
    text = _stock(printer, site, width) if site.stock else _own(printer, site, width)
    return transforms.stacked(printer, site, text)


def arguments_of_dropout(call: ast.AST) -> dict[str, ast.expr]:
    assert isinstance(call, ast.Call)
    names = ["rng", "rate", "x", "broadcast_dims"]
    return dict(zip(names, call.args, strict=False)) | {k.arg or "": k.value for k in call.keywords}


def _class_text(printer: Printer, site: Site) -> str:
    assert isinstance(site.node, ast.Call)
    node = site.node.func
    if (transform := transforms.of_site(site)) is not None:
        node = transform.args["target"]
    return printer(node)


def _stock(printer: Printer, site: Site, width: Width) -> str:
    assert site.stock is not None and isinstance(site.node, ast.Call)
    scope, stock, found = site.scope, site.stock, arguments(site)
    if found.rest:
        raise Unsupported("spell out the arguments that * passes here")
    uses = {made.key: use for made in site.made if (use := scope.program.facts.first_use(made))}
    kinds = {other.cls: other for other in site.others}
    measured = {key: kinds.get(type(use.module), stock).widths(use) for key, use in uses.items()}
    names = dict.fromkeys(name for widths in measured.values() for name in widths)
    if not measured and stock.needs_width:
        names = {"in_features": None}
    is_passed = is_reachable(site)
    named = {
        name: node
        for name, node in found.named.items()
        if name != "name"
        and not (name in site.passed and (is_passed or flow.is_dynamic(scope, node)))
    }
    transform = transforms.of_site(site)
    target = transform.args["target"] if transform else site.node.func
    presets = [c.keywords for c in scope.callees(site.node) if isinstance(c, functools.partial)]
    given = Given(
        {name: printer(node) for name, node in named.items()},
        printer.helper,
        found.positional,
        [printer(node) for node in found.spread],
        callee=None if scope.resolve(target) is stock.cls else printer(target),
        preset=frozenset(name for keywords in presets for name in keywords),
        values=lambda name: scope.values(named[name]),
        use=next(iter(uses.values()), None),
        others=tuple(kinds),
    )
    for name in names:
        values = {
            key: widths.get(name, widths.get("in_features")) for key, widths in measured.items()
        }
        given.widths[name] = width(site, name, values, None)
    return printer.dialect.make(
        stock, given, lambda name, text: printer.context.helper(name, scope.definition, text)
    )


def is_reachable(site: Site) -> bool:
    """Whether the code calls the layer itself, and so can pass it a flag."""
    scope, program = site.scope, site.scope.program
    scopes = [scope, *(s for s in program.scopes.values() if s.owner is scope.owner and s.owner)]
    return any(
        site in used_sites(other, node.func, node)
        for other in scopes
        for node in other.nodes
        if isinstance(node, ast.Call)
    )


def _own(printer: Printer, site: Site, width: Width) -> str:
    context = printer.context
    for unit in site.units:
        context.prepare(unit)
    widths = {}
    for name, needs in sorted(
        _needs_by_name(site.units).items(), key=lambda item: (item[0] != "in_features", item[0])
    ):
        values = {key: value for need in needs for key, value in need.values.items()}
        own = {made.key: values[made.key] for made in site.made if made.key in values}
        if all(need.is_optional for need in needs) and all(v is None for v in own.values()):
            continue
        widths[name] = width(site, name, own, needs[0].input[1] if needs[0].input else None)
    unit, found = site.units[0], arguments(site)
    is_function = site.kind != "layer"
    dropped = {
        *unit.moving,
        *(() if is_function or unit.cls is None or keeps_name(unit) else ["name"]),
    }
    if not is_function:
        dropped = (dropped & site.passed.keys()) | (dropped & {"name"})
    if is_function and not _reads(unit.scopes[0], "name"):
        dropped.add("name")
    positional: list[str] = []
    keywords: dict[str, str] = {}
    for name, node in found.named.items():
        if name in dropped:
            if not is_function and name != "name" and _is_required(unit, name):
                keywords[name] = "None"
        elif (
            name in found.positional
            and not keywords
            and (is_function or found.positional.index(name) == len(positional))
        ):
            positional.append(printer(node))
        else:
            keywords[name] = printer(node)
    if not is_function:
        positional += map(printer, found.rest)
    else:
        for name in flow.free_names(unit.scopes[0]):
            if (short := name.removeprefix("self.")) not in unit.moving:
                keywords[short] = printer.renames.get(name, name)
    callee = class_name(printer, unit) if is_function else _class_text(printer, site)
    spread = [f"**{printer(node)}" for node in found.spread]
    return call_text(callee, positional, keywords | widths | {"rngs": "rngs"}, *spread)


def class_name(printer: Printer, unit: Unit) -> str:
    return printer.context.package.refer(unit.name, unit.definition, printer.scope.definition)


def _needs_by_name(units: list[Unit]) -> dict[str, list[Need]]:
    """Classes that one call may make all have to take the same arguments."""
    found: dict[str, list[Need]] = {}
    for unit in units:
        for need in unit.needs.values():
            found.setdefault(need.name, []).append(need)
    for unit in units:
        for name in sorted(found.keys() - {need.name for need in unit.needs.values()}):
            unit.needs["unused", name] = Need(name, None, {}, is_optional=True)
    return found


def _is_required(unit: Unit, name: str) -> bool:
    if field := fields_of(unit).get(name):
        return field.default is dataclasses.MISSING and field.default_factory is dataclasses.MISSING
    constructor = unit.method("__init__")
    return constructor is not None and name not in defaults(constructor.node)


def keeps_name(unit: Unit) -> bool:
    """Whether a Haiku class uses its `name` for more than the naming of modules."""
    constructor = unit.method("__init__")
    has_name = constructor and "name" in [arg.arg for arg in parameters(constructor.node)]
    return bool(constructor and has_name and _reads(constructor, "name"))


def _reads(scope: Scope, name: str) -> bool:
    """Whether a function reads a name anywhere but in naming a layer or a parameter."""
    naming: set[ast.AST] = set()
    for node in scope.nodes:
        if isinstance(node, ast.keyword) and node.arg == "name":
            naming.update(ast.walk(node))
        elif isinstance(node, ast.Call) and getattr(node.func, "attr", "") == "__init__":
            naming.update(arg for arg in node.args if is_name(arg, name))
        elif node in scope.sites and scope.sites[node].kind in ("param", "state"):
            naming.update(n for arg in vars(node)["args"][:1] for n in ast.walk(arg))
    return any(is_name(node, name) and node not in naming for node in inside(scope.node))


def reads_name(scope: Scope) -> bool:
    return _reads(scope, "name")


def use(printer: Printer, call: ast.AST) -> str | None:
    """A call of a layer, with the flags that its constructor no longer gets."""
    if not isinstance(call, ast.Call) or call in printer.scope.sites:
        return None
    scope = printer.scope
    sites, stock = used_sites(scope, call.func, call), printer.stock_of(call.func, call)
    own = [s for s in sites if s.scope.owner is scope.owner or s.scope in scope.outwards()]
    passed = {flag: value for site in own[:1] for flag, value in _passed(site, scope).items()}
    viewed = {flag: value for site in own[:1] for flag, value in site.viewed.items()}
    site = next((site for site in sites if transforms.of_site(site)), None)
    if not (passed or viewed or site or (stock and stock.call)):
        return None
    layer = atom(printer(call.func))
    if viewed:
        layer = call_text("nnx.view", [layer], {f: printer(v) for f, v in viewed.items()})
    flags = {flag: printer(value) for flag, value in passed.items()}
    if some := {f: flags.pop(f) for f in passed if _only_some_take(own[0], f)}:
        layer = call_text("nnx.view", [layer], some, "raise_if_not_found=False")
    if site is not None:
        flags |= free_arguments(printer, site) if site.kind == "reference" else {}
        keywords = [*map(printer, call.keywords), *(f"{f}={text}" for f, text in flags.items())]
        return transforms.called(printer, site, layer, call.args, keywords)
    if (
        stock is not None
        and stock.call is not None
        and not any(isinstance(a, ast.Starred) for a in call.args)
    ):
        given = printer.given(call, positional_names(stock.cls.__call__))
        given.callee = layer
        for flag, text in flags.items():
            other = given.args.get(flag, "None")
            given.args[flag] = (
                text if other == "None" else f"{text} if {other} is None else {other}"
            )
        return stock.call(given)
    written = {keyword.arg for keyword in call.keywords}
    if own and own[0].units and (method := own[0].units[0].method("__call__")) is not None:
        written |= {arg.arg for arg in parameters(method.node)[1 : 1 + len(call.args)]}
    return call_text(
        layer, printer.arguments(call), {f: t for f, t in flags.items() if f not in written}
    )


def _only_some_take(site: Site, flag: str) -> bool:
    """As where a setting chooses between a batch norm and a group norm."""
    return len({flag in stock.flags for stock in [site.stock, *site.others] if stock}) > 1


def _passed(site: Site, scope: Scope) -> dict[str, ast.expr | str]:
    """A flag that a constructor computed from its own local names stays with the constructor."""
    if site.scope in scope.outwards():
        return site.passed
    return {
        flag: value
        for flag, value in site.passed.items()
        if isinstance(value, str)
        or not any(isinstance(n, ast.Name) and n.id != "self" for n in ast.walk(value))
    }


def free_arguments(printer: Printer, site: Site) -> dict[str, str]:
    """What a function that became a class read from around it, and now gets with each call."""
    unit = site.units[0]
    found = {}
    for name in flow.free_names(unit.scopes[0]):
        if (short := name.removeprefix("self.")) in unit.moving:
            is_local = (
                short == name or printer.scope.role == "layer" or printer.scope.name == "__call__"
            )
            found[short] = short if is_local else name
    return found | {flag: printer(value) for flag, value in site.passed.items()}


def function_call(printer: Printer, site: Site, layer: str) -> str:
    """What stands where a function that makes layers was called, or was handed on."""
    free = free_arguments(printer, site)
    if site.kind == "reference":
        is_plain = not free or transforms.of_site(site)
        return layer if is_plain else call_text("partial", [layer], free)
    unit, found = site.units[0], arguments(site)
    moving = {name: node for name, node in found.named.items() if name in unit.moving}
    order = [arg.arg for arg in parameters(function_of(unit)) if arg.arg in unit.moving]
    args = [
        moving[n]
        for i, n in enumerate(found.positional and [n for n in found.positional if n in moving])
        if order[i] == n
    ]
    keywords = {n: printer(node) for n, node in moving.items() if node not in args} | free
    if transforms.of_site(site):
        return transforms.called(
            printer, site, layer, args, [f"{n}={t}" for n, t in keywords.items()]
        )
    return call_text(layer, [*map(printer, [*args, *found.rest])], keywords)
