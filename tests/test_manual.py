"""The code in the manual and the examples runs, and the manual's figures are the recorded ones."""

import json
import re
import subprocess
import sys

import pytest

import snapshot_io as sio
from tests.support.optional import need
from tests.support.pages import ROOT, run_page

NEEDS = {
    "tensorflow": "tensorflow",
    "frameworks": "torchdata jax grain",
    "train_classifier": "torchdata",
    "train_language_model": "jax",
}
PAGES = ["README.md"]
SLOW_PAGES = [
    f"docs/{name}.md"
    for name in (
        "writing",
        "values",
        "records",
        "reading",
        "views",
        "guarantees",
        "command-line",
        "tensorflow",
        "training",
        "frameworks",
    )
]


def need_for(name):
    for word, modules in NEEDS.items():
        for module in modules.split() if word in name else ():
            need(module)


@pytest.mark.parametrize("page", [*PAGES, *(pytest.param(page, marks=pytest.mark.slow) for page in SLOW_PAGES)])
def test_page(page, tmp_path):
    need_for(page)
    assert run_page(page, tmp_path)


def test_no_page_with_code_is_left_out():
    with_code = {f"docs/{page.name}" for page in ROOT.glob("docs/*.md") if "```python" in page.read_text()}
    assert with_code <= {*PAGES, *SLOW_PAGES, "docs/remote.md"}


@pytest.mark.slow
@pytest.mark.parametrize("example", sorted(path.name for path in ROOT.glob("examples/*.py")))
def test_example(example, tmp_path):
    need_for(example)
    output = subprocess.check_output([sys.executable, ROOT / "examples" / example], cwd=tmp_path, text=True)
    assert output
    if example.startswith("train"):
        assert "Resuming at step 75," in output and "the same weights" in output


def test_links_lead_somewhere_and_the_api_page_is_complete():
    for page in [ROOT / "README.md", *ROOT.glob("docs/*.md")]:
        for target in re.findall(r"\]\((?!https?:)([^)#]+)", page.read_text()):
            assert (page.parent / target).exists(), f"{page.name} links to {target}"
    assert [name for name in dir(sio) if f"`{name}" not in (ROOT / "docs/api.md").read_text()] == []


def test_the_benchmark_page_shows_the_recorded_results():
    from benchmarks.publish import tables

    assert (
        tables(json.loads((ROOT / "benchmarks/results.json").read_text())) in (ROOT / "docs/benchmarks.md").read_text()
    )
