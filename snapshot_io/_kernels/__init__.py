"""The loops that are too slow in Python. Each has a Python twin, which is its specification and its fallback.

`compiled` is the extension, or None where the twins run. Formats, policy and error messages stay in Python: a kernel
that meets anything unusual hands it back.
"""

import importlib
import os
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


compiled, DESCRIPTION = _load()
