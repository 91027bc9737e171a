"""The values of a paired optimizer state, moved from the source's parameters to the target's."""

from __future__ import annotations

import math
from collections import defaultdict

import jax
import jax.numpy as jnp
import numpy as np

from bridge._core.errors import BridgeValueError, listing, printable
from bridge._core.leaves import (
    NUMBERS,
    describe,
    dtype_of,
    is_abstract,
    is_key,
    is_traced,
    place,
    placement_of,
    to_host,
)
from bridge._core.types import Array, Leaf, Number, PyTree
from bridge._plan.entries import Entries
from bridge._plan.training import differences
from bridge._plan.training.fields import Carrier, Runner, Uncarried
from bridge._plan.training.laws import Declared, Laws, Observed
from bridge._plan.training.pairing import Part
from bridge._plan.training.probe import Probe, Transformation, Unobservable
from bridge._plan.training.routes import Route, routes_of
from bridge._plan.training.trees import Node, Parameters, Words, tree_of, words_of

# Past this many weights, the optimizer is run on small arrays of the same ranks.
_MOST_PROBED = 2**21


def like(value: Array, old: Leaf | Number) -> jax.Array | Number:
    """`value` with the type and the placement of the leaf that it replaces."""
    if isinstance(old, NUMBERS) and not is_traced(value):
        return value.item()
    sharding, pinned = placement_of(old), placement_of(value)
    if is_key(old) and not is_key(value):
        impl = jax.random.key_impl(jnp.zeros((), dtype_of(old)))
        value = jax.random.wrap_key_data(jnp.asarray(value), impl=impl)
    elif is_key(value) and not is_key(old):
        value = jax.random.key_data(value)
    elif not is_key(old):
        if pinned and sharding and pinned.device_set != sharding.device_set:
            value = to_host(value)
        value = value.astype(dtype_of(old))
    return place(value, sharding)


