import gc

import pytest


@pytest.fixture(autouse=True)
def no_gc_callbacks():
    """JAX adds one when it is imported. Python drops an exception that a signal's handler raises inside one."""
    callbacks = gc.callbacks[:]
    gc.callbacks.clear()
    yield
    gc.callbacks.extend(callbacks)
