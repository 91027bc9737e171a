"""Carrying one field of an optimizer's state, such as Adam's `mu`, for one parameter."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Callable, Mapping

import jax.numpy as jnp
import numpy as np

from bridge._core.errors import listing
from bridge._core.leaves import is_abstract, to_host
from bridge._core.types import Array, Shape
from bridge._plan import steps as recipes
from bridge._plan.steps import Steps
from bridge._plan.training.laws import Laws
from bridge._plan.training.pairing import Part
from bridge._plan.training.routes import Route
from bridge._plan.training.trees import Words

# From an entry's name, its steps and a reader of sources to its value.
Runner = Callable[[str, Steps, Callable[[str], Array]], Array]
_LINEAR = recipes.MOVES | {"scale", "shift", "add"}


class Uncarried(Exception):
    """Why a field cannot follow a parameter."""

    def __init__(self, cause: str, needs: str | None = None) -> None:
        super().__init__(cause)
        self.needs = needs  # The argument of `apply_optimizer` that may settle it.


@dataclasses.dataclass
class Carrier:
    part: Part
    route: Route
    laws: Laws
    run: Runner

    def leaves(self) -> dict[Words, Array]:
        """The field's leaves for the route's target. An empty result leaves it as it starts."""
        route, theirs = self.route, self.part.theirs or {}
        if not route.sources:
            return self._made_up()
        if lacking := [name for name in route.sources if name not in theirs]:
            raise Uncarried(
                f"it is made of arrays of which the field lacks {listing(lacking)}, and weights "
                "that are joined must be in one group"
            )
        if route.ops == {"source"}:
            return {place: leaf.read() for place, leaf in theirs[route.source].items()}
        if any(part.node.optax_class == "GaLoreState" for part in self.part.above()):
            raise Uncarried("GaLore keeps it in a basis that depends on the array's layout")
        if self.part.owner == "FactoredState":
            return self._factored()
        if self.part.owner == "ScaleBySM3State" and self.part.node.key == "mu":
            return self._by_axis()
        if any(theirs[name].keys() != {()} for name in route.sources):
            raise Uncarried("it has several arrays for one parameter")
        return {(): self._single({name: theirs[name][()].read() for name in route.sources})}

    def _made_up(self) -> dict[Words, Array]:
        fresh = (self.part.ours or {}).get(self.route.name)
        if self._holds_weights():
            return {(): self._moved(self.route.steps, {})}
        if fresh is not None:
            if not any(is_abstract(leaf.value) for leaf in fresh.values()):
                return {}
            return {place: np.full(leaf.shape, self._start()) for place, leaf in fresh.items()}
        sources = self.part.theirs or {}
        if self.part.owner in ("FactoredState", "ScaleBySM3State") or (
            self.route.shape and not any(each[()].shape for each in sources.values())
        ):
            raise Uncarried("the source has no such array, so its first shape is unknown", "into")
        return {(): np.full(self.route.shape, self._start())}

    def _single(self, values: Mapping[str, Array]) -> Array:
        shapes, first = self.route.sources, values[self.route.source]
        fresh = (self.part.ours or {}).get(self.route.name, {}).get(())
        is_summary = fresh is not None and math.prod(fresh.shape) < math.prod(self.route.shape)
        if not is_summary and all(value.shape == shapes[name] for name, value in values.items()):
            return self._elementwise(values)
        if self.part.owner == "ScaleByLBFGSState":  # It remembers several steps.
            rows = ({name: value[i] for name, value in values.items()} for i in range(len(first)))
            return jnp.stack([self._elementwise(row) for row in rows])
        if self.part.owner == "ZeroNansState":
            return jnp.stack(list(values.values())).any()
        if first.size != 1:
            raise Uncarried(f"it has the shape {first.shape}, which is not its parameter's")
        if not self.route.is_whole:
            raise Uncarried("it is one number for a whole array, and the plan regroups that array")
        return self._summary(first)

    def _elementwise(self, values: Mapping[str, Array]) -> Array:
        steps, ops = self.route.steps, self.route.ops
        if ops <= recipes.MOVES - {"full", "constant"} or self._holds_weights():
            return self._moved(steps, values)
        floor = self._scaling()[1] if "scale" in ops else 0.0
        if floor:
            values = {name: value - floor for name, value in values.items()}
            return self._moved(self._for_field(steps, floor), values) + floor
        return self._moved(self._for_field(steps, 0.0), values)

    def _moved(self, steps: Steps, values: Mapping[str, Array]) -> Array:
        return self.run(repr(self.route.name), steps, values.__getitem__)

    def _for_field(self, steps: Steps, floor: float) -> Steps:
        result: Steps = []
        for step in steps:
            op = step["op"]
            if op not in _LINEAR:
                raise Uncarried(f"the plan makes it by {op}, so its gradients are new ones")
            if op == "add":
                # Weights that are summed have one gradient, which is their sum's.
                terms = sorted(filter(recipes.sources_of, step["inputs"]), key=_is_not_linear)
                self._check_shift()
                result += self._for_field((terms or step["inputs"])[0], floor)
            elif op == "shift":
                self._check_shift()
            elif op == "scale":
                result.append({"op": op, "value": self._factor(step["value"])})
            elif op in ("full", "constant"):
                result.append(
                    {"op": "full", "shape": step["shape"], "value": self._start() - floor}
                )
            elif "inputs" in step:
                inputs = [self._for_field(inner, floor) for inner in step["inputs"]]
                result.append({**step, "inputs": inputs})
            else:
                result.append(step)
        return result

    def _summary(self, value: Array) -> Array:
        """What sums up an array, or some of its axes, through the route's shifts and scales."""
        if self.route.axes is None and self.route.ops & {"scale", "shift"}:
            raise Uncarried("it sums up an array that the plan rearranges and computes with")
        for step in self.route.steps:
            if step["op"] == "shift":
                self._check_shift()
            elif step["op"] == "scale":
                floor = self._scaling()[1]
                value = (value - floor) * self._factor(step["value"]) + floor
        return value

    def _holds_weights(self) -> bool:
        return self.laws.holds_weights(self.part, self.route.name) is True

    def _check_shift(self) -> None:
        if self.laws.holds_weights(self.part, self.route.name) is None:
            raise Uncarried(
                "the plan adds to the weights, and how the field follows that is unknown",
                "optimizer",
            )

    def _scaling(self) -> tuple[float, float]:
        if (law := self.laws.scaling(self.part, self.route.name)) is None:
            raise Uncarried(
                "the plan scales the weights, and no power of that scale is known to fit the field",
                "optimizer",
            )
        return law.power, law.floor

    def _factor(self, scale: float) -> float:
        if scale == 0:
            raise Uncarried("the plan scales it by 0")
        size = float(abs(scale) ** self._scaling()[0])
        if scale > 0:
            return size
        if (sign := self.laws.sign(self.part, self.route.name)) is None:
            raise Uncarried(
                "the plan negates the weights, and how the field follows that is unknown",
                "optimizer",
            )
        return sign * size

    def _start(self) -> float:
        fresh = (self.part.ours or {}).get(self.route.name, {}).get(())
        if fresh is not None and not is_abstract(fresh.value):
            return float(to_host(fresh.value.reshape(-1)[0]).real)
        if (start := self.laws.start(self.part, self.route.name)) is None:
            raise Uncarried("the source has no such values, and their start is unknown", "into")
        return start

    def _reordered(self, value: Array, theirs: list[int], ours: list[int]) -> Array:
        """An array over some axes of the source, as one over those axes of the target."""
        axes, shape = self.route.axes or (), self.route.sources[self.route.source]
        long = [axis for axis in theirs if shape[axis] != 1]
        order = [long.index(axis) for axis in (axes[i] for i in ours) if axis in long]
        value = value.reshape([shape[axis] for axis in long]).transpose(order)
        value = value.reshape([self.route.shape[i] for i in ours])
        flips = tuple(slice(None, None, -1 if i in self.route.flipped else 1) for i in ours)
        return self._summary(value[flips])

    def _factored(self) -> dict[Words, Array]:
        """Adafactor keeps a large array's `v` as its means over each of the two longest axes."""
        route, key = self.route, self.part.node.key
        theirs = {field: part.theirs or {} for field, part in self.part.beside().items()}
        ours = self.part.beside()["v"].ours
        were = {theirs["v"][name][()].shape != shape for name, shape in route.sources.items()}
        is_factored = ours[route.name][()].shape != route.shape if ours else any(were)
        if were != {is_factored}:
            raise Uncarried("Adafactor factors it on one side only")
        if not is_factored and key == "v":
            return {(): self._elementwise({n: theirs["v"][n][()].read() for n in route.sources})}
        if not is_factored or key == "v":
            return {(): theirs[key][route.source][()].read()}  # A placeholder.
        if route.axes is None:
            raise Uncarried("it holds means over rows and columns, and the plan regroups those")
        shape, gone = route.sources[route.source], _averaged(route.shape)[key]
        for field, axis in _averaged(shape).items():
            if axis == route.axes[gone]:
                value = theirs[field][route.source][()].read()
                return {(): self._reordered(value, _but(shape, axis), _but(route.shape, gone))}
        raise Uncarried("Adafactor factors it along other axes in the target")

    def _by_axis(self) -> dict[Words, Array]:
        """SM3 keeps, for each axis, the maximum over the others."""
        if self.route.axes is None:
            raise Uncarried("it holds maxima over rows and columns, and the plan regroups those")
        theirs = (self.part.theirs or {})[self.route.source]
        result: dict[Words, Array] = {}
        for i, axis in enumerate(self.route.axes):
            if axis is None:
                value = self._summary(next(iter(theirs.values())).read().max().reshape(1))
            else:
                value = self._reordered(theirs[str(axis),].read(), [axis], [i])
            result[str(i),] = value
        return result


def _is_not_linear(steps: Steps) -> bool:
    return any(step["op"] not in _LINEAR for step in recipes.walk(steps))


def _averaged(shape: Shape) -> dict[str, int]:
    *_, second, longest = map(int, np.argsort(shape))
    return {"v_row": longest, "v_col": second}


def _but(shape: Shape, axis: int) -> list[int]:
    return [i for i in range(len(shape)) if i != axis]
