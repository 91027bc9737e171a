"""`bridge translate`."""

import json
import pickle
import subprocess
import sys

import haiku as hk
import jax
import numpy as np
import pytest

from bridge._cli.main import main

OLD = """
import haiku as hk
import jax

def forward(x):
    return hk.Linear(3)(jax.nn.tanh(hk.Linear(4)(x)))

def build():
    net = hk.transform(forward)
    return net, jax.eval_shape(net.init, jax.random.key(0), jax.numpy.ones((2, 5)))

def refused():
    net = hk.transform(lambda x: hk.GroupNorm(1, data_format="NCW")(x))
    return net, net.init(jax.random.key(0), jax.numpy.ones((2, 5, 4)))
"""
ALONE = """
import json, sys
for name in ("bridge", "haiku", "libcst", "torch", "transformers", "old"):
    sys.modules[name] = None
import numpy as np
from new_model.weights import load
print(json.dumps(load()(np.arange(5.0)[None] / 5).tolist()))
"""


@pytest.fixture
def folder(tmp_path, monkeypatch):
    (tmp_path / "old.py").write_text(OLD)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    return tmp_path


def test_the_folder_runs_without_bridge_or_the_old_framework(folder, capsys):
    rng = np.random.default_rng(0)
    shapes = {"linear": {"w": (4, 3), "b": (3,)}, "linear_1": {"w": (5, 4), "b": (4,)}}
    params = {
        module: {name: rng.standard_normal(shape, np.float32) for name, shape in arrays.items()}
        for module, arrays in shapes.items()
    }
    (folder / "old.pkl").write_bytes(pickle.dumps(params))
    command = [
        "translate",
        "old.py:build",
        "--weights",
        "old.pkl",
        "--input",
        "2,5",
        "--output",
        "new_model",
    ]
    assert main(command) == 0
    names = {path.name for path in (folder / "new_model").iterdir()}
    assert {"old.py", "weights.safetensors", "plan.json", "report.html"} <= names

    ran = subprocess.run([sys.executable, "-c", ALONE], capture_output=True, check=True)
    net = hk.transform(lambda x: hk.Linear(3)(jax.nn.tanh(hk.Linear(4)(x))))
    expected = net.apply(params, None, np.arange(5.0, dtype="float32")[None] / 5)
    np.testing.assert_allclose(json.loads(ran.stdout), expected, rtol=1e-4, atol=1e-5)

    capsys.readouterr()
    assert main(command) == 2
    assert "--force" in capsys.readouterr().err


def test_a_refusal_names_the_line_and_writes_only_a_draft(folder, capsys):
    assert (
        main(["translate", "old.py:refused", "--input", "2,5,4", "-o", "new", "--draft", "draft"])
        == 1
    )
    assert "old.py:13: `hk.GroupNorm(" in capsys.readouterr().err
    assert not (folder / "new").exists()
    assert (folder / "draft" / "__init__.py").exists()
