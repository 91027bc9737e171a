"""Paths: tuples of keys, and their written form."""

from __future__ import annotations

import ast
import json
import numbers
import re
from collections.abc import Iterable

from bridge._core.errors import BridgeTypeError, BridgeValueError

Key = str | int
Keys = tuple[Key, ...]

_INTEGER = re.compile(r"0|-?[1-9][0-9]*")
_BARE = re.compile(r"(?!\d)[\w~-]+")
_QUOTED = r'"(?:[^"\\]|\\.)*"'
_STEP = re.compile(
    rf"""(?P<separator>[./])?(?:(?P<bare>[\w~*-]+)|(?P<quoted>{_QUOTED}))
    |\[(?P<index>-?[0-9]+|{_QUOTED}|'(?:[^'\\]|\\.)*')\]""",
    re.VERBOSE,
)
_COLLECTION = re.compile(rf"@(?:([\w~-]+)|({_QUOTED}))")


class Wildcard(str):
    """A key of a glob that holds an unquoted `*`."""


def as_key(key: object) -> Key:
    """The path key for a container's key: integers stay, all else is text."""
    if type(key) is str:
        return key
    if isinstance(key, numbers.Integral) and not isinstance(key, bool):
        return int(key)
    return str.__str__(key) if isinstance(key, str) else str(key)


def _write_key(key: Key) -> str:
    if isinstance(key, int):
        return str(key)
    if _BARE.fullmatch(key) and not _INTEGER.fullmatch(key):
        return key
    return json.dumps(key, ensure_ascii=not key.isprintable())


def write(keys: Iterable[Key], collection: str | None = None) -> str:
    text = ".".join(map(_write_key, keys))
    return text if collection is None else f"{text}@{_write_key(collection)}"


def _read_step(step: re.Match[str], glob: bool) -> Key:
    if step["quoted"]:
        return str(json.loads(step["quoted"]))
    if step["index"]:
        return as_key(ast.literal_eval(step["index"]))
    bare = step["bare"]
    if "*" in bare:
        if not glob:
            raise ValueError
        return Wildcard(bare)
    return int(bare) if _INTEGER.fullmatch(bare) else bare


def parse(text: str, *, glob: bool = False) -> tuple[Keys, str | None]:
    """The keys of a written path, and its `@collection` if it has one."""
    keys: list[Key] = []
    position = 0
    try:
        while step := _STEP.match(text, position):
            if position and not (step["separator"] or step["index"]):
                break
            keys.append(_read_step(step, glob))
            position = step.end()
        if position == len(text):
            return tuple(keys), None
        if suffix := _COLLECTION.fullmatch(text, position):
            return tuple(keys), collection_name(suffix[1] or json.loads(suffix[2]))
    except (ValueError, SyntaxError):
        pass
    raise BridgeValueError(
        f"Cannot read the path {text!r} past character {position}. Join keys with dots and "
        'put unusual ones in double quotes, as in blocks.0."my key".'
    )


def parse_leniently(text: str) -> tuple[Keys, str | None]:
    """Like `parse`, but a name that is no written path is split at its dots and slashes."""
    try:
        return parse(text)
    except BridgeValueError:
        return split_name(text, r"[./]"), None


def split_name(text: str, separator: str) -> Keys:
    parts = re.split(separator, text)
    return tuple(int(p) if len(p) < 19 and _INTEGER.fullmatch(p) else p for p in parts)


def collection_name(name: str) -> str:
    return "params" if name == "param" else name


class Path(tuple[Key, ...]):
    """A tuple of keys that prints as `blocks.0.attn.kernel`.

    Attributes:
        collection: The name after `@`, or `None`.

    Examples:
        >>> path = bridge.Path.from_str("blocks.0.kernel")
        >>> tuple(path), str(path)
        (('blocks', 0, 'kernel'), 'blocks.0.kernel')
    """

    collection: str | None

    def __new__(cls, keys: Iterable[Key] = (), collection: str | None = None) -> Path:
        if isinstance(keys, str):
            return cls.from_str(keys)
        path = super().__new__(cls, map(as_key, keys))
        path.collection = collection or getattr(keys, "collection", None)
        return path

    @classmethod
    def from_str(cls, text: str) -> Path:
        """Read `layers.0.w`, `.layers[0]['w']` or `layers/0/w`, with an optional `@collection`.

        Raises:
            ValueError: The text is no path.
        """
        return cls(*parse(text))

    def __str__(self) -> str:
        return write(self, self.collection)

    def __repr__(self) -> str:
        return f"Path.from_str({str(self)!r})"

    def __eq__(self, other: object) -> bool:
        same = tuple.__eq__(self, other) is True
        return same and self.collection == getattr(other, "collection", None)

    def __ne__(self, other: object) -> bool:
        return not self == other

    __hash__ = tuple.__hash__


def as_path(path: object) -> Path:
    if not isinstance(path, str | tuple):
        raise BridgeTypeError(f"A path is a string or a tuple of keys, not {path!r}.")
    return Path(path)
