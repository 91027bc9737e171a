"""Hints: what the user says of the mapping, as a source path or as a function of the source."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from bridge._core.errors import BridgeError, BridgeTypeError, BridgeValueError, listing, printable
from bridge._core.inside import arrays_of, layout_of
from bridge._core.leaves import shape_of
from bridge._core.model import Model
from bridge._graph.capture import capture_arrays
from bridge._graph.indexmap import squeezed, transpositions
from bridge._match.recipes import Inexpressible, recipe_of
from bridge._plan import steps as recipes
from bridge._plan.addresses import Addresses
from bridge._plan.infer import steps_for
from bridge._plan.steps import Steps

Hint = str | Callable[[Mapping[str, jax.Array]], ArrayLike]


class Hints(NamedTuple):
    """By the target's path: the source's array that it is, in some layout, or its whole recipe."""

    paths: Mapping[str, str]
    steps: Mapping[str, Steps]


def _name(model: Model, path: str) -> str:
    return layout_of(model).names[layout_of(model).position(path)]


class _Arrays(Mapping[str, jax.Array]):
    """The source's arrays, under any spelling of their paths."""

    def __init__(self, model: Model, arrays: Mapping[str, jax.Array]) -> None:
        self._model, self._arrays = model, arrays

    def __getitem__(self, path: str) -> jax.Array:
        return self._arrays[_name(self._model, path)]

    def __iter__(self) -> Iterator[str]:
        return iter(self._arrays)

    def __len__(self) -> int:
        return len(self._arrays)


def read_hints(hints: Mapping[str, Hint], source: Model, target: Model) -> Hints:
    paths, steps = {}, {}
    for path, hint in hints.items():
        name = _name(target, path)
        if callable(hint):
            steps[name] = _traced(name, hint, source, shape_of(target[name].value))
        elif isinstance(hint, str | tuple):
            paths[name] = _name(source, hint)
        else:
            raise BridgeTypeError(
                f"The hint for {name!r} is a {type(hint).__name__}. Give a path of the source, or "
                'a function of its arrays such as lambda w: w["a"].T.'
            )
    return Hints(paths, steps)


def _traced(
    name: str,
    hint: Callable[[Mapping[str, jax.Array]], ArrayLike],
    source: Model,
    shape: tuple[int, ...],
) -> Steps:
    like = dict(zip(source.paths(), arrays_of(source), strict=True))
    try:
        node = capture_arrays(lambda arrays: jnp.asarray(hint(_Arrays(source, arrays))), like)
    except BridgeError as error:
        raise BridgeValueError(f"The hint for {name!r} failed: {error}") from error
    except Exception as error:  # The user's code.
        raise BridgeValueError(
            f"The hint for {name!r} failed: {printable(str(error).partition(chr(10))[0])} It is "
            "traced, so it must return one array and use jax.numpy, not NumPy."
        ) from error
    if node.shape != shape:
        raise BridgeValueError(
            f"The hint for {name!r} gives the shape {node.shape}, but the target has {shape}. "
            "Reshape or transpose it."
        )
    try:
        return recipe_of(node)
    except Inexpressible as error:
        raise BridgeValueError(
            f"The hint for {name!r} uses {error}, which a plan cannot express. A hint may move "
            "and join arrays, and use sums, products, powers and exp."
        ) from None


def unreached_recipe(
    name: str, origin: str, verified: Mapping[str, Steps], source: Model, target: Model
) -> Steps | None:
    """For an array that no output reads. A square one goes as verified ones of its kind do."""
    ours, theirs = shape_of(target[name].value), shape_of(source[origin].value)
    whole = Addresses.of_array(origin, theirs)
    options = [steps_for(layout.apply(whole)) for layout in transpositions(theirs, ours)]
    is_line = min(len(squeezed(ours)), len(squeezed(theirs))) < 2
    if not options and is_line and whole.size == target[name].value.size:
        options = [steps_for(whole.reshape(ours))]

    def last_key(path: str) -> object:
        return layout_of(target).entries[layout_of(target).index[path]].path[-1:]

    alike = {
        path: _shapeless(steps)
        for path, steps in verified.items()
        if steps[0]["op"] == "source"
        and len(shape_of(target[path].value)) == len(ours)
        and len(shape_of(source[recipes.sources_of(steps)[0]].value)) == len(theirs)
    }
    namesakes = {form for path, form in alike.items() if last_key(path) == last_key(name)}
    for seen in (namesakes, set(alike.values())):
        if len(options) > 1 and len(seen) == 1:
            options = [steps for steps in options if _shapeless(steps) in seen][:1] or options
    return options[0] if len(options) == 1 else None


def _shapeless(steps: Steps) -> str:
    return listing(f"{step['op']}{step.get('axes', '')}" for step in steps[1:])
