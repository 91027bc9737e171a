import pathlib
import re
import runpy

import pytest

ROOT = pathlib.Path(__file__).parents[1]
BLOCK = re.compile(r"^```python\n(.*?)^```", re.DOTALL | re.MULTILINE)
PAGES = [
    page
    for page in (ROOT / "README.md", *sorted(ROOT.glob("docs/*.md")))
    if BLOCK.search(page.read_text())
]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_the_code_on_a_page_runs(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    names = {"__name__": __name__}
    for number, block in enumerate(BLOCK.findall(page.read_text())):
        if re.search(r"\b(import|from) .*torch\b", block):  # A page has these after its others.
            pytest.importorskip("torch")
        file = tmp_path / f"block_{number}.py"  # Since `translate` reads a model's source.
        file.write_text(block)
        exec(compile(block, file, "exec", dont_inherit=True), names)


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:.*came from beside it")
def test_the_example_resumes_a_linen_run_in_nnx(tmp_path, capsys):
    runpy.run_path(str(ROOT / "examples/resume_linen_in_nnx.py"))["main"](tmp_path)
    assert "step 20" in capsys.readouterr().out
