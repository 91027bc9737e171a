"""The old model as something to run again, with other settings and other inputs."""

from __future__ import annotations

import abc
import dataclasses
import inspect
from collections.abc import Callable, Hashable, Mapping

import jax

from bridge._core.inside import structure_of
from bridge._core.leaves import is_array
from bridge._core.model import Model
from bridge._core.modes import flags_for
from bridge._core.types import PyTree
from bridge._translate.draft import Example
from bridge._translate.hoisting.dialect import Dialect
from bridge._translate.hoisting.facts import Facts
from bridge._translate.hoisting.printer import Rules
from bridge._translate.hoisting.program import Scope, Unit
from bridge._translate.hoisting.tracing import Tracer
from bridge._translate.hoisting.writer import Writer

# For a class and the key of one of its instances: the arguments that it has gained, as text.
Needs = Callable[[Unit, Hashable], dict[str, str]]


@dataclasses.dataclass(frozen=True)
class Setting:
    """One configuration.

    Attributes:
        name: What was changed. It is also the first part of the key of each of its layers.
        values: What replaces the model's own settings.
    """

    name: str
    values: Mapping[Hashable, object]
    example: Example


class Subject(abc.ABC):
    dialect: Dialect
    rules: Rules

    def __init__(self, old: Model) -> None:
        self.old = old
        self.tracer = Tracer(self.dialect)

    def flags(
        self, signature: inspect.Signature, example: Example, mode: str, skip: int
    ) -> dict[str, object]:
        """The keywords that put the model in a mode, and those that its view has bound."""
        options = structure_of(self.old).options
        names = list(signature.parameters)[skip + len(example.args) :]
        chosen = options.modes.get().get(mode) if options.modes else None
        return {
            **(flags_for(mode, names) if chosen is None else chosen),
            **dict(options.bound.get()),
        }

    def trace(self, setting: Setting, example: Example, mode: str, facts: Facts) -> PyTree:
        """The shapes of the model's arrays. What its run shows is added to `facts`."""
        self.tracer.watch(self.entry())
        return self.tracer.trace(lambda: self.run(setting, example, mode), setting.name, facts)

    def may_become(self, old: str, new: str) -> bool:
        """Whether one piece of new code can serve both values of a setting."""
        return True

    def can_rebuild(self, path: tuple[Hashable, ...], other: tuple[Hashable, ...]) -> bool:
        """Whether one call can make the new model with both of these settings changed."""
        return True

    def variant(
        self, writer: Writer, setting: Setting, needs: Needs, facts: Facts
    ) -> tuple[Model, str, Example]:
        """The old model in another configuration, the text that makes the new one, and an input."""
        old = self.initialised(setting, setting.example, None)
        return old, self.construction(writer, setting, needs, facts), setting.example

    @abc.abstractmethod
    def entry(self) -> Callable[..., object]:
        """The class or the function that is the model."""

    @abc.abstractmethod
    def settings(self, facts: Facts) -> dict[Hashable, object]:
        """What can be changed, with the present values."""

    @abc.abstractmethod
    def run(self, setting: Setting, example: Example, mode: str) -> PyTree: ...

    @abc.abstractmethod
    def initialised(self, setting: Setting, example: Example, key: jax.Array | None) -> Model:
        """With new weights, or with only their shapes if there is no key."""

    @abc.abstractmethod
    def root(self, writer: Writer) -> tuple[Unit | None, list[Scope]]:
        """The model's class, and the methods that its user calls."""

    @abc.abstractmethod
    def construction(
        self, writer: Writer, setting: Setting, values: Needs, facts: Facts
    ) -> str: ...


def on_shapes(function: Callable[[Example, jax.Array], PyTree], example: Example) -> PyTree:
    """Run a function of an example and a key, with only the shapes of the example's arrays."""
    tree: PyTree
    leaves, tree = jax.tree.flatten((example.args, example.kwargs))
    arrays = {i: leaf for i, leaf in enumerate(leaves) if is_array(leaf)}

    def run(traced: dict[int, jax.Array]) -> PyTree:
        args, kwargs = tree.unflatten([traced.get(i, leaf) for i, leaf in enumerate(leaves)])
        return function(Example(args, kwargs), jax.random.key(0))

    return jax.eval_shape(run, arrays)
