"""What a file holds beside its arrays, which its own library needs to find again in a copy."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterable, Mapping

from bridge._core.path import Keys

Names = tuple[str, ...]
Blank = dict[str, None] | str | int | float | None


@dataclasses.dataclass(frozen=True, eq=False)
class Extras:
    """Each array of a file points to these, so they last for as long as it is only copied or cast.

    Attributes:
        notes: safetensors' metadata, such as the `format` that Transformers asks for.
        names: The name in a safetensors file, by an array's keys and collection.
        places: Likewise, the nested keys in a msgpack file.
        blanks: What else a Flax state dict holds: empty containers, `None` and settings.
    """

    notes: Mapping[str, str] = dataclasses.field(default_factory=dict)
    names: Mapping[tuple[Keys, str | None], str] = dataclasses.field(default_factory=dict)
    places: Mapping[tuple[Keys, str | None], Names] = dataclasses.field(default_factory=dict)
    blanks: Mapping[Names, Blank] = dataclasses.field(default_factory=dict)


NO_EXTRAS = Extras()
# How Transformers marks the safetensors of a tree of JAX arrays, and those of PyTorch.
FLAX_NOTES, TORCH_NOTES = {"format": "flax"}, {"format": "pt"}


def merged(every: Iterable[Extras]) -> Extras:
    distinct = dict.fromkeys(every)
    return Extras(
        {key: value for each in distinct for key, value in each.notes.items()},
        {key: value for each in distinct for key, value in each.names.items()},
        {key: value for each in distinct for key, value in each.places.items()},
        {key: value for each in distinct for key, value in each.blanks.items()},
    )
