"""Small NNX functions and classes that are written into a package which needs them."""

from __future__ import annotations

import ast
import functools
import importlib.resources
import re
from collections.abc import Callable, Collection

from bridge._translate.edits import global_names, replaced
from bridge._translate.records import attributes_read

_TRIMMED = {"PreTrainedModel", "Cache", "EncoderDecoderCache"}


@functools.cache
def texts() -> dict[str, str]:
    found = {}
    for file in sorted(importlib.resources.files(__name__).iterdir(), key=lambda f: f.name):
        if file.name.endswith(".txt"):
            lines = (text := file.read_text(encoding="utf-8")).splitlines(keepends=True)
            for node in ast.parse(text).body:
                name = (
                    ast.unparse(node.targets[0])
                    if isinstance(node, ast.Assign)
                    else vars(node)["name"]
                )
                first = min(each.lineno for each in [node, *getattr(node, "decorator_list", ())])
                found[name] = "".join(lines[first - 1 : node.end_lineno])
    return found


@functools.cache
def _optional(name: str) -> list[ast.FunctionDef]:
    """The methods that a class has only for the model's code to call."""
    node = ast.parse(texts()[name]).body[0]
    methods = node.body if isinstance(node, ast.ClassDef) and name in _TRIMMED else []
    kept = ("__init__", "tree_flatten", "tree_unflatten")
    return [each for each in methods if isinstance(each, ast.FunctionDef) and each.name not in kept]


def trimmed(name: str, read: Collection[str]) -> str:
    """A helper's text, without the methods that nothing reads."""
    lines, unread = texts()[name].splitlines(keepends=True), list(_optional(name))
    while True:
        gone = {
            i
            for each in unread
            for i in range(each.lineno - len(each.decorator_list) - 2, each.end_lineno or 0)
        }
        text = "".join(line for i, line in enumerate(lines) if i not in gone)
        wanted = {*read, *attributes_read(text)}
        if wanted.isdisjoint(each.name for each in unread):
            return text
        unread = [each for each in unread if each.name not in wanted]


def needed(name: str, read: Collection[str], seen: tuple[str, ...] = ()) -> list[str]:
    """A helper, after those that it uses."""
    used = [n for n in global_names(trimmed(name, read)) if n in texts() and n not in (name, *seen)]
    return [*(each for other in used for each in needed(other, read, (*seen, name))), name]


def renamed(name: str, read: Collection[str], new_name: Callable[[str], str]) -> str:
    """A helper's text, with other names for itself and for those that it uses."""
    text = trimmed(name, read)
    names = {name, *(each for each in global_names(text) if each in texts())}
    nodes = [n for n in ast.walk(ast.parse(text)) if isinstance(n, ast.Name) and n.id in names]
    text = replaced(text, [(node, new_name(node.id)) for node in nodes])
    return re.sub(rf"^(def|class) {name}\b", rf"\1 {new_name(name)}", text, flags=re.MULTILINE)
