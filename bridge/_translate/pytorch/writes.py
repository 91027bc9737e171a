"""Writes in place, as assignments."""

from __future__ import annotations

import ast

import torch

from bridge._translate.pytorch import weights
from bridge._translate.pytorch.code import Code, Refused, call, parsed
from bridge._translate.pytorch.expressions import Expressions
from bridge._translate.pytorch.instrument import is_in_place
from bridge._translate.pytorch.kinds import Array, has, layers_in, rank_of

_UPDATES = {ast.Add: "add", ast.Sub: "subtract", ast.Mult: "multiply", ast.Div: "divide"}


def symbol(operator: ast.operator) -> str:
    return ast.unparse(ast.BinOp(ast.Name("a"), operator, ast.Name("b"))).split()[1]


def written_by(writer: Expressions, node: ast.expr) -> tuple[ast.expr, bool] | None:
    """What a chain such as `x.zero_().add_(1)` writes to, and whether it reads another tensor."""
    target, reads = node, False
    while (operator := writer.inference.operator(target)) is not None:
        is_writing = is_in_place(operator.name) or operator.name.startswith("init.")
        assert isinstance(target, ast.Call)
        keywords = {each.arg: each.value for each in target.keywords}
        if not (is_writing or "inplace" in keywords) or not (operator.args or "tensor" in keywords):
            break
        target, *others = operator.args or [keywords["tensor"]]
        reads = reads or any(map(writer.inference.is_array, others)) or "eye" in operator.name
    return None if target is node else (target, reads)


def in_place(writer: Expressions, node: ast.expr) -> list[str] | None:
    if (found := written_by(writer, node)) is None:
        return None
    target, reads = weights.bare(found[0]), found[1]
    if isinstance(node, ast.Call) and getattr(node.func, "attr", "") == "requires_grad_":
        return frozen(writer, target, (node.args or [ast.Constant(True)])[0])
    is_raw = not reads and not isinstance(target, ast.Subscript)
    if is_raw:
        writer.raw.add(target)
    writer.given[found[0]] = writer.text(target)
    value = writer.text(node)
    is_whole = weights.is_variable(writer.inference, target) or isinstance(target, ast.Subscript)
    made = parsed(value)
    if isinstance(made, ast.Call) and is_whole and value.startswith("jnp."):
        fills = {
            "jnp.zeros_like": "0",
            "jnp.ones_like": "1",
            "jnp.full_like": ast.unparse(made.args[-1]),
        }
        if (fill := fills.get(ast.unparse(made.func))) is not None:
            return [store(writer, target, fill, is_raw=True)]
    if (
        isinstance(made, ast.Call)
        and isinstance(made.func, ast.Call)
        and len(value) > 64
        and "init" not in writer.context.names_in(node)
    ):
        writer.before.append(f"init = {ast.unparse(made.func)}")
        value = call("init", *map(ast.unparse, made.args))
    return [store(writer, target, value, is_raw)]


def frozen(writer: Expressions, target: ast.expr, flag: ast.expr) -> list[str]:
    if getattr(flag, "value", None) is True or not weights.is_variable(writer.inference, target):
        return []
    if not isinstance(target, ast.Attribute) or getattr(flag, "value", None) is not False:
        remark = (
            'NNX freezes weights in the optimizer: give it nnx.All(nnx.Param, nnx.Not("frozen"))'
        )
        writer.context.note(target, remark)
        tag = (
            '"frozen"'
            if isinstance(flag, ast.Constant)
            else f'None if {writer.code(flag):?} else "frozen"'
        )
        return [f"{writer.head(target)}.set_metadata(tag={tag})"]
    text = writer.weight(target).text
    return [f"{text} = nnx.Variable({text}[...])"]


def store(writer: Expressions, target: ast.expr, value: str, is_raw: bool = False) -> str:
    """A statement after which `target` holds `value`."""
    inference, target = writer.inference, weights.bare(target)
    if isinstance(target, ast.Subscript) and inference.is_array(target.value):
        return update(writer, target, "set", Code.of(value, inference.values(target)))
    if not isinstance(target, ast.Name | ast.Attribute | ast.Subscript):
        raise Refused("this writes through a view, which JAX cannot. Index the tensor itself")
    if not weights.is_variable(inference, target):
        return f"{writer.text(target)} = {value}"
    if not isinstance(target, ast.Attribute):
        return f"{writer.text(target)}[...] = {value}"
    weight = writer.weight(target)
    if weight.to_new and not is_raw:
        value = f"{Code(value):.}{weight.to_new}".removesuffix(".T.T")
    return f"{weight.text}[...] = {value}"


