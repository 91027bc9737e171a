"""Tracing again with each setting changed, so that no width is explained by chance."""

from __future__ import annotations

import ast
import dataclasses
import functools
import itertools
import re
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

import jax

from bridge._core.leaves import is_array
from bridge._core.modes import MODE_FLAGS
from bridge._core.progress import Progress
from bridge._core.types import PyTree, Shape
from bridge._translate.draft import Example
from bridge._translate.hoisting.facts import Facts
from bridge._translate.hoisting.fitting import is_integer
from bridge._translate.hoisting.knobs import Knob, Path, changed, knobs_in, resized_example
from bridge._translate.hoisting.subject import Setting, Subject
from bridge._translate.hoisting.syntax import last_name, literal
from bridge._translate.hoisting.vocabulary import SOUNDS_LIKE_A_WIDTH

# How many layers all further traces may call together. A count, so that each run writes the same.
_BUDGET = 2400
_LEAST, _PAIRS, _WITHIN = 8, 6, 9
_SOUNDS_LIKE_A_DEPTH = re.compile(r"layers?$|layers_|depths?$|blocks|stage_sizes|^num_res|repeats")
_SOUNDS_LIKE_AN_INDEX = re.compile(r"(?:^|_)(?:id|idx|index|axis|seed)$")


class _Branch(NamedTuple):
    """A changed setting that ran new code and gave other weights, and the names in that code."""

    knob: Knob
    names: set[str]


