"""`compare`: two filled models side by side, in eval or in training."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from bridge._core.errors import BridgeValueError, listing
from bridge._core.leaves import is_inexact, is_key, to_host
from bridge._core.model import Model
from bridge._core.progress import Progress
from bridge._plan import steps as recipes
from bridge._port import outputs, statistics
from bridge._port.causes import Difference
from bridge._port.diagnose import Diagnosis, located
from bridge._port.machine import Machine
from bridge._port.port import port
from bridge._port.report import Check, Divergence, Report
from bridge._port.result import PortError
from bridge._port.trace import Kind, Node, ancestors
from bridge._port.verify import Pair, filled, float_positions, loaded


def compare(
    a: Any,
    b: Any,
    /,
    *args: Any,
    kwargs: Mapping[str, Any] | None = None,
    target_args: tuple[Any, ...] | None = None,
    target_kwargs: Mapping[str, Any] | None = None,
    key: Any = None,
    grads: bool = False,
    mode: str = "eval",
) -> Report:
    """Check that two models compute the same on an example, and say where they first do not.

    The report calls `a` the source and `b` the target. Other arguments are those of `port`.

    Args:
        a: A `Model`, or what `view` takes alone.
        b: The other one.
        *args: The example.
        kwargs: Its keyword arguments.
        target_args: The same example as `b` takes it.
        target_kwargs: Likewise, for the keyword arguments.
        key: The key for both models.
        grads: Also compare the gradients of the weights and of the input.
        mode: With `"train"`, compare training outputs, dropout rates and the state that a step
            writes. Frameworks draw different masks, so dropout runs with every unit kept.
    """
    if mode not in ("eval", "train"):
        raise BridgeValueError(f'mode is "eval" or "train", not {mode!r}.')
    example = (args, kwargs, target_args, target_kwargs, key)
    pair = Pair(a, b, *example, mode)
    models, report = (pair.source, filled(pair.target, "target")), pair.report
    arrays = [list(model._arrays) for model in models]
    if mode == "train":
        arrays = [statistics.settled(model, model._arrays) for model in models]
    with Progress("Comparing"):
        source, target = (
            loaded(
                pair.trace(i, arrays[i], float_positions(model)),
                model,
                arrays[i],
                with_state=mode == "train",
            )
            for i, model in enumerate(models)
        )
        pair.note_near_misses(source, target)
        masks = [_dropout_masks(machine) for machine in (source, target)] if mode == "train" else []
        if any(masks):
            _compare_dropout(pair, source, target, masks)
        else:
            pair.check(f"outputs in {mode}", (arrays[0], arrays[1]), pair.examples.given)
        if report.checks[-1].ok:
            report.layers = Diagnosis(
                source, target, list(target.graph.outputs.values()), 10 * pair.base_tolerance
            ).layers()
        else:
            found = pair.explain(source, target, report.checks[-1].error)
            report.first_divergence = report.first_divergence or found
        if mode == "train" and report.ok:
            _compare_state(pair, source, target)
        if grads and report.ok:
            if any(masks):
                report.notes.append("The masks differ, so gradients were compared in eval mode.")
            _compare_gradients(Pair(a, b, *example) if any(masks) else pair, pair, example)
    return report


def _dropout_masks(machine: Machine) -> list[tuple[float, Node]]:
    """Each comparison of random numbers with a constant, and the share of units that it drops."""
    random: set[Node] = set()
    found = []
    for node in machine.nodes:
        if node.op.startswith(("random_bits", "threefry")) or not random.isdisjoint(node.inputs):
            numbers = [each.number_value() for each in node.inputs]
            if (
                node.op in ("lt", "le", "gt", "ge")
                and node.inputs[0].is_float
                and numbers.count(None) == 1
            ):
                keeps_low = (node.op in ("lt", "le")) == (numbers[0] is None)
                threshold = numbers[1] if numbers[0] is None else numbers[0]
                found.append((1 - (threshold or 0) if keeps_low else threshold or 0, node))
            elif node.kind is not Kind.ACTIVATION:
                random.add(node)
    return found


def _compare_dropout(pair: Pair, source: Machine, target: Machine, masks: Any) -> None:
    rates = [sorted({round(rate, 4) for rate, _ in side if rate > 0}) for side in masks]
    sizes = [sum(node.size for rate, node in side if rate > 0) for side in masks]
    if rates[0] != rates[1] or sizes[0] != sizes[1]:
        cause = (
            f"another dropout rate: {listing(rates[0])} in the source, {listing(rates[1])} in the "
            "target"
            if rates[0] != rates[1]
            else (
                f"another dropout: {sizes[0]} independent draws in the source, {sizes[1]} in the "
                "target"
            )
        )
        nodes = [
            next(
                (machine.consumers[n][0] for r, n in side if round(r, 4) not in other),
                side[0][1] if side else None,
            )
            for machine, side, other in zip((source, target), masks, rates[::-1], strict=True)
        ]
        pair.report.first_divergence = located(Difference(cause, *nodes), source, target)
    for _, node in (*masks[0], *masks[1]):
        node.value = np.ones(node.shape, bool)
    theirs, ours = source.outputs(), target.outputs()
    pair.report.checks.append(
        Check(
            "outputs in train, all units kept",
            pair.difference(ours, theirs),
            5 * pair.base_tolerance,
        )
    )


def _updates(model: Model, machine: Machine) -> dict[str, tuple[np.ndarray, np.ndarray]]:
    """The float state that a step changes, sorted: its new values, and its changes."""
    sums = {s.hidden for s in statistics.statistics_of(model).values() if s.hidden != s.value}
    found = {}
    for name, node in machine.graph.state.items():
        if node.is_float and name not in sums and name in model:
            new, old = (
                machine.value(node),
                machine.value(machine.graph.leaves[model._layout.index[name]]),
            )
            if new.shape != old.shape or (new != old).any():
                found[name] = (
                    np.sort(new.real, None),
                    np.sort((new - old if new.shape == old.shape else new).real, None),
                )
    return found


def _compare_state(pair: Pair, source: Machine, target: Machine) -> None:
    theirs, ours = _updates(pair.source, source), _updates(pair.target, target)
    if not (theirs or ours):
        return
    # Pooled, since one model may stack the layers that the other keeps apart.
    pooled = [
        np.sort(np.concatenate([np.zeros(0), *(new for new, _ in side.values())]))
        for side in (ours, theirs)
    ]
    error = outputs.error_between(*pooled)
    pair.report.checks.append(Check("state after a training step", error, pair.base_tolerance))
    if error <= pair.base_tolerance:
        return

    def unmatched(side: Any, other: Any) -> str | None:
        names = (
            n
            for n in side
            if all(
                outputs.error_between(side[n][0], o[0]) > pair.base_tolerance
                for o in other.values()
            )
        )
        return next(names, next(iter(side), None))

    def momentum(machine: Machine, name: str | None) -> str:
        nodes = (
            ancestors(
                [machine.graph.state[name]],
                lambda n: n.is_weights or n.op not in ("add", "mul", "div"),
            )
            if name
            else []
        )
        return (
            listing(dict.fromkeys(f"{n.affine[0]:g}" for n in nodes if n.kind is Kind.VIEW))
            if name
            else "no update"
        )

    a, b = unmatched(theirs, ours), unmatched(ours, theirs)
    lines = [m.graph.state[name].line() if name else None for m, name in ((source, a), (target, b))]
    cause = (
        f"a training step writes other state. The momentum is {momentum(source, a)} in the source "
        f"and {momentum(target, b)} in the target; if those agree, the statistic itself differs"
    )
    pair.report.first_divergence = Divergence(cause, b, lines[1], a, lines[0])


def _gradients(pair: Pair, side: int) -> tuple[dict[str, np.ndarray], list[np.ndarray]]:
    """Of a loss that does not depend on the outputs' layout, by parameter and by input."""
    model, data = (pair.source, pair.target)[side], pair.examples.given[side].arrays()
    chosen = [
        i for i in model._layout.by_collection.get("params", ()) if is_inexact(model._arrays[i])
    ]
    floats = [i for i, x in enumerate(data) if not is_key(x) and is_inexact(x)]

    def loss(weights: dict[int, Any], inputs: dict[int, Any]) -> Any:
        arrays = [weights.get(i, array) for i, array in enumerate(model._arrays)]
        results, _ = pair.functions[side](
            arrays, [inputs.get(i, x) for i, x in enumerate(data)], pair.key
        )
        wide = [jnp.real(y).astype("float32") for y in results if is_inexact(y)]
        return sum((jnp.tanh(y) + jnp.cos(y)).sum() for y in wide) + 0.0

    with jax.default_matmul_precision("highest"):
        found = jax.jit(jax.grad(loss, (0, 1)))(
            {i: model._arrays[i] for i in chosen}, {i: data[i] for i in floats}
        )
    host = jax.tree.map(lambda g: recipes.widened(to_host(g)), found)
    return {model._layout.names[i]: g for i, g in host[0].items()}, list(host[1].values())


