"""Last touches to a constructor's statements."""

from __future__ import annotations

import ast
import re

from bridge._translate.edits import bound_names
from bridge._translate.hoisting.lines import (
    Line,
    as_text,
    every,
    pruned,
    substituted,
    with_short_updates,
    without_idle_counters,
)
from bridge._translate.hoisting.program import Unit
from bridge._translate.hoisting.syntax import (
    mentions,
)
from bridge._translate.hoisting.units import fields_of


def polished(lines: list[Line], arguments: list[str], unit: Unit) -> list[Line]:
    """`self.a` is read as the argument `a`, and an input's width is updated in place."""
    for line in every(lines):
        found = re.fullmatch(r"(\w+) = self\.(\w+)", line.text)
        if found and found[1] == found[2] and found[1] in arguments:
            line.text, line.keep, line.width = f"{found[1]} = {found[1]}", False, found[1]
    lines = pruned(lines, set())
    text = as_text(lines)
    assigned = bound_names(ast.parse(text))
    for name in arguments:
        stores = re.findall(
            rf"^\s*self\.{name}\b(?: =|:| [-+*/]+=|\.append|\.update)(.*)", text, re.MULTILINE
        )
        is_same = (
            [s.strip() for s in stores] == [name]
            if stores
            else bool(fields_of(unit) or not unit.cls)
        )
        if name not in assigned and is_same:
            for line in every(lines):
                line.text = re.sub(rf"(?<![\w.])self\.{name}\b(?! = )", name, line.text)
    for i, line in enumerate(lines):
        source = line.text.removeprefix(f"{line.width} = ")
        rest = as_text(lines[i + 1 :])
        is_need = any(need.name == source for need in unit.needs.values())
        if (
            line.width
            and is_need
            and not re.search(rf"(?<![\w.]){source}\b(?!=)", rest)
            and not mentions(as_text(lines[:i]), line.width)
        ):
            for later in every(lines[i + 1 :]):
                later.text = substituted(later, {line.width: source}, stores=True)
                later.width = source if later.width == line.width else later.width
            if lines[i + 1 :]:
                lines[i + 1].above = [*line.above, *lines[i + 1].above]
            line.text, line.width = f"{source} = {source}", source
    lines = pruned(lines, set())
    with_short_updates(lines)
    without_idle_counters(lines)
    return lines
