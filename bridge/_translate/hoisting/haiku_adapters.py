"""Functions that take Haiku's arguments, for where those come in a dict or by `partial`."""

from __future__ import annotations

import ast
import inspect
import re
from collections.abc import Callable, Iterable

import haiku as hk

from bridge._translate.edits import reads
from bridge._translate.hoisting.dialect import Given, Stock
from bridge._translate.hoisting.printing import call_text
from bridge._translate.hoisting.syntax import constructor_of, snake_case

# An adapter hands these on as they are, and so NNX refuses them.
_NOT_ADAPTED = {"output_shape", "embedding_matrix", "lookup_style", "precision"}
_IN_RENAMED = {"name", "data_format"}


class Adapter:
    """Attributes:
    spelt: The arguments that its signature has. The others only need their NNX names.
    positional: Those that may be given by position.
    """

    def __init__(self, stock: Stock, helper: Callable[[str], str]) -> None:
        self.stock, self.helper = stock, helper
        self.name = "make_" + re.sub(r"(\d)_d", r"\1d", snake_case(stock.cls.__name__))
        _, *given = inspect.signature(constructor_of(stock.cls)).parameters.values()
        left_out = _NOT_ADAPTED | _IN_RENAMED
        left_out |= {"axis"} if stock.cls in (hk.BatchNorm, hk.GroupNorm) else set()
        self.defaults = {p.name: p.default for p in given if p.name not in left_out}
        whole = ast.parse(self._made(self.defaults), mode="eval").body
        spelt = {name for name, value in self.defaults.items() if value is inspect.Parameter.empty}
        spelt.update(*map(reads, getattr(whole, "args", ())))
        least = ast.parse(self._made(spelt & self.defaults.keys()), mode="eval").body
        differing = {keyword.arg for keyword in getattr(least, "keywords", ())}
        self.new_names = {}
        for keyword in getattr(whole, "keywords", ()):
            value = keyword.value  # It may be `old or default`, with the default of NNX.
            old = value.values[0] if isinstance(value, ast.BoolOp) else value
            if isinstance(old, ast.Name) and keyword.arg not in differing:
                self.new_names[old.id] = keyword.arg
            else:
                spelt |= reads(value)
        self.spelt = [name for name in self.defaults if name in spelt]
        count = next((i for i, p in enumerate(given) if p.name not in self.spelt), len(given))
        self.positional = self.spelt[:count]

    def _made(self, names: Iterable[str]) -> str:
        args = {name: name for name in names}
        return self.stock.make(Given(args, self.helper, widths={"in_features": "in_features"}))

    def text(self) -> str:
        empty = inspect.Parameter.empty
        texts = [
            n if self.defaults[n] is empty else f"{n}={self.defaults[n]!r}" for n in self.spelt
        ]
        texts.insert(len(self.positional), "*")
        width = ["in_features"] if self.stock.needs_width else []
        names = {
            old: repr(new) for old, new in self.new_names.items() if old not in (new, *self.spelt)
        }
        made = self._made(self.spelt)
        if made.endswith(")"):
            # Haiku's `axis` means the opposite of NNX's. Given twice, it is refused.
            pinned = "axis=-1, " if self.stock.cls is hk.BatchNorm else ""
            made = f"{made[:-1]}, {pinned}**options)"
        else:
            made = f"partial({made}, **options)"
        return (
            f"def {self.name}({', '.join([*width, *texts])}, rngs: nnx.Rngs, **options):\n"
            f'    """`{self.stock.new}`, from the options that the model has for it."""\n'
            f"    options = {call_text(self.helper('renamed'), ['options'], names)}\n"
            f"    return {made}\n"
        )
