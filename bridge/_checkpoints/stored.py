"""Arrays in a file, known by shape and dtype and read on demand, and the limits on files."""

from __future__ import annotations

import contextlib
import dataclasses
import math
from collections.abc import Iterator

import ml_dtypes
import numpy as np

from bridge._checkpoints import rowmajor
from bridge._checkpoints.extras import NO_EXTRAS, Extras
from bridge._checkpoints.streaming import read_whole
from bridge._core.boxes import Box
from bridge._core.buffers import native_order
from bridge._core.errors import BridgeError, BridgeValueError, printable
from bridge._core.files import explaining
from bridge._core.lazy import Lazy, Origin
from bridge._core.path import Keys
from bridge._core.places import FilePath, name_of
from bridge._core.reader import Reader
from bridge._core.types import Number, Shape
from bridge._core.urls import Url

MAX_HEADER_BYTES = 100_000_000
MAX_DEPTH = 64
MAX_ENTRIES = 1_000_000
MAX_RANK = 32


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
    data: Lazy
    collection: str | None = None
    aliases: tuple[Keys, ...] = ()
    key_impl: str | None = None
    is_optimizer: bool = False
    spelling: Keys = ()  # Its keys as the file has them, with the framework's wrappers.
    extras: Extras = NO_EXTRAS

    @property
    def shape(self) -> Shape:
        return self.data.shape

    @property
    def dtype(self) -> np.dtype:
        return self.data.dtype

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize

    def read(self) -> np.ndarray:
        return read_whole(self.data)

    def holding(self, data: Lazy) -> Stored:
        return dataclasses.replace(self, data=data)

    @classmethod
    def of(
        cls,
        keys: Keys,
        value: np.ndarray | Number,
        collection: str | None = None,
        spelling: Keys = (),
    ) -> Stored:
        array = np.asarray(value)
        if array.dtype.hasobject:
            raise ValueError(f"the number at {keys} is too large")
        return cls(keys, Lazy.of(array), collection, spelling=spelling)


class Unsupported(ValueError):
    """A whole file of a kind that is not read. The message has the remedy."""


@contextlib.contextmanager
def reading(path: FilePath | Url, what: str) -> Iterator[None]:
    """Whatever goes wrong with a file's contents becomes one error that names the file."""
    with explaining("read", path):
        try:
            yield
        except (BridgeError, FileNotFoundError, PermissionError):
            raise
        except Unsupported as error:
            raise BridgeValueError(f"Cannot read {name_of(path)}: {printable(error)}.") from None
        except Exception as error:
            said = str(error) or type(error).__name__
            if isinstance(error, KeyError) and error.args and isinstance(error.args[0], str):
                said = f"it lacks the field {said}"
            cause = printable(said[:400]).rstrip(".")
            raise BridgeValueError(
                f"Cannot read {name_of(path)} as {what}: {cause}. If the file is "
                "damaged or incomplete, copy or download it again."
            ) from error


def dtype_named(name: object) -> np.dtype:
    kind = None
    if isinstance(name, str) and name.replace("_", "").isalnum():
        kind = getattr(ml_dtypes, name, None) or getattr(np, name, None)
    if (
        not (isinstance(kind, type) and issubclass(kind, np.generic))
        or np.dtype(kind).kind in "OUSmM"
        or not np.dtype(kind).itemsize
    ):
        raise ValueError(f"{name!r} is not a numeric dtype")
    return np.dtype(kind)


def checked_shape(shape: object) -> Shape:
    if not (
        isinstance(shape, list | tuple)
        and len(shape) <= MAX_RANK
        and all(type(n) is int and n >= 0 for n in shape)
        and math.prod(n or 1 for n in shape) < 2**50
    ):
        raise ValueError(f"{str(shape)[:60]} is not a shape")
    return tuple(shape)


class Source(Reader):
    """An open file of a checkpoint. Messages say "Cannot read `name` as `what`"."""

    def __init__(self, path: FilePath | Url, what: str) -> None:
        super().__init__(path)
        self.name, self.what = name_of(path), what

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

    def lazy(
        self,
        access: rowmajor.Access,
        shape: Shape,
        dtype: np.dtype,
        fortran: bool = False,
        is_sequential: bool = False,
    ) -> Lazy:
        """The array whose bytes in this file `access` reads."""
        stored = shape[::-1] if fortran else shape

        def read(box: Box) -> np.ndarray:
            with reading(self.name, self.what):
                value = rowmajor.read_box(access, stored, dtype, box, self.is_remote)
                self.check_unchanged()
            return native_order(value)

        native = dtype if dtype.isnative else dtype.newbyteorder("=")
        in_order = is_sequential or self.is_remote  # Each stretch of a remote file is a request.
        array = Lazy.reading(Origin(stored, native, read, is_sequential=in_order))
        return array.transposed(range(len(shape))[::-1]) if fortran else array

    def array(
        self,
        keys: Keys,
        offset: int,
        count: int,
        shape: object,
        dtype: np.dtype,
        fortran: bool = False,
    ) -> Stored:
        """The array that the `count` bytes at `offset` hold."""
        shape = checked_shape(shape)
        self._require(offset, count)
        if count != math.prod(shape) * dtype.itemsize:
            raise ValueError(
                f"{'.'.join(map(str, keys))} has {count:,} bytes, which is not {dtype}{list(shape)}"
            )
        return Stored(
            keys, self.lazy(rowmajor.shifted(self.read_at, offset), shape, dtype, fortran)
        )
