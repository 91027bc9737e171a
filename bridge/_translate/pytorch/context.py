"""What the rewriting of all definitions shares."""

from __future__ import annotations

import ast
import dataclasses
import functools
import itertools
import os
import types
from collections.abc import Iterator, Sequence

import torch

from bridge._translate.draft import Problem
from bridge._translate.edits import bound_names
from bridge._translate.libraries import is_library
from bridge._translate.pytorch import helpers, plumbing
from bridge._translate.pytorch.inference import Inference
from bridge._translate.pytorch.kinds import has, layers_in
from bridge._translate.pytorch.layout import Layouts
from bridge._translate.pytorch.names import Function
from bridge._translate.pytorch.stock import is_stock, stock_base


@dataclasses.dataclass
class Needs:
    """What one piece of code asks of others. Rewriting is repeated until it stops growing.

    Attributes:
        takes_rngs: Functions that gain the argument.
        keeps_rngs: Classes that draw random numbers when they are called.
        keeps_mode: Classes whose `training` is read.
        made_alike: Classes without a constructor that are made where others are given `rngs`.
    """

    takes_rngs: set[Function] = dataclasses.field(default_factory=set)
    keeps_rngs: set[type] = dataclasses.field(default_factory=set)
    keeps_mode: set[type] = dataclasses.field(default_factory=set)
    made_alike: set[type] = dataclasses.field(default_factory=set)

    def size(self) -> int:
        return sum(map(len, vars(self).values()))


