"""A PyTorch optimizer's state, paired with the fields and the counts of an Optax state."""

from __future__ import annotations

import dataclasses

import jax.numpy as jnp
import numpy as np

from bridge._core.errors import BridgeValueError, listing
from bridge._core.leaves import dtype_of
from bridge._plan.training.pairing import Part, paired
from bridge._plan.training.pytorch.reading import Held
from bridge._plan.training.routes import Route
from bridge._plan.training.trees import Node, Parameters, Words, words_of

_ADAM = {"mu": "exp_avg", "nu": "exp_avg_sq"}
# By Optax's class and field, PyTorch's field.
FIELDS = {
    "ScaleByAdamState": _ADAM,
    "ScaleByAmsgradState": {**_ADAM, "nu_max": "max_exp_avg_sq"},
    "TraceState": {"trace": "momentum_buffer"},
}
_COUNTS = ("count", "gradient_step")


def class_for(held: Held) -> str | None:
    """The class of Optax's that holds this parameter's state."""
    if held.settings.b2 is None:
        return "TraceState" if held.settings.b1 else None
    return "ScaleByAmsgradState" if held.settings.is_amsgrad else "ScaleByAdamState"


@dataclasses.dataclass
class _Derived:
    """Like an array of a file, it is made only when it is read."""

    leaf: Node | None
    shape: tuple[int, ...]
    dtype: np.dtype
    factor: float = 1.0
    key_impl: None = None

    def read(self) -> np.ndarray:
        if self.leaf is None:
            return np.zeros(self.shape, self.dtype)
        value = np.asarray(self.leaf.read())
        return value if self.factor == 1 else (value * self.factor).astype(self.dtype)


