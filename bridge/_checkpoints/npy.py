"""Files made of `.npy` records: npz archives, and Equinox's `.eqx`."""

from __future__ import annotations

import dataclasses
import io
import json
import math
import re
import warnings
import zipfile
from collections.abc import Mapping
from typing import IO, BinaryIO, cast

import numpy as np

from bridge._checkpoints import metadata, pickles, rowmajor, zips
from bridge._checkpoints.extras import NO_EXTRAS
from bridge._checkpoints.stored import (
    Source,
    Stored,
    check_count,
    checked_shape,
    dtype_named,
)
from bridge._checkpoints.streaming import Advance, fill
from bridge._core.errors import BridgeWarning
from bridge._core.path import Keys, parse_leniently, split_name
from bridge._core.types import Shape

MAGIC = b"\x93NUMPY"
_MAX_PADDING = 4096


def _header(source: IO[bytes] | Source) -> tuple[Shape, bool, np.dtype]:
    file = cast(IO[bytes], source)  # NumPy only ever calls its `read(count)`.
    version = np.lib.format.read_magic(file)
    if version not in ((1, 0), (2, 0)):
        raise ValueError(f"it holds a record of .npy version {version}, which bridge does not read")
    parse = (
        np.lib.format.read_array_header_1_0
        if version == (1, 0)
        else np.lib.format.read_array_header_2_0
    )
    with warnings.catch_warnings(action="ignore"):
        shape, fortran, dtype = parse(file)
    if dtype.names or dtype.subdtype or not dtype.itemsize:
        raise ValueError(f"it holds records of the dtype {dtype}, which are not weights")
    return (
        checked_shape(shape),
        fortran,
        dtype_named("bfloat16") if dtype == np.dtype("V2") else dtype,
    )


def _header_for(item: Stored) -> bytes:
    is_numpy = item.dtype.type.__module__ == "numpy"
    descr = item.dtype.str if is_numpy else f"|V{item.dtype.itemsize}"
    np.lib.format.write_array_header_1_0(
        buffer := io.BytesIO(), {"descr": descr, "fortran_order": False, "shape": item.shape}
    )
    return buffer.getvalue()


def _is_at_end(source: Source) -> bool:
    """Whether only white space is left, as after an editor or `print`."""
    left = source.size - source.file.tell()
    if left > _MAX_PADDING:
        return False
    rest = source.read(left)
    source.file.seek(source.size - left)
    return not rest.strip()


def read_eqx(source: Source) -> list[Stored]:
    if source.file.peek(6)[:6] not in (MAGIC, b""):  # A model may have no leaves.
        json.loads(source.readline())  # Hyperparameters, by Equinox's convention.
    found: list[Stored] = []
    while not _is_at_end(source):
        check_count(len(found))
        shape, fortran, dtype = _header(source)
        if dtype.hasobject:
            raise ValueError(f"record {len(found)} is a pickled object, not an array")
        count = math.prod(shape) * dtype.itemsize
        found.append(source.array((len(found),), source.skip(count), count, shape, dtype, fortran))
    return found


def write_eqx(file: BinaryIO, items: Mapping[str, Stored], advance: Advance) -> None:
    gaps = []
    for item in items.values():
        file.write(_header_for(item))
        gaps.append((item.data, rowmajor.reserve(file, item.nbytes)))
    fill(gaps, advance)


def _keys(name: str) -> Keys:
    # AlphaFold's a/b//w, GraphCast's params:a/b:w, big_vision's a/b/w.
    if re.search(r"[/:]", name):
        return split_name(name, r"[/:]+")
    return parse_leniently(name)[0]


def _member(archive: zipfile.ZipFile, info: zipfile.ZipInfo, source: Source) -> list[Stored]:
    keys = _keys(info.filename.removesuffix(".npy"))
    with archive.open(info) as member:
        shape, fortran, dtype = _header(member)
        start = member.tell()
    if dtype.hasobject:
        inner = zips.extracted(source, archive, info, start)
        return pickles.read(inner, () if keys == ("arr_0",) else keys, required=False)
    if start + math.prod(shape) * dtype.itemsize != info.file_size:
        raise ValueError(
            f"{info.filename} has {info.file_size - start:,} bytes, which is not "
            f"{dtype}{list(shape)}"
        )
    access = zips.member_reader(source, archive, info, start)
    return [Stored(keys, source.lazy(access, shape, dtype, fortran, is_sequential=True))]


def read_npz(source: Source) -> list[Stored]:
    archive = zips.archive_in(source)
    members = [info for info in archive.infolist() if not info.is_dir()]
    is_ours = archive.comment.startswith(b'{"version"')
    extras = NO_EXTRAS
    if is_ours:
        metadata.records_in(document := json.loads(archive.comment))
        extras = metadata.extras_in(document)
    found = []
    for info in members:
        record = json.loads(info.comment) if is_ours else None
        found += [metadata.restored(item, record) for item in _member(archive, info, source)]
    return [dataclasses.replace(item, extras=extras) for item in found]


def write_npz(file: BinaryIO, items: Mapping[str, Stored], advance: Advance) -> None:
    members, gaps = [], []
    for name, item in items.items():
        # In comments, so that np.load lists the arrays and nothing else.
        record = json.dumps(metadata.record_of(item) if item.dtype.kind not in "US" else None)
        members.append(zips.NewMember(file, f"{name}.npy", record, _header_for(item), item.nbytes))
        gaps.append((item.data, members[-1].write))
    end = file.tell()
    fill(gaps, advance)
    comment = json.dumps(metadata.document({}, items.values()))
    if len(comment) > zips.MAX_COMMENT_BYTES:
        warnings.warn(
            "The source's metadata is too long for npz, and is left out.",
            BridgeWarning,
            stacklevel=2,
        )
        comment = json.dumps(metadata.document({}))
    zips.finish(file, members, end, comment)
