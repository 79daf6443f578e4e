"""Making many dicts with the same keys. A dict display does that several times faster than `dict(zip(...))`."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

from snapshot_io._types.nests import ABSENT

_MAX_KEYS_IN_DISPLAY = 64


def dict_maker(keys: Sequence[Any], numbers: Sequence[int], has_optional_keys: bool) -> Callable[..., Any]:
    """A function that makes a dict of its arguments. `numbers` says which one each key gets, unless that is ABSENT."""
    if has_optional_keys or len(keys) > _MAX_KEYS_IN_DISPLAY:
        pairs = list(zip(keys, numbers, strict=True))
        return lambda *values: {key: values[number] for key, number in pairs if values[number] is not ABSENT}
    return _display(tuple(numbers))(*keys)


@functools.lru_cache(256)
def _display(numbers: tuple[int, ...]) -> Callable[..., Callable[..., Any]]:
    """Only numbers go into the source. The keys come from files, and so stay arguments."""
    keys, values = (", ".join(f"{name}{place}" for place in range(len(numbers))) for name in ("key", "value"))
    items = ", ".join(f"key{place}: value{number:d}" for place, number in enumerate(numbers))
    with_keys: Callable[..., Callable[..., Any]] = eval(f"lambda {keys}: lambda {values}: {{{items}}}", {})
    return with_keys
