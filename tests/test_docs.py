"""Every example in the docs and docstrings runs."""

import doctest
import importlib
import importlib.util
import pkgutil
import re
import runpy
from pathlib import Path

import numpy as np
import pytest

import arrayopt as ao

ROOT = Path(__file__).parents[1]
MODULES = {module.name for module in pkgutil.walk_packages(ao.__path__, "arrayopt.")}
MODULES -= {"arrayopt.torch"}
_spec = importlib.util.spec_from_file_location("generate", ROOT / "docs/generate.py")
_spec.loader.exec_module(generate := importlib.util.module_from_spec(_spec))
PAGES = [
    pytest.param(page, marks=[pytest.mark.frameworks] * (page.name == "torch-and-jax.md"))
    for page in (ROOT / "README.md", *ROOT.glob("docs/**/*.md"))
    if "```python" in page.read_text(encoding="utf-8")
]


def test_docstrings():
    results = [
        doctest.testmod(importlib.import_module(name), extraglobs={"np": np, "ao": ao})
        for name in MODULES
    ]
    assert sum(result.attempted for result in results) > 0
    assert not any(result.failed for result in results)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_pages(page, tmp_path):
    """A page's blocks run in order, and make their own assertions."""
    assert "assert" in (text := page.read_text(encoding="utf-8"))
    generate.run_page(page, tmp_path)
    if page.parent.name == "tutorials":
        [plot] = tmp_path.glob("*.png")
        assert f"]({plot.name})" in text


def test_the_rules_page_is_current_and_the_plots_draw(tmp_path):
    assert generate.rules_page() == (ROOT / "docs/rules.md").read_text(encoding="utf-8")
    generate.draw_comparison(tmp_path / "comparison.png")
    generate.draw_deconvolution(tmp_path / "deconvolution.png")
    assert [file.read_bytes()[1:4] for file in tmp_path.iterdir()] == [b"PNG"] * 2


def test_each_rule_of_the_quick_start_reaches_95_percent(capsys):
    runpy.run_path(str(ROOT / "docs/examples/quickstart.py"), run_name="__main__")
    found = dict(re.findall(r"^(\w+) .*?([\d.]+)%", capsys.readouterr().out, re.MULTILINE))
    assert found.keys() == {"Adadelta", "Padam", "YellowFin"}
    assert min(map(float, found.values())) >= 95


def test_phase_retrieval_recovers_the_object_and_the_background():
    found = runpy.run_path(str(ROOT / "docs/examples/phase_retrieval.py"), run_name="__main__")
    assert found["object_error"] < 0.01
    assert found["background_error"] < 0.01
    assert np.abs(found["params"]["object"]).max() <= 1 + 1e-6
    assert found["params"]["background"].min() >= 0


def test_deconvolution_finds_each_line_and_nothing_else():
    found = runpy.run_path(str(ROOT / "docs/examples/deconvolution.py"), run_name="__main__")
    x, truth = found["result"].x, found["truth"]
    lines = np.flatnonzero(truth)
    near = lines[:, None] + [-1, 0, 1]
    assert found["result"].success
    assert x.min() == 0
    assert not np.delete(x, near.ravel()).any()
    assert np.allclose(x[near].sum(axis=1), truth[lines], atol=0.05)
