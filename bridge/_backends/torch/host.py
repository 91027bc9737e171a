"""Any model as a `torch.nn.Module`.

JAX reads the tensors' own memory, so every computation is waited for before PyTorch goes on. What
PyTorch gets back is memory that no JAX array uses any more, since it may write there.
"""

from __future__ import annotations

import collections
import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import torch

from bridge._backends.torch import tensors
from bridge._backends.torch.blueprint import Blueprint, take_apart
from bridge._backends.torch.tensors import Array
from bridge._core.errors import BridgeTypeError, BridgeValueError, MissingKeyError
from bridge._core.leaves import dtype_of, is_abstract, is_array, is_inexact, is_key, spec_of
from bridge._core.model import Model
from bridge._core.path import Key, Keys
from bridge._core.wrap import Guest, nest

_CPU = torch.device("cpu")


class _Request(NamedTuple):
    """All of a call but its arrays, which are the stored ones, then the arguments, then a seed."""

    mode: str | None
    method: str | None
    arguments: Blueprint
    is_seeded: bool
    learning: tuple[int, ...]  # The arrays that need a gradient.


@jax.tree_util.register_static
@dataclasses.dataclass(eq=False)
class _Trace:
    """What tracing a call found out.

    Attributes:
        output: The output, with a hole for each array.
        linear: The tree of the call's derivative.
        borrowed: For each of its leaves that is one of the call's own arrays, which one.
        specs: Those of the arrays that need a gradient.
    """

    output: Blueprint
    linear: Any = None
    borrowed: dict[int, int] = dataclasses.field(default_factory=dict)
    specs: Sequence[jax.ShapeDtypeStruct] = ()

    def __post_init__(self) -> None:
        self.backward = jax.jit(self._backward)

    def _backward(self, residuals: list[Array], cotangents: dict[int, Array]) -> list[Array]:
        derivative = self.linear.unflatten(residuals)

        def used(*tangents: Array) -> dict[int, Array]:
            # Zeros for the other outputs would turn their infinite slopes into NaN.
            outputs = derivative(*tangents)
            return {i: outputs[i] for i in cotangents}

        # PyTorch's complex gradients are the conjugates of JAX's.
        gradients = jax.linear_transpose(used, *self.specs)(jax.tree.map(jnp.conj, cotangents))
        return list(map(jnp.conj, gradients))


class _Result(NamedTuple):
    trace: _Trace
    outputs: list[Array]
    written: dict[int, Array]  # By position among the stored arrays.
    residuals: dict[int, Array]


