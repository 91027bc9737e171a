"""Members of a zip archive, read and written at any offset, with their checksums."""

from __future__ import annotations

import struct
import tempfile
import threading
import zipfile
import zlib
from collections.abc import Sequence
from typing import IO, BinaryIO

from bridge._checkpoints import rowmajor
from bridge._checkpoints.stored import Source, check_count, check_inflation

MAX_COMMENT_BYTES = 2**16 - 1


class _Checksum:
    """The CRC of a member's `head` and of as much of its data as has come in order."""

    def __init__(self, head: bytes) -> None:
        self._first = self.value = zlib.crc32(head)
        self.done = 0

    def update(self, offset: int, data: bytes | memoryview) -> None:
        if offset == 0:
            self.value, self.done = self._first, 0
        if offset == self.done:
            self.value, self.done = zlib.crc32(data, self.value), self.done + len(data)


def archive_in(source: Source) -> zipfile.ZipFile:
    # zipfile would report a failure to fetch the archive's end as "not a zip file".
    source.read_at(source.size - (last := min(source.size, 22)), memoryview(bytearray(last)))
    try:
        archive = zipfile.ZipFile(source.file)
    except zipfile.BadZipFile as error:
        raise ValueError(f"it starts as a zip archive, but is truncated ({error})") from None
    members = archive.infolist()
    check_count(len(members))
    check_inflation(sum(info.file_size for info in members), source.size)
    for info in members:
        if info.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED):
            raise ValueError(f"{info.filename} is compressed with something other than deflate")
    return archive


def extracted(
    source: Source, archive: zipfile.ZipFile, info: zipfile.ZipInfo, start: int = 0
) -> Source:
    """A member from byte `start` on, as a temporary file."""
    read, size = member_reader(source, archive, info, start), info.file_size - start
    with tempfile.NamedTemporaryFile() as copy:
        for at in range(0, size, rowmajor.BLOCK_BYTES):
            read(at, memoryview(block := bytearray(min(rowmajor.BLOCK_BYTES, size - at))))
            copy.write(block)
        copy.flush()
        inner = Source(copy.name, source.what)
    inner.name = source.name
    return inner


def member_reader(
    source: Source, archive: zipfile.ZipFile, info: zipfile.ZipInfo, start: int
) -> rowmajor.Access:
    """Reads a member from byte `start` on. Read to its end in order, its checksum is checked."""
    if info.compress_type == zipfile.ZIP_STORED:
        return _plain_reader(source, info, start)
    lock = threading.Lock()
    member: IO[bytes] | None = None

    def read(offset: int, data: memoryview) -> None:
        nonlocal member
        with lock:
            member = member or archive.open(info)
            member.seek(start + offset)  # Going back inflates it from its start again.
            for at in range(0, len(data), 2**20):
                data[at : at + 2**20] = member.read(min(2**20, len(data) - at))
            if member.tell() == info.file_size:
                member = None

    return read


def _plain_reader(source: Source, info: zipfile.ZipInfo, start: int) -> rowmajor.Access:
    def bytes_at(offset: int, count: int) -> bytes:
        source.read_at(offset, memoryview(buffer := bytearray(count)))
        return bytes(buffer)

    # A local header is 30 bytes, which end with the sizes of the name and the extra field after it.
    first = (
        info.header_offset + 30 + sum(struct.unpack("<HH", bytes_at(info.header_offset + 26, 4)))
    )
    if first + info.file_size > source.size:
        raise ValueError(f"it is truncated within {info.filename}")
    checksum, lock = _Checksum(bytes_at(first, start)), threading.Lock()

    def read(offset: int, data: memoryview) -> None:
        source.read_at(first + start + offset, data)
        with lock:
            checksum.update(offset, data)
            # PyTorch can be told to leave the checksums out, and then writes zeros.
            if start + checksum.done == info.file_size and info.CRC not in (0, checksum.value):
                raise ValueError(f"the checksum of {info.filename} is wrong")

    return read


class NewMember:
    """A member that is `head` and then `size` bytes, which `write` takes in any order."""

    def __init__(self, file: BinaryIO, name: str, comment: str, head: bytes, size: int) -> None:
        self.info = info = zipfile.ZipInfo(name)
        info.comment, info.external_attr = comment.encode(), 0o600 << 16
        info.header_offset, info.CRC = file.tell(), 0
        info.file_size = info.compress_size = len(head) + size
        file.write(info.FileHeader(zip64=True) + head)
        self._file, self._start, self._size = file, file.tell(), size
        self._checksum, self._write = _Checksum(head), rowmajor.reserve(file, size)

    def write(self, offset: int, data: memoryview) -> None:
        self._write(offset, data)
        self._checksum.update(offset, data)

    def seal(self) -> None:
        """Write the checksum, reading back whatever came out of order."""
        self._file.seek(self._start + self._checksum.done)
        for offset in range(self._checksum.done, self._size, rowmajor.BLOCK_BYTES):
            data = self._file.read(min(rowmajor.BLOCK_BYTES, self._size - offset))
            self._checksum.update(offset, data)
        self.info.CRC = self._checksum.value
        self._file.seek(self.info.header_offset)
        self._file.write(self.info.FileHeader(zip64=True))


def finish(file: BinaryIO, members: Sequence[NewMember], end: int, comment: str) -> None:
    """Make an archive of `members`, the last of which stops at byte `end`."""
    for member in members:
        member.seal()
    file.seek(end)
    with zipfile.ZipFile(file, "w") as archive:  # It has only the directory left to write.
        archive.comment = comment.encode()
        archive.filelist.extend(member.info for member in members)
