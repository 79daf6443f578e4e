"""Ray probes outside addresses, so its cases run in a network namespace that has only loopback."""

import pytest

from tests.support.isolation import run_isolated
from tests.support.optional import need


@pytest.mark.slow
@pytest.mark.timeout(600)
def test_ray_cases():
    need("ray.data")
    run_isolated("pytest", "-q", "tests/ray/ray_cases.py")
