"""Writing files so that the old one stays whole, and reading text that people have edited."""

from __future__ import annotations

import codecs
import contextlib
import json
import os
import pathlib
import secrets
import shutil
from collections.abc import Iterator
from typing import Any

from bridge._core.errors import (
    BridgeError,
    BridgeFileNotFoundError,
    BridgeOSError,
    BridgeValueError,
    printable,
)

FilePath = str | os.PathLike[str]


@contextlib.contextmanager
def explaining(action: str, path: FilePath) -> Iterator[None]:
    """Report the operating system's errors as bridge's own, with the file's name."""
    try:
        yield
    except BridgeError:
        raise
    except OSError as error:
        kind = BridgeFileNotFoundError if isinstance(error, FileNotFoundError) else BridgeOSError
        reason = error.strerror or error
        wrapped = kind(f"Cannot {action} {printable(os.fspath(path))}: {reason}.")
        wrapped.errno = error.errno
        raise wrapped from error


@contextlib.contextmanager
def replacing(path: FilePath) -> Iterator[pathlib.Path]:
    """A temporary file that takes the place of `path` once it is written without error."""
    final = pathlib.Path(os.path.realpath(path))
    temporary = final.with_name(f".{final.name[:100]}.{secrets.token_hex(4)}.tmp")
    with explaining("write", path):
        final.parent.mkdir(parents=True, exist_ok=True)
        try:
            yield temporary
            if final.is_file():
                shutil.copymode(final, temporary)
            os.replace(temporary, final)
        finally:
            temporary.unlink(missing_ok=True)


def write_text(path: FilePath, text: str) -> None:
    with replacing(path) as temporary:
        temporary.write_text(text, encoding="utf-8")


def _unique(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    found: dict[str, Any] = {}
    for name, value in pairs:
        if name in found:
            raise ValueError(f"the key {name!r} is there twice")
        found[name] = value
    return found


def parse_json(data: bytes, what: str) -> Any:
    """JSON in any Unicode encoding, with or without a byte-order mark."""
    try:
        return json.loads(data.removeprefix(codecs.BOM_UTF8), object_pairs_hook=_unique)
    except (ValueError, RecursionError) as error:
        raise BridgeValueError(f"{what} is not valid JSON: {printable(error)}.") from None
