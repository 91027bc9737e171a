"""Small NNX functions and classes that are written into a package which needs them."""

from __future__ import annotations

import ast
import functools
import importlib.resources
import re
from collections.abc import Callable

from bridge._translate.edits import global_names, replaced


@functools.cache
def texts() -> dict[str, str]:
    found = {}
    for file in sorted(importlib.resources.files(__name__).iterdir(), key=lambda f: f.name):
        if file.name.endswith(".txt"):
            lines = (text := file.read_text(encoding="utf-8")).splitlines(keepends=True)
            for node in ast.parse(text).body:
                name = node.targets[0].id if isinstance(node, ast.Assign) else node.name  # type: ignore[attr-defined]
                first = min(each.lineno for each in [node, *getattr(node, "decorator_list", ())])
                found[name] = "".join(lines[first - 1 : node.end_lineno])
    return found


def needed(name: str, seen: tuple[str, ...] = ()) -> list[str]:
    """A helper, after those that it uses."""
    used = [n for n in global_names(texts()[name]) if n in texts() and n not in (name, *seen)]
    return [*(each for other in used for each in needed(other, (*seen, name))), name]


def renamed(name: str, new_name: Callable[[str], str]) -> str:
    """A helper's text, with other names for itself and for those that it uses."""
    text = texts()[name]
    names = {name, *(each for each in global_names(text) if each in texts())}
    nodes = [n for n in ast.walk(ast.parse(text)) if isinstance(n, ast.Name) and n.id in names]
    text = replaced(text, [(node, new_name(node.id)) for node in nodes])
    return re.sub(rf"^(def|class) {name}\b", rf"\1 {new_name(name)}", text, flags=re.MULTILINE)