def update(writer: Expressions, target: ast.Subscript, method: str, value: Code) -> str:
    base, mask = weights.bare(target.value), writer.mask_in(target.slice)
    if isinstance(base, ast.Subscript) and writer.inference.is_array(base.value):
        writer.given[base] = f"{writer.head(base.value)}[{writer.index(base.slice)}]"
    whole, index = writer.head(base), writer.index(target.slice)
    if mask is not None:
        rank, own = (rank_of(writer.inference.values(each)) for each in (base, mask))
        is_uniform = not has(value.values, Array) or (
            rank and own and (rank_of(value.values) or 0) <= rank - own
        )
        if mask is not target.slice or method != "set" or not is_uniform or not (rank and own):
            raise Refused("how many cells this writes depends on values. Use torch.where")
        condition = f"{Code(index):.}[...{', None' * (rank - own)}]" if rank > own else index
        return store(writer, base, f"jnp.where({condition}, {value}, {whole})")
    is_stored_so = not isinstance(base, ast.Attribute) or not writer.weight(base).to_old
    if weights.is_variable(writer.inference, base) and is_stored_so and method == "set":
        return f"{whole}[{index}] = {value}"
    return store(writer, base, f"{whole}.at[{index}].{method}({value})")


def augmented(writer: Expressions, node: ast.AugAssign) -> list[str] | None:
    inference, target = writer.inference, weights.bare(node.target)
    if isinstance(target, ast.Subscript) and inference.is_array(target.value):
        value = writer.code(node.value)
        if type(node.op) in _UPDATES:
            return [update(writer, target, _UPDATES[type(node.op)], value)]
        old = f"{writer.head(target.value)}[{writer.index(target.slice)}]"
        return [update(writer, target, "set", Code(f"{old} {symbol(node.op)} {value:.}"))]
    if weights.is_variable(inference, target):
        if not inference.is_array(node.value):
            writer.raw.add(target)
        old = writer.head(target)
        old += (
            writer.weight(target).to_old
            if isinstance(target, ast.Attribute)
            and target is node.target
            and target not in writer.raw
            else ""
        )
        return [
            store(
                writer,
                target,
                f"{old} {symbol(node.op)} {writer.code(node.value):.}",
                target in writer.raw,
            )
        ]
    return None


def tie(writer: Expressions, target: ast.Attribute, value: ast.Attribute) -> list[str]:
    """`a.weight = b.weight`. A `Linear` that shares a table keeps it in the table's order."""
    new, old = writer.weight(target), writer.weight(value)
    if new.to_old == old.to_old:
        return [f"{new.text} = {old.text}"]
    linear, table = (new, old) if new.to_old else (old, new)
    if linear.to_old != ".T" or table.to_old:
        raise Refused("NNX stores these two weights with different axes, so they cannot be tied")
    first = [f"{table.text}[...] = {linear.text}.T"] if linear is old else []
    owner, product = linear.text.removesuffix(".kernel"), "lambda x, table, *_, **__: x @ table.T"
    return [*first, f"{linear.text} = {table.text}", f"{owner}.dot_general = {product}"]


def assignment(writer: Expressions, target: ast.expr, value: ast.expr) -> list[str] | None:
    inference, base = writer.inference, weights.bare(target)
    if isinstance(base, ast.Subscript) and inference.is_array(base.value):
        return [update(writer, base, "set", writer.code(value))]
    if not isinstance(target, ast.Attribute):
        return None
    if target.attr == "requires_grad":
        return frozen(writer, target.value, value)
    is_weight = any(getattr(each, "weight", None) is not None for each in inference.values(value))
    is_stock_weight = target.attr == "weight" and any(
        weights.renamed(e.cls, "weight") != "weight"
        for e in layers_in(inference.values(target.value))
    )
    if (
        isinstance(value, ast.Attribute)
        and is_weight
        and base is target
        and "weight" in (target.attr, value.attr)
    ):
        return tie(writer, target, value)
    operator = inference.operator(value)
    is_new = operator is not None and operator.name in ("nn.Parameter", "nn.Buffer")
    if is_new and is_stock_weight and (weight := writer.weight(target)).to_new:
        made = writer.text(value)
        kind, _, inner = made[:-1].partition("(")
        return [f"{weight.text} = {kind}({Code(inner):.}{weight.to_new})"]
    is_filled = inference.is_array(value) and not is_weight and not is_new
    if base is not target or (is_filled and weights.is_variable(inference, target)):
        text, shapes = (
            writer.code(value),
            {getattr(v, "shape", 0) for n in (value, base) for v in inference.seen(n)},
        )
        if (
            len(shapes) > 1
            and base is target
            and isinstance(writer.program.owner(target), type)
            and issubclass(writer.program.owner(target) or object, torch.nn.Module)
        ):
            return [f"{writer.text(target)} = nnx.Variable({text})"]
        return [store(writer, base, text)]
    return None
