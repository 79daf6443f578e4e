"""Running what would call out by default in a network namespace that has only loopback."""

import os
import subprocess
import sys

import pytest

from tests.support.pages import ROOT


def run_isolated(module, *arguments, environment=None):
    """Runs `python -m module`, which must succeed."""
    isolated = [sys.executable, "-m", "tests.support.loopback"]
    if not os.environ.get("CI") and subprocess.run([*isolated, "true"], cwd=ROOT).returncode:
        pytest.skip("no network namespace can be made here")
    command = [*isolated, sys.executable, "-m", module, *map(str, arguments)]
    result = subprocess.run(command, cwd=ROOT, env=os.environ | (environment or {}), capture_output=True, text=True)
    assert result.returncode == 0, result.stdout[-8000:] + result.stderr[-8000:]
