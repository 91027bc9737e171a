"""Importing the written files afresh, and tracing a failure in them back to the old source."""

from __future__ import annotations

import ast
import atexit
import difflib
import hashlib
import importlib.util
import pathlib
import re
import shutil
import sys
import tempfile
import traceback
import types
from collections.abc import Mapping

from bridge._translate.draft import Draft, Problem


def imported(files: Mapping[str, str]) -> types.ModuleType:
    """The package, under a name of its own. It stays imported, since its model is returned."""
    name = "translated_" + hashlib.sha256(repr(sorted(files.items())).encode()).hexdigest()[:12]
    if name in sys.modules:
        return sys.modules[name]
    folder = pathlib.Path(tempfile.mkdtemp(prefix=f"{name}-"))
    atexit.register(shutil.rmtree, folder, ignore_errors=True)
    for file, text in files.items():
        (folder / file).write_text(text, encoding="utf-8")
    spec = importlib.util.spec_from_file_location(name, folder / "__init__.py")
    assert spec is not None and spec.loader is not None
    module = sys.modules[name] = importlib.util.module_from_spec(spec)
    try:
        spec.loader.exec_module(module)
    except BaseException:
        for loaded in [n for n in sys.modules if n.partition(".")[0] == name]:
            del sys.modules[loaded]
        raise
    return module


def blamed(error: BaseException, draft: Draft, reason: str) -> Problem:
    """The old line that is behind the innermost written line of a traceback."""
    cause: BaseException | None = error
    while cause is not None:
        for frame in reversed(traceback.extract_tb(cause.__traceback__)):
            path = pathlib.Path(frame.filename)
            if path.parent.name.startswith("translated_"):
                found = old_place(draft, path.name, frame.lineno or 1, reason)
                if found is not None:
                    return found
        cause = cause.__cause__ or cause.__context__
    return whole_model(draft, reason)


def first_line(error: BaseException) -> str:
    return str(error).strip().partition("\n")[0][:300].rstrip(".")


def whole_model(draft: Draft, reason: str) -> Problem:
    built = re.findall(r"^def build\(.*-> (\w+):", draft.files.get("__init__.py", ""), re.MULTILINE)
    models = [origin for (_, name), origin in draft.origins.items() if name in built]
    for origin in models or draft.origins.values():
        return Problem(origin.file, origin.first_line, origin.lines[0].strip(), reason)
    return Problem("<model>", 0, "the model", reason)


def old_place(draft: Draft, file: str, line: int, reason: str) -> Problem | None:
    text = draft.files.get(file, "")
    for node in ast.parse(text).body:
        origin = draft.origins.get((file, getattr(node, "name", "")))
        if origin is not None and node.lineno <= line <= (node.end_lineno or 0):
            written = text.splitlines()[line - 1].strip()
            old = [text.strip() for text in origin.lines]
            best = max(old, key=lambda o: difflib.SequenceMatcher(None, o, written).ratio())
            reason = f"{reason} (line {line} of the draft's {file})"
            return Problem(origin.file, origin.first_line + old.index(best), best, reason)
    return None
