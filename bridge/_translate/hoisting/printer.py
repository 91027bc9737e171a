"""Old expressions as NNX ones, by the rules that hold in any method."""

from __future__ import annotations

import ast
import dataclasses
import functools
import re
from collections.abc import Callable
from typing import Protocol

from bridge._core.modes import MODE_FLAGS
from bridge._translate.edits import global_names
from bridge._translate.hoisting import flow
from bridge._translate.hoisting.dialect import Given, Stock, Unsupported
from bridge._translate.hoisting.helpers import HELPERS
from bridge._translate.hoisting.lines import Line
from bridge._translate.hoisting.printing import bracketed, call_text
from bridge._translate.hoisting.program import Program, Scope, Site, Unit
from bridge._translate.hoisting.sites import survey, used_sites
from bridge._translate.hoisting.syntax import (
    atom,
    bind,
    own_attribute,
    positional_names,
    root_of,
)
from bridge._translate.hoisting.tracing import module_of
from bridge._translate.hoisting.units import fields_of
from bridge._translate.package import Package
from bridge._translate.source import MISSING, Definition
from bridge._translate.values import Unspellable


class Rules(Protocol):
    """A framework's own constructs. Each answers `None` for what is not its business."""

    def value(self, context: Context, value: object, user: Definition | None) -> str | None:
        """The new name of one of the framework's classes, functions or modules."""

    def rewrite(self, printer: Printer, node: ast.AST) -> str | None: ...

    def variable(
        self, printer: Printer, site: Site
    ) -> tuple[ast.expr | None, Callable[[], str] | None]:
        """The name of a parameter or of state, and how to write its making, if this makes it."""


@dataclasses.dataclass
class Context:
    """What all printers of one translation share.

    Attributes:
        named: By class and old name, the attribute that holds a parameter or state.
        prepare: Works out a unit's constructor, so that its needs are known.
        modal: The units that ask whether they are in training.
        wanted: The units that would have explained a width by telling that of their output.
        written: The scopes whose code is in the package.
    """

    program: Program
    package: Package
    rules: Rules
    prepare: Callable[[Unit], None]
    named: dict[tuple[Unit, str], str] = dataclasses.field(default_factory=dict)
    wanted: set[ast.AST] = dataclasses.field(default_factory=set)
    modal: set[Unit] = dataclasses.field(default_factory=set)
    written: list[Scope] = dataclasses.field(default_factory=list)
    has_cache: bool = False

    def helper(self, name: str, user: Definition | None, text: str | None = None) -> str:
        text = text or HELPERS[name]
        for other in global_names(text):
            if other in HELPERS and other != name:
                self.helper(other, user)
        self.has_cache |= name == "CachedAttention"
        return self.package.helper(name, text, user)

    def printer_at(self, definition: Definition, node: ast.stmt) -> Printer:
        """For a statement that is in no function."""
        around = ast.FunctionDef(
            "", ast.arguments([], [], None, [], [], None, []), [node], [], None, None
        )
        around.body = [] if isinstance(node, ast.ClassDef | ast.FunctionDef) else [node]
        scope = Scope(self.program, around, definition)
        scope.locals, scope.role = set(), "plain"
        for child in scope.children:
            survey(child)
        self.written += scope.with_inner()
        return Printer(self, scope)


