"""The corpus's section of the compatibility matrix."""

import importlib.metadata
import platform

from pairs import PAIRS
from ports import ITSELF, ports_of

from bridge.testing._matrix import CORPUS, cells_in, line_of, parts_of

_ABOUT = """\
Written by `python benchmarks/corpus/run.py --write compat_matrix.md`. Each pair is one model from
two packages, with random weights; `forth` is from the first to the second. A port counts only if
the two packages' own outputs then agree on new inputs. After `ports` come the kinds of its
warnings, and after `refused` the cause. The verdicts are model-labelled, from the packages'
sources: a `twin` is the same function, `degree` is the same but for an epsilon, a GELU's form, a
mask's fill or other shapes, and a `different` pair must be refused."""
NOT_RUN = "not run"


def _read(path):
    return parts_of(path.read_text(encoding="utf-8"))


def recorded(path):
    """The file's results, by row and column."""
    cells = cells_in(_read(path)[1].removeprefix(CORPUS).replace("\n### ", "\n## "))
    return {(row, column): value for (_, row, column), value in cells.items()}


def _table(title, header, rows):
    lines = map(line_of, [header, ["---"] * len(header), *rows])
    return f"### {title}\n\n" + "\n".join(lines)


def write(path, results):
    """Ports that were not run keep their recorded results."""
    results = recorded(path) | results

    def cells(row, *columns):
        return [results.get((row, column), NOT_RUN) for column in columns]

    pairs = [[p.name, p.verdict, *cells(p.name, "forth", "back"), p.reason] for p in PAIRS]
    models = sorted(
        [p.row, *cells(p.row, p.column)] for p in ports_of(PAIRS) if p.verdict == ITSELF
    )
    packages = ["jax", *sorted({name for pair in PAIRS for name in (pair.first, pair.second)})]
    versions = ", ".join(f"{name} {importlib.metadata.version(name)}" for name in packages)
    parts = [
        _read(path)[0].rstrip(),
        CORPUS,
        _ABOUT,
        f"Python {platform.python_version()}, {versions}.",
        _table("Pairs", ["model/first/second", "verdict", "forth", "back", "reason"], pairs),
        _table("Each model to itself, with other weights", ["model/package", "to itself"], models),
    ]
    path.write_text("\n\n".join(parts) + "\n", encoding="utf-8")
