"""From a Linen or Haiku model to a draft."""

from __future__ import annotations

import ast
import contextlib
import functools
import importlib
import sys
import types
import warnings
from collections.abc import Hashable, Iterator

from flax import nnx

from bridge._core.errors import BridgeTypeError, BridgeValueError
from bridge._core.inside import arrays_of, structure_of
from bridge._core.model import Model
from bridge._core.progress import Progress
from bridge._core.types import PyTree
from bridge._translate.building import quick_key
from bridge._translate.draft import Draft, Example, Problem, Variant
from bridge._translate.hoisting import flow
from bridge._translate.hoisting.decoding import check_decoding, second_call, shapes_of_call
from bridge._translate.hoisting.facts import Facts, width_of
from bridge._translate.hoisting.lines import Line
from bridge._translate.hoisting.program import Program, Unit
from bridge._translate.hoisting.sites import survey, survey_unit
from bridge._translate.hoisting.subject import Needs, Setting, Subject
from bridge._translate.hoisting.tracing import is_the_observers
from bridge._translate.hoisting.varying import Variations
from bridge._translate.hoisting.writer import Writer
from bridge._translate.libraries import STANDARD_IMPORTS
from bridge._translate.loading import first_line
from bridge._translate.values import Unspellable

_SUBJECTS = {"linen": "LinenSubject", "haiku": "HaikuSubject"}
_ROUNDS = 8
_UNWATCHED = (ast.FunctionDef, ast.ClassDef, ast.Global, ast.Nonlocal)


def draft(old: Model, examples: list[Example], progress: Progress) -> Draft:
    if not hasattr(native := structure_of(old).native(arrays_of(old))[0], "apply"):
        raise BridgeTypeError(
            f"translate needs the model's code, but this {type(native).__name__} holds only its "
            "weights. Give bridge.view(module, variables), or bridge.view(transformed, params)."
        )
    module = importlib.import_module(f"bridge._translate.hoisting.{old.backend}_subject")
    subject: Subject = getattr(module, _SUBJECTS[old.backend])(old, examples)
    _check_example(old, examples[0])
    first, facts = Setting("as given", {}, examples[0]), Facts()
    with warnings.catch_warnings(action="ignore"):
        try:
            shapes = [_traced(subject, first, example, facts, progress) for example in examples]
            decodes = [e for e, made in zip(examples, shapes, strict=True) if "cache" in made]
            reached = facts.reached.union(*(_reached_by_steps(subject, e) for e in decodes))
            variations = Variations(subject, facts, first, shapes[0])
            variations.trace(progress)
            unseen = variations.unseen()
        finally:
            subject.tracer.instruments.restore()
        progress(stage="Writing")
        writer = _analysed(subject, facts)
        root = subject.root(writer)[0]
        if writer.context.has_cache and root is not None:
            writer.added[root] = [_init_cache(writer, root, examples[0], decodes)]
        # Each layer gains a width and rngs, and on short lines would take one for each argument.
        files = writer.package.finish(lambda: _build(subject, writer, first, facts, root), True)
        problems = [
            p for scope in writer.context.written for p in writer.program.problems.get(scope, ())
        ]
        problems += writer.package.problems
        # What a rule refused is also a name that cannot be gathered. One for each line will do.
        problems = list({(p.file, p.line): p for p in reversed(problems)}.values())[::-1]
        variants = [] if problems or unseen is None else _variant(subject, writer, *unseen)
    return Draft(
        files,
        tuple(problems),
        tuple(sorted(set(_unreached(writer, reached)))),
        writer.package.origins,
        tuple(variants),
        lambda seed: subject.initialised(first, examples[0], quick_key(seed)),
        check_decoding if decodes else None,
        tuple(writer.package.notes),
    )


def _check_example(old: Model, example: Example) -> None:
    """The traces make weights of their own, and so would take an input of the wrong width."""
    try:
        shapes_of_call(old.eval(), example)
    except Exception as error:
        raise _does_not_run(error) from error


def _does_not_run(error: Exception) -> BridgeValueError:
    return BridgeValueError(
        f"The old model does not run on the example: {type(error).__name__}: "
        f"{first_line(error)}. Give arguments that its own apply takes, in both modes."
    )


def _traced(
    subject: Subject, setting: Setting, example: Example, facts: Facts, progress: Progress
) -> PyTree:
    try:
        subject.trace(setting, example, "eval", facts)
        progress()
        return subject.trace(setting, example, "train", facts)
    except Exception as error:
        if is_the_observers(error):
            raise
        raise _does_not_run(error) from error


def _reached_by_steps(subject: Subject, example: Example) -> set[ast.AST]:
    """Some branches run only once there is a cache. Their widths are of no use."""
    facts = Facts()
    with contextlib.suppress(Exception):  # Verification takes the same step, and reports it.
        subject.tracer.trace(second_call(subject.old, example), "decoding", facts)
    return facts.reached


def _analysed(subject: Subject, facts: Facts, exposed: set[ast.AST] | None = None) -> Writer:
    """A class may be asked for its output's width only after it is written, so this repeats."""
    exposed = set(exposed or ())
    for _ in range(_ROUNDS):
        program = Program(subject.dialect, facts, subject.tracer.instruments, set(exposed))
        writer = Writer(program, subject.rules)
        writer.package.special = functools.partial(subject.rules.value, writer.context)
        root, entries = subject.root(writer)
        writer.classes.entries.update(entries)
        classes = {program.dialect.written_class(type(module)) for module in facts.modules.values()}
        own = [
            c for c in classes if not (program.dialect.stock(c) or program.dialect.is_foreign(c))
        ]
        units = [
            program.class_unit(c) for c in sorted(own, key=lambda c: (c.__module__, c.__qualname__))
        ]
        for unit in [*([root] if root else []), *units]:
            survey_unit(unit)
        for scope in list(program.scopes.values()):
            survey(scope)
        flow.settle(program)
        for unit in [*([root] if root else []), *units]:
            writer.classes.prepare(unit)
        if writer.context.wanted <= exposed:
            break
        exposed |= writer.context.wanted
    return writer


