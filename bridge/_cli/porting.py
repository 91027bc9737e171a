"""`bridge port`."""

from __future__ import annotations

import importlib
import importlib.util
import os
import re
import sys
import warnings
from argparse import Namespace

import jax
import jax.numpy as jnp
import numpy as np

import bridge
from bridge._checkpoints.checkpoint import open_checkpoint
from bridge._checkpoints.load import Loader
from bridge._checkpoints.porting import needed_sources, planned
from bridge._checkpoints.save import format_for, in_memory, save_model
from bridge._checkpoints.shards import shard_limit
from bridge._checkpoints.stored import Stored, dtype_named
from bridge._cli.main import Result
from bridge._cli.outputs import check_free, written_as
from bridge._cli.remedies import with_flags
from bridge._core.errors import BridgeValueError, listing, printable
from bridge._core.files import write_text
from bridge._core.inside import arrays_of
from bridge._core.leaves import byte_size, dtype_of, is_abstract, is_key, spec_of
from bridge._core.places import is_url
from bridge._core.table import format_bytes
from bridge._explain.report import as_data
from bridge._graph.function import concrete
from bridge._plan.plan import entries_of
from bridge._port import memory


def built_model(reference: str, role: str) -> bridge.Model:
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


def parsed_arguments(text: str, rng: np.random.Generator) -> list[jax.Array]:
    if is_url(text) or os.path.exists(text):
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


def with_weights(
    source: bridge.Model, options: Namespace
) -> tuple[bridge.Model, dict[str, Stored], bool]:
    """The source to port, the checkpoint's arrays by its paths, and whether it holds them."""
    checkpoint = open_checkpoint(options.weights)
    loader = Loader(checkpoint, options.missing, options.unexpected, options.cast, options.root)
    source, stored = loader.paired(source)
    kept = {n: a for n, a in bridge.get_arrays(source).items() if n not in stored}
    streams = bridge.get_arrays(source, "rngs") if "rngs" in source.collections else {}
    if empty := [name for name, own in kept.items() if is_abstract(own) and name not in streams]:
        raise BridgeValueError(
            f"{checkpoint.name} lacks {listing(empty)}, and the source has only shapes to keep. "
            "Build it with values."
        )
    loader.warn()
    if memory.fits(sum(map(byte_size, arrays_of(source)))):
        return loader.filled(source, stored), stored, True
    return bridge.map_arrays(lambda _, array: spec_of(array), source), stored, False


def save_through(
    plan: bridge.Plan,
    source: bridge.Model,
    stored: dict[str, Stored],
    target: bridge.Model,
    path: str,
    limit: int | None,
) -> None:
    """Save `target` with what `plan` makes of the checkpoint. Its other arrays stay its own."""
    theirs, ours = bridge.get_arrays(source), bridge.get_arrays(target)
    sources = {name: item for name, item in stored.items() if name in entries_of(plan).sources}
    for name in needed_sources(plan) - sources.keys():  # A checkpoint may lack random streams.
        sources[name] = in_memory(name, concrete(theirs[name]))
    made = {
        name: item if is_key(ours[name]) else item.holding(item.data.astype(dtype_of(ours[name])))
        for name, item in planned(plan, sources).items()
    }
    rest = bridge.map_arrays(lambda name, own: own if name in made else concrete(own), target)
    save_model(path, rest, made, format_for(path, None), limit)


def _shard_limit(options: Namespace) -> int | None:
    if options.output:
        return shard_limit(options.output, format_for(options.output, None), options.max_shard_size)
    if options.max_shard_size is not None:
        raise BridgeValueError("--max-shard-size has no file to split. Add --output.")
    return None


def port(options: Namespace) -> Result:
    check_free([options.output, options.plan, options.report], options.force)
    limit = _shard_limit(options)
    plan = bridge.Plan.load(options.given_plan) if options.given_plan else None
    if not all("=" in hint for hint in options.hint):
        raise BridgeValueError("A hint is TARGET_PATH=SOURCE_PATH.")
    rng = np.random.default_rng(0)
    args = [array for text in options.input for array in parsed_arguments(text, rng)]
    target_args = [
        array for text in options.target_input or () for array in parsed_arguments(text, rng)
    ] or list(args)
    if options.target_axes:
        target_args[0] = target_args[0].transpose(
            [int(axis) for axis in options.target_axes.split(",")]
        )
    source, target = built_model(options.source, "source"), built_model(options.target, "target")
    stored: dict[str, Stored] = {}
    if options.weights:
        source, stored, is_real = with_weights(source, options)
    elif options.root is not None:
        raise BridgeValueError("--root chooses a part of --weights. Add --weights.")
    else:
        is_real = not any(map(is_abstract, arrays_of(source)))
        if options.output and not is_real:
            raise BridgeValueError(
                f"Cannot write {printable(options.output)}: the source has only shapes. Give its "
                "checkpoint with --weights."
            )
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
                plan=plan,
            )
    except bridge.PortError as error:
        if options.report:
            write_text(options.report, error.report.to_html())
        text = with_flags(str(error), "port")
        print("bridge: " + "\n".join(map(printable, text.split("\n"))), file=sys.stderr)
        return Result("", as_data(error.report), 1)
    if options.output and options.weights:
        save_through(ported.plan, source, stored, target, options.output, limit)
    elif options.output:
        bridge.save(options.output, ported.model, max_shard_size=limit)
    if options.plan:
        ported.plan.save(options.plan)
    if options.report:
        write_text(options.report, ported.report.to_html())
    written = [written_as(path) for path in (options.output, options.plan, options.report) if path]
    lines = [str(ported.report)]
    if options.weights and not is_real:
        size = format_bytes(sum(item.nbytes for item in stored.values()))
        lines.append(
            f"The real weights were not run: {size} is too much to port in the memory that is "
            "free, so the plan was verified on probe weights only."
        )
    lines += [f"Wrote {printable(path)}." for path in written]
    data = {**as_data(ported.report), "real_weights_run": is_real, "written": written}
    return Result("\n".join(lines), data)
