"""What Hugging Face's `datasets` says of its columns beyond their Arrow types."""

import json
from collections.abc import Iterator
from typing import Any

import pyarrow as pa

from snapshot_io._types import arrow, nests
from snapshot_io._types.tabular import marks

_SEQUENCES = ("Sequence", "List", "LargeList")


def features_in(schema: pa.Schema) -> dict[str, Any]:
    """Those of the columns that are there. Without a description that can be read, the Arrow types have to do."""
    try:
        features = json.loads(marks.mark(schema, b"huggingface") or "")["info"]["features"]
        return {name: feature for name, feature in features.items() if name in schema.names}
    except (ValueError, TypeError, LookupError, AttributeError, RecursionError):
        return {}


def label_names(features: Any) -> dict[str, Any]:
    """The metadata for some features."""
    names = {nests.path_name(path): names for path, names in _labels_in(features, ())}
    return {"label_names": names} if names else {}


def _labels_in(feature: Any, path: nests.Path) -> Iterator[tuple[nests.Path, list[str]]]:
    if isinstance(feature, list) and feature:
        yield from _labels_in(feature[0], path)
    elif not isinstance(feature, dict):
        return
    elif not isinstance(kind := feature.get("_type"), str):
        for key, member in feature.items():
            yield from _labels_in(member, (*path, key))
    elif kind in _SEQUENCES:
        yield from _labels_in(feature.get("feature"), path)
    elif kind == "ClassLabel" and isinstance(feature.get("names"), list):
        yield path, feature["names"]


def with_json_marked(table: pa.Table) -> pa.Table:
    """The column of a Json feature holds values, which its library parses."""
    if all(marks.extension_name(kind) != "arrow.json" for kind in table.schema.types):
        return table
    for name, feature in features_in(table.schema).items():
        if isinstance(feature, dict) and feature.get("_type") == "Json":
            number = table.column_names.index(name)
            field = marks.with_marks(table.field(number), {arrow.MARK_KEY: arrow.JSON})
            table = table.set_column(number, field, table.column(number))
    return table
