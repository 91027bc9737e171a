"""`translate` on Linen and Haiku models: what is written, and that it computes what they do."""

import ast
import dataclasses
import importlib
import itertools
import pathlib
import subprocess
import sys

import flax.linen as nn
import haiku as hk
import haiku_sources
import jax
import jax.numpy as jnp
import linen_sources
import numpy as np
import pytest
from flax import nnx

import bridge
from bridge._core.compiling import run_once
from bridge._core.progress import Progress
from bridge._translate.draft import Example
from bridge._translate.drawing import drawn
from bridge._translate.hoisting.fitting import Term, combined
from bridge._translate.hoisting.front import draft
from bridge._translate.hoisting.linen_layers import STOCKS

rng = np.random.default_rng(0)
KEY = jax.random.key(0)


def floats(*shape):
    return jnp.asarray(rng.standard_normal(shape), jnp.float32)


def tokens(*shape):
    return jnp.asarray(rng.integers(0, 13, shape), jnp.int32)


def filled(shapes):
    def draw(array):
        if not jnp.issubdtype(array.dtype, jnp.floating):
            return jnp.full(array.shape, 10**4, array.dtype)
        if (fan_in := np.prod(array.shape[:-1])) > 1:
            return floats(*array.shape) / fan_in**0.5
        return jnp.asarray(rng.uniform(0.3, 0.7, array.shape), array.dtype)

    return jax.tree.map(draw, shapes)


def linen(module, *args):
    return bridge.view(module, filled(jax.eval_shape(module.init, KEY, *args)))


def haiku(function, *args):
    net = hk.transform_with_state(function)
    return bridge.view(net, *filled(jax.eval_shape(lambda: net.init(KEY, *args))))


def drafted(model, *args):
    """The code alone, which takes a fraction of the time that verifying it does."""
    found = draft(model, [Example(args, {})], Progress(""))
    assert not found.problems
    return found


def written(module, *args):
    return drafted(linen(module, *args), *args).files["linen_sources.py"]


def imported(translation, folder, monkeypatch):
    translation.save(folder / folder.name)
    monkeypatch.syspath_prepend(folder)
    return importlib.import_module(folder.name)


def assert_close(ours, theirs):
    for a, b in zip(jax.tree.leaves(ours), jax.tree.leaves(theirs), strict=True):
        np.testing.assert_allclose(a, b, rtol=2e-4, atol=2e-5)


@pytest.fixture(scope="module")
def growing():
    x = floats(2, 5)
    old = linen(linen_sources.Growing(), x)
    return old, bridge.translate(old, x)


def test_the_code_is_the_authors_with_its_layers_hoisted(growing):
    assert (
        growing[1]
        .files["linen_sources.py"]
        .endswith(
            """
class Growing(nnx.Module):
    def __init__(self, widths: tuple = (16, 32), *, in_features: int, rngs: nnx.Rngs):
        self.linears = nnx.List()
        for w in widths:
            self.linears.append(nnx.Linear(in_features, w, rngs=rngs))
            in_features += w
        self.head = nnx.Linear(in_features, 10, rngs=rngs)

    def __call__(self, x):
        for linear in self.linears:
            x = jnp.concatenate([x, nnx.relu(linear(x))], -1)  # grow
        return self.head(x)
"""
        )
    )


def test_the_model_has_the_old_weights_and_the_same_cost(growing):
    old, done = growing
    module, variables, x = linen_sources.Growing(), old.unwrap(), floats(7, 5)
    graph, state = nnx.split(done.model.unwrap())
    ours = jax.jit(lambda state, x: nnx.merge(graph, state)(x)).lower(state, x).compile()
    theirs = jax.jit(module.apply).lower(variables, x).compile()
    assert_close(ours(state, x), theirs(variables, x))
    assert ours.cost_analysis()["flops"] == theirs.cost_analysis()["flops"]
    assert done.report.ok
    assert done.report.scope.modes == ("eval", "train")


def test_the_classes_take_a_configuration_that_no_trace_saw(growing, tmp_path, monkeypatch):
    package, x = imported(growing[1], tmp_path, monkeypatch), floats(3, 9)
    new = package.Growing((3, 11, 6), in_features=9, rngs=nnx.Rngs(0))
    assert bridge.port(linen(linen_sources.Growing((3, 11, 6)), x), new, x).report.ok


