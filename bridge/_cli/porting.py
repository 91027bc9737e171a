"""`bridge port`."""

from __future__ import annotations

import importlib
import importlib.util
import os
import re
import sys
import warnings
from argparse import Namespace
from typing import Any

import jax.numpy as jnp
import numpy as np

import bridge
from bridge._checkpoints.save import format_for
from bridge._checkpoints.stored import dtype_named
from bridge._cli.main import Result, check_free
from bridge._core.errors import BridgeValueError, printable
from bridge._core.files import write_text


def _build(reference: str, role: str) -> bridge.Model:
    place, _, name = reference.rpartition(":")
    if not place or (place.endswith(".py") and not os.path.isfile(place)):
        raise BridgeValueError(
            f"The {role} must be FILE.py:FUNCTION of an existing file, not {reference!r}."
        )
    sys.path.insert(0, os.path.dirname(os.path.abspath(place)))
    if spec := importlib.util.spec_from_file_location(f"bridge_{role}", place):
        module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
        assert spec.loader is not None
        spec.loader.exec_module(module)
    else:
        module = importlib.import_module(place)
    if not callable(getattr(module, name, None)):
        raise BridgeValueError(f"{printable(place)} has no function {name!r} to build the {role}.")
    built = getattr(module, name)()
    return bridge.view(*built) if type(built) is tuple else bridge.view(built)


def _arguments(text: str, rng: np.random.Generator) -> list[Any]:
    if os.path.exists(text):
        return [jnp.asarray(array) for array in bridge.load(text).values()]
    found = re.fullmatch(r"(?:([a-z]\w*))?[\[(]?([\d,x ]*)[\])]?(?::(\w+))?", text)
    if not found or not re.search(r"\d|\[\]", found[2] or text):
        raise BridgeValueError(
            f"The input {text!r} is neither a file nor a shape such as 2,16:int32."
        )
    shape = tuple(map(int, re.findall(r"\d+", found[2])))
    try:
        dtype = dtype_named(found[1] or found[3] or "float32")
    except ValueError as error:
        raise BridgeValueError(f"The input {text!r} is wrong: {error}.") from None
    if jnp.issubdtype(dtype, jnp.inexact):
        return [jnp.asarray(rng.standard_normal(shape).astype(dtype))]
    # Every table has rows 0 and 1, and a mask of all True hides nothing.
    return [
        jnp.asarray(
            np.ones(shape, bool) if dtype.kind == "b" else rng.integers(0, 2, shape).astype(dtype)
        )
    ]


def port(options: Namespace) -> Result:
    check_free([options.output, options.plan, options.report], options.force)
    if options.output:
        format_for(options.output, None)
    if not all("=" in hint for hint in options.hint):
        raise BridgeValueError("A hint is TARGET_PATH=SOURCE_PATH.")
    rng = np.random.default_rng(0)
    args = [array for text in options.input for array in _arguments(text, rng)]
    target_args = [
        array for text in options.target_input or () for array in _arguments(text, rng)
    ] or list(args)
    if options.target_axes:
        target_args[0] = target_args[0].transpose(
            [int(axis) for axis in options.target_axes.split(",")]
        )
    source, target = _build(options.source, "source"), _build(options.target, "target")
    if options.weights:
        source = bridge.load(options.weights, into=source)
    try:
        hints = dict(hint.split("=", 1) for hint in options.hint)
        # The report that is printed holds each warning.
        with warnings.catch_warnings(action="ignore", category=bridge.BridgeWarning):
            ported = bridge.port(
                source,
                target,
                *args,
                target_args=tuple(target_args),
                hints=hints,
                strict=options.strict,
            )
    except bridge.PortError as error:
        if options.report:
            write_text(options.report, error.report.to_html())
        print("bridge: " + "\n".join(map(printable, str(error).split("\n"))), file=sys.stderr)
        return Result("", error.report._as_data(), 1)
    if options.output:
        bridge.save(options.output, ported.model)
    if options.plan:
        ported.plan.save(options.plan)
    if options.report:
        write_text(options.report, ported.report.to_html())
    written = [path for path in (options.output, options.plan, options.report) if path]
    text = str(ported.report) + "".join(f"\nWrote {printable(path)}." for path in written)
    return Result(text, {**ported.report._as_data(), "written": written})
