"""Arrays in a file, known by shape and dtype and read on demand, and the limits on files."""

from __future__ import annotations

import contextlib
import dataclasses
import math
import os
import threading
import weakref
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import ml_dtypes
import numpy as np

from bridge._core.errors import BridgeError, BridgeValueError, printable
from bridge._core.files import FilePath, explaining
from bridge._core.path import Keys

MAX_HEADER_BYTES = 100_000_000
MAX_DEPTH = 64
MAX_ENTRIES = 1_000_000
MAX_RANK = 32
CHUNK_BYTES = 8 * 2**20

Index = tuple[slice, ...] | None


def check_inflation(inflated: int, stored: int) -> None:
    if inflated > (limit := 256 * 2**20 + 100 * stored):
        raise ValueError(f"it would inflate to {inflated:,} bytes, over the limit of {limit:,}")


def check_count(count: int) -> None:
    if count > MAX_ENTRIES:
        raise ValueError(f"it has over {MAX_ENTRIES:,} entries, the limit")


def check_depth(depth: int) -> None:
    if depth > MAX_DEPTH:
        raise ValueError(f"it is nested over {MAX_DEPTH} deep, the limit, or holds itself")


@dataclasses.dataclass(eq=False)
class Stored:
    """One array of a checkpoint. Typed keys are stored as their data, with `key_impl`."""

    keys: Keys
    shape: tuple[int, ...]
    dtype: np.dtype[Any]
    read: Callable[[Index], np.ndarray]
    collection: str | None = None
    aliases: tuple[Keys, ...] = ()
    key_impl: str | None = None
    is_optimizer: bool = False
    spelling: Keys = ()  # Its keys as the file has them, with the framework's wrappers.

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize

    @classmethod
    def of(cls, keys: Keys, value: Any, **facts: Any) -> Stored:
        array = np.asarray(value)
        if array.dtype.hasobject:
            raise ValueError(f"the number at {keys} is too large")
        return cls(
            keys, array.shape, array.dtype, lambda index: np.array(array[index or ...]), **facts
        )


@contextlib.contextmanager
def reading(path: FilePath, what: str) -> Iterator[None]:
    """Whatever goes wrong with a file's contents becomes one error that names the file."""
    with explaining("read", path):
        try:
            yield
        except (BridgeError, FileNotFoundError, PermissionError):
            raise
        except Exception as error:
            cause = printable(str(error)[:400] or type(error).__name__).rstrip(".")
            raise BridgeValueError(
                f"Cannot read {printable(os.fspath(path))} as {what}: {cause}. If the file is "
                "damaged or incomplete, copy or download it again."
            ) from error


def dtype_named(name: Any) -> np.dtype[Any]:
    is_name = isinstance(name, str) and name.replace("_", "").isalnum()
    kind = getattr(ml_dtypes, name, None) or getattr(np, name, None) if is_name else None
    if (
        not (isinstance(kind, type) and issubclass(kind, np.generic))
        or np.dtype(kind).kind in "OUSmM"
        or not np.dtype(kind).itemsize
    ):
        raise ValueError(f"{name!r} is not a numeric dtype")
    return np.dtype(kind)


def checked_shape(shape: Any) -> tuple[int, ...]:
    sizes_fit = (
        isinstance(shape, list | tuple)
        and len(shape) <= MAX_RANK
        and all(type(n) is int and n >= 0 for n in shape)
    )
    if not sizes_fit or math.prod(n or 1 for n in shape) >= 2**50:
        raise ValueError(f"{str(shape)[:60]} is not a shape")
    return tuple(shape)


def aligned_empty(shape: Sequence[int], dtype: np.dtype[Any]) -> np.ndarray:
    """Aligned so that JAX can use the memory as it is on CPU, without a second copy."""
    size = math.prod(shape) * dtype.itemsize
    raw = np.empty(size + 64, np.uint8)
    start = -raw.ctypes.data % 64
    return raw[start : start + size].view(dtype).reshape(shape)


def bytes_of(array: np.ndarray) -> Any:
    return np.ascontiguousarray(array).reshape(-1).view(np.uint8).data


def native_order(array: np.ndarray) -> np.ndarray:
    return array if array.dtype.isnative else array.astype(array.dtype.newbyteorder("="))


class Source:
    """An open file. It stays open, so its arrays can be read even after it is replaced."""

    def __init__(self, path: FilePath, what: str) -> None:
        self.path, self.what = path, what
        self.file = open(path, "rb")  # noqa: SIM115
        self.size = os.fstat(self.file.fileno()).st_size
        self._lock = threading.Lock()
        weakref.finalize(self, self.file.close)

    def _require(self, offset: int, count: int) -> None:
        if not 0 <= count <= self.size - offset:
            raise ValueError(
                f"it is truncated: {count:,} bytes are claimed at byte {offset:,}, but it has "
                f"{self.size:,}"
            )

    def read(self, count: int) -> bytes:
        self._require(self.file.tell(), count)
        if count > MAX_HEADER_BYTES:
            raise ValueError(
                f"a header of {count:,} bytes is over the limit of {MAX_HEADER_BYTES:,}"
            )
        return self.file.read(count)

    def readline(self) -> bytes:
        return self.file.readline(2**20)

    def skip(self, count: int) -> int:
        """Pass over `count` bytes, and return where they start."""
        self._require(start := self.file.tell(), count)
        self.file.seek(start + count)
        return start

    def fill(self, offset: int, array: np.ndarray) -> np.ndarray:
        with reading(self.path, self.what), self._lock:
            self.file.seek(offset)
            if self.file.readinto(bytes_of(array)) != array.nbytes:
                raise ValueError("it is truncated")
        return array

    def array(
        self,
        keys: Keys,
        offset: int,
        count: int,
        shape: Any,
        dtype: np.dtype[Any],
        fortran: bool = False,
    ) -> Stored:
        """The array that the `count` bytes at `offset` hold."""
        shape = checked_shape(shape)
        self._require(offset, count)
        if count != math.prod(shape) * dtype.itemsize:
            raise ValueError(
                f"{'.'.join(map(str, keys))} has {count:,} bytes, which is not {dtype}{list(shape)}"
            )

        def read(index: Index) -> np.ndarray:
            if fortran:
                return native_order(
                    self.fill(offset, aligned_empty(shape[::-1], dtype)).T[index or ...]
                )
            return native_order(self._part(offset, shape, dtype, index or ()))

        return Stored(keys, shape, dtype.newbyteorder("=") if not dtype.isnative else dtype, read)

    def _part(
        self, offset: int, shape: tuple[int, ...], dtype: np.dtype[Any], index: tuple[slice, ...]
    ) -> np.ndarray:
        spans = [range(size)[part] for size, part in zip(shape, index, strict=False)]
        if all(len(span) == size for span, size in zip(spans, shape, strict=False)):
            return self.fill(offset, aligned_empty(shape, dtype))
        result = aligned_empty([*map(len, spans), *shape[len(spans) :]], dtype)
        row = math.prod(shape[1:]) * dtype.itemsize
        if result.shape[1:] == shape[1:]:
            return self.fill(offset + spans[0].start * row, result)
        if row > 4096:  # Long rows are read one by one, so that other slices are never touched.
            for i, position in enumerate(spans[0]):
                result[i] = self._part(offset + position * row, shape[1:], dtype, index[1:])
            return result
        step = CHUNK_BYTES // row
        for i in range(0, len(result), step):
            rows = np.empty((len(result[i : i + step]), *shape[1:]), dtype)
            result[i : i + step] = self.fill(offset + spans[0][i] * row, rows)[
                (slice(None), *index[1:])
            ]
        return result
