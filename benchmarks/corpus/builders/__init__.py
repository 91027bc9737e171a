"""One module for each package. A builder takes an example input, and returns a `Built`."""

import functools
import importlib
import os

from inputs import draw

os.environ["KERAS_BACKEND"] = "jax"


@functools.cache
def build(package, model, inputs):
    module = importlib.import_module(f"builders.{package.replace('-', '_')}")
    return getattr(module, model)(draw(inputs, 0))
