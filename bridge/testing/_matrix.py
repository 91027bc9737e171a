"""The compatibility matrix: every cell is the result of running its case."""

from __future__ import annotations

import contextlib
import importlib.metadata
import itertools
import multiprocessing
import os
import platform
import re
import warnings
from collections.abc import Callable, Collection, Iterator
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from typing import NamedTuple

import jax

from bridge._core.errors import BridgeImportError, printable
from bridge._core.progress import Progress
from bridge.testing import _layers, _optimizers, _peers
from bridge.testing._built_in import SPECIMENS
from bridge.testing._conformance import FEATURES, NotApplicable, NotInstalled, wrapped

FRAMEWORKS = ("haiku", "linen", "nnx", "equinox", "torch")
_DIRECTIONS = list(itertools.permutations(FRAMEWORKS, 2))
_PACKAGES = (
    "jax-bridge",
    "jax",
    "flax",
    "dm-haiku",
    "equinox",
    "optax",
    "orbax-checkpoint",
    "torch",
)
FAILS = "FAILS"
CORPUS = "## Models from other packages"  # The last section, which benchmarks/corpus writes.
Cells = dict[tuple[str, str, str], str]  # By table, row and column.


class Table(NamedTuple):
    title: str
    about: str
    header: tuple[str, ...]
    rows: list[tuple[str, list[Callable[[], str | list[str]]]]]


def _passes(case: Callable[[], None]) -> str:
    case()
    return "passes"


def _outcome(run: Callable[[], str | list[str]]) -> list[str]:
    try:
        with jax.default_matmul_precision("highest"):
            result = run()
    except NotApplicable:
        result = "n/a"
    except (NotInstalled, BridgeImportError, ModuleNotFoundError) as error:
        result = f"not run: {getattr(error, 'name', None) or str(error).split(',')[0]}"
    except Exception as error:
        result = f"{FAILS}: {type(error).__name__}"
    return [result] if isinstance(result, str) else result


def _tables() -> list[Table]:
    features = Table(
        "Features",
        "The conformance cases, against each framework's own results. n/a: it has no such thing "
        "to test.",
        ("case", *SPECIMENS),
        [
            (name, [partial(_passes, partial(case, s)) for s in SPECIMENS.values()])
            for name, case in FEATURES.items()
        ],
    )
    wrapping = Table(
        "Wrapping",
        "A model with BatchNorm, inside a host. `one step` compares a training call's output and "
        "statistics. The next two columns show what happens when weights are missing, and when a "
        "call has nowhere to put its state. `training` is three steps with the host's own tools, "
        "and dropout by seed.",
        ("guest in host", "one step", "missing weights", "dropped state", "training"),
        [],
    )
    for guest, host in _DIRECTIONS:
        training = partial(_passes, partial(wrapped, host, SPECIMENS[guest]))
        wrapping.rows.append(
            (f"{guest} in {host}", [partial(_peers.behaviours, guest, host, False), training])
        )
    peers = Table(
        "Wrapping with other bridges",
        "The same cases. The other directions have no such bridge.",
        wrapping.header[:-1],
        [],
    )
    for (guest, host), (name, _) in _peers.PEERS.items():
        peers.rows.append(
            (f"{guest} in {host}, {name}", [partial(_peers.behaviours, guest, host, True)])
        )
    about = (
        "Each layer with both frameworks' defaults and random non-zero weights, then with the "
        "target's settings changed. A setting has Flax's name; Equinox and PyTorch spell VALID "
        "as 0. PyTorch's transposed convolution has no SAME, and gets it by cutting its output."
    )
    porting = [
        Table(
            f"Porting from {source}",
            about if source == FRAMEWORKS[0] else "",
            ("layer", *(f"to {target}" for s, target in _DIRECTIONS if s == source)),
            [
                (kind, [partial(_layers.cell, kind, s, t) for s, t in _DIRECTIONS if s == source])
                for kind in _layers.LAYERS
            ],
        )
        for source in FRAMEWORKS
    ]
    optimizers = Table(
        "Optimizers",
        "Twelve square layers are trained with each of Optax's optimizers and wrappers, ported "
        "with transposes, and resumed. `resumes`: the next four losses are the unported run's. A "
        "refusal names the field. The last column is the control: where it resumes, the optimizer "
        "keeps nothing that matters. `differs, unseen`: the step depends on an array's layout, "
        "and no state shows that; `optimizer=` does.",
        ("optimizer", "given the two states", "given the optimizer too", "from a fresh state"),
        [(name, [partial(_optimizers.resumed, name)]) for name in _optimizers.OPTIMIZERS],
    )
    return [features, wrapping, peers, *porting, optimizers]


