"""One call of a backend, in the model's mode."""

from __future__ import annotations

import contextlib
import dataclasses
import warnings
from collections.abc import Mapping, Sequence
from inspect import Parameter, Signature
from typing import NamedTuple

import jax

from bridge._core import modes
from bridge._core.errors import BridgeError, BridgeValueError
from bridge._core.forwarding import Found, forwarded_flags, without_flags
from bridge._core.jaxprs import Step, steps_of
from bridge._core.leaves import is_array
from bridge._core.lending import Loan
from bridge._core.protocol import Call
from bridge._core.rehearsing import rehearsal
from bridge._core.structure import Structure, make_structure
from bridge._core.types import Leaf, PyTree


class Result(NamedTuple):
    output: PyTree
    structure: Structure
    arrays: tuple[Leaf, ...]


def invoke(structure: Structure, arrays: Sequence[Leaf], call: Call) -> Result:
    spellings, problem = _in_mode(structure, arrays, call)
    failures = []
    for spelling in spellings:
        try:
            result = _invoke(structure, arrays, spelling)
        except BridgeError:
            raise
        except Exception as error:
            failures.append(error)
            continue
        if problem is not None:
            modes.warn_of_no_flag(str(structure.options.mode), problem, stacklevel=5)
        return result
    if len(spellings[0].args) > len(call.args):
        failures[0].add_note(
            f"The mode's flag was passed by position, as argument {len(spellings[0].args)}. A "
            "transform that maps over arguments needs None in its in_axes for it."
        )
    raise failures[0]


def with_any_key(call: Call) -> Call:
    """`call` with a key for every stream."""
    if call.key is not None and not isinstance(call.key, Mapping):
        return call
    return dataclasses.replace(call, key={"default": jax.random.key(0), **(call.key or {})})


def _invoke(structure: Structure, arrays: Sequence[Leaf], call: Call) -> Result:
    loan = Loan(structure.layout, arrays)
    try:
        return _invoke_on(structure, loan, call)
    except (ValueError, jax.errors.JAXTypeError) as error:
        traced = any(isinstance(e, jax.errors.JAXTypeError) for e in (error, error.__cause__))
        if traced and loan.move_state_to_jax():  # NumPy state cannot take a traced value.
            return _invoke_on(structure, loan, call)
        if not (loan.originals and str(error).endswith("is read-only")):
            raise
        raise BridgeValueError(
            f"The call wrote in place to a NumPy array ({error}). A call never changes a "
            "parameter: write `w = w * 2` for `w *= 2`, or keep the array in another collection."
        ) from error


def _invoke_on(structure: Structure, loan: Loan, call: Call) -> Result:
    backend = structure.backend
    output, native = backend.call(structure.native(loan.arrays), call)
    if (same := backend._arrays_if_unchanged(native)) is not None:
        return Result(output, structure, loan.settle(same))
    entries, after, static = backend.split(*native)
    if static != structure.static:
        structure = make_structure(backend, static, entries, structure.options)
    return Result(output, structure, loan.settle(after))


def _in_mode(
    structure: Structure, arrays: Sequence[Leaf], call: Call
) -> tuple[list[Call], str | None]:
    """`call` with the mode's flags, in each way to pass them; and why they may have no effect."""
    mode, stated = structure.options.mode, structure.options.modes
    if mode is None:
        return [call], None
    if mode == "eval":
        call = modes.EvalCall(**vars(call))
    if "signature" not in structure.derived:
        native = structure.native(arrays)
        found = structure.backend.signature(native, call.method)
        structure.derived["frozen flags"] = structure.backend._frozen_flags(native, mode)
        structure.derived["signature"] = Signature() if found is None else found
    signature = structure.derived["signature"]
    flags = modes.declared_flags(mode, signature, call)
    for name in structure.derived["frozen flags"]:
        if name in flags and signature.parameters[name].default is None:
            del flags[name]
    problem = None
    if stated is not None and mode in stated.get():
        flags.update(stated.get()[mode])
    elif modes.MODE_FLAGS.keys().isdisjoint(signature.parameters):
        flags, problem, _ = _hidden_flags(structure, arrays, call, signature, mode)
    return modes.spellings(call, signature, flags), problem


def _hidden_flags(
    structure: Structure, arrays: Sequence[Leaf], call: Call, signature: Signature, mode: str
) -> Found:
    kinds = {parameter.kind for parameter in signature.parameters.values()}
    given = modes.MODE_FLAGS.keys() & call.kwargs.keys()
    if not given.isdisjoint(modes.WHOLE_MODE):
        return Found({})
    warn = not (structure.backend._stores_mode or modes.may_give_a_flag(call))
    if Parameter.VAR_KEYWORD not in kinds:
        # No flag can be passed. One may be needed if dropout has a key, or behind `*args`.
        suspect = call.key is not None if mode == "eval" else Parameter.VAR_POSITIONAL in kinds
        if not (warn and suspect) or modes.unasked.get():
            return Found({})

    def trace_of(offer: Call) -> list[Step]:
        def outputs() -> list[Leaf]:
            # Copies, since a call uses up arguments such as `nnx.Rngs` and `eqx.nn.State`.
            args, kwargs = jax.tree.map(lambda leaf: leaf, (offer.args, offer.kwargs))
            result = _invoke(
                structure, arrays, dataclasses.replace(offer, args=args, kwargs=kwargs)
            )
            return [leaf for leaf in jax.tree.leaves(result.output) if is_array(leaf)]

        with rehearsal(), warnings.catch_warnings(action="ignore"):
            return steps_of(jax.make_jaxpr(outputs)())

    def trace(keywords: Mapping[str, bool]) -> list[Step]:
        offer = dataclasses.replace(call, kwargs={**call.kwargs, **keywords})
        try:
            return trace_of(with_any_key(offer))
        except Exception as error:
            if call.key is None:  # The function may have taken that key for data.
                with contextlib.suppress(Exception):
                    return trace_of(offer)
            raise error

    key = ("hidden flags", len(call.args), frozenset(call.kwargs), warn)
    if key in structure.derived:
        return structure.derived[key]
    if Parameter.VAR_KEYWORD in kinds:
        found = forwarded_flags(
            mode, given.union(structure.derived["frozen flags"]), trace, warn=warn
        )
    else:
        found = without_flags(mode, trace)
    if found.certain:
        structure.derived[key] = found
    return found