class _Runner:
    """A guest and its compiled calls, which copies of a wrapper share."""

    def __init__(self, model: Model) -> None:
        self.guest = guest = Guest(model)
        self._specs = jax.tree.map(spec_of, model)
        # PyTorch has no type for keys, so their data is stored.
        self._key_types = {i: a.dtype for i, a in enumerate(model._arrays) if is_key(a)}
        self.names = [guest.names[i] for i in guest.stored]
        self.random_in_eval: set[tuple[str | None, Blueprint]] = set()
        self.compiled = jax.jit(self._traced, static_argnums=0)

    def __deepcopy__(self, memo: Any) -> _Runner:
        return self

    def __reduce__(self) -> tuple[Any, ...]:
        return _Runner, (self._specs,)

    def model(self, stored: Sequence[Any], mode: str | None) -> Model:
        arrays = dict(zip(self.guest.stored, stored, strict=True))
        for i in self._key_types.keys() & arrays.keys():
            if is_abstract(arrays[i]):
                arrays[i] = self._specs._arrays[i]
            else:
                impl = jax.random.key_impl(jnp.zeros((), self._key_types[i]))
                arrays[i] = jax.random.wrap_key_data(arrays[i], impl=impl)
        return self.guest.model(arrays, mode)

    def _call(self, request: _Request, arrays: list[Array]) -> _Result:
        count = len(self.names)
        args, kwargs, key = request.arguments.build(arrays[count:])
        if request.is_seeded:
            key = jax.random.fold_in(jax.random.key(arrays[-1][0]), arrays[-1][1])
        before = self.model(arrays[:count], request.mode)
        output, after = self.guest.call(before, request.method, args, kwargs, key, "Give key=.")
        own = self.guest.written(before, after).own
        written = {n: _plain(own[i]) for n, i in enumerate(self.guest.stored) if i in own}
        blueprint, outputs = take_apart(output, is_array)
        return _Result(_Trace(blueprint), outputs, written, {})

    def _traced(self, request: _Request, arrays: list[Array]) -> _Result:
        if not request.learning:
            return self._call(request, arrays)

        def call(*learning: Array) -> tuple[dict[int, Array], _Result]:
            every = dict(enumerate(arrays)) | dict(zip(request.learning, learning, strict=True))
            result = self._call(request, list(every.values()))
            return {i: y for i, y in enumerate(result.outputs) if is_inexact(y)}, result

        learning = [arrays[i] for i in request.learning]
        _, derivative, result = jax.linearize(call, *learning, has_aux=True)
        leaves, linear = jax.tree.flatten(derivative)
        given = {id(array): i for i, array in enumerate(arrays)}
        borrowed = {i: given[id(leaf)] for i, leaf in enumerate(leaves) if id(leaf) in given}
        specs = [jax.ShapeDtypeStruct(each.shape, each.dtype) for each in learning]
        return result._replace(
            trace=_Trace(result.trace.output, linear, borrowed, specs),
            residuals={i: leaf for i, leaf in enumerate(leaves) if i not in borrowed},
        )


class _Differentiable(torch.autograd.Function):
    """Puts a call that has been made into PyTorch's graph."""

    @staticmethod
    def forward(
        ctx: Any, made: tuple[_Result, dict[int, Any], torch.device], *learning: torch.Tensor
    ) -> tuple[Any, ...]:
        result, borrowed, device = made
        residuals = {i: _lent_if_free(each) for i, each in result.residuals.items()} | borrowed
        saved = {i: each for i, each in residuals.items() if torch.is_tensor(each)}
        # PyTorch frees these after the backward pass, and refuses one that was changed in place.
        ctx.save_for_backward(*saved.values())
        ctx.set_materialize_grads(False)
        ctx.trace, ctx.saved_at = result.trace, list(saved)
        ctx.others = {i: each for i, each in residuals.items() if i not in saved}
        ctx.devices = [each.device for each in learning]
        return tuple(_output(each, device) for each in result.outputs)

    @staticmethod
    def backward(ctx: Any, *cotangents: torch.Tensor | None) -> tuple[torch.Tensor | None, ...]:
        if torch.is_grad_enabled():
            raise BridgeValueError(
                "A wrapped model has no second derivative in PyTorch, so create_graph=True cannot "
                "go through it. Take the inner gradient with jax.grad, in the model that you wrap."
            )
        found = ctx.others | dict(zip(ctx.saved_at, ctx.saved_tensors, strict=True))
        residuals = [_input("A saved tensor", found[i]) for i in range(len(found))]
        given = {i: _input("A gradient", g) for i, g in enumerate(cotangents) if g is not None}
        gradients = jax.block_until_ready(ctx.trace.backward(residuals, given))
        uses = collections.Counter(map(_address, (*residuals, *given.values(), *gradients)))
        return None, *(
            tensors.lent(each, tensors.torch_type(each.dtype)).to(
                device, copy=uses[_address(each)] > 1 or _address(each) is None
            )
            for each, device in zip(gradients, ctx.devices, strict=True)
        )


def _address(array: Any) -> int | None:
    """Where an array's memory is, if this process can read it there."""
    if isinstance(array, np.ndarray):
        return array.ctypes.data  # type: ignore[no-any-return]
    if not isinstance(array, jax.Array) or is_key(array) or not array.size:
        return None
    is_here = [device.platform for device in array.devices()] == ["cpu"]
    return array.unsafe_buffer_pointer() if is_here else None


