from __future__ import annotations

import copy
import operator
import pickle
from collections.abc import Callable
from typing import Any, Optional

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import KEY, close, normal, refuses
from jaxtyping import Array, Float

import bridge
from bridge import param, struct
from bridge.param import Param, ParamCache, ParamDict


@pytest.mark.parametrize(
    "name",
    [
        "add",
        "sub",
        "mul",
        "truediv",
        "floordiv",
        "mod",
        "pow",
        "matmul",
        "and",
        "or",
        "xor",
        "lshift",
        "rshift",
    ],
)
def test_operators(name):
    a, b = jnp.array([[1, 2], [3, 4]]), jnp.array([[2, 1], [1, 3]])
    function, p = getattr(operator, f"__{name}__"), Param(a)
    close(
        [function(p, b), function(a, Param(b)), function(np.asarray(a), Param(b))],
        [function(a, b)] * 3,
    )
    assert getattr(operator, f"__i{name}__")(p, Param(b)) is p
    close(p.value, function(a, b))


def test_param_acts_as_its_array():
    a = normal(0, 2, 3)
    p = Param(a)
    close(
        [jnp.tanh(p), np.tanh(p), p.T, p[0], -p, jnp.sum(p), p > 0],
        [jnp.tanh(a), jnp.tanh(a), a.T, a[0], -a, a.sum(), a > 0],
    )
    assert repr(p) == "Param([2,3], float32)"
    with refuses("truth value", TypeError):
        bool(p)
    p.frozen = True
    for other in (
        copy.copy(p),
        copy.deepcopy(p),
        pickle.loads(pickle.dumps(p)),
        jax.jit(lambda p: p)(p),
    ):
        assert other is not p and other.frozen is True
        close(other.value, a)
    assert param.set(p, 1) is p and param.get(p) == param.set(0, p) == 1


def test_lazy_param():
    p = Param(init=jax.random.normal, rngs=KEY)
    with refuses("never creates"):
        bridge.view(lambda t: t[0]((2,)), [p])()
    assert not p.initialized
    close([p((2,), jnp.float32), p((2,))], [jax.random.normal(KEY, (2,))] * 2)
    with refuses(r"float32\[3\]"):
        p((3,))


def test_param_dict_cache():
    class Cache(ParamDict, ParamCache):
        pass

    cache = Cache()
    cache["e"] = normal(0, 2)
    assert list(bridge.get_arrays({"c": [cache]}, "cache")) == ["c.0.e"]
    assert "e" not in cache.set(None) and cache.get("e", 1) == 1


class Option(struct.PyTreeNode):
    timestep: Float[Array, "*batch"]  # noqa: F722
    iterations: int = 3


class World(struct.PyTreeNode):
    opt: Option
    bodies: list[Option]
    later: Later | None = None
    maybe: jax.Array | None = None
    table: Optional[np.ndarray] = None  # noqa: UP045
    activation: Callable[[jax.Array], jax.Array] = jnp.tanh
    forced: float = struct.field(static=False, default=1.0)
    anything: Any = None


@struct.dataclass
class Later:
    weight: Param


def world(**changes):
    option = Option(jnp.float32(1))
    return World(
        option, [option, option], Later(Param(normal(0, 2))), normal(1, 2), np.arange(3)
    ).replace(**changes)


def test_annotations_decide():
    assert bridge.view(world()).paths() == [
        "opt.timestep",
        "bodies.0.timestep",
        "bodies.1.timestep",
        "later.weight",
        "maybe",
    ]
    assert len(jax.tree.leaves(world())) == 6

    class Local(struct.PyTreeNode):
        x: jax.Array

    @struct.dataclass
    class Outer:
        inner: dict[str, Local]

    assert bridge.view(Outer({"a": Local(normal(0, 2))})).paths() == ["inner.a.x"]


def test_numpy_fields_are_static_by_content():
    traces = []
    step = jax.jit(lambda w: (traces.append(1), w)[1])
    for table in (np.arange(3), np.arange(3), np.arange(3.0)):
        np.testing.assert_array_equal(step(world(table=table)).table, table, strict=True)
    assert len(traces) == 2
    with refuses("World.anything", TypeError):
        step(world(anything=bytearray(1)))


def test_tree_replace():
    new = world().tree_replace(
        {"opt.timestep": None, "bodies.timestep": [4, 5], "bodies.iterations": 7}
    )
    assert (new.opt.timestep, new.bodies) == (None, [Option(4, 7), Option(5, 7)])
    with refuses("opt.timestamp.*timestep", AttributeError):
        world().tree_replace({"opt.timestamp": 1})
    with refuses("'bodies' has 2 elements, but 3"):
        world().tree_replace({"bodies.timestep": [1, 2, 3]})
