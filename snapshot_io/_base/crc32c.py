"""The one function that we need from the crc32c package, without the time that importing the package takes."""

import importlib.machinery
import importlib.util
from collections.abc import Callable


def _load() -> Callable[..., int]:
    # Its __init__ reads its version with importlib.metadata and builds a command line, which takes a quarter as long as
    # importing numpy. So its extension is loaded alone, as long as that is where we expect it.
    package = importlib.util.find_spec("crc32c")
    spec = package and importlib.machinery.PathFinder.find_spec("crc32c._crc32c", package.submodule_search_locations)
    if spec and isinstance(spec.loader, importlib.machinery.ExtensionFileLoader):
        module = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(module)
    else:
        module = importlib.import_module("crc32c")
    function: Callable[..., int] = module.crc32c
    return function


crc32c = _load()
