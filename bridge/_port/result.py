"""What `port` returns, and what it raises."""

from __future__ import annotations

import dataclasses

from bridge._core.errors import BridgeValueError
from bridge._core.model import Model
from bridge._explain.report import Report
from bridge._match.task import Match
from bridge._plan.plan import Plan


class PortError(BridgeValueError):
    """The weights could not be ported and verified.

    Attributes:
        report: Where the models first differ.
        plan: The arrays that were matched before that place.

    Examples:
        >>> old = bridge.view(lambda w, x: jnp.tanh(x @ w), jnp.eye(2))
        >>> new = bridge.view(lambda w, x: jax.nn.relu(x @ w), jnp.eye(2))
        >>> try:
        ...     bridge.port(old, new, jnp.ones((1, 2)))
        ... except bridge.PortError as error:
        ...     print(error.report.first_divergence.kind)
        activation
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
        model: The target, filled. From an abstract source, what the plan makes is abstract.
        plan: How each of its arrays is made from the source's.
        report: The verification.

    Examples:
        >>> w, x = jnp.arange(4.0).reshape(2, 2), jnp.ones((1, 2))
        >>> old = bridge.view(lambda w, x: x @ w["a"], {"a": w})
        >>> new = bridge.view(lambda w, x: x @ w["b"].T, {"b": 0 * w})
        >>> ported = bridge.port(old, new, x)
        >>> ported.report.ok, ported.model(x).tolist()
        (True, [[2.0, 4.0]])
    """

    model: Model
    plan: Plan
    report: Report


def refusal(report: Report, found: Match) -> PortError:
    lines = [f"Cannot port: {report.first_divergence}", *found.leftovers]
    if report.witness is not None:
        lines.append(
            "Make the target compute what the source does there, then port again. The error's "
            "report.witness has an input that shows the difference."
        )
    if found.guess is not None:
        lines.append(
            "If the two are equal, the search does not know this spelling: say how those arrays "
            'are made, as hints={"target.path": lambda w: w["source.path"].T}.'
        )
    lines += [f"Warning: {warning}" for warning in report.warnings]
    return PortError("\n".join(lines), report, found.plan)
