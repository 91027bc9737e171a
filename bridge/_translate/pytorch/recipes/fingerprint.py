"""All that a constructor leaves in a module, apart from the weights' values."""

from __future__ import annotations

import contextlib
import enum
import functools
import hashlib
import io
import math
import types
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, TypeGuard

import torch

Place = tuple[str, ...]
Fingerprint = dict[Place, object]

PLAIN = (type(None), bool, int, float, str, enum.Enum, torch.dtype)
_BOOKKEEPING = frozenset(vars(torch.nn.Module())) | {"_flat_weights", "_flat_weight_refs"}
_DRAWS = (torch.nn.init.uniform_, torch.nn.init.normal_, torch.nn.init.kaiming_uniform_)
_FILLS = {"normal_", "uniform_", "erfinv_", "mul_", "add_", "clamp_", "fill_", "zero_", "copy_"}
_SCALARS = frozenset({type(None), bool, int, float, str})
_ABSENT = object()
_DEEPEST = 5


def attributes(module: torch.nn.Module) -> dict[str, object]:
    return {name: value for name, value in vars(module).items() if name not in _BOOKKEEPING}


def fingerprint(model: torch.nn.Module) -> Fingerprint:
    found: Fingerprint = {}
    first: dict[int, Place] = {}
    saved = {id(each) for each in model.state_dict(keep_vars=True).values()}

    def visit(value: object, place: Place, depth: int) -> None:
        if type(value) in _SCALARS:
            found[place] = value
            return
        if isinstance(value, torch.nn.Module | torch.nn.Parameter):
            if first.setdefault(id(value), place) != place:
                found[*place, "<same as>"] = ".".join(first[id(value)])
                return
            depth = 0
        if isinstance(value, PLAIN):
            found[place] = value
        elif isinstance(value, torch.Tensor):
            found.update({(*place, f"<axis {i}>"): size for i, size in enumerate(value.shape)})
            found[*place, "<rank>"] = value.ndim
            if id(value) not in saved and not value.is_meta:
                data = value.detach().float().cpu().numpy().tobytes()
                found[*place, "<values>"] = hashlib.sha256(data).digest()
        elif depth < _DEEPEST:
            label, parts = _parts(value)
            found[*place, "<layer>" if isinstance(value, torch.nn.Module) else "<class>"] = label
            for name, part in parts.items():
                visit(part, (*place, str(name)), depth + 1)

    visit(model, (), 0)
    return found


def _parts(value: object) -> tuple[object, Mapping[Any, object]]:
    if isinstance(value, torch.nn.Module):
        tensors = {**value._parameters, **value._buffers}
        children = {"<length>": len(value._modules), **value._modules}
        # `weight_norm` and its like give each layer a class of its own.
        cls = torch.nn.utils.parametrize.type_before_parametrizations(value)
        return cls, {**children, **tensors, **attributes(value)}
    if isinstance(value, list | tuple):
        return list, {"<length>": len(value), **dict(enumerate(value))}
    if isinstance(value, Mapping):
        return dict, value
    if isinstance(value, functools.partial):
        return value.func, {"args": value.args, **value.keywords}
    if isinstance(value, types.FunctionType):
        cells = zip(value.__code__.co_freevars, value.__closure__ or (), strict=True)
        held = {name: cell.cell_contents for name, cell in cells if cell != types.CellType()}
        return value.__code__, held
    if isinstance(value, types.MethodType):
        return value.__func__, {}
    if isinstance(value, type | types.BuiltinFunctionType | types.ModuleType):
        return value, {}
    return "an object", getattr(value, "__dict__", {})


def is_number(value: object) -> TypeGuard[float]:
    return isinstance(value, int | float) and not isinstance(value, bool)


def same(a: object, b: object) -> bool:
    if is_number(a) and is_number(b):
        return math.isclose(a, b, rel_tol=1e-12)
    return bool(a == b)


def differences(wanted: Fingerprint, got: Fingerprint) -> list[Place]:
    """Plain attributes that only `wanted` has were set later, and so are left out."""
    unequal = (p for p, value in got.items() if wanted.get(p, _ABSENT) != value)
    places = [p for p in unequal if p not in wanted or not same(wanted[p], got[p])]
    return places + [p for p in wanted if p not in got and p[-1] in ("<layer>", "<rank>")]


def distance(wanted: Fingerprint, got: Fingerprint) -> float:
    """One for each place that differs, less for a number that is close."""
    total = 0.0
    for place in differences(wanted, got):
        a, b = wanted.get(place), got.get(place)
        if is_number(a) and is_number(b):
            total += 0.5 + 0.4 * abs(a - b) / (abs(a) + abs(b))
        else:
            total += 1
    if total:  # A layer that is missing counts for all that it holds.
        total += sum(p not in got for p in wanted)
    return total


class _WithoutDraws(torch.overrides.TorchFunctionMode):
    def __init__(self, is_for_running: bool) -> None:
        super().__init__()
        self.is_for_running = is_for_running

    def __torch_function__(
        self,
        func: Callable[..., object],
        types: Sequence[type],
        args: Sequence[Any] = (),
        kwargs: Mapping[str, Any] | None = None,
    ) -> object:
        kwargs = kwargs or {}
        if func in _DRAWS:
            tensor = args[0] if args else kwargs["tensor"]
            return torch.nn.init.zeros_(tensor) if self.is_for_running else tensor
        name, is_weight = (
            getattr(func, "__name__", ""),
            args and type(args[0]) is torch.nn.Parameter,
        )
        if is_weight and name in _FILLS and not self.is_for_running:
            return args[0]
        return func(*args, **kwargs)


@contextlib.contextmanager
def quietly() -> Iterator[None]:
    """The user's code prints nothing, and PyTorch's random state stays as it was."""
    with (
        torch.random.fork_rng(devices=[]),
        contextlib.redirect_stdout(io.StringIO()),
        warnings.catch_warnings(),
    ):
        warnings.simplefilter("ignore")
        torch.default_generator.manual_seed(0)
        yield


@contextlib.contextmanager
def cheaply(like: torch.nn.Module, is_for_running: bool = False) -> Iterator[None]:
    """Modules are made without drawing their weights, and on `meta` if `like` is."""
    is_meta = any(each.is_meta for each in like.parameters())
    is_elsewhere = is_meta or torch.get_default_device().type != "cpu"
    device = (
        torch.device("meta" if is_meta else "cpu") if is_elsewhere else contextlib.nullcontext()
    )
    with quietly(), device, _WithoutDraws(is_for_running):
        yield
