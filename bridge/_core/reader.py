"""An open file, local or at a URL, that gives the bytes of one version of it or an error."""

from __future__ import annotations

import io
import os
import threading
import weakref

from bridge._core.places import FilePath, place_of
from bridge._core.ranges import RemoteFile
from bridge._core.urls import Url, replaced

_MAX_READ = 2**30  # Systems refuse or shorten larger reads.
_HAS_PREADV = hasattr(os, "preadv")


class Reader:
    """A local file stays open, so it can be read even after another takes its name."""

    def __init__(self, path: FilePath | Url) -> None:
        place = place_of(path)
        self.path = place = place.pinned() if isinstance(place, Url) else place
        self._remote: RemoteFile | None = None
        raw: io.RawIOBase
        if isinstance(place, Url):
            self._version, copy = place.open()
            if copy is None:
                raw = self._remote = RemoteFile(place, self._version)
            else:
                with copy:
                    raw = io.FileIO(os.dup(copy.fileno()))
        else:
            raw = io.FileIO(place)
        self.file = io.BufferedReader(raw)
        weakref.finalize(self, self.file.close)
        if self.is_remote:
            self.size = self._version.size
        else:
            self._status = os.fstat(raw.fileno())
            self.size = self._status.st_size
        self._lock = threading.Lock()

    @property
    def is_remote(self) -> bool:
        """Whether each read is a request."""
        return self._remote is not None

    def read_at(self, offset: int, data: memoryview) -> None:
        """Fill `data`, past the file's buffer, which would read more than is asked for."""
        if self._remote is not None:
            return self._remote.read_at(offset, data)
        while data:
            if _HAS_PREADV:
                count = os.preadv(self.file.fileno(), (data[:_MAX_READ],), offset)
            else:
                with self._lock:
                    self.file.seek(offset)
                    count = self.file.readinto(data)
            if count == len(data):
                return
            if not count:
                self.check_unchanged()
                raise ValueError("it is truncated")
            offset, data = offset + count, data[count:]

    def check_unchanged(self) -> None:
        """Raises if a local file was written over in place, as `cp` and `np.savez` do."""
        if not self.is_remote:
            now = os.fstat(self.file.fileno())
            if (now.st_size, now.st_mtime_ns) != (self.size, self._status.st_mtime_ns):
                raise replaced(self.path)

    def is_current(self) -> bool:
        """Whether its path still leads to this version."""
        try:
            if isinstance(self.path, Url):
                return self.path.version() == self._version
            return os.path.samestat(self.path.stat(), self._status)
        except FileNotFoundError:
            return False
