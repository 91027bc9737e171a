"""Finding a model's arrays among a file's by their names and shapes, under whatever root."""

from __future__ import annotations

import dataclasses
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence

from bridge._checkpoints.checkpoint import Checkpoint
from bridge._checkpoints.numbers import COLLECTION as NUMBERS
from bridge._checkpoints.roots import Words, loose, spelt
from bridge._checkpoints.stored import Stored
from bridge._checkpoints.trees import OPTIMIZER_KEYS
from bridge._core.errors import BridgeValueError, listing
from bridge._core.layout import Entry
from bridge._core.path import Keys
from bridge._core.types import Shape

# What tools put around a model. A model is found under any other root too, but only these
# settle a choice between two copies, or are believed when few of its arrays are there.
_WRAPPERS = frozenset(
    {"params", "state", "batch_stats", "model", "model_state", "train_state", "variables"}
    | {"weights", "opt", "optimizer", "target", "default", "items"}
)
# An optimizer's moments have the names and the shapes of the weights.
_MOMENTS = OPTIMIZER_KEYS | {"mu", "nu", "trace"}


def _exact(keys: Keys) -> Words:
    return tuple(map(str, keys))


def _spellings(item: Stored) -> set[Keys]:
    written = item.spelling or item.keys
    return {written, written[:-1] if written[-1:] == ("value",) else written, *item.aliases}


def _shared(a: Words, b: Words) -> int:
    unequal = (n for n, (x, y) in enumerate(zip(a, b, strict=False)) if x != y)
    return next(unequal, min(len(a), len(b)))


def squeezed(shape: Shape) -> Shape:
    return tuple(n for n in shape if n != 1)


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
    is_setting = item.collection == NUMBERS or (
        has_wrapper
        and not item.shape
        and outer not in ("params", "batch_stats")
        and item.collection is None
        and len(words) < 4
    )
    return is_optimizer or is_random or is_setting or item.dtype.kind in "US"


@dataclasses.dataclass
class _Offer:
    """The file's names under one root, by the entries of one collection that they could be."""

    root: Words
    exact: dict[int, list[str]] = dataclasses.field(default_factory=dict)
    alike: dict[int, list[str]] = dataclasses.field(default_factory=dict)
    fitting: set[int] = dataclasses.field(default_factory=set)

    @property
    def score(self) -> tuple[int, int]:
        return len(self.fitting), len(self.alike)


