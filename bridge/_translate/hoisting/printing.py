"""Printing old nodes as new text. What no rule changes keeps its layout and its comments."""

from __future__ import annotations

import ast
import functools
import io
import tokenize
from collections.abc import Callable

from bridge._translate.edits import line_starts, span
from bridge._translate.hoisting.lines import Line
from bridge._translate.source import Source

Rule = Callable[[ast.AST], str | None]


class Text:
    """A source file's bytes and comments."""

    def __init__(self, source: Source) -> None:
        self.source = source
        self.data = source.text.encode()
        self.starts = line_starts(self.data)
        tokens = tokenize.generate_tokens(io.StringIO(source.text).readline)
        self.comments = {t.start[0]: t.string for t in tokens if t.type == tokenize.COMMENT}

    def of(self, node: ast.AST) -> str:
        start, end = span(node, self.starts)
        return self.data[start:end].decode()

    def spliced(self, node: ast.AST, rule: Rule) -> str:
        """The node's text, in which `rule` may replace any part."""
        text = rule(node)
        return self.around(node, rule) if text is None else text

    def around(self, node: ast.AST, rule: Rule) -> str:
        """Likewise, but `rule` is only asked about what is inside the node."""
        if isinstance(node, ast.JoinedStr):  # Before Python 3.12, its parts have no true positions.
            return self.of(node)
        position, end = span(node, self.starts)
        parts = []
        for child in sorted(_placed(node), key=lambda child: span(child, self.starts)):
            start, stop = span(child, self.starts)
            parts += [self.data[position:start].decode(), self.spliced(child, rule)]
            position = stop
        return "".join([*parts, self.data[position:end].decode()])

    def commented(self, node: ast.stmt, lines: list[Line]) -> list[Line]:
        """`lines`, which were made from `node`, with its comments."""
        if not lines:
            return lines
        first = min(n.lineno for n in [node, *getattr(node, "decorator_list", ())])
        above: list[str] = []
        number = first - 1
        is_alone = not self.source.lines[first - 1].encode()[: node.col_offset].strip()
        while is_alone and number > 0 and self._is_blank_or_comment(number):
            above.insert(0, self.source.lines[number - 1].strip())
            number -= 1
        body = getattr(node, "body", None)
        last = node.lineno if body else node.end_lineno or node.lineno
        written = "".join(line.text for line in lines)
        lost = [self.comments.get(n, "") for n in range(first, last)]
        lines[0].above = [*above, *(c for c in lost if c not in written), *lines[0].above]
        if not body or body[0].lineno > last:
            lines[-1].beside = self.comments.get(last, "")
        return lines

    def _is_blank_or_comment(self, number: int) -> bool:
        text = self.source.lines[number - 1].strip()
        return not text or text == self.comments.get(number, "").strip()


@functools.lru_cache(maxsize=64)
def text_of(source: Source) -> Text:
    return Text(source)


def _placed(node: ast.AST) -> list[ast.AST]:
    """The nearest nodes under `node` that have a position."""
    found = []
    for child in ast.iter_child_nodes(node):
        found += [child] if hasattr(child, "lineno") else _placed(child)
    return found


def bracketed(text: str) -> str:
    """An expression's text, made safe to stand alone if it has several lines."""
    try:
        ast.parse(text, mode="eval")
    except SyntaxError:
        return text if text.startswith("*") else f"({text})"
    return text


def call_text(function: str, positional: list[str], keywords: dict[str, str], *more: str) -> str:
    named = [f"{name}={value}" for name, value in keywords.items()]
    return f"{function}({', '.join([*positional, *named, *more])})"
