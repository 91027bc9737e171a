"""Ways to change one thing in a program, and ways to spell one step otherwise.

Each function yields, for one step, pairs of a few words and the step that replaces it.
"""

import dataclasses
import itertools

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from programs import Literal

_COMPARISONS = {"lt": lax.lt, "le": lax.le, "gt": lax.gt, "ge": lax.ge, "eq": lax.eq, "ne": lax.ne}
_SWAPS = {
    "add": [lax.sub, lax.mul],
    "sub": [lax.add, lambda a, b: lax.sub(b, a)],
    "mul": [lax.add, lax.div],
    "div": [lax.mul],
    "max": [lax.min],
    "min": [lax.max],
    "tanh": [lax.erf, lax.logistic],
    "logistic": [lax.tanh],
    "erf": [lax.tanh],
    "erfc": [lambda x: 1 - lax.tanh(x)],
    "exp": [lax.exp2],
    "rsqrt": [lax.sqrt, lambda x: 1 / x],
    "sqrt": [lax.rsqrt],
    "sin": [lax.cos],
    "cos": [lax.sin],
    "square": [lax.abs],
    "and": [lax.bitwise_or],
    "select_n": [lambda which, a, b: lax.select_n(which, b, a)],
}


def _running(step, run):
    return dataclasses.replace(step, run=run)


def _is_float(like):
    return jnp.issubdtype(like.dtype, jnp.floating)


def _result(program, step):
    return program.types[step.results[0]]


def literal(program, step):
    for i, operand in enumerate(step.operands):
        if not isinstance(operand, Literal) or operand.value.dtype == bool:
            continue
        old = operand.value
        if not jnp.issubdtype(old.dtype, jnp.number):
            continue
        is_zero = not _is_float(old) or not old.any()
        with np.errstate(over="ignore"):
            options = [old + 1, old - 1] if is_zero else [old * 1.03, old * 0.5, old * 10, -old]
        for new in options:
            operands = (
                *step.operands[:i],
                Literal(np.asarray(new).astype(old.dtype)),
                *step.operands[i + 1 :],
            )
            yield (
                f"{old.flat[0]} to {np.asarray(new).flat[0]}",
                dataclasses.replace(step, operands=operands),
            )
    if step.name == "integer_pow":
        yield "another power", _running(step, lambda x: x ** (step.params["y"] + 1))


def comparison(program, step):
    for name, other in _COMPARISONS.items() if step.name in _COMPARISONS else ():
        if name != step.name:
            yield f"to {name}", _running(step, other)


def axis(program, step):
    if not step.operands or len(step.results) != 1:
        return
    shape, wanted = program.type_of(step.operands[0]).shape, _result(program, step).shape
    options = []
    if step.name == "transpose":
        options = [{"permutation": order} for order in itertools.permutations(range(len(shape)))]
    elif step.name in ("reduce_sum", "reduce_max"):
        options = [
            {"axes": axes}
            for axes in itertools.combinations(range(len(shape)), len(step.params["axes"]))
        ]
    elif step.name == "cumsum":
        options = [{"axis": i} for i in range(len(shape))] + [{"reverse": True}]
    elif step.name == "broadcast_in_dim" and shape:
        places = itertools.combinations(range(len(wanted)), len(shape))
        options = [{"broadcast_dimensions": axes} for axes in places]
    elif step.name == "dot_general":
        (left, right), batch = step.params["dimension_numbers"]
        rank = len(program.type_of(step.operands[1]).shape)
        options = [
            {"dimension_numbers": ((left, (i,)), batch)} for i in range(rank) if len(right) == 1
        ]
    elif "padding" in step.params:
        options = [{"padding": tuple((a + b, 0) for a, b in step.params["padding"])}]
    elif step.name == "concatenate":
        yield "in reverse", dataclasses.replace(step, operands=step.operands[::-1])
    elif step.name == "reshape" and len(wanted) > len(shape) > 1 and min(wanted[-2:]) > 1:
        swapped = (*wanted[:-2], wanted[-1], wanted[-2])
        yield "inner axis first", _running(step, lambda x: x.reshape(swapped).swapaxes(-1, -2))
    for option in options:
        if any(step.params[name] != value for name, value in option.items()):
            yield str(option), dataclasses.replace(step, params={**step.params, **option})


def swapped(program, step):
    for i, other in enumerate(_SWAPS.get(step.name, ())):
        yield f"swap {i}", _running(step, other)
    if step.name == "reduce_sum" and _is_float(_result(program, step)):
        yield "to a maximum", _running(step, lambda x: x.max(step.params["axes"]))


def dropped(program, step):
    if step.name not in (*_SWAPS, "neg", "abs", "integer_pow", "rev", "cumsum"):
        return
    for i, operand in enumerate(step.operands):
        given, wanted = program.type_of(operand), _result(program, step)
        if not isinstance(operand, Literal) and (given.shape, given.dtype) == (
            wanted.shape,
            wanted.dtype,
        ):
            yield f"keeping operand {i}", _running(step, lambda *operands, i=i: operands[i])


MUTATIONS = [literal, comparison, axis, swapped, dropped]


