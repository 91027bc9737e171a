"""A plan as a standalone NumPy script."""

from __future__ import annotations

import inspect

from bridge._plan import steps as recipes
from bridge._plan.entries import Entries
from bridge._plan.steps import Steps

_HEAD = '''"""Converts a model's weights. As a script: python THIS.py source.npz target.npz"""

import sys

import numpy as np


def source(arrays, path):
    array = np.asarray(arrays[path])
    if array.shape != SHAPES[path]:
        raise ValueError(f"{path} has shape {array.shape}, not {SHAPES[path]}")
    return array


def require(array, value, name):
    if (array != value).any():
        raise ValueError(f"{name} has no place in the target, but is not all {value}")
'''
_NUMPY_DTYPES = {"bool", "float16", "float32", "float64", "complex64", "int32", "uint32", "int64"}
_TAIL = """

if __name__ == "__main__":
    np.savez(sys.argv[2], **convert(np.load(sys.argv[1])))
"""


def _expression(steps: Steps) -> str:
    code = ""
    for step in steps:
        if step["op"] == "source":
            code = f"source(arrays, {step['path']!r})"
            continue
        if "inputs" in step:
            code = f"[{', '.join(map(_expression, step['inputs']))}]"
        keywords = [
            f"{name}={value!r}" for name, value in step.items() if name not in ("op", "inputs")
        ]
        code = f"{step['op']}({', '.join(filter(None, ['np', code, *keywords]))})"
    return code


def _definition(op: str) -> str:
    """An operation's code without its annotations, which name what the script does not import."""
    function = recipes.FUNCTIONS[op]
    body = inspect.getsource(function).partition(":\n")[2]
    return f"def {op}({', '.join(inspect.signature(function).parameters)}):\n{body}"


def as_script(plan: Entries) -> str:
    every = [*plan.steps.values(), *(steps for steps, _ in plan.requirements)]
    used = sorted({step["op"] for steps in every for step in recipes.walk(steps)} - {"source"})
    functions = [_definition(op) for op in used]
    shapes = "".join(f"    {name!r}: {slot.shape!r},\n" for name, slot in plan.sources.items())
    lines = [
        "def convert(arrays):",
        '    """From arrays by source path to arrays by target path."""',
    ]
    for steps, value in plan.requirements:
        lines.append(f"    require({_expression(steps)}, {value!r}, {recipes.sources_of(steps)!r})")
    lines.append("    result = {")
    for name, steps in plan.steps.items():
        dtype = plan.targets[name].dtype
        is_copy = recipes.only_moves(steps) and {
            plan.sources[s].dtype for s in recipes.sources_of(steps)
        } == {dtype}
        # NumPy alone has no bfloat16, so such arrays keep the dtype that they come in.
        cast = f".astype({dtype!r})" if not is_copy and dtype in _NUMPY_DTYPES else ""
        lines.append(f"        {name!r}: {_expression(steps)}{cast},")
    lines += [
        "    }",
        "    # safetensors would write a transposed view scrambled.",
        '    return {path: np.asarray(array, order="C") for path, array in result.items()}\n',
    ]
    return "\n\n".join([_HEAD, *functions, f"SHAPES = {{\n{shapes}}}\n", "\n".join(lines)]) + _TAIL
