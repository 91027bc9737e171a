"""A one-line progress display, shown on a terminal and nowhere else."""

from __future__ import annotations

import sys
import time
from typing import Any

from bridge._core.errors import printable


class Progress:
    def __init__(self, label: str) -> None:
        self._label = label
        self._next = time.monotonic() + 0.5  # Quick work shows nothing.
        self._shown = False

    def __enter__(self) -> Progress:
        return self

    def __call__(self, done: int = 0, total: int = 0, stage: str | None = None) -> None:
        self._label = stage or self._label
        is_due = time.monotonic() >= self._next or (stage and self._shown)
        if is_due and sys.stderr is not None and sys.stderr.isatty():
            count = f" {done}/{total}" if total else ""
            print(f"\r\x1b[K{printable(self._label)}{count}", end="", file=sys.stderr, flush=True)
            self._next, self._shown = time.monotonic() + 0.1, True

    def __exit__(self, *error: Any) -> None:
        if self._shown:
            print("\r\x1b[K", end="", file=sys.stderr, flush=True)
