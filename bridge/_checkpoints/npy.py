"""Files made of `.npy` records: npz archives, and Equinox's `.eqx`."""

from __future__ import annotations

import json
import math
import re
import shutil
import tempfile
import warnings
import zipfile
from collections.abc import Iterable
from typing import Any, BinaryIO

import numpy as np

from bridge._checkpoints import metadata, pickles
from bridge._checkpoints.stored import (
    CHUNK_BYTES,
    Index,
    Source,
    Stored,
    aligned_empty,
    bytes_of,
    check_count,
    check_inflation,
    checked_shape,
    dtype_named,
    native_order,
    reading,
)
from bridge._core.path import Keys, parse_leniently, split_name

MAGIC = b"\x93NUMPY"


def _header(file: Any) -> tuple[tuple[int, ...], bool, np.dtype[Any]]:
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


def _write_record(file: Any, array: np.ndarray) -> None:
    is_numpy = array.dtype.type.__module__ == "numpy"
    descr = array.dtype.str if is_numpy else f"|V{array.dtype.itemsize}"
    np.lib.format.write_array_header_1_0(
        file, {"descr": descr, "fortran_order": False, "shape": array.shape}
    )
    data = bytes_of(array)
    for start in range(0, len(data), CHUNK_BYTES):
        file.write(data[start : start + CHUNK_BYTES])


def read_eqx(source: Source) -> list[Stored]:
    if not source.file.peek(6).startswith(MAGIC):
        json.loads(source.readline())  # Hyperparameters, by Equinox's convention.
    found: list[Stored] = []
    while source.file.tell() < source.size:
        check_count(len(found))
        shape, fortran, dtype = _header(source)
        if dtype.hasobject:
            raise ValueError(f"record {len(found)} is a pickled object, not an array")
        count = math.prod(shape) * dtype.itemsize
        found.append(source.array((len(found),), source.skip(count), count, shape, dtype, fortran))
    return found


def write_eqx(file: BinaryIO, records: Iterable[Stored]) -> None:
    for item in records:
        _write_record(file, item.read(None))


def _keys(name: str) -> Keys:
    if re.search(
        r"[/:]", name
    ):  # AlphaFold's a/b//w, GraphCast's params:a/b:w, big_vision's a/b/w.
        return split_name(name, r"[/:]+")
    return parse_leniently(name)[0]


def _unpickled(member: Any, keys: Keys, source: Source) -> list[Stored]:
    with tempfile.NamedTemporaryFile() as copy:
        shutil.copyfileobj(member, copy)
        copy.flush()
        inner = Source(copy.name, "a pickle in an npz")
    inner.path = source.path
    return pickles.read(inner, () if keys == ("arr_0",) else keys, required=False)


def _member(archive: zipfile.ZipFile, info: zipfile.ZipInfo, source: Source) -> list[Stored]:
    keys = _keys(info.filename.removesuffix(".npy"))
    with archive.open(info) as member:
        shape, fortran, dtype = _header(member)
        if dtype.hasobject:
            return _unpickled(member, keys, source)
        start = member.tell()
    if start + math.prod(shape) * dtype.itemsize != info.file_size:
        raise ValueError(
            f"{info.filename} has {info.file_size - start:,} bytes, which is not "
            f"{dtype}{list(shape)}"
        )

    def read(index: Index) -> np.ndarray:
        with reading(source.path, source.what), archive.open(info) as member:
            array = aligned_empty(shape[::-1] if fortran else shape, dtype)
            member.read(start)
            data = bytes_of(array)
            for at in range(0, len(data), CHUNK_BYTES):
                data[at : at + CHUNK_BYTES] = member.read(CHUNK_BYTES)
        return native_order((array.T if fortran else array)[index or ...])

    return [Stored(keys, shape, dtype if dtype.isnative else dtype.newbyteorder("="), read)]


def read_npz(source: Source) -> list[Stored]:
    archive = zipfile.ZipFile(source.file)
    members = [info for info in archive.infolist() if not info.is_dir()]
    if any(info.filename.endswith("data.pkl") for info in members):
        raise ValueError(pickles.TORCH)
    check_count(len(members))
    check_inflation(sum(info.file_size for info in members), source.size)
    is_ours = archive.comment.startswith(b'{"version"')
    if is_ours:
        metadata.records_in(json.loads(archive.comment))
    found = []
    for info in members:
        if info.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED):
            raise ValueError(f"{info.filename} is compressed in a way that NumPy does not use")
        record = json.loads(info.comment) if is_ours else None
        found += [metadata.restored(item, record) for item in _member(archive, info, source)]
    return found


def write_npz(file: BinaryIO, items: dict[str, Stored]) -> None:
    with zipfile.ZipFile(file, "w") as archive:
        # In comments, so that np.load lists the arrays and nothing else.
        archive.comment = json.dumps(metadata.document({})).encode()
        for name, item in items.items():
            info = zipfile.ZipInfo(f"{name}.npy")
            record = metadata.record_of(item) if item.dtype.kind not in "US" else None
            info.comment = json.dumps(record).encode()
            with archive.open(info, "w", force_zip64=True) as member:
                _write_record(member, item.read(None))