class Context:
    """Attributes:
    problems: Of the definition that is being rewritten.
    helpers: Likewise, the text of each helper that it needs, by name.
    written: The text, problems and helpers of each definition that is in the package.
    left_out: Methods that the model does not call and that do not translate, with the reason.
    dropped: Those, and the methods that are only about PyTorch.
    filled: What `handing.filled` has found.
    """

    def __init__(self, inference: Inference, layouts: Layouts) -> None:
        self.inference, self.layouts = inference, layouts
        self.program, self.facts = inference.program, inference.facts
        self.needs = Needs()
        self.problems: list[Problem] = []
        self.helpers: dict[str, str] = {}
        self.written: dict[ast.AST, tuple[str, list[Problem], dict[str, str]]] = {}
        self.dropped: set[ast.AST] = set()
        self.left_out: dict[ast.FunctionDef, Problem] = {}
        self.filled: dict[ast.FunctionDef, list[str]] = {}
        self._runs = functools.cache(self._is_for_running)
        self.notes: dict[ast.AST, str] = {}
        self.calls = [
            n for p in self.program.parts() for n in self.program.live(p) if isinstance(n, ast.Call)
        ]
        # A cache is also the caller's, who may ask how long it is.
        self._read = {*self.program.used, "get_seq_length"}
        nodes = self.program.definitions
        self._taken = {d.name for d in nodes.values()}
        for node in nodes:
            body = node.body if isinstance(node, ast.ClassDef) else []
            inner: Sequence[ast.AST] = body if has(body, ast.FunctionDef) else [node]
            self._taken.update(*map(bound_names, inner))

    @functools.cached_property
    def loops_over_dicts(self) -> bool:
        """Whether the order of a `ModuleDict` matters."""
        views = [c.func for c in self.calls if isinstance(c.func, ast.Attribute)]
        walked = [each.value for each in views if each.attr in ("items", "values", "keys")]
        nodes = (n for part in self.program.parts() for n in self.program.live(part))
        walked += [each.iter for each in nodes if isinstance(each, ast.For | ast.comprehension)]
        layers = (layer for each in walked for layer in layers_in(self.inference.values(each)))
        return any(issubclass(each.cls, torch.nn.ModuleDict) for each in layers)

    def refuse(self, node: ast.AST, reason: str) -> None:
        self.problems.append(self.program.definition(node).source.problem(node, reason))

    def note(self, node: ast.AST, remark: str) -> None:
        """For the report, if the node is written."""
        place = self.program.definition(node).source.problem(node, remark)
        self.notes[node] = f"{dataclasses.replace(place, file=os.path.basename(place.file))}."

    def free_name(self, name: str) -> str:
        """For a helper, whose own name the author may have used."""
        if name not in self._taken:
            return name
        return self.free_name(f"Stock{name}" if name[0].isupper() else f"{name}_fn")

    def helper(self, name: str) -> str:
        for each in helpers.needed(name, self._read):
            if (new := self.free_name(each)) not in self.helpers:
                self.helpers[new] = helpers.renamed(each, self._read, self.free_name)
        return self.free_name(name)

    def is_written(self, value: object) -> bool:
        """Whether the new code has this global value anyway, or can have it at no cost."""
        if is_stock(value) or plumbing.helper_for(value):
            return False
        if isinstance(value, types.ModuleType):
            return is_library(value.__name__)
        if not callable(value) or is_library(getattr(value, "__module__", None)):
            return True
        return self.program.has(value)

    def names_in(self, node: ast.AST) -> set[object]:
        scope = [node, *self.program.scopes(node)][-1]
        return {getattr(n, "id", None) or getattr(n, "arg", None) for n in ast.walk(scope)}

    def variables(self, node: ast.AST, first: str = "") -> Iterator[str]:
        """Names that the function around `node` does not use."""
        taken = self.names_in(node)
        names = itertools.chain(first.split(), "hyz", (f"h{i}" for i in itertools.count(2)))
        return (name for name in names if name not in taken)

    def is_running(self, node: ast.AST) -> bool:
        """Whether this code is for a call of the model, rather than for its making."""
        scopes = self.program.scopes(node)
        if not scopes or isinstance(scopes[-1], ast.Lambda):
            return False
        return self._runs(scopes[-1])

    def _is_for_running(self, outer: ast.FunctionDef) -> bool:
        facts = self.facts
        if outer.body[-1] in facts.running or outer.body[0] in facts.running:
            return True
        if outer.body[0] in facts.building or outer.name == "__init__":
            return False
        names = (self.inference.operator(each) for each in ast.walk(outer))
        makes = any(each and each.name.startswith(("nn.", "init.")) for each in names)
        return outer.name == "forward" or not (
            makes or "init" in outer.name or "reset" in outer.name
        )

    def rngs(self, node: ast.AST) -> str:
        """The `nnx.Rngs` for code at `node`. Its function or class is told to provide it."""
        method, scopes = self.program.method(node), self.program.scopes(node)
        if method is not None and self.is_running(node):
            self.needs.keeps_rngs.add(self.program.owner(method) or torch.nn.Module)
            return f"{method.args.args[0].arg}.rngs"
        if scopes:
            # A function that is returned makes its layers later, for another caller.
            returned = (f for f in scopes if isinstance(self.program.parent(f), ast.Return))
            self.needs.takes_rngs.add(next(returned, scopes[-1]))
        else:
            self.refuse(
                node, "a layer or a draw outside any function has no rngs. Move it into one"
            )
        return "rngs"

    def has_constructor(self, cls: type) -> bool:
        if self.program.member(cls, "__init__") or plumbing.is_pretrained(cls):
            return True
        given = self.needs.keeps_rngs | self.needs.keeps_mode | self.needs.made_alike
        return stock_base(cls) is not torch.nn.Module or not given.isdisjoint(cls.__mro__)

    def takes_rngs(self, callee: object) -> bool:
        if isinstance(callee, type) and issubclass(callee, torch.nn.Module):
            return True
        if isinstance(callee, type):
            callee = self.program.member(callee, "__init__")
        if (
            isinstance(callee, ast.FunctionDef)
            and callee.name == "__init__"
            and issubclass(self.program.owner(callee) or object, torch.nn.Module)
        ):
            return True
        return isinstance(callee, Function) and callee in self.needs.takes_rngs
