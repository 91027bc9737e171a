"""From the arguments of `port` or `compare` to what the matcher and the checker take."""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping

import jax
import jax.numpy as jnp

from bridge._check.subject import Subject
from bridge._core.errors import BridgeTypeError, BridgeValueError, listing
from bridge._core.foreign import with_arrays
from bridge._core.inside import arrays_of, switched
from bridge._core.leaves import is_abstract, is_traced
from bridge._core.model import Model
from bridge._core.types import PyTree, RandomKeys
from bridge._graph.capture import capture
from bridge._graph.domains import domains_of
from bridge._graph.examples import Examples
from bridge._graph.function import Function, Inputs
from bridge._graph.statistics import settled
from bridge._match.hints import Hints
from bridge._match.task import Task


def untraced(model: Model, role: str) -> Model:
    if any(map(is_traced, arrays_of(model))):
        raise BridgeValueError(f"The {role}'s arrays are being traced. Call this outside jit.")
    return model


def filled(model: Model, role: str) -> Model:
    arrays = zip(model.paths(), arrays_of(model), strict=True)
    if absent := [path for path, array in arrays if is_abstract(array) or is_traced(array)]:
        raise BridgeValueError(
            f"The {role} needs real weights, but {listing(absent, 4)} have only a shape. Load "
            "them first, and call this outside jit."
        )
    return model


@dataclasses.dataclass(frozen=True)
class Example:
    """The example, as the user gave it."""

    args: tuple[PyTree, ...]
    kwargs: Mapping[str, PyTree] | None
    target_args: tuple[PyTree, ...] | None
    target_kwargs: Mapping[str, PyTree] | None
    key: RandomKeys | None

    def calls(self) -> tuple[Inputs, Inputs]:
        if self.target_args is not None and not isinstance(self.target_args, tuple | list):
            raise BridgeTypeError("target_args is a tuple of arguments. For one, write (x,).")
        theirs = tuple(self.args), dict(self.kwargs or {})
        ours = (
            theirs[0] if self.target_args is None else tuple(self.target_args),
            theirs[1] if self.target_kwargs is None else dict(self.target_kwargs),
        )
        theirs, ours = with_arrays((theirs, ours))
        return Inputs(*theirs), Inputs(*ours)


def subject_of(source: Model, target: Model, example: Example, mode: str) -> Subject:
    """Both models traced in one mode, as yet with no plan."""
    models = switched(source, mode), switched(target, mode)
    key = jax.random.key(0) if example.key is None else example.key
    calls = example.calls()
    if (varied := _with_floats_as_arrays(calls)) is not None:
        try:
            return _traced(models, varied, key, mode)
        except Exception:  # A model needs one as a Python number, so they stay as given.
            pass
    return _traced(models, calls, key, mode)


def _with_floats_as_arrays(calls: tuple[Inputs, Inputs]) -> tuple[Inputs, Inputs] | None:
    """So that a Python float that both models take, such as a temperature, is varied too."""
    theirs, ours = ({x for x in call.leaves().values() if type(x) is float} for call in calls)
    arrays = {number: jnp.asarray(number) for number in theirs & ours}

    def converted(call: Inputs) -> Inputs:
        tree = call.args, call.kwargs
        return Inputs(*jax.tree.map(lambda x: arrays.get(x, x) if type(x) is float else x, tree))

    return (converted(calls[0]), converted(calls[1])) if arrays else None


def _traced(
    models: tuple[Model, Model], calls: tuple[Inputs, Inputs], key: RandomKeys, mode: str
) -> Subject:
    functions = Function(models[0], calls[0], key), Function(models[1], calls[1], key)
    graphs = capture(functions[0]), capture(functions[1])
    longer, other = (
        functions if len(graphs[0].outputs) > len(graphs[1].outputs) else functions[::-1]
    )
    if (
        len(graphs[0].outputs) != len(graphs[1].outputs)
        and not other.objects
        and any(longer.objects)
    ):
        longer.skips_objects = True  # Transformers' models return their cache unasked.
        graphs = capture(functions[0]), capture(functions[1])
    for role, graph in zip(("source", "target"), graphs, strict=True):
        if not graph.outputs:
            raise BridgeValueError(f"The {role} returns no array, so there is nothing to compare.")
    theirs, ours = (dict(zip(m.paths(), settled(m, arrays_of(m)), strict=True)) for m in models)
    examples = Examples(*calls)
    domains = domains_of(examples, *graphs)
    return Subject(functions, graphs, examples, domains, (theirs, ours), None, mode == "train")


def task_of(subject: Subject, hints: Hints) -> Task:
    return Task(
        subject.functions, subject.graphs, subject.arrays, subject.examples, subject.domains, hints
    )
