"""Tests that are about PyTorch or a device, and so have one answer in JAX."""

from __future__ import annotations

import ast
import functools
import types
from collections.abc import Mapping

from bridge._translate.pytorch import plumbing
from bridge._translate.pytorch.kinds import has
from bridge._translate.pytorch.names import Function, Names
from bridge._translate.pytorch.stock import is_stock, stock_name
from bridge._translate.source import MISSING

# Questions about how PyTorch is running, whose answer in JAX is no.
_NEVER = {
    f"torch.{name}"
    for name in [
        "is_scripting",
        "is_tracing",
        "is_compiling",
        "is_dynamo_compiling",
        "is_exporting",
        "is_available",
        "is_initialized",
        "is_autocast_enabled",
        "is_autocast_cpu_enabled",
        "is_in_onnx_export",
    ]
}

_IMPORTS = (ast.Import, ast.ImportFrom)


class Folding(Names):
    def __init__(self) -> None:
        super().__init__()
        self.folded = functools.cache(self._folded)
        self._constants: dict[Function, dict[str, bool | None]] = {}
        self._held: set[type] = set()  # The classes of the model's modules.

    def _folded(self, node: ast.expr) -> bool | None:
        """The answer to a question about PyTorch itself, or about a device."""
        if isinstance(node, ast.UnaryOp) and isinstance(node.op, ast.Not):
            answer = self.folded(node.operand)
            return None if answer is None else not answer
        if isinstance(node, ast.BoolOp):
            answers, decides = list(map(self.folded, node.values)), isinstance(node.op, ast.Or)
            return decides if decides in answers else None if None in answers else not decides
        if isinstance(node, ast.IfExp):
            branches = (node.body, node.orelse)
            both = {b.value if isinstance(b, ast.Constant) else self.folded(b) for b in branches}
            is_asked = any(self.folded(each) is not None for each in branches)
            return False if is_asked and both == {False} else None
        if isinstance(node, ast.Name):
            return self._constant(node)
        if isinstance(node, ast.Attribute):
            setting = False if node.attr == "is_cuda" else self.settings.get(node.attr)
            return setting if isinstance(setting, bool) and isinstance(node.ctx, ast.Load) else None
        if isinstance(node, ast.Compare) and len(node.ops) == 1:
            return self._compared(node.left, node.ops[0], node.comparators[0])
        if not isinstance(node, ast.Call):
            return None
        function = self.resolve(node.func)
        if function is isinstance:
            return (
                False
                if all(map(self.is_absent, getattr(node.args[1], "elts", node.args[1:])))
                else None
            )
        if function is hasattr and isinstance(node.args[1], ast.Constant):
            owner = self.resolve(node.args[0])
            is_known = isinstance(owner, types.ModuleType) and is_stock(owner)
            return hasattr(owner, str(node.args[1].value)) if is_known else None
        return False if stock_name(function) in _NEVER or plumbing.is_never(function) else None

    def is_absent(self, node: ast.expr) -> bool:
        """Whether this names a kind of cache or a whole model that the new code never holds."""
        value = self.resolve(node)
        if plumbing.is_other_cache(value):
            return True
        is_whole = isinstance(value, type) and plumbing.is_pretrained(value)
        return is_whole and not any(issubclass(each, value) for each in self._held)

    def _constant(self, name: ast.Name) -> bool | None:
        """A variable that is assigned once, an answer of that kind."""
        scope = self.scope_of(name) if isinstance(name.ctx, ast.Load) else None
        return self._answers(scope).get(name.id) if scope else self._is_installed(name)

    def _is_installed(self, name: ast.Name) -> bool | None:
        """False for a global that a failed `import` has set to that, such as `has_apex`."""
        if self.resolve(name) is not False:
            return None
        tries = (n for n in self.definition(name).source.tree.body if isinstance(n, ast.Try))
        handlers = (h for each in tries if has(each.body, _IMPORTS) for h in each.handlers)
        return False if any(name.id in self._bound(each) for each in handlers) else None

    def _answers(self, scope: Function) -> dict[str, bool | None]:
        if scope not in self._constants:
            found = self._constants[scope] = {}
            names = [
                n.id if isinstance(n, ast.Name) else n.arg
                for n in ast.walk(scope)
                if isinstance(n, ast.arg)
                or (isinstance(n, ast.Name) and isinstance(n.ctx, ast.Store))
            ]
            for node in ast.walk(scope):
                if (
                    isinstance(node, ast.Assign)
                    and names.count(name := getattr(node.targets[0], "id", "")) == 1
                ):
                    found[name] = self.folded(node.value)
        return self._constants[scope]

    def _compared(self, left: ast.expr, operator: ast.cmpop, right: ast.expr) -> bool | None:
        settings: Mapping[str, object] = self.settings
        value = settings.get(getattr(left, "attr", ""), MISSING)
        if ast.unparse(left).endswith("device.type"):
            value = "cpu"
        if value is MISSING or not isinstance(operator, ast.Eq | ast.NotEq | ast.In | ast.NotIn):
            return None
        try:
            other = ast.literal_eval(right)
        except ValueError:
            return None
        is_equal = value in other if isinstance(operator, ast.In | ast.NotIn) else value == other
        return is_equal == isinstance(operator, ast.Eq | ast.In)
