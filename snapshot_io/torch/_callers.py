"""A search of the call stack for the framework that is calling.

Accelerate and Lightning tell a dataset nothing about what they do to its batches and epochs, and offer it no hook. The
call stack is the only place that shows it. A forked worker inherits that stack, and a spawned one doesn't.
"""

import inspect
from types import FrameType


def frames_in(*modules: str) -> list[FrameType]:
    """The calls under way in this thread whose code is in one of these modules, the innermost first."""
    found = []
    frame = inspect.currentframe()
    while frame is not None:
        if frame.f_globals.get("__name__") in modules:
            found.append(frame)
        frame = frame.f_back
    return found
