"""A traced program as a flat list of steps that can be edited and run. It does not use bridge."""

import dataclasses
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend import core

_CALLS = (
    "jit",
    "pjit",
    "custom_jvp_call",
    "custom_vjp_call",
    "remat2",
    "checkpoint",
    "closed_call",
)


class Literal(NamedTuple):
    value: np.ndarray


@dataclasses.dataclass(frozen=True)
class Step:
    """Operands are literals or the numbers of values. `run`, if given, replaces the primitive."""

    primitive: object
    params: dict
    operands: tuple
    results: tuple
    run: object = None

    @property
    def name(self):
        return self.primitive.name

    def apply(self, operands, params=None):
        prepared = self.primitive.get_bind_params(params or self.params)
        functions, keywords = prepared if isinstance(prepared, tuple) else ((), prepared)
        return self.primitive.bind(*functions, *operands, **keywords)


def widened(array):
    return array.astype("float64") if jnp.issubdtype(array.dtype, jnp.floating) else array


def _widened(step):
    operands = [Literal(widened(x.value)) if isinstance(x, Literal) else x for x in step.operands]
    params = {
        name: np.dtype("float64")
        if isinstance(value, np.dtype) and jnp.issubdtype(value, jnp.floating)
        else value
        for name, value in step.params.items()
    }
    return dataclasses.replace(step, params=params, operands=tuple(operands))


class Program:
    """Values are numbered: the weights in the order of their names, the inputs, then the rest."""

    def __init__(self, architecture):
        self.names = sorted(architecture.weights)
        with jax.default_matmul_precision("highest"):
            traced = jax.make_jaxpr(architecture.forward)(
                architecture.weights, *architecture.example
            )
        self.types = [var.aval for var in getattr(traced, "jaxpr", traced).invars]
        self.first_made = len(self.types)
        self.steps = []
        self.outputs = self._inline(traced, list(range(len(self.types))))
        needed = self.leading_to(self.outputs)
        self.steps = [step for step in self.steps if not needed.isdisjoint(step.results)]

    def _inline(self, closed, inputs):
        jaxpr = getattr(closed, "jaxpr", closed)
        known = dict(zip(jaxpr.invars, inputs, strict=True))
        for var, value in zip(jaxpr.constvars, getattr(closed, "consts", ()), strict=True):
            known[var] = Literal(np.asarray(value))

        def read(atom):
            is_literal = isinstance(atom, core.Literal)
            return Literal(np.asarray(atom.val, atom.aval.dtype)) if is_literal else known[atom]

        for eqn in jaxpr.eqns:
            operands = [read(atom) for atom in eqn.invars]
            if eqn.primitive.name in _CALLS:
                results = self._inline(
                    eqn.params.get("jaxpr") or eqn.params["call_jaxpr"], operands
                )
            else:
                results = range(len(self.types), len(self.types) + len(eqn.outvars))
                self.types += [var.aval for var in eqn.outvars]
                self.steps.append(Step(eqn.primitive, eqn.params, tuple(operands), tuple(results)))
            known.update(zip(eqn.outvars, results, strict=True))
        return [read(atom) for atom in jaxpr.outvars]

    def type_of(self, operand):
        return operand.value if isinstance(operand, Literal) else self.types[operand]

    def function(self, edits=None, in_float64=False):
        """The program with some steps replaced, as a function of weights and inputs."""
        steps = [(edits or {}).get(i, step) for i, step in enumerate(self.steps)]
        steps = [_widened(step) for step in steps] if in_float64 else steps

        def forward(weights, *inputs):
            leaves = (*(weights[name] for name in self.names), *inputs)
            if [np.shape(x) for x in leaves] != [t.shape for t in self.types[: self.first_made]]:
                raise ValueError("A traced program has one set of shapes.")
            values = dict(enumerate(map(jnp.asarray, leaves)))
            for step in steps:
                operands = [x.value if isinstance(x, Literal) else values[x] for x in step.operands]
                result = step.run(*operands) if step.run else step.apply(operands)
                results = result if step.primitive.multiple_results else [result]
                values.update(zip(step.results, results, strict=True))
            return [values[i] for i in self.outputs]

        return forward

    def leading_to(self, values):
        found = set(values)
        for step in reversed(self.steps):
            if not found.isdisjoint(step.results):
                found.update(x for x in step.operands if isinstance(x, int))
        return found

    def depends_on(self, sources):
        found = set(sources)
        for step in self.steps:
            if any(isinstance(x, int) and x in found for x in step.operands):
                found.update(step.results)
        return found
