"""The preview of a view that the command line and a notebook share: its fields, and its first elements."""

import sys
from collections.abc import Iterator
from itertools import islice
from typing import Any

from snapshot_io._columns import dtypes, nests
from snapshot_io._formats.table import Scannable
from snapshot_io._schema.field_type import FieldType, type_of
from snapshot_io._schema.kinds import ShapedType, WrapperType
from snapshot_io._views.composed import part_of
from snapshot_io._views.view import View

HEADINGS = ("field", "kind", "dtype", "shape")
_WORDS = {"list": "list of", "nullable": "nullable"}
_SHAPELESS = ("dict", "tuple", "json", "none")


def shortened(text: str, length: int) -> str:
    return text if len(text) <= length else text[: length - 3] + "..."


def has_no_index(view: View) -> bool:
    """Whether reading by position would first read all the files through."""
    return view.is_as_written and isinstance(view.table, Scannable)


def first_part(view: View, count: int) -> View:
    """A view that starts with the first `count` elements, and ends there too unless that would take an index."""
    return view if has_no_index(view) else view.in_order(part_of(view.order, 0, min(count, view.length())))


def first_elements(view: View, count: int) -> Iterator[Any]:
    return islice(first_part(view, count).elements(), min(count, sys.maxsize))


def describe_fields(spec: Any) -> list[dict[str, Any]]:
    """Every field that holds values, and every list or nullable, which comes before the fields inside it."""
    return [entry for _, entry in listed_fields(spec)]


def listed_fields(spec: Any) -> list[tuple[nests.Path, dict[str, Any]]]:
    """The same, each with the path that `column_paths` has for it, in which a tuple's members go by position."""
    return list(_described(type_of(spec), (), (), None))


def _described(
    field: FieldType, path: nests.Path, place: nests.Path, inside: str | None
) -> Iterator[tuple[nests.Path, dict[str, Any]]]:
    name, kinds, is_listed = nests.path_name(path), [field.shown_kind], field.is_leaf
    while isinstance(field, WrapperType):
        field = field.inner
        kinds.append(field.shown_kind)
    if is_listed:
        entry: dict[str, Any] = {"name": name, "kind": kinds[0], "dtype": None, "shape": None}
        if isinstance(field, ShapedType):
            entry |= {"dtype": dtypes.name_of(field.spec.dtype), "shape": field.spec.shape}
        if len(kinds) > 1:
            entry["kinds"] = kinds
        yield place, (entry if inside is None else entry | {"inside": inside})
    for key, own_place, member in zip(field.keys, field.places, field.fields, strict=True):
        yield from _described(member, (*path, key), (*place, own_place), name if is_listed else inside)


def table_row(entry: dict[str, Any]) -> tuple[object, ...]:
    *wrappers, innermost = entry.get("kinds", [entry["kind"]])
    kind = " ".join([*(_WORDS[wrapper] for wrapper in wrappers), innermost])
    shape = "" if innermost in _SHAPELESS else "any" if entry["shape"] is None else entry["shape"]
    return entry["name"] or "(value)", kind, entry["dtype"] or "", shape
