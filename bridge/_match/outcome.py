"""Writing down what a search found: the plan, what it leaves out, and what the user should know."""

from __future__ import annotations

from collections.abc import Iterator, Mapping

import numpy as np

from bridge._core.errors import listing
from bridge._core.inside import step_counts
from bridge._core.leaves import is_abstract, to_host
from bridge._graph.nodes import first_uses
from bridge._match import crossing, statistics
from bridge._match.attempt import Attempt, names_of
from bridge._match.derive import Derivation
from bridge._match.hints import unreached_recipe
from bridge._match.state import State
from bridge._match.task import Guess, Match, Obstacle, Task
from bridge._plan import steps as recipes
from bridge._plan.entries import slots
from bridge._plan.plan import Plan

# Stands in for weights that a failed search could not place. With zeros, a residual branch would
# vanish and seem to agree.
_STAND_IN = 1 / 16


class Outcome:
    def __init__(self, task: Task, integers: Mapping[str, str]) -> None:
        self._task, self._integers = task, integers
        self._source, self._target = (function.model for function in task.functions)
        self._slots = slots(self._source), slots(self._target)
        self._read = [{leaf.params["path"] for leaf in first_uses(g)} for g in task.graphs]

    def _derived(self, attempt: Attempt, state: State) -> Derivation:
        def is_zero(path: str) -> bool:
            array = self._task.arrays[1][path]
            return not is_abstract(array) and not to_host(array).any()

        derived = Derivation(attempt.placements(state), is_zero)
        copies = {
            path: [{"op": "source", "path": origin}] for path, origin in self._integers.items()
        }
        for path, steps in {**copies, **self._task.hints.steps}.items():
            derived.steps[path] = steps
            derived.taken.update(recipes.sources_of(steps))
        return derived

    def _plan(self, derived: Derivation) -> Plan:
        ours = {path: slot for path, slot in self._slots[1].items() if path in derived.steps}
        steps = {path: derived.steps[path] for path in ours}
        return Plan(self._slots[0], ours, steps, derived.requirements)

    def _leftovers(self, derived: Derivation) -> tuple[list[str], list[str]]:
        """The source's parameters that are not used, and the target's that are not filled."""
        done = derived.taken, {*derived.steps, *derived.kept}
        unused, unfilled = (
            [
                path
                for path, slot in side.items()
                if slot.collection == "params" and path not in known
            ]
            for side, known in zip(self._slots, done, strict=True)
        )
        return unused, unfilled

    def failure(self, attempt: Attempt) -> Match:
        state, homeless = attempt.search.guess()
        derived, guessed = self._derived(attempt, attempt.state), self._derived(attempt, state)
        for path in derived.padded:  # A stack that the search got only partly through.
            derived.steps.pop(path, None)
        for path in self._read[1].difference(guessed.steps, guessed.kept):
            if self._task.graphs[1].weights[path].is_float:
                shape = list(self._slots[1][path].shape)
                guessed.steps[path] = [{"op": "full", "shape": shape, "value": _STAND_IN}]
        guess = Guess(
            attempt.reading.inputs,
            self._plan(guessed),
            names_of(homeless),
            attempt.search.budget if attempt.search.is_spent else None,
        )
        return Match(self._plan(derived), guess, leftovers=_listed(*self._leftovers(guessed)))

    def success(self, attempt: Attempt) -> Match:
        hints, derived = self._task.hints, self._derived(attempt, attempt.state)
        warnings = list(self._fill_unreached(derived))
        crossing.uncross(derived.steps, self._task.functions, {*hints.paths, *hints.steps})
        notes = statistics.complete(derived.steps, self._source, self._target)
        plan = self._plan(derived)
        if undetermined := attempt.undetermined():
            sentence = (
                f"the output does not depend on {listing(undetermined)} for this example, so "
                "their place cannot be told. Give a longer or more varied example, or hints="
            )
            return Match(plan, obstacle=Obstacle(sentence, target_path=undetermined[0]))
        if obstacle := self._unpaired(derived) or self._lost(derived):
            return Match(plan, obstacle=obstacle)
        warnings += self._one_sided(derived)
        return Match(plan, warnings=warnings, notes=[*notes, *self._notes(derived)])

    def _fill_unreached(self, derived: Derivation) -> Iterator[str]:
        """By hint, or from an unread namesake. Yields warnings, since none is verified."""
        theirs, ours = self._slots
        namesakes = {
            path: path
            for path, slot in ours.items()
            if slot.collection != "rngs" and path in theirs and theirs[path].shape == slot.shape
            if path not in self._read[0] | self._read[1]
        }
        verified = dict(derived.steps)
        for path, origin in {**namesakes, **self._task.hints.paths}.items():
            if path in verified:
                continue
            steps = unreached_recipe(path, origin, verified, self._source, self._target)
            if ours[path].collection != "params" and path not in self._task.hints.paths:
                steps = [{"op": "source", "path": origin}]
            if steps is None:
                derived.problems.append(
                    f"the hint fills {path} {ours[path].shape} from {origin} "
                    f"{theirs[origin].shape}, but its layout cannot be told without running it; "
                    "give an example that reaches it, or a function as the hint"
                )
                continue
            derived.steps[path] = steps
            derived.taken.add(origin)
            if ours[path].collection != "params":
                continue  # Such as a counter, which only training reads.
            yield (
                f"{path} is filled from {origin} by its name or a hint ({recipes.summary(steps)}). "
                "The example does not reach it, so that is not verified."
            )

    def _unpaired(self, derived: Derivation) -> Obstacle | None:
        """What only one model holds and never reads is no obstacle: the checker reports it."""
        leftovers = self._leftovers(derived)
        is_read = any(
            read.intersection(paths) for read, paths in zip(self._read, leftovers, strict=True)
        )
        if not (derived.problems or is_read or all(leftovers)):
            return None
        sentence = "; ".join(derived.problems) or (
            "some parameters have no counterpart. A layer is missing or of another size, or "
            "the example never reaches them: then name each pair, as "
            "hints={target_path: source_path}"
        )
        return Obstacle(f"{sentence}. {'. '.join(_listed(*leftovers))}")

    def _lost(self, derived: Derivation) -> Obstacle | None:
        """Without real weights, this is found out when the plan is applied."""
        for steps, value in derived.requirements:
            arrays = {path: self._source[path].value for path in recipes.sources_of(steps)}
            if any(map(is_abstract, arrays.values())):
                continue
            if (recipes.run(steps, lambda path, a=arrays: to_host(a[path]), np) != value).any():  # type: ignore[misc]
                sentence = (
                    f"the target has no place for {listing(arrays)}, which is not all {value:g}, "
                    "so weights would be lost. Add that bias or layer to the target"
                )
                return Obstacle(sentence, source_path=next(iter(arrays)))
        return None

    def _one_sided(self, derived: Derivation) -> Iterator[str]:
        """Warnings on the weights that only one model has."""
        for steps, value in derived.requirements:
            if (path := recipes.sources_of(steps)[0]) not in derived.held:
                yield (
                    f"The target has no place for {path}. It is all {value:g} and is dropped, but "
                    "could have changed in training."
                )
        for path in dict.fromkeys(derived.invented):
            yield (
                f"The source has no counterpart for {path}, or for part of it. That is filled so "
                "as to have no effect, but can change in training."
            )
        if derived.cut:
            yield f"The source never reads a part of {listing(derived.cut)}, which is dropped."
        if derived.padded:
            yield f"The target never reads a part of {listing(derived.padded)}, which is all zero."
        if empty := [path for path in derived.kept if is_abstract(self._task.arrays[1][path])]:
            yield f"{listing(empty)} may hold anything, and is all zero. Initialise it to train it."
        known = {*derived.steps, *derived.kept, *step_counts(self._target)}
        rest = {path: slot for path, slot in self._slots[1].items() if path not in known}
        if state := [p for p, slot in rest.items() if slot.collection not in ("rngs", "params")]:
            yield (
                "This state has no counterpart that the example reaches, and keeps the target's "
                f"own values: {listing(state)}."
            )

    def _notes(self, derived: Derivation) -> Iterator[str]:
        streams = [
            path
            for path, slot in self._slots[1].items()
            if slot.collection == "rngs" and path not in derived.steps
        ]
        sentences = {
            "Random streams keep the target's own values: {}.": streams,
            "These keep the target's own values: {}.": derived.kept,
            "The source has constants where the target stores {}. Keep them out of training.": (
                derived.constant
            ),
            "The target has constants where the source stores {}. The port holds for their "
            "present values.": derived.held,
        }
        for sentence, paths in sentences.items():
            if paths:
                yield sentence.format(listing(dict.fromkeys(paths), 4))


def _listed(unused: list[str], unfilled: list[str]) -> list[str]:
    lists = {"Target parameters not filled": unfilled, "Source parameters not used": unused}
    return [f"{title}: {listing(names, 40)}" for title, names in lists.items() if names]
