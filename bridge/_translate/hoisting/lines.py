"""Written statements before they are text, so that dead ones can be dropped."""

from __future__ import annotations

import ast
import dataclasses
import functools
import itertools
import operator
import re
from collections.abc import Callable, Iterator

from bridge._translate.edits import global_names, reads, replaced
from bridge._translate.hoisting.folding import folded
from bridge._translate.hoisting.syntax import (
    COMPREHENSIONS,
    atom,
    mutated,
    negated,
    stored,
    targets_of,
)

_SHORT = 40


@dataclasses.dataclass(eq=False)
class Line:
    """A statement. If it has a `body`, `text` is its header without the colon.

    Attributes:
        keep: It stays even if nothing reads what it assigns.
        width: The width variable that it assigns.
        later: Finds the text once the line proves to be needed. Until then `text` is a stand-in
            that assigns and changes the same names.
        above: Comments, and an empty string for a blank line.
    """

    text: str
    body: list[Line] | None = None
    orelse: list[Line] = dataclasses.field(default_factory=list)
    keep: bool = True
    above: list[str] = dataclasses.field(default_factory=list)
    beside: str = ""
    origin: ast.AST | None = None
    width: str | None = None
    later: Callable[[], str] | None = None

    @property
    def node(self) -> ast.stmt:
        return _parsed(self.text if self.body is None else f"{self.text}: pass")

    @property
    def is_function(self) -> bool:
        return self.body is not None and self.text.startswith(("def ", "@"))

    def reads(self) -> set[str]:
        if self.later is not None:
            self.text, self.later = self.later(), None
        found = reads(self.node)
        if self.body is None and any(isinstance(n, COMPREHENSIONS) for n in ast.walk(self.node)):
            found &= set(global_names(self.text))
        if self.is_function:
            return set(global_names(as_text([self])))
        return (
            found | set(stored(self.node.target)) if isinstance(self.node, ast.AugAssign) else found
        )

    def assigns(self) -> set[str]:
        node = self.node
        if isinstance(node, ast.FunctionDef):
            return {node.name}
        targets = [node.target] if isinstance(node, ast.For) else targets_of(node)
        return {name for target in targets for name in stored(target)}


@functools.lru_cache(maxsize=8192)
def _parsed(text: str) -> ast.stmt:
    return ast.parse(text).body[0]


def every(lines: list[Line]) -> Iterator[Line]:
    for line in lines:
        yield line
        yield from every([*(line.body or ()), *line.orelse])


def as_text(lines: list[Line], depth: int = 0) -> str:
    """Only a statement's first line is indented: the rest are inside brackets or a string."""
    margin = "    " * depth
    parts: list[str] = []
    for line in lines:
        above = line.above if parts else itertools.dropwhile(operator.not_, line.above)
        parts += [f"{margin}{comment}\n" if comment else "\n" for comment in above]
        beside = f"  {line.beside}" if line.beside else ""
        if line.body is None:
            is_block = line.text.startswith(("try:", "match ", "class "))
            text = line.text.replace("\n", f"\n{margin}") if is_block else line.text
            parts.append(f"{margin}{text}{beside}\n")
            continue
        header = re.sub(r"\n(?=@|def |class )", f"\n{margin}", line.text)
        parts.append(
            f"{margin}{header}:{beside}\n{as_text(line.body or [Line('pass')], depth + 1)}"
        )
        only = line.orelse[0] if len(line.orelse) == 1 else None
        if only and only.body is not None and only.text.startswith("if ") and header[:3] != "for":
            chained = dataclasses.replace(
                only, text=f"el{only.text}", above=[*filter(None, only.above)]
            )
            parts.append(as_text([chained], depth))
        elif line.orelse:
            parts.append(f"{margin}else:\n{as_text(line.orelse, depth + 1)}")
    return "".join(parts)


def pruned(lines: list[Line], live: set[str]) -> list[Line]:
    """The lines that `keep` ones depend on. `live` are the names read later, and is updated."""
    result: list[Line] = []
    for line in reversed(lines):
        if line.body is not None and not line.is_function:
            if (block := _pruned_block(line, live)) is not None:
                result.append(block)
            continue
        changes = set() if line.is_function else mutated(line.node) - {"self"}
        if line.keep or live & (line.assigns() | changes):
            read = line.reads()
            if line.text != f"{line.width} = {line.width}":
                live -= line.assigns()
                live |= read
                result.append(line)
        elif line.text in ("break", "continue"):
            live.add("<jump>")
            result.append(line)
        elif result and line.above[:1] == [""] and result[-1].above[:1] != [""]:
            result[-1] = dataclasses.replace(result[-1], above=["", *result[-1].above])
    return result[::-1]


