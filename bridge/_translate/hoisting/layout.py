"""For a method that makes its layers as it runs: what each is named, and where it is made."""

from __future__ import annotations

import ast
import dataclasses
import keyword
import re
from collections import Counter
from collections.abc import Hashable

from flax import nnx

from bridge._translate.edits import reads
from bridge._translate.hoisting.calls import arguments_of_dropout
from bridge._translate.hoisting.facts import Activation
from bridge._translate.hoisting.flow import is_dynamic
from bridge._translate.hoisting.printer import Printer
from bridge._translate.hoisting.program import Site, Unit
from bridge._translate.hoisting.sharing import may_repeat, may_share, sharing_key
from bridge._translate.hoisting.sites import arguments
from bridge._translate.hoisting.syntax import (
    COMPREHENSIONS,
    is_name,
    literal,
    mutated,
    own_attribute,
    plural,
    snake_case,
    stored,
    targets_of,
    unused_name,
)
from bridge._translate.hoisting.units import fields_of


@dataclasses.dataclass
class Place:
    """Where `__init__` makes a site's layer.

    Attributes:
        statement: The statement before whose width it is made.
        variable: The local name that held it.
        call: The first call of it.
        loops: The loops and comprehensions around it, outermost first.
        item: The name of one of them in a loop.
    """

    statement: ast.stmt
    variable: str | None
    call: ast.Call | None
    loops: list[ast.AST]
    item: str = ""
    is_made_here: bool = True


