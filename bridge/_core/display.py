"""How a model prints."""

import math
from collections.abc import Sequence

import jax

from bridge._core.leaves import (
    NUMBERS,
    byte_size,
    dtype_of,
    is_abstract,
    is_array,
    is_traced,
    shape_of,
)
from bridge._core.path import write
from bridge._core.structure import Structure
from bridge._core.table import escape, format_bytes, html_table, text_table
from bridge._core.types import Leaf

_HEADER = ("path", "collection", "shape", "dtype", "size", "placement")
_MAX_ROWS = 400


def _placement(value: object) -> str:
    if is_traced(value):
        return "traced"
    sharding = getattr(value, "sharding", None)
    if sharding is None:
        return "abstract" if is_abstract(value) else "host"
    if isinstance(sharding, jax.sharding.NamedSharding):
        text = f"{tuple(sharding.spec)} on {dict(sharding.mesh.shape)}"
    else:
        text = ", ".join(sorted(f"{d.platform}:{d.id}" for d in sharding.device_set))
    return text if sharding.memory_kind in (None, "device") else f"{text} ({sharding.memory_kind})"


def _contents(structure: Structure, arrays: Sequence[Leaf]) -> tuple[str, list[Sequence[object]]]:
    rows: list[Sequence[object]] = []
    values = total = 0
    for name, entry, value in zip(
        structure.layout.names, structure.layout.entries, arrays, strict=True
    ):
        name = " = ".join([name or '""', *map(write, entry.aliases)])
        if is_array(value) or isinstance(value, NUMBERS):
            shape, size = shape_of(value), byte_size(value)
            values, total = values + math.prod(shape), total + size
            facts = (shape, dtype_of(value), format_bytes(size), _placement(value))
            rows.append((name, entry.collection, *facts))
        else:
            rows.append((name, entry.collection, "", "", "", repr(value)))
    if len(rows) > _MAX_ROWS:
        gap = (f"... {len(rows) - _MAX_ROWS} more", "", "", "", "", "")
        rows[_MAX_ROWS // 2 : -_MAX_ROWS // 2] = [gap]
    mode = f", {structure.options.mode} mode" if structure.options.mode else ""
    counts = f"{len(arrays)} arrays, {values:,} values, {format_bytes(total)}"
    return f"Model ({structure.backend.name}{mode}): {counts}", rows


def as_text(structure: Structure, arrays: Sequence[Leaf]) -> str:
    title, rows = _contents(structure, arrays)
    return f"{title}\n{text_table(_HEADER, rows)}"


def as_html(structure: Structure, arrays: Sequence[Leaf]) -> str:
    title, rows = _contents(structure, arrays)
    return f"<div><p><b>{escape(title)}</b></p>{html_table(_HEADER, rows)}</div>"
