"""Writing safetensors as shards with an index, in Hugging Face's layout."""

from __future__ import annotations

import contextlib
import errno
import fractions
import json
import numbers
import os
import pathlib
import re
import secrets
import shutil
import warnings
from collections.abc import Callable, Iterator, Mapping
from typing import BinaryIO

from bridge._checkpoints import processes, rowmajor, safetensors
from bridge._checkpoints.stored import MAX_HEADER_BYTES, Source, Stored, reading
from bridge._checkpoints.streaming import Advance, fill
from bridge._core.errors import BridgeOSError, BridgeValueError, BridgeWarning, listing, printable
from bridge._core.files import exists, explaining, publish, read_bytes, replacing, staging_beside
from bridge._core.places import FilePath, Place, children_of, name_of
from bridge._core.urls import Url

# Raises unless a staged file holds the arrays with these names.
Check = Callable[[pathlib.Path, list[str]], None]

_SUFFIX = ".safetensors"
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
            f"Cannot write {name_of(path)} in shards: it is {format}, and only safetensors has "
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
            f"Cannot write {name_of(path)} in shards of {size!r}, which is not a size. Give a "
            'positive whole number of bytes, or a size such as "500MB" or "2GiB".'
        )
    return count


def named_file(place: Place) -> Place:
    """The file after which the shards and their index are named."""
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


def _has_note(file: Place, note: str) -> bool:
    try:
        with reading(file, "safetensors"):
            return note in safetensors.read_header(Source(file, "safetensors"))["__metadata__"]
    except (BridgeValueError, FileNotFoundError):
        return False


def _named_by(index: Place) -> set[Place]:
    """A failure to reach `index` is an error, as its shards must not be taken for unused ones."""
    try:
        with reading(index, "an index"):
            names = safetensors.weight_map_of(Source(index, "an index")).values()
            return {index.parent / name for name in set(names)}
    except (BridgeValueError, FileNotFoundError):
        return set()


def _hidden_names(path: Place, count: int) -> list[str]:
    token = secrets.token_hex(4)
    return [f".{path.stem[:100]}.{token}.{number}.tmp" for number in range(count)]


def _own_shards(path: Place) -> set[Place]:
    """What earlier saves to `path` wrote, killed ones too, unless another index has taken it on."""
    shard = rf"{re.escape(path.stem)}-\d{{5,}}-of-\d{{5,}}\{_SUFFIX}"
    hidden = rf"\.{re.escape(path.stem[:100])}\.[0-9a-f]{{8}}\.\d+\.tmp"
    pattern = re.compile(rf"{shard}|{hidden}|\.{shard}\.[0-9a-f]{{8}}\.tmp")
    files = [file for file, is_folder in children_of(path.parent).items() if not is_folder]
    own = {
        file
        for file in files
        if pattern.fullmatch(file.name) and _has_note(file, safetensors.SHARD_NOTE)
    }
    return own - _of_other_indexes(path)


def _of_other_indexes(path: Place) -> set[Place]:
    return {
        shard
        for index in safetensors.indexes_in(path.parent)
        if index != safetensors.index_of(path)
        for shard in _named_by(index)
    }


@contextlib.contextmanager
def _tidying(path: Place) -> Iterator[None]:
    """For what comes after the new checkpoint is in place, when the save can no longer fail."""
    try:
        with explaining("tidy up after", path):
            yield
    except OSError as error:
        warnings.warn(
            f"{name_of(path)} was saved, but files are left over beside it until the next save. "
            f"{error}",
            BridgeWarning,
            stacklevel=2,
        )


def remove_stale(path: Place) -> None:
    """After `path` was written as one file, remove the shards that it replaces."""
    index = safetensors.index_of(path)
    with _tidying(path):
        try:
            if not index.is_file():
                return
        except OSError as error:  # Credentials may allow writing and nothing else.
            if error.errno in (errno.EACCES, errno.ENAMETOOLONG):
                return
            raise
        indexed = [file for file in _named_by(index) if file.exists()]
        if indexed and all(_has_note(file, safetensors.SHARD_NOTE) for file in indexed):
            for file in (index, *_own_shards(path)):
                file.unlink(missing_ok=True)
            return
        warnings.warn(
            f"{name_of(index)} is of an earlier checkpoint that bridge did not write, so it is "
            f"still there. Remove it, or loading the folder will not read {printable(path.name)}.",
            BridgeWarning,
            stacklevel=2,
        )


