"""Putting new statements into blocks with libcst, so that comments and layout stay."""

from __future__ import annotations

import abc
import ast
import contextlib
import io
import itertools
import re
import tokenize
from collections.abc import Sequence
from typing import TypeVar

import libcst as cst
import torch

from bridge._translate.loading import first_line
from bridge._translate.pytorch import plumbing, statements
from bridge._translate.pytorch.code import Refused
from bridge._translate.pytorch.context import Context
from bridge._translate.pytorch.expressions import Expressions
from bridge._translate.pytorch.stock import is_stock, stock_name
from bridge._translate.source import Definition

Statement = cst.SimpleStatementLine | cst.BaseCompoundStatement
_Clause = TypeVar("_Clause", cst.ExceptHandler, cst.Finally, cst.Else, cst.MatchCase)

_CONTEXTS = {
    f"torch.{n}"
    for n in ["no_grad", "inference_mode", "enable_grad", "autocast", "sdpa_kernel", "sdp_kernel"]
}


def parse_expression(text: str) -> cst.BaseExpression:
    return cst.parse_expression(f"({text}\n)" if "\n" in text else text)


def parse_statement(text: str) -> Statement:
    try:
        return cst.parse_statement(text + "\n")
    except cst.ParserSyntaxError:  # The value had relied on parentheses that are gone.
        head, value = re.split(r"(?<=^return) |(?<==) ", text, maxsplit=1)
        return cst.parse_statement(f"{head} ({value}\n)\n")


def _comments(text: str) -> list[str]:
    found = []
    with contextlib.suppress(tokenize.TokenError, IndentationError):
        for token in (
            tokenize.generate_tokens(io.StringIO(f"({text}\n)").readline) if "#" in text else ()
        ):
            if token.type == tokenize.COMMENT:
                found.append(token.string)
    return found


def with_lines(suite: cst.BaseSuite, lines: list[Statement]) -> cst.BaseSuite:
    block = suite if isinstance(suite, cst.IndentedBlock) else cst.IndentedBlock([])
    return block.with_changes(body=lines or [parse_statement("pass")])


def _with_leading(block: list[Statement], lines: Sequence[cst.EmptyLine]) -> list[Statement]:
    if not block or not lines:
        return block
    return [block[0].with_changes(leading_lines=[*lines, *block[0].leading_lines]), *block[1:]]