def _pruned_block(line: Line, live: set[str]) -> Line | None:
    assert line.body is not None
    is_loop = line.text.startswith(("for ", "while "))
    after, otherwise = set(live), set(live)
    orelse = pruned(line.orelse, otherwise)
    while True:  # What a loop reads at its top is live at its bottom.
        before = set(after)
        body = pruned(line.body, before)
        before -= line.assigns()
        works = any(n.body is None and n.text not in ("break", "continue") for n in every(body))
        if is_loop and works:
            before |= line.reads()
        if not is_loop or before <= after:
            break
        after |= before
    if not (orelse or line.keep or (works if is_loop else body)):
        return None
    if not is_loop:
        live.clear()
    live |= before | otherwise | line.reads()
    if not body and orelse and not is_loop:
        text = f"if {negated(line.text.removeprefix('if '))}"
        return dataclasses.replace(line, text=text, body=orelse, orelse=[])
    return dataclasses.replace(line, body=body, orelse=orelse)


def propagated(lines: list[Line], known: dict[str, str]) -> list[Line]:
    """With each width variable replaced by its value, wherever that is short and certain."""
    result = []
    for line in lines:
        nested = list(every([line]))
        changed = {name for n in nested for name in n.assigns() | mutated(n.node) - {"self"}}
        is_loop = line.text.startswith(("for ", "while "))
        if line.text.startswith("while "):
            _forget(known, changed)
        text = substituted(line, known)
        line = dataclasses.replace(line, text=_simplified(folded(text) if line.width else text))
        if line.body is None:
            _forget(known, changed)
            value = getattr(line.node, "value", None)
            if line.width and value is not None and not isinstance(value, ast.List):
                text = ast.unparse(value)
                if text == line.width:
                    continue
                if len(text) <= _SHORT and not mutated(value) and line.width not in reads(value):
                    known[line.width] = text
        else:
            if is_loop:
                _forget(known, changed)
            first, second = dict(known), dict(known)
            line.body, line.orelse = propagated(line.body, first), propagated(line.orelse, second)
            known.clear()
            known.update({name: text for name, text in first.items() if second.get(name) == text})
        result.append(line)
    return result


def _simplified(text: str) -> str:
    """Where like arrays are joined, `a + a` is `2 * a`."""
    pattern = r"(?:(?<== )|(?<=[(=]))([A-Za-z_][\w.]*)(?: \+ \1(?![\w.]))+(?=[,)]|$)"
    return re.sub(pattern, lambda found: f"{found[0].count('+') + 1} * {found[1]}", text)


def _forget(known: dict[str, str], changed: set[str]) -> None:
    for name, text in list(known.items()):
        if name in changed or reads(_parsed(text)) & changed:
            del known[name]


def substituted(line: Line, values: dict[str, str], stores: bool = False) -> str:
    """The line's text with names replaced."""
    text = line.text if line.body is None else f"{line.text}: pass"
    tree, edits = ast.parse(text), []
    skipped = set() if stores else mutated(tree)
    strings = {n for s in ast.walk(tree) if isinstance(s, ast.JoinedStr) for n in ast.walk(s)}
    for parent in ast.walk(tree):
        for node in ast.iter_child_nodes(parent):
            if not isinstance(node, ast.Name) or node.id not in values or node in strings:
                continue
            if node.id not in skipped and (stores or isinstance(node.ctx, ast.Load)):
                is_free = isinstance(parent, ast.Call | ast.keyword | ast.Tuple | ast.Assign)
                edits.append((node, values[node.id] if is_free else atom(values[node.id])))
    text = replaced(text, edits)
    return text if line.body is None else text.removesuffix(": pass")


def without_idle_counters(lines: list[Line]) -> None:
    """`enumerate` goes where its counter only served to name the layers."""
    text = as_text(lines)
    for line in every(lines):
        found = re.fullmatch(r"for (\w+), (.+?) in enumerate\(([\w.]+)\)", line.text)
        if found and len(re.findall(rf"\b{found[1]}\b", text)) == text.count(f"for {found[1]}, "):
            line.text = f"for {found[2]} in {found[3]}"


def with_short_updates(lines: list[Line]) -> None:
    """`a = a + b` becomes `a += b`."""
    for line in every(lines):
        value = getattr(line.node, "value", None) if line.width else None
        if not isinstance(value, ast.BinOp):
            continue
        if isinstance(value.left, ast.Name) and value.left.id == line.width:
            line.text = ast.unparse(ast.AugAssign(value.left, value.op, value.right))
