"""The widths of layers that are made in one place and called in another."""

from __future__ import annotations

import ast
import functools
import itertools
from collections.abc import Hashable, Iterator
from typing import Any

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
from bridge._translate.hoisting.fitting import Samples, Term, Vocabulary, matching, needed
from bridge._translate.hoisting.flow import is_dynamic
from bridge._translate.hoisting.lines import Line
from bridge._translate.hoisting.printer import Printer
from bridge._translate.hoisting.program import Site, Unit
from bridge._translate.hoisting.sites import arguments
from bridge._translate.hoisting.syntax import (
    last_name,
    own_attribute,
    parameters,
    reads,
    stored,
    targets_of,
    unused_name,
)
from bridge._translate.source import MISSING

_LOOKED_AT = 24


class Widths:
    """Fits the widths of one function's sites.

    Attributes:
        before, after: Statements to add around old ones, for a width that runs through a loop.
        holders: How `__init__` refers to the layer of a site, once it is made.
    """

    def __init__(self, printer: Printer, unit: Unit) -> None:
        self.printer, self.unit, self.scope = printer, unit, printer.scope
        self.facts = self.scope.program.facts
        self.before: dict[ast.AST, list[Line]] = {}
        self.after: dict[ast.AST, list[Line]] = {}
        self.holders: dict[Site, str] = {}
        self._running: list[Term] = []
        self._chosen: list[str] = []

    def __call__(
        self, site: Site, name: str, values: dict[Hashable, Any], parameter: str | None
    ) -> str:
        samples = [(made.step, values[made.key]) for made in site.made if made.key in values]
        if not samples:
            return self.guessed(site)
        text = self.explained(site, site.node, name, samples)
        if name == "in_features":
            self._chosen.append(text)
        return text

    def explained(self, site: Site, node: ast.AST, name: str, samples: Samples) -> str:
        first = samples[0][1]
        words = Vocabulary(self.scope, node, samples)
        if isinstance(first, tuple) and all(
            isinstance(v, tuple) and len(v) == len(first) for _, v in samples
        ):
            if (whole := matching(samples, words.convincing(samples))) is not None:
                return whole.text()
            if name in ("in_features", "shape"):
                parts = [[(step, value[i]) for step, value in samples] for i in range(len(first))]
                return (
                    f"({''.join(self.explained(site, node, 'features', p) + ', ' for p in parts)})"
                )
        if name in ("changes_shape", "keeps_shape"):
            changes = [(step, value == (name == "changes_shape")) for step, value in samples]
            term = fitting.change_of_shape(changes, self.inputs(samples[0][0]), words)
            if term is not None:
                return (term if name == "changes_shape" else fitting.opposite(term)).text()
            if not fitting.varies(samples):
                return repr(first)
        producers = list(self._producers(site))
        inputs = self.inputs(samples[0][0])

        def simply(part: Samples) -> Term | None:
            terms = [
                *self._running,
                *producers,
                *self._known(),
                *words.convincing(samples),
                *inputs,
            ]
            return matching(part, terms)

        term = simply(samples)
        if term is None and name.endswith("features"):
            term = self._carried(site, samples, producers)
        if term is None and fitting.varies(samples):
            term = fitting.piecewise(samples, [*words.conditions(), *self._tests()], simply)
            term = term or fitting.combined(samples, [*producers, *inputs, *words.integers()])
        elif term is None and fitting.is_integer(first) and name.endswith("features"):
            term = matching(samples, words.plausible()) or fitting.constant(int(first))
        term = term or matching(samples, self._told(site, samples))
        return term.text() if term else self.argument(site, name, samples)

    def argument(self, key: Hashable, name: str, samples: Samples) -> str:
        """Nothing here explains the value, so the caller has to give it."""
        values: dict[Hashable, Any] = {}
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

        def value(step: Step) -> Any:  # A loop's names are not to be read after it.
            is_inside = all(step.node in loop for loop in counted)
            return step.value(text) if is_static and is_inside else MISSING

        return Term(lambda: self.printer(node), value)

    def _known(self) -> list[Term]:
        return [
            Term(
                lambda need=need: need.name,  # type: ignore[misc]
                lambda s, need=need: need.values.get(s.activation.key, MISSING),  # type: ignore[misc]
            )  # type: ignore[misc]
            for need in self.unit.needs.values()
            if self.scope.role in ("constructor", "factory")
        ]

    def _tests(self) -> list[Term]:
        tests = [n.test for n in self.scope.nodes if isinstance(n, ast.If | ast.IfExp)]
        return [self.authors(test) for test in tests]

    def inputs(self, step: Step) -> list[Term]:
        """The widths of what the module, or the layer that the factory returns, is called with."""
        activations = self.scope.activations
        if self.scope.role == "factory":
            uses = {a.key: _first_use_under(self, a) for a in activations}
            widths = {key: width_of(use.input) for key, use in uses.items() if use is not None}
            return [self._input(("", "x"), "in_features", widths)]
        found: dict[tuple[str, str], dict[Hashable, Any]] = {}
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

    def _input(self, key: tuple[str, str], name: str, widths: dict[Hashable, Any]) -> Term:
        return Term(
            lambda: needed(self.unit, key, name, widths, is_input=True).name,
            lambda step: widths.get(step.activation.key, MISSING),
        )

    def use_of(self, made: Made) -> Use | None:
        if made.activation is not None:
            return _first_use_under(self, made.activation)
        return self.facts.first_use(made)

    def _earlier(self, site: Site) -> Iterator[tuple[Site, Made]]:
        """This function's layers that ran before the site's, and gave the width that it got."""
        for made in site.made[:: max(1, len(site.made) // _LOOKED_AT)]:
            use = self.use_of(made)
            owner = self.facts.uses.get(made.step.activation.key, ())
            if use is None or any(use.input is v for u in owner for v in u.arguments.values()):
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

    def _producers(self, site: Site) -> Iterator[Term]:
        for producer in dict.fromkeys(found for found, _ in self._earlier(site)):
            yield from self.outputs(producer)

    def outputs(self, site: Site) -> list[Term]:
        """What may be the width of the output of a site's layer."""
        named = arguments(site).named
        if site.stock is None:
            ranked = sorted(
                named, key=lambda n: (n.startswith("in"), not fitting.SOUNDS_LIKE_A_WIDTH.search(n))
            )
            literal = [n for n in ranked if isinstance(named[n], ast.Constant)]
            unlikely = [
                n
                for n in literal
                if not fitting.SOUNDS_LIKE_A_WIDTH.search(n) and "size" not in n and "out" not in n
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
                if getattr(named[n], "elts", None)  # type: ignore[attr-defined]
            ]  # type: ignore[attr-defined]
            return [*terms, *last, *map(fitting.expression, lists)]
        if site.stock.out in named:
            return [
                self.authors(named[site.stock.out]),
                self._asked(site, site.stock.width_attribute),
            ]
        return [self._asked(site, site.stock.width_attribute)] if site.stock.out else []

    def _asked(self, site: Site, attribute: str) -> Term:
        """The width as the layer itself tells it, after it has been made."""
        statement = self.scope.statement_of(site.node)
        direct = targets_of(statement) if getattr(statement, "value", None) is site.node else []
        holder = self.holders.get(site) or (ast.unparse(direct[0]) if direct else None)

        def value(step: Step) -> Any:
            made = [
                m for m in step.activation.made if m.node is site.node and m.step.time < step.time
            ]
            use = self.facts.first_use(made[-1]) if made and holder else None
            return first_width(use.output) if use else MISSING

        return Term(lambda: f"{holder}.{attribute}", value)

    def _told(self, site: Site, samples: Samples) -> list[Term]:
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

    def _carried(self, site: Site, samples: Samples, producers: list[Term]) -> Term | None:
        """A variable that starts before the loop, and that each layer leaves for the next."""
        around = list(self.scope.ancestors(site.node))
        loops = [node for node in around if isinstance(node, ast.For | ast.While)]
        statement = self.scope.statement_of(site.node)
        is_list = (
            isinstance(getattr(statement, "value", None), ast.ListComp)
            and around[0] is vars(statement)["value"]
        )
        if not (loops or is_list):
            return None
        top = loops[-1] if loops else statement
        runs = [list(run) for _, run in itertools.groupby(samples, lambda s: s[0].activation)]
        starts = [
            (next(step for step in run[0][0].activation.steps if step.node is top), run[0][1])
            for run in runs
        ]
        updates = [(a[0], b[1]) for run in runs for a, b in itertools.pairwise(run)]
        if not updates:
            return None
        current = dict(samples)
        own = Term(lambda: name, lambda step: current.get(step, MISSING))
        words, outside = (
            Vocabulary(self.scope, site.node, updates),
            Vocabulary(self.scope, top, starts),
        )
        siblings = [
            s
            for s in self.scope.sites.values()
            if top in self.scope.ancestors(s.node) and s.kind == "layer"
        ]
        givers = [*self.outputs(site), *producers, *(t for s in siblings for t in self.outputs(s))]
        update = matching(updates, [*givers, *words.convincing(updates)])
        update = update or fitting.combined(updates, [own, *givers, *words.integers()])
        if update is None:
            return None
        inputs = self.inputs(starts[0][0])
        candidates = [
            *producers,
            *self._running,
            *self._known(),
            *outside.convincing(starts),
            *inputs,
        ]
        start = matching(starts, candidates) or matching(starts, self._told(site, starts))
        start = start or (
            fitting.combined(starts, [*candidates, *outside.integers()])
            if fitting.varies(starts)
            else fitting.constant(starts[0][1])
        )
        taken = {
            *self.scope.locals,
            *(line.width or "" for lines in self.before.values() for line in lines),
        }
        name = unused_name(
            "features",
            taken
            | {arg.arg for arg in parameters(self.scope.node)}
            | set(getattr(self.unit.cls, "__dataclass_fields__", ())),
        )
        first = start.text() if start else self.argument(site, "in_features", starts)
        self.before.setdefault(top, []).append(Line(f"{name} = {first}", width=name))
        self.after.setdefault(statement, []).append(Line(f"{name} = {update.text()}", width=name))
        last = {run[-1][0].activation: (run[-1][0].time, update.value(run[-1][0])) for run in runs}

        def final(step: Step) -> Any:
            time, value = last.get(step.activation, (step.time, MISSING))
            return (
                value
                if time < step.time and top not in self.scope.ancestors(step.node)
                else MISSING
            )

        self._running.insert(0, Term(lambda: name, final))
        return own

    def guessed(self, site: Site) -> str:
        """For a layer that no trace called: by the layer whose result the source hands to it."""
        statement = self.scope.statement_of(site.node)
        name = next(filter(None, map(own_attribute, targets_of(statement))), None)
        for method in self.unit.scopes if name else ():
            calls = [n for n in method.nodes if isinstance(n, ast.Call) and own_attribute(n.func)]
            mine = next((c for c in calls if own_attribute(c.func) == name and c.args), None)
            wanted = (
                {n.id for n in ast.walk(mine.args[0]) if isinstance(n, ast.Name)} if mine else set()
            )
            for call in reversed(calls[: calls.index(mine)] if mine else []):
                result = {ast.unparse(t) for t in targets_of(method.statement_of(call))}
                if not result & wanted and call not in ast.walk(mine or call):
                    continue
                for home, value in method.assignments(call.func):
                    other = home.sites.get(value)
                    out = (
                        arguments(other).named.get(other.stock.out or "")
                        if other and other.stock
                        else None
                    )
                    if out is not None and out.lineno < site.node.lineno:
                        return self.printer(out)
                    if out is not None and all(
                        n.id == "self" for n in ast.walk(out) if isinstance(n, ast.Name)
                    ):
                        return self.printer(out)
        earlier = [s for s in self.scope.sites.values() if s.node.lineno < site.node.lineno]
        if name is None:  # Layers that are kept in a list tend to run in the order of their making.
            for other in (
                s for s in reversed(earlier) if s.stock and s.stock.out in arguments(s).named
            ):
                return self.outputs(other)[0].text()
        if self._chosen:
            return self._chosen[0]
        for other in reversed(earlier):
            used = [
                (m.step, first_width(u.output))
                for m in other.made
                if (u := self.facts.first_use(m))
            ]
            used = [(step, width) for step, width in used if width is not None]
            words = Vocabulary(self.scope, other.node, used)
            if used and (term := matching(used, words.convincing(used))) is not None:
                return term.text()
        activations = self.scope.activations
        if activations:
            steps = [(a, a.steps[0]) for a in activations]
            for term in self.inputs(steps[0][1])[:1]:
                samples = [(s, v) for _, s in steps if (v := term.value(s)) is not MISSING]
                words = Vocabulary(self.scope, site.node, samples)
                return (matching(samples, words.convincing(samples)) or term).text()
        return needed(self.unit, ("__call__", ""), "in_features", {}).name

    def output(self) -> str:
        """The width of the module's output, as the end of its constructor can tell it."""
        samples = []
        for activation in self.scope.activations:
            uses = [u for u in self.facts.uses.get(activation.key, ()) if u.method == "__call__"]
            samples += [(activation.steps[-1], first_width(use.output)) for use in uses[:1]]
        if not samples:
            reason = "no example calls this module, so the width of its output cannot be told"
            self.scope.refuse(self.scope.node, reason)
            return "None"
        sites = [s for s in reversed(self.scope.sites.values()) if s.kind == "layer"]
        words = Vocabulary(self.scope, self.scope.body[-1], samples)
        terms = [
            *(t for s in sites for t in self.outputs(s)),
            *words.convincing(samples),
            *self._known(),
        ]
        term = matching(samples, terms) or fitting.piecewise(
            samples, words.conditions(), lambda part: matching(part, terms)
        )
        term = term or matching(samples, self._told_at_the_end(sites))
        term = term or fitting.combined(samples, terms)
        return term.text() if term else self.argument(self.scope.node, "out_features", samples)

    def _told_at_the_end(self, sites: list[Site]) -> Iterator[Term]:
        """The `out_features` of each of the model's own layers, or of the last in a list."""
        by_holder: dict[str, list[Site]] = {}
        for site in (s for s in sites if s.stock is None and all(u.cls for u in s.units)):
            statement = self.scope.statement_of(site.node)
            value = getattr(statement, "value", statement)
            is_added = isinstance(value, ast.Call) and last_name(value) == "append"
            for target in [vars(value)["func"].value] if is_added else targets_of(statement):
                is_item = is_added or isinstance(value, ast.List | ast.ListComp)
                if own_attribute(target) and self.scope.source.parents[site.node] in (
                    (value,) if is_item else (statement,)
                ):
                    holder = ast.unparse(target) + ("[-1]" if is_item else "")
                    by_holder.setdefault(holder, []).append(site)
        for holder, makers in by_holder.items():
            nodes = {site.node for site in makers}
            term = Term(f"{holder}.out_features".format, functools.partial(self._last_width, nodes))
            for site in makers:
                term = self.telling(site, term)
            yield term

    def _last_width(self, nodes: set[ast.expr], step: Step) -> object:
        made = [m for m in step.activation.made if m.node in nodes]
        use = self.facts.first_use(made[-1]) if made else None
        return first_width(use.output) if use else MISSING


def _first_use_under(widths: Widths, activation: Activation) -> Use | None:
    uses = [use for made in activation.made if (use := widths.use_of(made)) is not None]
    return min(uses, key=lambda use: use.time, default=None)
