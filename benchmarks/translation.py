"""Translate public models, and print the time, the lines and the FLOPs beside the old model's.

python benchmarks/translation.py [--brief] [NAME ...]

A name is a model's, or `listed`, `tuned` or `unseen` for a whole group. --brief leaves out FLOPs.
"""

import ast
import pathlib
import re
import sys
import time
import warnings
from unittest import mock

import jax
from translation_models import GROUPS, MODELS

import bridge
from bridge._core.compiling import hasty_options
from bridge._translate import verify
from bridge._translate.files import header_of
from bridge._translate.source import source_at


def flops(model, args):
    """Of a forward and backward pass in eval mode, once the compiler has simplified it."""

    def loss(model, args):
        return sum(y.sum() for y in jax.tree.leaves(model.eval().apply(*args)[0]))

    step = jax.jit(bridge.grad(loss), compiler_options=hasty_options()).lower(model, args)
    return step.compile().cost_analysis()["flops"]


def counts(text):
    """The lines that are not blank, and those of them that are neither comment nor docstring."""
    prose = {
        number
        for node in ast.walk(ast.parse(text))
        if isinstance(node, ast.Expr) and isinstance(node.value, ast.Constant)
        for number in range(node.lineno, node.end_lineno + 1)
    }
    lines = {i: line.strip() for i, line in enumerate(text.splitlines(), 1) if line.strip()}
    return len(lines), sum(i not in prose and line[0] != "#" for i, line in lines.items())


def replaced(draft):
    """The old source: the translated definitions, their files' licences and their imports.

    The old code that makes the model is not in those files, so `build` stands in for it.
    """
    for path in dict.fromkeys(origin.file for origin in draft.origins.values()):
        source = source_at(path)
        origins = {o.first_line: o for o in draft.origins.values() if o.file == path}
        yield header_of(source)
        text = ""
        for first in origins:
            if not any(
                o.first_line < first < o.first_line + len(o.lines) for o in origins.values()
            ):
                node = next(n for n in ast.walk(source.tree) if _starts_at(n, first))
                text += source.statement(node)
        yield text
        words = set(re.findall(r"\w+", text))
        for node in source.top_level():
            if isinstance(node, ast.Import | ast.ImportFrom):
                names = {(alias.asname or alias.name).partition(".")[0] for alias in node.names}
                yield ast.unparse(node) if names & words else ""
    yield "def build" + draft.files["__init__.py"].partition("def build")[2]


def _starts_at(node, line):
    return isinstance(node, ast.stmt) and node.lineno == line


def measured(name, is_brief):
    model, args, options = MODELS[name]()
    cpu, wall = time.process_time(), time.monotonic()
    with mock.patch.object(verify, "Verifier", wraps=verify.Verifier) as verifier:
        done = bridge.translate(model, *args, **options)
    row = f"{time.process_time() - cpu:7.0f}{time.monotonic() - wall:8.0f}"
    sides = done.files.values(), replaced(verifier.call_args.args[0])
    new, old = ([sum(n) for n in zip(*map(counts, texts), strict=True)] for texts in sides)
    row += f"{old[0]:6}{new[0]:6}{new[0] / old[0]:7.2f}{new[1] / old[1]:6.2f}"
    row += " " * 8 if is_brief else f"{flops(done.model, args) / flops(model, args):8.3f}"
    others = [note for note in done.report.notes if note.startswith("The other configuration")]
    return f"{row}  {others[0].partition(' has ')[2] if others else 'none'}"


def main(names, is_brief):
    warnings.simplefilter("ignore")
    print(f"{'model':26}  CPU s  wall s   old   new  lines  code   FLOPs  other configuration")
    for name in names:
        try:
            row = measured(name, is_brief)
        except ImportError as error:
            row = f" needs {error.name}"
        except bridge.TranslationError as error:
            problem = error.problems[0]
            row = f" refused at {pathlib.Path(problem.file).name}:{problem.line}: {problem.reason}"
        print(f"{name:26}{row}", flush=True)
        jax.clear_caches()  # So that no model is quicker for the ones before it.


if __name__ == "__main__":
    chosen = [word for word in sys.argv[1:] if word != "--brief"] or list(GROUPS)
    main([name for word in chosen for name in GROUPS.get(word, [word])], "--brief" in sys.argv)
