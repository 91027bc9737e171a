"""Putting the new statements into a definition with libcst, so that comments and layout stay."""

from __future__ import annotations

import ast
import contextlib
import io
import re
import tokenize
from collections.abc import Sequence
from typing import Any

import libcst as cst
import torch
from libcst import matchers

from bridge._translate.edits import bound_names, global_names
from bridge._translate.pytorch import plumbing, references, statements
from bridge._translate.pytorch.context import Context
from bridge._translate.pytorch.expressions import Writer
from bridge._translate.pytorch.layout import parameters
from bridge._translate.pytorch.stock import is_stock, stock_name
from bridge._translate.source import MISSING, Definition

Statement = cst.SimpleStatementLine | cst.BaseCompoundStatement

_CONTEXTS = {
    f"torch.{n}"
    for n in ["no_grad", "inference_mode", "enable_grad", "autocast", "sdpa_kernel", "sdp_kernel"]
}
_ABOUT_PYTORCH = {"extra_repr", "__repr__", "__setstate__", "_load_from_state_dict"}


def _expression(text: str) -> cst.BaseExpression:
    return cst.parse_expression(f"({text}\n)" if "\n" in text else text)


def _statement(text: str) -> Statement:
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


class Printer:
    def __init__(self, context: Context, definition: Definition) -> None:
        self.context, self.program, self.definition = context, context.program, definition
        self.writer = Writer(context, definition.source)

    def text(self) -> str:
        node: Any = self.definition.node
        if isinstance(node, ast.Lambda):
            return f"({self.writer.text(node)})"
        module = cst.parse_module(self.definition.text)
        body = self._block([node], module.body)
        return module.with_changes(body=body).code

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
        if texts == old:
            return [
                cst.SimpleStatementLine(line.body, trailing_whitespace=line.trailing_whitespace)
            ]
        new = list(map(_statement, texts))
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
        body[start:start] = map(_statement, first)
        body = body or [_statement("pass")]
        return cst.IndentedBlock(body) if is_inline else suite.with_changes(body=body)

    def _compound(self, node: Any, old: Any) -> list[Statement]:
        writer = self.writer
        match node:
            case ast.FunctionDef():
                return (
                    self._optional(node, old)
                    if self._is_optional(node)
                    else [self._function(node, old)]
                )
            case ast.ClassDef():
                return [self._class(node, old)]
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
                        a.with_changes(item=_expression(writer.text(b.context_expr)))
                        for a, b in pairs
                    ]
                )
            case ast.For(target=ast.Name(id=name)) if self._is_plain_walk(node):
                walk = f"nnx.iter_modules({writer.text(vars(node.iter)['func'].value)})"
                old = old.with_changes(target=_expression(f"_, {name}"), iter=_expression(walk))
            case ast.For():
                old = old.with_changes(iter=_expression(writer.sequence(node.iter)))
            case ast.While():
                writer.check_test(node.test)
                old = old.with_changes(test=_expression(writer.text(node.test)))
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
                    old.with_changes(subject=_expression(writer.text(node.subject)), cases=cases)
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
        test, body = _expression(self.writer.text(node.test)), self._body(node.body, old.body)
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

    def _is_optional(self, node: ast.FunctionDef) -> bool:
        return isinstance(self.program.parent(node), ast.ClassDef) and self.program.is_unused(node)

    def _optional(self, node: ast.FunctionDef, old: Any) -> list[Statement]:
        """A method that the model does not call is kept if it needs nothing more."""
        context = self.context
        is_plumbing = plumbing.is_pretrained(self.program.owner(node) or object)
        if node in context.left_out or node.name in _ABOUT_PYTORCH or is_plumbing:
            context.dropped.add(node)
            return []
        problems, helpers, context.problems = context.problems, dict(context.helpers), []
        new = self._function(node, old)
        names = global_names(cst.Module([new]).code)
        values = [
            self.definition.namespace.get(name, MISSING)
            for name in names
            if name not in context.helpers
        ]
        for each in ast.walk(node):
            is_missing = isinstance(each, ast.Attribute) and any(
                getattr(m, "name", 0) == each.attr for m in context.left_out
            )
            if is_missing or isinstance(each, ast.Import | ast.ImportFrom):
                context.refuse(each, "it needs code that the model does not use")
        if not all(value is MISSING or context.is_written(value) for value in values):
            context.refuse(node, "it needs code that the model does not use")
        found, context.problems = context.problems, problems
        if found:
            context.left_out[node], context.helpers = found[0], helpers
        return [] if found else [new]

    def _decorators(self, node: ast.FunctionDef | ast.ClassDef, old: Any) -> list[cst.Decorator]:
        values = [self.program.resolve(getattr(each, "func", each)) for each in node.decorator_list]
        kept = []
        for each, value in zip(old.decorators, values, strict=True):
            if helper := plumbing.helper_for(value):
                kept.append(each.with_changes(decorator=cst.Name(self.context.helper(helper))))
            elif not (is_stock(value) or plumbing.is_note(value)):
                kept.append(each)
        return kept

    def _parameter(self, node: ast.arg, default: ast.expr | None, old: cst.Param) -> cst.Param:
        if node.annotation is not None:
            text = statements.annotation(self.writer, node.annotation)
            old = old.with_changes(annotation=cst.Annotation(_expression(text)))
        return old.with_changes(default=_expression(self.writer.text(default))) if default else old

    def _function(self, node: ast.FunctionDef, old: Any) -> cst.FunctionDef:
        layouts, given, owner = self.context.layouts, node.args, self.program.owner(node) or object
        is_method = isinstance(self.program.parent(node), ast.ClassDef) and issubclass(
            owner, torch.nn.Module
        )
        first = [
            f"{each.arg} = jnp.moveaxis({each.arg}, {move[0]}, {move[1]})"
            for each in parameters(node)
            if (move := layouts.move(("in", each), each))
        ]
        is_constructor = is_method and node.name == "__init__"
        body = self._body(
            node.body,
            old.body,
            [*first, *(self._kept(owner, given.args[0].arg) if is_constructor else ())],
        )
        defaults = dict(
            zip(reversed([*given.posonlyargs, *given.args]), reversed(given.defaults), strict=False)
        )
        defaults |= dict(zip(given.kwonlyargs, given.kw_defaults, strict=True))  # type: ignore[arg-type]
        by_name = {each.arg: each for each in parameters(node)}

        def changed(each: Any) -> Any:
            if not isinstance(each, cst.Param):
                return each
            return self._parameter(
                by_name[each.name.value], defaults.get(by_name[each.name.value]), each
            )

        params = old.params
        params = params.with_changes(
            **{
                f: [*map(changed, getattr(params, f))]
                for f in ("posonly_params", "params", "kwonly_params")
            },
            **{f: changed(getattr(params, f)) for f in ("star_arg", "star_kwarg")},
        )
        if is_constructor or node in self.context.needs.takes_rngs:
            last = [*params.params, *params.kwonly_params][-1:]
            is_spread = (
                bool(last)
                and isinstance(last[0].comma, cst.Comma)
                and not params.star_kwarg
                and not isinstance(params.star_arg, cst.Param)
            )
            rngs = cst.Param(cst.Name("rngs"))
            if any(each.annotation for each in parameters(node)):
                rngs = rngs.with_changes(annotation=cst.Annotation(_expression("nnx.Rngs")))
            rngs = rngs.with_changes(comma=cst.Comma()) if is_spread else rngs
            params = params.with_changes(kwonly_params=[*params.kwonly_params, rngs])
        if node.returns is not None:
            old = old.with_changes(
                returns=cst.Annotation(
                    _expression(statements.annotation(self.writer, node.returns))
                )
            )
        name = cst.Name("__call__") if is_method and node.name == "forward" else old.name
        return _without_unread(
            node,
            old.with_changes(
                name=name, params=params, body=body, decorators=self._decorators(node, old)
            ),
        )

    def _kept(self, cls: type, name: str) -> list[str]:
        needs, lines = self.context.needs, []
        if cls in needs.keeps_rngs:
            lines.append(f"{name}.rngs = rngs")
        if cls in needs.keeps_mode:
            lines.append(f"{name}.deterministic = False  # train() and eval() set it")
        return lines

    def _class(self, node: ast.ClassDef, old: Any) -> cst.ClassDef:
        cls, bases = self.program.owner(node) or object, []
        for each in node.bases:
            value = self.program.resolve(each)
            text = (
                references.class_name(self.context, value)
                if is_stock(value)
                else self.writer.text(each)
            )
            if text is None:
                self.context.refuse(
                    each, "a subclass of this has no translation. Hold the layer as an attribute"
                )
            bases.append(text or ast.unparse(each))
        has_other = any(
            issubclass(b, torch.nn.Module)
            and not plumbing.is_plain_base(b)
            and b is not torch.nn.Module
            for b in cls.__bases__
        )
        bases = [each for each in dict.fromkeys(bases) if not (has_other and each == "nnx.Module")]
        body, first = self._body(node.body, old.body), []
        if issubclass(cls, torch.nn.Module) and "__init__" not in vars(cls):
            first = self._constructor(cls)
        items: list[Any] = [
            each for each in body.body if cst.Module([each]).code.strip() != "pass" or not first
        ]
        start = next(
            (i for i, each in enumerate(items) if isinstance(each, cst.FunctionDef)), len(items)
        )
        items[start:start] = first
        return old.with_changes(  # type: ignore[no-any-return]
            bases=[cst.Arg(_expression(each)) for each in bases],
            body=body.with_changes(body=items),
            decorators=self._decorators(node, old),
        )

    def _constructor(self, cls: type) -> list[Statement]:
        lines, parent = (
            self._kept(cls, "self"),
            next(b for b in cls.__bases__ if issubclass(b, torch.nn.Module)),
        )
        if parent is torch.nn.Module or not (
            is_stock(parent) or self.context.has_constructor(parent)
        ):
            if not (lines or cls in self.context.needs.made_alike):
                return []
            head = "def __init__(self, *, rngs: nnx.Rngs):"
        elif is_stock(parent):
            head, lines = (
                "def __init__(self, *args, rngs: nnx.Rngs, **kwargs):",
                [self._stock_base(parent), *lines],
            )
        elif lines:
            head = "def __init__(self, *args, rngs: nnx.Rngs, **kwargs):"
            lines.insert(0, "super().__init__(*args, rngs=rngs, **kwargs)")
        else:
            return []
        return [_statement("\n    ".join([head, *(lines or ["pass"])]))]

    def _stock_base(self, parent: type) -> str:
        if issubclass(parent, torch.nn.Sequential | torch.nn.ModuleList | torch.nn.ModuleDict):
            return "super().__init__(*args, **kwargs)"
        made = references.factory(self.context, parent, self.definition.node)
        return f"vars(self).update(vars({made}(*args, rngs=rngs, **kwargs)))"


def _names_read(node: ast.AST) -> set[str]:
    return {n.id for n in ast.walk(node) if isinstance(n, ast.Name) and isinstance(n.ctx, ast.Load)}


class _Unassigning(cst.CSTTransformer):
    """Removes plain assignments to these names."""

    def __init__(self, names: set[str]) -> None:
        self.names = names

    def leave_SimpleStatementLine(self, original: Any, line: Any) -> Any:
        first = line.body[0]
        if len(line.body) > 1 or not isinstance(first, cst.Assign) or len(first.targets) > 1:
            return line
        if getattr(first.targets[0].target, "value", None) not in self.names:
            return line
        calls = matchers.findall(first.value, matchers.Call(func=~matchers.Name("isinstance")))
        return line if calls else cst.RemoveFromParent()


def _without_unread(old: ast.FunctionDef, new: cst.FunctionDef) -> cst.FunctionDef:
    """Without the variables, such as `device`, whose only uses are gone."""
    unread = _names_read(old) - _names_read(ast.parse(cst.Module([new]).code))
    unread &= bound_names(old)
    return new.visit(_Unassigning(unread)) if unread else new  # type: ignore[return-value]
