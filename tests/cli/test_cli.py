import json
import pickle
import runpy
import subprocess
import sys

import equinox as eqx
import haiku as hk
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import KEY, close, normal, randomised
from safetensors.flax import load_file, save_file

import bridge
from bridge._cli.main import main

W = normal(0, 2, 2)
OLD = """
import haiku as hk, jax
def build():
    net = hk.transform(lambda x: hk.nets.MLP([4, 4])(x))
    return net, jax.eval_shape(net.init, jax.random.key(0), jax.numpy.ones((1, 4)))
"""
NEW = """
from flax import nnx
def build(activation=nnx.relu):
    print("building")
    rngs = nnx.Rngs(0)
    return nnx.Sequential(nnx.Linear(4, 4, rngs=rngs), activation, nnx.Linear(4, 4, rngs=rngs))
def wrong():
    return build(nnx.tanh)
def rounding():
    return build(lambda x: nnx.relu(x.astype("bfloat16")))
"""
EQUINOX = """
import equinox as eqx, jax
class New(eqx.Module):
    w: jax.Array
    b: jax.Array
    stream: jax.Array
    def __call__(self, x):
        return x @ self.w + self.b
def old():
    return eqx.nn.Linear(4, 4, key=jax.random.key(0))
def new():
    return New(jax.numpy.ones((4, 4)), jax.numpy.ones(4), jax.random.key(7))
"""
RESTORE = """
import sys, numpy, orbax.checkpoint as ocp, os, new
from flax import nnx
model = new.build()
nnx.update(model, ocp.StandardCheckpointer().restore(os.path.abspath("out"), nnx.state(model)))
numpy.save("y.npy", model(numpy.load("x.npy")))
assert "bridge" not in sys.modules
"""