def test_the_code_passes_ruff_and_comes_out_the_same_again(growing, tmp_path):
    old, done = growing
    done.save(tmp_path)
    subprocess.run([sys.executable, "-m", "ruff", "check", "--isolated", tmp_path], check=True)
    assert dict(drafted(old, floats(2, 5)).files) == done.files


def test_save_replaces_nothing_unless_forced(growing, tmp_path):
    done, mine = growing[1], tmp_path / "linen_sources.py"
    mine.write_text("mine")
    with pytest.raises(ValueError, match="already has linen_sources.py.*force=True"):
        done.save(tmp_path)
    assert [path.name for path in tmp_path.iterdir()] == [mine.name]
    assert mine.read_text() == "mine"
    done.save(tmp_path, force=True)
    assert mine.read_text() == done.files[mine.name]


def test_the_old_functions_are_left_as_they_were(growing):
    code = linen_sources.Growing.__call__.__wrapped__.__code__
    assert all(isinstance(c, int | str | tuple | None) for c in code.co_consts)


def test_a_haiku_function_follows_train_and_eval():
    x = floats(2, 6, 6, 3)
    old = haiku(haiku_sources.digits, x, True)
    new = bridge.translate(old, x, False).model.unwrap()
    new.eval()
    assert_close(new(x), old(x, False))
    before = new.batch_norm.mean[...]
    new.train()
    assert not np.allclose(nnx.jit(lambda model: model(x))(new), old(x, False))
    assert not np.allclose(new.batch_norm.mean[...], before)


@pytest.mark.parametrize(
    ("model", "name", "construct"),
    [
        (lambda x: linen(linen_sources.Local(), x), "linen_sources.py", "nn.ConvLocal(3, (2,))"),
        (lambda x: haiku(haiku_sources.channels_first, x), "haiku_sources.py", "hk.GroupNorm(1"),
        (lambda x: haiku(haiku_sources.tied, x), "haiku_sources.py", "self.block(x, i)"),
    ],
)
def test_what_has_no_translation_is_refused_at_its_line(model, name, construct):
    x = floats(2, 3, 4)
    with pytest.raises(bridge.TranslationError) as caught:
        bridge.translate(model(x), x)
    error = caught.value
    assert f"{name}:{error.line}" in str(error)
    assert construct in error.construct
    assert construct in pathlib.Path(error.file).read_text().splitlines()[error.line - 1]
    assert "nnx.Linear(in_features, 4" in error.files[name]


def test_a_draft_that_computes_something_else_is_refused():
    class Warm(nn.Module):
        """Its weights depend on the first input, which no constructor sees."""

        @nn.compact
        def __call__(self, x):
            x = nn.Dense(4)(x)
            return x * self.param("gain", lambda key: 1 / x.std(0))

    x = floats(2, 4)
    with pytest.raises(bridge.TranslationError, match="lambda key|gain|array") as caught:
        bridge.translate(linen(Warm(), x), x)
    assert "gain" in pathlib.Path(__file__).read_text().splitlines()[caught.value.line - 1]


def test_a_branch_that_no_example_runs_is_listed():
    class Optional(nn.Module):
        @nn.compact
        def __call__(self, x, shift=None):
            if shift is not None:
                x = x + shift
            return nn.Dense(3)(x)

    x = floats(2, 4)
    assert [p.construct for p in drafted(linen(Optional(), x), x).unreached] == ["x = x + shift"]


def test_a_fault_of_the_translator_is_a_refusal_with_a_line_and_a_draft(monkeypatch):
    make = nn.Dense, dataclasses.replace(STOCKS[nn.Dense], make=lambda given: given.args["?"])
    monkeypatch.setitem(STOCKS, *make)
    x = floats(2, 5)
    with pytest.raises(bridge.TranslationError, match="has a fault here.*KeyError") as caught:
        bridge.translate(linen(linen_sources.Growing(), x), x)
    error = caught.value
    assert "nn.Dense(w)" in pathlib.Path(error.file).read_text().splitlines()[error.line - 1]
    assert "class Growing" in error.files["linen_sources.py"]


