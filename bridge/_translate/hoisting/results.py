"""The width of what a call or an operator gives, from those of its operands and its layer."""

from __future__ import annotations

import ast
from collections.abc import Callable, Iterator

from bridge._translate.hoisting import fitting
from bridge._translate.hoisting.dialect import Unsupported
from bridge._translate.hoisting.facts import Step, first_width, holds_arrays, width_of, widths_in
from bridge._translate.hoisting.fitting import Samples, Term, matching
from bridge._translate.hoisting.flow import (
    is_dynamic,
    is_measure,
)
from bridge._translate.hoisting.program import Site
from bridge._translate.hoisting.sites import arguments, used_sites
from bridge._translate.hoisting.syntax import (
    atom,
    bind,
    last_name,
    literal,
)
from bridge._translate.hoisting.variables import Variables
from bridge._translate.hoisting.vocabulary import Vocabulary
from bridge._translate.source import MISSING


class Results:
    def __init__(self, measurer: Variables) -> None:
        self.measurer, self.printer, self.scope = measurer, measurer.printer, measurer.scope

    def width(self, node: ast.expr, samples: Samples, like: str | None) -> str:
        operands = sorted(
            self._operands(node),
            key=lambda n: like not in {getattr(m, "id", "") for m in ast.walk(n)},
        )
        arrays = [self.measurer.term(n) for n in operands if not self.measurer.is_list(n)]
        lists = [n for n in operands if self.measurer.is_list(n)]
        items = [self._item(n, "{}[0]", lambda widths: widths[0]) for n in lists]
        sums = [
            *(self.measurer.term(n) for n in self._operands(node) if not self.measurer.is_list(n)),
            *(self._item(n, "sum({})", sum) for n in lists),
        ]
        is_join = last_name(node) in ("concatenate", "concat", "hstack")
        joins = [fitting.total(sums)] if sums and is_join else []
        site = self.scope.sites.get(node)
        sites = (
            [site]
            if site
            else used_sites(self.scope, node.func, node)
            if isinstance(node, ast.Call)
            else []
        )
        own = [term for found in sites for term in self._of_layer(found, node)]
        if not samples:
            axis = (
                bind(node, ["arrays", "axis"]).named.get("axis")
                if isinstance(node, ast.Call)
                else None
            )
            for term in [*own, *(joins if literal(axis) == -1 else ()), *arrays]:
                return term.text()
            raise Unsupported("no example runs this, and its width cannot be told. Add an example")
        written = [n for n in ast.walk(node) if isinstance(n, ast.expr) and self._is_size(n, node)]
        sizes = [self._here(n) for n in reversed(written)]
        words = Vocabulary(self.scope, node, samples)
        is_constant = not fitting.varies(samples)
        likely = [*own, *joins, *arrays, *sizes, *words.convincing(samples), *items]
        if last_name(node) in ("reshape", "rearrange"):  # As when heads are merged.
            factors = [*sizes, *words.integers()]
            likely += [
                fitting.joined(k, "*", width)
                for width in arrays
                for k in factors
                if not is_constant or "head" in ast.unparse(self.scope.node)
            ]
        term = matching(samples, likely)
        if term is None and not sites:
            term = fitting.combined(
                samples,
                [*arrays, *sizes, *([] if is_constant else words.integers())][
                    : 2 if is_constant else None
                ],
            )
        elif term is None and not is_constant:
            term = fitting.combined(samples, [*own, *arrays])
            term = term or matching(
                samples,
                [self._telling(s, node) for s in sites if s.units and s in self.measurer.holders],
            )
        if term is None and is_constant and fitting.is_integer(samples[0][1]):
            term = fitting.constant(int(samples[0][1]))
        # Any other array may be as wide, such as one that a comprehension reads.
        term = term or matching(samples, self.measurer.inputs(samples[0][0]))
        if term is not None:
            return term.text()
        is_flat = last_name(node) in (
            "reshape",
            "ravel",
            "Flatten",
            "flatten",
        ) or "Flatten" in ast.unparse(node)
        return self.measurer.argument(
            node, "flat_features" if is_flat else "hidden_features", samples
        )

    def _operands(self, node: ast.AST) -> Iterator[ast.expr]:
        """The arrays, and lists of them, that an expression is made from."""
        for child in ast.iter_child_nodes(node):
            if (
                is_measure(child)
                or isinstance(child, ast.Lambda)
                or (
                    child in self.scope.sites
                    and self.scope.sites[child].kind in ("layer", "reference")
                )
            ):
                continue
            is_literal = isinstance(child, ast.List | ast.Tuple | ast.Starred) or not isinstance(
                child, ast.expr
            )
            if is_literal or child is getattr(node, "func", None):
                yield from self._operands(child)
                continue
            assert isinstance(child, ast.expr)
            values = self.scope.values(child)
            if any(map(holds_arrays, values)) or (not values and is_dynamic(self.scope, child)):
                yield child

    def _telling(self, site: Site, call: ast.expr) -> Term:
        values = {step: first_width(value) for step, value in self.scope.samples(call)}
        return self.measurer.telling(
            site, Term(lambda: f"{self.measurer.holders[site]}.out_features", values.get)
        )

    def _item(self, node: ast.expr, form: str, pick: Callable[[tuple[int, ...]], int]) -> Term:
        def value(step: Step) -> object:
            widths = widths_in(step.value(node))
            items = widths if isinstance(widths, tuple) else ()
            whole = tuple(filter(fitting.is_integer, items))
            return pick(whole) if whole and whole == items else MISSING

        return Term(lambda: form.format(atom(self.measurer.width(node))), value)

    def _is_size(self, node: ast.expr, within: ast.expr) -> bool:
        """Whether it is the last entry of a shape, or a whole argument, and is an integer."""
        parent = self.scope.source.parents.get(node)
        items = getattr(parent, "elts", None) or getattr(parent, "args", None)
        is_last = isinstance(items, list) and node in items[-1:]
        is_given = is_last or isinstance(parent, ast.keyword | ast.Slice) or parent is within
        values = (
            self.scope.values(node)[:1] if is_given and not isinstance(node, ast.Starred) else []
        )
        return (
            bool(values)
            and fitting.is_integer(values[0])
            and values[0] > 0
            and not is_dynamic(self.scope, node)
        )

    def _here(self, node: ast.expr) -> Term:
        def value(step: Step) -> object:
            steps = [s for s in step.activation.steps if s.time <= step.time and node in s.values]
            return steps[-1].values[node] if steps else step.value(node)

        return Term(lambda: self.printer(node), value)

    def _of_layer(self, site: Site, call: ast.expr) -> list[Term]:
        if site.kind in ("param", "state", "cache", "dropout"):
            return []
        if site.scope is not self.scope:
            assert isinstance(call, ast.Call)
            if site.stock is None or site.stock.out is None:
                return []
            text, widths = (
                f"{self.printer(call.func)}.{site.stock.output_width}",
                dict(self.scope.samples(call)),
            )
            return [Term(lambda: text, lambda step: width_of(widths.get(step)))]
        named = arguments(site).named
        if site.stock is None:
            measured = [self._here(n) for n in named.values() if ".shape" in ast.unparse(n)]
            inner = [
                s for n in ast.walk(site.node) if (s := self.scope.sites.get(n)) and s is not site
            ]
            return [
                *self.measurer.outputs(site),
                *measured,
                *(t for s in inner for t in self.measurer.outputs(s)),
            ]
        if site.stock.out in named:
            out = named[site.stock.out]
            return [self._here(out.elts[-1] if isinstance(out, ast.Tuple) else out)]
        if site.stock.out is not None and site in self.measurer.holders:
            widths = dict(self.scope.samples(call))
            text = f"{self.measurer.holders[site]}.{site.stock.output_width}"
            return [Term(lambda: text, lambda step: width_of(widths.get(step)))]
        inner = [s for n in ast.walk(site.node) if (s := self.scope.sites.get(n)) and s is not site]
        return [term for s in reversed(inner) for term in self.measurer.outputs(s)[:1]]
