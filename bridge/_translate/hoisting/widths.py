"""The widths of layers that are made in one place and called in another."""

from __future__ import annotations

import ast
from collections.abc import Hashable, Mapping

from bridge._translate.hoisting import fitting
from bridge._translate.hoisting.candidates import Candidates
from bridge._translate.hoisting.fitting import Samples, Term, matching
from bridge._translate.hoisting.guessing import guessed
from bridge._translate.hoisting.program import Site
from bridge._translate.hoisting.running import running_width
from bridge._translate.hoisting.vocabulary import Vocabulary, change_of_shape


class Widths(Candidates):
    """Fits the widths of one function's sites."""

    def __call__(
        self, site: Site, name: str, values: Mapping[Hashable, object], parameter: str | None
    ) -> str:
        samples = [(made.step, values[made.key]) for made in site.made if made.key in values]
        if not samples:
            return guessed(self, site)
        text = self.explained(site, site.node, name, samples)
        if name == "in_features":
            self.chosen.append(text)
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
                tuples = [(step, value) for step, value in samples if isinstance(value, tuple)]
                parts = [[(step, value[i]) for step, value in tuples] for i in range(len(first))]
                names = [*(f"axis{i}_features" for i in range(len(parts) - 1)), "features"]
                texts = [self.explained(site, node, names[i], p) for i, p in enumerate(parts)]
                return f"({', '.join(texts)}{',' if len(texts) == 1 else ''})"
        if name in ("changes_shape", "keeps_shape"):
            changes = [(step, value == (name == "changes_shape")) for step, value in samples]
            term = change_of_shape(changes, self.inputs(samples[0][0]), words)
            if term is not None:
                return (term if name == "changes_shape" else fitting.opposite(term)).text()
            if not fitting.varies(samples):
                return repr(first)
        producers = list(self.producers(site))
        inputs = self.inputs(samples[0][0])

        def simply(part: Samples) -> Term | None:
            terms = [
                *self.running,
                *producers,
                *self.known(),
                *words.convincing(samples),
                *inputs,
            ]
            return matching(part, terms)

        term = simply(samples)
        if term is None and name.endswith("features") and not name.startswith("axis"):
            term = running_width(self, site, samples, producers)
        if term is None and fitting.varies(samples):
            term = fitting.piecewise(samples, [*words.conditions(), *self._tests()], simply)
            term = term or fitting.combined(samples, [*producers, *inputs, *words.integers()])
        elif term is None and fitting.is_integer(first) and name.endswith("features"):
            term = matching(samples, words.plausible()) or fitting.constant(int(first))
        term = term or matching(samples, self.told(site, samples))

        def fully(part: Samples) -> Term | None:
            if not fitting.varies(part):  # Anything may fit a single value.
                return None
            return simply(part) or fitting.combined(part, [*producers, *words.integers(), *inputs])

        term = term or fitting.piecewise(samples, map(fitting.truth, self._tests()), fully)
        return term.text() if term else self.argument(site, name, samples)

    def _tests(self) -> list[Term]:
        tests = [n.test for n in self.scope.nodes if isinstance(n, ast.If | ast.IfExp)]
        return [self.authors(test) for test in tests]
