"""The kinds of field, a module for each. To add one, write its module and name it here."""

import importlib

_MODULES = (
    "tensor",
    "empty",
    "record",
    "nullable",
    "list",
    "json",
    "ragged",
    "sparse",
)

for _module in _MODULES:
    importlib.import_module(f"{__name__}.{_module}")
