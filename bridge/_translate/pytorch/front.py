"""From a PyTorch model to a draft."""

from __future__ import annotations

import ast
import functools
import itertools
import types
from collections.abc import Iterator, Sequence
from typing import Any

import jax
import numpy as np
import torch

from bridge._core.model import Model
from bridge._core.progress import Progress
from bridge._core.view import view
from bridge._translate.draft import Draft, Example, Problem, Untranslatable, Variant
from bridge._translate.loading import imported
from bridge._translate.pytorch import tables, varying  # noqa: F401
from bridge._translate.pytorch.building import Recipe, recipe_of
from bridge._translate.pytorch.context import Context
from bridge._translate.pytorch.fingerprint import cheaply, quietly
from bridge._translate.pytorch.inference import Inference
from bridge._translate.pytorch.instrument import watched
from bridge._translate.pytorch.layout import Layouts
from bridge._translate.pytorch.program import Program
from bridge._translate.pytorch.recording import Facts, Recorder
from bridge._translate.pytorch.weights import BATCH_NORMS
from bridge._translate.pytorch.writing import Writing

_MOST_FLAGS = 8
_MOST_CHANGES = 6
_INFERRED = (
    "PyTorch does not keep a constructor's arguments, so those in build() are inferred. One that "
    "only chooses initial weights may have been left at its default."
)


def _tensors(example: Example, device: torch.device) -> Example:
    def convert(value: Any) -> Any:
        if isinstance(value, jax.ShapeDtypeStruct):
            value = np.zeros(value.shape, value.dtype)
        if isinstance(value, np.ndarray | jax.Array):
            array = np.array(value)
            is_float = jax.numpy.issubdtype(array.dtype, np.floating)
            value = torch.from_numpy(array.astype(np.float32) if is_float else array)
            value = value.long() if value.dtype is torch.int32 else value
        return value.detach().clone().to(device) if isinstance(value, torch.Tensor) else value

    return Example(*jax.tree.map(convert, tuple(example)))


def _made(recipe: Recipe, like: torch.nn.Module, made: Any = None) -> torch.nn.Module:
    with cheaply(like, is_for_running=True):
        return recipe.make(made)  # type: ignore[no-any-return]


def _run(model: torch.nn.Module, example: Example) -> None:
    device = next((each.device for each in model.parameters()), torch.device("cpu"))
    args, kwargs = _tensors(example, device)
    with quietly(), torch.no_grad(), device:
        model(*args, **kwargs)


def _record(
    program: Program, recipe: Recipe, old: torch.nn.Module, examples: Sequence[Example]
) -> Facts:
    recorder = Recorder(program.parent)
    others = itertools.islice(varying.others(recipe, program, recorder.facts), _MOST_FLAGS)
    with watched(program.functions(), recorder, recorder.nodes):
        for each in itertools.chain([recipe], others):
            try:
                model = _made(each, old, made := dict[int, torch.nn.Module]())
            except Exception:
                if each is recipe:
                    raise
                continue
            recorder.built(model, made)
            for is_training, example in itertools.product((False, True), examples):
                try:
                    with recorder.calling(model):
                        _run(model.train(is_training), example)
                except Exception as error:
                    if each is recipe and not is_training:
                        raise Untranslatable(_failure(program, error, recipe)) from error
    return recorder.facts


def _failure(program: Program, error: Exception, recipe: Recipe) -> Problem:
    sources = {each.source.path: each.source for each in program.definitions.values()}
    said = str(error).strip().partition("\n")[0].rstrip(".")
    reason = f"PyTorch raises {type(error).__name__} on the example: {said}"
    problem, trace = (
        Problem(recipe.cls.__module__, 0, recipe.cls.__name__, reason),
        error.__traceback__,
    )
    while trace is not None:
        if source := sources.get(trace.tb_frame.f_code.co_filename):
            line = trace.tb_lineno
            problem = Problem(source.path, line, source.lines[line - 1].strip(), reason)
        trace = trace.tb_next
    return problem


def _unreached(context: Context) -> Iterator[Problem]:
    """The first statement of each block that no run entered, unless it only raises."""
    program, counts = context.program, context.facts.counts
    for definition in program.definitions.values():
        for node in program.live(definition.node) if definition.node in context.written else ():
            if not isinstance(node, ast.stmt) or node in context.dropped:
                continue
            is_entered = counts[node] or (
                isinstance(node, ast.FunctionDef) and not program.scopes(node)
            )
            for block in (getattr(node, name, ()) for name in ("body", "orelse") if is_entered):
                is_live = not isinstance(node, ast.If) or program.folded(node.test) is None
                if (
                    block
                    and is_live
                    and not any(counts[each] for each in block)
                    and not isinstance(block[-1], ast.Raise)
                ):
                    place = node if isinstance(node, ast.FunctionDef) else block[0]
                    yield definition.source.problem(place, "no example reached it")