class Transfer:
    def __init__(self, plan: Entries, run: Runner, root: Part, missing: str) -> None:
        self._run, self._missing = run, missing
        self._targets, self._routes = Parameters(plan.targets), routes_of(plan)
        self._root = root
        self._draws = any(
            _is_random(part.source.read())
            for part in self._root.walk()
            if part.theirs is None and part.source.is_array and math.prod(part.source.shape) <= 4
        )
        self._laws: Laws = Declared()
        self.probe: Probe | None = None
        self._comparison: differences.Comparison | None = None
        self._kept: dict[str, list[str]] = defaultdict(list)
        self._regrouped: dict[str, None] = {}
        self._narrowed: dict[str, None] = {}
        self.unobserved: str | None = None
        self.remarks: list[str] = []

    def observe(self, optimizer: Transformation, is_stated: bool) -> bool:
        """Learn from `optimizer`, if it runs on a tree like the target's parameters."""
        fields = [part for part in self._root.walk() if part.ours]
        flat = tree_of(dict.fromkeys(self._targets.trained, 0.0))
        tree = fields[0].node if fields else flat
        size = sum(math.prod(route.shape) for route in self._routes.values())
        small = Probe(optimizer, tree, self._targets, is_shrunk=True)
        sized = small if size > _MOST_PROBED else Probe(optimizer, tree, self._targets, False)
        comparison = differences.Comparison(sized, small, self._routes)
        try:
            found = set(small.fresh.fields) | set(sized.fresh.fields)
            wanted = {part.keys for part in fields}
            if is_stated and self._root.target and not wanted <= found:
                raise BridgeValueError(
                    f"optimizer= makes no {listing(map('.'.join, sorted(wanted - found)))}, which "
                    "into= has. Give the optimizer that made into=."
                )
            remarks = list(comparison.remarks())
            if not wanted <= set(small.plain.fields):
                raise Unobservable("its state is not that of into=")
        except Unobservable as error:
            self.unobserved = self.unobserved or printable(str(error)[:200])
            return False
        self.remarks += remarks
        self._laws, self.probe, self._comparison = Observed(small), small, comparison
        return True

    def values(self) -> dict[Node, PyTree]:
        """What takes the place of each node of the result."""
        values: dict[Node, PyTree] = {}
        for part in self._root.walk():
            if part.theirs is not None and part.ours is not None:
                values |= self._filled(part)
            elif part.theirs is not None:
                values[part.source] = self._by_path(part)
            elif part.source.unboxed().is_array and not part.children:
                values |= self._shared(part)
        self._remark()
        return values

    def _leaves(self, part: Part, route: Route) -> dict[Words, Array]:
        try:
            comparison = None if self._draws else self._comparison
            if comparison and not comparison.is_elementwise(part.keys, route.name):
                raise Uncarried("it has its parameter's shape, but does not follow its elements")
            leaves = Carrier(part, route, self._laws, self._run).leaves()
            shapes = {place: leaf.shape for place, leaf in leaves.items()}
            if part.ours and leaves:
                wanted = {place: leaf.shape for place, leaf in part.ours[route.name].items()}
                if shapes != wanted:
                    raise Uncarried(
                        f"it would have the shape {listing(shapes.values())}, but into= has "
                        f"{listing(wanted.values())}"
                    )
            return leaves
        except Unobservable as error:
            return self._give_up(part, route.name, Uncarried(f"the optimizer fails: {error}"))
        except Uncarried as error:
            return self._give_up(part, route.name, error)

    def _give_up(self, part: Part, name: str, error: Uncarried) -> dict[Words, Array]:
        if self._missing == "keep":
            self._kept[part.name].append(name)
            return {}
        remedies = {
            "into": "Give into=, the target's fresh state, with values and not only shapes.",
            "optimizer": "Give optimizer=, so that bridge can run it and find out.",
        }
        is_tried = error.needs == "optimizer" and (self.probe or self.unobserved)
        remedy = "" if is_tried or error.needs is None else f"{remedies[error.needs]} "
        raise BridgeValueError(
            f"The optimizer's {part.name} cannot follow {name}: {error}. {remedy}With into= and "
            'missing="keep", it starts afresh.'
        ) from None

    def _filled(self, part: Part) -> dict[Node, PyTree]:
        theirs, ours, values = part.theirs or {}, part.ours or {}, {}
        for name, route in self._routes.items():
            was_here = any(source in theirs for source in route.sources)
            if route.sources and was_here != (name in ours):
                self._regrouped[name] = None
            elif name in ours:
                for spot, value in self._leaves(part, route).items():
                    leaf = ours[name][spot]
                    if route.sources and dtype_of(leaf.value).itemsize < min(
                        each.value.dtype.itemsize for each in _sources(part, route)
                    ):
                        self._narrowed[part.name] = None
                    values[leaf] = like(value, leaf.value)
        self._regrouped |= {name: None for name in ours if name not in self._routes}
        for name, leaves in ours.items():
            if any(is_abstract(leaf.value) and leaf not in values for leaf in leaves.values()):
                raise BridgeValueError(
                    f"The optimizer's {part.name} starts afresh for {name}, but into= has only a "
                    "shape there. Give a state with values."
                )
        return values

    def _by_path(self, part: Part) -> dict[str, PyTree]:
        """With no state to fill, a field is keyed as `get_arrays` keys the target."""
        theirs, result = part.theirs or {}, {}
        mask = next((leaf.value for _, leaf in part.source.leaves() if leaf.is_masked), None)
        for name, route in self._routes.items():
            if theirs and (not route.sources or any(each in theirs for each in route.sources)):
                first = next(iter(_sources(part, route) or next(iter(theirs.values())).values()))
                leaves = {
                    spot: jnp.asarray(value.astype(dtype_of(first.value)))
                    for spot, value in self._leaves(part, route).items()
                }
                result[name] = leaves[()] if () in leaves else list(leaves.values())
            elif mask is not None:
                result[name] = mask
        return result

    def _shared(self, part: Part) -> dict[Node, PyTree]:
        """A leaf that is about the whole run, such as a count or a learning rate."""
        source, target = part.source.unboxed(), part.node.unboxed()
        value = source.read()
        is_random = _is_random(value)
        if is_random:
            self.remarks.append(
                f"The optimizer draws random numbers. Its {part.name} is carried, but each draw "
                "may fall on other weights, so the losses will not be the source's exactly"
            )
        elif value.size > 1 and jnp.issubdtype(value.dtype, jnp.inexact) and not _is_setting(part):
            if self._missing == "keep":
                self._kept[part.name].append("all parameters")
                return {}
            raise BridgeValueError(
                f"The optimizer's {part.name} belongs to no parameter of the plan's source. Give "
                "the state that was made for the source's parameters. What optax.flatten holds "
                'cannot be carried; with into= and missing="keep", it starts afresh.'
            )
        if part.target is None:
            return {}
        if not is_random and value.shape != target.shape:
            raise BridgeValueError(
                f"The optimizer's {part.name} is {describe(value)}, but {describe(target.value)} "
                "in into=. Make into= with the source's settings."
            )
        return {target: like(value, target.value)}

    def steps_taken(self) -> int | None:
        leaves = {
            tuple(word for key in part.keys for word in words_of(key)): part.source.unboxed()
            for part in self._root.walk()
            if part.theirs is None and part.source.unboxed().is_array
        }
        starts = {words: 0 for words in leaves if words[-1:] == ("count",)}
        if self.probe:
            try:
                starts = self.probe.counters()
            except Unobservable:
                starts = {}
        counts = [int(leaves[words].read()) - n for words, n in starts.items() if words in leaves]
        if not counts:
            self.remarks.append(
                "The source's state does not count its steps, so into.step is unchanged. Give "
                "step= to set it"
            )
        return max(counts, default=None)

    def _remark(self) -> None:
        if self._regrouped:
            self.remarks.append(
                f"A mask or label picks other weights after the port: {listing(self._regrouped)} "
                "is not in the optimizer's group that it was in, so its state is not carried. For "
                "the source's choice, make the mask with plan.apply_labels"
            )
        for field, names in self._kept.items():
            self.remarks.append(f"The optimizer's {field} starts afresh for {listing(names)}")
        if self._narrowed:
            self.remarks.append(f"into= holds {listing(self._narrowed)} in a narrower type")
        if self._laws.assumed:
            self.remarks.append(
                f"{listing(sorted(self._laws.assumed))} is taken to sum plain gradients, as in "
                "Adam. Give optimizer= to have that checked"
            )
        if self._root.target is not None:
            self.remarks += differences.of_the_plan(self._routes)
        if self.probe is None:
            self.remarks += differences.of_the_state(self._root, self._routes)
            if self.unobserved and any(route.is_regrouped for route in self._routes.values()):
                self.remarks.append(
                    f"The optimizer does not run on made-up gradients ({self.unobserved}), so it "
                    "is unchecked whether it trains joined or split arrays as it did"
                )


def _is_random(value: Array) -> bool:
    return is_key(value) or (value.dtype == np.uint32 and value.shape == (2,))


def _sources(part: Part, route: Route) -> list[Node]:
    theirs = part.theirs or {}
    return [leaf for name in route.sources for leaf in theirs.get(name, {}).values()]


def _is_setting(part: Part) -> bool:
    """Such as Muon's coefficients: an array beside the fields that follow the parameters."""
    if any(each.node.key == "hyperparams" for each in part.above()):
        return True
    return part.owner is not None and any(
        each.theirs is not None for each in part.beside().values()
    )
