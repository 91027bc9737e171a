"""One version of a file at a URL, read by ranges."""

from __future__ import annotations

import concurrent.futures
import io
import os
import threading
from collections import OrderedDict
from typing import TYPE_CHECKING

from bridge._core.errors import BridgeOSError, printable
from bridge._core.urls import Url, Version

if TYPE_CHECKING:
    from _typeshed import WriteableBuffer

# Short reads fetch whole blocks and keep them, so that headers and small arrays share requests.
_BLOCK, _MAX_BLOCKS = 2**15, 512
# A long read is fetched in parts, several at a time.
_PART, _THREADS = 2**24, 4


class RemoteFile(io.RawIOBase):
    """It gives the bytes of `version`, or raises. `read_at` may be called from any thread."""

    def __init__(self, url: Url, version: Version) -> None:
        self._url, self._version, self._position = url, version, 0
        self._blocks: OrderedDict[int, bytearray] = OrderedDict()
        self._lock = threading.Lock()

    def _fetch(self, offset: int, data: memoryview) -> None:
        def fill(at: int) -> None:
            part = data[at : at + _PART]
            sent = self._url.fetch(offset + at, offset + at + len(part), self._version)
            if len(sent) != len(part):
                raise BridgeOSError(
                    f"Cannot read {printable(self._url)}: {len(sent):,} bytes came where "
                    f"{len(part):,} were asked for. Check the connection and try again."
                )
            part[:] = sent

        try:
            if len(data) <= _PART:
                fill(0)
            else:
                with concurrent.futures.ThreadPoolExecutor(_THREADS) as pool:
                    list(pool.map(fill, range(0, len(data), _PART)))
        except BridgeOSError:
            self._url.confirm(self._version)  # A range also fails if the new file is shorter.
            raise
        self._url.confirm(self._version)

    def _block(self, number: int) -> bytearray:
        with self._lock:
            if number not in self._blocks:
                block = bytearray(min(_BLOCK, self._version.size - number * _BLOCK))
                self._fetch(number * _BLOCK, memoryview(block))
                self._blocks[number] = block
                if len(self._blocks) > _MAX_BLOCKS:
                    self._blocks.popitem(last=False)
            return self._blocks[number]

    def read_at(self, offset: int, data: memoryview) -> None:
        if offset + len(data) > self._version.size:
            raise ValueError("it is truncated")
        if len(data) > _BLOCK:
            return self._fetch(offset, data)
        while data:
            number, start = divmod(offset, _BLOCK)
            part = self._block(number)[start : start + len(data)]
            data[: len(part)] = part
            offset, data = offset + len(part), data[len(part) :]

    def readinto(self, buffer: WriteableBuffer) -> int:
        data = memoryview(buffer).cast("B")[: max(0, self._version.size - self._position)]
        if data:
            self.read_at(self._position, data)
        self._position += len(data)
        return len(data)

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        starts = {os.SEEK_SET: 0, os.SEEK_CUR: self._position, os.SEEK_END: self._version.size}
        if starts[whence] + offset < 0:
            raise OSError("a position before the start of the file")
        self._position = starts[whence] + offset
        return self._position

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True
