"""The loops that are too slow in Python. Each has a Python twin, which is its specification and its fallback.

`compiled` is the extension, or None where the twins run. Formats, policy and error messages stay in Python: a kernel
that meets anything unusual hands it back.
"""

import importlib
import os
from collections.abc import Callable
from typing import Any


def _load() -> tuple[Any, str]:
    if os.environ.get("SNAPSHOT_IO_PURE_PYTHON", "").strip().lower() not in ("", "0", "false", "no", "off"):
        return None, "pure Python, as SNAPSHOT_IO_PURE_PYTHON is set"
    try:
        return importlib.import_module(f"{__name__}._compiled"), "compiled kernels"
    except ModuleNotFoundError:
        return None, "pure Python, as the extension was not built"
    except ImportError as error:
        return None, f"pure Python, as the extension can't be loaded: {error}"


def _crc32c_of_package(*arguments: Any) -> int:
    import crc32c  # Late, since that takes a quarter as long as importing numpy.

    return crc32c.crc32c(*arguments)


compiled, DESCRIPTION = _load()
# (data, previous=0, may_release_gil=True). The extension has it where it can use the processor's instruction.
crc32c: Callable[..., int] = getattr(compiled, "crc32c", _crc32c_of_package)
