"""The exceptions bridge raises, each also the built-in type a Python user would catch."""

import difflib
from collections.abc import Iterable


class BridgeError(Exception):
    """Base of every error that bridge raises on purpose.

    Examples:
        >>> try:
        ...     bridge.view({"w": jnp.ones(2)})["v"]
        ... except bridge.BridgeError as error:
        ...     print(isinstance(error, KeyError))
        True
    """

    def __str__(self) -> str:
        # KeyError would otherwise print the message as a quoted repr.
        return str(self.args[0]) if self.args else ""


class BridgeWarning(UserWarning):
    """A difference that is no reason to refuse, or something that was skipped or not verified.

    Examples:
        >>> with warnings.catch_warnings(action="error", category=bridge.BridgeWarning):
        ...     bridge.get_arrays({"w": jnp.ones(2)}, exclude="typo")
        Traceback (most recent call last):
        bridge._core.errors.BridgeWarning: ...
    """


class BridgeValueError(BridgeError, ValueError):
    pass


class BridgeTypeError(BridgeError, TypeError):
    pass


class BridgeAttributeError(BridgeError, AttributeError):
    pass


class BridgeImportError(BridgeError, ImportError):
    pass


class BridgeOSError(BridgeError, OSError):
    pass


class BridgeFileNotFoundError(BridgeOSError, FileNotFoundError):
    pass


class PathError(BridgeValueError, KeyError):
    pass


class MissingFieldError(BridgeAttributeError, KeyError):
    pass


class MissingKeyError(BridgeValueError):
    """A call needed randomness and had no key."""


def printable(text: object) -> str:
    """`text` with control characters escaped, so that a name cannot drive a terminal."""
    return "".join(c if c.isprintable() else ascii(c)[1:-1] for c in str(text))


def listing(names: Iterable[object], limit: int = 12) -> str:
    shown = [printable(name) for name in names]
    more = f" and {len(shown) - limit} more" if len(shown) > limit else ""
    return ", ".join(shown[:limit]) + more if shown else "none"


def nearest(name: str, names: Iterable[str]) -> str:
    """A sentence that offers the names most like `name`."""
    close = difflib.get_close_matches(name, list(names), n=3, cutoff=0.0)
    return f"Nearest: {listing(close)}." if close else "There are none to choose from."