class Layout:
    """Attributes:
    places: The sites that become attributes.
    moved: The statements that only build layers, and go to `__init__` as they are.
    shared: The sites whose layer is one that was made before, if these arguments are the same.
    holders: The names that those assign, with their attributes.
    """

    def __init__(self, printer: Printer, unit: Unit) -> None:
        self.printer, self.scope, self.unit = printer, printer.scope, unit
        self.places: dict[Site, Place] = {}
        self.moved: set[ast.stmt] = set()
        self.holders: dict[str, str] = {}
        self.shared: dict[Site, list[ast.expr]] = {}
        for site in self.scope.sites.values():
            self._place(site)
        self._find_holders()
        self._name()

    def _place(self, site: Site) -> None:
        scope, node = self.scope, site.node
        statement, around = scope.statement_of(node), list(scope.ancestors(node))
        if is_transient(site):
            return
        self._find_ties(site)
        parent = around[0] if around else None
        call = parent if isinstance(parent, ast.Call) and parent.func is node else None
        is_layer = site.kind in ("layer", "reference")
        if is_layer and call is None and any(self._builds(n) for n in around):
            return
        targets = targets_of(statement) if getattr(statement, "value", None) is node else []
        variable = targets[0].id if len(targets) == 1 and isinstance(targets[0], ast.Name) else None
        if is_layer and variable is not None:
            later = [
                n
                for n in scope.nodes
                if is_name(n, variable) and isinstance(vars(n)["ctx"], ast.Load)
            ]
            nested = any(variable in reads(child.node) for child in scope.children)
            if not nested and all(self._is_building(n) for n in later):
                self.moved.add(statement)
                return
            calls = (
                n for n in scope.nodes if isinstance(n, ast.Call) and is_name(n.func, variable)
            )
            call = next((n for n in calls if n.lineno > statement.lineno), None)
            statement = self._first_reader(statement, variable)
        elif is_layer and call is None and self._only_builds(site, statement):
            self.moved.add(statement)
            return
        loops: list[ast.AST] = [
            n for n in reversed(around) if isinstance(n, (ast.For, ast.While, *COMPREHENSIONS))
        ]
        if site.kind == "function" and isinstance(node, ast.Call):
            call = node
        self.places[site] = Place(
            statement,
            variable,
            call,
            loops,
        )

    def _find_ties(self, site: Site) -> None:
        if not self.scope.program.dialect.ties_by_name:
            return
        if site.kind in ("param", "state"):
            name = self.printer.context.rules.variable(self.printer, site)[0]
            if name is None or literal(name) is not ... or not may_repeat(site, name):
                return
            key = [name] if site.kind == "param" else []
        elif site.kind == "function" and may_share(site):
            key = sharing_key(site)
        else:
            return
        if key:
            self.shared[site] = key
        else:
            reason = "in some configurations, this shares weights by their name. Make them once"
            self.scope.refuse(site.node, reason)

    def _only_builds(self, site: Site, statement: ast.stmt) -> bool:
        return not (self._runs_on_arrays(statement) or self._is_new_in_each_turn(site, statement))

    def _is_new_in_each_turn(self, site: Site, statement: ast.stmt) -> bool:
        """Whether a loop makes and calls it, as after `a, b = Block(), Block()`."""
        names = {name for target in targets_of(statement) for name in stored(target)}
        loops = [n for n in self.scope.ancestors(statement) if isinstance(n, ast.For | ast.While)]
        calls = (n for loop in loops[:1] for n in ast.walk(loop) if isinstance(n, ast.Call))
        if not any(getattr(call.func, "id", None) in names for call in calls):
            return False
        # Haiku gives layers of one name the same weights.
        keys: dict[Activation, set[Hashable]] = {}
        for made in site.made:
            inner = made.activation.made[:1] if made.activation else [made]
            keys.setdefault(made.step.activation, set()).update(m.key for m in inner)
        return not keys or any(len(found) > 1 for found in keys.values())

    def _builds(self, node: ast.AST) -> bool:
        return node in self.scope.sites and self.scope.sites[node].kind == "layer"

    def _is_building(self, name: ast.AST) -> bool:
        """Whether a name is read only to make another layer, or to fill a list."""
        is_callee = getattr(self.scope.source.parents[name], "func", None) is name
        statement = self.scope.statement_of(name)
        is_inner = any(self._builds(n) for n in self.scope.ancestors(name))
        return not is_callee and (is_inner or not self._runs_on_arrays(statement))

    def _runs_on_arrays(self, statement: ast.stmt) -> bool:
        value = getattr(statement, "value", None)
        return isinstance(statement, ast.Return) or value is None or is_dynamic(self.scope, value)

    def _first_reader(self, statement: ast.stmt, variable: str) -> ast.stmt:
        """The next statement in the block that reads a layer, if its arguments last so long."""
        parent = self.scope.source.parents[statement]
        block = next(
            b
            for b in (vars(parent).get(f, ()) for f in ("body", "orelse", "finalbody"))
            if statement in b
        )
        needs = reads(statement)
        for later in block[block.index(statement) + 1 :]:
            if variable in reads(later):
                return statement if isinstance(later, ast.FunctionDef) else later
            if needs & ({*stored(later)} | mutated(later)):
                break
        return statement

    def _find_holders(self) -> None:
        statements = [
            n
            for n in self.scope.nodes
            if isinstance(n, ast.Assign | ast.AugAssign | ast.AnnAssign | ast.Expr)
        ]
        names: set[str] = set()
        while True:
            for statement in self.moved:
                names.update(
                    {*(n for t in targets_of(statement) for n in stored(t)), *mutated(statement)}
                    - {"self"}
                )
            more = {
                s
                for s in statements
                if names & {*(n for t in targets_of(s) for n in stored(t)), *mutated(s)}
                and not self._runs_on_arrays(s)
                if not any(site.node in ast.walk(s) for site in self.places)
            }
            if more <= self.moved:
                break
            self.moved |= more
        self.holders = dict.fromkeys(sorted(names), "")

    def _name(self) -> None:
        context, unit = self.printer.context, self.unit
        wishes = {site: self._wish(site, place) for site, place in self.places.items()}
        counts = Counter(name for name, is_chosen in wishes.values() if not is_chosen)
        seen: Counter[str] = Counter()
        for site, place in self.places.items():
            name, is_chosen = wishes[site]
            old = self._old_name(site)
            if old is not None:
                place.loops = []
                place.is_made_here = self._is_first(site, old)
                site.attribute = state_attribute(self.printer, unit, old, site.kind)
            else:
                if not is_chosen and counts[name] > 1:
                    seen[name] += 1
                    name = f"{name}_{seen[name]}"
                # The variable in `x = block(x)` holds what the layer gives, and not the layer.
                held = None if site.kind in ("function", "dropout") else place.variable
                locals_ = self.scope.locals - {held} | {p.item for p in self.places.values()}
                place.item = held or unused_name(
                    f"{name}_layer" if keyword.iskeyword(name) else name,
                    locals_ | {*self.scope.definition.namespace},
                )
                site.attribute = free_attribute(unit, plural(name) if place.loops else name)
                unit.attributes[site.attribute] = "layer"
            context.has_cache |= site.kind == "cache"
        for name in self.holders:
            self.holders[name] = free_attribute(unit, name)
            unit.attributes[self.holders[name]] = "layer"

    def _old_name(self, site: Site) -> str | None:
        if site.kind not in ("param", "state", "cache"):
            return None
        name = literal(self.printer.context.rules.variable(self.printer, site)[0])
        return name if isinstance(name, str) else None

    def _is_first(self, site: Site, name: str) -> bool:
        """Whether this site makes the array, where Haiku lets several ask for it by one name."""
        if self.printer.context.rules.variable(self.printer, site)[1] is None:
            return False
        mine = set(self.scope.ancestors(site.node))
        for scope in self.unit.scopes:
            for other in scope.sites.values():
                if other is site:
                    return True
                if other.kind == site.kind and self._old_name(other) == name:
                    makes = self.printer.context.rules.variable(self.printer, other)[1] is not None
                    branches = {n for n in scope.ancestors(other.node) if isinstance(n, ast.If)}
                    if makes and (scope is not self.scope or not branches or not branches <= mine):
                        return False
        return True

    def _wish(self, site: Site, place: Place) -> tuple[str, bool]:
        """A name for the site's layer, and whether the author chose it."""
        given = arguments(site).named.get("name") if site.kind in ("layer", "function") else None
        if site.kind in ("param", "state", "cache"):
            given = self.printer.context.rules.variable(self.printer, site)[0]
        texts = (
            [
                n.value
                for n in ast.walk(given)
                if isinstance(n, ast.Constant) and isinstance(n.value, str)
            ]
            if given
            else []
        )
        name = snake_case(re.sub(r"%\w|\{[^}]*\}", "", "_".join(texts))) if texts else ""
        name = re.sub("_+", "_", name)
        if name[:1].isalpha():
            return name, True
        if place.variable and site.kind in ("layer", "reference", "param", "state"):
            return place.variable, True
        if site.kind == "dropout" or not isinstance(site.node, ast.Call):
            return ("dropout" if site.kind == "dropout" else snake_case(site.units[0].name)), False
        callee = site.node.func
        alias = own_attribute(callee) or (
            callee.id if isinstance(callee, ast.Name) and self.scope.home_of(callee.id) else ""
        )
        if site.kind == "layer" and alias and not site.transforms:
            return snake_case(re.sub(r"_(cls|class|fn|type|factory)$", "", alias)), False
        if site.stock is not None:
            return site.stock.attribute, False
        name = snake_case(site.units[0].name) if site.units else "weights"
        return (plural(name) if site.transforms else name), False


