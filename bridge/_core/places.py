"""What a path that the user gave stands for: a local path or a URL."""

from __future__ import annotations

import os
import pathlib
import re
import urllib.request

from bridge._core.errors import BridgeImportError, BridgeValueError, printable
from bridge._core.hub import HubUrl
from bridge._core.urls import Url, shown
from bridge._core.web import WebUrl

FilePath = str | os.PathLike[str]
Place = pathlib.Path | Url

_SCHEME = re.compile(r"([A-Za-z][A-Za-z0-9+-]+)://")
_SQUASHED = re.compile(r"(s3|gs|gcs|hf|https?):[/\\](?![/\\])")
_EXTRAS = {"s3": "s3", "s3a": "s3", "gs": "gcs", "gcs": "gcs", "hf": "hf"}


def is_url(path: FilePath | Url) -> bool:
    return isinstance(path, Url) or bool(_SCHEME.match(os.fspath(path)))


def name_of(path: FilePath | Url) -> str:
    """`path` as a message may show it."""
    text = str(path) if isinstance(path, Url) else os.fspath(path)
    return printable(shown(text) if is_url(text) else text)


def _url(scheme: str, rest: str) -> Url:
    import fsspec

    if scheme in ("http", "https"):
        # So that it goes through the proxy that the environment names, as other clients do.
        given = fsspec.config.conf.get(scheme, {}).get("client_kwargs", {})
        system = fsspec.filesystem(scheme, client_kwargs={"trust_env": True, **given})
        return WebUrl(f"{scheme}://{rest}", system, f"{scheme}://{rest}")
    address = f"{scheme}://{rest.rstrip('/')}"
    kind = HubUrl if scheme == "hf" else Url
    return kind(address, *fsspec.url_to_fs(address))


def place_of(path: FilePath | Url) -> Place:
    if isinstance(path, Url):
        return path
    text = os.fspath(path)
    if (found := _SQUASHED.match(text)) and not os.path.isdir(f"{found[1]}:"):
        raise BridgeValueError(
            f"{printable(text.partition('?')[0])} looks like a URL that has lost a slash, as in a "
            f"pathlib.Path. Give it as a string that starts with {found[1]}://."
        )
    if not (found := _SCHEME.match(text)):
        return pathlib.Path(text)
    scheme = found[1].lower()
    if scheme == "file":
        rest = text[found.end() :].removeprefix("localhost")
        return pathlib.Path(urllib.request.url2pathname(rest))
    try:
        return _url(scheme, text[found.end() :])
    except ImportError as error:
        raise BridgeImportError(
            f"{name_of(text)} needs a package that could not be imported ({error}). Install it "
            f'with: pip install "jax-bridge[{_EXTRAS.get(scheme, "urls")}]"'
        ) from error
    except Exception as error:  # An unknown scheme, or settings that its client refuses.
        raise BridgeValueError(
            f"Cannot open {name_of(text)}: {printable(error).rstrip('.')}. Check its scheme, such "
            "as s3://, gs://, hf:// or https://, and fsspec's settings for it."
        ) from error


def children_of(folder: Place) -> dict[Place, bool]:
    """What is in `folder`, by name, and whether each is a folder. Nothing if it is absent."""
    found: dict[Place, bool] = {}
    if isinstance(folder, Url):
        found.update(folder.children().items())
    elif folder.is_dir():
        found.update((child, child.is_dir()) for child in folder.iterdir())
    return dict(sorted(found.items(), key=lambda item: item[0].name))
