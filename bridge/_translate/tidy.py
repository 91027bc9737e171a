"""Sorting imports, fixing what is safe to fix, and formatting, all with ruff."""

from __future__ import annotations

import pathlib
import subprocess
import tempfile
from collections.abc import Mapping

from bridge._core.registry import require

_COMMON = ("--isolated", "--no-cache", "--quiet", "--target-version=py311")
# The fixes of these rules keep the meaning, also those that ruff is not sure of.
_RULES = (
    "F401,F541,I,UP004,UP006,UP007,UP008,UP032,UP035,UP037,UP045,RUF059,B007,RUF013,"
    "E703,E713,E714,E731,W291,W293"
)


def tidied(files: Mapping[str, str], width: int = 100) -> dict[str, str]:
    """The files as ruff leaves them. One that does not parse stays as it is."""
    ruff = require("ruff", "translate").find_ruff_bin()
    with tempfile.TemporaryDirectory(prefix="bridge-") as temporary:
        folder = pathlib.Path(temporary) / "model"
        folder.mkdir()
        for name, text in files.items():
            (folder / name).write_text(text, encoding="utf-8")

        def run(*arguments: str) -> None:
            subprocess.run(
                [ruff, *arguments, *_COMMON, f"--line-length={width}", "."],
                cwd=folder,
                capture_output=True,
            )

        run("check", f"--select={_RULES}", "--fix-only", "--unsafe-fixes")
        run("check", "--fix-only")
        run("format")
        # What is left is the author's own, and is marked rather than changed.
        run("check", "--extend-select=E4,E7,F401,F541,F811,F841", "--ignore=F821", "--add-noqa")
        run("format")
        return {name: (folder / name).read_text(encoding="utf-8") for name in files}
