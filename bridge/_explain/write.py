"""Writing a report from what the checker found."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Sequence

from bridge._check import findings as found
from bridge._check.findings import Cause, Difference, Findings
from bridge._check.native import Shown
from bridge._check.subject import Subject
from bridge._core.errors import listing
from bridge._core.inside import structure_of
from bridge._core.leaves import is_array
from bridge._explain import causes
from bridge._explain.places import Place, nearest_weights, place_of
from bridge._explain.report import NO_EQUAL, Divergence, Layer, Scope, Witness
from bridge._graph.domains import Sort
from bridge._graph.nodes import Node, ancestors
from bridge._plan.plan import entries_of
from bridge._plan.steps import sources_of

_SETTINGS = {
    Cause.EPSILON: "epsilon",
    Cause.ACTIVATION: "activation",
    Cause.MASK: "fill value in a mask",
    Cause.PRECISION: "precision",
}


def _side(is_in_source: bool) -> str:
    return "source" if is_in_source else "target"


class Writer:
    """Puts the findings about one subject into words."""

    def __init__(self, subject: Subject) -> None:
        self._subject = subject
        self._nodes = [ancestors(graph.roots) for graph in subject.graphs]

    def placed(
        self,
        cause: Cause,
        sentence: str,
        source: Node | None,
        target: Node | None,
        around: Sequence[Sequence[Node]] | None = None,
    ) -> Divergence:
        theirs, ours = (
            place_of(node, nodes, cause in (Cause.EPSILON, Cause.NORMALISATION))
            for node, nodes in zip((source, target), around or self._nodes, strict=True)
        )
        return _divergence(cause, sentence, theirs, ours)

    def divergence(self, difference: Difference) -> Divergence:
        graphs = difference.pair.graphs
        if len(graphs[0].outputs) != len(graphs[1].outputs):
            names = [listing(name or "one array" for name in graph.outputs) for graph in graphs]
            return Divergence(
                f"the source returns {names[0]}, and the target {names[1]}",
                kind=Cause.OUTPUTS.value,
            )
        statistics = {
            leaf
            for graph, function in zip(graphs, self._subject.functions, strict=True)
            for path, leaf in graph.weights.items()
            if function.model[path].collection != "params"
        }
        cause, sentence, source, target = causes.explain(difference, statistics)
        theirs, ours = (listing(sorted(node.shape for node in g.outputs.values())) for g in graphs)
        if theirs != ours and difference.error == math.inf:
            sentence += f"; the output's shape is {theirs} in the source and {ours} in the target"
        result = self.placed(cause, sentence, source, target, difference.pair.nodes)
        return dataclasses.replace(result, target_path=difference.state or result.target_path)

    def warnings(self, findings: Findings) -> list[Divergence]:
        """One for each sentence, at the first place where it applies."""
        by_sentence: dict[str, Divergence] = {}
        for warning in map(self._warning, findings.remarks):
            by_sentence.setdefault(warning.cause, warning)
        return list(by_sentence.values())

    def _warning(self, remark: found.Remark) -> Divergence:
        if isinstance(remark, found.Setting):
            values = f"{remark.theirs} in the source, {remark.ours} in the target"
            sentence = f"another {_SETTINGS[remark.cause]}: {values}"
            return self.placed(remark.cause, sentence, remark.source, remark.target)
        if isinstance(remark, found.Unreached):
            side = _side(remark.is_in_source)
            sentence = f"a branch in the {side} that no input reached, so it is not verified"
            nodes = (remark.node, None) if remark.is_in_source else (None, remark.node)
            return self.placed(Cause.BRANCH, sentence, *nodes)
        if isinstance(remark, found.Unread):
            weights = f"the {_side(remark.is_in_source)}'s {listing(remark.paths)}"
            sentence = f"no output depends on {weights}, so that is not verified"
            places = (Place(remark.paths[0]), Place())
            return _divergence(
                Cause.UNVERIFIED, sentence, *(places if remark.is_in_source else places[::-1])
            )
        divergence = self.divergence(remark.difference)
        if isinstance(remark, found.OtherShape):
            sentence = (
                f"the models differ at another shape, first at the size {remark.size}, on an input "
                f"of {self._shapes(remark.shapes)}: {divergence.cause}"
            )
        elif isinstance(remark, found.Excluded):
            sentence = (
                f"the models differ at positions that a mask excludes, such as {remark.theirs:.4g} "
                f"in the source and {remark.ours:.4g} in the target: {divergence.cause}"
            )
            divergence = dataclasses.replace(divergence, kind=Cause.MASK.value)
        else:
            sentence = (
                "the models differ for intermediate values that no input was found to reach: "
                f"{divergence.cause}"
            )
        return dataclasses.replace(divergence, cause=sentence)

    def _shapes(self, changed: found.Shapes) -> str:
        return " and ".join(str(shape) for shape in changed.values())

    def layers(self, findings: Findings) -> list[Layer]:
        plan = self._subject.plan
        steps = {} if plan is None else entries_of(plan).steps

        def layer(target: Node, source: Node | None, error: float) -> Layer:
            ours = nearest_weights(target) or ""
            if source is None:
                return Layer(ours, NO_EQUAL, error)
            # The nearest equal value may lie past other layers, as after a mixture of experts.
            theirs, planned = nearest_weights(source) or "", sources_of(steps.get(ours, []))
            return Layer(
                ours, listing(planned) if planned and theirs not in planned else theirs, error
            )

        return [layer(*each) for each in findings.layers]

    def scope(self, findings: Findings, mode: str) -> Scope:
        subject = self._subject
        example = {i: leaf.shape for i, leaf in enumerate(subject.graphs[0].inputs)}

        def shapes(changed: found.Shapes) -> tuple[tuple[int, ...], ...]:
            return tuple({**example, **changed}.values())

        not_reached = [
            self._warning(remark).on_one_line()
            for remark in findings.remarks
            if isinstance(remark, found.Unreached | found.Unread | found.Unconfirmed)
        ]
        not_reached += [
            f"an input of {self._shapes(each)}, which is too costly to evaluate"
            for each in {tuple(each.items()): each for each in findings.skipped_shapes}.values()
        ]
        not_reached += [
            f"an input of {self._shapes(each)}, which only the source takes"
            for each in findings.one_sided_shapes
        ]
        lines = (origin.line for graph in subject.graphs for origin in graph.callbacks)
        not_reached += [
            f"a branch that calls back into Python, at {line}" for line in dict.fromkeys(lines)
        ]
        if findings.difference is not None:
            not_reached.append("what comes after the first difference, and other shapes")
        return Scope(
            modes=(mode,),
            shapes=(shapes({}), *map(shapes, findings.shapes)),
            any_weights=subject.plan is not None,
            identical=findings.identical,
            tested=findings.tested,
            not_reached=tuple(not_reached),
            repeated=findings.repeated,
        )

    def notes(self, findings: Findings) -> list[str]:
        notes = [
            f"The target's {f'output {p.target}' if p.target else 'output'} is the source's with "
            f"its axes in the order {p.layout.axes}."
            for p in findings.outputs
            if p.layout is not None and not p.layout.keeps_order and findings.difference is None
        ]
        if fixed := self._fixed_arguments():
            notes.append(
                f"These stay as given, and other values of them are not verified: {listing(fixed)}."
            )
        names, leaves = self._subject.functions[0].inputs.names(), self._subject.graphs[0].inputs
        masks = [
            i
            for i, d in self._subject.domains.items()
            if d.sort is Sort.MASK and leaves[i].dtype != bool
        ]
        if masks:
            notes.append(
                f"These are taken to be masks of two values: {listing(names[i] for i in masks)}. "
                "If one can hold others, give an example that does."
            )
        return notes

    def _fixed_arguments(self) -> list[str]:
        subject, fixed = self._subject, {}
        varied = (
            set(subject.domains),
            {i for i, link in subject.examples.links.items() if link.source in subject.domains},
        )
        for side, function in enumerate(subject.functions):
            names = [
                name for i, name in enumerate(function.inputs.names()) if i not in varied[side]
            ]
            names += [name for name, leaf in function.inputs.leaves().items() if not is_array(leaf)]
            names += dict(structure_of(function.model).options.bound.get())
            for name in names:
                fixed[name] = name if name in fixed else f"the {_side(side == 0)}'s {name}"
        return list(fixed.values())


def _divergence(cause: Cause, sentence: str, source: Place, target: Place) -> Divergence:
    return Divergence(
        sentence,
        target.path,
        target.line,
        source.path,
        source.line,
        cause.value,
        target.step,
        source.step,
    )


def witness_of(shown: Shown) -> Witness:
    (theirs, ours), arrays = shown.inputs, shown.arrays or (None, None)
    return Witness(theirs.args, theirs.kwargs, arrays[0], ours.args, ours.kwargs, arrays[1])