def test_initial_weights_are_drawn_as_jax_draws_them():
    kinds = nn.initializers.lecun_normal(), nn.initializers.he_uniform(), nn.initializers.normal(3)

    def init(key):
        return [kind(key, (200, 100)) + 1 for kind in kinds]

    levels = np.linspace(0.02, 0.98, 9)
    for ours, theirs in zip(
        drawn(lambda key: (init(key), ()), KEY)[0], run_once(init, KEY), strict=True
    ):
        gaps = np.quantile(ours, levels) - np.quantile(theirs, levels)
        assert np.abs(gaps).max() < 0.1 * np.std(theirs)


def test_a_constant_from_a_fixed_key_is_not_drawn_afresh():
    def init(key):
        return jax.random.normal(key, (8,)), 2 * jax.random.normal(jax.random.key(7), (8,))

    assert_close(drawn(init, KEY)[1], init(KEY)[1])


def test_bad_arguments_are_explained():
    x = floats(2, 5)
    old = linen(linen_sources.Growing(), x)
    with pytest.raises(TypeError, match="backend is nnx"):
        bridge.translate(nnx.Linear(5, 2, rngs=nnx.Rngs(0)), x)
    with pytest.raises(TypeError, match="only its weights"):
        bridge.translate(old.unwrap(), x)
    with pytest.raises(TypeError, match="a pair of a tuple and a dict"):
        bridge.translate(old, x, examples=[x])
    with pytest.raises(ValueError, match="does not run on the example"):
        bridge.translate(old, x, x)
    with pytest.raises(ValueError, match="does not run on the example"):
        bridge.translate(old, floats(2, 6))


def test_a_call_that_skips_a_named_layer_goes_on_with_the_right_one():
    x, names = floats(2, 4), {}
    old = linen(linen_sources.Skipping(), x)
    exec(drafted(old, x).files["linen_sources.py"], names)
    new = names["Skipping"](in_features=4, rngs=nnx.Rngs(0))
    for i, layer in enumerate(new.in_layers):
        nnx.update(layer, old.unwrap()["params"][f"in_{i}"])
    assert_close(new(x, start=1), old(x, start=1))


def test_widths_hold_in_branches_that_the_example_has_off():
    args, names = (floats(2, 4), tokens(2) % 3), {}
    text = written(linen_sources.Conditional(), *args)
    exec(text, names)
    new = nnx.eval_shape(lambda: names["Conditional"](7, True, 5, in_features=4, rngs=nnx.Rngs(0)))
    old = jax.eval_shape(linen_sources.Conditional(7, True, 5).init, KEY, *args)
    ours, theirs = (sorted(x.shape for x in jax.tree.leaves(t)) for t in (nnx.state(new), old))
    assert ours == theirs
    assert "guess" not in text


def test_a_width_is_marked_where_its_branch_needs_another_input():
    lines = written(linen_sources.Conditional(), floats(2, 4)).splitlines()
    [(remark, layer)] = [pair for pair in itertools.pairwise(lines) if "guess" in pair[0]]
    assert "Never run with `self.classes`" in remark
    assert "self.decoder =" in layer


def test_a_stock_layer_does_not_get_the_options_of_another():
    text = written(linen_sources.Chosen(), floats(2, 4))
    assert "kernel_init=per_gate(nnx.initializers.orthogonal(), width=5)" in text
    assert "use_running_average=not train, raise_if_not_found=False)(x)" in text


def test_choices_are_written_plainly():
    text = written(linen_sources.Gated(), floats(2, 4))
    assert "nnx.RMSNorm(hidden, rngs=rngs)\n        else:\n" in text
    assert "nnx.Linear(hidden, 3" in text


def test_a_quotient_that_never_changes_explains_no_width():
    rows = {"a": (95, 120, 155), "b": (10, 13, 17), "c": (1000, 3000, 7000)}  # a // b is 9.
    terms = [Term(name.__str__, row.__getitem__) for name, row in rows.items()]
    assert combined([(0, 1009), (1, 3009), (2, 7009)], terms) is None
    assert combined([(0, 1950), (1, 4560), (2, 9635)], terms).text() == "a * b + c"


