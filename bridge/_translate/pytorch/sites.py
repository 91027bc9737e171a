"""Applying a rule at one place."""

from __future__ import annotations

import ast
from collections.abc import Sequence
from typing import TYPE_CHECKING

from bridge._translate.edits import bound_names, replaced
from bridge._translate.pytorch.code import Code, Refused, call, parsed
from bridge._translate.pytorch.kinds import has

if TYPE_CHECKING:
    from bridge._translate.pytorch.context import Context

_SIMPLE = (ast.Assign, ast.Return, ast.Expr, ast.AugAssign)
_SCOPED = (ast.Lambda, ast.ListComp, ast.GeneratorExp, ast.DictComp)
_LAZY = (ast.IfExp, ast.BoolOp, *_SCOPED)


class CallSite:
    """What `rules.Site` describes.

    Args:
        before: Where statements can be put that run before this one. None inside a helper.
    """

    def __init__(self, context: Context, node: ast.AST, before: list[str] | None) -> None:
        self.is_last = context.layouts.is_last(node)
        self.picked: int | None = None
        self.results: Sequence[object] = context.inference.seen(node)
        parent = context.program.parent(node)
        names = getattr(parent.targets[0], "elts", ()) if isinstance(parent, ast.Assign) else ()
        self.count = len(names) if names and not has(names, ast.Starred) else None
        self._context, self._node, self._before = context, node, before
        self.can_name = before is not None  # Not if the text becomes the body of a lambda.
        self._bound: dict[str, str] = {}

    def helper(self, name: str) -> str:
        return self._context.helper(name)

    def rngs(self) -> str:
        return "rngs" if self._before is None else self._context.rngs(self._node)

    def once(self, code: Code, name: str = "") -> Code:
        if not has(ast.walk(parsed(code)), (ast.Call, ast.BinOp)) or not self.can_name:
            return code
        assert self._before is not None
        for line in self._before:  # The same expression may be written more than once.
            if line.partition(" = ")[2] in (code, f"({code}\n)") and ".rngs" not in code:
                return type(code).of(line.partition(" ")[0], code.values, code.node)
        used = {line.partition(" ")[0] for line in self._before} | set(self._bound)
        name = next(each for each in self._context.variables(self._node, name) if each not in used)
        around = self._around()
        if isinstance(around[-1], _SIMPLE) and not has(around, _LAZY):
            self._before.append(f"{name} = ({code}\n)" if "\n" in code else f"{name} = {code}")
        else:
            self._bound[name] = code
        return type(code).of(name, code.values, code.node)

    def require(self, guard: str) -> None:
        """Have an `assert` run before this statement."""
        around = self._around()
        if self._before is None or not isinstance(around[-1], _SIMPLE) or has(around, _SCOPED):
            raise Refused(guard.rpartition(", ")[2].strip("'\""))
        self._before += [] if guard in self._before else [guard]
        self._context.note(self._node, f"the new code has `{guard}`")

    def _around(self) -> list[ast.AST]:
        """The nodes that hold this one, up to its statement."""
        found = []
        chain = [self._node, *self._context.program.ancestors(self._node)]
        for node in chain[1:]:
            # What a comprehension first goes over is computed outside it, and once.
            if not (hasattr(node, "generators") and node.generators[0].iter in chain):
                found.append(node)
            if isinstance(node, ast.stmt):
                break
        return found

    def finished(self, text: str) -> str:
        # A variable passes attributes and indices on to its array.
        text = text.replace("[...].", ".").replace("[...][", "[")
        if not self._bound:
            return text
        return call(f"(lambda {', '.join(self._bound)}: {text})", *self._bound.values())


def as_function(text: str, variables: set[str]) -> str:
    """A lambda as a name or a `partial` if it can be. Else it binds `variables` when it is made."""
    whole = ast.parse(source := f"({text}\n)", mode="eval").body
    if not isinstance(whole, ast.Lambda):
        return text
    body, names = whole.body, [each.arg for each in whole.args.args]
    reads = [each.id for each in ast.walk(body) if isinstance(each, ast.Name)]
    if (
        isinstance(body, ast.Call)
        and [ast.unparse(each) for each in body.args] == names
        and all(reads.count(name) == 1 for name in names)
    ):
        function = ast.unparse(body.func)
        keywords = [ast.get_source_segment(source, each) for each in body.keywords]
        return call("partial", function, *keywords) if keywords else function
    late = sorted(variables.intersection(reads) - bound_names(whole))
    if not late:
        return text
    last = whole.args.args[-1]
    return replaced(source, [(last, ", ".join([last.arg, *(f"{n}={n}" for n in late)]))])[1:-2]
