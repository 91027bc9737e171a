"""`bridge translate`."""

from __future__ import annotations

import json
import os
import pathlib
import sys
import warnings
from argparse import Namespace

import numpy as np

import bridge
from bridge._cli.main import Result
from bridge._cli.outputs import check_free
from bridge._cli.porting import built_model, parsed_arguments, save_through, with_weights
from bridge._core.errors import BridgeValueError, printable
from bridge._core.files import write_text
from bridge._core.inside import arrays_of
from bridge._core.leaves import is_abstract
from bridge._core.places import is_url
from bridge._explain.report import as_data
from bridge._translate.result import save_files

_WEIGHTS, _PLAN, _REPORT = "weights.safetensors", "plan.json", "report.html"
_LOADER = '''\
"""Loading the weights that came with this package."""

import pathlib

import jax
from flax import nnx
from safetensors.flax import load_file

from . import build

WEIGHTS = pathlib.Path(__file__).with_name("weights.safetensors")


def load(path=WEIGHTS, seed: int = 0):
    """The model with its weights, in eval mode. `seed` is for its random streams."""
    arrays = load_file(path)
    model = build(nnx.Rngs(seed))
    for keys, variable in nnx.to_flat_state(nnx.state(model, nnx.Variable)):
        if isinstance(variable, nnx.RngState):
            continue
        name = ".".join(map(str, keys))
        if arrays[name].shape != variable.shape:
            raise ValueError(f"{name} is {arrays[name].shape} in the file, not {variable.shape}.")
        variable.set_value(jax.device_put(arrays[name]))
    model.eval()
    return model
'''


def _keywords(texts: list[str], flag: str) -> dict[str, object]:
    found = {}
    for text in texts:
        name, sign, value = text.partition("=")
        if not (sign and name.isidentifier()):
            raise BridgeValueError(f"{flag} takes NAME=VALUE, such as decode=true, not {text!r}.")
        try:
            found[name] = json.loads(value.lower() if value in ("True", "False") else value)
        except ValueError:
            found[name] = None if value == "None" else value
    return found


def translate(options: Namespace) -> Result:
    if is_url(options.output):
        raise BridgeValueError("--output is a local folder, from which the package is imported.")
    folder = pathlib.Path(options.output)
    if os.path.lexists(folder) and not folder.is_dir():
        raise BridgeValueError(f"{printable(folder)} is not a folder. Choose another --output.")
    paths = {name: str(folder / name) for name in (_WEIGHTS, _PLAN, _REPORT, "__init__.py")}
    check_free(list(paths.values()), options.force)
    if options.root is not None and not options.weights:
        raise BridgeValueError("--root chooses a part of --weights. Add --weights.")
    rng = np.random.default_rng(0)
    args = tuple(array for text in options.input for array in parsed_arguments(text, rng))
    kwargs = _keywords(options.keyword, "--keyword")
    examples = [(args, kwargs | _keywords(text.split(","), "--also")) for text in options.also]
    source, stored = built_model(options.source, "source"), None
    if options.weights:
        source, stored, _ = with_weights(source, options)
    try:
        # The report that is printed holds each warning.
        with warnings.catch_warnings(action="ignore", category=bridge.BridgeWarning):
            done = bridge.translate(
                source, *args, kwargs=kwargs, examples=examples, strict=options.strict
            )
    except bridge.TranslationError as error:
        return _refused(error, options)
    files = dict(done.files)
    has_weights = stored is not None or not any(map(is_abstract, arrays_of(source)))
    if has_weights:
        files["weights.py" if "weights.py" not in files else "load_weights.py"] = _LOADER
    check_free([str(folder / name) for name in files], options.force)
    if has_weights and any(map(is_abstract, arrays_of(done.model))) and stored is not None:
        save_through(done.plan, source, stored, done.model, paths[_WEIGHTS], None)
    elif has_weights:
        bridge.save(paths[_WEIGHTS], done.model)
    done.plan.save(paths[_PLAN])
    write_text(paths[_REPORT], done.report.to_html())
    save_files(files, folder, options.force)
    names = [*files, *([_WEIGHTS] if has_weights else []), _PLAN, _REPORT]
    written = [str(folder / name) for name in names]
    lines = [str(done.report), *(f"Wrote {printable(path)}." for path in written)]
    if not has_weights:
        lines.append("The source has only shapes, so no weights were written. Give --weights.")
    return Result("\n".join(lines), {**as_data(done.report), "written": written})


def _refused(error: bridge.TranslationError, options: Namespace) -> Result:
    lines = [f"Cannot translate {problem}" for problem in error.problems]
    if options.draft and error.files:
        check_free([os.path.join(options.draft, name) for name in error.files], options.force)
        save_files(error.files, options.draft, options.force)
        lines.append(f"Wrote the draft, which is not verified, to {options.draft}.")
    elif error.files:
        lines.append("Change the source there, or add --draft FOLDER and finish the draft by hand.")
    print("bridge: " + "\n".join(map(printable, "\n".join(lines).split("\n"))), file=sys.stderr)
    return Result("", {"ok": False, "problems": [vars(problem) for problem in error.problems]}, 1)
