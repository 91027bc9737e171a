"""Files on a web server.

The requests go through fsspec's session, with its settings. Its file methods are not used, as they
take a whole file for the range that was asked for, and any failure for a missing file.
"""

from __future__ import annotations

import dataclasses
import posixpath
import tempfile
import urllib.parse
from collections.abc import Awaitable, Callable
from typing import TYPE_CHECKING, Self, TypeVar

from bridge._core.errors import BridgeOSError, printable
from bridge._core.urls import Opened, Url, Version, replaced

if TYPE_CHECKING:
    from aiohttp import ClientResponse

T = TypeVar("T")
_PARTIAL, _PAST_THE_END = 206, 416
_PATIENCE = 60  # Seconds of silence. A whole download may take any time.


def _version_of(response: ClientResponse) -> Version:
    headers = response.headers
    size = headers.get("Content-Range", "").rpartition("/")[2] or headers.get("Content-Length", "")
    stamp = headers.get("ETag") or headers.get("Last-Modified", "")
    return Version(int(size) if size.isdecimal() else -1, stamp)


class WebUrl(Url):
    """A server lists no folders, so a URL is taken for one if it ends with a slash."""

    @property
    def _path(self) -> str:
        return urllib.parse.urlsplit(self.address).path

    def _at(self, path: str) -> Self:
        address = urllib.parse.urlsplit(self.address)._replace(path=path).geturl()
        return dataclasses.replace(self, address=address, key=address)

    @property
    def name(self) -> str:
        return urllib.parse.unquote(posixpath.basename(self._path.rstrip("/")))

    @property
    def parent(self) -> Self:
        return self._at(posixpath.join(posixpath.dirname(self._path.rstrip("/")), ""))

    def __truediv__(self, name: str) -> Self:
        return self._at(posixpath.join(self._path, urllib.parse.quote(name)))

    def _get(self, start: int, stop: int, take: Callable[[ClientResponse], Awaitable[T]]) -> T:
        import aiohttp
        from fsspec.asyn import sync

        async def request() -> T:
            timeout = aiohttp.ClientTimeout(sock_connect=_PATIENCE, sock_read=_PATIENCE)
            options = {"timeout": timeout, **self.system.kwargs}
            options["headers"] = {
                **options.get("headers", {}),
                "Range": f"bytes={start}-{stop - 1}",
                "Accept-Encoding": "identity",
            }
            session = await self.system.set_session()
            async with session.get(self.system.encode_url(self.address), **options) as response:
                if response.status != _PAST_THE_END:
                    response.raise_for_status()
                return await take(response)

        with self.asking("read"):
            return sync(self.system.loop, request)

    def _type(self) -> str | None:
        if self._path.endswith("/") or not self._path:
            return "directory"
        try:
            self.version()
        except FileNotFoundError:
            return None
        return "file"

    def children(self) -> dict[Self, bool]:
        return {}

    def version(self) -> Version:
        async def take(response: ClientResponse) -> Version:
            if response.status == _PARTIAL:
                await response.read()  # So that the connection is used again.
            return _version_of(response)

        return self._get(0, 1, take)  # Not HEAD, for which a signed link is not signed.

    def open(self) -> Opened:
        async def take(response: ClientResponse) -> Opened:
            if response.status == _PAST_THE_END:
                return Opened(Version(0, ""))
            if response.status == _PARTIAL:
                await response.read()
                if (version := _version_of(response)).size < 0:
                    raise BridgeOSError(
                        f"Cannot read {printable(self)}: the server does not tell its size. "
                        "Download it, and load the copy."
                    )
                return Opened(version)
            copy = tempfile.TemporaryFile()  # noqa: SIM115
            try:
                async for part in response.content.iter_chunked(2**20):
                    copy.write(part)
                copy.seek(0)
            except BaseException:
                copy.close()
                raise
            return Opened(_version_of(response), copy)

        return self._get(0, 1, take)

    def fetch(self, start: int, stop: int, version: Version) -> bytes:
        async def take(response: ClientResponse) -> bytes:
            if response.status == _PAST_THE_END or _version_of(response) != version:
                raise replaced(self)
            is_whole = response.status != _PARTIAL and stop - start == version.size
            sent = response.headers.get("Content-Range", "")
            if not is_whole and not sent.startswith(f"bytes {start}-"):
                raise BridgeOSError(
                    f"Cannot read {printable(self)}: the server sent other bytes than were asked "
                    "for. Download it, and load the copy."
                )
            return await response.read()

        return self._get(start, stop, take)

    def confirm(self, version: Version) -> None:
        """Each answer has told its own version."""

    def check_writable(self) -> None:
        raise BridgeOSError(
            f"Cannot write {printable(self)}: a web server is only read from. Save to a local "
            "path, or to an s3://, gs:// or hf:// URL."
        )
