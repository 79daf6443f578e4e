"""The kinds of field, a module for each. To add one, write its module and name it here."""

import importlib

_MODULES = (
    "tensor",
    "none",
    "record",
    "nullable",
    "list",
    "json",
    "ragged",
    "sparse",
    "opaque",
)

for _module in _MODULES:
    importlib.import_module(f"{__name__}.{_module}")
