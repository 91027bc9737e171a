import collections
import copy
import dataclasses
import functools
import pickle
import re
import subprocess
import sys

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx
from helpers import KEY, close, normal, refuses
from hypothesis import given
from hypothesis import strategies as st

import bridge

Pair = collections.namedtuple("Pair", "left right")
DTYPES = ["bfloat16", "float8_e4m3fn", "complex64", "int32", "bool", "float32"]
ARRAYS = [jnp.ones((2,), dtype) for dtype in DTYPES] + [KEY, np.ones(3)]
keys = st.one_of(
    st.text(max_size=4), st.integers(-3, 3), st.sampled_from(["-1", "0", "a.b", "value", "*"])
)
trees = st.recursive(
    st.sampled_from([*ARRAYS, None, 1, 1.0, True, "text", jnp.tanh]),
    lambda child: st.one_of(
        st.lists(child, max_size=3),
        st.tuples(child, child),
        st.builds(Pair, child, child),
        st.dictionaries(keys, child, max_size=3),
        st.dictionaries(keys, child, max_size=3).map(collections.OrderedDict),
    ),
)


def same(a, b):
    if type(a) is not type(b):
        return False
    if isinstance(a, dict):
        return a.keys() == b.keys() and all(same(a[k], b[k]) for k in a)
    return len(a) == len(b) and all(map(same, a, b)) if isinstance(a, list | tuple) else a is b


@given(st.lists(keys, max_size=4), st.one_of(st.none(), st.sampled_from(["cache", "a b"])))
def test_any_path_parses_back(parts, collection):
    path = bridge.Path(parts, collection)
    assert bridge.Path.from_str(str(path)) == path
    assert list(bridge.Path.from_str(str(path))) == parts


@given(trees)
def test_any_tree_round_trips(tree):
    model = bridge.view([tree])
    assert same(model.unwrap(), [tree])
    arrays = bridge.get_arrays(model)
    assert len(arrays) == len(model)
    assert all(model[path].value is array for path, array in arrays.items())
    assert bridge.get_arrays(arrays).keys() == arrays.keys()


@pytest.mark.parametrize(
    "text", ["layers.0.w", ".layers[0]['w']", "layers/0/w", "layers.0.w.value", "layers.0.w@params"]
)
def test_spellings(text):
    w = normal(0, 2)
    assert bridge.view({"layers": [{"w": w}]})[text].value is w


def test_bare_mappings_follow_the_fixed_rule():
    w = normal(0, 2)
    found = {
        model.backend: model.paths()
        for model in map(
            bridge.view,
            [
                {"a/b": w},
                {"params": {"a": w}, "cache": {"a": w}},
                {"net/~/linear": {"w": w}},
                {"a": {"0": w}},
            ],
        )
    }
    assert found == {
        "paths": ["a.b"],
        "linen": ["a@cache", "a"],
        "haiku": ["net.~.linear.w"],
        "pytree": ['a."0"'],
    }
    assert bridge.view({"a/b": w}, backend="pytree").paths() == ['"a/b"']
    assert bridge.view(w).paths() == [""]


def test_static_values_compare_by_type_and_value():
    def structure(value):
        return jax.tree.structure(bridge.view(functools.partial(max, value), [ARRAYS[0]]))

    @dataclasses.dataclass
    class Config:
        sizes: list

    values = [
        1,
        1.0,
        True,
        [1],
        (1,),
        {1},
        np.ones(2),
        np.ones(3),
        Config([1]),
        Config([2]),
        float("nan"),
    ]
    assert len({structure(v) for v in values}) == len(values)
    assert all(structure(v) == structure(copy.deepcopy(v)) for v in values)


def test_static_values_are_snapshots():
    class Holder(eqx.Module):
        w: jax.Array
        sizes: list = eqx.field(static=True)

    module = nnx.Linear(2, 2, rngs=nnx.Rngs(0))
    module.sizes = [1]
    swappable = hasattr(jax.tree_util.PyTreeDef, "from_node_data_and_children")
    for native in (module, Holder(ARRAYS[0], [1]))[: 1 + swappable]:
        model = bridge.view(native)
        native.sizes.append(2)
        model.unwrap().sizes.append(3)
        assert model.unwrap().sizes == [1]


def test_selectors():
    class Frozen(bridge.Param):
        pass

    w = normal(0, 2)
    tree = {"enc": [{"w": w, "bias": w}], "head": {"bias": Frozen(w), "n": jnp.int32(1)}}
    tree["head"]["bias"].note = "x"

    def picked(*args, **kwargs):
        return list(bridge.get_arrays(tree, *args, **kwargs))

    assert picked(where="**.bias") == ["enc.0.bias", "head.bias"]
    assert picked(where="*.b*") == picked(where=Frozen) == ["head.bias"]
    assert picked(where=lambda path, p: getattr(p, "note", None)) == ["head.bias"]
    assert picked("param", where=[re.compile("w$"), "head.**"], exclude=Frozen) == ["enc.0.w"]
    assert picked("state") == ["head.n"]
    assert picked("batch_stats") == []
    with refuses("'bias' matches no array"):
        picked(where="bias")
    with refuses("no collection parms.*params"):
        picked("parms")
    with pytest.warns(UserWarning, match="matches no array"):
        picked(exclude="dec.**")
    moved = bridge.view(tree, collections={"enc.**": "buffers"})
    assert list(bridge.get_arrays(moved, "params")) == ["head.bias"]