class Match:
    """Where a model is in a file.

    Args:
        beside: The root that the parameters came from, if `checkpoint` is the rest of a file.

    Attributes:
        found: For each entry, its names in the file; several for a tie.
        roots: By collection, the root that it was found under.
        remarks: Each choice that the file left open.
    """

    def __init__(
        self,
        checkpoint: Checkpoint,
        entries: Sequence[Entry],
        shapes: Sequence[Shape],
        beside: Words | None = None,
    ) -> None:
        self._checkpoint, self._entries, self._shapes = checkpoint, entries, shapes
        self._counts = Counter(entry.collection for entry in entries)
        self._wrappers = _WRAPPERS | {word for name in self._counts for word in loose([name])}
        self.found: dict[int, list[str]] = {}
        self.roots: dict[str, Words] = {}
        self.remarks: list[str] = []
        self.other_copies: list[str] = []
        offers = self._offers()
        self._homes = [offer.root for offer in offers.get("params", ()) if self._has_most(offer)]
        chosen = {}
        home = beside
        for collection in sorted(offers, key=lambda name: (name != "params", name == NUMBERS)):
            if collection == "params" and beside is not None:
                continue
            if offer := self._best(collection, offers[collection], home):
                chosen[collection], self.roots[collection] = offer, offer.root
                home = offer.root if home is None else home
        self._take(chosen)

    def _offers(self) -> dict[str, list[_Offer]]:
        offers: dict[str, dict[Words, _Offer]] = defaultdict(dict)
        for words_of in (_exact, loose):
            wanted = defaultdict(list)
            for i, entry in enumerate(self._entries):
                for keys in (entry.path, *entry.aliases):
                    wanted[words_of(keys)].append(i)
            for name, item in self._checkpoint.stored.items():
                for words in {words_of(keys) for keys in _spellings(item)}:
                    for root, i in self._readings(item, words, wanted):
                        by_root = offers[self._entries[i].collection]
                        offer = by_root.get(root) or by_root.setdefault(root, _Offer(root))
                        names = offer.exact if words_of is _exact else offer.alike
                        names.setdefault(i, []).append(name)
                        offer.alike.setdefault(i, [])
                        if item.key_impl or squeezed(item.shape) == squeezed(self._shapes[i]):
                            offer.fitting.add(i)
        return {collection: list(by_root.values()) for collection, by_root in offers.items()}

    def _readings(
        self, item: Stored, words: Words, wanted: dict[Words, list[int]]
    ) -> Iterator[tuple[Words, int]]:
        """Each way to read `words` as a root and then the path of an entry."""
        for cut in range(1 if item.is_optimizer else len(words) + 1):
            if not (rivals := wanted.get(words[cut:])):
                continue
            root = loose(words[:cut])
            if not self._is_usual(root) and self._is_in_optimizer(root):
                continue
            named = (item.collection or "params", *words[:cut])
            own = [i for i in rivals if self._entries[i].collection in named]
            yield from ((root, i) for i in own or rivals)

    def _is_usual(self, root: Words) -> bool:
        return all(word in self._wrappers or word.isdigit() for word in root)

    def _is_in_optimizer(self, root: Words) -> bool:
        # `step_100` is a name for a whole checkpoint.
        return not (_MOMENTS - {"step"}).isdisjoint(root)

    def _has_most(self, offer: _Offer, collection: str = "params") -> bool:
        return 2 * len(offer.alike) > self._counts[collection]

    def _best(self, collection: str, offers: list[_Offer], home: Words | None) -> _Offer | None:
        """`home` is the root of the parameters, once that is known."""

        def nearness(offer: _Offer) -> int:
            return _shared(offer.root, home or ())

        def is_usual(offer: _Offer) -> bool:
            return self._is_usual(offer.root[nearness(offer) :])

        def rank(offer: _Offer) -> tuple[object, ...]:
            # A target network is a copy that lags, so its name settles nothing.
            is_plain = is_usual(offer) and "target" not in offer.root[nearness(offer) :]
            is_named = is_plain and (not offer.root or set(loose([collection])) <= set(offer.root))
            return offer.score, nearness(offer), is_plain, is_named

        if collection == NUMBERS:
            return next((offer for offer in offers if offer.root == (home or ())), None)
        offers = [each for each in offers if is_usual(each) or self._has_most(each, collection)]
        if home is not None:  # What lies nearer to another copy of the parameters is that copy's.
            offers = [
                offer
                for offer in offers
                if all(_shared(offer.root, other) <= nearness(offer) for other in self._homes)
            ]
        if not offers:
            return None
        best, *others = sorted(offers, key=rank, reverse=True)
        others = [each for each in others if not self._is_same(each, best)]
        if tied := [each for each in others if rank(each) == rank(best)]:
            raise self._ambiguous(collection, [best, *tied])
        if copies := [each for each in others if each.score == best.score]:
            names = [self._spelt(each) for each in copies]
            self.other_copies += names
            self.remarks.append(
                f"it holds the model's {collection} more than once. They were read from "
                f"{self._spelt(best)}; for {listing(names)}, pass root="
            )
        return best

    @staticmethod
    def _is_same(a: _Offer, b: _Offer) -> bool:
        """A tie is stored once, but has a path under each of its roots."""
        return all(set(names) == set(b.alike.get(i, ())) for i, names in a.alike.items())

    def _ambiguous(self, collection: str, offers: list[_Offer]) -> BridgeValueError:
        roots = sorted(map(self._spelt, offers))
        return BridgeValueError(
            f"{self._checkpoint.name} holds the model's {collection} more than once, under "
            f'{listing(roots)}. Choose one with root="{listing(roots[:1])}".'
        )

    def _spelt(self, offer: _Offer) -> str:
        name = next(
            name for names in (*offer.exact.values(), *offer.alike.values()) for name in names
        )
        item = self._checkpoint.stored[name]
        return spelt(item.spelling or item.keys, offer.root) or "its top"

    def _take(self, chosen: dict[str, _Offer]) -> None:
        stored, taken = self._checkpoint.stored, set()
        for is_exact in (True, False):
            for collection, offer in chosen.items():
                for i, names in (offer.exact if is_exact else offer.alike).items():
                    # A tie of the file fills each of its paths, if the model does not tie them.
                    names = [
                        name
                        for name in dict.fromkeys(names)
                        if name not in taken or (is_exact and stored[name].aliases)
                    ]
                    same = [n for n in names if (stored[n].collection or "params") == collection]
                    if names and i not in self.found:
                        self.found[i] = same or names
                        taken.update(self.found[i])

    def of_other_models(self, spare: Sequence[str]) -> set[str]:
        """Those of `spare` that lie beside the model, as a critic does beside a policy."""
        home = self.roots.get("params", ())
        depth = next(
            (n for n, word in enumerate(home, 1) if word not in self._wrappers - {"target"}), 0
        )
        if not depth:  # Under `params` alone, the whole file is about this model.
            return set()
        paths = {loose(entry.path) for entry in self._entries}
        modules = {path[:-1] for path in paths if path[:-1]}
        parts = defaultdict(list)
        for name in spare:
            item = self._checkpoint.stored[name]
            words = loose(item.spelling or item.keys)
            if all(not root or words[: len(root)] != root for root in self.roots.values()):
                cut = _shared(words, home) + 1
                parts[words[:cut]].append((name, words[cut:]))
        found = set()
        for part in parts.values():
            arrays = [w for name, w in part if self._checkpoint.stored[name].collection != NUMBERS]
            ends = {words[cut:] for words in arrays for cut in range(len(words))}
            starts = {words[:cut] for words in ends for cut in range(len(words))}
            # More arrays of the model's own modules are state that the model lacks.
            if ends & paths or not starts & modules:
                found |= {name for name, _ in part}
        return found