def is_transient(site: Site) -> bool:
    """A dropout whose rate depends on the call holds nothing, and stays where it is."""
    if site.kind == "dropout":
        rate: ast.expr | None = arguments_of_dropout(site.node)["rate"]
    elif site.stock is not None and site.stock.new == "nnx.Dropout":
        rate = arguments(site).named.get("rate")
    else:
        return False
    return rate is not None and is_dynamic(site.scope, rate, or_modal=True)


def free_attribute(unit: Unit, name: str) -> str:
    taken = {*dir(nnx.Module), *keyword.kwlist, "rngs", "deterministic", *fields_of(unit)}
    for member in unit.lineage():
        taken |= member.attributes.keys()
        taken |= {s.name for s in member.scopes if s.role != "layer" and member.cls}
        taken |= {
            own_attribute(node) or ""
            for scope in member.scopes
            for node in scope.nodes
            if isinstance(getattr(node, "ctx", None), ast.Store)
        }
    if name in taken and name not in unit.attributes:
        name = f"_{name}" if unit.cls and unit.method(name) else f"{name}_layer"
    return unused_name(name, taken)


def state_attribute(printer: Printer, unit: Unit, name: str, kind: str) -> str:
    """The attribute for a parameter or for state, by the name that the old model gave it."""
    named = printer.context.named
    for member in unit.lineage():
        if (member, name) in named:
            return named[member, name]
    attribute = re.sub(r"\W", "_", name)
    attribute = free_attribute(
        unit, attribute if attribute.isidentifier() else f"{kind}_{attribute}"
    )
    named[unit, name], unit.attributes[attribute] = attribute, f"hoisted {kind}"
    return attribute
