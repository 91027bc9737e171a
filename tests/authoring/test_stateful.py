import jax
import jax.numpy as jnp
from helpers import KEY, close, refuses

import bridge
from bridge import struct
from bridge.stateful import State, Stateful, jit_class, use_state


@struct.dataclass
class Leaf(Stateful):
    rate: jax.Array

    def setup(self, key):
        return State(total=jax.random.normal(key))

    def add(self, state, x):
        return state.total, state.replace(total=state.total + self.rate * x)


@struct.dataclass
class Middle(Stateful):
    leaf: Leaf
    many: list[Leaf] = struct.field(nested=True)
    stacked: Leaf = struct.field(stack=True)


@jit_class
class Top(Stateful):
    def __init__(self, log=print):
        leaves = [Leaf(jnp.float32(i)) for i in range(1, 7)]
        self.middle, self.log = Middle(leaves[0], leaves[1:3], Stateful.stack(leaves[3:])), log

    def setup(self, key):
        return State(key=key)

    def step(self, state, x):
        old, state = use_state(self.middle.leaf.add)(state, x)
        return old, state.register_callback(self.log, old)


def test_keys_go_to_children_by_name_then_to_the_parent():
    state = Top().init(KEY)
    top_key, middle_key = jax.random.split(KEY)
    close(state.key, top_key)
    close(
        state.query_state("middle.leaf").total, jax.random.normal(jax.random.split(middle_key)[1])
    )
    assert state.get_child_state("middle").has_child("many1")
    assert Top().parallel_init(KEY, 5).query_state("middle.stacked").total.shape == (5, 3)


def test_use_state_at_depth_with_callbacks():
    seen = []
    top = Top(seen.append)
    state = top.init(KEY)
    old, after = top.step(state, 2.0)
    close(after.query_state("middle.leaf")["total"], old + 2)
    assert not seen
    assert jax.tree.structure(after.execute_callbacks()) == jax.tree.structure(state)
    close(seen, old)
    close(bridge.view(top, state).method("step").apply(2.0)[1]["middle.leaf.total"].value, old + 2)


def test_stacks():
    top = Top()
    state, stacked = top.init(KEY), top.middle.stacked
    before = state.query_state("middle.stacked").total
    _, one = jax.jit(lambda s, i: use_state(stacked.add, i)(s, 1.0))(state, 1)
    close(one.query_state("middle.stacked").total, before + jnp.array([0, 5, 0]))
    _, every = use_state(jax.vmap(Leaf.add))(stacked, state, jnp.ones(3))
    close(every.query_state("middle.stacked").total, before + jnp.array([4, 5, 6]))
    assert len(stacked) == 3 and top


def test_bad_input():
    top = Top()
    state = top.init(KEY)
    for builtin in (AttributeError, KeyError):
        with refuses("no field 'nope'", builtin):
            _ = state.nope
    with refuses(r"module Leaf \(middle.leaf\)"):
        use_state(top.middle.leaf.add)(state.query_state("middle.many0"), 1.0)
    with refuses("module Top"):
        bridge.view(top, Leaf(jnp.float32(1)).init(KEY))
    with refuses("no member 3", IndexError):
        use_state(top.middle.stacked.add, 3)(state, 1.0)
