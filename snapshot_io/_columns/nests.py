"""Nests: dicts, tuples and namedtuples around leaves.

Leaves are always listed in tf.nest's order, with dict keys sorted, while a dict that is built keeps its own order.
"""

import collections
import dataclasses
import functools
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, TypeAlias

from snapshot_io._base.errors import TypeMismatch, UnsupportedError
from snapshot_io._base.limits import MAX_DEPTH
from snapshot_io._columns.libraries import is_frame, is_from, named_columns

Path: TypeAlias = tuple[str | int, ...]
_MAX_KEYS_IN_DISPLAY = 64


class _Absent:
    """The class of ABSENT."""

    def __repr__(self) -> str:
        return "<absent>"


ABSENT: Any = _Absent()  # Stands for the value of a key that a dict lacks.


def too_deep() -> UnsupportedError:
    return UnsupportedError(f"The structure is nested over {MAX_DEPTH} deep, which is the limit. Flatten it")


def as_mapping(value: Any) -> Mapping[Any, Any] | None:
    """A Mapping as it is, and a dict of a dataclass's fields or a frame's named columns. None for anything else."""
    if isinstance(value, Mapping):
        # One of scipy's sparse matrices is a dict.
        return None if is_from("scipy.sparse", value, "sparray", "spmatrix") else value
    if dataclasses.is_dataclass(value) and not isinstance(value, type) and not hasattr(value, "__array__"):
        return {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
    return named_columns(value) if is_frame(value) else None


def as_record(value: Any) -> Any:
    """A tuple or a Mapping, or None if the value is no record."""
    return value if isinstance(value, tuple) else as_mapping(value)


def checked_children(record: Any) -> dict[Any, Any]:
    items = children(record) or {}
    for key in items if isinstance(record, Mapping) else ():
        if not isinstance(key, str):
            raise TypeMismatch(f"expected dict keys of type str, got the key {key!r}. Convert the keys with str()")
    return items


def is_namedtuple(value: Any) -> bool:
    return isinstance(value, tuple) and hasattr(value, "_fields")


def namedtuple_of(name: str, fields: tuple[str, ...], values: Iterable[Any]) -> Any:
    return _namedtuple_class(name, fields)._make(values)


@functools.lru_cache(1024)
def _namedtuple_class(name: str, fields: tuple[str, ...]) -> Any:
    make: Any = collections.namedtuple
    cls = make(name if name.isidentifier() else "Element", fields, rename=True)
    # No module holds this class, so say how another process, such as a loader's worker, makes it again.
    cls.__reduce__ = lambda self: (namedtuple_of, (name, fields, tuple(self)))
    return cls


def children(node: Any) -> dict[Any, Any] | None:
    """A container's children by key, field name or position; None for a leaf."""
    if isinstance(node, Mapping):
        return dict(node)
    if isinstance(node, tuple):
        return dict(zip(getattr(node, "_fields", range(len(node))), node, strict=True))
    return None


def rebuild(like: Any, items: dict[Any, Any]) -> Any:
    """A container of the kind of `like`, with other children."""
    if isinstance(like, Mapping):
        return items
    if is_namedtuple(like):
        return namedtuple_of(type(like).__name__, tuple(items), items.values())
    return tuple(items.values())


def map_leaves(function: Callable[[Path, Any], Any], node: Any, path: Path = (), *, none_is_leaf: bool = False) -> Any:
    """The same nest around `function(path, leaf)`, which is called in leaf order."""
    items = children(node)
    if items is None:
        return function(path, node) if node is not None or none_is_leaf else None
    if len(path) >= MAX_DEPTH:
        raise too_deep()
    keys = list(items)
    if isinstance(node, Mapping):
        for key in keys:
            if not isinstance(key, str):
                raise TypeMismatch(
                    f"expected dict keys of type str, got the key {key!r}. Convert the keys with str()", path
                )
        keys.sort()
    for key in keys:
        items[key] = map_leaves(function, items[key], (*path, key), none_is_leaf=none_is_leaf)
    return rebuild(node, items)


def leaves(nest: Any) -> list[tuple[Path, Any]]:
    found: list[tuple[Path, Any]] = []
    map_leaves(lambda path, leaf: found.append((path, leaf)), nest)
    return found


def fill(nest: Any, values: Iterable[Any]) -> Any:
    remaining = iter(values)
    return map_leaves(lambda path, leaf: next(remaining), nest)


def path_name(path: Path) -> str:
    return "/".join(map(str, path))


def field_name(path: Path) -> str:
    return f"field {path_name(path)!r}" if path else "the value"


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