class Blocks(abc.ABC):
    def __init__(self, context: Context, definition: Definition) -> None:
        self.context, self.program, self.definition = context, context.program, definition
        self.writer = Expressions(context, definition.source)

    @abc.abstractmethod
    def _method(self, node: ast.FunctionDef, old: cst.FunctionDef) -> list[Statement]:
        """The new form of a `def`, which may be left out."""

    @abc.abstractmethod
    def _class(self, node: ast.ClassDef, old: cst.ClassDef) -> cst.ClassDef:
        """The new form of a `class`."""

    def _block(self, nodes: Sequence[ast.stmt], lines: Sequence[Statement]) -> list[Statement]:
        pending, written = iter(nodes), list[Statement]()
        carried: list[cst.EmptyLine] = []
        for line in lines:
            leading = [*carried, *getattr(line, "leading_lines", ())]
            count = len(line.body) if isinstance(line, cst.SimpleStatementLine) else 1
            own = list(itertools.islice(pending, count))
            try:
                if isinstance(line, cst.BaseCompoundStatement):
                    new = self._compound(own[0], line.with_changes(leading_lines=()))
                else:
                    new = self._simple(own, line)
            except Exception as error:  # A form that no rule foresaw is refused like any other.
                said = f"{type(error).__name__}: {first_line(error)}"
                self.context.refuse(own[0], f"rewriting this fails with {said}")
                new = [parse_statement(ast.unparse(each)) for each in own]
            is_method = isinstance(line, cst.FunctionDef)
            carried = [] if new or is_method else [each for each in leading if each.comment]
            written += _with_leading(new, leading)
        return written

    def _simple(self, nodes: list[ast.stmt], line: cst.SimpleStatementLine) -> list[Statement]:
        old = [self.writer.original(node) for node in nodes]
        texts = [
            text
            for node in nodes
            if not self._is_for_library(node)
            for text in statements.rewritten(self.writer, node)
        ]
        if not texts and line.trailing_whitespace.comment and self.writer.methods:
            name = getattr(getattr(nodes[0], "targets", nodes)[0], "attr", "")
            if name in self.writer.methods:  # The comment goes where the lambda went.
                self.writer.methods[name] += f"  {line.trailing_whitespace.comment.value}"
        if texts == old:
            return [
                cst.SimpleStatementLine(line.body, trailing_whitespace=line.trailing_whitespace)
            ]
        new = list(map(parse_statement, texts))
        if new and isinstance(new[-1], cst.SimpleStatementLine):
            new[-1] = new[-1].with_changes(trailing_whitespace=line.trailing_whitespace)
        lost = [each for text in old for each in _comments(text) if each not in "\n".join(texts)]
        if (
            line.trailing_whitespace.comment
            and new
            and not isinstance(new[-1], cst.SimpleStatementLine)
        ):
            lost.append(line.trailing_whitespace.comment.value)
        return _with_leading(new, [cst.EmptyLine(comment=cst.Comment(each)) for each in lost])

    def _is_for_library(self, node: ast.stmt) -> bool:
        """A class's setting that only the old base class read."""
        if not isinstance(self.program.parent(node), ast.ClassDef) or isinstance(node, ast.Expr):
            return False
        owner = self.program.owner(node) or object
        names = {
            n.id for n in ast.walk(node) if isinstance(n, ast.Name) and isinstance(n.ctx, ast.Store)
        }
        return names in ({"__constants__"}, {"_version"}) or (
            plumbing.is_pretrained(owner) and not names & self.program.used
        )

    def _lines(
        self, nodes: Sequence[ast.stmt], suite: cst.BaseSuite, first: Sequence[str] = ()
    ) -> list[Statement]:
        """The new statements of a block, with `first` after its docstring."""
        if isinstance(suite, cst.SimpleStatementSuite):
            line = cst.SimpleStatementLine(suite.body, (), suite.trailing_whitespace)
            body = self._block(nodes, [line])
        else:
            body = self._block(nodes, [each for each in suite.body if isinstance(each, Statement)])
        start = int(isinstance(nodes[0], ast.Expr) and isinstance(nodes[0].value, ast.Constant))
        body[start:start] = map(parse_statement, first)
        return body

    def _body(
        self, nodes: Sequence[ast.stmt], suite: cst.BaseSuite, first: Sequence[str] = ()
    ) -> cst.BaseSuite:
        return with_lines(suite, self._lines(nodes, suite, first))

    def _compound(self, node: ast.stmt, old: cst.BaseCompoundStatement) -> list[Statement]:
        writer = self.writer
        match node, old:
            case ast.FunctionDef(), cst.FunctionDef():
                return self._method(node, old)
            case ast.ClassDef(), cst.ClassDef():
                return [self._class(node, old)]
            case ast.If(), cst.If():
                return self._if(node, old)
            case ast.With(), cst.With():
                return self._with(node, old)
            case ast.For(
                target=ast.Name(id=name), iter=ast.Call(func=ast.Attribute(value=root))
            ), cst.For() if self._is_plain_walk(node):
                walk = parse_expression(f"nnx.iter_modules({writer.text(root)})")
                old = old.with_changes(target=parse_expression(f"_, {name}"), iter=walk)
            case ast.For(), cst.For():
                old = old.with_changes(iter=parse_expression(writer.sequence(node.iter)))
            case ast.While(), cst.While():
                writer.check_test(node.test)
                old = old.with_changes(test=parse_expression(writer.text(node.test)))
            case ast.Try(), cst.Try():
                handlers = zip(old.handlers, node.handlers, strict=True)
                old = old.with_changes(
                    handlers=[self._clause(a, b.body) for a, b in handlers],
                    finalbody=old.finalbody and self._clause(old.finalbody, node.finalbody),
                )
            case ast.Match(), cst.Match():
                cases = [
                    self._clause(a, b.body) for a, b in zip(old.cases, node.cases, strict=True)
                ]
                subject = parse_expression(writer.text(node.subject))
                return [old.with_changes(subject=subject, cases=cases)]
            case _:
                raise Refused("it has no translation to NNX")
        if old.orelse:
            old = old.with_changes(orelse=self._clause(old.orelse, node.orelse))
        return [old.with_changes(body=self._body(node.body, old.body))]

    def _clause(self, old: _Clause, nodes: Sequence[ast.stmt]) -> _Clause:
        return old.with_changes(body=self._body(nodes, old.body))

    def _with(self, node: ast.With, old: cst.With) -> list[Statement]:
        made = [getattr(each.context_expr, "func", each) for each in node.items]
        if all(stock_name(self.program.resolve(each)) in _CONTEXTS for each in made):
            return self._lines(node.body, old.body)
        items = [
            a.with_changes(item=parse_expression(self.writer.text(b.context_expr)))
            for a, b in zip(old.items, node.items, strict=True)
        ]
        return [old.with_changes(items=items, body=self._body(node.body, old.body))]

    def _is_plain_walk(self, node: ast.For) -> bool:
        """Whether this loops over `modules()`, in an order that does not matter."""
        if not isinstance(node.iter, ast.Call) or getattr(node.iter.func, "attr", "") != "modules":
            return False
        values = [self.program.resolve(each) for part in node.body for each in ast.walk(part)]
        classes = [v for v in values if isinstance(v, type) and issubclass(v, torch.nn.Module)]
        return len(set(map(is_stock, classes))) == 1

    def _if(self, node: ast.If, old: cst.If) -> list[Statement]:
        def otherwise() -> list[Statement]:
            if isinstance(old.orelse, cst.If):
                return self._compound(node.orelse[0], old.orelse)
            return self._lines(node.orelse, old.orelse.body) if old.orelse else []

        if (answer := self.program.folded(node.test)) is not None:
            return self._lines(node.body, old.body) if answer else otherwise()
        self.writer.check_test(node.test)
        test, body = parse_expression(self.writer.text(node.test)), self._body(node.body, old.body)
        rest = otherwise()
        orelse: cst.If | cst.Else | None = None
        if isinstance(old.orelse, cst.If) and len(rest) == 1 and isinstance(rest[0], cst.If):
            orelse = rest[0]
        elif (
            rest
            and isinstance(old.orelse, cst.Else)
            and isinstance(old.orelse.body, cst.IndentedBlock)
        ):
            orelse = old.orelse.with_changes(body=old.orelse.body.with_changes(body=rest))
        elif rest:
            orelse = cst.Else(cst.IndentedBlock(rest))
        return [old.with_changes(test=test, body=body, orelse=orelse)]
