"""Running a model: batching, keys, and the rules on what a call may write."""

from __future__ import annotations

import contextvars
import dataclasses
from collections.abc import Callable, Mapping, Sequence

import jax
import jax.numpy as jnp

from bridge._core import modes
from bridge._core.errors import (
    BridgeError,
    BridgeTypeError,
    BridgeValueError,
    MissingKeyError,
    listing,
)
from bridge._core.foreign import with_arrays
from bridge._core.invoking import Result, invoke, with_any_key
from bridge._core.jaxprs import Trace, current_trace, forwarded_inputs
from bridge._core.leaves import (
    describe,
    dtype_of,
    is_abstract,
    is_array,
    is_key,
    is_traced,
    shape_of,
)
from bridge._core.protocol import Call
from bridge._core.rehearsing import holding, rehearsal, rehearsing
from bridge._core.structure import Structure
from bridge._core.types import Array, Leaf, PyTree, RandomKeys, TreeDef

# The traces outside and inside the `vmap` of the batched view that is running.
batch_traces: contextvars.ContextVar[tuple[Trace | None, Trace | None]] = contextvars.ContextVar(
    "batch_traces", default=(None, None)
)


def _run_batched(structure: Structure, arrays: Sequence[Leaf], call: Call) -> Result:
    in_axes = structure.options.in_axes.get()
    per_argument = in_axes if isinstance(in_axes, tuple | list) else [in_axes] * len(call.args)
    if len(per_argument) != len(call.args):
        raise BridgeValueError(
            f"in_axes has {len(per_argument)} entries, but the call has {len(call.args)} "
            "positional arguments. Give one entry for each, or a single axis."
        )
    treedef: TreeDef
    leaves, treedef = jax.tree.flatten(with_arrays(call.args))
    spread = jax.tree.broadcast(tuple(per_argument), call.args, is_leaf=lambda x: x is None)
    axes = treedef.flatten_up_to(spread)
    mapped = [i for i, leaf in enumerate(leaves) if axes[i] is not None and is_array(leaf)]
    sizes = {leaves[i].shape[axes[i]] if leaves[i].ndim else None for i in mapped}
    if len(sizes) != 1 or None in sizes:
        raise BridgeValueError(
            "A batched model needs positional arrays of one batch size, but got "
            f"{listing(describe(leaves[i]) for i in mapped)}. Pass shared arrays by keyword, or "
            "give them None in in_axes."
        )
    (size,) = (size for size in sizes if size is not None)
    keys = jax.tree.map(lambda key: jax.random.split(key, size), call.key)
    inner: list[Result] = []
    outside = current_trace()
    untouched = {id(array) for array in arrays}

    def one_example(values: list[Array], key: RandomKeys | None) -> tuple[PyTree, dict[int, Leaf]]:
        example = dict(enumerate(leaves)) | dict(zip(mapped, values, strict=True))
        args = treedef.unflatten(list(example.values()))
        with holding(batch_traces, (outside, current_trace())):
            result = invoke(structure, arrays, dataclasses.replace(call, args=args, key=key))
        inner.append(result)
        return result.output, {i: a for i, a in enumerate(result.arrays) if id(a) not in untouched}

    def run(function: Callable[..., object], out_axes: PyTree) -> PyTree:
        batched = jax.vmap(
            function, ([axes[i] for i in mapped], 0), out_axes, structure.options.axis_name
        )
        return batched([leaves[i] for i in mapped], keys)

    try:
        # The state comes out unbatched, which `vmap` refuses if it depends on the example.
        output, written = run(one_example, (0, None))
    except ValueError as error:
        if not inner:
            raise
        names = [
            inner[0].structure.layout.names[i]
            for i, array in enumerate(inner[0].arrays)
            if id(array) not in untouched
            and not _traces(lambda i=i: run(lambda *a: one_example(*a)[1][i], None))
        ]
        if not names:
            raise
        raise BridgeValueError(
            f"A batched model shares its state, but {listing(names)} came out per example. Reduce "
            f"it over the axis {structure.options.axis_name!r} with jax.lax.pmean, or map the "
            "model yourself with jax.vmap."
        ) from error
    after = inner[0].structure
    if any(after.layout.entries[i].collection == "rngs" for i in written) and call.key is None:
        raise MissingKeyError(
            "A batched model would draw the same random numbers for every example from its "
            "stored stream. Pass key=, which is split per example."
        )
    return Result(output, after, tuple(written.get(i, a) for i, a in enumerate(inner[0].arrays)))


def _run(structure: Structure, arrays: Sequence[Leaf], call: Call) -> Result:
    return (_run_batched if structure.options.batched else invoke)(structure, arrays, call)


def _traces(function: Callable[..., object]) -> bool:
    def discard() -> None:
        function()

    try:
        with rehearsal():
            jax.eval_shape(discard)
    except Exception:
        return False
    return True


def _lacks_key(structure: Structure, arrays: Sequence[Leaf], call: Call) -> bool:
    """Whether a failed call would have worked with a key. Frameworks fail in many ways here."""
    if rehearsing.get() or not (call.key is None or isinstance(call.key, Mapping)):
        return False

    def with_key() -> Result:
        return _run(structure, arrays, with_any_key(call))

    return _traces(with_key) and not _traces(lambda: _run(structure, arrays, call))


