"""The modules that a transformed function makes. Their arguments are the model's settings."""

from __future__ import annotations

import ast
import dataclasses
import types

import haiku as hk

from bridge._translate.hoisting.facts import Activation, Facts
from bridge._translate.hoisting.haiku_layers import STOCKS
from bridge._translate.hoisting.instrument import Instruments
from bridge._translate.hoisting.syntax import parameters


@dataclasses.dataclass(frozen=True)
class Construction:
    """A call of a module's constructor, whose arguments can be changed for a trace."""

    cls: type
    path: str
    arguments: dict[str, object]


def constructions(
    function: types.FunctionType, facts: Facts, instruments: Instruments
) -> dict[ast.AST, Construction]:
    """By call: those in `function`, and the `super().__init__` calls that they lead to."""
    top = instruments.node_of(function)
    found: dict[ast.AST, Construction] = {}
    for activation in _constructors(facts):
        module, caller = activation.module, activation.caller
        if module is None or caller is None:
            continue
        calls = [made.node for made in caller.made.values() if made.value is module]
        is_known = any(known.path == module.module_name for known in found.values())
        is_base = is_known and caller.activation.module is module
        if calls and calls[0] not in found and (caller.activation.node is top or is_base):
            owner = instruments.sources[activation.node].parents[activation.node]
            cls = next(c for c in type(module).__mro__ if c.__name__ == vars(owner)["name"])
            names = [arg.arg for arg in parameters(activation.node)[1:] if arg.arg != "name"]
            given = {name: activation.steps[0].names[name] for name in names}
            found[calls[0]] = Construction(cls, module.module_name, given)
    for made in (m for a in facts.activations.get(top or ast.Pass(), ()) for m in a.made):
        if isinstance(made.value, hk.Module) and dataclasses.is_dataclass(cls := type(made.value)):
            names = [f.name for f in dataclasses.fields(cls) if f.init and f.name != "name"]
            given = {name: getattr(made.value, name) for name in names}
            found.setdefault(made.node, Construction(cls, made.value.module_name, given))
    return found


def _constructors(facts: Facts) -> list[Activation]:
    """The runs of those of the model's own that name all their arguments, in order."""
    found = [
        activation
        for activations in facts.activations.values()
        for activation in activations
        if getattr(activation.node, "name", "") == "__init__"
        if type(activation.module) not in STOCKS
        if not (activation.node.args.vararg or activation.node.args.kwarg)
    ]
    return sorted(found, key=lambda activation: activation.time)
