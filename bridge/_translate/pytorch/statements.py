"""The new statements for one that has no block."""

from __future__ import annotations

import ast

import torch

from bridge._translate.pytorch import axes, handing, plumbing, references, weights, writes
from bridge._translate.pytorch.code import Refused, call, grouped
from bridge._translate.pytorch.expressions import Expressions
from bridge._translate.pytorch.kinds import Array, Layer, Many, arrays_in, has, layers_in
from bridge._translate.pytorch.stock import is_stock, stock_base
from bridge._translate.source import MISSING

_WITHOUT_CONSTRUCTOR = (torch.nn.Module, torch.nn.ModuleDict)
_NO_EFFECT = (
    "warn_if_padding_and_no_attention_mask",
    "flatten_parameters",
    "manual_seed",
    "empty_cache",
    "_log_api_usage_once",
)


def rewritten(writer: Expressions, node: ast.stmt) -> list[str]:
    writer.before = []
    if (read := writer.context.facts.aliased.get(node)) is not None:
        reason = (
            f"this writes in place, and line {vars(read)['lineno']} then reads the result "
            f"through the alias `{ast.unparse(read)}`. Arrays in JAX have no aliases: assign to "
            "that name too"
        )
        writer.context.refuse(node, reason)
    try:
        texts = _statement(writer, node)
        texts = [writer.spliced(node)] if texts is None else texts
    except Refused as error:
        writer.context.refuse(node, str(error))
        return [writer.original(node)]
    return [*writer.before, *texts]


def _statement(writer: Expressions, node: ast.stmt) -> list[str] | None:
    match node:
        case ast.Expr(value=ast.Call() as value):
            if targets := handing.targets(writer.context, value):
                names = ("_" if each is None else writer.text(each) for each in targets)
                return [f"{', '.join(names)} = {writer.text(value)}"]
            found = writes.in_place(writer, value)
            return _effect(writer, value) if found is None else found
        case ast.AugAssign():
            return writes.augmented(writer, node)
        case ast.Assign(value=ast.Dict(keys=keys) as value) if "dtype" in references.placement(
            writer.inference.values(value)
        ):
            # Where `**` passes this dict it is left out.
            dtype = writer.code(value.values[[*map(axes.literal, keys)].index("dtype")])
            return [*([] if dtype.is_none else [references.untyped(dtype)]), writer.spliced(node)]
        case ast.Assign(targets=[target], value=value):
            return _assignment(writer, target, value)
        case ast.AnnAssign(target=target, value=value):
            kind = annotation(writer, node.annotation)
            if value is None:
                return (
                    [f"{writer.text(target)}: {kind}"]
                    if "jax.Array" not in kind or not _is_in_module(writer, node)
                    else []
                )
            found = _assignment(writer, target, value)
            return [writer.spliced(node, {node.annotation: kind})] if found is None else found
        case ast.Return(value=value) if value is not None:
            written = writes.written_by(writer, value)
            if written and weights.is_variable(writer.inference, weights.bare(written[0])):
                stores = writes.in_place(writer, value) or []
                return [*stores, f"return {writer.text(weights.bare(written[0]))}"]
            if is_without_gradients(writer, node) and any(
                arrays_in(writer.inference.values(value))
            ):
                return [f"return jax.lax.stop_gradient({writer.code(value)})"]
            if weights.is_variable(writer.inference, value) and writer.context.is_running(node):
                return [f"return {writer.code(value)}"]
        case ast.Return() if filled := handing.filled(
            writer.context, writer.program.scopes(node)[0]
        ):
            return [f"return {', '.join(filled)}"]
        case ast.Assert(test=test):
            writer.check_test(test)
            return [] if writer.program.folded(test) else None
        case ast.Import() | ast.ImportFrom():
            if "torch" in ast.unparse(node):
                raise Refused("move this import to the top of its file")
    return None


def _is_in_module(writer: Expressions, node: ast.AST) -> bool:
    return issubclass(writer.program.owner(node) or object, torch.nn.Module)


