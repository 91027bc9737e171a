"""Recognising a file by its content, and reading it or the shards that it lists."""

from __future__ import annotations

import pathlib
from collections.abc import Callable

from bridge._checkpoints import msgpack, npy, pickles, pytorch, safetensors, zips
from bridge._checkpoints.stored import Source, Stored, Unsupported, check_count, reading
from bridge._core.urls import replaced

_INDEX = "an index of shards"
# A reader gets a file at its start, and returns its arrays in the order in which they were written,
# reading none of their values (`Source.array`). `metadata.restored` and `metadata.extras_in` put
# back what a writer kept. It raises `ValueError` with what is wrong, as in "it is truncated";
# `stored.reading` adds the file's name. `_recognise` must know the format by its first bytes.
READERS: dict[str, Callable[[Source], list[Stored]]] = {
    "safetensors": safetensors.read,
    "msgpack": msgpack.read,
    "npz": npy.read_npz,
    "eqx": npy.read_eqx,
    "pickle": pickles.read,
    "pytorch": pytorch.read,
}
# These give the arrays by their names in an index.
_SHARD_READERS = {"safetensors": safetensors.read_named, "pytorch": pytorch.read_named}


def _recognise(start: bytes, size: int) -> str:
    """Raises `ValueError` with what the file is instead."""
    text = start.removeprefix(b"\xef\xbb\xbf").lstrip()
    if not start:
        raise ValueError("it is empty")
    if npy.MAGIC.startswith(start):  # The first four of those bytes are also valid msgpack.
        raise ValueError("it is truncated")
    if start.startswith(b"version https://git-lfs"):
        raise ValueError("it is a Git LFS pointer, not the file itself; run `git lfs pull`")
    if start[8:9] == b"{" and (
        start[4:8] == bytes(4) or (start[9:10] == b'"' and b"data_offsets" in start)
    ):
        return "safetensors"
    if start[257:262] == b"ustar" and b"\0" in start[:100] and start[148:154].isdigit():
        raise Unsupported(
            "it is a tar archive; unpack it first. If it is of PyTorch's earliest format and you "
            "trust it, torch.save what torch.load(path, weights_only=False) returns"
        )
    if start.startswith(b"PK"):
        return "npz"
    if pytorch.is_legacy(start):
        return "pytorch"
    if start.startswith(npy.MAGIC) or start.partition(b"\n")[2].startswith(npy.MAGIC):
        return "eqx"
    if b'"weight_map"' in start.replace(b"\0", b""):
        return _INDEX
    if (start[0] == 0x80 and size > 1) or start.startswith(
        (b"(d", b"(l", b"((", b"}q", b"]q", b"(}", b"ccopy_reg")
    ):
        return "pickle"
    if 0x80 <= start[0] <= 0x9F or start[0] in (0xC7, 0xC8, 0xC9, 0xDC, 0xDD, 0xDE, 0xDF):
        return "msgpack"
    known = {
        b"\x1f\x8b": "compressed with gzip; unpack it first",
        b"<": "a web page, so its download failed",
        b"{": "JSON, not weights",
    }
    what = next((what for magic, what in known.items() if text.startswith(magic)), None)
    unknown = "not safetensors, msgpack, npz, a pickle, .eqx or a PyTorch file, or is truncated"
    raise ValueError(f"it is {what or unknown}")


def _format_of(source: Source) -> str:
    start = source.file.read(4096)
    try:
        format = _recognise(start, source.size)
    except ValueError:  # An index or an .eqx file may start with a long stretch of JSON.
        format = _recognise(start + source.file.read(2**20), source.size)
    if format == "npz" and pytorch.is_archive(zips.archive_in(source)):
        format = "pytorch"
    source.file.seek(0)
    return format


def _identify(source: Source) -> str:
    """The file's format, which messages about the file name from here on."""
    with reading(source.path, source.what):
        format = _format_of(source)
    source.what = format
    return format


def _read_sharded(source: Source) -> tuple[str, list[Stored]]:
    weight_map = safetensors.weight_map_of(source)
    check_count(len(weight_map))
    folder, found, format = source.path.parent, {}, "safetensors"
    for shard in dict.fromkeys(weight_map.values()):
        parts = pathlib.PureWindowsPath(shard)
        if parts.anchor or ".." in parts.parts:
            raise ValueError(f"the shard name {shard!r} leaves its folder")
        if not (folder / shard).is_file():
            raise ValueError(f"the shard {shard!r} is missing")
        opened = Source(folder / shard, "a shard")
        if (format := _identify(opened)) not in _SHARD_READERS:
            raise ValueError(f"the shard {shard!r} is {format}, not safetensors or PyTorch's")
        with reading(opened.path, format):
            for name, item in _SHARD_READERS[format](opened).items():
                if weight_map.get(name, shard) == shard:
                    found[name] = item
    if not source.is_current():  # Some of the shards may be those of the next save.
        raise replaced(source.name)
    if absent := [name for name in weight_map if name not in found]:
        raise ValueError(f"the shard {weight_map[absent[0]]!r} lacks {absent[0]!r}")
    return f"sharded {format}", pytorch.tied(found.values())


def read(source: Source) -> tuple[str, list[Stored]]:
    """The file's format and its arrays."""
    format = _identify(source)
    with reading(source.path, format):
        return _read_sharded(source) if format == _INDEX else (format, READERS[format](source))
