"""safetensors, single and sharded. Read and written here, since its library does not stream."""

from __future__ import annotations

import json
import math
import re
from collections.abc import Mapping
from typing import BinaryIO

from bridge._checkpoints import metadata, nibbles, rowmajor
from bridge._checkpoints.extras import TORCH_NOTES, Extras, merged
from bridge._checkpoints.stored import (
    Source,
    Stored,
    check_count,
    checked_shape,
    dtype_named,
)
from bridge._checkpoints.streaming import Advance, fill
from bridge._core.files import parse_json
from bridge._core.lazy import Lazy
from bridge._core.path import Keys, parse_leniently
from bridge._core.places import Place, children_of
from bridge._core.types import Json, Shape

SHARD_NOTE = "bridge_shard"  # In a shard's metadata, so that a later save knows what it may remove.
_INDEX_NAME = re.compile(r"[^.].*\.index(\.\w+)?\.json", re.IGNORECASE)
_DTYPES = {
    "BOOL": "bool",
    "BF16": "bfloat16",
    "C64": "complex64",
    "F8_E4M3": "float8_e4m3fn",
    "F8_E4M3FNUZ": "float8_e4m3fnuz",
    "F8_E5M2": "float8_e5m2",
    "F8_E5M2FNUZ": "float8_e5m2fnuz",
    "F8_E8M0": "float8_e8m0fnu",
    "F4": "float4_e2m1fn",
    **{f"F{bits}": f"float{bits}" for bits in (16, 32, 64)},
    **{
        f"{c}{bits}": f"{kind}{bits}"
        for c, kind in (("I", "int"), ("U", "uint"))
        for bits in (8, 16, 32, 64)
    },
}
_CODES = {name: code for code, name in _DTYPES.items()}


def index_of(path: Place) -> Place:
    """Where the index is, if the checkpoint `path` is in shards."""
    return path.with_name(f"{path.name}.index.json")


def indexes_in(folder: Place) -> list[Place]:
    children = children_of(folder)
    return [file for file in children if not children[file] and _INDEX_NAME.fullmatch(file.name)]


def read_header(source: Source) -> Json:
    return parse_json(
        source.read(int.from_bytes(source.read(8), "little")), f"The header of {source.name}"
    )


def weight_map_of(source: Source) -> dict[str, str]:
    return dict(parse_json(source.read(source.size), source.name)["weight_map"])


def _array(source: Source, keys: Keys, offset: int, count: int, entry: Json) -> Stored:
    code, shape = entry["dtype"], checked_shape(entry["shape"])
    if code.startswith("F6_"):
        raise ValueError(f"it holds {code}, for which safetensors defines no order of bits")
    dtype = dtype_named(_DTYPES.get(code, code))
    if code != "F4":
        return source.array(keys, offset, count, shape, dtype)
    if 2 * count != math.prod(shape):
        raise ValueError(f"{count:,} bytes are not {dtype}{list(shape)}")
    pairs = source.array(keys, offset, count, (count,), dtype_named("uint8"))
    return pairs.holding(nibbles.unpacked(pairs.data, shape, dtype))


def read_named(source: Source) -> dict[str, Stored]:
    header = read_header(source)
    start, notes = source.file.tell(), header.pop("__metadata__", None)
    # Transformers takes a file with no metadata for PyTorch's, but a copy has bridge's metadata.
    notes = dict(TORCH_NOTES if notes is None else notes)
    own = notes.pop("bridge", None)
    notes.pop(SHARD_NOTE, None)
    check_count(len(header))
    records = metadata.records_in(json.loads(own)) if own else {}
    found, end = {}, 0
    names: dict[tuple[Keys, str | None], str] = {}
    extras = Extras({name: str(text) for name, text in notes.items()}, names)
    for name, entry in sorted(header.items(), key=lambda item: item[1]["data_offsets"]):
        if entry["data_offsets"][0] != end:
            raise ValueError(f"the data of {name!r} overlaps another array's or leaves a gap")
        begin, end = entry["data_offsets"]
        keys, collection = parse_leniently(name)
        item = _array(source, keys, start + begin, end - begin, entry)
        item.collection, item.spelling, item.extras = collection, keys, extras
        found[name] = item = metadata.restored(item, records.get(name))
        names[item.keys, item.collection] = name
    if start + end != source.size:
        raise ValueError(f"it has {source.size - start - end:,} bytes after its last array")
    return {name: found[name] for name in header}


def read(source: Source) -> list[Stored]:
    return list(read_named(source).values())


def by_names_in_file(items: Mapping[str, Stored]) -> dict[str, Stored]:
    """An array of a safetensors file keeps its name there, however bridge spells its path."""
    kept = {
        item.extras.names.get((item.keys, item.collection), name): item
        for name, item in items.items()
    }
    named = kept if len(kept) == len(items) else items
    return {f'"{name}"' if name == "__metadata__" else name: named[name] for name in named}


def _as_stored(item: Stored) -> tuple[str, Shape, Lazy]:
    """The dtype and shape for the header, and what the bytes are those of."""
    code = _CODES.get(item.dtype.name)
    if code == "F4" and item.shape and item.shape[-1] % 2 == 0:  # Its readers pair on that axis.
        return code, item.shape, nibbles.packed(item.data)
    if code not in (None, "F4"):
        return str(code), item.shape, item.data
    shape, dtype = metadata.disguise(item)
    return _CODES[dtype.name], shape, item.data


def write_header(
    file: BinaryIO, items: Mapping[str, Stored], marks: Mapping[str, str]
) -> list[tuple[Lazy, int]]:
    """Returns where in the file each array's bytes belong."""
    header: dict[str, object] = dict.fromkeys(items)
    starts, end = [], 0
    for name in sorted(items, key=lambda name: -items[name].dtype.itemsize):  # Each stays aligned.
        code, shape, data = _as_stored(items[name])
        starts.append((data, end))
        stop = end + math.prod(data.shape) * data.dtype.itemsize
        header[name] = {"dtype": code, "shape": shape, "data_offsets": [end, stop]}
        end = stop
    own = json.dumps(
        metadata.document({name: metadata.record_of(item) for name, item in items.items()})
    )
    notes = merged(item.extras for item in items.values()).notes
    header = {"__metadata__": {**notes, "bridge": own, **marks}, **header}
    text = json.dumps(header, separators=(",", ":")).encode()
    text += b" " * (-len(text) % 8)
    file.write(len(text).to_bytes(8, "little") + text)
    return [(data, file.tell() + start) for data, start in starts]


def write(file: BinaryIO, items: Mapping[str, Stored], advance: Advance) -> None:
    starts, access = write_header(file, items, {}), rowmajor.writing(file)
    fill([(data, rowmajor.shifted(access, at)) for data, at in starts], advance)
