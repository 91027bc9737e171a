"""A one-line progress display, shown on a terminal and nowhere else."""

from __future__ import annotations

import os
import sys
import time
from collections.abc import Callable

from bridge._core.errors import printable
from bridge._core.table import format_bytes

_BAR = 20


def _columns() -> int:
    try:
        return os.get_terminal_size(sys.stderr.fileno()).columns or 80
    except (OSError, ValueError):
        return 80


class Progress:
    def __init__(self, label: str, delay: float = 0.5) -> None:
        self._label = label
        self._next = time.monotonic() + delay  # Quick work shows nothing.
        self._shown = False

    def __enter__(self) -> Progress:
        return self

    def __call__(self, done: int = 0, total: int = 0, stage: str | None = None) -> None:
        self._label = stage or self._label
        if time.monotonic() >= self._next or (stage and self._shown):
            self._show(f" {done}/{total}" if total else "")

    def counting_bytes(self, total: int) -> Callable[[int], None]:
        """A function that moves a bar on by a number of bytes."""
        done = 0

        def advance(count: int) -> None:
            nonlocal done
            done += count
            if total and time.monotonic() >= self._next:
                bar = ("#" * (_BAR * done // total)).ljust(_BAR, "-")
                sizes = f"{format_bytes(done)} / {format_bytes(total)}"
                self._show(f" [{bar}] {100 * done // total:3}% {sizes}")

        return advance

    def _show(self, status: str) -> None:
        self._next = time.monotonic() + 0.1
        if sys.stderr is None or not sys.stderr.isatty():
            return
        # A line that wraps could not be erased, so a long label loses its middle.
        width, label = _columns() - 1, printable(self._label)
        if len(label) > (room := max(width - len(status), 16)):
            label = f"{label[:8]}...{label[11 - room :]}"
        print(f"\r\x1b[K{(label + status)[:width]}", end="", file=sys.stderr, flush=True)
        self._shown = True

    def __exit__(self, *error: object) -> None:
        if self._shown:
            print("\r\x1b[K", end="", file=sys.stderr, flush=True)
