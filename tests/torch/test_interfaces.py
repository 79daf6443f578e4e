"""Nothing is left that could depend on what the frameworks call their internal functions and modules."""

import ast
import re

import pytest

from tests.support.pages import ROOT

SOURCES = sorted(path for folder in ("torch", "_loader") for path in (ROOT / "snapshot_io" / folder).glob("*.py"))
INTROSPECTION = re.compile(r"_?(get|current)frame|\w*stack|f_(back|code|locals|globals)|co_\w+|get_(referrers|objects)")
FRAMEWORK = re.compile(r"(accelerate|transformers|lightning|pytorch_lightning|torchdata)(\.\w+)+")
DOCUMENTED_MODULES = {"accelerate.state", "accelerate.data_loader", "lightning.pytorch"}


def faults_in(source):
    nodes = list(ast.walk(ast.parse(source)))
    attributes = [node for node in nodes if isinstance(node, ast.Attribute)]
    imported = {node.name for node in nodes if isinstance(node, ast.alias)}
    modules = {node.module for node in nodes if isinstance(node, ast.ImportFrom)}
    texts = {node.value for node in nodes if isinstance(node, ast.Constant) and isinstance(node.value, str)}
    names = {node.attr for node in attributes} | imported
    own = {node.name for node in nodes if isinstance(node, ast.FunctionDef)} | {"_replace", "_fields"}
    own |= {node.attr for node in attributes if ast.unparse(node.value) == "self"}
    return [
        *filter(INTROSPECTION.fullmatch, names),
        *(name for name in names - own if re.fullmatch(r"_[a-z]\w*", name)),
        *filter(FRAMEWORK.fullmatch, (texts | imported | modules) - DOCUMENTED_MODULES),
    ]


def test_no_source_looks_at_frames_or_names_a_private_attribute_or_an_inner_module():
    assert len(SOURCES) > 5
    assert [(path.name, fault) for path in SOURCES for fault in faults_in(path.read_text())] == []


@pytest.mark.parametrize(
    "source",
    ["inspect.currentframe()", "from inspect import stack", "loader._drop_last", "load('transformers.trainer')"],
)
def test_such_code_would_be_found(source):
    assert faults_in(source)
