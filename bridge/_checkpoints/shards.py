"""Writing safetensors as shards with an index, in Hugging Face's layout."""

from __future__ import annotations

import contextlib
import fractions
import json
import numbers
import os
import pathlib
import re
import secrets
import shutil
import warnings
from collections.abc import Iterator, Mapping
from typing import BinaryIO

from bridge._checkpoints import linear, safetensors
from bridge._checkpoints.stored import Source, Stored, reading
from bridge._checkpoints.streaming import Advance, fill
from bridge._core.errors import BridgeError, BridgeOSError, BridgeValueError, listing, printable
from bridge._core.files import FilePath, parse_json, write_text

_SUFFIX = ".safetensors"
_MARK = "bridge_shard"  # In a shard's metadata, so that a later save knows what it may remove.
_UNITS = {
    "b": 1,
    **{f"{letter}b": 1000**power for power, letter in enumerate("kmgt", 1)},
    **{f"{letter}ib": 1024**power for power, letter in enumerate("kmgt", 1)},
}


def shard_limit(path: FilePath, format: str, size: int | str | None) -> int | None:
    """`size` in bytes, after checking that `path` can be written in shards."""
    if size is None:
        return None
    if format != "safetensors":
        raise BridgeValueError(
            f"Cannot write {printable(path)} in shards: it is {format}, and only safetensors has "
            "them. Name a .safetensors file, or give no maximum shard size."
        )
    count = 0
    if isinstance(size, str):
        found = re.fullmatch(r"\s*([0-9]+(?:\.[0-9]+)?)\s*([kmgt]i?b|b)?\s*", size.lower())
        count = int(fractions.Fraction(found[1]) * _UNITS[found[2] or "b"]) if found else 0
    elif isinstance(size, numbers.Integral) and not isinstance(size, bool):
        count = int(size)
    if count < 1:
        raise BridgeValueError(
            f"Cannot write {printable(path)} in shards of {size!r}, which is not a size. Give a "
            'positive whole number of bytes, or a size such as "500MB" or "2GiB".'
        )
    return count


def named_file(path: FilePath) -> pathlib.Path:
    """The file after which the shards and their index are named."""
    place = pathlib.Path(path)
    is_file = place.suffix.lower() == _SUFFIX and not place.is_dir()
    return place if is_file else place / f"model{_SUFFIX}"


def grouped(items: Mapping[str, Stored], limit: int) -> list[dict[str, Stored]]:
    """In order. An array is never cut, so one that is over the limit has a shard of its own."""
    groups: list[dict[str, Stored]] = []
    size = 0
    for name, item in items.items():
        if not groups or size + item.nbytes > limit:
            groups.append({})
            size = 0
        groups[-1][name] = item
        size += item.nbytes
    return groups


def _has_note(file: pathlib.Path, note: str) -> bool:
    try:
        with reading(file, "safetensors"):
            return note in safetensors.read_header(Source(file, "safetensors"))["__metadata__"]
    except BridgeError:
        return False


def _indexed(path: pathlib.Path) -> set[pathlib.Path]:
    """The files that the index of `path` names."""
    index = safetensors.index_of(path)
    try:
        with reading(index, "an index"):
            source = Source(index, "an index")
            names = parse_json(source.read(source.size), str(index))["weight_map"].values()
            return {path.parent / name for name in names}
    except BridgeError:
        return set()


def _own_shards(path: pathlib.Path) -> set[pathlib.Path]:
    """The shards that earlier saves to `path` wrote, and the hidden ones of a killed save."""
    shard = rf"{re.escape(path.stem)}-\d{{5,}}-of-\d{{5,}}\{_SUFFIX}"
    pattern = re.compile(rf"{shard}|\.{shard}\.[0-9a-f]{{8}}\.tmp")
    files = (file for file in path.parent.iterdir() if pattern.fullmatch(file.name))
    return {file for file in files if _has_note(file, _MARK)}