class Variations:
    """Attributes: base: The smallest configuration so far, which the others are changes of."""

    def __init__(self, subject: Subject, facts: Facts, first: Setting, shapes: PyTree) -> None:
        self.subject, self.facts = subject, facts
        self.base = dataclasses.replace(first, values=subject.settings(facts))
        self._shapes = _shapes(shapes)
        self._spent, self._count = 0, 0
        self._was_empty = _has_empty_arrays(facts)
        self._sizes: list[Knob] = []
        self._switches: list[tuple[Path, object]] = []
        self._branches: list[_Branch] = []
        self._wider: list[Example] = []
        self._other_batch: Example | None = None
        self._allowed: dict[Path, object] = {}
        self._tried: set[Path] = set()

    def trace(self, progress: Progress) -> None:
        for knob in self._all():
            if _SOUNDS_LIKE_A_DEPTH.search(knob.name):
                self._shrink(knob)
        self._batch()
        self._inputs()
        while knobs := [knob for knob in self._all() if knob.path not in self._tried]:
            for i, knob in enumerate(knobs):  # A new branch may read further settings.
                progress(i, len(knobs), "Tracing other configurations")
                self._tried.add(knob.path)
                if self._spent < _BUDGET or self._count < _LEAST:
                    self._vary(knob)
        for a, b in list(itertools.combinations(self._switches, 2))[:_PAIRS]:
            if self._spent < 2 * _BUDGET:  # One new branch may be inside another.
                self._attempt("two settings", dict([a, b]))
        turns = itertools.zip_longest(*map(self._within, self._branches))
        for changes, example in [c for turn in turns for c in turn if c][:_WITHIN]:
            if self._spent < _BUDGET:
                self._attempt("a size in a branch", changes, example)

    def _within(self, branch: _Branch) -> Iterator[tuple[dict[Path, object], Example | None]]:
        """One trace of a branch cannot tell its widths apart, so the sizes change there too."""
        path, value = branch.knob
        if is_integer(value):
            yield {path: 2 * value}, self._other_batch
        sizes = [k for k in self._sizes if k.path != path]
        for knob in sorted(sizes, key=lambda k: k.name not in branch.names)[:3]:
            yield {path: value, knob.path: self._allowed[knob.path]}, self._other_batch
        for example in self._wider[:1]:
            yield {path: value}, example

    def _all(self) -> list[Knob]:
        nodes = [node for function in self.facts.activations for node in ast.walk(function)]
        read = {node.attr for node in nodes if isinstance(node, ast.Attribute)}
        found = [k for k in knobs_in(self.base.values, (), read) if k.name not in MODE_FLAGS]

        def rank(knob: Knob) -> tuple[int, int]:
            is_size = type(knob.value) is not bool and isinstance(knob.value, int | tuple | list)
            kind = (
                0
                if is_size and SOUNDS_LIKE_A_WIDTH.search(knob.name)
                else 1
                if isinstance(knob.value, bool | str)
                else 2
                if is_size
                else 3
            )
            return [k.name for k in found[: found.index(knob)]].count(knob.name), kind

        return sorted(found, key=rank)

    def _attempt(
        self,
        name: str,
        changes: Mapping[Path, object],
        example: Example | None = None,
        facts: Facts | None = None,
    ) -> tuple[Setting, list[Shape]] | None:
        facts = facts or self.facts
        before = len(facts.keys)
        try:
            values = functools.reduce(
                lambda v, item: changed(v, *item), changes.items(), self.base.values
            )
            setting = Setting(f"{name} #{self._count}", values, example or self.base.example)
            self._count += 1
            shapes = _shapes(self.subject.trace(setting, setting.example, "train", facts))
        except Exception:  # The model does not allow this.
            self._spent += len(self._shapes) // 8
            return None
        self._spent += len(facts.keys) - before
        return setting, shapes

    def _shrink(self, knob: Knob) -> None:
        if is_integer(knob.value) and knob.value > 2:
            new: object = 2
        elif isinstance(knob.value, tuple | list) and knob.value and max(knob.value) > 1:
            new = type(knob.value)(min(n, 2 if i == 1 else 1) for i, n in enumerate(knob.value))
        else:
            return
        found = self._attempt(knob.name, {knob.path: new})
        if found is not None and len(found[1]) < len(self._shapes):
            self.base, self._shapes = found
            self._tried.add(knob.path)

    def _batch(self) -> None:
        """So that no width is taken for the batch size."""
        example = self.base.example
        sizes = {
            x.shape[0]
            for x in jax.tree.leaves((example.args, example.kwargs))
            if is_array(x) and x.ndim
        }
        other = (
            resized_example(example, {min(sizes): min(sizes) + 1}, slice(0, 1)) if sizes else None
        )
        if self._attempt("the batch size", {}, other) is not None:
            self._other_batch = other

    def _inputs(self) -> None:
        example = self.base.example
        arrays = [
            x for x in jax.tree.leaves((example.args, example.kwargs)) if is_array(x) and x.ndim
        ]
        for width in sorted({x.shape[-1] for x in arrays}):
            for new in (2 * width + 1, 2 * width):
                wider = resized_example(example, {width: new}, slice(-1, None))
                if (found := self._attempt("the input's width", {}, wider)) is not None:
                    self._wider += [wider] if found[1] != self._shapes else []
                    break
        if middle := {n: 2 * n for x in arrays for n in x.shape[1:-1]}:
            self._attempt("the input's size", {}, resized_example(example, middle, slice(1, -1)))

    def _vary(self, knob: Knob) -> None:
        for new in self._alternatives(knob):
            seen, ran = len(self.facts.made), {*self.facts.reached, *self.facts.made}
            found = self._attempt(knob.name, {knob.path: new})
            if len(self.facts.made) > seen + 1:
                self._switches.append((knob.path, new))
            if found is None and (example := self._following(knob.value, new)) is not None:
                found = self._attempt(knob.name, {knob.path: new}, example)
            code = {*self.facts.reached, *self.facts.made} - ran
            if code and found is not None and found[1] != self._shapes:
                names = {last_name(n) for node in code for n in ast.walk(node)}
                self._branches.append(_Branch(Knob(knob.path, new), names))
            if found is not None and not isinstance(knob.value, str):
                if found[1] != self._shapes and knob.value and not isinstance(knob.value, bool):
                    self._sizes.append(knob)
                    self._allowed[knob.path] = new
                return

    def _following(self, old: object, new: object) -> Example | None:
        """The example for a setting that has to equal one of the input's sizes."""
        example = self.base.example
        shapes = [x.shape for x in jax.tree.leaves((example.args, example.kwargs)) if is_array(x)]
        if not (is_integer(old) and is_integer(new) and any(old in s[1:] for s in shapes)):
            return None
        return resized_example(example, {old: new}, slice(1, None))

    def _alternatives(self, knob: Knob) -> Sequence[object]:
        value = knob.value
        if isinstance(value, bool):
            return [not value]
        if value == 0 and not _SOUNDS_LIKE_AN_INDEX.search(knob.name):
            return [3]
        if isinstance(value, int):
            return [2 * value, *([value // 2] if value > 1 else [])] if value > 0 else []
        if isinstance(value, tuple | list):
            apart = type(value)(n * (2, 5, 3, 7, 4, 6)[i % 6] for i, n in enumerate(value))
            first = type(value)([2 * n for n in value[:1]] + list(value[1:]))
            is_wide = bool(value) and min(value) >= 4
            later = type(value)([*value[:1], *apart[1:]])
            return (
                [apart, later, type(value)(2 * n for n in value)]
                if is_wide
                else [first]
                if value
                else []
            )
        if value is None:
            return (
                [40]
                if re.search(rf"size$|inner|{SOUNDS_LIKE_A_WIDTH.pattern}", knob.name)
                and "init" not in knob.name
                else []
            )
        compared: list[object] = []
        for node in (n for function in self.facts.activations for n in ast.walk(function)):
            if isinstance(node, ast.Compare) and last_name(node.left) == knob.name:
                other = literal(node.comparators[0])
                compared += other if isinstance(other, list | tuple) else [other]
        others = [
            text for text in dict.fromkeys(compared) if isinstance(text, str) and text != value
        ]
        others = [text for text in others if self.subject.may_become(str(value), text)]
        return others[:3] or (["other"] if compared else [])

    def unseen(self) -> tuple[Setting, Facts] | None:
        """A configuration that differs from all that were traced, with its own trace."""
        knobs = [
            k
            for k in self._sizes
            if "vocab" not in k.name and self.subject.can_rebuild(k.path, self._sizes[0].path)
        ]
        knobs = [k for k in knobs if max(jax.tree.leaves(k.value)) <= 4096]
        knobs = [k for k in knobs if not _SOUNDS_LIKE_A_DEPTH.search(k.name)][:3] or knobs[:1]

        def third(value: object, allowed: object) -> object:
            if isinstance(value, tuple | list) and isinstance(allowed, tuple | list):
                return type(value)(map(third, value, allowed))
            if value == allowed or not is_integer(value):
                return value
            return value * 3 if value < 256 else value * 3 // 4

        for chosen in [knobs, *([knob] for knob in knobs)] if knobs else []:
            changes = {knob.path: third(knob.value, self._allowed[knob.path]) for knob in chosen}
            name = ", ".join(f"{knob.name}={changes[knob.path]}" for knob in chosen)
            examples = [None, *(self._following(k.value, changes[k.path]) for k in chosen)]
            for example in [e for i, e in enumerate(examples) if e is not None or i == 0]:
                found = self._attempt(name, changes, example, facts := Facts())
                if found is not None and (self._was_empty or not _has_empty_arrays(facts)):
                    return found[0], facts
        return None


def _has_empty_arrays(facts: Facts) -> bool:
    """As when a patch is larger than the image. The layers after it then show nothing."""
    values = (v for steps in facts.steps.values() for step in steps for v in step.values.values())
    return any(is_array(value) and 0 in value.shape for value in values)


def _shapes(arrays: PyTree) -> list[Shape]:
    return [leaf.shape for leaf in jax.tree.leaves(arrays)]
