"""The width of a layer that no trace called."""

from __future__ import annotations

import ast
import itertools

from bridge._translate.edits import reads
from bridge._translate.hoisting.candidates import Candidates
from bridge._translate.hoisting.facts import (
    first_width,
)
from bridge._translate.hoisting.fitting import matching, needed
from bridge._translate.hoisting.flow import is_dynamic
from bridge._translate.hoisting.program import Scope, Site
from bridge._translate.hoisting.sites import arguments, used_sites
from bridge._translate.hoisting.syntax import negated, own_attribute, parameters, stored, targets_of
from bridge._translate.hoisting.vocabulary import Vocabulary
from bridge._translate.source import MISSING


def guessed(widths: Candidates, site: Site) -> str:
    """For a layer that no trace called: by the layer whose result the source hands to it."""
    statement = widths.scope.statement_of(site.node)
    name = next(filter(None, map(own_attribute, targets_of(statement))), None)
    for method in widths.unit.scopes if name else ():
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
                    return widths.printer(out)
                if out is not None and all(
                    n.id == "self" for n in ast.walk(out) if isinstance(n, ast.Name)
                ):
                    return widths.printer(out)
    earlier = [s for s in widths.scope.sites.values() if s.node.lineno < site.node.lineno]
    if name is None:  # Layers that are kept in a list tend to run in the order of their making.
        for other in (
            s for s in reversed(earlier) if s.stock and s.stock.out in arguments(s).named
        ):
            return widths.outputs(other)[0].text()
    if widths.chosen:
        return widths.chosen[0]
    for other in reversed(earlier):
        used = [
            (m.step, first_width(u.output)) for m in other.made if (u := widths.facts.first_use(m))
        ]
        used = [(step, width) for step, width in used if width is not None]
        words = Vocabulary(widths.scope, other.node, used)
        if used and (term := matching(used, words.convincing(used))) is not None:
            return term.text()
    activations = widths.scope.activations
    if activations:
        steps = [(a, a.steps[0]) for a in activations]
        for term in widths.inputs(steps[0][1])[:1]:
            samples = [(s, v) for _, s in steps if (v := term.value(s)) is not MISSING]
            words = Vocabulary(widths.scope, site.node, samples)
            return (matching(samples, words.convincing(samples)) or term).text()
    return needed(widths.unit, ("__call__", ""), "in_features", {}).name


def remark_on(site: Site | None) -> str:
    """The comment for a layer whose width no trace saw, in some or all configurations."""
    if site is None or site.kind != "layer":
        return ""
    if not (site.stock.needs_width if site.stock else any(u.cls and u.needs for u in site.units)):
        return ""
    facts = site.scope.program.facts
    is_seen = any(facts.first_use(m) if site.stock else facts.uses.get(m.key) for m in site.made)
    if not is_seen:
        return "# Never run, so its input width is a guess."
    for scope in dict.fromkeys([site.scope, *getattr(site.scope.owner, "scopes", ())]):
        if (test := _untraced_branch(scope, site)) is not None:
            return f"# Never run with `{test}`, so its input width is a guess there."
    return ""


def _untraced_branch(scope: Scope, site: Site) -> str | None:
    """A test of the settings under which code that no trace ran makes the layer's input."""
    steps = scope.program.facts.steps
    assignments = [n for n in scope.nodes if isinstance(n, ast.Assign)]
    unrun = {
        node: test
        for node in assignments
        if not steps.get(node) and not isinstance(node.value, ast.BinOp)  # That keeps a width.
        if (test := _setting_for(scope, node))
    }
    for call in (n for n in scope.nodes if unrun and isinstance(n, ast.Call) and n.args):
        if site not in used_sites(scope, call.func, call):
            continue
        names, own = reads(call.args[0]), scope.statement_of(call)
        for node in reversed([n for n in assignments if n.lineno < own.lineno]):
            if not names & set(stored(node)):
                continue
            layers = [
                used
                for inner in ast.walk(node)
                if isinstance(inner, ast.Call)
                for used in used_sites(scope, inner.func, inner)
            ]
            keeps = [bool(s.stock and s.stock.keeps_width) for s in layers]
            if node in unrun and not (keeps and all(keeps)):
                return unrun[node]
            if not all(keeps) and node not in unrun:
                names -= set(stored(node))
            else:
                names |= reads(node.value)
    return None


def _setting_for(scope: Scope, node: ast.stmt) -> str | None:
    """What must hold for `node` to run, if it is a matter of the settings alone."""
    given = set() if scope.role == "layer" else {a.arg for a in parameters(scope.node)} - {"self"}
    for inner, outer in itertools.pairwise([node, *scope.ancestors(node)]):
        if isinstance(outer, ast.If) and scope.program.facts.steps.get(outer):
            if reads(outer.test) & given or is_dynamic(scope, outer.test, or_modal=True):
                return None
            test = ast.unparse(outer.test)
            return test if inner in outer.body else negated(test)
    return None
