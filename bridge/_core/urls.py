"""A file or folder at a URL, through fsspec, with the few methods of `pathlib.Path` in use here."""

from __future__ import annotations

import base64
import contextlib
import dataclasses
import errno
import hashlib
import pathlib
import re
import secrets
from collections.abc import Iterator
from typing import TYPE_CHECKING, BinaryIO, NamedTuple, Self

from bridge._core.errors import (
    BridgeError,
    BridgeFileNotFoundError,
    BridgeOSError,
    printable,
)

if TYPE_CHECKING:
    from fsspec import AbstractFileSystem

# What tells one content of a file from the next, in the words of each of fsspec's file systems.
_STAMPS = ("generation", "ETag", "etag", "blob_id", "mtime", "last_modified", "created")
_BUCKETS = ("s3", "s3a", "gs", "gcs")  # An upload to one appears whole or not at all.
_MAX_SINGLE_UPLOAD = 2**27  # s3fs sends more in parts, which count only once all are there.
_SECRETS = re.compile(r"(\w://)(?:[^/@\s]*:[^/@\s]*@)?([^\s?]*)(?:\?[^\s'\"]*)?")


def without_secrets(text: str) -> str:
    """`text` without the passwords and queries of its URLs, as a query may hold a signature."""
    return _SECRETS.sub(r"\1\2", text)


def shown(address: str) -> str:
    """Likewise for one URL, which may have spaces in it."""
    return without_secrets(address.partition("?")[0])


def _status_of(error: BaseException) -> object:
    """The HTTP status, wherever each client keeps it."""
    response = getattr(error, "response", None)
    places = ((error, "status"), (error, "code"), (response, "status_code"))
    return next(filter(None, (getattr(holder, name, None) for holder, name in places)), None)


def _explained(action: str, url: Url, error: Exception) -> BridgeOSError:
    said = printable(without_secrets(" ".join(str(error).split()))[:300]).rstrip(".")
    status, kind = _status_of(error), type(error).__name__
    if isinstance(error, FileNotFoundError) or status in (404, 410):
        what = "there is nothing at that URL" if action == "read" else said
        missing = BridgeFileNotFoundError(
            f"Cannot {action} {printable(url)}: {what}. Check the URL, and that you may see it."
        )
        missing.errno = errno.ENOENT
        return missing
    if isinstance(error, PermissionError) or status in (401, 403) or "Credentials" in kind:
        denied = BridgeOSError(
            f"Cannot {action} {printable(url)}: access was denied ({said}). Check your "
            "credentials; docs/storage.md says where each scheme looks for them."
        )
        denied.errno = errno.EACCES
        return denied
    return BridgeOSError(
        f"Cannot {action} {printable(url)}: the request failed ({kind}: {said or 'no answer'}). "
        "Check the connection and try again."
    )


class Version(NamedTuple):
    """One content of a file."""

    size: int
    stamp: str


class Opened(NamedTuple):
    """A file to read by ranges, or a local `copy` of it where the server has none."""

    version: Version
    copy: BinaryIO | None = None


