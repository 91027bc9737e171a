"""What a front end hands to verification."""

from __future__ import annotations

import dataclasses
import types
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any, NamedTuple

from bridge._check.gradients import Gradients
from bridge._core.model import Model
from bridge._explain.report import Check
from bridge._graph.function import Function

if TYPE_CHECKING:
    from flax import nnx


class Example(NamedTuple):
    args: tuple[Any, ...]
    kwargs: dict[str, Any]


@dataclasses.dataclass(frozen=True, order=True)
class Problem:
    """A place in the old source, the code that is there, and what is wrong with it."""

    file: str
    line: int
    construct: str
    reason: str

    def __str__(self) -> str:
        return f"{self.file}:{self.line}: `{self.construct}`: {self.reason}"


class Untranslatable(Exception):
    """Raised inside a front end. It ends as one of the draft's problems."""

    def __init__(self, problem: Problem) -> None:
        super().__init__(str(problem))
        self.problem = problem


@dataclasses.dataclass(frozen=True)
class Variant:
    """The two models in a configuration that no trace saw.

    Attributes:
        label: What was changed, for the report.
        old: The old model. It may be abstract.
        new: Makes the new one from the imported package and an `nnx.Rngs`.
        example: An input for both.
        is_whole_model: Otherwise it is one module of it, which takes none of the view's options.
    """

    label: str
    old: Model
    new: Callable[[types.ModuleType, nnx.Rngs], nnx.Module]
    example: Example
    is_whole_model: bool = True


@dataclasses.dataclass(frozen=True)
class Origin:
    """The lines of the old source that a written class or function came from."""

    file: str
    first_line: int
    lines: tuple[str, ...]


@dataclasses.dataclass(frozen=True)
class Draft:
    """Written code that is not yet verified.

    Attributes:
        files: File name to text. `__init__.py` has `build(rngs)`.
        problems: What could not be translated. With any, nothing is verified.
        unreached: Branches that were rewritten, but that no trace ran.
        origins: By written file and top-level name, so that a failure can name an old line.
        variants: Other configurations. Each is ported, on probe weights.
        fresh: The old model with newly initialised weights, from a seed.
        check_example: Verifies an example that decodes, given the old and the filled new model.
            If it returns `None` for a further example, `compare` verifies that.
        notes: For the report.
        old: What to verify against, if the given model lacks the values of its constants.
        for_mode: The old model as it is to be compared in a mode, where a stock NNX layer
            differs in a way that the report notes.
        own_gradients: The old framework's gradients of `gradients.loss_of`.
        has_own_backward: Whether the author wrote a backward pass that JAX cannot trace.
        mode: The mode that the old model stores, for the new one to be left in.
    """

    files: Mapping[str, str]
    problems: tuple[Problem, ...] = ()
    unreached: tuple[Problem, ...] = ()
    origins: Mapping[tuple[str, str], Origin] = dataclasses.field(default_factory=dict)
    variants: tuple[Variant, ...] = ()
    fresh: Callable[[int], Model] | None = None
    check_example: Callable[[Model, Model, Example], Check | None] | None = None
    notes: tuple[str, ...] = ()
    old: Model | None = None
    for_mode: Callable[[Model, str], Model] = lambda old, mode: old
    own_gradients: Callable[[Function], Gradients] | None = None
    has_own_backward: bool = False
    mode: str | None = None
