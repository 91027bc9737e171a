"""A fault of the translator's own, as a problem at the old line that it was working on."""

from __future__ import annotations

import ast
import pathlib
import traceback
import types
from collections.abc import Iterator

from bridge._translate.draft import Problem, Untranslatable
from bridge._translate.loading import first_line
from bridge._translate.source import source_with


def problem_of(error: Exception) -> Problem:
    if isinstance(error, Untranslatable):
        return error.problem
    frames = [(f, line) for f, line in traceback.walk_tb(error.__traceback__) if _is_own(f)]
    place = "".join(f"{pathlib.Path(f.f_code.co_filename).name}:{line}" for f, line in frames[-1:])
    reason = f"bridge has a fault here ({type(error).__name__} at {place}: {first_line(error)})"
    for frame, _ in reversed(frames):
        for node in _nodes(frame):
            if (source := source_with(node)) is not None:
                return source.problem(node, reason)
    return Problem("<model>", 0, "the model", reason)


def _is_own(frame: types.FrameType) -> bool:
    return frame.f_globals.get("__name__", "").startswith("bridge._translate.")


def _nodes(frame: types.FrameType) -> Iterator[ast.expr | ast.stmt]:
    """Those among a frame's names, and then those of its sites, scopes and definitions."""
    values = list(frame.f_locals.values())
    holders = [value for value in values if type(value).__module__.startswith("bridge.")]
    for value in [*values, *(getattr(holder, "__dict__", {}).get("node") for holder in holders)]:
        if type(value).__module__ == "ast" and isinstance(value, ast.expr | ast.stmt):
            yield value
