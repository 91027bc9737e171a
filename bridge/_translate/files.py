"""One file of the written package."""

from __future__ import annotations

import ast
import dataclasses
import re
from collections.abc import Sequence

from bridge._translate.edits import bound_names
from bridge._translate.source import (
    Definition,
    Source,
)

_FUTURE = "from __future__ import annotations"
_PLAIN_TYPES = {"Optional", "Union", "bool", "int", "float", "str", "tuple", "list", "dict"}
_BANNER = re.compile(r"#(?:.*(?:generated|do not edit)|\s*🚨)", re.IGNORECASE)


@dataclasses.dataclass
class File:
    """One written module. Its statements are kept by name, each with its place in the order."""

    stem: str
    header: str = ""
    user: Definition | None = None  # Any definition in it.
    imports: dict[str, str] = dataclasses.field(default_factory=dict)
    statements: dict[str, tuple[float, str]] = dataclasses.field(default_factory=dict)
    renamed: set[str] = dataclasses.field(default_factory=set)

    def has(self, name: str) -> bool:
        return name in self.imports or name in self.statements or name in self.renamed

    def text(self) -> str:
        body = [text for _, text in sorted(self.statements.values(), key=lambda item: item[0])]
        future = [_FUTURE] if self._needs_lazy_annotations("\n".join(body)) else []
        return "\n".join([self.header, *future, *self.imports.values(), "", *body])

    def _needs_lazy_annotations(self, text: str) -> bool:
        try:
            statements = ast.parse(text).body
        except SyntaxError:
            return True
        was_lazy = self.user is not None and _FUTURE in self.user.source.text
        for i, statement in enumerate(statements):
            later = {getattr(s, "name", None) for s in statements[i:]}
            later.update(*(bound_names(s) for s in statements[i:] if not hasattr(s, "name")))
            for annotation in _annotations(statement):
                names = {n.id for n in ast.walk(annotation) if isinstance(n, ast.Name)}
                # Ruff rewrites these with `|`, which only true types allow.
                is_odd = names & {"Optional", "Union"} and not names <= _PLAIN_TYPES
                if was_lazy or is_odd or names & later:
                    return True
        return False


def _annotations(statement: ast.stmt) -> list[ast.expr]:
    found = (getattr(n, f, None) for n in ast.walk(statement) for f in ("annotation", "returns"))
    return [annotation for annotation in found if annotation is not None]


def header_of(source: Source) -> str:
    """The licence and docstring at the top of a file."""
    first = source.tree.body[0]
    if ast.get_docstring(source.tree) is not None:
        end = first.end_lineno
    elif isinstance(first, ast.Import | ast.ImportFrom):
        end = first.lineno - 1
    else:
        end = source.first_line(first) - 1
    lines = [line for line in source.lines[:end] if not re.match(r"#!|#.*coding[:=]", line)]
    # That the old file was generated, and must not be edited, is not true of the new one.
    banner = [i for i, line in enumerate(lines) if _BANNER.match(line)]
    if any("do not edit" in lines[i].lower() for i in banner):
        del lines[banner[0] : banner[-1] + 1]
    return "".join(lines)


def drop_unused(helpers: File, files: Sequence[File]) -> None:
    """A helper may have been asked for by a statement that was dropped later."""
    used: set[str] = set()
    texts = [text for f in files if f is not helpers for _, text in f.statements.values()]
    while texts:
        found = helpers.statements.keys() & re.findall(r"\w+", texts.pop())
        texts += [helpers.statements[name][1] for name in found - used]
        used |= found
    for name in helpers.statements.keys() - used:
        del helpers.statements[name]
        for file in files:
            if file.imports.get(name, "").startswith(f"from .{helpers.stem} "):
                del file.imports[name]
