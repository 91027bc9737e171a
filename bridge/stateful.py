"""Modules whose state is one hierarchical pytree."""

from bridge._authoring.state import State
from bridge._authoring.stateful import Stateful, jit_class, jit_method, use_state

__all__ = ["State", "Stateful", "jit_class", "jit_method", "use_state"]
