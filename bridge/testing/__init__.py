"""Checks for users' own tests, and the conformance suite that a backend must pass."""

from bridge.testing._assertions import assert_equivalent
from bridge.testing._conformance import Conformance
from bridge.testing._specimen import Example, Specimen

__all__ = ["Conformance", "Example", "Specimen", "assert_equivalent"]
