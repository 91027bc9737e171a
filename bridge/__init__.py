"""Move models between Flax NNX, Flax Linen, Haiku, Equinox and PyTorch, and verify the move."""

import importlib as _importlib
import typing as _typing

__version__ = "0.1.0"

if _typing.TYPE_CHECKING:
    from bridge import context, param, stateful, struct, testing
    from bridge._checkpoints.load import load
    from bridge._checkpoints.save import save
    from bridge._core.arrays import get_arrays, map_arrays, set_arrays
    from bridge._core.backend import Backend, Call, Parts, RunningStatistic
    from bridge._core.errors import BridgeError, BridgeWarning
    from bridge._core.grad import grad, value_and_grad
    from bridge._core.layout import Entry
    from bridge._core.model import Model
    from bridge._core.param import Param
    from bridge._core.path import Path
    from bridge._core.placement import device_put, shard, shardings
    from bridge._core.registry import register_backend
    from bridge._core.view import view
    from bridge._core.wrap import wrap
    from bridge._explain.report import Report
    from bridge._plan.plan import Plan
    from bridge._port.compare import compare
    from bridge._port.port import port
    from bridge._port.result import Ported, PortError
    from bridge._translate.result import Translation, TranslationError
    from bridge._translate.translate import translate

# Names load on first use, so that `bridge --help` starts without JAX.
_MODULES = ("context", "param", "stateful", "struct", "testing")
_NAMES = {
    "_checkpoints.load": "load",
    "_checkpoints.save": "save",
    "_core.arrays": "get_arrays map_arrays set_arrays",
    "_core.backend": "Backend Call Parts RunningStatistic",
    "_core.errors": "BridgeError BridgeWarning",
    "_core.grad": "grad value_and_grad",
    "_core.layout": "Entry",
    "_core.model": "Model",
    "_core.param": "Param",
    "_core.path": "Path",
    "_core.placement": "device_put shard shardings",
    "_core.registry": "register_backend",
    "_core.view": "view",
    "_core.wrap": "wrap",
    "_plan.plan": "Plan",
    "_port.compare": "compare",
    "_port.port": "port",
    "_port.result": "Ported PortError",
    "_explain.report": "Report",
    "_translate.result": "Translation TranslationError",
    "_translate.translate": "translate",
}

__all__ = [
    "Backend",
    "BridgeError",
    "BridgeWarning",
    "Call",
    "Entry",
    "Model",
    "Param",
    "Parts",
    "Path",
    "Plan",
    "PortError",
    "Ported",
    "Report",
    "RunningStatistic",
    "Translation",
    "TranslationError",
    "compare",
    "context",
    "device_put",
    "get_arrays",
    "grad",
    "load",
    "map_arrays",
    "param",
    "port",
    "register_backend",
    "save",
    "set_arrays",
    "shard",
    "shardings",
    "stateful",
    "struct",
    "testing",
    "translate",
    "value_and_grad",
    "view",
    "wrap",
]


def __dir__() -> list[str]:
    return [*__all__, "__version__"]


if not _typing.TYPE_CHECKING:

    def __getattr__(name):
        if name in _MODULES:
            return _importlib.import_module(f"bridge.{name}")
        for module, names in _NAMES.items():
            if name in names.split():
                globals()[name] = getattr(_importlib.import_module(f"bridge.{module}"), name)
                return globals()[name]
        raise AttributeError(f"module 'bridge' has no attribute {name!r}")