def exchanged(program, a, b):
    """The edits that make the program read each of two weights in the other's place."""
    other = {a: b, b: a}
    return {
        i: dataclasses.replace(
            step,
            operands=tuple(other.get(x, x) if isinstance(x, int) else x for x in step.operands),
        )
        for i, step in enumerate(program.steps)
        if any(isinstance(x, int) and x in other for x in step.operands)
    }


def _chosen(test, a, b):
    return jnp.where(test, a, b).astype(jnp.result_type(a, b))


_SPELLINGS = {
    "add": [lambda a, b: lax.add(b, a), lambda a, b: lax.sub(a, lax.neg(b))],
    "sub": [lambda a, b: lax.add(a, lax.neg(b)), lambda a, b: lax.neg(lax.sub(b, a))],
    "mul": [lambda a, b: lax.mul(b, a), lambda a, b: lax.mul(lax.neg(a), lax.neg(b))],
    "div": [lambda a, b: lax.mul(a, lax.integer_pow(b, -1))],
    "max": [lambda a, b: _chosen(a > b, a, b), lambda a, b: -lax.min(-a, -b)],
    "min": [lambda a, b: _chosen(a <= b, a, b)],
    "square": [lambda x: x * x, lambda x: lax.abs(x) ** 2],
    "rsqrt": [lambda x: 1 / lax.sqrt(x), lambda x: x**-0.5],
    "sqrt": [lambda x: x**0.5],
    "tanh": [lambda x: 2 * lax.logistic(2 * x) - 1],
    "logistic": [lambda x: 1 / (1 + lax.exp(-x)), lambda x: (lax.tanh(x / 2) + 1) / 2],
    "erf": [lambda x: 1 - lax.erfc(x)],
    "erfc": [lambda x: 1 - lax.erf(x)],
    "exp": [lambda x: lax.exp(x / 2) ** 2],
    "neg": [lambda x: x * -1],
    "sin": [lambda x: 2 * lax.sin(x / 2) * lax.cos(x / 2)],
}
_MIRRORED = {"lt": lax.gt, "le": lax.ge, "gt": lax.lt, "ge": lax.le, "eq": lax.eq, "ne": lax.ne}


def respelt(program, step):
    """The same function, by algebra."""
    name, params = step.name, step.params
    if name in _MIRRORED:
        yield "mirrored", _running(step, lambda a, b: _MIRRORED[name](b, a))
    elif name == "select_n" and program.type_of(step.operands[0]).dtype == bool:
        yield "negated", _running(step, lambda which, a, b: lax.select_n(~jnp.asarray(which), b, a))
    if len(step.results) != 1 or not _is_float(wanted := _result(program, step)):
        return
    for i, other in enumerate(_SPELLINGS.get(name, ())):
        yield f"spelling {i}", _running(step, other)
    last = step.operands[-1] if step.operands else None
    if name in ("mul", "div") and isinstance(last, Literal) and last.value.all():
        # As a person would write it: the reciprocal is rounded to the model's type.
        inverse = (1 / last.value.astype("float64")).astype(last.value.dtype)
        yield (
            "by the reciprocal",
            _running(step, lambda a, _: (lax.div if name == "mul" else lax.mul)(a, inverse)),
        )
    elif name == "integer_pow" and params["y"] > 1:
        yield "multiplied out", _running(step, lambda x: x * x ** (params["y"] - 1))
    elif name == "reduce_sum":
        yield "in reverse", _running(step, lambda x: step.apply([lax.rev(x, params["axes"])]))
    elif name == "reduce_max":
        yield "by a minimum", _running(step, lambda x: -(-x).min(params["axes"]))
    elif name == "dot_general" and len(params["dimension_numbers"][0][0]) == 1:
        (left,), (right,) = params["dimension_numbers"][0]

        def in_halves(a, b):
            halves = zip(jnp.array_split(a, 2, left), jnp.array_split(b, 2, right), strict=True)
            return lax.add(*(step.apply(half) for half in halves))

        yield "in two halves", _running(step, in_halves)
        yield "scaled before and after", _running(step, lambda a, b: step.apply([a * 4, b]) / 4)
    elif name == "conv_general_dilated" and not np.any(np.less(params["padding"], 0)):

        def padded_first(x, kernel):
            widths = dict(
                zip(params["dimension_numbers"].lhs_spec[2:], params["padding"], strict=True)
            )
            x = jnp.pad(x, [widths.get(i, (0, 0)) for i in range(x.ndim)])
            return step.apply([x, kernel], {**params, "padding": ((0, 0),) * len(widths)})

        yield "padded first", _running(step, padded_first)
    elif name == "gather" and params["dimension_numbers"].collapsed_slice_dims == (0,):
        table = program.type_of(step.operands[0])
        if len(table.shape) == 2 and wanted.shape[-1] == table.shape[1]:
            yield (
                "by one-hot",
                _running(step, lambda t, i: jax.nn.one_hot(i[..., 0], len(t), dtype=t.dtype) @ t),
            )
    if name in _SPELLINGS and len(step.operands) == 1 and len(wanted.shape) > 1:
        yield "transposed", _running(step, lambda x: step.apply([x.T]).T)
