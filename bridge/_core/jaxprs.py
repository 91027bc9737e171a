"""All that bridge knows of how JAX lays out a jaxpr, which moves between releases."""

from __future__ import annotations

import contextlib
import os
import sysconfig
from collections.abc import Iterator, Mapping, Sequence
from types import ModuleType
from typing import NamedTuple, NoReturn, Protocol, TypeAlias, TypeGuard, cast

import jax
import jax.experimental
from jax.extend import core

from bridge._core.types import Array, Shaped

Atom: TypeAlias = core.Var | core.Literal
# The transformation that JAX is running. Its class has moved between releases, and it is only
# ever compared or handed back.
Trace: TypeAlias = object

_CALLS = {
    "jit": "jaxpr",
    "pjit": "jaxpr",
    "remat2": "jaxpr",
    "checkpoint": "jaxpr",
    "closed_call": "call_jaxpr",
    "core_call": "call_jaxpr",
    "eval_jaxpr": "jaxpr",
    "custom_jvp_call": "call_jaxpr",
    "custom_vjp_call": "call_jaxpr",
    "custom_vmap_call": "call",
}
# Primitives that leave every value as it is.
IDENTITIES = frozenset(
    {"copy", "copy_p", "stop_gradient", "optimization_barrier", "name", "device_put"}
    | {"sharding_constraint", "reshard", "mesh_cast", "layout_constraint", "pvary"}
    | {"nondifferentiable", "nonbatchable", "nondifferentiable_backward"}
)


class Body(NamedTuple):
    constvars: Sequence[core.Var]
    consts: Sequence[Array]
    invars: Sequence[core.Var]
    eqns: Sequence[core.JaxprEqn]
    outvars: Sequence[Atom]


class Scan(NamedTuple):
    body: Body
    consts: int
    carries: int
    length: int
    reverse: bool


class While(NamedTuple):
    test: Body
    body: Body
    test_consts: int
    body_consts: int


_tracing: ModuleType = core if hasattr(core, "set_current_trace") else jax.core
at_trace = _tracing.set_current_trace


def current_trace() -> Trace:
    with _tracing.take_current_trace() as trace:
        return trace


def is_batched(value: object) -> bool:
    return isinstance(value, jax.core.Tracer) and getattr(value, "batch_dim", None) is not None


def type_of(atom: Atom) -> Shaped:
    """JAX's own annotation allows types without a shape, such as tokens, which no array has."""
    return cast(Shaped, atom.aval)


def is_literal(atom: Atom) -> TypeGuard[core.Literal]:
    return isinstance(atom, core.Literal)


def body_of(jaxpr: core.Jaxpr | core.ClosedJaxpr) -> Body:
    inner = getattr(jaxpr, "jaxpr", jaxpr)
    return Body(
        inner.constvars, getattr(jaxpr, "consts", ()), inner.invars, inner.eqns, inner.outvars
    )


def called_body(eqn: core.JaxprEqn) -> Body | None:
    """The code of an equation that only calls other code: `jit`, `remat`, custom derivatives."""
    if eqn.primitive.name not in _CALLS:
        return None
    names = (_CALLS[eqn.primitive.name], "call_jaxpr", "jaxpr")
    return body_of(next(eqn.params[name] for name in names if name in eqn.params))


def branches(eqn: core.JaxprEqn) -> list[Body]:
    return [body_of(branch) for branch in eqn.params["branches"]]


def scan_of(eqn: core.JaxprEqn) -> Scan:
    params = eqn.params
    if "num_consts" in params:
        consts, carries = params["num_consts"], params["num_carry"]
    else:
        groups = params["ft_in"].update(range(len(eqn.invars))).unpack()
        consts, carries = len(list(groups[0])), len(list(groups[1]))
    return Scan(body_of(params["jaxpr"]), consts, carries, params["length"], params["reverse"])


def while_of(eqn: core.JaxprEqn) -> While:
    params = eqn.params
    test, body = body_of(params["cond_jaxpr"]), body_of(params["body_jaxpr"])
    return While(test, body, params["cond_nconsts"], params["body_nconsts"])


def bind(
    primitive: core.Primitive, params: Mapping[str, object], args: Sequence[object]
) -> list[jax.Array]:
    """Run one equation on values."""
    prepared = primitive.get_bind_params(params)
    functions, keywords = prepared if isinstance(prepared, tuple) else ((), prepared)
    result = primitive.bind(*functions, *args, **keywords)
    return list(result) if primitive.multiple_results else [result]


_PACKAGE = os.path.dirname(os.path.dirname(__file__))
_FRAMEWORKS = ("jax", "jaxlib", "flax", "haiku", "equinox", "jaxtyping")
_STANDARD_LIBRARY = sysconfig.get_path("stdlib")


class _Frame(Protocol):
    """One call in the traceback that JAX keeps of an equation."""

    @property
    def file_name(self) -> str: ...

    @property
    def line_num(self) -> int: ...


def _own_frames(eqn: core.JaxprEqn) -> Iterator[_Frame]:
    """Frames outside the traced function may be stale, since JAX reuses traces."""
    traceback = eqn.source_info.traceback
    if traceback is None:
        return
    for frame in traceback.frames:
        if frame.function_name.startswith("trace_to_jaxpr"):
            return
        yield frame


def is_plumbing(file: str) -> bool:
    """Whether the file is bridge's or Python's own, and so no place to show the user."""
    is_standard = file.startswith(_STANDARD_LIBRARY) and "-packages" not in file
    return is_standard or file.startswith((os.path.join(_PACKAGE, "_"), "<frozen"))


