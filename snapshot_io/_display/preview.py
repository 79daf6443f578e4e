"""The preview of a view: its fields, the space that each takes, and its first elements.

All of it is cheap, however large the snapshot is.
"""

import sys
from collections import Counter, defaultdict
from collections.abc import Iterator
from contextlib import closing
from itertools import islice
from typing import Any, NamedTuple

from snapshot_io._base.errors import SnapshotError, problem_of
from snapshot_io._base.limits import MIB
from snapshot_io._columns import dtypes, nests
from snapshot_io._columns.columns import Column, TensorSpec, encoded_strings, flat_values
from snapshot_io._columns.nests import Path
from snapshot_io._formats.columnar.sizes import Sizes, measure
from snapshot_io._formats.listed_table import ListedTable
from snapshot_io._formats.table import Info, Scannable
from snapshot_io._formats.tensorflow.streams import compress
from snapshot_io._schema.field_type import FieldType, type_of
from snapshot_io._schema.kinds import ShapedType, WrapperType
from snapshot_io._schema.selection import column_paths
from snapshot_io._views.composed import part_of
from snapshot_io._views.projection import Projection
from snapshot_io._views.view import View

HEADINGS = ("field", "kind", "dtype", "shape")
_WORDS = {"list": "list of", "nullable": "nullable"}
_SHAPELESS = ("dict", "tuple", "json", "none")
_SAMPLED_ELEMENTS = 1000
_SAMPLED_BYTES = MIB
_MAX_SAMPLED_ELEMENT_BYTES = 64 * MIB
# About what the framing and the description of one of TensorFlow's records take before compression.
_RECORD_OVERHEAD = 24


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


def listed_fields(spec: Any) -> list[tuple[nests.Path, dict[str, Any]]]:
    """Every field that holds values, and every list or nullable, which comes before the fields inside it.

    Each has the path that `column_paths` has for it, in which a tuple's members go by position.
    """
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


class FieldSizes(NamedTuple):
    """The stored size of each field.

    `encodings` has the bytes in each encoding, by the paths of `column_paths`. A field includes those inside it.
    """

    encodings: dict[Path, Counter[str]] | None  # None if they couldn't be found, and then `note` says why.
    is_estimate: bool = False
    note: str | None = None


def field_sizes(view: View, info: Info) -> FieldSizes:
    try:
        if isinstance(view.table, ListedTable) and view.table.revision:
            sizes, blocks = measure(view.table)
            note = f"The fields' sizes are estimates from a sample of {blocks:,} blocks." if blocks else None
        elif info.stored_bytes > _MAX_SAMPLED_ELEMENT_BYTES * max(1, info.num_elements):
            return FieldSizes(None, note="The fields' sizes are unknown, as the elements are too large to sample.")
        else:
            sizes, count = _shares_of_records(view, info)
            note = (
                "TensorFlow's format stores all fields together, "
                f"so their sizes are estimates from the first {count:,} of the elements."
            )
        return FieldSizes(_by_field(view.projection, sizes), note is not None, note)
    except (SnapshotError, OSError) as error:
        return FieldSizes(None, note=f"The fields' sizes are unknown. {problem_of(error).what}")


def _by_field(projection: Projection, sizes: Sizes) -> dict[Path, Counter[str]]:
    stored_paths = column_paths(projection.table.outline.root)
    # A structure may have given the fields other names.
    paths = zip(column_paths(projection.outline.root), projection.columns, strict=True)
    fields: defaultdict[Path, Counter[str]] = defaultdict(Counter)
    for path, stored_path in {path: stored_paths[column] for path, column in paths}.items():
        for depth in range(len(path) + 1):
            fields[path[:depth]].update({encoding: round(size) for encoding, size in sizes[stored_path].items()})
    return fields


def _shares_of_records(view: View, info: Info) -> tuple[Sizes, int]:
    """Divides the files' size as the first elements' fields, each compressed by itself, would divide it."""
    sizes: Sizes = defaultdict(lambda: defaultdict(float))
    outline = view.table.outline
    wanted = min(_SAMPLED_ELEMENTS, max(1, _SAMPLED_BYTES * info.num_elements // max(1, info.stored_bytes)))
    with closing(first_part(View.whole(view.table, threads=1), wanted).chunks()) as chunks:
        if (chunk := next(chunks, None)) is None:
            return sizes, 0
    chunk = chunk.cut(0, min(chunk.size, wanted))
    weights = [_weight(*pair, info.compression) for pair in zip(chunk.columns, outline.columns, strict=True)]
    encoding, total = "raw" if info.compression == "none" else info.compression, sum(weights)
    for path, weight in zip(column_paths(outline.root), weights, strict=True):
        sizes[path][encoding] += info.stored_bytes * weight / total
    return sizes, chunk.size


def _weight(column: Column, spec: TensorSpec, compression: str) -> int:
    values = flat_values(column)
    data: Any = b"".join(encoded_strings(values, spec.dtype)) if values.dtype == object else dtypes.as_bytes(values)
    if compression == "none":
        return len(data) + _RECORD_OVERHEAD * len(column)
    # Of a record's overhead, mostly its checksum is left.
    return len(compress(data, compression, 1)) + 8 * len(column)