def _compare_gradients(pair: Pair, reporting: Pair, example: Any) -> None:
    report, tolerance = reporting.report, 10 * reporting.base_tolerance
    (theirs, their_inputs), (ours, our_inputs) = _gradients(pair, 0), _gradients(pair, 1)
    args, kwargs, target_args, target_kwargs, key = example
    try:
        plan = port(
            pair.source,
            pair.target,
            *args,
            kwargs=kwargs,
            target_args=target_args,
            target_kwargs=target_kwargs,
            key=key,
        ).plan
    except PortError as error:
        cause = (
            "the weights cannot be paired, so neither can their gradients: "
            f"{error.report.first_divergence}"
        )
        report.first_divergence = Divergence(cause)
        return
    given = {
        name: recipes.widened(jnp.asarray(to_host(pair.source[name].value))) for name in pair.source
    }

    def through_plan(weights: dict[str, Any]) -> dict[str, Any]:
        return {
            name: recipes.run(plan._steps[name], {**given, **weights}.__getitem__, jnp)
            for name in ours
        }

    # By the chain rule, the target's gradients pulled back through the plan are the source's.
    _, pull_back = jax.vjp(through_plan, {name: given[name] for name in theirs})
    (expected,) = pull_back(ours)
    dropped = {name for steps, _ in plan._requirements for name in recipes.sources_of(steps)}
    scale = max((float(np.abs(g).max(initial=0)) for g in theirs.values()), default=0) or 1
    errors = {
        n: float(np.abs(g - expected[n]).max(initial=0)) / scale
        for n, g in theirs.items()
        if n not in dropped
    }
    errors = {name: np.inf if np.isnan(error) else error for name, error in errors.items()}
    report.checks.append(
        Check("gradients of the weights", max(errors.values(), default=0.0), tolerance)
    )
    if len(our_inputs) == len(their_inputs) > 0:
        found = (
            outputs.best_layout(a, b, pair.examples.transposed)[1]
            for a, b in zip(our_inputs, their_inputs, strict=True)
        )
        report.checks.append(Check("gradients of the input", max(found), tolerance))
    if not report.ok:
        worst = max(errors, key=errors.__getitem__, default=None)
        twin = next(
            (name for name, steps in plan._steps.items() if worst in recipes.sources_of(steps)),
            None,
        )
        cause = (
            "the outputs agree but the gradients do not: look for stop_gradient or a custom "
            "derivative"
        )
        report.first_divergence = Divergence(cause, twin, None, worst, None)
