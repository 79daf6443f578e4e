"""The code in the manual and the examples runs, and the manual's figures are the recorded ones."""

import json
import re
import subprocess
import sys

import pytest
from PIL import Image

import snapshot_io as sio
from tests.support.optional import need
from tests.support.pages import ROOT, run_page

NEEDS = {
    "tensorflow": "tensorflow",
    "recipes": "fsspec",
    "README": "pyarrow duckdb",
    "importing": "pyarrow duckdb pandas polars",
    "frameworks": "torchdata jax grain",
    "train_classifier": "torchdata",
    "train_language_model": "jax",
}
PAGES = ["README.md", "docs/basics.md"]
SLOW_PAGES = [
    f"docs/{name}.md"
    for name in (
        "importing-and-exporting",
        "file-formats",
        "recipes",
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


def make_the_readers_files(folder):
    """What the README supposes that its reader has."""
    (line,) = re.findall(r"lines like `(.*?)`", (ROOT / "README.md").read_text())
    (folder / "chat.jsonl").write_text(f"{line}\n" * 20)
    for name in ("cat", "dog"):
        (folder / "photos" / name).mkdir(parents=True)
        Image.new("RGB", (8, 8)).save(folder / "photos" / name / "1.jpg")


@pytest.mark.parametrize("page", [*PAGES, *(pytest.param(page, marks=pytest.mark.slow) for page in SLOW_PAGES)])
def test_page(page, tmp_path):
    need_for(page)
    if page == "README.md":
        make_the_readers_files(tmp_path)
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


def anchors_in(page):
    headings = re.findall(r"^#+ (.*)", page.read_text(), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def test_links_lead_somewhere_and_the_api_page_is_complete():
    for page in [*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")]:
        for name, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text()):
            target = page.parent / name if name else page
            assert target.exists(), f"{page.name} links to {name}"
            assert not anchor or anchor in anchors_in(target), f"{page.name} links to {name}#{anchor}"
    assert [name for name in dir(sio) if f"`{name}" not in (ROOT / "docs/api.md").read_text()] == []


@pytest.mark.parametrize("page", ["docs/architecture.md", "CONTRIBUTING.md"])
def test_the_files_that_a_page_names_exist(page):
    files = [f"/{file.relative_to(ROOT).as_posix()}" for file in ROOT.glob("snapshot_io/**/*")]
    names = re.findall(r"`([\w/]+\.(?:py|c|h))`", (ROOT / page).read_text())
    assert len(names) > 10
    assert [name for name in names if not any(file.endswith(f"/{name}") for file in files)] == []


def test_the_benchmark_page_shows_the_recorded_results():
    from benchmarks.publish import tables

    assert (
        tables(json.loads((ROOT / "benchmarks/results.json").read_text())) in (ROOT / "docs/benchmarks.md").read_text()
    )