@pytest.fixture
def run(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    save_file(
        {"enc.w": W, "enc.n": jnp.arange(2), "bad\x1b[2J": jnp.array([jnp.nan, jnp.inf])},
        "a.safetensors",
    )

    def run(command, status=0):
        assert main(command.split()) == status, capsys.readouterr()
        out, err = capsys.readouterr()
        assert "\x1b" not in out + err and "Traceback" not in err
        return json.loads(out) if "--json" in command else out + err

    return run


def test_show(run):
    assert "3 arrays, 8 values, 32 B" in run("show a.safetensors")
    assert [a["path"] for a in run("show a.safetensors --filter **.w --json")["arrays"]] == [
        "enc.w"
    ]
    assert sorted(
        (a["nan"], a["inf"]) for a in run("show a.safetensors --check --json", 1)["arrays"]
    )[-1] == (1, 1)
    assert "absent.npz" in run("show absent.npz --json", 2)["error"]


def test_convert_and_diff(run):
    for old, new in (
        ("a.safetensors", "b.msgpack"),
        ("b.msgpack", "c.orbax"),
        ("c.orbax", "d.npz"),
    ):
        run(f"convert {old} {new}")
    assert "3 equal" in run("diff a.safetensors d.npz")
    assert "--force" in run("convert d.npz a.safetensors", 2)
    run("convert d.npz e.safetensors --dtype bfloat16 --filter enc.*")
    close(load_file("e.safetensors"), [jnp.arange(2), W.astype("bfloat16")], 0)
    found = run("diff a.safetensors e.safetensors --atol 1e-9 --json", 1)
    assert (len(found["missing"]), found["extra"], list(found["changed"])) == (1, [], ["enc.w"])
    run("diff a.safetensors e.safetensors --rtol 0.01 --filter enc.**")


def test_port_from_a_haiku_pickle_to_plain_orbax(run, tmp_path):
    (tmp_path / "old.py").write_text(OLD)
    (tmp_path / "new.py").write_text(NEW)
    net, x = hk.transform(lambda x: hk.nets.MLP([4, 4])(x)), normal(1, 3, 4)
    params = randomised(net.init(KEY, x))
    (tmp_path / "old.pkl").write_bytes(pickle.dumps(params))
    np.save("x.npy", x)
    assert run(
        "port old.py:build new.py:build --weights old.pkl --input 2,4:float32 -o out --plan "
        "p.json --json"
    )["ok"]
    subprocess.run([sys.executable, "-c", RESTORE], check=True)
    close(np.load("y.npy"), net.apply(params, None, x))
    run("convert old.pkl again.npz --plan p.json")
    run("diff out again.npz")
    assert "target: layers.0" in run(
        "port old.py:build new.py:wrong --weights old.pkl --input x.npy -o no --report r.html", 1
    )
    assert (
        "another activation" in (tmp_path / "r.html").read_text() and not (tmp_path / "no").exists()
    )
    rounding = "port old.py:build new.py:rounding --weights old.pkl --input x.npy --json"
    assert "bfloat16" in run(rounding)["warnings"][0]
    refused = run(f"{rounding} --strict -o no", 1)
    assert refused["first_divergence"]["kind"] == "precision" and not (tmp_path / "no").exists()


@pytest.mark.parametrize("output", ["new.safetensors --max-shard-size 64", "new.orbax", "new.eqx"])
def test_port_writes_what_saving_the_ported_model_does(output, run, tmp_path):
    (tmp_path / "models.py").write_text(EQUINOX)
    models = runpy.run_path("models.py")
    source = randomised(models["old"]())
    eqx.tree_serialise_leaves("old.eqx", source)
    found = run(f"port models.py:old models.py:new --weights old.eqx --input 4 -o {output} --json")
    assert found["real_weights_run"]
    assert found["written"][0].endswith(".index.json") == ("shard" in output)
    name = output.split()[0]
    bridge.save(f"whole.{name}", bridge.port(source, models["new"](), normal(0, 4)).model)
    run(f"diff {name} whole.{name}")
    close(bridge.load(name, into=models["new"]())(x := normal(1, 4)), source(x))


def test_port_checks_its_options_first(run):
    port = "port absent.py:old absent.py:new --input 4"
    assert "only safetensors" in run(f"{port} -o a.npz --max-shard-size 5GB", 2)
    assert "--output" in run(f"{port} --max-shard-size 5GB", 2)
    assert "absent.json" in run(f"{port} --given-plan absent.json", 2)


def test_help_does_not_import_jax():
    result = subprocess.run(
        [sys.executable, "-X", "importtime", "-m", "bridge", "port", "--help"],
        capture_output=True,
        text=True,
    )
    assert (
        "examples:" in result.stdout and "argparse" in result.stderr and " jax" not in result.stderr
    )


def test_every_remedy_is_a_flag_that_works(run, tmp_path):
    (tmp_path / "old.py").write_text(OLD)
    (tmp_path / "new.py").write_text(NEW)
    online = randomised(hk.transform(lambda x: hk.nets.MLP([4, 4])(x)).init(KEY, normal(0, 1, 4)))
    half = jax.tree.map(lambda array: (array / 2).astype("float16"), online)
    (tmp_path / "run.pkl").write_bytes(
        pickle.dumps({"online": {**online, "key": jax.random.PRNGKey(0)}, "average": half})
    )
    port = "port old.py:build new.py:build --weights run.pkl --input 2,4"
    for flags, remedy in [
        ("", "Choose one with --root average."),
        ("--root online", "Pass --unexpected ignore to skip"),
        ("--root average", "Pass --cast to convert"),
        ("--root online.mlp", "build the source as the checkpoint has it; --missing keep"),
        ("--root online.key --missing keep --unexpected ignore", "only shapes"),
    ]:
        error = run(f"{port} {flags}", 2)
        assert remedy in error and "=" not in error
    run(f"{port} --root average --cast")
    run(f"{port} --root online --unexpected ignore --plan plan.json")

    through = "--plan plan.json --root average --cast"
    run(f"convert run.pkl ema.safetensors {through}")
    found = load_file("ema.safetensors")["layers.2.kernel"]
    assert found.dtype == "float32" and (found == half["mlp/~/linear_1"]["w"]).all()
    run(f"diff run.pkl ema.safetensors {through}")
    run("diff run.pkl run.pkl --root average --root-b online", 1)
    assert "4 arrays" in run("show run.pkl --root average")


def test_a_plan_is_made_from_shapes_and_then_given(run, tmp_path):
    (tmp_path / "old.py").write_text(OLD)
    (tmp_path / "new.py").write_text(NEW)
    port = "port old.py:build new.py:build --input 2,4"
    assert not run(f"{port} --plan plan.json --json")["real_weights_run"]
    assert "--weights" in run(f"{port} -o out.npz", 2)
    assert run(f"{port} --given-plan plan.json --json")["ok"]
    text = (tmp_path / "plan.json").read_text()
    (tmp_path / "wrong.json").write_text(
        text.replace('"path": "mlp.~.linear_1.w', '"path": "mlp.~.linear_0.w')
    )
    assert not run(f"{port} --given-plan wrong.json --json", 1)["ok"]
    assert "--given-plan" in run(f"{port} --given-plan plan.json --hint a=b", 2)
