"""A wrapped JAX model's calls and their derivatives, compiled."""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp

from bridge._backends.torch.blueprint import Blueprint, take_apart
from bridge._core.inside import arrays_of
from bridge._core.leaves import is_abstract, is_array, is_inexact, is_key, spec_of
from bridge._core.model import Model
from bridge._core.types import Array, Leaf
from bridge._core.wrap import Guest


class Request(NamedTuple):
    """All of a call but its arrays, which are the stored ones, then the arguments, then a seed."""

    mode: str | None
    method: str | None
    arguments: Blueprint
    is_seeded: bool
    learning: tuple[int, ...]  # The arrays that need a gradient.


@jax.tree_util.register_static
@dataclasses.dataclass(eq=False)
class _Trace:
    """What tracing a call found out.

    Attributes:
        output: The output, with a hole for each array.
        linear: The tree of the call's derivative.
        borrowed: For each of its leaves that is one of the call's own arrays, which one.
        specs: Those of the arrays that need a gradient.
    """

    output: Blueprint
    linear: jax.tree_util.PyTreeDef | None = None
    borrowed: dict[int, int] = dataclasses.field(default_factory=dict)
    specs: Sequence[jax.ShapeDtypeStruct] = ()

    def __post_init__(self) -> None:
        self.backward = jax.jit(self._backward)

    def _backward(self, residuals: list[Array], cotangents: dict[int, Array]) -> list[Array]:
        assert self.linear is not None
        derivative = self.linear.unflatten(residuals)

        def used(*tangents: Array) -> dict[int, Array]:
            # Zeros for the other outputs would turn their infinite slopes into NaN.
            outputs = derivative(*tangents)
            return {i: outputs[i] for i in cotangents}

        # PyTorch's complex gradients are the conjugates of JAX's.
        gradients = jax.linear_transpose(used, *self.specs)(jax.tree.map(jnp.conj, cotangents))
        return list(map(jnp.conj, gradients))


class Result(NamedTuple):
    trace: _Trace
    outputs: list[Array]
    written: dict[int, Leaf]  # By position among the stored arrays.
    residuals: dict[int, Array]


class Runner:
    """A guest and its compiled calls, which copies of a wrapper share."""

    def __init__(self, model: Model) -> None:
        self.guest = guest = Guest(model)
        self._specs = jax.tree.map(spec_of, model)
        # PyTorch has no type for keys, so their data is stored.
        self._key_types = {i: a.dtype for i, a in enumerate(arrays_of(model)) if is_key(a)}
        self.names = [guest.names[i] for i in guest.stored]
        self.random_in_eval: set[tuple[str | None, Blueprint]] = set()
        self.compiled = jax.jit(self._traced, static_argnums=0)

    def __deepcopy__(self, memo: object) -> Runner:
        return self

    def __reduce__(self) -> tuple[object, ...]:
        return Runner, (self._specs,)

    def model(self, stored: Sequence[Leaf], mode: str | None) -> Model:
        arrays = dict(zip(self.guest.stored, stored, strict=True))
        for i in self._key_types.keys() & arrays.keys():
            if is_abstract(arrays[i]):
                arrays[i] = arrays_of(self._specs)[i]
            else:
                impl = jax.random.key_impl(jnp.zeros((), self._key_types[i]))
                arrays[i] = jax.random.wrap_key_data(jnp.asarray(arrays[i]), impl=impl)
        return self.guest.model(arrays, mode)

    def _call(self, request: Request, arrays: list[Array]) -> Result:
        count = len(self.names)
        args, kwargs, key = request.arguments.build(arrays[count:])
        if request.is_seeded:
            key = jax.random.fold_in(jax.random.key(arrays[-1][0]), arrays[-1][1])
        before = self.model(arrays[:count], request.mode)
        output, after = self.guest.call(before, request.method, args, kwargs, key, "Give key=.")
        own = self.guest.written(before, after).own
        written = {n: storable(own[i]) for n, i in enumerate(self.guest.stored) if i in own}
        blueprint, outputs = take_apart(output, is_array)
        return Result(_Trace(blueprint), outputs, written, {})

    def _traced(self, request: Request, arrays: list[Array]) -> Result:
        if not request.learning:
            return self._call(request, arrays)

        def call(*learning: Array) -> tuple[dict[int, Array], Result]:
            every = dict(enumerate(arrays)) | dict(zip(request.learning, learning, strict=True))
            result = self._call(request, list(every.values()))
            return {i: y for i, y in enumerate(result.outputs) if is_inexact(y)}, result

        learning = [arrays[i] for i in request.learning]
        _, derivative, result = jax.linearize(call, *learning, has_aux=True)
        leaves, linear = jax.tree.flatten(derivative)
        given = {id(array): i for i, array in enumerate(arrays)}
        borrowed = {i: given[id(leaf)] for i, leaf in enumerate(leaves) if id(leaf) in given}
        specs = [jax.ShapeDtypeStruct(each.shape, each.dtype) for each in learning]
        return result._replace(
            trace=_Trace(result.trace.output, linear, borrowed, specs),
            residuals={i: leaf for i, leaf in enumerate(leaves) if i not in borrowed},
        )


def storable(array: Leaf) -> Leaf:
    if not is_key(array):
        return array
    if isinstance(array, jax.ShapeDtypeStruct):
        return jax.eval_shape(jax.random.key_data, array)
    return jax.random.key_data(array)
