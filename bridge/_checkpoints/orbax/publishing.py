"""Putting a staged checkpoint in the place of the old one: all of it, or none."""

from __future__ import annotations

import concurrent.futures
import contextlib
import ctypes
import os
import pathlib
import posixpath
import shutil
import sys
import warnings
from collections.abc import Callable, Iterable, Iterator

from bridge._checkpoints.orbax.folder import (
    COMMITTED,
    INDEX,
    UNDO,
    WHAT,
    Contents,
    Folder,
    contents_of,
    packed_undo,
)
from bridge._checkpoints.orbax.owning import SMALL, Owned, owned_in, replaceable_in
from bridge._checkpoints.stored import reading
from bridge._core import files
from bridge._core.errors import BridgeWarning, printable
from bridge._core.files import force_to_disk
from bridge._core.places import Place, name_of
from bridge._core.urls import Url

_THREADS = 8


def force_tree_to_disk(folder: pathlib.Path) -> None:
    for path in (*folder.rglob("*"), folder):
        force_to_disk(path)


def _each(action: Callable[[str], None], names: Iterable[str]) -> None:
    """Several at a time, as each may be a request. None is running when it returns or raises."""
    pool = concurrent.futures.ThreadPoolExecutor(_THREADS)
    try:
        list(pool.map(action, names))
    finally:
        pool.shutdown(cancel_futures=True)


@contextlib.contextmanager
def _alone_in(folder: pathlib.Path) -> Iterator[None]:
    """Saves into one folder take turns, where the file system has locks."""
    with contextlib.ExitStack() as stack:
        if sys.platform != "win32":
            import fcntl

            with contextlib.suppress(OSError):
                stack.callback(os.close, descriptor := os.open(folder, os.O_RDONLY))
                fcntl.flock(descriptor, fcntl.LOCK_EX)
        yield


def _exchanged(new: pathlib.Path, old: pathlib.Path) -> bool:
    """Swap two directories in one step. False, with nothing changed, if the system cannot."""
    if sys.platform not in ("linux", "darwin"):
        return False
    library = ctypes.CDLL(None)
    first, second, here, swap = os.fsencode(new), os.fsencode(old), -100, 2
    if hasattr(library, "renameat2"):
        return bool(library.renameat2(here, first, here, second, swap) == 0)
    return hasattr(library, "renamex_np") and library.renamex_np(first, second, swap) == 0


def _remove(place: Place, names: Iterable[str], folders: Iterable[str]) -> None:
    """Remove those files, and those of the folders that are empty then."""
    _each(lambda name: (place / name).unlink(missing_ok=True), names)
    if not isinstance(place, Url):
        for name in sorted(folders, reverse=True):
            with contextlib.suppress(OSError):
                (place / name).rmdir()


@contextlib.contextmanager
def _tidying(final: Place, old: Place) -> Iterator[None]:
    """The save counts by now, so a failure is no error."""
    try:
        yield
    except OSError as error:
        warnings.warn(
            f"{name_of(final)} is saved, but files of the checkpoint before it are left in "
            f"{name_of(old)}: {printable(error)}",
            BridgeWarning,
            stacklevel=2,
        )


def _swapped(staged: pathlib.Path, final: pathlib.Path, old: Owned) -> bool:
    """Swap the folders whole, if `final` is a checkpoint and nothing else."""
    is_writable = all(os.access(final / name, os.W_OK) for name in ("", *old.folders))
    is_in_use = os.path.samefile(final, os.curdir)
    if old.others or not old.files or not is_writable or is_in_use:
        return False
    shutil.copymode(final, staged)
    # Out of the staging folder, which is removed with all that is in it.
    aside = staged.parent.with_name(f"{staged.parent.stem}.old.tmp")
    staged.rename(aside)
    if not _exchanged(aside, final):
        aside.rename(staged)
        return False
    try:
        force_to_disk(final.parent)
    except OSError:
        if _exchanged(aside, final):
            aside.rename(staged)
        raise
    with _tidying(final, aside):
        _remove(aside, old.files, old.folders)
        for late in aside.iterdir():  # Something else wrote it after the folder was looked at.
            if not os.path.lexists(final / late.name):
                late.rename(final / late.name)
        aside.rmdir()
    return True


def _set(file: Place, data: bytes | None) -> None:
    if data is None:
        file.unlink(missing_ok=True)
        return
    with files.replacing(file) as temporary:
        temporary.write_bytes(data)


def _merge(staged: pathlib.Path, final: Place, old: Owned) -> None:
    """Replace the checkpoint file by file, under an undo file. Nothing else there is touched."""
    new = owned_in(staged)
    new_files = {*new.files, *new.others}
    # Orbax takes a folder for whole once it has the last two.
    small = sorted(
        filter(SMALL.fullmatch, {*new_files, *old.files}),
        key=lambda name: (name == COMMITTED, name == INDEX, name),
    )
    data = new_files.difference(small)
    with reading(final, WHAT):
        folder = Folder(final)
        before: Contents = {name: folder.read(name) for name in small}
    undo = packed_undo(before | (folder.undo or {}))

    def put(name: str) -> None:
        if name not in new_files:
            return (final / name).unlink(missing_ok=True)
        if not isinstance(final, Url):
            (final / posixpath.dirname(name)).mkdir(parents=True, exist_ok=True)
        files.publish(staged / name, final / name)

    def settle() -> None:
        if not isinstance(final, Url):
            for name in ("", *new.folders):
                if (final / name).is_dir():
                    force_to_disk(final / name)

    touched: list[str] = []
    is_committing = False
    try:
        _set(final / UNDO, undo)
        _each(put, data)
        touched.append(COMMITTED)
        (final / COMMITTED).unlink(missing_ok=True)
        for name in small:
            touched.append(name)
            put(name)
        settle()
        is_committing = True
        (final / UNDO).unlink()
        settle()
    except BaseException:
        # Wherever this stops, the undo file still stands for the old checkpoint.
        with contextlib.suppress(OSError):
            if is_committing:
                _set(final / UNDO, undo)
            for name in sorted(set(touched), key=small.index):
                if contents_of(final / name) != before[name]:
                    _set(final / name, before[name])
            _remove(final, filter(lambda name: files.exists(final / name), data), ())
            _remove(final, (), set(new.folders).difference(old.folders))
            if folder.undo is None:
                settle()
                (final / UNDO).unlink(missing_ok=True)
        raise
    with _tidying(final, final):
        _remove(final, set(old.files).difference(small, data), old.folders)


def publish(staged: pathlib.Path, final: Place) -> None:
    """Make the finished checkpoint `staged` the one at `final`. It is alone in its folder."""
    if isinstance(final, Url):
        return _merge(staged, final, replaceable_in(final))
    force_tree_to_disk(staged)
    with _alone_in(final.parent):
        if os.path.lexists(final):
            old = replaceable_in(final, staged.parent.name)
            if not _swapped(staged, final, old):
                _merge(staged, final, old)
            return
        staged.rename(final)
        try:
            force_to_disk(final.parent)
        except OSError:
            final.rename(staged)
            raise
