import importlib
import os

import pytest


def need(module):
    """A heavy dependency: a newcomer who lacks it skips the test, and CI fails."""
    return importlib.import_module(module) if os.environ.get("CI") else pytest.importorskip(module)