class Filling:
    """Gives each part of the target's state its source.

    Attributes:
        root: The target's state, without the parts that stay as they are.
        step: The run's step, if it is known.
        counts: The value of each count in `root`, by its place.
    """

    def __init__(
        self,
        held: dict[str, Held],
        routes: dict[str, Route],
        target: Node,
        side: Parameters,
        step: int | None,
        missing: str,
    ) -> None:
        self._held, self._routes, self._missing = held, routes, missing
        steps = [each.step or 0 for each in held.values() if each.settings.b2 is not None]
        self.step = max(steps, default=None) if step is None else step
        self.counts: dict[Words, int] = {}
        self.remarks: list[str] = []
        self._placed: set[str] = set()
        self._behind: dict[str, None] = {}
        self.root = paired(target, target, (side, side))
        for part in self.root.walk():
            part.theirs = None
        self._fill(self.root)
        self._check()

    def _sources(self, part: Part) -> dict[str, tuple[int, ...]]:
        routes = [self._routes[name] for name in part.ours or () if name in self._routes]
        return {name: shape for route in routes for name, shape in route.sources.items()}

    def _count(self, part: Part) -> int | None:
        """Adam counts the updates of its own parameters, and the rest count the run's steps."""
        if "mu" not in FIELDS.get(part.owner or "", ()):
            return self.step
        held = (self._held[n] for n in self._sources(part.beside()["mu"]) if n in self._held)
        return max((each.step or 0 for each in held), default=0)

    def _fill(self, part: Part) -> bool:
        """Whether `part` gets anything."""
        if part.ours is not None:
            return self._field(part)
        leaf = part.node.unboxed()
        if not leaf.is_array:
            part.children = [child for child in part.children if self._fill(child)]
            return True
        if part.node.key not in _COUNTS or not jnp.issubdtype(dtype_of(leaf.value), jnp.integer):
            return False
        if (count := self._count(part)) is None:
            raise BridgeValueError(
                f"PyTorch's optimizer has not counted its steps, and {part.name} needs them. Give "
                "step=, the number of steps that it has taken."
            )
        part.source = Node(part.source.key, np.asarray(count))
        self.counts[tuple(word for key in part.keys for word in words_of(key))] = count
        return True

    def _field(self, part: Part) -> bool:
        field = FIELDS.get(part.owner or "", {}).get(part.node.key)
        sources = self._sources(part)
        others = [
            name
            for name in sources
            if name in self._held and self._held[name].fields
            if class_for(self._held[name]) != part.owner
        ]
        if part.owner == "MultiStepsState" or not sources:  # No gradient is left over after a step.
            return False
        if field is None or others or self._is_second(part):
            cause = f"PyTorch's has nothing like it for {listing(others or sources, 4)}"
            self._refuse(f"The two optimizers differ at {part.name}: {cause}")
            return False
        count = self._count(part) or 0
        part.theirs = {
            name: {(): self._leaf(name, shape, field, count)} for name, shape in sources.items()
        }
        self._placed |= set(sources)
        return True

    def _is_second(self, part: Part) -> bool:
        """Whether an earlier link of the chain has taken this field, for the same parameters."""
        return any(
            each.theirs
            and each.node.key == part.node.key
            and not each.theirs.keys().isdisjoint(self._sources(part))
            for each in self.root.walk()
        )

    def _leaf(self, name: str, shape: tuple[int, ...], field: str, count: int) -> Node:
        held = self._held.get(name)
        if held is None or field not in held.fields:
            return Node("", _Derived(None, shape, np.dtype("float32")))
        leaf, settings, factor = held.fields[field], held.settings, 1.0
        if settings.b2 is not None and held.step:
            if jnp.issubdtype(leaf.value.dtype, jnp.complexfloating):
                raise BridgeValueError(
                    f"{name} is complex, and PyTorch's Adam scales its two parts apart, which "
                    "Optax's does not. Start Optax's state afresh."
                )
            decay = settings.b1 if field == "exp_avg" else settings.b2
            # Optax corrects the maximum for its bias before it stores it, and has one count.
            wanted = 1.0 if field == "max_exp_avg_sq" else 1 - decay**count
            factor = wanted / (1 - decay**held.step)
            if held.step != count:
                self._behind[name] = None
        return Node("", _Derived(leaf, shape, leaf.value.dtype, factor))

    def _refuse(self, problem: str) -> None:
        if self._missing != "keep":
            raise BridgeValueError(
                f"{problem}. Make into= with optax.adam, adamw, amsgrad or sgd, as the source was "
                'trained. With missing="keep", the rest is carried.'
            )
        self.remarks.append(f"{problem}, so that state starts afresh")

    def _check(self) -> None:
        used = {name for route in self._routes.values() for name in route.sources}
        held = {name: each for name, each in self._held.items() if name in used}
        if lost := [n for n, each in held.items() if each.fields and n not in self._placed]:
            kind = class_for(held[lost[0]])
            self._refuse(f"The two optimizers differ: into= has no {kind} for {listing(lost, 4)}")
        idle = sorted(n for n in self._placed if n not in held or not held[n].fields)
        if idle and (self.step or any(each.fields for each in held.values())):
            self.remarks.append(
                f"PyTorch's optimizer has no state for {listing(idle)}, which is frozen or was "
                "never updated, but Optax will train it, from zero moments. optax.partition with "
                "optax.set_to_zero keeps it frozen"
            )
        if any(each.settings.maximizes for each in held.values()):
            self.remarks.append(
                "PyTorch's optimizer has maximize=True. Its state fits Optax's on the negated loss"
            )
        if self._behind:
            self.remarks.append(
                f"{listing(self._behind)} had fewer updates than the rest, and Optax has one count "
                "for all. The moments are rescaled to that count, but the next steps differ"
            )
        young = (each for each in held.values() if each.settings.is_amsgrad and each.step)
        if any((each.settings.b2 or 0) ** (each.step or 0) > 1e-4 for each in young):
            self.remarks.append(
                "PyTorch's amsgrad corrects the bias after it takes the maximum, and Optax's "
                "before. That correction has not died out yet, so the next steps may differ"
            )