def _lent_if_free(array: Array) -> Array | torch.Tensor:
    dtype = getattr(torch, str(array.dtype), None)
    return array if dtype is None or _address(array) is None else tensors.lent(array, dtype)


def _plain(array: Any) -> Any:
    if not is_key(array):
        return array
    to_data = jax.random.key_data
    return jax.eval_shape(to_data, array) if is_abstract(array) else to_data(array)


def _input(name: str, value: Any) -> Any:
    if not torch.is_tensor(value):
        return value
    tensors.check_dense(name, value)
    plain = value.detach()  # Under a transform, even a plain tensor's view belongs to it.
    is_transformed = torch.func.debug_unwrap(plain, recurse=False) is not plain
    if is_transformed or torch.autograd.forward_ad.unpack_dual(value).tangent is not None:
        raise BridgeTypeError(
            f"{name} is under a transform of torch.func or has a forward gradient, and a wrapped "
            "model supports only backward(). Use jax.vmap, jax.grad or jax.jvp on a view of it."
        )
    if value.is_meta:
        raise BridgeValueError(
            f"{name} is on the meta device, so the model cannot run. Fill it with "
            "load_state_dict(..., assign=True)."
        )
    array = tensors.to_numpy(value)
    tensors.check_fits(name, array)
    return array


def _output(array: Array, device: torch.device) -> Any:
    if is_key(array):
        return array
    return tensors.to_tensor(array, tensors.argument_type(array), device)


class Weights(torch.nn.Module):
    """One level of a wrapped model's weights."""

    def __getitem__(self, key: Key) -> Any:
        return getattr(self, str(key))


def _hold(module: torch.nn.Module, children: dict[Key, Any], above: Keys) -> dict[int, Keys]:
    """Register a tree of numbered tensors. Returns the attributes that lead to each."""
    places: dict[int, Keys] = {}
    for key, child in children.items():
        name = str(key).replace(".", "_")
        while not name or hasattr(module, name) or (name != str(key) and name in children):
            name += "_"
        if isinstance(child, dict):
            module.add_module(name, level := Weights())
            places |= _hold(level, child, (*above, name))
            continue
        number, tensor = child
        places[number] = (*above, name)
        if isinstance(tensor, torch.nn.Parameter):
            module.register_parameter(name, tensor)
        else:
            module.register_buffer(name, tensor)
    return places


