"""`bridge show`, `convert` and `diff`."""

from __future__ import annotations

import math
import warnings
from argparse import Namespace
from collections.abc import Iterator

import jax.numpy as jnp
import numpy as np

from bridge._checkpoints.checkpoint import Checkpoint
from bridge._checkpoints.load import cast_to, load
from bridge._checkpoints.save import format_for, save
from bridge._checkpoints.shards import shard_limit
from bridge._checkpoints.stored import Stored, dtype_named
from bridge._cli.main import Result
from bridge._cli.outputs import check_free, written_as
from bridge._core.errors import BridgeValueError, BridgeWarning, printable
from bridge._core.progress import Progress
from bridge._core.select import select
from bridge._core.table import format_bytes, text_table
from bridge._core.types import Json
from bridge._plan.plan import Plan, entries_of

_CHUNK = 2**20


def _opened(path: str, options: Namespace) -> Checkpoint:
    plan = Plan.load(options.plan) if options.plan else None
    if plan is None and (
        options.cast or options.missing != "error" or options.unexpected != "error"
    ):
        message = "--cast, --missing and --unexpected do nothing here without --plan."
        warnings.warn(message, BridgeWarning, stacklevel=1)
    checkpoint: Checkpoint = load(
        path, plan=plan, root=options.root, missing=options.missing, unexpected=options.unexpected
    )
    if plan is None or not options.cast:
        return checkpoint
    items = [
        item
        if item.key_impl
        else cast_to(name, item, dtype_named(entries_of(plan).targets[name].dtype))
        for name, item in checkpoint.stored.items()
    ]
    return Checkpoint(checkpoint.name, checkpoint.format, items)


def _chosen(checkpoint: Checkpoint, globs: list[str] | None) -> dict[str, Stored]:
    names, items = list(checkpoint.stored), list(checkpoint.stored.values())
    return {names[i]: items[i] for i in select(checkpoint.layout, items, where=globs)}


def _is_number(item: Stored) -> bool:
    return bool(jnp.issubdtype(item.dtype, jnp.number) or item.dtype == bool)


def _chunks(array: np.ndarray) -> Iterator[np.ndarray]:
    flat = array.reshape(-1)
    return (flat[start : start + _CHUNK] for start in range(0, flat.size, _CHUNK))


def show(options: Namespace) -> Result:
    checkpoint = _opened(options.file, options)
    items, rows = _chosen(checkpoint, options.filter), []
    with Progress("Checking") as progress:
        for done, (path, item) in enumerate(items.items()):
            row: dict[str, Json] = {
                "path": path,
                "shape": list(item.shape),
                "dtype": str(item.dtype),
                "bytes": item.nbytes,
            }
            if options.check:
                chunks = (
                    list(_chunks(item.read())) if jnp.issubdtype(item.dtype, jnp.inexact) else []
                )
                row |= {
                    name: sum(int(test(c).sum()) for c in chunks)
                    for name, test in (("nan", np.isnan), ("inf", np.isinf))
                }
                progress(done, len(items))
            rows.append(row)
    values, size = sum(math.prod(row["shape"]) for row in rows), sum(row["bytes"] for row in rows)
    header = ["path", "shape", "dtype", "size"]
    if options.check:
        header += ["nan", "inf"]
    cells = [
        [
            {**row, "shape": tuple(row["shape"]), "size": format_bytes(row["bytes"])}[name]
            for name in header
        ]
        for row in rows
    ]
    bad = sum(bool(row.get("nan") or row.get("inf")) for row in rows)
    total = f"{checkpoint.format}: {len(rows)} arrays, {values:,} values, {format_bytes(size)}"
    if options.check:
        total += f", {bad} with NaN or Inf"
    data = {"format": checkpoint.format, "arrays": rows, "values": values, "bytes": size}
    return Result(f"{text_table(header, cells)}\n{total}", data, int(bad > 0))


def _cast(path: str, item: Stored, dtype: np.dtype | None) -> Stored:
    if dtype is None or not jnp.issubdtype(item.dtype, jnp.floating):
        return item
    return cast_to(path, item, dtype)


