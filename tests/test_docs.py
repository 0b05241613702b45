"""The examples in docstrings and in the manual run, and so does the demo."""

import doctest
import re
from pathlib import Path

import pytest
import torch

import torch_im2col

ROOT = Path(__file__).parents[1]
PAGES = [
    page
    for page in (ROOT / "README.md", *ROOT.glob("docs/*.md"))
    if "```python" in page.read_text()
]


@pytest.mark.parametrize("name", sorted(set(torch_im2col.__all__) - {"Explanation", "Plan"}))
def test_docstring_examples(name):
    names = vars(torch_im2col) | {"torch": torch, "nn": torch.nn}
    text = getattr(torch_im2col, name).__doc__
    result = doctest.DocTestRunner().run(
        doctest.DocTestParser().get_doctest(text, names, name, "", 0)
    )
    assert result.attempted > 0
    assert result.failed == 0


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_manual_examples(page):
    names = {}
    for example in re.findall(r"```python\n(.*?)```", page.read_text(), re.DOTALL):
        exec(example, names)


def test_the_demo_reports_agreement(python):
    printed = python("import runpy; runpy.run_module('torch_im2col', run_name='__main__')")
    assert "All results match aten" in printed
