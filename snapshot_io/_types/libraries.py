"""Recognising another library's values without importing it."""

import functools
import sys
from types import ModuleType
from typing import Any


def is_from(module: str, value: Any, *classes: str) -> bool:
    """Whether `value` is of one of a module's classes. It can't be if nobody has imported the module."""
    if (loaded := sys.modules.get(module)) is None:
        return False
    kind: type = type(value)
    return _is_subclass(kind, loaded, classes)


def need_pyarrow(purpose: str) -> Any:
    try:
        import pyarrow
    except ImportError as error:
        raise ImportError(f"{purpose} needs pyarrow. Install snapshot_io with its `arrow` extra.") from error
    return pyarrow


@functools.lru_cache(1024)
def _is_subclass(kind: type, module: ModuleType, classes: tuple[str, ...]) -> bool:
    return any(issubclass(kind, getattr(module, name, ())) for name in classes)