def _check_free(path: Place, finals: list[Place]) -> None:
    index, present = safetensors.index_of(path), children_of(path.parent)
    indexed = _named_by(index)
    replaceable = (_own_shards(path) | indexed) - _of_other_indexes(path)
    foreign = [file for file in finals if file in present and file not in replaceable]
    if path in present and (present[path] or not _has_note(path, "bridge")):
        foreign.append(path)  # It would be read in place of the shards.
    if index in present and not indexed:
        foreign.append(index)
    if foreign:
        raise BridgeOSError(
            f"Cannot write {name_of(path)} in shards: {listing(map(name_of, foreign))} is in the "
            "way, and is not part of a checkpoint that bridge wrote there. Remove it, or choose "
            "another path."
        )


@contextlib.contextmanager
def _writers(paths: list[pathlib.Path]) -> Iterator[list[rowmajor.Access]]:
    """Only one file is open at a time, as there may be more than a process can open."""
    opened: dict[pathlib.Path, BinaryIO] = {}

    def close() -> None:
        while opened:
            opened.popitem()[1].close()

    def writer(path: pathlib.Path) -> rowmajor.Access:
        def write(offset: int, data: memoryview) -> None:
            if path not in opened:
                close()
                opened[path] = open(path, "r+b")  # noqa: SIM115
            rowmajor.writing(opened[path])(offset, data)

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
                mark = {safetensors.SHARD_NOTE: f"{number}/{len(groups)}"}
                starts = safetensors.write_header(file, group, mark)
            gaps += [(data, rowmajor.shifted(write, at)) for data, at in starts]
        fill(gaps, advance)


def _write_index(path: Place, text: bytes) -> None:
    """A link is replaced and not followed: in a cache, others share its target."""
    with replacing(safetensors.index_of(path), follow_links=False) as temporary:
        temporary.write_bytes(text)


def _index_text(files: list[Place], groups: list[dict[str, Stored]]) -> bytes:
    size = sum(item.nbytes for group in groups for item in group.values())
    weight_map = {
        name: file.name for file, group in zip(files, groups, strict=True) for name in group
    }
    index = {"metadata": {"total_size": size}, "weight_map": weight_map}
    return f"{json.dumps(index, indent=2)}\n".encode()


def _duplicate(shard: Place, final: Place) -> None:
    if isinstance(shard, Url):
        return shard.copy_to(shard.with_name(final.name))
    with replacing(final, follow_links=False) as temporary:
        try:
            os.link(shard, temporary)
        except OSError:  # The file system has no hard links.
            shutil.copy(shard, temporary)


def _switch(
    path: Place, staged: list[pathlib.Path], shards: list[Place], groups: list[dict[str, Stored]]
) -> None:
    """Make `staged` the checkpoint, under the unused names `shards`, or else change nothing."""
    index, text = safetensors.index_of(path), _index_text(shards, groups)
    old = read_bytes(index, MAX_HEADER_BYTES) if index.exists() else None
    try:
        for file, shard in zip(staged, shards, strict=True):
            publish(file, shard)
        _write_index(path, text)
        if exists(path):  # While it is there, it is what `path` loads.
            path.unlink()
    except BaseException:
        with contextlib.suppress(OSError):  # If the index is out of reach, all must stay.
            if _named_by(index) & set(shards) and path.exists():
                if old is None:
                    index.unlink()
                else:
                    _write_index(path, old)
            for shard in set(shards) - _named_by(index):
                shard.unlink(missing_ok=True)
        raise


def write(path: Place, groups: list[dict[str, Stored]], advance: Advance, check: Check) -> None:
    """Whenever it is interrupted, the index names all of the old shards or all of the new ones."""
    numbers = range(1, len(groups) + 1)
    finals = [path.with_name(f"{path.stem}-{n:05}-of-{len(groups):05}{_SUFFIX}") for n in numbers]
    hidden = [path.with_name(name) for name in _hidden_names(path, len(groups))]

    def finish() -> None:
        for file, group in zip(staged, groups, strict=True):
            check(file, list(group))
        indexed = _named_by(safetensors.index_of(path))
        olds = [old for old in (path, *indexed) if isinstance(old, pathlib.Path) and old.is_file()]
        for file in staged if olds else ():
            shutil.copymode(olds[0], file)
        # Where the old shards have the new ones' names, the index leaves them before they change.
        is_taken = bool(set(finals) & (indexed | children_of(path.parent).keys()))
        _switch(path, staged, hidden if is_taken else finals, groups)
        with _tidying(path):
            if is_taken:
                for shard, final in zip(hidden, finals, strict=True):
                    _duplicate(shard, final)
                _write_index(path, _index_text(finals, groups))
            for stale in _own_shards(path) - set(finals):
                stale.unlink(missing_ok=True)

    with staging_beside(path) as folder:
        _check_free(path, finals)
        staged = [folder / name for name in _hidden_names(path, len(groups))]
        try:
            _write_shards(staged, groups, advance)
            processes.patiently(finish)
        finally:
            for file in staged:
                file.unlink(missing_ok=True)
