"""The list of a model's arrays: their paths, collections and ties, and lookup by path."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Iterator
from functools import cached_property
from typing import NamedTuple

from bridge._core.errors import PathError, listing, nearest, printable
from bridge._core.path import Keys, as_path, write
from bridge._core.static import NO_METADATA, Metadata


class Entry(NamedTuple):
    """What a backend says of one array.

    Attributes:
        path: Its keys, without the framework's wrappers.
        collection: `params`, `batch_stats`, `rngs`, `state` or any other name.
        kind: The class of the object that holds it, if any, for selecting by class.
        metadata: What that holder stores beside it.
        aliases: The other paths of a tie.

    Examples:
        >>> bridge.Entry(("embed", "w"), "params", aliases=(("head", "w"),)).collection
        'params'
    """

    path: Keys
    collection: str
    kind: type | None = None
    metadata: Metadata = NO_METADATA
    aliases: tuple[Keys, ...] = ()


class Layout:
    """Entries in the order of the arrays. Indexes are built on first use, then shared."""

    def __init__(self, entries: tuple[Entry, ...]) -> None:
        self.entries = entries

    @cached_property
    def names(self) -> tuple[str, ...]:
        """The written path of each entry, unique within the model."""
        uses = Counter(entry.path for entry in self.entries)
        repeats: Counter[tuple[Keys, str]] = Counter()
        names = []
        for path, collection, *_ in self.entries:
            suffix = collection if uses[path] > 1 and collection != "params" else None
            # Keys of different types can print alike, such as 1.5 and "1.5".
            repeat = repeats[path, collection]
            repeats[path, collection] += 1
            names.append(write((*path, f"~{repeat}") if repeat else path, suffix))
        return tuple(names)

    @cached_property
    def index(self) -> dict[str, int]:
        return {name: i for i, name in enumerate(self.names)}

    @cached_property
    def by_collection(self) -> dict[str, tuple[int, ...]]:
        groups = defaultdict(list)
        for i, entry in enumerate(self.entries):
            groups[entry.collection].append(i)
        return {name: tuple(group) for name, group in groups.items()}

    @cached_property
    def _by_text(self) -> dict[tuple[str, ...], list[tuple[Keys, int]]]:
        found = defaultdict(list)
        for i, entry in enumerate(self.entries):
            for keys in (entry.path, *entry.aliases):
                found[tuple(map(str, keys))].append((keys, i))
        return dict(found)

    def _candidates(self, keys: Keys, collection: str | None) -> Iterator[list[int]]:
        for attempt in (keys, keys[:-1]) if keys[-1:] == ("value",) else (keys,):
            alike = [
                (found, i)
                for found, i in self._by_text.get(tuple(map(str, attempt)), ())
                if collection in (None, self.entries[i].collection)
            ]
            yield [i for found, i in alike if found == attempt]
            yield [i for _, i in alike]  # Files turn the index 0 into "0", and back.

    def find(self, path: object) -> int | None:
        """The position of the array at `path`, in any of its spellings."""
        if type(path) is str and path in self.index:
            return self.index[path]
        parsed = as_path(path)
        for found in self._candidates(tuple(parsed), parsed.collection):
            chosen = [i for i in found if self.entries[i].collection == "params"] or found
            if len(set(chosen)) > 1:
                choices = listing(self.names[i] for i in chosen)
                raise PathError(f"The path {printable(path)} is ambiguous. Use one of {choices}.")
            if chosen:
                return chosen[0]
        return None

    def position(self, path: object) -> int:
        try:
            found = self.find(path)
        except PathError:
            raise
        except ValueError as error:
            raise PathError(f"{error} {nearest(str(path), self.names)}") from None
        if found is None:
            text = path if isinstance(path, str) else str(as_path(path))
            raise PathError(f"The model has no array at {text!r}. {nearest(text, self.names)}")
        return found
