"""Arguments and exit statuses. Nothing here imports JAX, so that `--help` is quick."""

from __future__ import annotations

import argparse
import contextlib
import importlib
import json
import os
import sys
import warnings
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

import bridge
from bridge._cli.remedies import with_flags
from bridge._core.errors import BridgeError, printable

_STATUSES = "Exit status: 0 for success; 1 for a difference, NaN or refusal; 2 for an error."


class Result(NamedTuple):
    text: str
    data: Mapping[str, object]  # What --json prints.
    status: int = 0


def _tolerance(text: str) -> float:
    if not float(text) >= 0:
        raise ValueError
    return float(text)


def _add_loading(parser: argparse.ArgumentParser, command: str) -> None:
    """The options of `bridge.load`."""
    add = parser.add_argument_group("loading A" if command == "diff" else "loading").add_argument
    add("--root", metavar="PATH", help="read only this subtree, such as ema_params")
    has_source = command in ("port", "translate")
    if not has_source:
        add("--plan", help="port the arrays with this plan; --filter then takes the target's paths")
    whole = "the source" if has_source else "the plan"
    add(
        "--missing",
        choices=("error", "keep"),
        default="error",
        help=f"keep: go on without arrays that {whole} has and the file lacks",
    )
    add(
        "--unexpected",
        choices=("error", "ignore"),
        default="error",
        help=f"ignore: skip arrays that {whole} has no place for",
    )
    add("--cast", action="store_true", help=f"convert arrays to the dtypes that {whole} has")


