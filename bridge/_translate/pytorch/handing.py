"""Functions that fill a constructor's tensors in place. In JAX they must hand the arrays back."""

from __future__ import annotations

import ast
import functools
from collections.abc import Sequence

from bridge._translate.pytorch import weights
from bridge._translate.pytorch.context import Context
from bridge._translate.pytorch.instrument import written_name


def filled(context: Context, function: object) -> list[str]:
    """The parameters that the new function returns, and that each call of it assigns again."""
    if not isinstance(function, ast.FunctionDef) or context.is_running(function.body[-1]):
        return []
    if function not in context.filled:
        context.filled[function] = []  # It may call itself.
        context.filled[function] = _filled(context, function)
    return context.filled[function]


def _filled(context: Context, function: ast.FunctionDef) -> list[str]:
    inference, program = context.inference, context.program
    own = [node for node in ast.walk(function) if program.scopes(node)[:1] == [function]]
    written: list[ast.expr] = []
    for node in own:
        if isinstance(node, ast.stmt) and (name := written_name(node)):
            written.append(name)
        elif isinstance(node, ast.Expr) and isinstance(node.value, ast.Call):
            written += filter(None, targets(context, node.value))
    rebound = {n.id for n in own if isinstance(n, ast.Name) and isinstance(n.ctx, ast.Store)}
    arrays = {
        each.id
        for each in written
        if isinstance(each, ast.Name) and inference.is_array(each)
        if not weights.is_variable(inference, each)
    }
    names = [each.arg for each in function.args.args if each.arg in arrays - rebound]
    results = {ast.unparse(n.value) for n in own if isinstance(n, ast.Return) and n.value}
    if not names or function.name.startswith("__") or not results <= {", ".join(names)}:
        return []
    calls = [each for each in context.calls if function in inference.callees(each)]
    is_plain = functools.partial(_can_assign, context, function, names, bool(results))
    return names if all(map(is_plain, calls)) else []


def _can_assign(
    context: Context, function: ast.FunctionDef, names: list[str], returns: bool, call: ast.Call
) -> bool:
    if not isinstance(context.program.parent(call), ast.Expr):
        return returns  # Then its caller takes the result already.
    if len(set(context.inference.callees(call))) > 1:
        return False
    given = _arguments(context, call, function, names)
    return all(isinstance(each, ast.Name | ast.Attribute | ast.Constant | None) for each in given)


def _arguments(
    context: Context, call: ast.Call, function: ast.FunctionDef, names: Sequence[str]
) -> list[ast.expr | None]:
    order = [each.arg for each in function.args.args][int(context.program.is_method(function)) :]
    given = dict(zip(order, context.inference.arguments(call), strict=False))
    given |= {each.arg: each.value for each in call.keywords if each.arg}
    return [given.get(name) for name in names]


def targets(context: Context, call: ast.Call) -> list[ast.expr | None]:
    """What the call's results are assigned to. `None` is a result that nothing takes."""
    for function in context.inference.callees(call)[:1]:
        if isinstance(function, ast.FunctionDef) and (names := filled(context, function)):
            given = _arguments(context, call, function, names)
            return [each if isinstance(each, ast.Name | ast.Attribute) else None for each in given]
    return []