def source_line(eqns: Sequence[core.JaxprEqn]) -> str | None:
    """`file:line` of the user's code behind an equation, else of the framework's layer.

    `eqns` is the equation, then each one that calls it.
    """
    layer = None
    for frame in (frame for eqn in eqns for frame in _own_frames(eqn)):
        file = frame.file_name
        package = file.rpartition("-packages" + os.sep)[2].partition(os.sep)[0]
        if package in _FRAMEWORKS:
            if package not in ("jax", "jaxlib"):
                layer = layer or f"{file}:{frame.line_num}"
        elif not is_plumbing(file):
            return f"{file}:{frame.line_num}"
    return layer


# Which input a value is, and how its axes were permuted since.
_Origin = tuple[int, tuple[int, ...]] | None


def forwarded_inputs(jaxpr: core.Jaxpr | core.ClosedJaxpr) -> list[int | None]:
    """For each output, the position of the input that it provably equals."""
    body = body_of(jaxpr)
    origins = _forward(body, [_unchanged(i, var) for i, var in enumerate(body.invars)])
    return [o[0] if o and o[1] == tuple(sorted(o[1])) else None for o in origins]


def _unchanged(position: int, var: core.Var) -> _Origin:
    return position, tuple(range(len(getattr(var.aval, "shape", ()))))


def _forward(body: Body, inputs: Sequence[_Origin]) -> list[_Origin]:
    origins: dict[Atom, _Origin] = dict(zip(body.invars, inputs, strict=True))

    def read(atom: Atom) -> _Origin:
        return None if is_literal(atom) else origins.get(atom)

    for eqn in body.eqns:
        given = [read(atom) for atom in eqn.invars]
        if any(given):
            origins.update(zip(eqn.outvars, _forward_equation(eqn, given), strict=False))
    return [read(atom) for atom in body.outvars]


def _forward_equation(eqn: core.JaxprEqn, given: list[_Origin]) -> list[_Origin]:
    name = eqn.primitive.name
    if name in IDENTITIES:
        return given
    if name == "convert_element_type":
        is_same = getattr(eqn.invars[0].aval, "dtype", None) == eqn.params["new_dtype"]
        return given if is_same else []
    if name == "transpose" and given[0]:
        return [(given[0][0], tuple(given[0][1][i] for i in eqn.params["permutation"]))]
    if (body := called_body(eqn)) is not None:
        return _forward(body, given)
    if name == "cond":
        results = zip(*(_forward(branch, given[1:]) for branch in branches(eqn)), strict=True)
        return [each[0] if len(set(each)) == 1 else None for each in results]
    if name == "while":
        skipped, consts = eqn.params["cond_nconsts"], eqn.params["body_nconsts"]
        kept = forwarded_inputs(eqn.params["body_jaxpr"])
        return [
            given[skipped + consts + i] if k == consts + i else None for i, k in enumerate(kept)
        ]
    if name == "scan":
        scan = scan_of(eqn)
        first_sliced = scan.consts + scan.carries
        return [
            given[k]
            if k is not None and (k == scan.consts + i if i < scan.carries else k >= first_sliced)
            else None
            for i, k in enumerate(forwarded_inputs(eqn.params["jaxpr"]))
        ]
    return []


def code_in(eqn: core.JaxprEqn) -> list[Body]:
    """The jaxprs among an equation's parameters."""
    values = (each for v in eqn.params.values() for each in (v if isinstance(v, tuple) else (v,)))
    return [body_of(value) for value in values if hasattr(value, "eqns")]


def runs(eqn: core.JaxprEqn, primitive: str) -> bool:
    """Whether the equation is that primitive, or holds code that uses it."""
    inner = (each for body in code_in(eqn) for each in body.eqns)
    return eqn.primitive.name == primitive or any(runs(each, primitive) for each in inner)


class Step(NamedTuple):
    """Enough of an equation to tell two traces of one function apart."""

    name: str  # Of the jitted function that it calls, else of its primitive.
    inputs: tuple[int | str, ...]  # The number of each value, or a literal.


def steps_of(jaxpr: core.Jaxpr | core.ClosedJaxpr) -> list[Step]:
    return list(_steps(body_of(jaxpr)))


def _steps(body: Body) -> Iterator[Step]:
    numbers: dict[Atom, int] = {}

    def inputs(atoms: Sequence[Atom]) -> tuple[int | str, ...]:
        return tuple(
            str(atom.val) if is_literal(atom) else numbers.setdefault(atom, len(numbers))
            for atom in atoms
        )

    for eqn in body.eqns:
        yield Step(str(eqn.params.get("name", eqn.primitive.name)), inputs(eqn.invars))
        inputs(eqn.outvars)
        for inner in code_in(eqn):
            yield from _steps(inner)
    yield Step("return", inputs(body.outvars))


def draws_a_mask(steps: Sequence[Step]) -> bool:
    """Whether they call `jax.random.bernoulli`, as every framework's dropout does."""
    return any(step.name == "_bernoulli" for step in steps)


def with_64_bits() -> contextlib.AbstractContextManager[object]:
    """A context in which JAX keeps float64."""
    return (jax if hasattr(jax, "enable_x64") else jax.experimental).enable_x64(True)  # type: ignore[attr-defined,unused-ignore]


@contextlib.contextmanager
def brief_tracers() -> Iterator[None]:
    """NNX asks for a tracer's sharding in each write. JAX searches the whole trace to say no."""

    def sharding(tracer: jax.core.Tracer) -> NoReturn:
        raise AttributeError("The 'sharding' attribute is not available on a traced array.")

    own = jax.core.Tracer.sharding
    jax.core.Tracer.sharding = property(sharding)  # type: ignore[assignment,method-assign]
    try:
        yield
    finally:
        jax.core.Tracer.sharding = own  # type: ignore[method-assign]
