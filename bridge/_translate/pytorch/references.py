"""PyTorch's types, functions and classes where they are named but not called."""

from __future__ import annotations

import ast
import functools
import inspect
import re
from collections.abc import Sequence
from typing import TYPE_CHECKING

import torch

from bridge._translate.pytorch.code import Code, Refused, call
from bridge._translate.pytorch.kinds import Many
from bridge._translate.pytorch.rules import PLACEMENT, Layout, Rule, apply, apply_guarded, rule_for
from bridge._translate.pytorch.sites import CallSite, as_function
from bridge._translate.pytorch.stock import stock_base, stock_name
from bridge._translate.pytorch.tables.layers import CLASSES, FUNCTIONS, KEPT
from bridge._translate.pytorch.tables.pointwise import DTYPES
from bridge._translate.source import MISSING

if TYPE_CHECKING:
    from bridge._translate.pytorch.context import Context
    from bridge._translate.pytorch.writer import Writer

_TYPES: dict[type, str] = {torch.dtype: "jnp.dtype", torch.Size: "tuple", torch.device: "Any"}


def class_name(context: Context, cls: object) -> str | None:
    """The class that stands for this one in an annotation, a base or `isinstance`."""
    name = getattr(cls, "__name__", "")
    if isinstance(cls, type) and name.endswith("Tensor"):
        return "jax.Array"
    if cls is torch.autograd.Function:
        return context.helper("Function")
    if f"nn.{name}" in KEPT or (cls is torch.nn.ModuleDict and context.loops_over_dicts):
        return context.helper(name)
    return CLASSES.get(name) or (_TYPES.get(cls) if isinstance(cls, type) else None)


def reference(writer: Writer, node: ast.expr, value: object) -> str:
    around = next(
        (n for n in writer.program.ancestors(node) if not isinstance(n, ast.Tuple | ast.BinOp)),
        None,
    )
    is_asked = isinstance(around, ast.Call) and writer.program.resolve(around.func) in (
        isinstance,
        issubclass,
    )
    is_compared = isinstance(around, ast.Compare) and "type(" in ast.unparse(around)
    if isinstance(value, type) and (is_asked or is_compared or value is torch.Tensor):
        if (name := class_name(writer.context, value)) is None:
            raise Refused(f"{value.__name__} is not a class in NNX, so it cannot be tested for")
        return name
    return spelled(writer.context, value, node)


def spelled(context: Context, value: object, node: ast.AST) -> str:
    if isinstance(value, torch.dtype) and value in DTYPES:
        return DTYPES[value]
    if isinstance(value, torch.device) or value is None:
        return "None"
    if isinstance(value, float):
        return {torch.pi: "jnp.pi", torch.e: "jnp.e", torch.inf: "jnp.inf"}.get(value, "jnp.nan")
    name = stock_name(value) or ""
    if name in KEPT:
        return context.helper(name[3:])
    if (found := rule_for(name)) is None:
        if known := class_name(context, value):  # As in an alias of types.
            return known
        raise Refused("it has no translation to NNX")
    if isinstance(value, type) and name.startswith("nn."):
        return factory(context, value, node)
    if found.layout is Layout.LAST or name.startswith("init."):
        raise Refused("call this function by its name, so that its arguments can be translated")
    required = [p.name for p in found.signature.parameters.values() if p.default is p.empty]
    names = dict(zip(required, ("x", "y", "z"), strict=False))
    given = {parameter: Code(each) for parameter, each in names.items()}
    used = _uses(context, value)[1]
    options = [
        p for p in found.signature.parameters.values() if p.name in used and p.name not in names
    ]
    text = apply(
        found, CallSite(context, node, None), given | {p.name: Code(p.name) for p in options}
    )
    head = ", ".join([*names.values(), *(f"{p.name}={p.default!r}" for p in options)])
    return f"lambda {head}: {text}" if options else as_function(f"lambda {head}: {text}", set())


def _uses(context: Context, value: object) -> tuple[list[list[object]], dict[str, list[object]]]:
    """The values of the arguments that it is given, by position and by name, where it is passed."""
    inference, positions, names = context.inference, list[list[object]](), dict[str, list[object]]()
    for use in context.calls:
        args = use.args
        if context.program.resolve(use.func) is functools.partial:
            is_use, args = any(v is value for v in inference.values(args[0])), args[1:]
        elif inference.is_super(getattr(use.func, "value", use)):
            is_use = is_spread(use) and stock_base(context.program.owner(use) or object) is value
        elif inference.operator(use):
            is_use = context.program.resolve(use.func) is value and is_spread(use)
        else:
            is_use = any(_is_made_as(each, value) for each in inference.callees(use))
        for held in inference.seen(use.func) if is_use else ():
            if isinstance(held, functools.partial):
                names |= {name: [each] for name, each in held.keywords.items()}
        for i, each in enumerate(args if is_use else ()):
            count = 9 if isinstance(each, ast.Starred) else i + 1
            positions += [[] for _ in range(count - len(positions))]
            positions[i] += [] if isinstance(each, ast.Starred) else inference.values(each)
        for keyword in use.keywords if is_use else ():
            values = inference.values(keyword.value)
            if keyword.arg is None and (keys := placement(values)):
                names |= {key: [None] for key in keys}
            else:
                names.setdefault(keyword.arg or "**", []).extend(values)
    return positions, names