def convert(options: Namespace) -> Result:
    check_free([options.output], options.force)
    format = format_for(options.output, options.format)
    limit = shard_limit(options.output, format, options.max_shard_size)
    try:
        dtype = options.dtype and dtype_named(options.dtype)
        if dtype is not None and not jnp.issubdtype(dtype, jnp.floating):
            raise ValueError
    except ValueError:
        raise BridgeValueError(
            f"--dtype takes a float type such as bfloat16, not {options.dtype!r}."
        ) from None
    checkpoint = _opened(options.input, options)
    items = [_cast(path, item, dtype) for path, item in _chosen(checkpoint, options.filter).items()]
    chosen = Checkpoint(checkpoint.name, checkpoint.format, items)
    save(options.output, chosen, format=format, max_shard_size=limit)
    size = sum(item.nbytes for item in items)
    output = written_as(options.output)
    text = f"Wrote {len(items)} arrays, {format_bytes(size)}, to {printable(output)}."
    return Result(text, {"output": output, "format": format, "arrays": len(items), "bytes": size})


def _change(a: Stored, b: Stored, atol: float, rtol: float) -> str | None:
    if a.shape != b.shape:
        return f"shape {a.shape} against {b.shape}"
    dtypes = f"dtype {a.dtype} against {b.dtype}"
    if a.dtype != b.dtype and not (atol or rtol):
        return dtypes
    if not (_is_number(a) and _is_number(b)):
        return None if a.read().tobytes() == b.read().tobytes() else "other contents"
    count, worst = 0, 0.0
    for x, y in zip(_chunks(a.read()), _chunks(b.read()), strict=True):
        if x.dtype == y.dtype and x.tobytes() == y.tobytes():
            continue
        exact = x.dtype.kind in "iub" and y.dtype.kind in "iub"
        x, y = (
            v.astype(object if exact else complex if v.dtype.kind == "c" else float) for v in (x, y)
        )
        with np.errstate(all="ignore"):
            gap = np.abs(x - y).astype(float)
            close = np.isfinite(gap) & (gap <= atol + rtol * np.abs(x).astype(float))
        differs = ~(close | (x == y) | ((x != x) & (y != y)))
        count, worst = count + int(differs.sum()), np.max([worst, gap[differs].max(initial=0)])
    return f"{count:,} of {math.prod(a.shape):,} values, by up to {worst:.3g}" if count else None


def diff(options: Namespace) -> Result:
    root_b = options.root if options.root_b is None and not options.plan else options.root_b
    a, b = _opened(options.a, options), load(options.b, root=root_b)
    wanted: set[str] = set()
    for glob in options.filter or [None]:  # A filter may match in one file only.
        errors = []
        for checkpoint in (a, b):
            try:
                wanted.update(_chosen(checkpoint, glob and [glob]))
            except BridgeValueError as error:
                errors.append(error)
        if len(errors) == 2:
            raise errors[0]
    twins = {
        path: b.layout.find(path.partition("@")[0] if path not in b else path)
        for path in a
        if path in wanted
    }
    missing = [path for path, twin in twins.items() if twin is None]
    paired = {path: b.layout.names[twin] for path, twin in twins.items() if twin is not None}
    taken, changed = set(paired.values()), {}
    extra = [path for path in b if path in wanted and path not in taken]
    with Progress("Comparing") as progress:
        for done, (path, twin) in enumerate(paired.items()):
            if change := _change(a.stored[path], b.stored[twin], options.atol, options.rtol):
                changed[path] = change
            progress(done, len(paired))
    rows = [
        *((p, "missing: only in A") for p in missing),
        *((p, "extra: only in B") for p in extra),
    ]
    rows += [(path, f"changed: {change}") for path, change in changed.items()]
    total = (
        f"{len(paired) - len(changed)} equal, {len(changed)} changed, {len(missing)} missing, "
        f"{len(extra)} extra"
    )
    text = f"{text_table(('path', 'difference'), rows)}\n{total}" if rows else total
    return Result(
        text,
        {"equal": not rows, "missing": missing, "extra": extra, "changed": changed},
        int(bool(rows)),
    )
