"""Reading `ensemble(Critic, 2)` as the `nn.vmap(Critic, ...)` that the function returns."""

from __future__ import annotations

import ast
import copy
from typing import TYPE_CHECKING

from bridge._translate.edits import reads
from bridge._translate.hoisting.syntax import bind, defaults, parameters

if TYPE_CHECKING:
    from bridge._translate.hoisting.program import Scope


def inlined(scope: Scope, call: ast.Call) -> ast.Call:
    """`call` itself, unless it calls a function of this file that is one `scan` or `vmap`."""
    name = call.func.id if isinstance(call.func, ast.Name) else ""
    definitions = (n for n in scope.source.top_level() if isinstance(n, ast.FunctionDef))
    function = next((n for n in definitions if n.name == name), None) if name else None
    if function is None or scope.home_of(name):
        return call
    match function.body[ast.get_docstring(function) is not None :]:
        case [ast.Return(ast.Call() as inner)] if scope.kind_of(inner) in ("scan", "vmap"):
            return _substituted(inner, function, call) or call
    return call


def _substituted(inner: ast.Call, function: ast.FunctionDef, call: ast.Call) -> ast.Call | None:
    names = {arg.arg for arg in parameters(function)}
    found = bind(call, [arg.arg for arg in function.args.args])
    given = defaults(function) | found.named
    if found.rest or found.spread or given.keys() - names:
        return None
    rest = function.args.kwarg.arg if function.args.kwarg else None  # It is empty in this call.
    keywords = [k for k in inner.keywords if k.arg or ast.unparse(k.value) != rest]
    values = [*inner.args, *(keyword.value for keyword in keywords)]
    if any(reads(value) & names and ast.unparse(value) not in given for value in values):
        return None
    values = [given.get(ast.unparse(value), value) for value in values]
    new = copy.copy(inner)
    new.args = values[: len(inner.args)]
    new.keywords = [
        ast.keyword(keyword.arg, value)
        for keyword, value in zip(keywords, values[len(inner.args) :], strict=True)
    ]
    return new
