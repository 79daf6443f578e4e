"""The check that what a user passes as `elements` yields elements."""

from collections.abc import Mapping
from typing import Any

from snapshot_io._types.tables import is_table
from snapshot_io._types.tabular.frames import has_rows


def check_iterable(elements: Any) -> None:
    if has_rows(elements):
        return
    if is_table(elements):
        advice = (
            "Iterating over it gives its columns or their names. Pass its rows, or make it a frame of pandas or polars "
            "or a table with Arrow's stream, as collect() or compute() does"
        )
    elif _is_like_a_dict(elements):
        advice = "Iterating over it gives its keys. For a dict of whole arrays use Writer.write_batch"
    elif isinstance(elements, str | bytes) or not (hasattr(elements, "__iter__") or hasattr(elements, "__getitem__")):
        advice = "Pass a list or a generator"
    else:
        return
    raise TypeError(f"elements must be an iterable of elements, not a {type(elements).__name__}. {advice}.")


def _is_like_a_dict(value: Any) -> bool:
    """Stores and groups of arrays often have a Mapping's methods without being one. So has a Series, an array."""
    has_methods = all(
        callable(getattr(type(value), name, None)) for name in ("keys", "__contains__", "__getitem__", "__iter__")
    )
    return isinstance(value, Mapping) or (has_methods and not hasattr(value, "__array__"))
