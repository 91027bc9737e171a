"""The ports that the pairs call for, and what each may come to."""

from typing import NamedTuple

from pairs import DIFFERENT, PAIRS, ROUNDING

PORTS, REFUSED, WRONG = "ports", "refused", "WRONG"
CRASHES, TIMES_OUT, BROKEN = "CRASHES", "TIMES OUT", "HARNESS ERROR"
ITSELF = "itself"


class Outcome(NamedTuple):
    """`kinds` is of the warnings, or the refusal's cause. `details` is never recorded."""

    result: str
    kinds: str = ""
    details: str = ""

    def __str__(self):
        return f"{self.result}: {self.kinds}" if self.kinds else self.result


class Port(NamedTuple):
    """`row` and `column` are its place in the matrix."""

    row: str
    column: str
    verdict: str
    model: str
    source: str
    target: str
    inputs: tuple
    tolerance: float

    def is_met_by(self, outcome):
        return outcome.result == (REFUSED if self.verdict == DIFFERENT else PORTS)


def ports_of(pairs):
    """Each pair in both directions, after each of its models to itself."""
    ports = {}
    for pair in pairs:
        for package in (pair.first, pair.second):
            # A model of several pairs takes the same input whichever of them are run.
            inputs = next(
                p.inputs for p in PAIRS if p.model == pair.model and package in (p.first, p.second)
            )
            place = f"{pair.model}/{package}", "to itself"
            ports[place] = Port(*place, ITSELF, pair.model, package, package, inputs, ROUNDING)
        sides = pair.first, pair.second
        for column, order in (("forth", sides), ("back", sides[::-1])):
            ports[pair.name, column] = Port(
                pair.name, column, pair.verdict, pair.model, *order, pair.inputs, pair.tolerance
            )
    return list(ports.values())
