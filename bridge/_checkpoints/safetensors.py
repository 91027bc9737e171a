"""safetensors, single and sharded. Read and written here, since its library does not stream."""

from __future__ import annotations

import json
import pathlib
from collections.abc import Mapping
from typing import Any, BinaryIO

from bridge._checkpoints import linear, metadata
from bridge._checkpoints.stored import Source, Stored, check_count, dtype_named, reading
from bridge._checkpoints.streaming import Advance, fill
from bridge._core.files import parse_json
from bridge._core.path import parse_leniently

_DTYPES = {
    "BOOL": "bool",
    "BF16": "bfloat16",
    "C64": "complex64",
    "F8_E4M3": "float8_e4m3fn",
    "F8_E5M2": "float8_e5m2",
    **{f"F{bits}": f"float{bits}" for bits in (16, 32, 64)},
    **{
        f"{c}{bits}": f"{kind}{bits}"
        for c, kind in (("I", "int"), ("U", "uint"))
        for bits in (8, 16, 32, 64)
    },
}
_CODES = {name: code for code, name in _DTYPES.items()}
_READ_ONLY = {
    "F8_E8M0": "float8_e8m0fnu",
    "F8_E4M3FNUZ": "float8_e4m3fnuz",
    "F8_E5M2FNUZ": "float8_e5m2fnuz",
}


def index_of(path: pathlib.Path) -> pathlib.Path:
    """Where the index is, if the checkpoint `path` is in shards."""
    return path.with_name(f"{path.name}.index.json")


def read_header(source: Source) -> Any:
    return parse_json(
        source.read(int.from_bytes(source.read(8), "little")), f"The header of {source.path}"
    )


def _read_named(source: Source) -> dict[str, Stored]:
    header = read_header(source)
    start, own = source.file.tell(), (header.pop("__metadata__", None) or {}).get("bridge")
    check_count(len(header))
    records = metadata.records_in(json.loads(own)) if own else {}
    found, end = {}, 0
    for name, entry in sorted(header.items(), key=lambda item: item[1]["data_offsets"]):
        if entry["data_offsets"][0] != end:
            raise ValueError(f"the data of {name!r} overlaps another array's or leaves a gap")
        begin, end = entry["data_offsets"]
        dtype = dtype_named({**_DTYPES, **_READ_ONLY}.get(entry["dtype"], entry["dtype"]))
        keys, collection = parse_leniently(name)
        item = source.array(keys, start + begin, end - begin, entry["shape"], dtype)
        item.collection, item.spelling = collection, keys
        found[name] = metadata.restored(item, records.get(name))
    if start + end != source.size:
        raise ValueError(f"it has {source.size - start - end:,} bytes after its last array")
    return {name: found[name] for name in header}


def read(source: Source) -> list[Stored]:
    return list(_read_named(source).values())


def read_sharded(source: Source) -> list[Stored]:
    weight_map = parse_json(source.read(source.size), str(source.path))["weight_map"]
    check_count(len(weight_map))
    folder, found = pathlib.Path(source.path).parent, {}
    for shard in dict.fromkeys(weight_map.values()):
        parts = pathlib.PureWindowsPath(shard)
        if parts.anchor or ".." in parts.parts:
            raise ValueError(f"the shard name {shard!r} leaves its folder")
        if not (folder / shard).is_file():
            raise ValueError(f"the shard {shard!r} is missing")
        with reading(folder / shard, "safetensors"):
            opened = Source(folder / shard, "safetensors")
            if opened.file.peek(24).startswith(b"version https://git-lfs"):
                raise ValueError("it is a Git LFS pointer; run `git lfs pull`")
            for name, item in _read_named(opened).items():
                if weight_map.get(name, shard) == shard:
                    found[name] = item
    if absent := [name for name in weight_map if name not in found]:
        raise ValueError(f"the shard {weight_map[absent[0]]!r} lacks {absent[0]!r}")
    return list(found.values())


def name_in_file(name: str) -> str:
    return f'"{name}"' if name == "__metadata__" else name


def write_header(
    file: BinaryIO, items: Mapping[str, Stored], notes: Mapping[str, str]
) -> dict[str, int]:
    """Returns where in the file each array's bytes belong."""
    header: dict[str, Any] = dict.fromkeys(map(name_in_file, items))
    starts, end = {}, 0
    for name in sorted(items, key=lambda name: -items[name].dtype.itemsize):  # Each stays aligned.
        item, starts[name] = items[name], end
        is_known = item.dtype.name in _CODES
        shape, dtype = (item.shape, item.dtype) if is_known else metadata.disguise(item)
        header[name_in_file(name)] = {
            "dtype": _CODES[dtype.name],
            "shape": shape,
            "data_offsets": [end, end := end + item.nbytes],
        }
    own = json.dumps(
        metadata.document({name: metadata.record_of(item) for name, item in items.items()})
    )
    header = {"__metadata__": {"bridge": own, **notes}, **header}
    text = json.dumps(header, separators=(",", ":")).encode()
    text += b" " * (-len(text) % 8)
    file.write(len(text).to_bytes(8, "little") + text)
    return {name: file.tell() + start for name, start in starts.items()}


def write(file: BinaryIO, items: Mapping[str, Stored], advance: Advance) -> None:
    starts, access = write_header(file, items, {}), linear.writing(file)
    fill([(items[name].data, linear.shifted(access, at)) for name, at in starts.items()], advance)