def annotation(writer: Expressions, node: ast.expr) -> str:
    """What the new code does not have becomes `Any`."""
    value = writer.program.resolve(node)
    if isinstance(node, ast.Name | ast.Attribute):
        if value is MISSING or plumbing.helper_for(value):
            return "Any"
        if is_stock(value):
            return references.class_name(writer.context, value) or "Callable"
        return writer.original(node) if writer.context.is_written(value) else "Any"
    if isinstance(node, ast.Constant):
        return (
            "Any"
            if isinstance(node.value, str) and "torch" in node.value
            else writer.original(node)
        )
    if isinstance(node, ast.Subscript) and (
        (head := annotation(writer, node.value)) == "Any" or head.endswith("Unpack")
    ):
        return "Any"
    children = [each for each in ast.iter_child_nodes(node) if isinstance(each, ast.expr)]
    return writer.spliced(node, {each: annotation(writer, each) for each in children})


def switches_off(writer: Expressions, node: ast.expr) -> bool:
    """Whether this context or decorator turns gradients off."""
    value = writer.program.resolve(getattr(node, "func", node))
    return value is torch.no_grad or value is torch.inference_mode


def is_without_gradients(writer: Expressions, node: ast.stmt) -> bool:
    """Whether this returns from, or is inside, `no_grad`, in a call of the model."""
    for each in writer.program.ancestors(node) if writer.context.is_running(node) else ():
        if isinstance(each, ast.With) and any(
            switches_off(writer, i.context_expr) for i in each.items
        ):
            return True
        if isinstance(each, ast.FunctionDef):
            return isinstance(node, ast.Return) and any(
                switches_off(writer, d) for d in each.decorator_list
            )
    return False


def _assignment(writer: Expressions, target: ast.expr, value: ast.expr) -> list[str] | None:
    inference = writer.inference
    if (found := writes.assignment(writer, target, value)) is not None:
        return found
    if (
        isinstance(value, ast.Lambda)
        and isinstance(target, ast.Attribute)
        and _as_method(writer, target, value)
    ):
        return []
    if isinstance(target, ast.Attribute) and target.attr == "training":
        owner = writer.head(target.value)  # Dropout reads the one, and BatchNorm the other.
        return [f"{owner}.deterministic = {owner}.use_running_average = not {writer.code(value):+}"]
    names = getattr(target, "elts", [])
    if (measured := writer.layouts.shape_of(value)) and writer.layouts.is_last(value):
        tensor = writer.head(measured)
        return [f"{', '.join(map(writer.text, axes.moved(names)))} = {tensor}.shape"]
    if len(names) == 2 and writer.is_pair(value) and "_" in map(ast.unparse, names):
        position = int(ast.unparse(names[0]) == "_")
        if (
            writer.layouts.move(writer.layouts.held.get(value), writer.layouts.wanted.get(value))
            is None
        ):
            return [f"{writer.text(names[position])} = {writer.picked(value, position)}"]
    statement = writer.program.parent(target)
    assert isinstance(statement, ast.stmt)
    if is_without_gradients(writer, statement) and any(arrays_in(inference.values(value))):
        return [f"{writer.text(target)} = jax.lax.stop_gradient({writer.code(value)})"]
    if isinstance(target, ast.Attribute) and inference.is_self(target.value):
        is_sequential = issubclass(writer.program.owner(target) or object, torch.nn.Sequential)
        if is_sequential and has(inference.values(value), Layer):
            return [f"{writer.text(target.value)}.layers.append({writer.text(value)})"]
        if _needs_marking(writer, target, value):
            return [f"{writer.text(target)} = nnx.data({writer.text(value)})"]
    elif (
        isinstance(target, ast.Name)
        and weights.is_variable(inference, value)
        and writer.context.is_running(value)
    ):
        return [f"{target.id} = {writer.code(value)}"]
    return None


def _as_method(writer: Expressions, target: ast.Attribute, value: ast.Lambda) -> bool:
    """A lambda that holds layers would go on using the old ones after NNX copies the module."""
    inference, program = writer.inference, writer.program
    names = [n for n in ast.walk(value.body) if isinstance(n, ast.Name)]
    outer = {n.id: n for n in names if program.scope_of(n) not in (None, value)}
    if not any(has(inference.values(each), Layer) for each in outer.values()):
        return False
    method = program.method(target)
    body = method.body if method and inference.is_self(target.value) else []
    aliases = {
        ast.unparse(each.targets[0]): writer.original(each)
        for each in body
        if isinstance(each, ast.Assign) and isinstance(each.value, ast.Attribute)
        if inference.is_self(each.value.value)
    }
    others = [name for name, node in outer.items() if not inference.is_self(node)]
    if program.parent(target) not in body or not set(others) <= set(aliases):
        raise Refused(
            "this function holds layers, which NNX cannot see inside it. Make it a method"
        )
    head = ", ".join(filter(None, [ast.unparse(target.value), ast.unparse(value.args)]))
    lines = [*(aliases[name] for name in others), f"return ({writer.text(value.body)})"]
    writer.methods[target.attr] = "\n    ".join([f"def {target.attr}({head}):", *lines])
    return True


