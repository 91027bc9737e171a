"""The two layouts of `torch.save`. Each is a pickle, and the storages that its tensors view."""

from __future__ import annotations

import functools
import zipfile
from collections.abc import Callable, Mapping
from typing import NamedTuple

from bridge._checkpoints import rowmajor, zips
from bridge._checkpoints.opcodes import Global, StandIn, Unpickled, run
from bridge._checkpoints.pytorch.dtypes import Element, of_storage
from bridge._checkpoints.stored import Source, Unsupported

_MAGIC, _LEGACY_VERSION = 0x1950A86A20F9469CFC6C, 1001
_COUNT_BYTES = 8
# A stand-in of this kind has a `Storage` as its state.
STORAGE = Global("", "storage")


class Storage(NamedTuple):
    """`length` values in the bytes that `key` names, from the value `first` on."""

    key: str
    element: Element
    first: int
    length: int


class Contents(NamedTuple):
    """`root` is what was saved, as it was read from `pickle`."""

    root: Unpickled
    pickle: Source
    readers: Mapping[str, rowmajor.Access]
    is_big_endian: bool = False


def is_legacy(start: bytes) -> bool:
    is_binary = start[:1] == b"\x80" and _MAGIC.to_bytes(10, "little") in start[:32]
    return is_binary or start.startswith(b"L%d" % _MAGIC)


def is_archive(archive: zipfile.ZipFile) -> bool:
    names = {name.partition("/")[2] for name in archive.namelist()}
    return not names.isdisjoint({"data.pkl", "archive_format", ".data/version"})


class _References:
    """Resolves a pickle's references to storages, and notes what each must hold."""

    def __init__(self) -> None:
        self.wholes: dict[str, Storage] = {}

    def __call__(self, reference: Unpickled) -> Unpickled:
        if reference[0] == "module":  # A class, with its source code.
            return reference[1]
        word, kind, key, _, length, *view = reference
        if word != "storage" or type(key) is not str or type(length) is not int or length < 0:
            raise ValueError("it refers to something that is not a storage")
        storage = Storage(key, of_storage(kind), 0, length)
        if _size_of(self.wholes.setdefault(key, storage)) != _size_of(storage):
            raise ValueError(f"it gives the storage {key} two sizes")
        if view and view[0] is not None:  # Before PyTorch 0.4, a storage could be part of another.
            _, first, count = view[0]
            if not 0 <= first <= first + count <= length:
                raise ValueError(f"a part of the storage {key} lies outside it")
            storage = storage._replace(first=first, length=count)
        return StandIn(STORAGE, (), storage)


def _size_of(storage: Storage) -> int:
    return storage.length * storage.element.bits.itemsize


def _on_first_use(make: Callable[[], rowmajor.Access]) -> rowmajor.Access:
    """Each storage has a header of its own, which at a URL would be a request for each."""
    made = functools.cache(make)
    return lambda offset, data: made()(offset, data)


def _check_plain(archive: zipfile.ZipFile, names: Mapping[str, zipfile.ZipInfo]) -> None:
    """Refuse PyTorch's other archives, each of which would pass for a part of itself."""
    if min(info.header_offset for info in archive.infolist()):
        raise Unsupported(
            "it is several archives in a row, as torch.distributed.checkpoint writes. Convert its "
            "folder with torch.distributed.checkpoint.format_utils.dcp_to_torch_save"
        )
    for mark, what, loader in (
        ("constants.pkl", "a TorchScript program", "torch.jit.load(path)"),
        ("archive_format", "a program from torch.export", "torch.export.load(path).module()"),
        (".data/version", "a torch.package", "the model in it"),
    ):
        if mark in names and (mark == "constants.pkl" or "data.pkl" not in names):
            raise Unsupported(
                f"it is {what}, not a checkpoint. In PyTorch, torch.save the state_dict() of "
                f"{loader}"
            )


def _read_archive(source: Source) -> Contents:
    archive = zips.archive_in(source)
    mains = [name for name in archive.namelist() if name.partition("/")[2] == "data.pkl"]
    if len(mains) > 1:
        raise Unsupported("it holds several checkpoints; unpack it first")
    folder = (mains or archive.namelist())[0].partition("/")[0] + "/"
    names = {
        info.filename.removeprefix(folder): info
        for info in archive.infolist()
        if info.filename.startswith(folder)
    }
    _check_plain(archive, names)
    order = b"little"
    if "byteorder" in names:
        order = zips.extracted(source, archive, names["byteorder"]).readline()
    if order not in (b"little", b"big"):
        raise ValueError("its byte order is neither little nor big")
    pickle, references = zips.extracted(source, archive, names["data.pkl"]), _References()
    root, readers = run(pickle, references), {}
    for key, storage in references.wholes.items():
        if (info := names.get(f"data/{key}")) is None:
            raise ValueError(f"the storage {key} is missing")
        if info.file_size != _size_of(storage):
            raise ValueError(
                f"the storage {key} has {info.file_size:,} bytes, not {_size_of(storage):,}"
            )
        readers[key] = _on_first_use(
            functools.partial(zips.member_reader, source, archive, info, 0)
        )
    return Contents(root, pickle, readers, order == b"big")


def _counted(source: Source, start: int, storage: Storage) -> rowmajor.Access:
    source.read_at(start, memoryview(count := bytearray(_COUNT_BYTES)))
    if int.from_bytes(count, "little") != storage.length:
        raise ValueError(f"the storage {storage.key} is not of the size that its tensors expect")
    return rowmajor.shifted(source.read_at, start + _COUNT_BYTES)


def _read_legacy(source: Source) -> Contents:
    """Five pickles, and then the storages, which are little-endian on any machine."""
    if (run(source), run(source)) != (_MAGIC, _LEGACY_VERSION):
        raise ValueError("it is of an unknown version of PyTorch's format")
    run(source)  # The machine that wrote it.
    root = run(source, references := _References())
    keys, readers = run(source), {}
    if sorted(keys) != sorted(references.wholes):
        raise ValueError("its storages are not those that its tensors view")
    for storage in (references.wholes[key] for key in keys):
        start = source.skip(_COUNT_BYTES + _size_of(storage))
        readers[storage.key] = _on_first_use(functools.partial(_counted, source, start, storage))
    if left := source.size - source.file.tell():
        raise ValueError(f"it has {left:,} bytes after its last storage")
    return Contents(root, source, readers)


def contents_of(source: Source) -> Contents:
    return _read_archive(source) if source.file.peek(2)[:2] == b"PK" else _read_legacy(source)
