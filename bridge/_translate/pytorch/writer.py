"""Splicing new text into the author's, and what the rewriting of a call may ask for."""

from __future__ import annotations

import abc
import ast
import functools
from collections.abc import Iterator, Mapping

from bridge._translate.edits import line_starts, span
from bridge._translate.pytorch.code import ATOM, Code, grouped, needed
from bridge._translate.pytorch.context import Context
from bridge._translate.source import Source


@functools.lru_cache(maxsize=64)
def _bytes(source: Source) -> tuple[bytes, list[int]]:
    return (data := source.text.encode()), line_starts(data)


def _inner(node: ast.AST) -> Iterator[ast.expr]:
    for child in ast.iter_child_nodes(node):
        if isinstance(child, ast.expr):
            yield child
        else:
            yield from _inner(child)


class Writer(abc.ABC):
    """Attributes:
    before: Statements that must come before the one that is being written.
    methods: Those that the class gains, by name.
    raw: Weights that are to be written as they are stored.
    given: Nodes whose text is already decided.
    """

    def __init__(self, context: Context, source: Source) -> None:
        self.context, self.source = context, source
        self.program, self.inference = context.program, context.inference
        self.layouts = context.layouts
        self.before: list[str] = []
        self.methods: dict[str, str] = {}
        self.raw: set[ast.AST] = set()
        self.given: dict[ast.AST, str] = {}

    def original(self, node: ast.AST) -> str:
        data, starts = _bytes(self.source)
        return data[slice(*span(node, starts))].decode()

    def spliced(self, node: ast.AST, given: Mapping[ast.AST, str] | None = None) -> str:
        """The author's text, with the new text of each expression in it."""
        data, starts = _bytes(self.source)
        position, end = span(node, starts)
        pieces = []
        for child in sorted(_inner(node), key=lambda each: span(each, starts)):
            start, stop = span(child, starts)
            text = given[child] if given and child in given else self.text(child)
            if text != data[start:stop].decode():
                is_grouped = (
                    data[:start].rstrip().endswith(b"(") and data[stop:].lstrip()[:1] == b")"
                )
                least = 0 if is_grouped else needed(self.program.parent(child), child)
                text = grouped(text, least)
            pieces += [data[position:start].decode(), text]
            position = stop
        return "".join(pieces) + data[position:end].decode()

    def head(self, node: ast.expr) -> str:
        """Text that `.name` or `[index]` can follow."""
        return grouped(self.text(node), ATOM)

    @abc.abstractmethod
    def text(self, node: ast.expr, /) -> str:
        """In the layout of what it flows into."""

    @abc.abstractmethod
    def code(self, node: ast.expr, /) -> Code:
        """As an operator's argument."""

    @abc.abstractmethod
    def sequence(self, node: ast.expr, /) -> str:
        """Text that can be indexed, measured and looped over."""

    @abc.abstractmethod
    def concrete(self, node: ast.expr, /) -> str:
        """With NumPy for JAX, if a constructor reads its numbers."""

    @abc.abstractmethod
    def check_test(self, node: ast.expr, /) -> None:
        """Refuse it if Python would read a tensor's value."""
