"""Nests: dicts, tuples and namedtuples around leaves.

Leaves are always listed in tf.nest's order, with dict keys sorted, while a dict that is built keeps its own order.
"""

import collections
import functools
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from itertools import repeat
from operator import itemgetter
from typing import Any, TypeAlias

from snapshot_io._errors import Misfit, UnsupportedError
from snapshot_io._limits import MAX_DEPTH

Path: TypeAlias = tuple[str | int, ...]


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
        raise UnsupportedError(f"The structure is nested over {MAX_DEPTH} deep, which is the limit. Flatten it")
    keys = list(items)
    if isinstance(node, Mapping):
        for key in keys:
            if not isinstance(key, str):
                raise Misfit(f"expected dict keys of type str, got the key {key!r}", path)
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


def builder(numbered: Any) -> Callable[[Sequence[Any]], Any]:
    """A function from leaf values to an element, for a nest whose leaves are positions among those values."""
    items = children(numbered)
    if items is None:
        return (lambda values: None) if numbered is None else itemgetter(numbered)
    parts = {key: builder(child) for key, child in items.items()}
    if isinstance(numbered, dict):
        return lambda values: {key: build(values) for key, build in parts.items()}
    make = getattr(numbered, "_make", tuple)
    return lambda values: make([build(values) for build in parts.values()])


def zip_elements(numbered: Any, fields: Sequence[Iterable[Any]], count: int) -> Iterator[Any]:
    """Elements from one iterable for each leaf, with the loop in C."""
    items = children(numbered)
    if items is None:
        return repeat(None, count) if numbered is None else iter(fields[numbered])
    members = [zip_elements(child, fields, count) for child in items.values()]
    rows = zip(*members, strict=True) if members else repeat((), count)
    if isinstance(numbered, dict):
        return map(dict, map(zip, repeat(tuple(items)), rows))
    return map(numbered._make, rows) if is_namedtuple(numbered) else rows


def flattener(nest: Any, path: Path = ()) -> Callable[[Any], Sequence[Any]]:
    """A function from an element to its leaf values, which raises Misfit for another structure."""
    items = children(nest)
    if items is None:
        return functools.partial(_only_none, path) if nest is None else lambda value: (value,)
    is_dict = isinstance(nest, dict)
    keys = sorted(items) if is_dict else list(items)
    unpack = _dict_unpacker(keys, path) if is_dict else _tuple_unpacker(nest, path)
    if all(child is not None and children(child) is None for child in items.values()):
        return unpack
    inner = [flattener(items[key], (*path, key)) for key in keys]
    return lambda value: [leaf for flatten, child in zip(inner, unpack(value), strict=True) for leaf in flatten(child)]


def _only_none(path: Path, value: Any) -> Sequence[Any]:
    if value is not None:
        raise Misfit(f"expected None, as a field is None in every element or in none, got {type(value).__name__}", path)
    return ()


def _dict_unpacker(keys: list[str], path: Path) -> Callable[[Any], Sequence[Any]]:
    size = len(keys)
    get: Callable[[Any], Sequence[Any]] = itemgetter(*keys) if size > 1 else lambda value: [value[k] for k in keys]

    def unpack(value: Any) -> Sequence[Any]:
        if type(value) is dict and len(value) == size:
            try:
                return get(value)
            except KeyError:
                pass
        if not isinstance(value, Mapping):
            raise Misfit(f"expected a dict with the keys {keys[:20]}, got {type(value).__name__}", path)
        for key in keys:
            if key not in value:
                raise Misfit(f"expected this key, got a dict with only {list(value)[:20]}", (*path, key))
        if len(value) != size:
            extra = next(iter(set(value) - set(keys)))
            raise Misfit(f"expected only the keys {keys[:20]}, got this one too", (*path, extra))
        return get(value)

    return unpack


def _tuple_unpacker(nest: Any, path: Path) -> Callable[[Any], Sequence[Any]]:
    size, fields = len(nest), getattr(nest, "_fields", None)
    expected = f"a namedtuple of {fields}" if fields else f"a tuple of {size}"

    def unpack(value: Any) -> Sequence[Any]:
        if not isinstance(value, tuple):
            raise Misfit(f"expected {expected}, got {type(value).__name__}", path)
        if len(value) != size or (fields and getattr(value, "_fields", fields) != fields):
            raise Misfit(f"expected {expected}, got a tuple of {getattr(value, '_fields', len(value))}", path)
        return value

    return unpack


def select(nest: Any, paths: Sequence[Path], inside: Path = ()) -> Any:
    """The nest with only the fields at `paths`, in the order given."""
    if () in paths:
        return nest
    items = children(nest) or {}
    wanted: dict[Any, list[Path]] = {}
    for key, *rest in paths:
        if isinstance(nest, tuple) and isinstance(key, int) and -len(nest) <= key < len(nest):
            key = list(items)[key]
        if key not in items:
            there = f"The fields there are {list(items)[:50]}" if items else "There is a single value there, no fields"
            raise ValueError(f"There is no {field_name((*inside, key))}. {there}.")
        wanted.setdefault(key, []).append(tuple(rest))
    return rebuild(nest, {key: select(items[key], rest, (*inside, key)) for key, rest in wanted.items()})
