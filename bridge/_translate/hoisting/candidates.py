"""What may explain the width of a layer: other layers, the inputs, or a new argument."""

from __future__ import annotations

import ast
import itertools
from collections.abc import Hashable, Iterator, Mapping

from bridge._translate.edits import reads
from bridge._translate.hoisting import fitting
from bridge._translate.hoisting.dialect import Unsupported
from bridge._translate.hoisting.facts import (
    Activation,
    Made,
    Step,
    Use,
    first_width,
    is_array,
    width_of,
)
from bridge._translate.hoisting.fitting import Samples, Term, matching, needed
from bridge._translate.hoisting.flow import is_dynamic
from bridge._translate.hoisting.lines import Line
from bridge._translate.hoisting.printer import Printer
from bridge._translate.hoisting.program import Site, Unit
from bridge._translate.hoisting.sites import arguments
from bridge._translate.hoisting.syntax import own_attribute, stored, targets_of
from bridge._translate.hoisting.vocabulary import SOUNDS_LIKE_A_WIDTH, Vocabulary
from bridge._translate.source import MISSING

_LOOKED_AT = 24


class Candidates:
    """The terms that one function has for its sites' widths.

    Attributes:
        before, after: Statements to add around old ones, for a width that runs through a loop.
        holders: How `__init__` refers to the layer of a site, once it is made.
        rewritten: The parts of comprehensions that now also give each layer's width.
        running: The variables that loops have left behind.
        chosen: The text of each input width so far.
    """

    def __init__(self, printer: Printer, unit: Unit) -> None:
        self.printer, self.unit, self.scope = printer, unit, printer.scope
        self.facts = self.scope.program.facts
        self.before: dict[ast.AST, list[Line]] = {}
        self.after: dict[ast.AST, list[Line]] = {}
        self.holders: dict[Site, str] = {}
        self.rewritten: dict[ast.AST, str] = {}
        printer.first.append(self.rewritten.get)
        self.running: list[Term] = []
        self.chosen: list[str] = []

    def argument(self, key: Hashable, name: str, samples: Samples) -> str:
        """Nothing here explains the value, so the caller has to give it."""
        values: dict[Hashable, object] = {}
        for step, value in samples:
            if not fitting.equal(values.setdefault(step.activation.key, value), value):
                return self._one_for_each(key, name, samples)
        if isinstance(key, Site) and name == "in_features":
            targets = targets_of(self.scope.statement_of(key.node))
            owner = key.attribute or (own_attribute(targets[0]) if targets else None) or "hidden"
            name = f"{owner.strip('_')}_in_features"
        return needed(self.unit, (key, name), name, values).name

    def _one_for_each(self, key: Hashable, name: str, samples: Samples) -> str:
        """For a value that changes along a loop, as an image's size does, the caller gives all."""
        runs = [list(run) for _, run in itertools.groupby(samples, lambda s: s[0].activation)]
        turns = [(step, i) for run in runs for i, (step, _) in enumerate(run)]
        node = key.node if isinstance(key, Site) else samples[0][0].node
        counter = matching(turns, Vocabulary(self.scope, node, turns).integers())
        index = counter.text() if counter else None
        if index is None and isinstance(key, Site) and self.holders.get(key, "").endswith("[-1]"):
            index = f"len(self.{key.attribute})"
        if index is None:
            raise Unsupported(
                f"{name} has several values here, and none of the model's settings explains "
                "them. Compute it from those, without an array's shape"
            )
        values = {run[0][0].activation.key: tuple(value for _, value in run) for run in runs}
        return f"{needed(self.unit, (key, name), f'{name}_per_layer', values).name}[{index}]"

    def authors(self, node: ast.expr) -> Term:
        """One of the author's expressions, as it would come out at another place."""
        text = ast.unparse(node)
        is_static = not is_dynamic(self.scope, node) and ".shape" not in text
        loops = [n for n in self.scope.ancestors(node) if isinstance(n, ast.For)]
        counted = [set(ast.walk(loop)) for loop in loops if reads(node) & set(stored(loop))]

        def value(step: Step) -> object:  # A loop's names are not to be read after it.
            is_inside = all(step.node in loop for loop in counted)
            return step.value(text) if is_static and is_inside else MISSING

        return Term(lambda: self.printer(node), value)

    def known(self) -> list[Term]:
        return [
            fitting.of_need(need)
            for need in self.unit.needs.values()
            if self.scope.role in ("constructor", "factory")
        ]

    def inputs(self, step: Step) -> list[Term]:
        """The widths of what the module, or the layer that the factory returns, is called with."""
        activations = self.scope.activations
        if self.scope.role == "factory":
            uses = {a.key: self._first_use_under(a) for a in activations}
            widths = {
                key: width_of(use.input) for key, use in uses.items() if use and use.has_input
            }
            return [self._input(("", "x"), "in_features", widths)]
        found: dict[tuple[str, str], dict[Hashable, object]] = {}
        first: dict[str, str] = {}
        for activation in activations:
            for use in sorted(self.facts.uses.get(activation.key, ()), key=lambda use: use.time):
                for name, value in use.arguments.items():
                    if is_array(value):
                        first.setdefault(use.method, name)
                        found.setdefault((use.method, name), {}).setdefault(
                            activation.key, width_of(value)
                        )
        main = "__call__" if "__call__" in first else next(iter(first), "")
        return [
            self._input(
                key,
                "in_features" if key == (main, first[main]) else f"{key[1].strip('*')}_features",
                widths,
            )
            for key, widths in found.items()
            if key[1].isidentifier() or key == (main, first[main])
        ]

    def _input(self, key: tuple[str, str], name: str, widths: Mapping[Hashable, object]) -> Term:
        return Term(
            lambda: needed(self.unit, key, name, widths, is_input=True).name,
            lambda step: widths.get(step.activation.key, MISSING),
        )

    def use_of(self, made: Made) -> Use | None:
        if made.activation is not None:
            return self._first_use_under(made.activation)
        return self.facts.first_use(made)

    def _first_use_under(self, activation: Activation) -> Use | None:
        uses = [use for made in activation.made if (use := self.use_of(made)) is not None]
        return min(uses, key=lambda use: use.time, default=None)

    def _earlier(self, site: Site) -> Iterator[tuple[Site, Made]]:
        """This function's layers that ran before the site's, and gave the width that it got."""
        for made in site.made[:: max(1, len(site.made) // _LOOKED_AT)]:
            use = self.use_of(made)
            owner = self.facts.uses.get(made.step.activation.key, ())
            given = [value for u in owner for value in u.arguments.values()]
            if use is None or not use.has_input or any(use.input is value for value in given):
                continue
            others = [
                (m, u)
                for m in made.step.activation.made
                if (u := self.use_of(m)) and u.time < use.time
            ]
            for other, earlier in sorted(others, key=lambda pair: -pair[1].time):
                producer = self.scope.sites.get(other.node)
                is_giver = producer and not (producer.stock and producer.stock.keeps_width)
                is_factory = other.activation is not None
                if (
                    producer
                    and is_giver
                    and (is_factory or first_width(earlier.output) == width_of(use.input))
                ):
                    yield producer, other

    def producers(self, site: Site) -> Iterator[Term]:
        for producer in dict.fromkeys(found for found, _ in self._earlier(site)):
            yield from self.outputs(producer)

    def outputs(self, site: Site) -> list[Term]:
        """What may be the width of the output of a site's layer."""
        named = arguments(site).named
        if site.stock is None:
            ranked = sorted(
                named, key=lambda n: (n.startswith("in"), not SOUNDS_LIKE_A_WIDTH.search(n))
            )
            literal = [n for n in ranked if isinstance(named[n], ast.Constant)]
            unlikely = [
                n
                for n in literal
                if not SOUNDS_LIKE_A_WIDTH.search(n) and "size" not in n and "out" not in n
            ]
            terms = [self.authors(named[name]) for name in ranked if name not in unlikely]
            lists = [
                f"{ast.unparse(named[n])}[-1]"
                for n in ranked
                if isinstance(named[n], ast.Name | ast.Attribute)
            ]
            last = [
                self.authors(vars(named[n])["elts"][-1])
                for n in ranked
                if getattr(named[n], "elts", None)
            ]
            return [*terms, *last, *map(fitting.expression, lists)]
        if site.stock.out in named:
            out = named[site.stock.out]
            sizes = reversed(out.elts) if isinstance(out, ast.Tuple | ast.List) else [out]
            return [*map(self.authors, sizes), self._asked(site, site.stock.output_width)]
        return [self._asked(site, site.stock.output_width)] if site.stock.out else []

    def _asked(self, site: Site, attribute: str) -> Term:
        """The width as the layer itself tells it, after it has been made."""
        statement = self.scope.statement_of(site.node)
        direct = targets_of(statement) if getattr(statement, "value", None) is site.node else []
        holder = self.holders.get(site) or (ast.unparse(direct[0]) if direct else None)

        def value(step: Step) -> object:
            made = [
                m for m in step.activation.made if m.node is site.node and m.step.time < step.time
            ]
            use = self.facts.first_use(made[-1]) if made and holder else None
            return first_width(use.output) if use else MISSING

        return Term(lambda: f"{holder}.{attribute}", value)

    def told(self, site: Site, samples: Samples) -> list[Term]:
        producers = dict.fromkeys(found for found, _ in self._earlier(site))
        return [
            self.telling(p, self._asked(p, "out_features"))
            for p in producers
            if p.stock is None and all(u.cls for u in p.units)
        ]

    def telling(self, site: Site, term: Term) -> Term:
        """`term` reads `out_features` of the site's layer, which its class then has to set."""

        def text() -> str:
            self.printer.context.wanted.update(
                unit.scopes[0].node if unit.cls is None else unit.definition.node
                for unit in site.units
            )
            return term.text()

        return Term(text, term.value)