def test_a_haiku_helper_makes_a_layer_for_each_name():
    x, names = floats(2, 3), {"default_kernel_init": nnx.initializers.ones}
    text = drafted(haiku(haiku_sources.towers, x), x).files["haiku_sources.py"]
    exec(text.replace("from .layers import default_kernel_init", ""), names)
    new = names["Towers"](5, 3, in_features=3, rngs=nnx.Rngs(0))
    layers = {"query": new.query.linear, "document": new.document.linear}
    layers |= {f"ffn{i}": new.blocks[i].ffn for i in range(3)}
    net = hk.without_apply_rng(hk.transform(haiku_sources.deep_towers))
    params = filled(jax.eval_shape(net.init, KEY, x))
    for path, arrays in params.items():
        nnx.update(layers[path.rpartition("/")[2]], {"kernel": arrays["w"], "bias": arrays["b"]})
    assert_close(new(x), net.apply(params, x))


def test_names_that_tie_weights_only_at_depths_that_no_trace_saw():
    x, names = floats(2, 4), {"default_kernel_init": nnx.initializers.ones}
    text = drafted(haiku(haiku_sources.cycle, x), x).files["haiku_sources.py"]
    exec(text.replace("from .layers import default_kernel_init", ""), names)
    new = names["Cycle"](11, in_features=4, rngs=nnx.Rngs(0))
    net = hk.without_apply_rng(hk.transform(haiku_sources.deep_cycle))
    params = filled(jax.eval_shape(net.init, KEY, x))
    for i in range(9):
        arrays = params[f"cycle/~block/ffn{i}"]
        nnx.update(new.blocks[i].ffn, {"kernel": arrays["w"], "bias": arrays["b"]})
        new.gains[i][...] = params["cycle"][f"gain{i}"]
    assert_close(new(x), net.apply(params, x))


def test_a_unet_keeps_its_stack_of_skips_as_widths():
    args = floats(2, 8, 8, 3), floats(2)
    text = drafted(linen(linen_sources.UNet(), *args), *args).files["linen_sources.py"]
    assert "class Residual(nnx.Module)" in text
    assert "skips_features.pop()" in text
    assert "# Down." in text


def test_options_in_a_dict_stay_open():
    x = floats(2, 8, 8, 3)
    forward = haiku_sources.autoencoder((4, 6), hk.nets.VectorQuantizer)
    files = drafted(haiku(forward, x, True), x).files
    assert "**config" in files["haiku_sources.py"]
    helpers, options = {}, {"eps": 0.5, "cross_replica_axis": "batch", "name": "norm"}
    exec(files["layers.py"], helpers)
    norm = helpers["make_batch_norm"](4, True, False, 0.9, rngs=nnx.Rngs(0), **options)
    assert (norm.epsilon, norm.axis_name, norm.use_bias) == (0.5, "batch", False)
    with pytest.raises(TypeError, match="axis"):  # It means the opposite in NNX.
        helpers["make_batch_norm"](4, True, True, 0.9, axis=(0, 1), rngs=nnx.Rngs(0))
    for node in (n for text in files.values() for n in ast.walk(ast.parse(text))):
        if isinstance(node, ast.Import | ast.ImportFrom):
            assert "haiku" not in ast.unparse(node).replace("haiku_sources", "")


CASES = {
    "flatten": lambda: (linen_sources.Digits(), floats(2, 6, 6, 3)),
    "unet": lambda: (linen_sources.UNet(), floats(2, 8, 8, 3), floats(2)),
    "scan and remat": lambda: (linen_sources.Scanned(linen_sources.Config()), tokens(2, 5)),
    "factories": lambda: (linen_sources.Factories(), floats(2, 8, 8, 3)),
    "state, vmap and a subclass": lambda: (linen_sources.Assorted(), floats(2, 3, 4)),
    "cells": lambda: (linen_sources.Recurrent(), floats(2, 3, 4)),
    "computing in setup": lambda: (linen_sources.Derived(), floats(2, 3, 4)),
    "channels first": lambda: (haiku_sources.mixer, floats(2, 3, 4)),
    "layer_stack": lambda: (haiku_sources.transformer, tokens(2, 5)),
    "unroll": lambda: (haiku_sources.recurrent, floats(2, 3, 4)),
    "moving averages": lambda: (
        haiku_sources.autoencoder((4, 6), hk.nets.VectorQuantizerEMA, decay=0.9),
        floats(2, 8, 8, 3),
    ),
}