def row_names() -> list[str]:
    return list(dict.fromkeys(name for table in _tables() for name, _ in table.rows))


def _version(package: str) -> str:
    try:
        return importlib.metadata.version(package)
    except importlib.metadata.PackageNotFoundError:
        return "not installed"


def line_of(cells: Collection[str]) -> str:
    return "| " + " | ".join(re.sub(r"[|<>]", " ", printable(cell)) for cell in cells) + " |"


def prepare_process() -> None:
    """Several CPU devices for the sharding cases, and quick compilation of the tiny models."""
    warnings.simplefilter("ignore")
    jax.config.update("jax_disable_most_optimizations", True)
    with contextlib.suppress(RuntimeError):  # JAX has started already, with the devices it has.
        jax.config.update("jax_num_cpu_devices", 4)


def _row(place: tuple[int, int]) -> str:
    table = _tables()[place[0]]
    name, runs = table.rows[place[1]]
    results = [_outcome(each) for each in runs]
    # A run that fills several columns and crashes has that result in all of them.
    unfilled = len(table.header) - 1 - sum(map(len, results))
    results[0] += [results[0][-1]] * unfilled
    return line_of([name, *itertools.chain(*results)])


def _rows(places: list[tuple[int, int]]) -> Iterator[str]:
    if len(places) < 8 or jax.default_backend() != "cpu":
        yield from map(_row, places)
        return
    workers, context = min(os.cpu_count() or 1, 4), multiprocessing.get_context("spawn")
    with ProcessPoolExecutor(workers, context, prepare_process) as pool:
        yield from pool.map(_row, places)


def run(only: Collection[str] | None = None) -> str:
    """Run the cases, and return the matrix as Markdown."""
    lines = [
        "# Compatibility matrix",
        "",
        "Written by `bridge matrix` from real runs. Do not edit it.",
    ]
    tables, titled = _tables(), set()
    places = [
        (t, r)
        for t, table in enumerate(tables)
        for r, row in enumerate(table.rows)
        if not only or row[0] in only
    ]
    with Progress("Running cases") as progress:
        for done, ((number, _), row) in enumerate(zip(places, _rows(places), strict=True)):
            if (table := tables[number]).title not in titled:
                titled.add(table.title)
                lines += ["", f"## {table.title}", ""]
                if table.about:
                    lines += [table.about, ""]
                lines += [line_of(table.header), line_of(["---"] * len(table.header))]
            lines.append(row)
            progress(done + 1, len(places))
    devices = f"{jax.device_count()} {jax.default_backend()} device(s)"
    versions = ", ".join(f"{name} {_version(name)}" for name in _PACKAGES)
    return "\n".join(
        [
            *lines,
            "",
            "## Versions",
            "",
            f"Python {platform.python_version()}, {versions}, on {devices}.",
            "",
        ]
    )


def parts_of(text: str) -> tuple[str, str]:
    """A matrix without the corpus's section, and that section, which may be empty."""
    heading = re.search(rf"^{CORPUS}\s*$", text, re.MULTILINE)
    start = heading.start() if heading else len(text)
    return text[:start], text[start:]


def cells_in(text: str) -> Cells:
    """The results in a matrix. Versions are not among them, and no cell holds a measured number."""
    cells: Cells = {}
    title, header = "", None
    for line in map(str.strip, parts_of(text)[0].splitlines()):
        if line.startswith("## "):
            title, header = line[3:].strip(), None
        elif line.startswith("|") and not set(line) <= set("|-: "):
            row, *values = (cell.strip() for cell in line.strip("|").split("|"))
            if header is None:
                header = values
            else:
                cells.update(
                    {
                        (title, row, column): value
                        for column, value in zip(header, values, strict=False)
                    }
                )
    return cells
