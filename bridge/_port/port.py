"""`port`."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from bridge._core.model import Model
from bridge._core.progress import Progress
from bridge._port.attempt import Attempt
from bridge._port.result import Ported
from bridge._port.verify import Pair, float_positions


def port(
    source: Any,
    target: Any,
    /,
    *args: Any,
    kwargs: Mapping[str, Any] | None = None,
    target_args: tuple[Any, ...] | None = None,
    target_kwargs: Mapping[str, Any] | None = None,
    key: Any = None,
    hints: Mapping[str, str] | None = None,
) -> Ported:
    """Move weights into another implementation of the same function, found by what they compute.

    Both models run in eval mode. Only a verified port is returned.

    Args:
        source: The model that has the weights: a `Model`, or what `view` takes alone.
        target: The model to fill. It may be abstract. Its arrays' placement is kept.
        *args: An example input. A small batch and a few steps of a sequence are best.
        kwargs: The example's keyword arguments.
        target_args: The same example as the target takes it, if that differs.
        target_kwargs: Likewise, for the keyword arguments.
        key: The key for both models, if they draw random numbers in eval mode.
        hints: Source paths by target path, for weights that the example never reaches.

    Raises:
        PortError: With a `.report` that says where the models differ, and a partial `.plan`.
    """
    pair = Pair(source, target, args, kwargs, target_args, target_kwargs, key)
    named = {
        _name(pair.target, ours): _name(pair.source, theirs)
        for ours, theirs in (hints or {}).items()
    }
    buffers = [_buffers(model) for model in (pair.source, pair.target)]
    with Progress("Tracing") as progress:
        attempt = Attempt(pair, named, progress, ([], []), gentle=False)
        # What failed may be the probe itself: it can overflow, or disturb a fixed table.
        if not attempt.found and (attempt.search.saw_non_finite or any(buffers)):
            retry = Attempt(pair, named, progress, buffers, gentle=attempt.search.saw_non_finite)
            attempt = retry if retry.found else attempt
        return attempt.finish()


def _name(model: Model, path: str) -> str:
    return model._layout.names[model._layout.position(path)]


def _buffers(model: Model) -> list[int]:
    entries = model._layout.entries
    return [
        i for i in float_positions(model) if entries[i].collection not in ("params", "batch_stats")
    ]
