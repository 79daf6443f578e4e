"""Ray probes outside addresses, so its cases run in a network namespace that has only loopback."""

import os
import subprocess
import sys

import pytest

from tests.support.optional import need
from tests.support.pages import ROOT


@pytest.mark.slow
@pytest.mark.timeout(600)
def test_ray_cases():
    need("ray.data")
    isolated = [sys.executable, "-m", "tests.support.loopback"]
    if not os.environ.get("CI") and subprocess.run([*isolated, "true"], cwd=ROOT).returncode:
        pytest.skip("no network namespace can be made here")
    result = subprocess.run(
        [*isolated, sys.executable, "-m", "pytest", "-q", "tests/ray/ray_cases.py"],
        cwd=ROOT,
        capture_output=True,
        text=True,
    )
    assert result.returncode == 0, result.stdout[-8000:] + result.stderr[-2000:]