@dataclasses.dataclass(frozen=True)
class Url:
    """`address` is as the user wrote it, and `key` is what `system` calls it."""

    address: str
    system: AbstractFileSystem = dataclasses.field(compare=False, repr=False)
    key: str = dataclasses.field(compare=False, repr=False)

    def __str__(self) -> str:
        return shown(self.address)

    @property
    def scheme(self) -> str:
        return self.address.partition(":")[0].lower()

    @property
    def name(self) -> str:
        return self.address.rpartition("/")[2]

    @property
    def stem(self) -> str:
        return pathlib.PurePosixPath(self.name).stem

    @property
    def suffix(self) -> str:
        return pathlib.PurePosixPath(self.name).suffix

    @property
    def parent(self) -> Self:
        address, key = (text.rpartition("/")[0] for text in (self.address, self.key))
        return dataclasses.replace(self, address=address, key=key)

    def __truediv__(self, name: str) -> Self:
        name = str(pathlib.PurePosixPath(name))
        return dataclasses.replace(self, address=f"{self.address}/{name}", key=f"{self.key}/{name}")

    def with_name(self, name: str) -> Self:
        return self.parent / name

    @contextlib.contextmanager
    def asking(self, action: str) -> Iterator[None]:
        """Each client has errors of its own. They become bridge's, with the URL."""
        try:
            yield
        except (BridgeError, MemoryError):
            raise
        except Exception as error:
            raise _explained(action, self, error) from error

    def _forget(self) -> None:
        """fsspec remembers listings for as long as the process lives, and others write too."""
        self.system.invalidate_cache(self.key)

    def pinned(self) -> Self:
        """This URL as it is now, where the store can name that."""
        return self

    def _type(self) -> str | None:
        with contextlib.suppress(FileNotFoundError), self.asking("read"):
            self._forget()
            return str(self.system.info(self.key)["type"])
        return None

    def exists(self) -> bool:
        return self._type() is not None

    def is_file(self) -> bool:
        return self._type() == "file"

    def is_dir(self) -> bool:
        return self._type() == "directory"

    def children(self) -> dict[Self, bool]:
        """What is in this folder, and whether each is a folder."""
        with contextlib.suppress(FileNotFoundError), self.asking("read"):
            self._forget()
            entries = self.system.ls(self.key, detail=True)
            # Some tools mark a folder with an empty object that has its name.
            return {
                self / name.rpartition("/")[2]: entry["type"] == "directory"
                for entry in entries
                if (name := entry["name"].rstrip("/")) != self.key
            }
        return {}

    def version(self) -> Version:
        with self.asking("read"):
            self._forget()
            info = self.system.info(self.key)
        if info["type"] == "directory":
            raise BridgeOSError(f"Cannot read {printable(self)}: it is a folder. Name a file.")
        stamp = next((str(info[name]) for name in _STAMPS if info.get(name)), "")
        return Version(int(info["size"]), stamp)

    def open(self) -> Opened:
        return Opened(self.version())

    def fetch(self, start: int, stop: int, version: Version) -> bytes:
        """A range of the file. It is of `version` only if `confirm` passes afterwards."""
        with self.asking("read"):
            return bytes(self.system.cat_file(self.key, start=start, end=stop))

    def confirm(self, version: Version) -> None:
        if self.version() != version:
            raise replaced(self)

    def check_writable(self) -> None:
        """Raises where a save could never work, before anything is computed for it."""

    def upload(self, file: pathlib.Path) -> None:
        """Make `file` the content of this URL, in one step."""
        with self.asking("write"):
            if self.scheme in _BUCKETS:
                self.system.put_file(str(file), self.key, **_digest_for(self, file))
                return
            hidden = self.with_name(hidden_name(self.name))
            try:
                self.system.makedirs(self.parent.key, exist_ok=True)
                self.system.put_file(str(file), hidden.key)
                self.system.mv(hidden.key, self.key)
            except BaseException:
                with contextlib.suppress(OSError):
                    hidden.unlink(missing_ok=True)
                raise

    def copy_to(self, target: Url) -> None:
        with target.asking("write"):
            self.system.cp_file(self.key, target.key)

    def unlink(self, missing_ok: bool = False) -> None:
        try:
            with self.asking("remove"):
                self.system.rm_file(self.key)
        except FileNotFoundError:
            if not missing_ok:
                raise


def _digest_for(url: Url, file: pathlib.Path) -> dict[str, str]:
    """Some S3 stores keep what came of a request that was cut, unless its digest is wrong."""
    if not url.scheme.startswith("s3") or file.stat().st_size > _MAX_SINGLE_UPLOAD:
        return {}
    with open(file, "rb") as opened:
        digest = hashlib.file_digest(opened, lambda: hashlib.md5(usedforsecurity=False))
    return {"ContentMD5": base64.b64encode(digest.digest()).decode()}


def hidden_name(name: str) -> str:
    """A name for what is to become `name` once it is whole."""
    return f".{name[:100]}.{secrets.token_hex(4)}.tmp"


def replaced(path: object) -> BridgeOSError:
    return BridgeOSError(
        f"Cannot read {printable(path)}: it changed while it was being read. Load it again."
    )
