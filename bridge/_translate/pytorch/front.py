"""From a PyTorch model to a draft."""

from __future__ import annotations

import ast
import functools
from collections.abc import Iterator, Sequence

import jax
import torch

from bridge._core.errors import BridgeError, listing
from bridge._core.model import Model
from bridge._core.progress import Progress
from bridge._core.view import view
from bridge._translate.draft import Draft, Example, Problem, Untranslatable, Variant
from bridge._translate.loading import first_line, imported
from bridge._translate.pytorch import autograd, originals, runs, varying
from bridge._translate.pytorch.context import Context
from bridge._translate.pytorch.inference import Inference
from bridge._translate.pytorch.instrument import unscripted
from bridge._translate.pytorch.layout import Layouts
from bridge._translate.pytorch.program import Program
from bridge._translate.pytorch.recipes.building import Recipe, recipe_of, refusal, with_plain_kernel
from bridge._translate.pytorch.stock import is_own_gradient, is_stock
from bridge._translate.pytorch.writing import Writing

_INFERRED = (
    "PyTorch does not keep a constructor's arguments, so those in build() are inferred. One that "
    "only chooses initial weights may have been left at its default."
)


def _one_a_line(problems: Sequence[Problem]) -> tuple[Problem, ...]:
    """What stays of a refused call would be refused again."""
    first: dict[tuple[str, int], Problem] = {}
    for each in problems:
        first.setdefault((each.file, each.line), each)
    return tuple(first.values())


def _unreached(context: Context) -> Iterator[Problem]:
    """The first of each run of statements that the examples did not reach, unless it raises."""
    program, reached = context.program, context.facts.reached
    for definition in program.definitions.values():
        for node in program.live(definition.node) if definition.node in context.written else ():
            if not isinstance(node, ast.stmt) or node in context.dropped:
                continue
            is_function = isinstance(node, ast.FunctionDef)
            if node not in reached and not (is_function and not program.scopes(node)):
                continue
            answer = program.folded(node.test) if isinstance(node, ast.If) else None
            for name in {None: ("body", "orelse"), True: ("body",), False: ("orelse",)}[answer]:
                block = getattr(node, name, ())
                rest = [each for each in block if each not in reached]
                if rest and not isinstance(rest[-1], ast.Raise):
                    place = node if is_function and len(rest) == len(block) else rest[0]
                    yield definition.source.problem(place, "no example reached it")


def draft(old: Model, examples: Sequence[Example], progress: Progress) -> Draft:
    module = old.unwrap()
    try:
        with unscripted(module):
            return _draft(module, examples, progress)
    except (Untranslatable, BridgeError):
        raise
    except Exception as error:  # Code that no rule foresaw is refused like any other.
        reason = f"reading this model fails with {type(error).__name__}: {first_line(error)}"
        own = (type(each) for each in module.modules() if not is_stock(type(each)))
        raise refusal(next(own, type(module)), reason) from error


def _draft(module: torch.nn.Module, examples: Sequence[Example], progress: Progress) -> Draft:
    notes: list[str] = []
    sizes = [n for each in jax.tree.leaves(tuple(examples[0])) for n in getattr(each, "shape", ())]
    progress(stage="Finding the constructor's arguments")
    exact = recipe_of(module, list(dict.fromkeys(reversed(sizes))), notes)
    recipe = with_plain_kernel(exact)
    progress(stage="Tracing")
    program = Program()
    program.gather(runs.runnable(recipe, module), list(recipe.walk()))
    facts = runs.recorded(program, recipe, module, examples)
    progress(stage="Rewriting")
    inference = Inference(program, facts)
    context = Context(inference, Layouts(inference, facts.layer(facts.made[id(recipe)])))
    writing = Writing(context, recipe)
    files, package = writing.files(), writing.package
    if package.problems:
        return Draft(files, _one_a_line(package.problems))
    is_abstract = any(map(originals.is_meta, module.parameters()))
    return Draft(
        files,
        unreached=tuple(_unreached(context)),
        origins=package.origins,
        variants=tuple(_variants(context, exact, recipe, module, examples[0])),
        fresh=functools.partial(originals.fresh, exact),
        notes=(*notes, *_notes(context, module), *package.notes, _INFERRED),
        old=view(originals.with_constants(module, exact)) if is_abstract else None,
        for_mode=originals.for_mode,
        mode=None if any(each.training for each in module.modules()) else "eval",
        own_gradients=autograd.gradients,
        has_own_backward=_runs_own_gradient(context),
    )


def _runs_own_gradient(context: Context) -> bool:
    return any(
        not context.facts.reached.isdisjoint(ast.walk(node))
        for node, definition in context.program.definitions.items()
        if is_own_gradient(definition.value)
    )


def _notes(context: Context, module: torch.nn.Module) -> Iterator[str]:
    program = context.program
    if frozen := originals.frozen(module):
        yield (
            f"These are frozen in the old model: {listing(frozen)}. Any of them that is an "
            "nnx.Param in the new one learns, unless the optimizer's filter leaves it out."
        )
    if names := [*dict.fromkeys(_with_channels_last(context))]:
        yield f"These now take or return arrays with the channels last: {', '.join(names)}."
    for method, problem in context.left_out.items():
        name = f"{getattr(program.owner(method), '__name__', '')}.{method.name}"
        yield f"{name} is left out. The model does not call it, and at {problem}."
    for node, note in context.notes.items():
        is_dropped = not context.dropped.isdisjoint(program.ancestors(node))
        if program.definition(node).node in context.written and not is_dropped:
            yield note


def _with_channels_last(context: Context) -> Iterator[str]:
    for function in context.layouts.with_channels_last():
        is_written = context.program.definition(function).node in context.written
        if is_written and function not in context.dropped:
            owner = context.program.owner(function)
            parts = [owner.__name__] if owner else []
            yield ".".join(
                parts if function.name == "forward" and parts else [*parts, function.name]
            )


def _variants(
    context: Context, exact: Recipe, recipe: Recipe, module: torch.nn.Module, example: Example
) -> Iterator[Variant]:
    sizes = runs.other_sizes(recipe, module, context.program, example)
    if not sizes:
        return
    for setting, value in sizes.items():
        exact, recipe = (varying.changed(each, setting, value) for each in (exact, recipe))
    files = Writing(context, recipe).files()
    yield Variant(
        ", ".join(f"{'.'.join(setting)}={value}" for setting, value in sizes.items()),
        view(originals.with_constants(runs.runnable(exact, module), exact)),
        lambda _, rngs: imported(files).build(rngs),
        example,
    )
