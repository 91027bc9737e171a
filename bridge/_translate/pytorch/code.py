"""Pieces of written code, which know when they need parentheses."""

from __future__ import annotations

import ast
from collections.abc import Sequence
from typing import Any, NoReturn

from bridge._translate.pytorch.kinds import Many, has, rank_of
from bridge._translate.source import MISSING

ATOM = 20
_OPERATORS: dict[type, int] = {
    **{ast.Or: 2, ast.And: 3, ast.Not: 4, ast.BitOr: 6, ast.BitXor: 7, ast.BitAnd: 8},
    **{ast.LShift: 9, ast.RShift: 9, ast.Add: 10, ast.Sub: 10, ast.Pow: 13},
    **dict.fromkeys((ast.Mult, ast.MatMult, ast.Div, ast.FloorDiv, ast.Mod), 11),
    **dict.fromkeys((ast.USub, ast.UAdd, ast.Invert), 12),
}
# By format: the left operand of that operator. `/` is for the right of a product.
_FORMATS = {".": ATOM, "/": 12, "*": 11, "+": 10, "?": 2}


class Refused(Exception):
    """A rule cannot translate this call.

    Attributes:
        argument: The one that is the cause.
    """

    def __init__(self, reason: str, argument: str = "") -> None:
        super().__init__(reason)
        self.argument = argument


def parsed(text: str) -> ast.expr:
    """Starred expressions too."""
    holder = ast.parse(f"f(\n{text}\n)", mode="eval").body
    assert isinstance(holder, ast.Call)
    return holder.args[0]


def precedence(node: ast.AST) -> int:
    if isinstance(node, ast.BinOp | ast.BoolOp | ast.UnaryOp):
        return _OPERATORS[type(node.op)]
    return {ast.Compare: 5, ast.IfExp: 1, ast.Lambda: 0, ast.NamedExpr: 0}.get(type(node), ATOM)


def needed(parent: ast.AST | None, child: ast.AST) -> int:
    """The least precedence that can stand in place of `child` without parentheses."""
    if isinstance(parent, ast.BinOp):
        is_inner = child is (parent.left if isinstance(parent.op, ast.Pow) else parent.right)
        return precedence(parent) + is_inner
    if isinstance(parent, ast.BoolOp | ast.UnaryOp | ast.Compare | ast.IfExp):
        return precedence(parent) + 1
    if isinstance(parent, ast.comprehension | ast.FormattedValue):
        return 2
    is_head = child in (getattr(parent, "value", None), getattr(parent, "func", None))
    heads = ast.Attribute | ast.Subscript | ast.Call | ast.Starred
    return ATOM if is_head and isinstance(parent, heads) else 0


def grouped(text: str, least: int) -> str:
    return f"({text})" if least and precedence(parsed(text)) < least else text


class Code(str):
    """An argument of a rule: its new text, and what is known of its values."""

    values: Sequence[object] = ()
    node: ast.expr | None = None
    name = ""

    @classmethod
    def of(cls, text: str, values: Sequence[object] = (), node: ast.expr | None = None) -> Code:
        code = cls(text)
        code.values, code.node = values, node
        return code

    def __format__(self, spec: str) -> str:
        return grouped(str(self), _FORMATS[spec]) if spec else str(self)

    @property
    def literal(self) -> Any:
        try:
            return ast.literal_eval(parsed(self))
        except (ValueError, SyntaxError, TypeError):
            return MISSING

    @property
    def constant(self) -> Any:
        """The value of an option that changes what is written."""
        if self.literal is MISSING:
            raise Refused(f"write `{self.name}` as a literal here", self.name)
        return self.literal

    @property
    def is_none(self) -> bool:
        return self.literal is None

    @property
    def is_off(self) -> bool:
        return self.literal in (None, False)

    @property
    def is_sequence(self) -> bool:
        return isinstance(parsed(self), ast.Tuple | ast.List) or has(self.values, Many)

    @property
    def rank(self) -> int:
        rank = rank_of(self.values)
        if rank is None:
            raise Refused("its rank is not known. Give an example that reaches this line")
        return rank

    @property
    def items(self) -> list[Code] | None:
        node = parsed(self)
        if isinstance(node, ast.Tuple | ast.List) and not has(node.elts, ast.Starred):
            return [Code(ast.unparse(each)) for each in node.elts]
        return None

    def unless(self, *defaults: object) -> Code | None:
        return None if self.literal in defaults else self

    def only(self, *allowed: object) -> None:
        """Refuse an option that NNX lacks, unless it has one of these values."""
        if self.literal not in allowed:
            self.refuse()

    def refuse(self) -> NoReturn:
        raise Refused(f"`{self.name}={self}` has no translation to NNX", self.name)


def default(value: object) -> Code:
    """The default of a rule's parameter, which is PyTorch's."""
    return Code(repr(value))


NONE, FALSE, TRUE = default(None), default(False), default(True)


def call(function: str, *args: str | None, **kwargs: str | None) -> str:
    """Arguments that are None are left out."""
    given = [f"{name}={value}" for name, value in kwargs.items() if value is not None]
    return f"{function}({', '.join([*(a for a in args if a is not None), *given])})"


def as_tuple(items: Sequence[str]) -> str:
    return f"({', '.join(items)}{',' if len(items) == 1 else ''})"


def shape(sizes: Sequence[Code]) -> str:
    """From PyTorch's two spellings: a sequence, or the sizes one by one."""
    if len(sizes) == 1 and sizes[0].startswith("*"):
        return sizes[0][1:]
    return sizes[0] if len(sizes) == 1 and sizes[0].is_sequence else as_tuple(sizes)


def per_axis(code: Code, count: int) -> list[Code]:
    """A setting that is one number, or one for each axis."""
    if code.items is not None:
        return code.items * (count // len(code.items))
    if code.is_sequence:
        return [Code(f"{code:.}[{i}]") for i in range(count)]
    return [code] * count


def window(code: Code, count: int) -> str:
    if code.is_sequence and code.items is None:
        return code
    return as_tuple(per_axis(code, count))


def computed(text: str) -> Code:
    """Arithmetic, done now if it holds only numbers."""
    node = parsed(text)
    if has(ast.walk(node), (ast.Name, ast.Call)):
        return Code(text)
    value = eval(text, {"__builtins__": {}})
    return Code(repr(round(value, 12) if isinstance(value, float) else value))


def with_arguments(text: str, *added: str) -> str:
    """A call with more keywords. A last comma stays last, and so do the lines that it keeps."""
    node = parsed(text)
    assert isinstance(node, ast.Call)
    parts: list[ast.expr | ast.keyword] = [*node.args, *node.keywords]
    if not parts:
        return f"{text[:-1]}{', '.join(added)})"
    last = max(parts, key=lambda each: (each.end_lineno, each.end_col_offset))
    is_bare = isinstance(last, ast.GeneratorExp) and last.end_col_offset == node.end_col_offset
    if is_bare:
        return call(ast.unparse(node.func), ast.unparse(last), *added)
    lines = text.splitlines()
    tail = lines[(last.end_lineno or 2) - 2].encode()[last.end_col_offset :].decode()
    tail = "".join(line.partition("#")[0] for line in [tail, *lines[(last.end_lineno or 2) - 1 :]])
    return (
        f"{text[:-1]}{', '.join(added)},)" if "," in tail else f"{text[:-1]}, {', '.join(added)})"
    )