class Printer:
    """Attributes:
    renames: Local names that are now spelt otherwise.
    first: Rules that go before the others.
    before: Statements that the one being printed needs ahead of it.
    """

    def __init__(self, context: Context, scope: Scope, in_constructor: bool = False) -> None:
        self.context, self.scope, self.in_constructor = context, scope, in_constructor
        self.dialect = context.program.dialect
        self.renames: dict[str, str] = {}
        self.first: list[Callable[[ast.AST], str | None]] = []
        self.before: list[Line] = []

    def __call__(self, node: ast.AST | str) -> str:
        if isinstance(node, str):
            return node
        if not hasattr(node, "lineno"):
            return ast.unparse(node)
        text = self.scope.text.spliced(node, self.rule)
        return bracketed(text) if isinstance(node, ast.expr) and "\n" in text else text

    def around(self, node: ast.AST) -> str:
        return self.scope.text.around(node, self.rule)

    def rule(self, node: ast.AST) -> str | None:
        try:
            for rule in (*self.first, self._framework, self._name, self._attribute, self._partial):
                if (text := rule(node)) is not None:
                    return self._fitted(node, text)
        except (Unsupported, Unspellable) as error:
            self.scope.refuse(node, str(error))
            return self.scope.text.of(node)
        return None

    def _fitted(self, node: ast.AST, text: str) -> str:
        """In brackets, if its place binds more tightly than the new text does."""
        parent = self.scope.source.parents.get(node)
        tight = (
            ast.BinOp,
            ast.UnaryOp,
            ast.Compare,
            ast.BoolOp,
            ast.IfExp,
            ast.Starred,
            ast.Attribute,
        )
        is_head = node in (getattr(parent, "func", None), getattr(parent, "value", None))
        is_head = is_head and isinstance(parent, ast.Call | ast.Subscript)
        if not isinstance(node, ast.expr) or not (isinstance(parent, tight) or is_head):
            return text
        top = ast.parse(f"({text})", mode="eval").body
        is_test = isinstance(top, ast.Compare | ast.UnaryOp)
        return text if is_test and isinstance(parent, ast.BoolOp | ast.IfExp) else atom(text)

    def helper(self, name: str) -> str:
        return self.context.helper(name, self.scope.definition)

    def spell(self, value: object) -> str:
        return self.context.package.spell(value, self.scope.definition)

    def rngs(self) -> str:
        """The random streams, as this function reaches them."""
        if self.in_constructor:
            return "rngs"
        home = next((s for s in self.scope.outwards() if s.role == "layer"), None)
        unit = home.unit if home else self.scope.owner
        if unit is None:
            raise Unsupported("this draws a random key outside any module")
        unit.uses_rngs = True
        return "self.rngs"

    def given(self, call: ast.Call, names: list[str]) -> Given:
        """A call's arguments, which must all be known by name."""
        found = bind(call, names)
        if found.rest:
            raise Unsupported("spell out the arguments that * passes here")
        return Given(
            {name: self(node) for name, node in found.named.items()},
            self.helper,
            found.positional,
            [self(node) for node in found.spread],
            values=lambda name: self.scope.values(found.named[name]),
        )

    def arguments(self, call: ast.Call) -> list[str]:
        return [*map(self, call.args), *map(self, call.keywords)]

    def stock_of(self, node: ast.AST, call: ast.AST | None = None) -> Stock | None:
        """The stock layer that an expression stands for."""
        values = self.scope.callees(call) if call else self.scope.values(node)
        for value in values[:1]:
            if self.dialect.is_module(value):
                return self.dialect.stock(self.dialect.written_class(type(value)))
        return next((s.stock for s in used_sites(self.scope, node, call) if s.stock), None)

    def _framework(self, node: ast.AST) -> str | None:
        return self.context.rules.rewrite(self, node)

    def _name(self, node: ast.AST) -> str | None:
        if isinstance(node, ast.JoinedStr):
            text = self.scope.text.of(node)
            for name, new in self.renames.items():
                text = re.sub(rf"(?<=\{{){name}\b", new, text)
            return text.replace("{self.name}", "{type(self).__name__}")
        if isinstance(node, ast.Name) and node.id in self.renames:
            return self.renames[node.id] if isinstance(node.ctx, ast.Load) else None
        if not isinstance(node, ast.Name | ast.Attribute) or not isinstance(node.ctx, ast.Load):
            return None
        value = self.scope.resolve(node)
        if value is MISSING:
            return None
        if new := self.context.rules.value(self.context, value, self.scope.definition) or "":
            return new
        root = self.scope.resolve(ast.Name(root_of(node)))
        if isinstance(node, ast.Attribute) and self.dialect.is_foreign(root):
            return self.spell(value)
        return None

    def _attribute(self, node: ast.AST) -> str | None:
        if not isinstance(node, ast.Attribute):
            return None
        is_read, owner = isinstance(node.ctx, ast.Load), self.scope.owner
        if (name := own_attribute(node)) is None:
            return self._part_of_layer(node) if is_read else None
        if owner is None or not is_read:
            return None
        if self.scope.role == "layer":
            unit = self.scope.unit
            return name if unit is not None and name in unit.moving else None
        if any(name in unit.moving for unit in owner.lineage()) and not self.in_constructor:
            if self.scope.name == "__call__" or self.scope.parent is not None:
                return None if name in self.scope.locals else name
            raise Unsupported(f"{name} is set anew in each call. Pass it to this method")
        if name in flow.mode_fields(owner):
            return "not self.deterministic" if MODE_FLAGS[name] else "self.deterministic"
        if any(unit.attributes.get(name) == "param" for unit in owner.lineage()):
            return f"self.{name}[...]"
        return None

    def _part_of_layer(self, node: ast.Attribute) -> str | None:
        """`layer.weights`, and `self.config.x` where a decorator made the fields a `config`."""
        owner = self.scope.owner
        if own_attribute(node.value) == "config" and owner is not None:
            fields = fields_of(owner)
            if (
                "config" not in fields
                and node.attr in fields
                and not self.scope.assignments(node.value)
            ):
                return f"self.{node.attr}"
        if self.scope.resolve(ast.Name(root_of(node))) is not MISSING:
            return None
        if (stock := self.stock_of(node.value)) is not None and node.attr in stock.arrays:
            return f"{atom(self(node.value))}.{stock.arrays[node.attr]}"
        for value in self.scope.values(node.value)[:1]:
            cls = type(module_of(value))
            if self.dialect.is_module_class(cls) and not self.dialect.stock(cls):
                unit = self.context.program.class_unit(cls)
                self.context.prepare(unit)
                if any(u.attributes.get(node.attr) == "param" for u in unit.lineage()):
                    return f"{self.around(node)}[...]"
        return None

    def _partial(self, node: ast.AST) -> str | None:
        """A `partial` of a layer loses what its layers now get when they are called."""
        if not isinstance(node, ast.Call) or self.scope.resolve(node.func) is not functools.partial:
            return None
        if not flow.is_factory_partial(self.scope, node):
            return None
        moved = flow.carried_by(self.scope, node)
        cls = self.scope.resolve(node.args[0])
        if cls is MISSING:
            cls = next(iter(self.scope.values(node.args[0])), None)
            cls = getattr(cls, "func", cls)
        keywords = {k.arg: k.value for k in node.keywords if k.arg}
        positional = node.args[1:]
        if self.dialect.is_module_class(cls) and (stock := self.dialect.stock(cls)) is not None:
            keywords = bind(node, positional_names(cls), skip=1).named
            positional = []
            texts = {n: self(v) for n, v in keywords.items() if n not in moved and n != "name"}
            texts = self.dialect.preset(stock, texts)
        else:
            texts = {n: self(v) for n, v in keywords.items() if n not in moved and n != "name"}
        spread = [self(k) for k in node.keywords if not k.arg]
        head = [self(node.args[0]), *map(self, positional)]
        if len(head) == 1 and not (texts or spread):
            return head[0]
        return call_text(self(node.func), head, texts, *spread)
