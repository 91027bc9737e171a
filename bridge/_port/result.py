"""What `port` returns, and what it raises."""

from __future__ import annotations

import dataclasses

from bridge._core.errors import BridgeValueError
from bridge._core.model import Model
from bridge._explain.report import Report
from bridge._plan.plan import Plan


class PortError(BridgeValueError):
    """The weights could not be ported and verified.

    Attributes:
        report: Where the models first differ.
        plan: The arrays that were matched before that place.
    """

    def __init__(
        self, message: str, report: Report | None = None, plan: Plan | None = None
    ) -> None:
        super().__init__(message)
        self.report = report or Report()
        self.plan = plan or Plan({}, {}, {}, [])


@dataclasses.dataclass(frozen=True)
class Ported:
    """A verified port.

    Attributes:
        model: The target, filled.
        plan: How each of its arrays is made from the source's.
        report: The verification.
    """

    model: Model
    plan: Plan
    report: Report