def test_set_arrays_checks_and_leaves_its_argument_alone():
    tree = {"layer": {"kernel": normal(0, 2, 2), "n": jnp.int32(1)}}
    before = tree["layer"]["kernel"]
    with refuses("layer.kernal.*layer.kernel"):
        bridge.set_arrays(tree, {"layer.kernal": before})
    with refuses(r"layer.kernel.*float32\[2,2\].*bfloat16"):
        bridge.set_arrays(tree, {"layer.kernel": before.astype("bfloat16")})
    with refuses("do not fit"):
        bridge.set_arrays(tree, {"layer.n": np.int64(2**40)})
    host = np.eye(2)
    new = bridge.set_arrays(tree, {"layer/kernel": host, "layer.n": 3})
    host[:] = 7
    close(new, {"kernel": jnp.eye(2), "n": jnp.int32(3)})
    assert tree["layer"]["kernel"] is before
    assert bridge.set_arrays(tree, {"layer.n": before}, strict=False)["layer"]["n"] is before


def test_a_tie_given_two_values_is_refused():
    tied = bridge.Param(normal(0, 2))
    with refuses("one array"):
        bridge.set_arrays([tied, tied], {"0": normal(1, 2), "1": normal(2, 2)})
    first, second = bridge.set_arrays([tied, tied], {"1": normal(1, 2)})
    assert first is second is not tied


def test_a_container_that_holds_itself():
    tree = {"a": [ARRAYS[0]]}
    tree["a"].append(tree)
    with refuses("holds itself at 'a.1'"):
        bridge.view(tree)


def test_optax_masks_freezing_and_groups():
    model = bridge.view(
        lambda t, x: x @ t["body"]["w"] @ t["head"]["w"] + t["head"]["b"],
        {"body": {"w": normal(0, 2, 2)}, "head": {"w": normal(1, 2, 2), "b": normal(2, 2)}},
    )
    params, grads = (
        bridge.get_arrays(model, "params"),
        bridge.grad(lambda m: m(normal(3, 2)).sum())(model),
    )
    labels = bridge.map_arrays(lambda path, _: path.split(".")[0], params)
    mask = bridge.map_arrays(lambda _, a: a.ndim == 2, params)
    head = optax.chain(
        optax.add_decayed_weights(1.0, lambda p: {k: mask[k] for k in p}), optax.sgd(0.5)
    )
    optimizer = optax.multi_transform({"body": optax.set_to_zero(), "head": head}, labels)
    updates, _ = optimizer.update(grads, optimizer.init(params), params)
    new = bridge.set_arrays(model, optax.apply_updates(params, updates)).unwrap()
    close(new, [params["body.w"], params["head.b"] - 0.5, (params["head.w"] - grads["head.w"]) / 2])


def test_display_escapes_names():
    model = bridge.view({"a": {"<b>\x1b[2J": normal(0, 2, 3)}})
    assert re.search(r"params +\(2, 3\) +float32 +24 B +\w+:0", repr(model))
    assert "\x1b" not in repr(model)
    assert "&lt;b&gt;" in model._repr_html_()
    import treescope

    assert "float32" in treescope.render_to_text(model)
    assert "None" in repr(jax.tree.map(lambda _: None, model))


def test_model_is_immutable_truthy_and_copyable():
    model = bridge.view(nnx.Dict(a=nnx.Param(normal(0, 2)))).eval()
    assert bridge.view({})
    with refuses("read-only", AttributeError):
        model["a"].value = 1
    with refuses("no array at 'b'", KeyError):
        model["b"]
    for other in (copy.deepcopy(model), pickle.loads(pickle.dumps(model))):
        assert other.mode == "eval"
        close(other, model)


def test_import_loads_no_framework_and_a_missing_one_names_its_extra():
    code = """
import sys, bridge
assert "jax" not in sys.modules
import jax.numpy as jnp
model = bridge.view({"params": {"w": jnp.ones(2)}})
bridge.view({"a/b": {"w": jnp.ones(2)}}).unwrap()
assert not {"flax", "haiku", "equinox"} & set(sys.modules)
sys.modules["haiku"] = None
try:
    bridge.wrap(model, "haiku")
except ImportError as error:
    print(error)
"""
    result = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert 'pip install "jax-bridge[haiku]"' in result.stdout, result.stderr