def _needs_marking(writer: Expressions, target: ast.Attribute, value: ast.expr) -> bool:
    """Whether NNX must be told that an attribute holds arrays, now or later."""
    inference, owner = writer.inference, writer.program.owner(target) or object
    values = inference.values(value)
    if has(values, Array) and all(getattr(each, "weight", None) is None for each in values):
        return True  # NNX takes an array for static if it is made under `jit`.
    if any(isinstance(each, Many) and has(each.items, (Array, Layer)) for each in values):
        return True
    others = [each for each in inference.stores(owner, target.attr) if each is not value]
    holds = any(has(inference.values(each), (Array, Layer)) for each in others)
    if not (holds and isinstance(value, ast.Constant)) or writer.context.is_running(value):
        return False
    # In the other branch of an `if`, only one of the two is ever assigned.
    block = writer.program.parent(writer.program.parent(target) or target)
    return not isinstance(block, ast.If) or any(
        block not in writer.program.ancestors(each) for each in others
    )


def _effect(writer: Expressions, node: ast.Call) -> list[str] | None:
    function, inference = node.func, writer.inference
    name = getattr(function, "attr", getattr(function, "id", ""))
    if name in _NO_EFFECT:
        return []
    if writer.program.resolve(function) is vars(torch)["_assert"]:
        writer.check_test(node.args[0])
        return [f"assert {', '.join(grouped(writer.text(each), 1) for each in node.args)}"]
    if not isinstance(function, ast.Attribute):
        return None
    if name == "__init__" and (inference.is_super(function.value) or inference.base(node)):
        made = writer.text(node)
        is_plain = stock_base(writer.program.owner(node) or object) in _WITHOUT_CONSTRUCTOR
        return [] if made == "super().__init__()" and is_plain else [made]
    layers = layers_in(inference.values(function.value))
    if not layers or any(writer.program.member(each.cls, name) for each in layers):
        return None
    owner = writer.head(function.value)
    given = dict(zip(("name", "value"), node.args, strict=False))
    given |= {
        "value" if k.arg in ("tensor", "param", "module") else str(k.arg): k.value
        for k in node.keywords
    }
    if name == "apply":
        return [_applied(writer, node, owner)]
    if name in ("to", "cuda", "cpu") and writer.text(node) == owner:
        return []
    if name == "add_module" and any(issubclass(each.cls, torch.nn.Sequential) for each in layers):
        return [f"{owner}.layers.append({writer.text(given['value'])})"]
    if name not in ("register_buffer", "register_parameter", "add_module"):
        return None
    if name == "add_module" and has(node.args, ast.Starred):
        return [call("setattr", owner, *map(writer.text, node.args))]
    value, key = writer.code(given["value"]), axes.literal(given["name"])
    text: str = value
    if name == "register_buffer" and weights.is_saved(node):
        text = "nnx.data(None)" if value.is_none else f"nnx.Variable({value})"
        if None in value.values and not value.is_none:
            text = f"None if {value:+} is None else {text}"
    elif name == "register_buffer":
        text = f"nnx.data({value})"
    if isinstance(key, str) and key.isidentifier():
        return [f"{owner}.{key} = {text}"]
    return [call("setattr", owner, writer.text(given["name"]), text)]


def _applied(writer: Expressions, node: ast.Call, owner: str) -> str:
    function = node.args[0]
    name = next(
        n
        for n in ("module", "layer", *[next(writer.context.variables(node))])
        if n not in writer.context.names_in(node)
    )
    callees = writer.inference.nodes(writer.inference.values(function))
    takes_rngs = any(map(writer.context.takes_rngs, callees))
    body = call(writer.head(function), name, rngs=writer.context.rngs(node) if takes_rngs else None)
    return f"for _, {name} in nnx.iter_modules({owner}):\n    {body}"
