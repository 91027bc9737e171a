"""Putting new statements into blocks with libcst, so that comments and layout stay."""

from __future__ import annotations

import abc
import ast
import contextlib
import io
import re
import tokenize
from collections.abc import Sequence
from typing import Any

import libcst as cst
import torch

from bridge._translate.pytorch import plumbing, statements
from bridge._translate.pytorch.context import Context
from bridge._translate.pytorch.expressions import Expressions
from bridge._translate.pytorch.stock import is_stock, stock_name
from bridge._translate.source import Definition

Statement = cst.SimpleStatementLine | cst.BaseCompoundStatement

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


def _with_leading(block: list[Statement], lines: Sequence[cst.EmptyLine]) -> list[Statement]:
    if not block or not lines:
        return block
    return [block[0].with_changes(leading_lines=[*lines, *block[0].leading_lines]), *block[1:]]


class Blocks(abc.ABC):
    def __init__(self, context: Context, definition: Definition) -> None:
        self.context, self.program, self.definition = context, context.program, definition
        self.writer = Expressions(context, definition.source)

    @abc.abstractmethod
    def _definition(self, node: Any, old: Any) -> list[Statement]:
        """The new form of a `def` or a `class`."""

    def _block(self, nodes: Sequence[ast.stmt], lines: Sequence[Any]) -> list[Statement]:
        pending, written = iter(nodes), list[Statement]()
        carried: list[cst.EmptyLine] = []
        for line in lines:
            leading = [*carried, *getattr(line, "leading_lines", ())]
            if isinstance(line, cst.BaseCompoundStatement):
                new = self._compound(next(pending), line.with_changes(leading_lines=()))
            else:
                new = self._simple([next(pending) for _ in line.body], line)
            is_method = isinstance(line, cst.FunctionDef)
            carried = [] if new or is_method else [each for each in leading if each.comment]
            written += _with_leading(new, leading)
        return written

    def _simple(self, nodes: list[ast.stmt], line: Any) -> list[Statement]:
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
        return names == {"__constants__"} or (
            plumbing.is_pretrained(owner) and not names & self.program.used
        )

    def _body(
        self, nodes: Sequence[ast.stmt], suite: Any, first: Sequence[str] = ()
    ) -> cst.IndentedBlock:
        is_inline = isinstance(suite, cst.SimpleStatementSuite)
        body = self._block(nodes, [suite] if is_inline else suite.body)
        start = int(
            bool(nodes)
            and isinstance(getattr(nodes[0], "value", None), ast.Constant)
            and isinstance(nodes[0], ast.Expr)
        )
        body[start:start] = map(parse_statement, first)
        body = body or [parse_statement("pass")]
        return cst.IndentedBlock(body) if is_inline else suite.with_changes(body=body)

    def _compound(self, node: Any, old: Any) -> list[Statement]:
        writer = self.writer
        match node:
            case ast.FunctionDef() | ast.ClassDef():
                return self._definition(node, old)
            case ast.If():
                return self._if(node, old)
            case ast.With():
                items: list[Any] = [
                    stock_name(self.program.resolve(getattr(i.context_expr, "func", i)))
                    for i in node.items
                ]
                if all(each in _CONTEXTS for each in items):
                    return list(self._body(node.body, old.body).body)  # type: ignore[arg-type]
                pairs: Any = zip(old.items, node.items, strict=True)
                old = old.with_changes(
                    items=[
                        a.with_changes(item=parse_expression(writer.text(b.context_expr)))
                        for a, b in pairs
                    ]
                )
            case ast.For(target=ast.Name(id=name)) if self._is_plain_walk(node):
                walk = f"nnx.iter_modules({writer.text(vars(node.iter)['func'].value)})"
                old = old.with_changes(
                    target=parse_expression(f"_, {name}"), iter=parse_expression(walk)
                )
            case ast.For():
                old = old.with_changes(iter=parse_expression(writer.sequence(node.iter)))
            case ast.While():
                writer.check_test(node.test)
                old = old.with_changes(test=parse_expression(writer.text(node.test)))
            case ast.Try():
                pairs = zip(old.handlers, node.handlers, strict=True)
                old = old.with_changes(
                    handlers=[a.with_changes(body=self._body(b.body, a.body)) for a, b in pairs]
                )
                if node.finalbody:
                    old = old.with_changes(
                        finalbody=old.finalbody.with_changes(
                            body=self._body(node.finalbody, old.finalbody.body)
                        )
                    )
            case ast.Match():
                pairs = zip(old.cases, node.cases, strict=True)
                cases = [a.with_changes(body=self._body(b.body, a.body)) for a, b in pairs]
                return [
                    old.with_changes(
                        subject=parse_expression(writer.text(node.subject)), cases=cases
                    )
                ]
        if getattr(node, "orelse", None):
            old = old.with_changes(
                orelse=old.orelse.with_changes(body=self._body(node.orelse, old.orelse.body))
            )
        return [old.with_changes(body=self._body(node.body, old.body))]

    def _is_plain_walk(self, node: ast.For) -> bool:
        """Whether this loops over `modules()`, in an order that does not matter."""
        if not isinstance(node.iter, ast.Call) or getattr(node.iter.func, "attr", "") != "modules":
            return False
        values = [self.program.resolve(each) for part in node.body for each in ast.walk(part)]
        classes = [v for v in values if isinstance(v, type) and issubclass(v, torch.nn.Module)]
        return len(set(map(is_stock, classes))) == 1

    def _if(self, node: ast.If, old: Any) -> list[Statement]:
        def otherwise() -> list[Statement]:
            if isinstance(old.orelse, cst.If):
                return self._if(node.orelse[0], old.orelse)  # type: ignore[arg-type]
            return list(self._body(node.orelse, old.orelse.body).body) if old.orelse else []  # type: ignore[arg-type]

        if (answer := self.program.folded(node.test)) is not None:
            return list(self._body(node.body, old.body).body) if answer else otherwise()  # type: ignore[arg-type]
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
