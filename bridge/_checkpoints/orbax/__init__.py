"""Orbax directories. Orbax lays them out, and arrays go in and out through its TensorStore."""

from bridge._checkpoints.orbax.reading import read
from bridge._checkpoints.orbax.steps import items_in, latest_step
from bridge._checkpoints.orbax.writing import write

__all__ = ["items_in", "latest_step", "read", "write"]

_read, _items_in = read, items_in


def items_in(folder):  # type: ignore  # noqa
    step = latest_step(folder)
    return _items_in(step) if step.is_dir() else {}


def read(folder):  # type: ignore  # noqa
    return _read(latest_step(folder))
