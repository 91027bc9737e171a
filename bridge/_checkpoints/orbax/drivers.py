"""How TensorStore reaches a folder. For a URL it has clients of its own, apart from fsspec's."""

from __future__ import annotations

import errno
import os
import re
import shutil
import tempfile
import urllib.parse
import weakref

from bridge._core.errors import BridgeOSError, printable
from bridge._core.hub import HubUrl
from bridge._core.places import Place, name_of
from bridge._core.types import Json
from bridge._core.urls import Url, without_secrets
from bridge._core.web import WebUrl

Spec = dict[str, Json]
# By default it tries again for a quarter of an hour before it reports a dropped connection.
RETRIES = {
    f"{client}_request_retries": {"max_retries": 4, "initial_delay": "0.2s", "max_delay": "2s"}
    for client in ("s3", "gcs", "http")
}
_LOST = ("UNAVAILABLE", "DEADLINE_EXCEEDED", "ABORTED", "INTERNAL")
_DENIED = ("PERMISSION_DENIED", "UNAUTHENTICATED")


def on_disk(folder: str | os.PathLike[str]) -> Spec:
    return {"driver": "file", "path": f"{os.path.realpath(folder)}/"}


def _in_bucket(driver: str, url: Url) -> Spec:
    bucket, _, path = f"{url.key}/".partition("/")
    return {"driver": driver, "bucket": bucket, "path": path}


def _on_s3(url: Url) -> Spec | None:
    """With fsspec's endpoint and identity. TensorStore takes no keys but the environment's."""
    system, spec = url.system, _in_bucket("s3", url)
    key = system.key or system.client_kwargs.get("aws_access_key_id")
    if key and key != os.environ.get("AWS_ACCESS_KEY_ID"):
        return None
    with url.asking("read"):
        client = system.s3.meta
    if not client.endpoint_url.endswith(".amazonaws.com"):  # There, it finds the region itself.
        spec |= {"endpoint": client.endpoint_url, "aws_region": client.region_name or "us-east-1"}
    if system.anon:
        spec["aws_credentials"] = {"type": "anonymous"}
    elif key:
        spec["aws_credentials"] = {"type": "environment"}
    elif profile := system.kwargs.get("profile"):
        spec["aws_credentials"] = {"type": "profile", "profile": profile}
    return {**spec, "requester_pays": bool(system.requester_pays)}


def _on_the_web(address: str, headers: dict[str, str]) -> Spec:
    parts = urllib.parse.urlsplit(address)
    return {
        "driver": "http",
        "base_url": parts._replace(path="", fragment="").geturl(),
        "path": f"{urllib.parse.unquote(parts.path).rstrip('/')}/",
        "headers": [f"{name}: {value}" for name, value in headers.items()],
    }


def _at(url: Url) -> Spec | None:
    if isinstance(url, WebUrl):
        return _on_the_web(url.address, url.system.kwargs.get("headers", {}))
    if isinstance(url, HubUrl):
        return _on_the_web(*url.on_the_web())
    if url.scheme in ("gs", "gcs"):
        return _in_bucket("gcs", url)
    return _on_s3(url) if url.scheme in ("s3", "s3a") else None


def files_at(place: Place, owner: object) -> Spec:
    """What TensorStore cannot reach is copied to the local disk, for as long as `owner` lives."""
    if not isinstance(place, Url):
        return on_disk(place)
    if spec := _at(place):
        return spec
    copy = tempfile.mkdtemp(prefix="bridge-")
    weakref.finalize(owner, shutil.rmtree, copy, ignore_errors=True)
    with place.asking("read"):
        place.system.get(f"{place.key}/", copy, recursive=True)
    return on_disk(copy)


def explained(url: Url, error: ValueError) -> Exception:
    """TensorStore's `error`, without the settings that it lists, which may hold a token."""
    said = without_secrets(re.split(r" \[[\w ]+='", str(error))[0])
    status, start = said.partition(":")[0], f"Cannot read {name_of(url)}"
    if status in _DENIED:
        denied = BridgeOSError(
            f"{start}: access was denied ({printable(said[:300])}). Check your credentials; "
            "docs/storage.md says where Orbax's arrays look for them."
        )
        denied.errno = errno.EACCES
        return denied
    if status in _LOST or "CURL error" in said:
        return BridgeOSError(
            f"{start}: the request failed ({printable(said[:300])}). Check the connection and "
            "try again."
        )
    return ValueError(said)
