"""The code in the manual and the examples runs, and the manual's figures are the recorded ones."""

import inspect
import json
import os
import re
import subprocess
import sys

import pytest

import snapshot_io as sio
from tests.support.optional import need
from tests.support.pages import ROOT, run_page

NEEDS = {
    "tensorflow": "tensorflow",
    "importing": "pyarrow duckdb pandas polars",
    "tables-and-arrays": "pyarrow h5py",
    "frameworks": "torchdata jax grain",
    "sequences": "torch",
    "train_classifier": "torchdata",
    "train_language_model": "jax",
}
QUICK_PAGES = ["README.md", "docs/basics.md"]
# tests/ray runs docs/remote.md, which needs a store and a cluster.
SLOW_PAGES = sorted(
    {f"docs/{page.name}" for page in ROOT.glob("docs/*.md") if re.search("```python|\nsnapshot-io ", page.read_text())}
    - {*QUICK_PAGES, "docs/remote.md"}
)


def need_for(name):
    for word, modules in NEEDS.items():
        for module in modules.split() if word in name else ():
            need(module)


@pytest.mark.parametrize("page", [*QUICK_PAGES, *(pytest.param(page, marks=pytest.mark.slow) for page in SLOW_PAGES)])
def test_page(page, tmp_path):
    need_for(page)
    assert run_page(page, tmp_path)


@pytest.mark.slow
@pytest.mark.parametrize("example", sorted(path.name for path in ROOT.glob("examples/*.py")))
def test_example(example, tmp_path, monkeypatch):
    need_for(example)
    if os.environ.get("CI"):
        monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    output = subprocess.check_output([sys.executable, ROOT / "examples" / example], cwd=tmp_path, text=True)
    assert output
    if example.startswith("train"):
        assert "Resuming at step 75," in output and "the same weights" in output


def anchors_in(page):
    headings = re.findall(r"^#+ (.*)", page.read_text(), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def test_links_lead_somewhere():
    for page in [*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")]:
        for name, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text()):
            target = page.parent / name if name else page
            assert target.exists(), f"{page.name} links to {name}"
            assert not anchor or anchor in anchors_in(target), f"{page.name} links to {name}#{anchor}"


def test_the_readme_links_to_every_page():
    linked = re.findall(r"\]\(docs/([\w-]+\.md)\)", (ROOT / "README.md").read_text())
    assert set(linked) == {page.name for page in ROOT.glob("docs/*.md")}


def test_the_api_page_has_every_name_and_member():
    page = (ROOT / "docs/api.md").read_text()
    members = [name for kind in (sio.Snapshot, sio.Writer, sio.Loader) for name in vars(kind) if name[0] != "_"]
    assert [name for name in [*dir(sio), *members] if not re.search(rf"`{name}[`(]", page)] == []


def test_the_api_page_shows_only_arguments_that_exist():
    calls = re.findall(r"`(\w+)\((.*?)\)`", (ROOT / "docs/api.md").read_text())
    public = {name: getattr(sio, name) for name in dir(sio)} | vars(sio.Snapshot)
    # Writer's own `write` has the name of the function.
    calls = [(name, arguments) for name, arguments in calls if name in public and arguments != "element"]
    assert len(calls) > 30
    for name, arguments in calls:
        shown = set(re.findall(r"\w+", arguments)) - {"options"}
        assert shown <= set(inspect.signature(public[name]).parameters), name


def test_the_command_line_page_has_every_command_and_only_options_that_exist():
    from snapshot_io._cli.commands import main

    page = (ROOT / "docs/command-line.md").read_text()
    assert [name for name in main.commands if f"`{name}`" not in page] == []
    parameters = [parameter for command in main.commands.values() for parameter in command.params]
    options = {name for parameter in parameters for name in [*parameter.opts, *parameter.secondary_opts]}
    assert set(re.findall(r"--\w[\w-]*", page)) - options == {"--help"}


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
