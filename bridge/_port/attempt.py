"""One attempt at a port: search, then derive and verify the plan, or explain the failure."""

from __future__ import annotations

import dataclasses
from typing import Any, NoReturn

import jax
import numpy as np

from bridge._core.errors import listing
from bridge._core.leaves import dtype_of, is_abstract, is_key, place, placement_of, to_host
from bridge._core.model import Model
from bridge._core.progress import Progress
from bridge._plan import steps as recipes
from bridge._plan.plan import Plan
from bridge._port import outputs, probes, statistics
from bridge._port.causes import Difference
from bridge._port.derive import Derivation
from bridge._port.diagnose import Diagnosis, located
from bridge._port.report import Divergence
from bridge._port.result import Ported, PortError
from bridge._port.search import BudgetSpent, Search
from bridge._port.side import Side, bits
from bridge._port.units import Unit
from bridge._port.verify import Pair, concrete, float_positions, loaded


class Attempt:
    def __init__(
        self, pair: Pair, hints: dict[str, str], progress: Progress, fixed: Any, gentle: bool
    ) -> None:
        self.pair, self.hints, self.progress, self.report = pair, dict(hints), progress, pair.report
        source, target = pair.source, pair.target
        self.arrays = [statistics.settled(model, model._arrays) for model in (source, target)]
        self.inputs = pair.examples.fresh(1) if not gentle else pair.examples.given
        for function, inputs in zip(pair.functions, self.inputs, strict=True):
            function.inputs = inputs
        self.source = self._side(0, source, fixed[0])
        self.target = self._side(1, target, fixed[1])
        self.integers = self._pair_integers()
        if self.integers:
            self.target = self._side(1, target, fixed[1])
        probes.fill_with_probes(self.source, self.arrays[0], gentle)
        self.search = Search(self.source, self.target, hints, pair.examples.transposed)
        progress(stage="Matching weights")
        try:
            self.found, self.spent = self.search.run(progress), False
        except BudgetSpent:
            self.found, self.spent = False, True

    def _side(self, number: int, model: Model, fixed: list[int]) -> Side:
        graph = self.pair.trace(
            number, self.arrays[number], float_positions(model).difference(fixed)
        )
        return Side(graph, model.paths(), model._layout.entries)

    def _pair_integers(self) -> dict[str, str]:
        """Integer arrays that the output reads pair up by hint, or by a unique shape."""
        groups: dict[Any, tuple[list[str], list[str]]] = {}
        for number, (side, model) in enumerate(
            ((self.source, self.pair.source), (self.target, self.pair.target))
        ):
            counters = {s.counter for s in statistics.statistics_of(model).values()}
            needed = set(side.machine.nodes)
            for name, leaf in zip(model.paths(), side.graph.leaves, strict=True):
                if (
                    leaf in needed
                    and not leaf.is_float
                    and not is_key(leaf.value)
                    and name not in counters
                    and model[name].collection != "rngs"
                ):
                    groups.setdefault((leaf.shape, leaf.dtype), ([], []))[number].append(name)
        found = {
            ours[0]: theirs[0] for theirs, ours in groups.values() if len(theirs) == len(ours) == 1
        }
        found.update(
            {
                n: self.hints[n]
                for theirs, ours in groups.values()
                for n in ours
                if self.hints.get(n) in theirs
            }
        )
        for ours, theirs in found.items():
            self.arrays[1][self.pair.target._layout.index[ours]] = self.pair.source[theirs].value
        return found

    def _refuse(self, divergence: Divergence, plan: Plan, details: Any = ()) -> NoReturn:
        self.report.first_divergence = divergence
        lines = [
            f"Cannot port: {divergence}",
            *details,
            *(f"Warning: {w}" for w in self.report.warnings),
        ]
        raise PortError("\n".join(lines), self.report, plan)

    def _leftovers(self, derived: Derivation) -> list[str]:
        params = self.pair.target._layout.by_collection.get("params", ())
        unfilled = [
            name for i in params if (name := self.pair.target._layout.names[i]) not in derived.steps
        ]
        lists = (
            ("Target parameters not filled", unfilled),
            ("Source parameters not used", derived.unused(self.pair.source)),
        )
        return [f"{title}: {listing(names, 40)}" for title, names in lists if names]

    def _explain_failure(self) -> NoReturn:
        search, models = self.search, (self.pair.source, self.pair.target)
        self.target.machine.store[:] = 0
        for choices in (*(decision.choices for decision in search.best), search.guess):
            for number, choice in choices.items():
                search.fill(number, choice)
        derived = Derivation(self.source, self.target, search.best)
        for addresses, value in derived.silenced:
            self.source.machine.store[addresses] = value
        for side in (self.source, self.target):
            side.machine.reset()
        point = search.checkpoints[len(search.best)]
        diagnosis = Diagnosis(
            self.source.machine,
            self.target.machine,
            [point.node],
            max(1e-4, 4 * max((d.error for d in search.best), default=0)),
        )
        divergence, self.report.layers = diagnosis.first_divergence(), diagnosis.layers()
        placed = {number for decision in search.best for number in decision.choices} | set(
            search.guess
        )
        homeless = [i for i in bits(self.target.upstream[point.node]) if i not in placed]
        if homeless and "recurrent cell" not in divergence.cause:
            names = listing(
                dict.fromkeys(self.target.name_of(self.target.units[i]) for i in homeless), 4
            )
            cause = (
                f"nothing at this depth of the source fits {names}: a missing layer, or one of "
                "another size, tie or wiring"
            )
            divergence = dataclasses.replace(divergence, cause=f"{cause} ({divergence.cause})")
        if self.spent:
            cause = (
                f"the search ran out of its budget of {search.budget} tries; hints= narrows it. "
                f"So far: {divergence.cause}"
            )
            divergence = dataclasses.replace(divergence, cause=cause)
        self._refuse(
            divergence,
            derived.plan(*models),
            [
                *self._leftovers(derived),
                "Make the target compute what the source does there, then port again.",
            ],
        )

    def _undetermined(self) -> list[str]:
        """Units that the example reaches but does not depend on, so that any choice passes."""
        ends = list(self.target.graph.outputs.values())
        found: list[str] = []
        for decision in self.search.decisions:
            inert = [
                n for n in decision.inert if not self.search.matters(n, decision.choices[n], ends)
            ]
            units = [
                self.target.units[n]
                for n in inert
                if not self.search._is_hinted(self.target.units[n])
            ]
            if len(units) > 1 or not all(
                isinstance(unit, Unit) for unit in units
            ):  # One product alone is what is left over.
                found += map(self.target.name_of, units)
        return list(dict.fromkeys(found))

    def finish(self) -> Ported:
        pair, report = self.pair, self.report
        pair.note_near_misses(self.source.machine, self.target.machine)
        if not self.found:
            self._explain_failure()
        self.progress(stage="Writing the plan")
        undetermined = self._undetermined()
        report.layers = Diagnosis(
            self.source.machine,
            self.target.machine,
            list(self.target.graph.outputs.values()),
            self.search.loose,
        ).layers()
        derived = Derivation(self.source, self.target, self.search.decisions)
        derived.steps.update(
            {ours: [{"op": "source", "path": theirs}] for ours, theirs in self.integers.items()}
        )
        report.warnings += derived.follow_hints(self.hints, pair.source, pair.target)
        report.notes += statistics.complete(derived.steps, pair.source, pair.target)
        plan = derived.plan(pair.source, pair.target)
        if report.first_divergence is not None:
            self._refuse(report.first_divergence, plan)
        if undetermined:
            cause = (
                f"the output does not depend on {listing(undetermined)} for this example, so "
                "their place cannot be told. Give a longer or more varied example, or hints="
            )
            self._refuse(Divergence(cause, undetermined[0]), plan)
        if (leftovers := self._leftovers(derived)) or derived.problems:
            cause = "; ".join(derived.problems) or (
                "some parameters have no counterpart. A layer is missing or of another size, or "
                "the example never reaches them: then name each pair, as "
                "hints={target_path: source_path}"
            )
            self._refuse(Divergence(f"{cause}. {'. '.join(leftovers)}"), plan)
        self._note_one_sided(derived, plan)
        del derived
        return Ported(self._verified(plan), plan, report)

    def _note_one_sided(self, derived: Derivation, plan: Plan) -> None:
        source, target, report = self.pair.source, self.pair.target, self.report
        for steps, value in plan._requirements:
            (name,) = recipes.sources_of(steps)
            if (recipes.run(steps, lambda path: to_host(source[path].value), np) != value).any():
                leaf = self.source.graph.leaves[source._layout.index[name]]
                use = next(node for node in self.source.machine.nodes if leaf in node.inputs)
                cause = (
                    f"the target has no place for {name}, which is not all {value:g}, so weights "
                    "would be lost. Add that bias or layer to the target"
                )
                self._refuse(
                    located(Difference(cause, use, None), self.source.machine, self.target.machine),
                    plan,
                )
            report.warnings.append(
                f"The target has no place for {name}. It is all {value:g} and is dropped, but "
                "could have changed in training."
            )
        for name in dict.fromkeys(derived.invented):
            report.warnings.append(
                f"The source has no counterpart for {name}, or for part of it. That is filled so "
                "as to have no effect, but can change in training."
            )
        kept = [(name, target[name].collection) for name in target if name not in plan._steps]
        if streams := [name for name, collection in kept if collection == "rngs"]:
            report.notes.append(
                f"Random streams keep the target's own values: {listing(streams, 4)}."
            )
        if state := [name for name, collection in kept if collection != "rngs"]:
            report.warnings.append(
                "This state has no counterpart that the example reaches, and keeps the target's "
                f"own values: {listing(state)}."
            )
        if not self.pair.examples.can_vary:
            report.warnings.append(
                "No new inputs could be made from the example, so it is the only input that was "
                "verified."
            )
        ours, theirs = (side.machine.outputs() for side in (self.target, self.source))
        for pairing in outputs.pair(ours, theirs, self.pair.examples.transposed):
            if list(pairing.axes) != sorted(pairing.axes):
                report.notes.append(
                    f"The target's output {pairing.target} is the source's with its axes in the "
                    f"order {pairing.axes}."
                )

    def _verified(self, plan: Plan) -> Model:
        pair, machine = self.pair, self.source.machine
        self.progress(stage="Verifying")
        graphs = self.source.graph, self.target.graph
        del self.search, self.target
        probe = [
            place(
                np.asarray(
                    machine.region(leaf) if leaf.dtype.kind == "c" else machine.region(leaf).real,
                    dtype_of(real),
                ),
                placement_of(real),
            )
            if leaf in machine.start
            else array
            for leaf, array, real in zip(
                graphs[0].leaves, self.arrays[0], pair.source._arrays, strict=True
            )
        ]
        del self.source, machine
        probe = statistics.settled(pair.source, probe)
        real = list(pair.source._arrays)
        for name, arrays, inputs in (
            ("probe weights, new input", probe, pair.examples.fresh(2)),
            ("real weights, new input", real, pair.examples.fresh(3)),
            ("real weights, the example", real, pair.examples.given),
        ):
            result = None  # Frees the last filled copy before the next is made.
            result = apply_plan(pair, plan, arrays)
            if not pair.check(
                name, (arrays, result), inputs, required=inputs is pair.examples.given
            ):
                self._explain_mismatch(plan, (arrays, result), inputs)
            probe.clear()
        return Model(pair.target._structure, result)

    def _explain_mismatch(self, plan: Plan, arrays: Any, inputs: Any) -> NoReturn:
        pair, machines = self.pair, []
        for side, model in enumerate((pair.source, pair.target)):
            pair.functions[side].inputs = inputs[side]
            machines.append(
                loaded(pair.trace(side, arrays[side], float_positions(model)), model, arrays[side])
            )
        check = self.report.checks[-1]
        divergence = pair.explain(machines[0], machines[1], check.error)
        self._refuse(
            divergence,
            plan,
            [
                f"With {check.name}, the relative error is {check.error:.1e}, over the tolerance "
                f"of {check.tolerance:.1e}."
            ],
        )


def _is_in_host_memory(array: Any) -> bool:
    devices = array.devices() if isinstance(array, jax.Array) else ()
    return len(devices) < 2 and all(device.platform == "cpu" for device in devices)


def apply_plan(pair: Pair, plan: Plan, arrays: list[Any]) -> list[Any]:
    """The target's arrays from the source's, each placed as it is made."""
    target = pair.target
    result = list(target._arrays)
    if all(is_key(a) or _is_in_host_memory(a) for a in arrays):  # NumPy has nothing to compile.
        arrays = [a if is_key(a) else to_host(a) for a in arrays]
    for name, value in plan._apply(dict(zip(pair.source.paths(), arrays, strict=True))):
        old = result[i := target._layout.index[name]]
        sharding, pinned = placement_of(old), placement_of(value)
        if not is_key(value):
            is_elsewhere = pinned and (not sharding or pinned.device_set != sharding.device_set)
            value = (to_host(value) if is_elsewhere else value).astype(dtype_of(old), copy=False)
        result[i] = place(value, sharding)
    return [place(concrete(a), placement_of(a)) if is_abstract(a) else a for a in result]
