"""Verifying a decoding cache: both models make one, and then take a few steps with it."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable, Iterator
from typing import TypeVar

import jax
import numpy as np
from flax import nnx

from bridge._core.compiling import hasty_options, run_once
from bridge._core.inside import arrays_of
from bridge._core.leaves import is_array
from bridge._core.model import Model
from bridge._core.types import Array, PyTree
from bridge._core.view import view
from bridge._explain.report import Check
from bridge._graph.outputs import error_between
from bridge._translate.draft import Example
from bridge._translate.options import dressed

Weights = TypeVar("Weights")
Result = TypeVar("Result")
_STEPS = 3
_TOLERANCE = {4: 2e-3, 2: 1e-1}


def check_decoding(old: Model, new: Model, example: Example) -> Check | None:
    """`None` if the example makes no cache."""
    old = old.eval()
    if "cache" not in shapes_of_call(old, example)[1].collections:
        return None
    module = nnx.clone(new.eval().unwrap())
    graph, state = nnx.split(module)

    def started(state: nnx.State, given: Example) -> Model:
        copy = nnx.merge(graph, state, copy=True)
        copy.init_cache(*given.args, **given.kwargs)
        return dressed(view(copy), old).eval()

    new = _run(started, state, example, run_once)
    old = _apply(old, example)[1]
    errors, sizes = [], {4}
    for step in _steps(old, example):
        (theirs, old), (ours, new) = _apply(old, step), _apply(new, step)
        for a, b in zip(jax.tree.leaves(theirs), jax.tree.leaves(ours), strict=True):
            errors.append(error_between(np.asarray(a), np.asarray(b)))
            sizes.add(a.dtype.itemsize)
    sizes |= {array.dtype.itemsize for array in arrays_of(old) if array.dtype.kind not in "iub"}
    return Check("decoding with the cache", max(errors), _TOLERANCE[2 if 2 in sizes else 4])


def second_call(old: Model, example: Example) -> Callable[[], object]:
    """Runs the first step that `check_decoding` takes with a cache, on shapes alone."""
    started = shapes_of_call(old.eval(), example)[1]
    return functools.partial(shapes_of_call, started, next(_steps(started, example)))


def _run(
    function: Callable[[Weights, Example], Result],
    model: Weights,
    example: Example,
    runner: Callable[..., PyTree],
) -> Result:
    tree: PyTree
    leaves, tree = jax.tree.flatten((example.args, example.kwargs))

    def run(model: Weights, arrays: dict[int, Array]) -> Result:
        return function(
            model, Example(*tree.unflatten([arrays.get(i, x) for i, x in enumerate(leaves)]))
        )

    return runner(run, model, {i: leaf for i, leaf in enumerate(leaves) if is_array(leaf)})


def _call(model: Model, example: Example) -> tuple[PyTree, Model]:
    return model.apply(*example.args, key=jax.random.key(0), **example.kwargs)


def _apply(model: Model, example: Example) -> tuple[PyTree, Model]:
    tree: PyTree
    leaves, tree = jax.tree.flatten((example.args, example.kwargs))
    static = tuple(None if is_array(leaf) else leaf for leaf in leaves)
    return _jitted()(tree, static, model, [leaf if is_array(leaf) else None for leaf in leaves])


def _step(
    tree: PyTree, static: tuple[object, ...], model: Model, arrays: list[Array | None]
) -> tuple[PyTree, Model]:
    leaves = [
        other if array is None else array for other, array in zip(static, arrays, strict=True)
    ]
    return _call(model, Example(*tree.unflatten(leaves)))


@functools.cache
def _jitted() -> Callable[..., tuple[PyTree, Model]]:
    return jax.jit(_step, static_argnums=(0, 1), compiler_options=hasty_options())


def shapes_of_call(model: Model, example: Example) -> tuple[PyTree, Model]:
    return _run(_call, model, example, jax.eval_shape)


def _steps(old: Model, example: Example) -> Iterator[Example]:
    """One position at a time. A mask, or an encoder's output, may have to stay whole."""
    tree: PyTree
    leaves, tree = jax.tree.flatten((example.args, example.kwargs))
    long = [i for i, leaf in enumerate(leaves) if is_array(leaf) and leaf.ndim > 1]

    def at(position: int, whole: tuple[int, ...]) -> Example:
        cut = [
            x[:, position : position + 1] if i in long and i not in whole else x
            for i, x in enumerate(leaves)
        ]
        return Example(*tree.unflatten(cut))

    for count in range(len(long)):
        for whole in itertools.combinations(long, count):
            try:
                shapes_of_call(old, at(0, whole))
            except Exception:  # The old model does not take these.
                continue
            length = min(leaves[i].shape[1] for i in long if i not in whole)
            yield from (at(position, whole) for position in range(min(_STEPS, length)))
            return
    yield example
