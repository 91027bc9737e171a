"""The library's messages name Python arguments. At the command line, they must name flags."""

from __future__ import annotations

import re
import shlex

_EVERYWHERE = {
    r'\b(missing|unexpected)="(keep|ignore)"': r"--\1 \2",
    r"\bcast=True": "--cast",
    r"\b(strict)=True": r"--\1",
    r"(?<=pass )root=(?!\")": "--root",
}
_FOR_FILES = {r"pass plan= from bridge\.port": "pass --plan, from `bridge port`"}
_FOR_PORT = {
    r"pass plan= from bridge\.port": "build the source as the checkpoint has it",
    r'as hints=\{"target.*\}': "with --hint TARGET_PATH=SOURCE_PATH, or in a --given-plan",
    r"\bhints=\{target_path: source_path\}": "--hint TARGET_PATH=SOURCE_PATH",
    r"\bhints=": "--hint",
    r"\bplan=": "--given-plan",
    r"\btarget_args=": "--target-input",
}


def with_flags(text: str, command: str) -> str:
    for pattern, flag in (_EVERYWHERE | (_FOR_PORT if command == "port" else _FOR_FILES)).items():
        text = re.sub(pattern, flag, text)
    return re.sub(
        r'\broot="(.*)"(?=\.$| to read)', lambda found: f"--root {shlex.quote(found[1])}", text
    )
