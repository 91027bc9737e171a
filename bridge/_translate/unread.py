"""Porting a model of which the example reads only a part."""

from __future__ import annotations

from bridge._core.model import Model
from bridge._port.port import port
from bridge._port.result import Ported
from bridge._translate.draft import Example


def ported_with_unread(old: Model, new: Model, example: Example) -> Ported:
    return port(old, new, *example.args, kwargs=example.kwargs)