def _is_made_as(callee: object, value: object) -> bool:
    """Whether it is this value, or a subclass that has no constructor of its own."""
    if not isinstance(callee, type) or callee is value:
        return callee is value
    bases = callee.__mro__[: callee.__mro__.index(stock_base(callee))]
    return stock_base(callee) is value and not any("__init__" in vars(each) for each in bases)


def placement(values: Sequence[object]) -> set[str]:
    """The keys of a dict for `**`, if it passes only a device, and a type that is None."""
    pairs = [p for v in values if isinstance(v, Many) for p in zip(v.keys, v.items, strict=False)]
    is_all = all(
        key == "device" or (key == "dtype" and item in (None, MISSING)) for key, item in pairs
    )
    return {str(key) for key, _ in pairs} if is_all else set()


def untyped(dtype: Code) -> str:
    return f"assert {dtype:+} is None, 'only dtype=None was translated'"


def named_tuple(value: object) -> str | None:
    """The statement for a class that `collections.namedtuple` made, which has none to copy."""
    if not isinstance(value, type) or value.__bases__ != (tuple,):
        return None
    if "_fields" not in vars(value) or hasattr(value, "__orig_bases__"):
        return None
    name, defaults = value.__name__, tuple(vars(value)["_field_defaults"].values())
    given = repr(name), repr(" ".join(vars(value)["_fields"]))
    made = call("collections.namedtuple", *given, defaults=repr(defaults) if defaults else None)
    return f"{name} = {made}\n"


def is_spread(call: ast.Call) -> bool:
    return any(isinstance(a, ast.Starred) for a in call.args) or any(
        not k.arg for k in call.keywords
    )


def factory(context: Context, cls: type, node: ast.AST) -> str:
    """A function that takes the arguments of a stock class, and makes the NNX layer."""
    key = stock_name(cls) or ""
    found = rule_for(key)
    assert found is not None
    name = re.sub(
        r"(?<=[a-z])(?=[A-Z][a-z])|(?<=[A-Z]{2})(?=[A-Z][a-z])", "_", cls.__name__
    ).lower()
    name = context.free_name(f"make_{name}")
    text = _factory_text(context, name, found, cls, node)
    if (
        same := re.fullmatch(
            r"def \w+\(([\w, ]+), \*, rngs\):\s+return (\w+)\(\1, rngs=rngs\)\s*", text
        )
    ) and not _uses(context, cls)[1]:  # Its arguments are only ever given by position.
        return same[2]
    context.helpers[name] = text
    return name


def _factory_text(context: Context, name: str, found: Rule, cls: type, node: ast.AST) -> str:
    positions, names = _uses(context, cls)
    if cls is torch.nn.Identity:
        return f"def {name}(*args, **kwargs):\n    return jax.nn.identity\n"
    parameters = list(found.signature.parameters.values())
    values = {p.name: held for p, held in zip(parameters, positions, strict=False)} | names
    kept = [
        p
        for p in parameters
        if p.default is p.empty or p.name in values or ("**" in names and p.default is not None)
    ]
    while True:
        try:
            site = CallSite(context, node, None)
            site.is_last = found.layout is Layout.LAST
            given = {p.name: Code.of(p.name, values.get(p.name, ())) for p in kept}
            text, guards = apply_guarded(found, site, given)
            break
        except Refused as error:  # The factory goes without that option, so passing it is an error.
            fewer = [p for p in kept if p.name != error.argument or p.default is p.empty]
            if fewer == kept or error.argument in names:
                raise
            kept = fewer
    head, is_in_order = list[str](), True
    for i, each in enumerate(kept):
        if is_in_order and (each is not parameters[i] or each.kind is each.KEYWORD_ONLY):
            head, is_in_order = [*head, "*"], False
        head.append(
            each.name
            if each.default is inspect.Parameter.empty
            else f"{each.name}={each.default!r}"
        )
    head += ["*"] if is_in_order else []
    ignored = {*PLACEMENT, "dtype"}.intersection(names) - {p.name for p in kept}
    head += [f"{each}=None" for each in sorted(ignored)]
    is_function = f"nn.{cls.__name__}" in FUNCTIONS
    head.append("rngs=None" if is_function else "rngs")
    guards += [untyped(Code("dtype"))] if "dtype" in ignored else []
    body = [f"\n    {line}" for line in (*guards, f"return {as_function(text, set())}")]
    return f"def {name}({', '.join(head)}):{''.join(body)}\n"
