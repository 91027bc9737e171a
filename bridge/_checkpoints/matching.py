"""Finding a model's arrays among a file's, through the wrappers that each tool adds."""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Sequence

from bridge._checkpoints.checkpoint import Checkpoint
from bridge._checkpoints.stored import Stored
from bridge._checkpoints.trees import OPTIMIZER_KEYS
from bridge._core.errors import BridgeValueError, listing
from bridge._core.layout import Entry
from bridge._core.path import Keys

Words = tuple[str, ...]
_WRAPPERS = frozenset(
    {
        "params",
        "state",
        "batch_stats",
        "model",
        "model_state",
        "train_state",
        "variables",
        "weights",
    }
    | {"opt", "optimizer", "target", "default", "items"}
)


def _exact(keys: Keys) -> Words:
    return tuple(map(str, keys))


def _loose(keys: Keys) -> Words:
    """So that `layers_0`, `layers/0` and `layers.0` are all alike."""
    return tuple(word for key in keys for word in re.split(r"[./]+|_(?=\d+(?:$|[./]))", str(key)))


def _spellings(item: Stored) -> set[Keys]:
    written = item.spelling or item.keys
    return {written, written[:-1] if written[-1:] == ("value",) else written, *item.aliases}


def is_incidental(item: Stored, has_wrapper: bool) -> bool:
    """Whether it is what a training run stores beside a model, rather than part of one."""
    words = _exact(item.spelling or item.keys)
    outer = next(
        (word for word in words if word in OPTIMIZER_KEYS or word not in _WRAPPERS - {"params"}), ""
    )
    is_optimizer = item.is_optimizer or (outer in OPTIMIZER_KEYS and "target" not in words[:2])
    is_random = (
        item.key_impl is not None
        or item.collection == "rngs"
        or ("rngs" in words and item.dtype == "uint32")
    )
    is_setting = (
        has_wrapper
        and not item.shape
        and outer not in ("params", "batch_stats")
        and item.collection is None
        and len(words) < 4
    )
    return is_optimizer or is_random or is_setting or item.dtype.kind in "US"


def match(checkpoint: Checkpoint, entries: Sequence[Entry]) -> tuple[dict[int, list[str]], bool]:
    """For each entry, its names in the file (several for a tie), and whether they had a prefix."""
    found: dict[int, list[str]] = {}
    taken: set[str] = set()
    wrappers = _WRAPPERS | {entry.collection for entry in entries}
    chosen: dict[str, Words] = {}
    for words_of in (_exact, _loose):
        wanted = defaultdict(list)
        for i, entry in enumerate(entries):
            for keys in (entry.path, *entry.aliases) if i not in found else ():
                wanted[words_of(keys)].append(i)
        offers: dict[str, dict[Words, dict[int, list[str]]]] = defaultdict(dict)
        for name, item in checkpoint.stored.items() if wanted else ():
            for words in {words_of(keys) for keys in _spellings(item)} if name not in taken else ():
                for cut in range(len(words) + 1):
                    rivals = [
                        i for i in wanted.get(words[cut:], ()) if not item.is_optimizer or not cut
                    ]
                    own = [
                        i
                        for i in rivals
                        if entries[i].collection in (item.collection or "params", *words[:cut])
                    ]
                    for i in own or rivals:
                        offers[entries[i].collection].setdefault(words[:cut], {}).setdefault(
                            i, []
                        ).append(name)
                    if cut == len(words) or not (words[cut] in wrappers or words[cut].isdigit()):
                        break
        for collection in sorted(offers, key=lambda name: name != "params"):
            by_prefix = offers[collection]
            prefix = chosen.setdefault(collection, _best_prefix(checkpoint, collection, by_prefix))
            for i, names in by_prefix.get(prefix, {}).items():
                names = [name for name in dict.fromkeys(names) if name not in taken]
                same = [
                    n for n in names if (checkpoint.stored[n].collection or "params") == collection
                ]
                if names:
                    found[i] = same or names
                    taken.update(found[i])
    return found, any(chosen.values())


def _best_prefix(
    checkpoint: Checkpoint, collection: str, by_prefix: dict[Words, dict[int, list[str]]]
) -> Words:
    def rank(prefix: Words) -> tuple[int, bool, int]:
        return -len(by_prefix[prefix]), bool(prefix) and collection not in prefix, len(prefix)

    best, *others = sorted(by_prefix, key=rank)
    if others and rank(others[0]) == rank(best):
        raise BridgeValueError(
            f"{checkpoint.name} holds the model's {collection} more than once, under "
            f"{listing('.'.join(p) for p in (best, others[0]))}. Choose with bridge.load(path) "
            "and set_arrays."
        )
    return best
