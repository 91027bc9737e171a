"""Orbax directories. Orbax lays them out, and arrays go in and out through its TensorStore."""

from bridge._checkpoints.orbax.reading import read
from bridge._checkpoints.orbax.steps import items_in, latest_step
from bridge._checkpoints.orbax.writing import write

__all__ = ["items_in", "latest_step", "read", "write"]