def _add_source_options(add: Callable[..., object]) -> None:
    add("--weights", help="a checkpoint to load into the source")
    add(
        "--input",
        action="append",
        required=True,
        metavar="SHAPE[:DTYPE]|FILE",
        help="an argument of the example: a shape, or an .npy or .npz file; may be repeated",
    )


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        "bridge",
        description="Translate and port models, and show, convert and diff their checkpoints.",
        epilog=_STATUSES,
    )
    parser.add_argument("--version", action="version", version=bridge.__version__)
    commands = parser.add_subparsers(dest="command", required=True)

    def command(
        name: str, module: str, summary: str, *examples: str
    ) -> Callable[..., argparse.Action]:
        lines = "".join(f"  bridge {name} {example}\n" for example in examples)
        sub = commands.add_parser(
            name,
            help=summary,
            description=summary,
            epilog=f"examples:\n{lines}\n{_STATUSES}",
            formatter_class=argparse.RawDescriptionHelpFormatter,
        )
        sub.set_defaults(module=module)
        sub.add_argument("--json", action="store_true", help="print the result as JSON")
        if name in ("convert", "port", "translate", "matrix"):
            sub.add_argument("--force", action="store_true", help="replace existing files")
        if name in ("convert", "port"):
            sub.add_argument(
                "--max-shard-size",
                metavar="SIZE",
                help="write safetensors as shards of at most this size, such as 5GB, with an index",
            )
        if module == "files":
            sub.add_argument(
                "--filter",
                "--where",
                action="append",
                metavar="GLOB",
                help="only these paths; * is within a key, ** spans keys; may be repeated",
            )
        if module != "matrix":
            _add_loading(sub, name)
        return sub.add_argument

    add = command(
        "show",
        "files",
        "List a checkpoint's arrays, without reading their data.",
        "model.safetensors",
        "run/ --filter '**.kernel' --check",
    )
    add("file")
    add("--check", action="store_true", help="read the data, and count NaN and Inf")

    add = command(
        "convert",
        "files",
        "Write a checkpoint in another format.",
        "old.pkl new.safetensors --dtype bfloat16",
        "old.npz new.orbax --plan plan.json",
        "run/ ema.safetensors --plan plan.json --root ema_params",
        "old.msgpack new/model.safetensors --max-shard-size 5GB",
    )
    add("input")
    add("output")
    add("--dtype", help="cast floating-point arrays to this")
    add("--format", help="safetensors, orbax, msgpack, npz or eqx; by default, the output's suffix")

    add = command(
        "diff",
        "files",
        "List missing, extra and changed arrays.",
        "a.msgpack b.safetensors --atol 1e-6",
    )
    add("a")
    add("b")
    add(
        "--root-b",
        metavar="PATH",
        help="the subtree of B; by default --root, or all of B with --plan",
    )
    add(
        "--atol", "--tolerance", type=_tolerance, default=0.0, help="absolute tolerance (default 0)"
    )
    add("--rtol", type=_tolerance, default=0.0, help="tolerance relative to A's value (default 0)")

    add = command(
        "port",
        "porting",
        "Port weights between two implementations, and verify the result.",
        "old.py:build new.py:build --weights old.pkl --input 2,32,32,3:float32 --output new.orbax",
        "old.py:build new.py:build --input tokens.npy --plan plan.json --report report.html",
    )
    add(
        "source",
        help="FILE.py:FUNCTION or MODULE:FUNCTION; it returns a model, or view's arguments",
    )
    add("target", help="likewise")
    _add_source_options(add)
    add(
        "--target-input",
        action="append",
        metavar="FILE",
        help="the same example as the target takes it",
    )
    add(
        "--target-axes",
        metavar="0,3,1,2",
        help="the target takes the first input with its axes in this order",
    )
    add("--hint", action="append", default=[], metavar="TARGET=SOURCE", help="pair two paths")
    add(
        "--given-plan", metavar="FILE", help="verify and use this plan instead of searching for one"
    )
    add("--strict", action="store_true", help="refuse the port if there is any warning")
    add("--output", "-o", help="where to write the ported weights")
    add("--plan", help="where to write the plan")
    add("--report", help="where to write the HTML report, also of a refusal")

    add = command(
        "translate",
        "translating",
        "Rewrite a Linen, Haiku or PyTorch model as Flax NNX, with its weights, and verify it.",
        "old.py:build --weights old.pkl --input 2,128:int32 --output new_model/",
        "old.py:build --input tokens.npy --also init_cache=true --output new_model/",
    )
    add(
        "source",
        help="FILE.py:FUNCTION or MODULE:FUNCTION; it returns a model, or view's arguments",
    )
    _add_source_options(add)
    add(
        "--keyword",
        action="append",
        default=[],
        metavar="NAME=VALUE",
        help="a keyword argument of the example; may be repeated",
    )
    add(
        "--also",
        action="append",
        default=[],
        metavar="NAME=VALUE,...",
        help="a further example: the same inputs with these keywords; may be repeated",
    )
    add("--strict", action="store_true", help="refuse the translation if there is any warning")
    add(
        "--output",
        "-o",
        required=True,
        metavar="FOLDER",
        help="where to write the package, its weights, the plan and the report",
    )
    add("--draft", metavar="FOLDER", help="where to write the unverified draft of a refusal")

    add = command(
        "matrix",
        "matrix",
        "Run the compatibility cases on the installed versions.",
        "--output compat_matrix.md --force",
        "--check compat_matrix.md",
    )
    add("--output", "-o", default="compat_matrix.md", help="where to write the matrix")
    add("--check", metavar="FILE", help="write nothing; fail if a result differs from this file's")
    add("--only", action="append", metavar="ROW", help="run only this row; may be repeated")
    return parser


def main(arguments: Sequence[str] | None = None) -> int:
    options = _parser().parse_args(arguments)
    with warnings.catch_warnings(record=True) as caught:
        try:
            # Users' model code may print, which must not end up inside the JSON.
            with contextlib.redirect_stdout(sys.stderr):
                module = importlib.import_module(f"bridge._cli.{options.module}")
                result = getattr(module, options.command)(options)
        except KeyboardInterrupt:
            return 130
        except Exception as error:
            if os.environ.get("BRIDGE_TRACEBACK"):
                raise
            text = (
                with_flags(str(error), options.command)
                if isinstance(error, BridgeError)
                else f"{type(error).__name__}: {error} (set BRIDGE_TRACEBACK=1 for the traceback)"
            )
            print("bridge: " + "\n".join(map(printable, text.split("\n"))), file=sys.stderr)
            result = Result("", {"error": text}, 2)
    for warning in caught:
        text = with_flags(str(warning.message), options.command)
        print(f"bridge: warning: {printable(text)}", file=sys.stderr)
    try:
        if text := json.dumps(result.data, indent=1) if options.json else result.text:
            encoding = sys.stdout.encoding or "utf-8"
            print(text.encode(encoding, "backslashreplace").decode(encoding), flush=True)
    except BrokenPipeError:  # As with `| head`.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
    return result.status