class TorchWrapper(torch.nn.Module):
    """Runs another framework's model on parameters and buffers that are nested by its keys."""

    def __init__(self, model: Model) -> None:
        super().__init__()
        self._runner = _Runner(model)
        self._methods: list[str] = []
        self._places: list[Keys] = []
        self._has_mode = model.mode is not None
        guest, items = self._runner.guest, []
        for i, keys in guest.places().items():
            entry, array = guest.entries[i], _plain(model._arrays[i])
            dtype = tensors.torch_type(jax.dtypes.canonicalize_dtype(dtype_of(array)))
            tensor = tensors.to_tensor(array, dtype, _CPU)
            if entry.collection == "params":
                learns = is_inexact(array) and entry.metadata.get("requires_grad", True)
                tensor = torch.nn.Parameter(tensor, learns)
            items.append((keys, (i, tensor)))
        places = _hold(self, nest(items, dict), ())
        self._places, self._methods = [places[i] for i in guest.stored], guest.methods
        super().train(model.mode != "eval")

    def train(self, mode: bool = True) -> TorchWrapper:
        self._has_mode = True
        return super().train(mode)

    def _mode(self) -> str | None:
        if not self.training:
            return "eval"
        return "train" if self._has_mode else None

    def _stored(self) -> list[torch.Tensor]:
        stored: list[Any] = [functools.reduce(getattr, keys, self) for keys in self._places]  # type: ignore[arg-type]
        for name, tensor in zip(self._runner.names, stored, strict=True):
            is_wide = tensor.dtype in (torch.float64, torch.complex128)
            if is_wide and tensors.jax_type(tensor.dtype) != tensors.numpy_type(tensor.dtype):
                raise BridgeValueError(
                    f"The wrapped model's {name} is {tensor.dtype}, and JAX would keep only half "
                    "of its bits. Call jax.config.update('jax_enable_x64', True), or use .float()."
                )
        return stored

    def _bridge_guest(self) -> Model:
        pairs = zip(self._runner.names, self._stored(), strict=True)
        # Copies, since training goes on in place.
        arrays = [tensors.to_array(name, tensor.detach().clone()) for name, tensor in pairs]
        return self._runner.model(arrays, self._mode())

    @torch.compiler.disable  # `torch.compile` then compiles around the wrapper.
    def _run(self, method: str | None, /, *args: Any, key: Any = None, **kwargs: Any) -> Any:
        if torch.compiler.is_exporting() or torch.jit.is_tracing():
            raise BridgeTypeError(
                "A module that holds a wrapped JAX model cannot be exported or traced, so a view "
                "of it cannot run. View the wrapper and the other layers apart; join them in JAX."
            )
        runner, stored = self._runner, self._stored()
        arguments, given = take_apart(
            (args, kwargs, key), lambda x: torch.is_tensor(x) or is_array(x)
        )
        inputs = [*stored, *given]
        names = [*runner.names, *("An argument" for _ in given)]
        arrays = list(map(_input, names, inputs))
        learning = tuple(
            i
            for i, each in enumerate(inputs)
            if torch.is_grad_enabled() and getattr(each, "requires_grad", False)
        )
        request = _Request(self._mode(), method, arguments, False, learning)
        result, inputs = self._computed(request, arrays, inputs, has_key=key is not None)
        device = next((each.device for each in inputs if torch.is_tensor(each)), _CPU)
        if learning:
            borrowed = {i: inputs[at] for i, at in result.trace.borrowed.items()}
            for i, at in result.trace.borrowed.items():
                if at < len(stored) and not isinstance(stored[at], torch.nn.Parameter):
                    borrowed[i] = stored[at].detach().clone()  # A later call may update it.
            made = result, borrowed, device
            outputs = _Differentiable.apply(made, *(inputs[i] for i in learning))
        else:
            outputs = [_output(each, device) for each in result.outputs]
        self._store(stored, result.written)
        return result.trace.output.build(outputs)

    def _computed(
        self, request: _Request, arrays: list[Any], inputs: list[Any], has_key: bool
    ) -> tuple[_Result, list[Any]]:
        runner, call = self._runner, (request.method, request.arguments)
        # Evaluation rarely needs a key, and drawing one would move PyTorch's generator.
        if has_key or (request.mode == "eval" and call not in runner.random_in_eval):
            try:
                return jax.block_until_ready(runner.compiled(request, arrays)), inputs
            except MissingKeyError:
                if has_key:
                    raise
                runner.random_in_eval.add(call)
        seed = torch.randint(2**32, (2,), device=_CPU).numpy().astype(np.uint32)
        result = runner.compiled(request._replace(is_seeded=True), [*arrays, seed])
        return jax.block_until_ready(result), [*inputs, seed]

    def _store(self, stored: list[torch.Tensor], written: dict[int, Array]) -> None:
        # All are copied first, since one may be another's old memory.
        new = {
            i: tensors.to_tensor(a, stored[i].dtype, stored[i].device) for i, a in written.items()
        }
        for i, tensor in new.items():
            if tensor.shape == stored[i].shape:
                stored[i].detach().copy_(tensor)
            else:
                *above, name = map(str, self._places[i])
                setattr(functools.reduce(getattr, above, self), name, tensor)

    def forward(self, /, *args: Any, **kwargs: Any) -> Any:
        return self._run(None, *args, **kwargs)

    def method(self, name: str) -> Callable[..., Any]:
        """Another entry point of the wrapped model."""
        return functools.partial(self._run, name)

    def __getattr__(self, name: str) -> Any:
        try:
            return super().__getattr__(name)
        except AttributeError:
            if name in vars(self).get("_methods", ()):
                return self.method(name)
            raise
