"""What a PyTorch optimizer holds: live, as its `state_dict`, or in a file."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from bridge._core.errors import BridgeTypeError, BridgeValueError, listing
from bridge._core.foreign import as_array
from bridge._core.inside import optimizer_state
from bridge._core.types import PyTree, Shape
from bridge._plan.training.trees import Node, tree_of

_ADAM, _SGD = {"lr", "betas", "eps", "amsgrad"}, {"lr", "momentum", "dampening", "nesterov"}
_FIELDS = {"step", "exp_avg", "exp_avg_sq", "max_exp_avg_sq", "momentum_buffer"}
# Settings that only one optimizer has, to name it by.
_TELLING = {
    "momentum_decay": "NAdam",
    "centered": "RMSprop",
    "lr_decay": "Adagrad",
    "rho": "Adadelta",
    "etas": "Rprop",
    "lambd": "ASGD",
    "history_size": "LBFGS",
    "beta2_decay": "Adafactor",
    "ns_steps": "Muon",
}


@dataclasses.dataclass(frozen=True)
class Settings:
    """Of one parameter group. For SGD, `b1` is the momentum and `b2` is `None`.

    Attributes:
        is_decoupled: `None` if the state is from a PyTorch that did not say.
    """

    lr: float
    b1: float
    b2: float | None
    eps: float
    weight_decay: float
    is_decoupled: bool | None
    is_amsgrad: bool
    is_nesterov: bool
    maximizes: bool


@dataclasses.dataclass(eq=False)
class Held:
    """One of the optimizer's parameters.

    Attributes:
        number: Its position, counted through all the groups.
        names: What it is called, or `None` if the optimizer does not know.
        fields: Its state. Empty if it was never updated.
    """

    number: int
    names: list[str] | None
    settings: Settings
    fields: dict[str, Node]
    step: int | None

    @property
    def shape(self) -> Shape | None:
        return next((leaf.shape for leaf in self.fields.values()), None)


def held_by(opt_state: PyTree, module: object) -> list[Held] | None:
    """`None` if `opt_state` is not PyTorch's."""
    if (live := optimizer_state(opt_state, module)) is not None:
        opt_state = live
    is_file = hasattr(opt_state, "stored")
    if not is_file and not isinstance(opt_state, Mapping):
        return None
    found = dict(_states(_plain(tree_of(opt_state)) if is_file else opt_state, ()))
    if len(found) > 1:
        raise BridgeValueError(
            f"There are several PyTorch optimizers, under {listing(found)}. Give one: from a file, "
            f'with bridge.load(path, root="{next(iter(found))}").'
        )
    return next((list(_parameters(state)) for state in found.values()), None)


def _plain(node: Node) -> PyTree:
    """A file's tree as dicts, with nodes for its arrays."""
    return node if node.is_array else {child.key: _plain(child) for child in node.children}


def _states(tree: object, above: tuple[str, ...]) -> Iterator[tuple[str, Mapping[str, Any]]]:
    if isinstance(tree, Mapping) and "param_groups" in tree:
        yield ".".join(above), tree
    elif isinstance(tree, Mapping | list):
        for key, child in tree.items() if isinstance(tree, Mapping) else enumerate(tree):
            yield from _states(child, (*above, str(key)))


def _listed(items: Any) -> list[Any]:
    return [items[key] for key in sorted(items, key=int)] if type(items) is dict else list(items)


def _node(value: object) -> Node:
    return value if isinstance(value, Node) else Node("", as_array(value))


def _number(value: object) -> float:
    return float(np.asarray(_node(value).read()).item())


def _parameters(state: Mapping[str, Any]) -> Iterator[Held]:
    fields = {str(number): each for number, each in state.get("state", {}).items()}
    position = 0
    for group in _listed(state["param_groups"]):
        if not (numbers := _listed(group.get("params", ()))):
            continue
        settings = _settings(group, {key for each in fields.values() for key in each})
        names = group.get("aliases") or [[name] for name in group.get("param_names", ())]
        for i, number in enumerate(numbers):
            own = fields.get(number if type(number) is str else str(int(_number(number))), {})
            arrays = {k: _node(v) for k, v in own.items() if k != "step" and v is not None}
            step = round(_number(own["step"])) if "step" in own else None
            known = names[i] if names else None
            if not names and type(number) is str:
                known = [number]  # A distributed checkpoint has names in the place of numbers.
            yield Held(position, known, settings, arrays, step)
            position += 1


def _settings(group: Mapping[str, Any], fields: set[str]) -> Settings:
    if not (group.keys() >= _ADAM or group.keys() >= _SGD) or not fields <= _FIELDS:
        kind = next((name for key, name in _TELLING.items() if key in group), None)
        kind = kind or f"an optimizer with {listing(sorted(fields) or group)}"
        raise BridgeTypeError(
            f"The state of {kind} cannot be carried; that of PyTorch's Adam, AdamW and SGD can. "
            "Start Optax's state afresh."
        )

    def setting(name: str) -> float:
        return _number(group.get(name, 0))

    if setting("dampening") and setting("momentum"):
        raise BridgeValueError(
            f"PyTorch's SGD has dampening={setting('dampening'):g}, which Optax's lacks. Divide "
            "each momentum_buffer by 1 - dampening, multiply lr by it, and set dampening to 0."
        )
    is_adam = "betas" in group
    b1, b2 = map(_number, _listed(group["betas"])) if is_adam else (setting("momentum"), None)
    is_told = "decoupled_weight_decay" in group or not is_adam
    return Settings(
        setting("lr"),
        b1,
        b2,
        setting("eps"),
        setting("weight_decay"),
        bool(setting("decoupled_weight_decay")) if is_told else None,
        bool(setting("amsgrad")),
        bool(setting("nesterov")),
        bool(setting("maximize")),
    )
