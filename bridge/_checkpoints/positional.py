"""The order of a model's leaves in `.eqx` files, which store no names."""

from __future__ import annotations

import jax

from bridge._core.errors import BridgeValueError
from bridge._core.inside import arrays_of, structure_of, switched
from bridge._core.leaves import NUMBERS, is_array, spec_of
from bridge._core.model import Model
from bridge._core.path import write
from bridge._core.structure import make_structure
from bridge._core.tree import path_key
from bridge._core.types import Leaf, NativeModel, Number


class Records:
    """What Equinox writes for a model: its arrays, and the Python numbers among its leaves."""

    def __init__(self, model: Model) -> None:
        if model.backend == "paths" and not all(name.isdigit() for name in model):
            raise BridgeValueError(
                "An .eqx file has no names, only the order of a model's leaves, which a dict of "
                "paths does not have. Give the model itself, or use another format."
            )
        self.model = model
        skeleton, tags = skeleton_of(model)
        position = {id(tag): i for i, tag in enumerate(tags)}
        keyed, self._treedef = jax.tree_util.tree_flatten_with_path(skeleton)
        if not position.keys() <= {id(leaf) for _, leaf in keyed}:
            # No pytree, as a PyTorch module is not, so the view gives the order.
            keyed, self._treedef = jax.tree_util.tree_flatten_with_path(
                Model(structure_of(model), tags)
            )
        if model.backend == "paths":
            keyed.sort(key=lambda item: int(item[0][0].key))
        self._leaves = [leaf for _, leaf in keyed]
        self._recorded = [
            i for i, leaf in enumerate(self._leaves) if is_array(leaf) or isinstance(leaf, NUMBERS)
        ]
        self.positions = [position.get(id(self._leaves[i])) for i in self._recorded]
        self.names = [write(map(path_key, keyed[i][0])) for i in self._recorded]
        self.values = [
            self._leaves[i] if p is None else arrays_of(model)[p]
            for i, p in zip(self._recorded, self.positions, strict=True)
        ]

    def filled(self, values: list[Leaf | Number]) -> Model:
        arrays: list[Leaf | Number] = list(arrays_of(self.model))
        leaves = list(self._leaves)
        for i, position, value in zip(self._recorded, self.positions, values, strict=True):
            if position is not None:
                arrays[position] = value
            elif isinstance(leaves[i], NUMBERS):
                leaves[i] = value
        model = Model(structure_of(self.model), arrays)
        pairs = zip(leaves, self._leaves, strict=True)
        if any(isinstance(a, NUMBERS) and a != b for a, b in pairs):
            # As in Equinox, settings such as a dropout rate come from the file too.
            model = with_skeleton(model, jax.tree.unflatten(self._treedef, leaves))
        return model if model.mode is None else switched(model, model.mode)


def skeleton_of(model: Model) -> tuple[NativeModel, list[jax.ShapeDtypeStruct]]:
    """The native tree with a tag in the place of each array, and the tags."""
    tags = [spec_of(array) for array in arrays_of(model)]
    return Model(structure_of(model), tags).unwrap(), tags


def with_skeleton(model: Model, skeleton: NativeModel) -> Model:
    """`model` with the settings of a changed skeleton."""
    structure = structure_of(model)
    native = structure.native(arrays_of(model))
    is_pair = len(native) > 1 and model.backend == "equinox"
    entries, _, static = structure.backend.split(
        *(skeleton if is_pair else (*native[:-1], skeleton))
    )
    if len(entries) != len(arrays_of(model)):
        raise BridgeValueError(
            "The file's settings differ from the model's, and loading them would undo a tie."
        )
    return Model(
        make_structure(structure.backend, static, entries, structure.options), arrays_of(model)
    )
