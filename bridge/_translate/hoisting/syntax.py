"""Questions about Python syntax trees."""

from __future__ import annotations

import ast
import inspect
import re
from collections.abc import Callable, Collection, Iterator
from typing import NamedTuple

Function = ast.FunctionDef | ast.Lambda
COMPREHENSIONS = (ast.ListComp, ast.GeneratorExp, ast.SetComp, ast.DictComp)
SCOPES = (ast.FunctionDef, ast.Lambda, ast.ClassDef)
_MUTATORS = {"append", "extend", "insert", "pop", "setdefault", "update", "reverse", "sort"}
_PAIRS = ((ast.Eq, ast.NotEq), (ast.Is, ast.IsNot), (ast.In, ast.NotIn))
_OPPOSITES: dict[type, type[ast.cmpop]] = {a: b for p in _PAIRS for a, b in (p, p[::-1])}


def inside(node: ast.AST) -> Iterator[ast.AST]:
    """What is under `node`, children first and in running order, but not in a nested function."""
    children = list(ast.iter_child_nodes(node))
    if isinstance(node, ast.FunctionDef):
        children = list(node.body)
    elif isinstance(node, ast.Lambda):
        children = [node.body]
    for child in children:
        if not isinstance(child, SCOPES):
            yield from inside(child)
        yield child


def parameters(function: Function) -> list[ast.arg]:
    args = function.args
    every = [*args.posonlyargs, *args.args, args.vararg, *args.kwonlyargs, args.kwarg]
    return [arg for arg in every if arg is not None]


def defaults(function: Function) -> dict[str, ast.expr]:
    args = function.args
    positional = reversed([*args.posonlyargs, *args.args])
    pairs = [
        *zip(positional, reversed(args.defaults), strict=False),
        *zip(args.kwonlyargs, args.kw_defaults, strict=True),
    ]
    return {arg.arg: default for arg, default in pairs if default is not None}


def local_names(function: Function) -> set[str]:
    names = {arg.arg for arg in parameters(function)}
    for node in inside(function):
        if isinstance(node, ast.Name) and not isinstance(node.ctx, ast.Load):
            names.add(node.id)
        elif isinstance(node, ast.FunctionDef | ast.ClassDef):
            names.add(node.name)
    return names


def stored(target: ast.AST) -> list[str]:
    """The plain names that an assignment's target binds."""
    nodes = ast.walk(target)
    return [n.id for n in nodes if isinstance(n, ast.Name) and isinstance(n.ctx, ast.Store)]


def root_of(node: ast.AST) -> str:
    """`a` of `a.b[0].c`."""
    while isinstance(node, ast.Attribute | ast.Subscript):
        node = node.value
    return node.id if isinstance(node, ast.Name) else ""


def mutated(node: ast.AST) -> set[str]:
    """The names whose values `node` changes in place."""
    found = set()
    for inner in ast.walk(node):
        if isinstance(inner, ast.Call):
            if isinstance(inner.func, ast.Attribute) and inner.func.attr in _MUTATORS:
                found.add(root_of(inner.func.value))
            elif is_name(inner.func, "next") and inner.args:
                found.add(root_of(inner.args[0]))
        elif isinstance(inner, ast.Attribute | ast.Subscript) and isinstance(inner.ctx, ast.Store):
            found.add(root_of(inner))
    return found - {""}


def is_name(node: ast.AST | None, name: str) -> bool:
    return isinstance(node, ast.Name) and node.id == name


def own_attribute(node: ast.AST | None) -> str | None:
    """`a` of `self.a`."""
    return node.attr if isinstance(node, ast.Attribute) and is_name(node.value, "self") else None


def last_name(node: ast.AST) -> str:
    """`c` of `a.b.c`, and of `a.b.c(...)`."""
    node = node.func if isinstance(node, ast.Call) else node
    return getattr(node, "attr", None) or getattr(node, "id", "")


def is_super_call(node: ast.AST, method: str) -> bool:
    if not (isinstance(node, ast.Call) and isinstance(node.func, ast.Attribute)):
        return False
    owner = node.func.value
    return node.func.attr == method and isinstance(owner, ast.Call) and is_name(owner.func, "super")


