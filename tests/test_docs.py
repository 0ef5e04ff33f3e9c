"""Every example in the docs and docstrings runs."""

import doctest
import importlib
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
PAGES = [
    pytest.param(page, marks=[pytest.mark.frameworks] * (page.name == "torch-and-jax.md"))
    for page in (ROOT / "README.md", *ROOT.glob("docs/*.md"))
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
def test_pages(page, tmp_path, monkeypatch):
    """A page's blocks run in order, and make their own assertions."""
    monkeypatch.chdir(tmp_path)
    code = "\n".join(
        re.findall(r"```python\n(.*?)```", page.read_text(encoding="utf-8"), re.DOTALL)
    )
    assert "assert" in code
    exec(compile(code, str(page), "exec"), {"__name__": "page"})


def test_the_rules_page_is_current_and_the_plots_draw(tmp_path):
    generate = runpy.run_path(str(ROOT / "docs/generate.py"))
    assert generate["rules_page"]() == (ROOT / "docs/rules.md").read_text(encoding="utf-8")
    generate["draw_comparison"](tmp_path / "comparison.png")
    generate["draw_speed"](tmp_path / "speed.png")
    generate["draw_deconvolution"](tmp_path / "deconvolution.png")
    assert [file.read_bytes()[1:4] for file in tmp_path.iterdir()] == [b"PNG"] * 3


def accuracies(example, capsys):
    runpy.run_path(str(ROOT / "docs/examples" / example), run_name="__main__")
    lines = re.findall(r"^(\w+) .*?([\d.]+)%", capsys.readouterr().out, re.MULTILINE)
    return {rule: float(percent) for rule, percent in lines}


@pytest.mark.parametrize("example", ["quickstart.py", "digits_mlp.py"])
def test_each_of_the_three_rules_reaches_95_percent(example, capsys):
    found = accuracies(example, capsys)
    assert found.keys() == {"Adadelta", "Padam", "YellowFin"}
    assert min(found.values()) >= 95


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


def test_the_factorization_machine_learns():
    found = runpy.run_path(
        str(ROOT / "docs/examples/factorization_machine.py"), run_name="__main__"
    )
    assert found["search"].best_score_ > 0.99
    start, data = found["search"].best_estimator_.params_, (found["X"], found["y"] + 1)
    assert ao.check_gradient(found["loss_and_grads"], True, start, data) < 1e-4