def _single_axes(model: torch.nn.Module, example: Example) -> dict[str, int]:
    """For each layer, how many axes of its output have one element."""
    found: dict[str, int] = {}

    def note(name: str, module: object, args: object, output: object) -> None:
        found[name] = list(getattr(output, "shape", ())).count(1)

    for name, module in model.named_modules():
        module.register_forward_hook(functools.partial(note, name))
    _run(model.eval(), example)
    return found


def _other(
    recipe: Recipe, old: torch.nn.Module, program: Program, example: Example
) -> tuple[Recipe, list[str]]:
    """A configuration with several sizes changed, in which the example still runs."""
    labels: list[str] = []
    before = _single_axes(_made(recipe, old), example)
    for setting, value in itertools.islice(
        varying.resized(recipe, program.used), 3 * _MOST_CHANGES
    ):
        other = varying.changed(recipe, setting, value)
        try:
            after = _single_axes(_made(other, old), example)
        except Exception:  # The sizes do not fit together.
            continue
        if any(count > before.get(name, count) for name, count in after.items()):
            continue  # An axis of one element hides mistakes.
        recipe, labels = other, [*labels, f"{'.'.join(setting)}={value}"]
        if len(labels) == _MOST_CHANGES:
            break
    return recipe, labels


def _fresh(recipe: Recipe, seed: int) -> Model:
    with quietly(), torch.device("cpu"):
        torch.default_generator.manual_seed(seed)
        return view(recipe.make())


def _is_meta(value: object) -> bool:
    return isinstance(value, torch.Tensor) and value.is_meta


def _with_constants(module: torch.nn.Module, recipe: Recipe) -> torch.nn.Module:
    """A model on `meta`, with the values of the tensors that are outside its `state_dict`."""
    saved = {id(each) for each in module.state_dict(keep_vars=True).values()}
    lacking = [
        (path, name)
        for path, child in module.named_modules()
        for name, value in (*vars(child).items(), *child.named_buffers(recurse=False))
        if _is_meta(value) and id(value) not in saved
    ]
    if not lacking:
        return module

    def to_meta(owner: object, name: str, weight: torch.nn.Parameter) -> Any:
        return None if weight.is_meta else torch.nn.Parameter(weight.to("meta"))

    with torch.nn.modules.module.register_module_parameter_registration_hook(to_meta), quietly():
        real = recipe.make()
    for path, name in lacking:
        setattr(module.get_submodule(path), name, getattr(real.get_submodule(path), name))
    return module


def _norms(module: torch.nn.Module) -> list[torch.nn.Module]:
    return [m for m in module.modules() if isinstance(m, BATCH_NORMS)]


def _rebias(norm: Any, args: tuple[torch.Tensor, ...], output: object) -> None:
    if norm.training:
        x = args[0].detach()
        variance = x.var([0, *range(2, x.ndim)])
        norm.running_var.sub_(norm.momentum * variance * (x.shape[1] / x.numel()))


def _with_biased_variance(old: Model) -> Model:
    """NNX's running variance is the biased one. `port` notes that, and all else must agree."""
    module = old.unwrap()
    for norm in _norms(module):
        norm.register_forward_hook(_rebias)
    return view(module)


def draft(old: Model, examples: Sequence[Example], progress: Progress) -> Draft:
    module, notes = old.unwrap(), list[str]()
    sizes = [n for each in jax.tree.leaves(tuple(examples[0])) for n in getattr(each, "shape", ())]
    progress(stage="Finding the constructor's arguments")
    recipe = recipe_of(module, list(dict.fromkeys(reversed(sizes))), notes)
    progress(stage="Tracing")
    program = Program()
    program.gather(_made(recipe, module), list(recipe.walk()))
    facts = _record(program, recipe, module, examples)
    progress(stage="Rewriting")
    inference = Inference(program, facts)
    context = Context(inference, Layouts(inference, facts.layer(facts.made[id(recipe)])))
    writing = Writing(context, recipe)
    files, package = writing.files(), writing.package
    for node, problem in context.left_out.items():
        name = f"{getattr(program.owner(node), '__name__', '')}.{node.name}"  # type: ignore[attr-defined]
        notes.append(f"{name} is left out. The model does not call it, and at {problem}.")
    variants = []
    other, labels = (
        (recipe, []) if package.problems else _other(recipe, module, program, examples[0])
    )
    if labels:
        text = Writing(context, other).files()

        def new(_: types.ModuleType, rngs: Any) -> Any:
            return imported(text).build(rngs)

        variants.append(
            Variant(
                ", ".join(labels),
                view(_with_constants(_made(other, module), other)),
                new,
                examples[0],
            )
        )
    return Draft(
        files,
        tuple(package.problems),
        tuple(_unreached(context)),
        package.origins,
        tuple(variants),
        functools.partial(_fresh, recipe),
        notes=(*notes, *package.notes, _INFERRED),
        old=view(_with_constants(module, recipe))
        if any(map(_is_meta, module.parameters()))
        else None,
        in_training=_with_biased_variance if _norms(module) else lambda old: old,
    )
