"""`translate`."""

from __future__ import annotations

import contextlib
import importlib
import logging
from collections.abc import Iterable, Iterator, Mapping, Sequence

from bridge._core.errors import BridgeError, BridgeTypeError
from bridge._core.garbage import seldom_collected
from bridge._core.inside import arrays_of, structure_of
from bridge._core.jaxprs import brief_tracers
from bridge._core.model import Model
from bridge._core.progress import Progress
from bridge._core.registry import require
from bridge._core.types import NativeModel
from bridge._core.view import view
from bridge._explain.verdict import announce
from bridge._port.subject import untraced
from bridge._translate.draft import Draft, Example, Untranslatable
from bridge._translate.options import without_cache, without_mode
from bridge._translate.result import Translation, refusal

_FRONT_ENDS = {"linen": "hoisting.front", "haiku": "hoisting.front", "torch": "pytorch"}


def translate(
    model: Model | NativeModel,
    /,
    *args: object,
    kwargs: Mapping[str, object] | None = None,
    examples: Iterable[tuple[Sequence[object], Mapping[str, object]]] = (),
    strict: bool = False,
) -> Translation:
    """Rewrite a model's source as Flax NNX, move its weights there, and verify both.

    Only verified code is returned. Each of the report's warnings is also raised as a
    `BridgeWarning`.

    Args:
        model: A Linen, Haiku or PyTorch model: a `Model`, or what `view` takes alone. Its weights
            may be abstract.
        *args: An example input. A small batch and a few steps of a sequence are best.
        kwargs: The example's keyword arguments.
        examples: More pairs of `(args, kwargs)`, to reach other branches, such as decoding.
        strict: Refuse the translation if there is any warning.

    Returns:
        The files, the new model with the old weights, the plan and the report.

    Raises:
        TranslationError: With the `.file`, `.line` and `.construct`, and the draft as `.files`.

    Examples:
        >>> import flax.linen as nn
        >>> module, x = nn.Sequential([nn.Dense(4), nn.relu, nn.Dense(2)]), jnp.ones((2, 3))
        >>> old = bridge.view(module, module.init(jax.random.key(0), x))
        >>> "nnx.Linear(3, 4" in bridge.translate(old, x).files["__init__.py"]
        True
    """
    old = untraced(view(model), "model")
    if old.backend not in _FRONT_ENDS:
        raise BridgeTypeError(
            f"translate reads Linen, Haiku and PyTorch models, but this one's backend is "
            f"{old.backend}. Write the new model yourself and move the weights with port."
        )
    calls = [Example(args, dict(kwargs or {})), *map(_example, examples)]
    if old.backend != "torch" and hasattr(structure_of(old).native(arrays_of(old))[0], "apply"):
        old, calls = without_cache(old), [without_mode(old, call) for call in calls]
    for module in ("flax", "libcst", "ruff"):
        require(module, "translate")
    from bridge._translate.faults import problem_of
    from bridge._translate.loading import whole_model
    from bridge._translate.verify import Verifier

    front_end = importlib.import_module(f"bridge._translate.{_FRONT_ENDS[old.backend]}")
    with Progress("Tracing") as progress, seldom_collected(), brief_tracers(), _unlogged():
        try:
            draft: Draft = front_end.draft(old, calls, progress)
        except BridgeError:
            raise
        except Untranslatable as error:
            raise refusal([error.problem], {}) from None
        except Exception as error:
            raise refusal([problem_of(error)], {}) from error
        if draft.problems:
            raise refusal(list(dict.fromkeys(draft.problems)), draft.files)
        ported = Verifier(draft, old if draft.old is None else draft.old, progress).run(calls)
    if strict and ported.report.warnings:
        reasons = (f"strict is set, and: {w.rstrip('.')}" for w in ported.report.warnings)
        raise refusal([whole_model(draft, r) for r in reasons], draft.files, ported.report)
    announce(ported.report)
    return Translation(dict(draft.files), ported.model, ported.plan, ported.report)


@contextlib.contextmanager
def _unlogged() -> Iterator[None]:
    """The old model is run dozens of times, and would repeat what it logs in each."""
    level = logging.root.manager.disable
    logging.disable(max(level, logging.WARNING))
    try:
        yield
    finally:
        logging.disable(level)


def _example(given: object) -> Example:
    match given:
        case [tuple() | list() as args, Mapping() as kwargs]:
            return Example(tuple(args), dict(kwargs))
    raise BridgeTypeError(
        "Each of examples= is a pair of a tuple and a dict: examples=[((x,), {'flag': True})]."
    )
