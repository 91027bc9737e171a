"""Whole files, local or at a URL. The old one stays whole until the new one is on disk."""

from __future__ import annotations

import codecs
import contextlib
import errno
import json
import os
import pathlib
import shutil
import tempfile
from collections.abc import Iterator

from bridge._core.errors import (
    BridgeError,
    BridgeFileNotFoundError,
    BridgeOSError,
    BridgeValueError,
    printable,
)
from bridge._core.places import FilePath, Place, name_of, place_of
from bridge._core.reader import Reader
from bridge._core.types import Json
from bridge._core.urls import Url, hidden_name

# How a system says that it cannot force this kind of file to disk, rather than that it failed to.
_CANNOT_SYNC = (errno.EINVAL, errno.ENOTSUP, errno.ENOSYS, errno.EBADF, errno.EACCES)


@contextlib.contextmanager
def explaining(action: str, path: FilePath | Url) -> Iterator[None]:
    """Report the operating system's errors as bridge's own, with the file's name."""
    try:
        yield
    except BridgeError:
        raise
    except OSError as error:
        kind = BridgeFileNotFoundError if isinstance(error, FileNotFoundError) else BridgeOSError
        wrapped = kind(f"Cannot {action} {name_of(path)}: {error.strerror or error}.")
        wrapped.errno = error.errno
        raise wrapped from error


def exists(path: FilePath | Url) -> bool:
    """Whether there is a file, a folder or a link. An error if a server does not say."""
    place = place_of(path)
    return place.exists() if isinstance(place, Url) else os.path.lexists(place)


def read_bytes(path: FilePath | Url, limit: int) -> bytes:
    """All of a file. One of over `limit` bytes is refused."""
    with explaining("read", path):
        reader = Reader(path)
        # A pipe has no size, and is read to its end.
        data = b"" if reader.size > limit else reader.file.read(reader.size or limit + 1)
    if max(reader.size, len(data)) > limit:
        raise BridgeValueError(
            f"Cannot read {name_of(path)}: it is over the limit of {limit:,} bytes. Check that it "
            "is the file that you meant."
        )
    return data


def force_to_disk(path: pathlib.Path) -> None:
    """Wait until the content of a file, or the names in a folder, would survive a power cut."""
    try:
        descriptor = os.open(path, os.O_RDWR if os.name == "nt" else os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)
    except OSError as error:
        if error.errno not in _CANNOT_SYNC:
            raise


@contextlib.contextmanager
def staging_beside(final: Place) -> Iterator[pathlib.Path]:
    """The local folder to write in: that of `final`, or a temporary one if `final` is a URL."""
    if isinstance(final, Url):
        final.check_writable()
        with tempfile.TemporaryDirectory(prefix="bridge-") as temporary:
            yield pathlib.Path(temporary)
        return
    made = [folder for folder in final.parents if not folder.exists()]
    try:
        final.parent.mkdir(parents=True, exist_ok=True)
        for folder in made:
            force_to_disk(folder.parent)
        yield final.parent
    except BaseException:
        with contextlib.suppress(OSError):  # One that is not empty stays.
            for folder in made:
                folder.rmdir()
        raise


def publish(staged: pathlib.Path, final: Place) -> None:
    """Put the finished file `staged` at `final`, in one step."""
    if isinstance(final, Url):
        return final.upload(staged)
    force_to_disk(staged)
    os.replace(staged, final)
    force_to_disk(final.parent)


@contextlib.contextmanager
def replacing(path: FilePath | Url, follow_links: bool = True) -> Iterator[pathlib.Path]:
    """A temporary file that takes the place of `path` once it is written without error."""
    final = place_of(path)
    if follow_links and not isinstance(final, Url):
        final = pathlib.Path(os.path.realpath(final))
    with explaining("write", path), staging_beside(final) as folder:
        if _is_no_file(final):
            raise BridgeOSError(
                f"Will not replace {name_of(path)}, which is not an ordinary file. Choose another "
                "path."
            )
        temporary = folder / hidden_name(final.name)
        try:
            yield temporary
            if not isinstance(final, Url) and final.is_file():
                shutil.copymode(final, temporary)
            publish(temporary, final)
        finally:
            temporary.unlink(missing_ok=True)


def _is_no_file(place: Place) -> bool:
    """Whether it is a folder, a device or a pipe."""
    if not isinstance(place, Url):
        return place.exists() and not place.is_file()
    try:
        return place.is_dir()
    except OSError as error:  # Credentials may allow writing and nothing else.
        if error.errno != errno.EACCES:
            raise
        return False


def write_text(path: FilePath | Url, text: str) -> None:
    with replacing(path) as temporary:
        temporary.write_text(text, encoding="utf-8")


def _unique(pairs: list[tuple[str, object]]) -> dict[str, object]:
    found: dict[str, object] = {}
    for name, value in pairs:
        if name in found:
            raise ValueError(f"the key {name!r} is there twice")
        found[name] = value
    return found


def parse_json(data: bytes, what: str) -> Json:
    """JSON in any Unicode encoding, with or without a byte-order mark."""
    try:
        return json.loads(data.removeprefix(codecs.BOM_UTF8), object_pairs_hook=_unique)
    except (ValueError, RecursionError) as error:
        raise BridgeValueError(f"{what} is not valid JSON: {printable(error)}.") from None
