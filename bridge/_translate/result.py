"""What `translate` returns, and what it raises."""

from __future__ import annotations

import dataclasses
import os
import pathlib
from collections.abc import Mapping, Sequence

from bridge._core.errors import BridgeValueError, listing
from bridge._core.files import write_text
from bridge._core.model import Model
from bridge._explain.report import Report
from bridge._plan.plan import Plan
from bridge._translate.draft import Problem

_SHOWN = 10


class TranslationError(BridgeValueError):
    """The model could not be translated and verified.

    Attributes:
        file: The old source file of the first problem; likewise `line`.
        construct: The code there.
        problems: Each problem's `file`, `line`, `construct` and `reason`.
        files: The draft, file name to text. It is not verified.
        report: The verification, if the draft got that far.

    Examples:
        >>> import flax.linen as nn
        >>> module, x = nn.ConvLocal(4, (2,)), jnp.ones((2, 3, 3))
        >>> try:
        ...     bridge.translate(bridge.view(module, module.init(jax.random.key(0), x)), x)
        ... except bridge.TranslationError as error:
        ...     print(error.problems[0].reason)
        NNX has no counterpart of ConvLocal
    """

    def __init__(
        self,
        message: str,
        problems: Sequence[Problem] = (),
        files: Mapping[str, str] | None = None,
        report: Report | None = None,
    ) -> None:
        super().__init__(message)
        self.problems = tuple(problems)
        self.file = problems[0].file if problems else None
        self.line = problems[0].line if problems else None
        self.construct = problems[0].construct if problems else None
        self.files = dict(files or {})
        self.report = report


def refusal(
    problems: Sequence[Problem], files: Mapping[str, str], report: Report | None = None
) -> TranslationError:
    lines = [f"Cannot translate {problem}" for problem in problems[:_SHOWN]]
    if len(problems) > _SHOWN:
        lines.append(f"The error's .problems has {len(problems) - _SHOWN} more.")
    remedy = "Change the source there and translate again"
    if files:
        remedy += ", or finish the draft in the error's .files and move the weights with port"
    return TranslationError("\n".join([*lines, f"{remedy}."]), problems, files, report)


@dataclasses.dataclass(frozen=True, repr=False)
class Translation:
    """A verified translation.

    Attributes:
        files: File name to text: a package of Flax NNX code.
        model: The new model, filled. If the old one is in eval mode, so is this.
        plan: How each of its arrays is made from the old model's.
        report: The verification. `report.scope.not_reached` lists the branches that never ran.

    Examples:
        >>> import flax.linen as nn
        >>> module, x = nn.Sequential([nn.Dense(4), nn.relu, nn.Dense(2)]), jnp.ones((2, 3))
        >>> old = bridge.view(module, module.init(jax.random.key(0), x))
        >>> done = bridge.translate(old, x)
        >>> done.save("new_model")
        >>> done.model(x).shape
        (2, 2)
    """

    files: dict[str, str]
    model: Model
    plan: Plan
    report: Report

    def save(self, folder: str | os.PathLike[str], *, force: bool = False) -> None:
        """Write the package into `folder`. No file is replaced unless `force` is set."""
        save_files(self.files, folder, force)

    def __repr__(self) -> str:
        sizes = (f"{name} ({len(text.splitlines())} lines)" for name, text in self.files.items())
        return f"Translation({listing(sizes)})"


def save_files(files: Mapping[str, str], folder: str | os.PathLike[str], force: bool) -> None:
    if "://" in os.fspath(folder):
        raise BridgeValueError("A package is written to a local folder. Give a path, not a URL.")
    root = pathlib.Path(folder)
    if os.path.lexists(root) and not root.is_dir():
        raise BridgeValueError(f"{root} is not a folder. Choose another path.")
    if folders := [name for name in files if (root / name).is_dir()]:
        raise BridgeValueError(f"{root} has a folder named {folders[0]}. Choose another path.")
    if not force and (taken := [name for name in files if os.path.lexists(root / name)]):
        raise BridgeValueError(f"{root} already has {listing(taken)}. Pass force=True to replace.")
    for name in sorted(
        files, key=lambda name: name == "__init__.py"
    ):  # It imports only once whole.
        write_text(root / name, files[name])