@pytest.mark.slow
@pytest.mark.parametrize("case", CASES)
def test_a_translation_agrees_at_another_batch_size(case):
    code, *args = CASES[case]()
    old = linen(code, *args) if isinstance(code, nn.Module) else haiku(code, *args, True)
    new = bridge.translate(old, *args).model.unwrap()
    new.eval()
    args = [jnp.concatenate([x, x[:1][::-1] // 2]) for x in args]
    ours = nnx.jit(lambda model, *args: model(*args))(new, *args)
    assert_close(ours, jax.jit(lambda *args: old.eval().apply(*args, key=KEY)[0])(*args))


@pytest.mark.slow
def test_gradients_are_compared_in_a_model_that_always_draws():
    x = floats(2, 3, 4)
    done = bridge.translate(linen(linen_sources.Sampling(), x), x)
    assert "training: gradients of the weights" in [c.name for c in done.report.checks if c.ok]
    assert done.model.unwrap().linear.kernel.shape == (2, 24, 24)


@pytest.mark.slow
def test_layers_that_no_output_needs_get_their_own_weights():
    x = floats(2, 6, 4)
    old = linen(linen_sources.Pyramid(), x)
    with pytest.warns(bridge.BridgeWarning):
        done = bridge.translate(old, x)
    new, params = done.model.unwrap(), old.unwrap()["params"]
    assert "length_per_layer=(6, 3)" in done.files["__init__.py"]
    for turn in (0, 1):  # The output needs the first turn's layers, so port has verified those.
        assert_close(new.linears_1[turn].kernel[...], params[f"Dense_{2 * turn}"]["kernel"])
        assert_close(new.linears_2[turn].kernel[...], params[f"Dense_{2 * turn + 1}"]["kernel"])


@pytest.mark.slow
def test_transformers_gpt2_decodes_with_its_cache():
    pytest.importorskip("transformers", "4.57")
    code = pytest.importorskip("transformers.models.gpt2.modeling_flax_gpt2")
    config = code.GPT2Config(vocab_size=13, n_embd=16, n_layer=2, n_head=2, n_positions=32)
    ids, mask, places = tokens(2, 5), jnp.ones((2, 5), "int32"), jnp.tile(jnp.arange(5), (2, 1))
    args = ids, mask, places
    old = linen(code.FlaxGPT2LMHeadModule(config), *args)
    new = bridge.translate(old, *args, examples=[(args, {"init_cache": True})]).model.unwrap()
    new.init_cache(*args)
    step = nnx.jit(lambda model, ids, places: model(ids, mask, places).logits)
    steps = [step(new, ids[:, i : i + 1], places[:, i : i + 1]) for i in range(5)]
    assert_close(jnp.concatenate(steps, 1), old.eval()(*args).logits)


@pytest.mark.slow
def test_a_format_that_is_a_setting_is_never_ignored(tmp_path, monkeypatch):
    old = haiku(haiku_sources.wave, floats(2, 6, 4))
    done = bridge.translate(old, floats(2, 6, 4))
    assert_close(done.model.unwrap()(x := floats(3, 9, 4)), old(x))
    with pytest.raises(ValueError, match="axis -1, not NCW"):
        imported(done, tmp_path, monkeypatch).Wave(
            4, "NCW", in_features=4, inputs_shape=(2, 6, 4), rngs=nnx.Rngs(0)
        )


@pytest.mark.slow
def test_a_shortcut_is_made_whenever_the_shapes_differ(tmp_path, monkeypatch):
    x = floats(2, 8, 4)
    done = bridge.translate(linen(linen_sources.Pooling(), x), x)
    package = imported(done, tmp_path, monkeypatch)
    for settings in itertools.product((4, 6), (1, 2), (False, True)):
        old = jax.eval_shape(linen_sources.Pooling(*settings).init, KEY, x)["params"]
        new = nnx.eval_shape(
            lambda s=settings: package.Pooling(*s, in_features=4, rngs=nnx.Rngs(0))
        )
        assert hasattr(new, "shortcut") == ("shortcut" in old), settings