def _needs(writer: Writer, known: Writer, facts: Facts) -> Needs:
    """The values of a class's added arguments, as the traces of `known` had them."""

    def values(unit: Unit, key: Hashable) -> dict[str, str]:
        node = unit.definition.node if unit.cls else unit.scopes[0].node
        others = known.program.units[node].needs
        found = {}
        for identity, need in unit.needs.items():
            other = others.get(identity) or next(
                (n for n in others.values() if n.name == need.name), None
            )
            value = other.values.get(key) if other else None
            if value is None and need.input:
                calls = [u.arguments for u in facts.uses.get(key, ()) if u.method == need.input[0]]
                calls += [a.steps[0].names for a in facts.activations.get(node, ()) if a.key == key]
                value = width_of(calls[0].get(need.input[1])) if calls else None
            if value is None and not need.is_optional:
                raise Unspellable(
                    f"no example tells {unit.name}'s {need.name}. Add one that uses it"
                )
            if value is not None:
                found[need.name] = writer.package.spell(value)
        return dict(sorted(found.items(), key=lambda item: item[0] != "in_features"))

    return values


def _build(
    subject: Subject, writer: Writer, setting: Setting, facts: Facts, root: Unit | None
) -> str:
    try:
        text = subject.construction(writer, setting, _needs(writer, writer, facts), facts)
    except Unspellable as error:
        place = Problem("<model>", 0, "the model's arguments", str(error))
        if root is not None:
            place = root.definition.source.problem(
                root.definition.node, f"in its arguments, {error}"
            )
        writer.package.problems.append(place)
        text = "..."
    returns = text.partition("(")[0] if root is None else root.name
    summary = '"""The model, with the configuration that it was translated from."""'
    return f"def build(rngs: nnx.Rngs) -> {returns}:\n    {summary}\n    return {text}\n"


def _variant(subject: Subject, writer: Writer, setting: Setting, facts: Facts) -> list[Variant]:
    """Only the values of the widths that `build` would give are taken from its trace."""
    known = (
        _analysed(subject, _merged(writer.program.facts, facts), writer.program.exposed)
        if _has_other_needs(writer)
        else writer
    )
    try:
        old, text, example = subject.variant(writer, setting, _needs(writer, known, facts), facts)
    except Unspellable:
        return []

    def new(package: types.ModuleType, rngs: nnx.Rngs) -> nnx.Module:
        names: dict[str, object] = {"rngs": rngs}
        used = {n.id for n in ast.walk(ast.parse(text)) if isinstance(n, ast.Name)}
        exec("\n".join(line for name, line in STANDARD_IMPORTS.items() if name in used), names)
        for name, module in list(sys.modules.items()):
            if name.partition(".")[0] == package.__name__:
                names = {**vars(module), **names}
        return eval(text, names)

    return [
        Variant(setting.name.rpartition(" #")[0], old, new, example, example is setting.example)
    ]


def _has_other_needs(writer: Writer) -> bool:
    """Whether a constructor takes more than the plain width of an input."""
    needs = (need for unit in writer.program.units.values() for need in unit.needs.values())
    return any(need.input is None or need.annotation != "int" for need in needs)


def _merged(a: Facts, b: Facts) -> Facts:
    both = Facts()
    for facts in (a, b):
        for name in ("activations", "steps", "made", "uses"):
            for key, items in getattr(facts, name).items():
                getattr(both, name)[key] += items
        both.modules |= facts.modules
        both.keys |= facts.keys
        both.origins |= facts.origins
    return both


def _init_cache(writer: Writer, root: Unit, first: Example, decodes: list[Example]) -> Line:
    """As in Linen, the cache takes its size from one call."""
    entry = root.method("__call__")
    names = (
        [arg.arg for arg in ast.walk(entry.node.args) if isinstance(arg, ast.arg)] if entry else []
    )
    flags = {name: True for name in names if name == "init_cache"}
    for example in decodes[:1]:
        flags |= {
            n: v for n, v in example.kwargs.items() if v is True and first.kwargs.get(n) is not True
        }
    keywords = f"({flags!r} | kwargs)" if flags else "kwargs"
    summary = (
        '"""Start an empty decoding cache. Give inputs of the batch size and the full length."""'
    )
    body = [
        summary,
        f"{writer.context.helper('clear_cache', root.definition)}(self)",
        f"self(*args, **{keywords})",
    ]
    return Line("def init_cache(self, *args, **kwargs)", [Line(text) for text in body])


def _unreached(writer: Writer, reached: set[ast.AST]) -> Iterator[Problem]:
    """What no example ran, and so what was not compared. A branch that only raises is left out."""
    for scope in dict.fromkeys(writer.context.written):
        if not isinstance(scope.node, ast.FunctionDef) or not scope.node.name:
            continue
        if scope.node not in reached:
            if scope.parent is None or scope.parent.node in reached:
                yield scope.source.problem(scope.node, "no example runs it")
            continue
        holders = [n for n in scope.nodes if isinstance(n, ast.If | ast.For | ast.While | ast.With)]
        for node in (n for n in [scope.node, *holders] if n in reached):
            for block in (node.body, getattr(node, "orelse", [])):
                left = [s for s in block if s not in reached and not isinstance(s, _UNWATCHED)]
                if left and not isinstance(block[-1], ast.Raise):
                    yield scope.source.problem(left[0], "no example runs it")
