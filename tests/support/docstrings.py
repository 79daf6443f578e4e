"""Checks on the docstrings of a module's public names."""

import contextlib
import doctest
import inspect
import os
import re

import numpy as np

import snapshot_io as sio

# Users receive these and never make one, so their constructors are not public.
RECEIVED = {
    "CompositeBatch",
    "Part",
    "Profile",
    "Snapshot",
    "TensorList",
    "TensorNullable",
    "TensorVarLen",
    "Transaction",
}
# These hand their keywords to another library, whose list of them isn't ours to repeat.
PASS_KEYWORDS_ON = {"read_snapshot", "TensorList.to", "TensorNullable.to", "TensorVarLen.to"}


def public_objects(module):
    """By name: the public functions and classes, and the classes' public methods and properties."""
    found = {}
    for name in module.__dir__() if "__dir__" in vars(module) else module.__all__:
        value = found[name] = getattr(module, name)
        own_classes = [cls for cls in getattr(value, "__mro__", ()) if cls.__module__.startswith("snapshot_io")]
        for member in {member for cls in own_classes for member in vars(cls) if not member.startswith("_")}:
            attribute = getattr(value, member)
            if inspect.isroutine(vars(value).get(member, attribute)) or isinstance(attribute, property):
                found[f"{name}.{member}"] = attribute
    return dict(sorted(found.items()))


def with_examples(module):
    return [name for name, value in public_objects(module).items() if re.search("Example:|>>>", value.__doc__ or "")]


def faults_in(module):
    return [f"{name} {fault}" for name, value in public_objects(module).items() for fault in _faults(name, value)]


def _faults(name, value):
    text = value.__doc__ or ""
    # Dataclasses and named tuples make one up from their fields.
    if not text.strip() or text.startswith(f"{name}("):
        yield "has no docstring"
        return
    if isinstance(value, property) or name in RECEIVED or (inspect.isclass(value) and issubclass(value, Exception)):
        return
    for parameter in inspect.signature(value).parameters.values():
        if parameter.kind is parameter.VAR_KEYWORD and name not in PASS_KEYWORDS_ON:
            yield f"takes **{parameter.name}"
        if parameter.name != "self" and not re.search(
            rf"^ +{parameter.name}: |`{parameter.name}\b", text, re.MULTILINE
        ):
            yield f"doesn't explain {parameter.name}"


@contextlib.contextmanager
def _inside(folder):
    previous = os.getcwd()
    os.chdir(folder)
    try:
        yield
    finally:
        os.chdir(previous)


def run_example(module, name, folder, **names):
    """Run the example in a docstring as a doctest, with `sio`, `np` and `names` defined."""
    text = public_objects(module)[name].__doc__
    test = doctest.DocTestParser().get_doctest(text, {"sio": sio, "np": np, **names}, name, None, 0)
    assert test.examples, f"The example of {name} has no line that starts with >>>"
    report = []
    with _inside(folder):
        result = doctest.DocTestRunner(verbose=False).run(test, out=report.append)
    assert not result.failed, "".join(report)
