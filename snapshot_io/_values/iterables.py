"""The check that what a user passes as `elements` yields elements."""

from collections.abc import Mapping
from typing import Any


def check_iterable(elements: Any) -> None:
    can_iterate = hasattr(elements, "__iter__") or hasattr(elements, "__getitem__")
    if not can_iterate or isinstance(elements, Mapping | str | bytes):
        advice = {True: "For a dict of whole arrays use Writer.write_batch", False: "Pass a list or a generator"}
        raise TypeError(
            f"elements must be an iterable of elements, not a {type(elements).__name__}. "
            f"{advice[isinstance(elements, Mapping)]}."
        )
