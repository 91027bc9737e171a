"""The new text of a function or a class."""

from __future__ import annotations

import ast

import libcst as cst
import torch
from libcst import matchers

from bridge._translate.edits import bound_names, global_names, reads
from bridge._translate.pytorch import handing, plumbing, references, statements
from bridge._translate.pytorch.bases import is_padded
from bridge._translate.pytorch.blocks import (
    Blocks,
    Statement,
    parse_expression,
    parse_statement,
    with_lines,
)
from bridge._translate.pytorch.links import parameters
from bridge._translate.pytorch.names import is_overload
from bridge._translate.pytorch.stock import is_stock
from bridge._translate.source import MISSING

_ABOUT_PYTORCH = {"extra_repr", "__repr__", "__setstate__", "_load_from_state_dict"}


class Printer(Blocks):
    def text(self) -> str:
        node = self.definition.node
        if isinstance(node, ast.Lambda):
            return f"({self.writer.text(node)})"
        module = cst.parse_module(self.definition.text)
        body = self._block([node], module.body)
        return module.with_changes(body=body).code

    def _method(self, node: ast.FunctionDef, old: cst.FunctionDef) -> list[Statement]:
        return self._optional(node, old) if self._is_optional(node) else [self._function(node, old)]

    def _is_optional(self, node: ast.FunctionDef) -> bool:
        return isinstance(self.program.parent(node), ast.ClassDef) and self.program.is_unused(node)

    def _optional(self, node: ast.FunctionDef, old: cst.FunctionDef) -> list[Statement]:
        """A method that the model does not call is kept if it needs nothing more."""
        context = self.context
        is_plumbing = plumbing.is_pretrained(self.program.owner(node) or object)
        if (
            node in context.left_out
            or node.name in _ABOUT_PYTORCH
            or is_plumbing
            or is_overload(node)
        ):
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

    def _decorators(
        self, node: ast.FunctionDef | ast.ClassDef, old: cst.FunctionDef | cst.ClassDef
    ) -> list[cst.Decorator]:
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
            old = old.with_changes(annotation=cst.Annotation(parse_expression(text)))
        return (
            old.with_changes(default=parse_expression(self.writer.text(default)))
            if default
            else old
        )

    def _function(self, node: ast.FunctionDef, old: cst.FunctionDef) -> cst.FunctionDef:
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
        if is_method and node.name == "train":
            self._switching(node, owner)
        first += self._kept(owner, given.args[0].arg) if is_constructor else []
        lines = self._lines(node.body, old.body, first)
        filled = handing.filled(self.context, node)
        if filled and not isinstance(node.body[-1], ast.Return):
            lines.append(parse_statement(f"return {', '.join(filled)}"))
        body = with_lines(old.body, lines)
        defaults: dict[ast.arg, ast.expr | None] = dict(
            zip(reversed([*given.posonlyargs, *given.args]), reversed(given.defaults), strict=False)
        )
        defaults |= dict(zip(given.kwonlyargs, given.kw_defaults, strict=True))
        by_name = {each.arg: each for each in parameters(node)}

        def changed(each: object) -> object:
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
                rngs = rngs.with_changes(annotation=cst.Annotation(parse_expression("nnx.Rngs")))
            rngs = rngs.with_changes(comma=cst.Comma()) if is_spread else rngs
            params = params.with_changes(kwonly_params=[*params.kwonly_params, rngs])
        if filled and getattr(node.returns, "value", 0) is None:
            old = old.with_changes(returns=None)
        elif node.returns is not None:
            old = old.with_changes(
                returns=cst.Annotation(
                    parse_expression(statements.annotation(self.writer, node.returns))
                )
            )
        name = cst.Name("__call__") if is_method and node.name == "forward" else old.name
        return _without_unread(
            node,
            old.with_changes(
                name=name, params=params, body=body, decorators=self._decorators(node, old)
            ),
        )

    def _switching(self, node: ast.FunctionDef, cls: type) -> None:
        """PyTorch's `eval` calls `train`, and a parent's calls its children's. NNX's do neither."""
        if not issubclass(self.context.layouts.root.cls, cls):
            self.context.refuse(node, "NNX never calls a part's `train`. Move it to the model's")
        elif self.program.member(cls, "eval") is None:
            self.writer.methods["eval"] = "def eval(self):\n    return self.train(False)"

    def _kept(self, cls: type, name: str) -> list[str]:
        needs, lines = self.context.needs, []
        if cls in needs.keeps_rngs:
            lines.append(f"{name}.rngs = rngs")
        if cls in needs.keeps_mode:
            lines.append(f"{name}.deterministic = False  # train() and eval() set it")
        return lines

    def _class(self, node: ast.ClassDef, old: cst.ClassDef) -> cst.ClassDef:
        cls, bases = self.program.owner(node) or object, []
        for each in node.bases:
            value = self.program.resolve(each)
            text = (
                references.class_name(self.context, value)
                if is_stock(value)
                else self.writer.text(each)
            )
            if value is torch.nn.Embedding and is_padded(node):
                text = self.context.helper("PaddedEmbed")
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
        lines, first = self._lines(node.body, old.body), []
        if issubclass(cls, torch.nn.Module) and "__init__" not in vars(cls):
            first = self._constructor(cls)
        items = [each for each in lines if cst.Module([each]).code.strip() != "pass" or not first]
        start = next(
            (i for i, each in enumerate(items) if isinstance(each, cst.FunctionDef)), len(items)
        )
        items[start:start] = first
        items += map(parse_statement, self.writer.methods.values())
        return old.with_changes(
            bases=[cst.Arg(parse_expression(each)) for each in bases],
            body=with_lines(old.body, items),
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
        return [parse_statement("\n    ".join([head, *(lines or ["pass"])]))]

    def _stock_base(self, parent: type) -> str:
        if issubclass(parent, torch.nn.Sequential | torch.nn.ModuleList | torch.nn.ModuleDict):
            return "super().__init__(*args, **kwargs)"
        made = references.factory(self.context, parent, self.definition.node)
        return f"vars(self).update(vars({made}(*args, rngs=rngs, **kwargs)))"


class _Unassigning(cst.CSTTransformer):
    """Removes plain assignments to these names."""

    def __init__(self, names: set[str]) -> None:
        self.names = names

    def leave_SimpleStatementLine(
        self, original: cst.SimpleStatementLine, line: cst.SimpleStatementLine
    ) -> cst.SimpleStatementLine | cst.RemovalSentinel:
        first = line.body[0]
        if len(line.body) > 1 or not isinstance(first, cst.Assign) or len(first.targets) > 1:
            return line
        if getattr(first.targets[0].target, "value", None) not in self.names:
            return line
        calls = matchers.findall(first.value, matchers.Call(func=~matchers.Name("isinstance")))
        return line if calls else cst.RemoveFromParent()


def _without_unread(old: ast.FunctionDef, new: cst.FunctionDef) -> cst.FunctionDef:
    """Without the variables, such as `device`, whose only uses are gone."""
    unread = reads(old) - reads(ast.parse(cst.Module([new]).code))
    unread &= bound_names(old)
    return cst.ensure_type(new.visit(_Unassigning(unread)), cst.FunctionDef) if unread else new
