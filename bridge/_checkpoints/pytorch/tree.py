"""What `torch.save` was given, as arrays under the names that a `state_dict` has for them."""

from __future__ import annotations

import dataclasses
from collections.abc import Hashable, Iterable, Iterator

from bridge._checkpoints.extras import TORCH_NOTES, Extras
from bridge._checkpoints.numbers import COLLECTION as NUMBERS
from bridge._checkpoints.opcodes import StandIn, Unpickled
from bridge._checkpoints.pickles import Walk
from bridge._checkpoints.pytorch.containers import Contents, contents_of
from bridge._checkpoints.pytorch.tensors import Tensors, is_tensor, refusal, unwrapped
from bridge._checkpoints.stored import Source, Stored, check_count
from bridge._core.garbage import uncollected
from bridge._core.lazy import Lazy
from bridge._core.path import Keys, split_name

_MODULE_PARTS = ("_parameters", "_buffers", "_modules")
_OPTIMIZER_PARTS = {"state", "param_groups"}


def _items_of(mapping: Unpickled) -> dict[Hashable, Unpickled]:
    """Those of a dict or an `OrderedDict`, which Python 2 wrote as a list of pairs."""
    if isinstance(mapping, StandIn):
        return dict(mapping.args[0]) if mapping.args else mapping.items
    return dict(mapping)


def _state_of_module(node: StandIn) -> dict[Hashable, Unpickled] | None:
    """Its parameters, persistent buffers and children, if `node` is a module of any class."""
    for fields in (node.state, *node.args[:1]):  # A `GraphModule` passes them to a function.
        if type(fields) is dict and all(part in fields for part in _MODULE_PARTS):
            names = fields.get("_non_persistent_buffers_set", [])
            skipped = set(names.args[0] if isinstance(names, StandIn) else names)
            parameters, buffers, children = (_items_of(fields[part]) for part in _MODULE_PARTS)
            return parameters | {k: v for k, v in buffers.items() if k not in skipped} | children
    return None


class _Walk(Walk):
    def __init__(self, source: Source, contents: Contents) -> None:
        super().__init__(contents.pickle)
        self._tensors = Tensors(source, contents)
        self._entered: set[int] = set()
        self._settings: dict[int, StandIn] = {}

    def leaves(self, node: Unpickled, keys: Keys, depth: int) -> Iterator[Stored]:
        # Settings refer to their parents and to each other, so the ways to one are countless.
        if id(node) in self._entered or id(node) in self._settings:
            return
        is_object, has_arrays = isinstance(node, StandIn), False
        fields = (node.state or node.items) if is_object else node
        is_optimizer = type(fields) is dict and fields.keys() >= _OPTIMIZER_PARTS
        self._entered.add(id(node))
        for item in super().leaves(node, keys, depth):
            if isinstance(node, int | float):
                item.collection = NUMBERS
            item.is_optimizer |= is_optimizer
            has_arrays |= item.collection != NUMBERS
            yield item
        self._entered.remove(id(node))
        if is_object and not has_arrays:
            self._settings[id(node)] = node

    def inside(self, node: StandIn, keys: Keys, depth: int) -> Iterator[Stored]:
        module, name = node.kind
        if is_tensor(node):
            yield from self._tensor(node, keys, depth)
        elif module.startswith("torch.") and "quantized" in module.split("."):
            # Its weights are packed apart from its parameters.
            raise refusal(_split(keys), "a quantized module", "the model before it is quantized")
        elif (state := _state_of_module(node)) is not None:
            yield from self.leaves(state, keys, depth)
        elif (module, name) != ("torch", "device"):
            if type(node.state) is dict and name == "OrderedDict":
                node.state.pop("_metadata", None)  # The version of each module's class.
            yield from super().inside(node, keys, depth)

    def _tensor(self, node: StandIn, keys: Keys, depth: int) -> Iterator[Stored]:
        plain, dtype = unwrapped(node)
        if isinstance(plain, StandIn) and is_tensor(plain):
            items = [Stored(keys, self._tensors.array(plain, _split(keys)))]
        else:
            items = list(self.leaves(plain, keys, depth))
        for item in items:
            yield item if dtype is None else item.holding(item.data.astype(dtype))


def _split(keys: Keys) -> Keys:
    return tuple(
        part for key in keys for part in (split_name(key, r"\.") if type(key) is str else (key,))
    )


def _untied(source: Source) -> list[Stored]:
    with uncollected():
        contents = contents_of(source)
        found = list(_Walk(source, contents).leaves(contents.root, (), 0))
    check_count(len(found))
    for item in found:
        item.keys = item.spelling = _split(item.keys)
    # So that a safetensors copy has PyTorch's names, and Transformers takes it.
    extras = Extras(TORCH_NOTES, {(item.keys, item.collection): _name_of(item) for item in found})
    for item in found:
        item.extras = extras
    return found


def _name_of(item: Stored) -> str:
    return ".".join(map(str, item.keys))


def tied(items: Iterable[Stored]) -> list[Stored]:
    """Those that are one array, as one item with aliases. An optimizer's name for it comes last."""
    groups: dict[Lazy, list[Stored]] = {}
    for item in items:
        groups.setdefault(item.data, []).append(item)
    found = []
    for group in groups.values():
        first, *others = sorted(group, key=lambda item: item.is_optimizer)
        aliases = (*first.aliases, *(other.keys for other in others))
        found.append(dataclasses.replace(first, aliases=aliases) if others else first)
    return found


def read(source: Source) -> list[Stored]:
    if not (found := _untied(source)):
        raise ValueError("it holds no arrays")
    return tied(found)


def read_named(source: Source) -> dict[str, Stored]:
    return {_name_of(item): item for item in _untied(source)}
