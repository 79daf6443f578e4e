"""Finding every implementation of one of the package's interfaces."""

import importlib
import inspect
import os
from pathlib import Path

import snapshot_io as sio

PACKAGE = Path(sio.__file__).parent


def concrete_subclasses(base):
    """Those in the package, also in the modules that it imports late."""
    for file in PACKAGE.glob("_*/**/[a-z]*.py"):
        parts = file.relative_to(PACKAGE).with_suffix("").parts
        if parts[-1] == "system_windows":
            continue
        try:
            importlib.import_module(".".join(["snapshot_io", *parts]))
        except ModuleNotFoundError as error:
            # A newcomer lacks the extras that some modules need. CI has them all.
            if os.environ.get("CI") or error.name.startswith("snapshot_io"):
                raise
    return {
        cls for cls in _descendants(base) if cls.__module__.startswith("snapshot_io.") and not inspect.isabstract(cls)
    }


def _descendants(base):
    for cls in base.__subclasses__():
        yield cls
        yield from _descendants(cls)
