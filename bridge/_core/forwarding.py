"""Finding the mode flags of a function that hides its signature behind `*args, **kwargs`."""

from __future__ import annotations

import re
from collections.abc import Callable, Collection, Mapping
from typing import NamedTuple

from bridge._core.errors import BridgeError
from bridge._core.jaxprs import Step, draws_a_mask
from bridge._core.modes import MODE_FLAGS, WHOLE_MODE, flags_for

# Traces the call with more keywords.
Trace = Callable[[Mapping[str, bool]], list[Step]]

# No function has this parameter, so one that takes it takes anything.
_ANY = "bridge_unknown_keyword"
_REFUSED = re.compile(
    r"unexpected keyword argument '(\w+)'|Parameter \"(\w+)\" was passed to the constructor"
)
_GIVEN = re.compile(r"multiple values for argument '(\w+)'")


class Found(NamedTuple):
    """What tracing showed.

    Attributes:
        flags: The keywords to pass.
        problem: Why the mode may have no effect.
        certain: False if the call could not be traced, so that another one may show more.
    """

    flags: dict[str, bool]
    problem: str | None = None
    certain: bool = True


def _attempt(trace: Trace, keywords: Mapping[str, bool]) -> list[Step] | Exception:
    try:
        return trace(keywords)
    except Exception as error:  # The user's code. If it is really broken, the call itself says so.
        return error


def forwarded_flags(mode: str, given: Collection[str], trace: Trace, *, warn: bool) -> Found:
    """Offer every flag that is not in `given`, and withdraw each one that is refused by name."""
    offered = {_ANY: True, **flags_for(mode, MODE_FLAGS.keys() - given)}
    outcome: list[Step] | Exception = []
    while offered and isinstance(outcome := _attempt(trace, offered), Exception):
        if (twice := _GIVEN.search(str(outcome))) and twice[1] in offered:
            if twice[1] in WHOLE_MODE:  # The caller gave it by position.
                return Found({})
            del offered[twice[1]]
            warn = False
        elif (refused := _REFUSED.search(str(outcome))) and (refused[1] or refused[2]) in offered:
            del offered[refused[1] or refused[2]]
        else:
            break

    if _ANY in offered:
        del offered[_ANY]
        # Keywords may be the function's data. Flags are safe only if an unknown one does nothing.
        is_ignored = not isinstance(outcome, Exception) and outcome == _attempt(trace, offered)
        if is_ignored and outcome != _attempt(trace, {}):
            return Found(offered)
        if isinstance(outcome, Exception) and isinstance(_attempt(trace, {}), Exception):
            problem = "the call cannot be traced to see which keywords it takes"
            return Found({}, problem if warn else None, certain=False)
    elif offered:
        if "inference" in offered:  # Equinox also takes its old name, and warns of it.
            fewer = {name: value for name, value in offered.items() if name != "deterministic"}
            offered = fewer if fewer == offered or _attempt(trace, fewer) == outcome else offered
        if not isinstance(outcome, Exception) or isinstance(outcome, BridgeError):
            return Found(offered)
        if isinstance(_attempt(trace, {}), Exception):
            return Found(offered, certain=False)
        if mode == "train":
            return Found({}, f"passing {', '.join(offered)} fails with {type(outcome).__name__}")
    return without_flags(mode, trace) if warn and mode == "eval" else Found({})


def without_flags(mode: str, trace: Trace) -> Found:
    """Whether dropout shows that the call, as it is, runs in another mode."""
    outcome = _attempt(trace, {})
    if isinstance(outcome, Exception):
        return Found({}, certain=False)
    if draws_a_mask(outcome) == (mode == "train"):
        return Found({})
    if mode == "train":
        return Found({}, "none can be passed through *args, and the call draws no dropout mask")
    return Found({}, "the call still draws a dropout mask")