def targets_of(node: ast.AST) -> list[ast.expr]:
    if isinstance(node, ast.Assign):
        return node.targets
    if isinstance(node, ast.AugAssign) or (isinstance(node, ast.AnnAssign) and node.value):
        return [node.target]
    return []


def literal(node: ast.AST | str | None, otherwise: object = ...) -> object:
    try:
        return ast.literal_eval(node) if node is not None else otherwise
    except (ValueError, SyntaxError, TypeError):
        return otherwise


class Arguments(NamedTuple):
    """A call's arguments by parameter name.

    Attributes:
        positional: The names of those that were given by position.
        rest: Positional arguments from the first `*x` on, or beyond the named ones.
        spread: The `x` of each `**x`.
    """

    named: dict[str, ast.expr]
    positional: list[str]
    rest: list[ast.expr]
    spread: list[ast.expr]


def bind(call: ast.Call, names: list[str], skip: int = 0) -> Arguments:
    named: dict[str, ast.expr] = {}
    rest: list[ast.expr] = []
    for i, arg in enumerate(call.args[skip:]):
        if rest or i >= len(names) or isinstance(arg, ast.Starred):
            rest.append(arg)
        else:
            named[names[i]] = arg
    positional = list(named)
    named |= {k.arg: k.value for k in call.keywords if k.arg}
    return Arguments(named, positional, rest, [k.value for k in call.keywords if not k.arg])


def constructor_of(cls: type) -> Callable[..., None]:
    return next(vars(base)["__init__"] for base in cls.__mro__ if "__init__" in vars(base))


def positional_names(function: Callable[..., object]) -> list[str]:
    """Of a function or a class, without `self`."""
    target = constructor_of(function) if isinstance(function, type) else function
    found = inspect.signature(target).parameters.values()
    names = [p.name for p in found if p.kind in (p.POSITIONAL_ONLY, p.POSITIONAL_OR_KEYWORD)]
    return names[1:] if isinstance(function, type) or names[:1] == ["self"] else names


def atom(text: str) -> str:
    """`text`, in brackets unless it binds as tightly as a name."""
    node = ast.parse(f"({text})", mode="eval").body
    tight = (ast.Name, ast.Attribute, ast.Subscript, ast.Call, ast.Constant, ast.List, ast.Dict)
    is_bracketed = isinstance(node, ast.Tuple) and node.col_offset == 1
    return text if isinstance(node, tight) or is_bracketed else f"({text})"


def operation(left: str, operator: str, right: str) -> str:
    tree = ast.parse(f"({left}) {operator} ({right})", mode="eval")
    return ast.unparse(tree)


def negated(text: str) -> str:
    node = ast.parse(f"({text})", mode="eval").body
    if isinstance(node, ast.UnaryOp) and isinstance(node.op, ast.Not):
        return ast.unparse(node.operand)
    if isinstance(node, ast.Constant):
        return str(not node.value)
    if isinstance(node, ast.Compare) and len(node.ops) == 1 and type(node.ops[0]) in _OPPOSITES:
        return ast.unparse(
            ast.Compare(node.left, [_OPPOSITES[type(node.ops[0])]()], node.comparators)
        )
    return ast.unparse(ast.UnaryOp(ast.Not(), node))


def mentions(text: str, name: str) -> bool:
    return re.search(rf"(?<![\w.]){re.escape(name)}\b", text) is not None


def snake_case(name: str) -> str:
    name = re.sub(r"(?<=[a-z])(?=[A-Z])|(?<=[A-Z0-9])(?=[A-Z][a-z])", "_", name)
    return re.sub(r"\W+", "_", name).lower().strip("_")


def camel_case(name: str) -> str:
    return "".join(part[:1].upper() + part[1:] for part in name.split("_"))


def plural(name: str) -> str:
    if re.search(r"_\d+$", name):
        return re.sub(r"(.*)(_\d+)$", lambda m: plural(m[1]) + m[2], name)
    return (
        f"{name}_layers"
        if name.endswith(("s", "x")) or name[-1].isdigit() or len(name) < 3
        else f"{name}s"
    )


def unused_name(name: str, taken: Collection[str]) -> str:
    return next(n for n in (name, *(f"{name}_{i}" for i in range(2, 9999))) if n not in taken)
