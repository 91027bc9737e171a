"""A save, in one process or many: stage it, read it back, and only then put it in place."""

from __future__ import annotations

import contextlib
import os
import pathlib
import shutil
from collections.abc import Iterator, Mapping

import jax
import numpy as np

from bridge._checkpoints import processes
from bridge._checkpoints.orbax.owning import replaceable_in
from bridge._checkpoints.orbax.publishing import force_tree_to_disk, publish
from bridge._checkpoints.orbax.staging import Staging
from bridge._checkpoints.stored import Stored
from bridge._checkpoints.streaming import Advance
from bridge._core import boxes
from bridge._core.boxes import Box
from bridge._core.errors import BridgeError, BridgeOSError, BridgeValueError, printable
from bridge._core.files import staging_beside
from bridge._core.lazy import Lazy, Origin
from bridge._core.places import Place, name_of
from bridge._core.types import Leaf, Number
from bridge._core.urls import Url


def _staged_path(folder: pathlib.Path, final: Place, token: str) -> pathlib.Path:
    return folder / f".{final.name[:50]}.{token}.tmp" / "new"


def _room_for(final: pathlib.Path) -> pathlib.Path:
    """The folder to stage in. It must be writable, and on the file system of `final`."""
    is_apart = os.path.ismount(final) or not os.access(final.parent, os.W_OK)
    return final if final.is_dir() and is_apart else final.parent


@contextlib.contextmanager
def _made(staged: pathlib.Path) -> Iterator[None]:
    staged.parent.mkdir()
    try:
        # Or the other processes would wait for a first one that failed before it made this.
        (staged / "array_metadatas").mkdir(parents=True)
        yield
    finally:
        shutil.rmtree(staged.parent, ignore_errors=True)


def _complete(staging: Staging, staged: pathlib.Path, final: Place, advance: Advance) -> None:
    staging.finish(staged, advance)
    try:
        processes.patiently(lambda: staging.read_back(staged))
    except ValueError as error:
        raise BridgeOSError(
            f"Cannot write {name_of(final)}: the new copy could not be read back, so nothing was "
            f"replaced. Check the disk, or try another path. The cause: {printable(error)}"
        ) from error
    processes.patiently(lambda: publish(staged, final))


def _write_local(final: pathlib.Path, staging: Staging, advance: Advance) -> None:
    token = processes.shared_token()
    room = final if processes.from_first(_room_for(final) == final) else final.parent
    staged = _staged_path(room, final, token)

    def write_share() -> None:
        if not staged.is_dir():
            raise BridgeOSError(
                f"Cannot write {name_of(final)}: this process does not see the first one's files "
                "there. Save to a file system that all of them share, or to a URL."
            )
        staging.write_share(staged)
        # On a shared file system, only the machine that wrote a file can force it to disk.
        if jax.process_index():
            for share in staged.glob(f"*.process_{jax.process_index()}"):
                force_tree_to_disk(share)

    with contextlib.ExitStack() as stack:

        def prepare() -> None:
            replaceable_in(final)
            stack.enter_context(staging_beside(final))
            stack.enter_context(_made(staged))

        processes.once(prepare)
        processes.everywhere(write_share)
        processes.once(lambda: _complete(staging, staged, final, advance))


def _gathered(item: Stored, task: int) -> Stored:
    """`item`, which every process takes part in reading."""

    def read(box: Box) -> np.ndarray:
        processes.from_first(task)
        return item.read()[boxes.index(box)]

    return item.holding(Lazy.reading(Origin(item.shape, item.dtype, read, chunk=item.shape)))


def _write_url(
    final: Url, items: Mapping[str, Stored], live: Mapping[str, Leaf | Number], advance: Advance
) -> None:
    """It is staged on the first process's disk. The others share none with it, so they send."""
    held = [items[name] for name in live]
    if jax.process_count() > 1:
        items = {**items, **{name: _gathered(items[name], i) for i, name in enumerate(live)}}
        live = {}

    def stage_and_upload() -> None:
        with staging_beside(final) as folder, _made(staged := _staged_path(folder, final, "0")):
            replaceable_in(final)
            staging = Staging(items, live)
            staging.write_share(staged)
            _complete(staging, staged, final, advance)

    processes.once(stage_and_upload, lambda task: held[task].read())


def write(
    path: Place, items: Mapping[str, Stored], live: Mapping[str, Leaf | Number], advance: Advance
) -> None:
    """`live` has the arrays that are in memory. Under `jax.distributed`, all processes call it."""
    if not any(item.nbytes for item in items.values()):
        raise BridgeValueError(
            f"Cannot write {name_of(path)}: Orbax needs at least one array that is not empty."
        )
    try:
        if isinstance(path, Url):
            _write_url(path, items, live, advance)
        else:
            _write_local(pathlib.Path(os.path.realpath(path)), Staging(items, live), advance)
    except BridgeError:
        raise
    except ValueError as error:  # How TensorStore reports a full disk.
        raise BridgeOSError(
            f"Cannot write {name_of(path)}: {printable(str(error)[:300])}"
        ) from error
