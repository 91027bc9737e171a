"""Where a command writes, which may be a URL."""

from __future__ import annotations

import os
from collections.abc import Sequence

from bridge._core.errors import BridgeValueError
from bridge._core.files import exists
from bridge._core.places import is_url, name_of


def _written(path: str) -> str:
    index = f"{path}.index.json"
    return index if not exists(path) and exists(index) else path


def written_as(path: str) -> str:
    """`path`, or its index if the checkpoint there is in shards. A URL loses its secrets."""
    return name_of(_written(path)) if is_url(path) else _written(path)


def check_free(paths: Sequence[str | None], force: bool) -> None:
    given = [path for path in paths if path is not None]
    if len({path if is_url(path) else os.path.realpath(path) for path in given}) < len(given):
        raise BridgeValueError("Two outputs have the same path. Give each its own.")
    for path in map(_written, given):
        if not force and exists(path):
            raise BridgeValueError(f"{name_of(path)} exists. Pass --force to replace it.")
