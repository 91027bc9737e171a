"""Reading a staged checkpoint back, before it takes the place of the old one."""

from __future__ import annotations

import dataclasses
import pathlib
import zlib
from collections.abc import Mapping

import numpy as np

from bridge._checkpoints.formats import READERS
from bridge._checkpoints.stored import Source, Stored, reading
from bridge._checkpoints.streaming import assembled
from bridge._core.boxes import Box
from bridge._core.buffers import bytes_of, contiguous
from bridge._core.errors import BridgeOSError, BridgeValueError, printable
from bridge._core.lazy import Lazy, Region
from bridge._core.path import write
from bridge._core.places import Place, name_of


class Checksums:
    """Notes a checksum of each part of `items` as a writer takes it."""

    def __init__(self, items: Mapping[str, Stored]) -> None:
        self._sums: dict[str, dict[Box, int]] = {name: {} for name in items}
        self.items = {name: self._watched(name, item) for name, item in items.items()}

    def _watched(self, name: str, item: Stored) -> Stored:
        def region(box: Box) -> Region:
            def note(value: np.ndarray) -> np.ndarray:
                value = contiguous(value)
                self._sums[name][box] = zlib.crc32(bytes_of(value))
                return value

            return item.data.region(box).then(note)

        return dataclasses.replace(item, data=Lazy(item.shape, item.dtype, region))

    def check(self, staged: pathlib.Path, format: str, names: list[str], final: Place) -> None:
        """Raises unless `staged` holds the arrays with `names`, bit for bit."""
        try:
            with reading("the new copy", format):
                source = Source(staged, format)
                source.name = "the new copy"
                self._compare(READERS[format](source), format, names)
        except BridgeValueError as error:
            cause = printable(error.__cause__ or error).rstrip(".")
            raise BridgeOSError(
                f"Cannot write {name_of(final)}: what was written did not read back ({cause}), so "
                "nothing was replaced. Try another format, or another disk."
            ) from error

    def _compare(self, found: list[Stored], format: str, names: list[str]) -> None:
        if len(found) != len(names):
            raise ValueError(f"it has {len(found)} arrays of {len(names)}")
        if format == "msgpack":  # Nesting has changed their order.
            names = sorted(names, key=lambda name: _identity(self.items[name]))
            found = sorted(found, key=_identity)
        for name, copy in zip(names, found, strict=True):
            item = self.items[name]
            # An .eqx file has only the size of a dtype that is not NumPy's own.
            is_alike = copy.dtype == item.dtype or format == "eqx"
            if copy.shape != item.shape or not is_alike:
                raise ValueError(f"{name} is {copy.dtype}{list(copy.shape)}")
            for box, checksum in self._sums[name].items():
                _, value = next(assembled([(copy.data, box)]))
                if zlib.crc32(bytes_of(value)) != checksum:
                    raise ValueError(f"{name} has other values")


def _identity(item: Stored) -> tuple[str, str]:
    return write(item.keys), item.collection or ""