def remove_stale(path: pathlib.Path) -> None:
    """After `path` was written as one file, remove the shards that it replaces."""
    index = safetensors.index_of(path)
    if not os.path.isfile(index):
        return
    own, indexed = _own_shards(path), _indexed(path)
    if own & indexed and not any(file.exists() for file in indexed - own):
        for file in (index, *own):
            file.unlink(missing_ok=True)
    else:
        warnings.warn(
            f"{printable(index)} is of an earlier checkpoint that bridge did not write, so it is "
            f"still there. Remove it, or loading the folder will not read {printable(path.name)}.",
            stacklevel=2,
        )


def _check_free(path: pathlib.Path, finals: list[pathlib.Path]) -> None:
    replaceable = _own_shards(path) | _indexed(path)
    foreign = [file for file in finals if os.path.lexists(file) and file not in replaceable]
    if os.path.lexists(path) and not _has_note(path, "bridge"):
        foreign.append(path)  # It would be read in place of the shards.
    if foreign:
        raise BridgeOSError(
            f"Cannot write {printable(path)} in shards: {listing(foreign)} is in the way, and "
            "bridge did not write it. Remove it, or choose another path."
        )


@contextlib.contextmanager
def _writers(paths: list[pathlib.Path]) -> Iterator[list[linear.Access]]:
    """Only one file is open at a time, as there may be more than a process can open."""
    opened: dict[pathlib.Path, BinaryIO] = {}

    def close() -> None:
        while opened:
            opened.popitem()[1].close()

    def writer(path: pathlib.Path) -> linear.Access:
        def write(offset: int, data: memoryview) -> None:
            if path not in opened:
                close()
                opened[path] = open(path, "r+b")  # noqa: SIM115
            linear.writing(opened[path])(offset, data)

        return write

    try:
        yield [writer(path) for path in paths]
    finally:
        close()


def _write_shards(
    paths: list[pathlib.Path], groups: list[dict[str, Stored]], advance: Advance
) -> None:
    with _writers(paths) as writers:
        gaps = []
        for number, (path, group, write) in enumerate(zip(paths, groups, writers, strict=True), 1):
            with open(path, "wb") as file:
                starts = safetensors.write_header(file, group, {_MARK: f"{number}/{len(groups)}"})
            gaps += [(group[name].data, linear.shifted(write, at)) for name, at in starts.items()]
        fill(gaps, advance)


def write(path: pathlib.Path, groups: list[dict[str, Stored]], advance: Advance) -> None:
    """Whenever it is interrupted, the index names all of the old shards or all of the new ones."""
    count, token = len(groups), secrets.token_hex(4)
    finals = [
        path.with_name(f"{path.stem}-{number:05}-of-{count:05}{_SUFFIX}")
        for number in range(1, count + 1)
    ]
    hidden = [final.with_name(f".{final.name}.{token}.tmp") for final in finals]

    def point_index_at(files: list[pathlib.Path]) -> None:
        size = sum(item.nbytes for group in groups for item in group.values())
        weight_map = {
            safetensors.name_in_file(name): file.name
            for file, group in zip(files, groups, strict=True)
            for name in group
        }
        index = {"metadata": {"total_size": size}, "weight_map": weight_map}
        if safetensors.index_of(path).is_symlink():  # As in a cache, where others share its target.
            safetensors.index_of(path).unlink()
        write_text(safetensors.index_of(path), json.dumps(index, indent=2) + "\n")

    path.parent.mkdir(parents=True, exist_ok=True)
    _check_free(path, finals)
    try:
        _write_shards(hidden, groups, advance)
        if olds := [file for file in (path, *sorted(_indexed(path))) if file.is_file()]:
            for temporary in hidden:
                shutil.copymode(olds[0], temporary)
        # The old shards may have the new ones' names, so the index leaves them before they change.
        point_index_at(hidden)
        path.unlink(missing_ok=True)
        for temporary, final in zip(hidden, finals, strict=True):
            final.unlink(missing_ok=True)
            try:
                os.link(temporary, final)
            except OSError:  # The file system has no hard links.
                temporary.rename(final)
        point_index_at(finals)
    finally:
        for temporary in set(hidden) - _indexed(path):
            temporary.unlink(missing_ok=True)
    for stale in _own_shards(path) - set(finals):
        stale.unlink(missing_ok=True)
