"""`bridge matrix`."""

from __future__ import annotations

import pathlib
import warnings
from argparse import Namespace

from bridge._cli.main import Result
from bridge._cli.outputs import check_free
from bridge._core.errors import BridgeValueError, listing, printable
from bridge._core.files import explaining, write_text
from bridge._core.table import text_table
from bridge.testing import _matrix


def _read(path: str) -> str:
    with explaining("read", path):
        data = pathlib.Path(path).read_bytes()
    is_wide = data[:2] in (b"\xff\xfe", b"\xfe\xff")
    return data.decode("utf-16" if is_wide else "utf-8-sig", "replace").replace("\r\n", "\n")


def _recorded(path: str) -> _matrix.Cells:
    if not (cells := _matrix.cells_in(_read(path))):
        raise BridgeValueError(
            f"{printable(path)} holds no matrix. Write one with `bridge matrix`."
        )
    return cells


def matrix(options: Namespace) -> Result:
    if unknown := set(options.only or ()).difference(_matrix.row_names()):
        raise BridgeValueError(
            f"There is no row {listing(unknown)}. There are: {listing(_matrix.row_names(), 99)}."
        )
    recorded = _recorded(options.check) if options.check else {}
    check_free([None if options.check else options.output], options.force)
    is_replaced = not options.check and pathlib.Path(options.output).is_file()
    corpus = _matrix.parts_of(_read(options.output))[1] if is_replaced else ""
    with warnings.catch_warnings():
        _matrix.prepare_process()
        text = _matrix.run(options.only)
    found = _matrix.cells_in(text)
    data = {
        "cells": [
            {"table": t, "row": r, "column": c, "result": value}
            for (t, r, c), value in found.items()
        ]
    }
    if not options.check:
        write_text(options.output, f"{text}\n{corpus}" if corpus else text)
        failures = sum(result.startswith(_matrix.FAILS) for result in found.values())
        return Result(
            f"Wrote {len(found)} results to {printable(options.output)}; {failures} fail.",
            data,
            int(failures > 0),
        )
    places = [
        place for place in {**recorded, **found} if not options.only or place[1] in options.only
    ]
    rows = [
        (*place, recorded.get(place, "absent"), found.get(place, "absent"))
        for place in places
        if recorded.get(place) != found.get(place)
    ]
    table = (
        text_table(("table", "row", "column", "in the file", "now"), rows) + "\n" if rows else ""
    )
    return Result(
        f"{table}{len(rows)} of {len(places)} results differ.",
        {**data, "differences": rows},
        int(bool(rows)),
    )