def _same_values(old: Leaf, new: Leaf) -> bool:
    if (shape_of(old), dtype_of(old)) != (shape_of(new), dtype_of(new)):
        return False
    if is_key(old) and isinstance(old, jax.Array) and isinstance(new, jax.Array):
        old, new = jax.random.key_data(old), jax.random.key_data(new)
    with jax.ensure_compile_time_eval(), jax.transfer_guard("allow"):
        # NaN counts as equal to NaN.
        return bool(jnp.all((old == new) | ((old != old) & (new != new))))


def _written(
    structure: Structure,
    arrays: Sequence[Leaf],
    call: Call,
    after: Result,
    suspects: dict[int, int],
) -> list[int]:
    """Which of `suspects`, new position to old, really changed.

    A framework's own `scan` or `remat` hands back every array as a new object, written or not.
    """
    if not any(
        is_traced(after.arrays[new]) or is_traced(arrays[old]) for new, old in suspects.items()
    ):
        return [n for n, old in suspects.items() if not _same_values(arrays[old], after.arrays[n])]

    def again(values: Sequence[Leaf]) -> list[Leaf]:
        result = _run(structure, values, call)
        return [result.arrays[new] for new in suspects]

    with rehearsal():
        origins = forwarded_inputs(jax.make_jaxpr(again)(list(arrays)))
    return [new for (new, old), i in zip(suspects.items(), origins, strict=True) if i != old]


def run(
    structure: Structure,
    arrays: tuple[Leaf, ...],
    args: tuple[object, ...],
    kwargs: dict[str, object],
    key: RandomKeys | None,
    *,
    keep: Callable[[str], bool] | None = None,
) -> tuple[Result, list[str]]:
    """Call the model. Also returns what it wrote to collections that `keep` turns down."""
    options = structure.options
    _check_callable(structure, arrays, key)
    call = Call(options.method, args, {**dict(options.bound.get()), **kwargs}, key, options.mutable)
    try:
        result = _run(structure, arrays, call)
    except Exception as error:
        if isinstance(error, BridgeError) or not _lacks_key(structure, arrays, call):
            raise
        raise MissingKeyError(
            f"This call draws random numbers, but has no key for them ({error}). Pass "
            "key=jax.random.key(0), or use model.eval() if the randomness is dropout."
        ) from error

    def allowed(collection: str) -> bool:
        return collection != "params" and (options.mutable is None or collection in options.mutable)

    before, layout = structure.layout, result.structure.layout
    positions = {entry[:2]: i for i, entry in enumerate(before.entries) if layout is not before}
    created, suspects = [], {}
    for new, entry in enumerate(layout.entries):
        if allowed(entry.collection) and (keep is None or keep(entry.collection)):
            continue
        old = new if layout is before else positions.get(entry[:2])
        if old is None:
            created.append(new)
        elif result.arrays[new] is not arrays[old]:
            suspects[new] = old
    written = created
    if suspects:
        written += _written(structure, arrays, call, result, suspects)
    refused = [layout.names[i] for i in written if not allowed(layout.entries[i].collection)]
    if refused:
        raise BridgeValueError(
            f"The call wrote {listing(refused)}, which it may not. A call never creates or changes "
            "a parameter: initialise it first, or keep it in another collection. Other collections "
            "are writable unless view(mutable=...) leaves them out."
        )
    if options.mode == "eval" and result.structure.layout is before:
        _check_evaluated(structure, arrays, call, result)
    unchanged = {new: arrays[old] for new, old in suspects.items() if new not in written}
    result = result._replace(arrays=tuple(unchanged.get(i, a) for i, a in enumerate(result.arrays)))
    return result, [layout.names[i] for i in written]


def _check_evaluated(
    structure: Structure, arrays: Sequence[Leaf], call: Call, after: Result
) -> None:
    """Warn if statistics were updated in eval mode, when the caller did not ask for that."""
    stated = structure.options.modes
    if structure.backend._stores_mode or (stated is not None and "eval" in stated.get()):
        return
    statistics = structure.layout.by_collection.get("batch_stats", ())
    suspects = {i: i for i in statistics if after.arrays[i] is not arrays[i]}
    if not suspects or modes.may_give_a_flag(call) or modes.unasked.get():
        return
    if written := _written(structure, arrays, call, after, suspects):
        names = listing((structure.layout.names[i] for i in written), 4)
        modes.warn_of_no_flag("eval", f"the call still updates {names}", stacklevel=4)


def _check_callable(structure: Structure, arrays: Sequence[Leaf], key: RandomKeys | None) -> None:
    keys = [] if key is None else [key]
    for each in key.values() if isinstance(key, Mapping) else keys:
        if not (is_key(each) or (is_array(each) and each.dtype == jnp.uint32 and each.ndim)):
            raise BridgeTypeError(
                f"key= takes a JAX random key or a dict of them, not {describe(each)}. Use "
                "jax.random.key(seed); for a model's own `key` argument, use "
                "model.partial(key=...)."
            )
    if abstract := [i for i, array in enumerate(arrays) if is_abstract(array)]:
        names = listing(structure.layout.names[i] for i in abstract)
        raise BridgeValueError(
            f"The model cannot run, since {names} have only a shape. Fill them with set_arrays, "
            "load or port, or call it under jax.eval_shape."
        )
