"""Scoped parameters and state, shared across frameworks."""

from bridge._authoring.adopt import convert_external_params, set_external_state
from bridge._authoring.frame import (
    get_parameter,
    get_state,
    next_rng_key,
    scope,
    set_state,
    wrap_random,
)
from bridge._authoring.scoped_dict import ScopedDict
from bridge._authoring.transform import scan, transform, transform_with_state

__all__ = [
    "ScopedDict",
    "convert_external_params",
    "get_parameter",
    "get_state",
    "next_rng_key",
    "scan",
    "scope",
    "set_external_state",
    "set_state",
    "transform",
    "transform_with_state",
    "wrap_random",
]
