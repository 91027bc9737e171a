"""Reading arrays onto devices. A process reads only the slices that its own devices hold."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence

import jax

from bridge._checkpoints.stored import Stored
from bridge._checkpoints.streaming import assembled
from bridge._core import boxes
from bridge._core.boxes import Box
from bridge._core.leaves import is_key, placement_of
from bridge._core.progress import Progress
from bridge._core.types import Leaf, Shape

Sharding = jax.sharding.Sharding
# The bytes that are decoded at one time are a quarter of all, within these bounds.
_MIN_AHEAD, _MAX_AHEAD = 2**26, 2**32


def _slices(sharding: Sharding | None, shape: Shape) -> dict[Box, list[Sharding | None]]:
    """Each slice that this process holds, with the places that hold it."""
    if sharding is None:
        return {boxes.whole(shape): [None]}
    found: dict[Box, list[Sharding | None]] = defaultdict(list)
    for device, index in sharding.addressable_devices_indices_map(shape).items():
        box = tuple(range(size)[part] for size, part in zip(shape, index or (), strict=True))
        found[box].append(
            jax.sharding.SingleDeviceSharding(device, memory_kind=sharding.memory_kind)
        )
    return found


def placed(items: Sequence[Stored], olds: Sequence[Leaf], label: str) -> list[jax.Array]:
    """Each of `items` where the array that it replaces is."""
    shardings = [placement_of(old) for old in olds]
    # The largest go first, while there is most room for whatever reading them takes.
    wanted = [
        (i, box, places)
        for i in sorted(range(len(items)), key=lambda i: -items[i].nbytes)
        for box, places in _slices(shardings[i], items[i].shape).items()
    ]
    shards: list[list[jax.Array]] = [[] for _ in items]
    total = sum(boxes.volume(box) * items[i].dtype.itemsize for i, box, _ in wanted)
    with Progress(label) as progress:
        requests = [(items[i].data, box) for i, box, _ in wanted]
        ahead = min(max(total // 4, _MIN_AHEAD), _MAX_AHEAD)
        for number, value in assembled(requests, progress.counting_bytes(total), ahead):
            i, _, places = wanted[number]
            shards[i] += [jax.device_put(value, place).block_until_ready() for place in places]
            del value  # Off the CPU, it is a second copy.
    return list(map(_joined, items, olds, shardings, shards))


def _joined(
    item: Stored, old: Leaf, sharding: Sharding | None, shards: list[jax.Array]
) -> jax.Array:
    array = (
        shards[0]
        if sharding is None
        else jax.make_array_from_single_device_arrays(
            item.shape, sharding, shards, dtype=item.dtype
        )
    )
    return jax.random.wrap_key_data(array, impl=item.key_impl) if is_key(old) else array
